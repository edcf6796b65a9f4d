"""The copies of buffers that a replay and a skipped step start from."""

import torch

from tensorvitals.debugging.tracing.module_state import TensorPacker


def test_each_copy_has_the_values_of_its_moment_however_the_tensor_was_changed():
    matrix = torch.arange(4.0).view(2, 2).clone()
    tensors = {"matrix": matrix, "count": torch.tensor(0)}
    changes = [
        lambda: tensors["count"].add_(1),
        lambda: matrix.mul_(2),
        matrix.t_,
        lambda: matrix.add_(1),
        matrix.t_,
        lambda: setattr(matrix, "data", matrix.data.view(4)),
        lambda: setattr(matrix, "data", matrix.double()),
        lambda: torch.utils.swap_tensors(matrix, torch.ones(4)),
    ]
    packer = TensorPacker()
    copies = []
    for change in changes:
        change()
        copies.append((packer.pack(tensors), {name: t.clone() for name, t in tensors.items()}))
    for packed, expected in copies:
        torch.testing.assert_close(packed.unpack(), expected)
