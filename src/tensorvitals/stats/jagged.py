"""Extracts the elements of a jagged nested tensor from its padded buffer."""

from typing import Any

import torch
from torch import Tensor

from tensorvitals import torch_internals
from tensorvitals.core.utils.weak import WeakKeyDict

# Host copies of offsets and lengths, with their versions. All layers share a batch's offsets,
# so there is one device synchronization per batch.
_host_copies = WeakKeyDict[Tensor, tuple[int, list[int]]]()


def without_padding(tensor: Any) -> Tensor:
    """Return the components concatenated along the ragged dimension.

    The buffer can hold more: holes between the components, and unused room at either end.
    """
    values = torch_internals.jagged_values(tensor)
    if values.is_meta or torch_internals.has_own_dispatch(values):
        return values  # the caller reports it as unreadable
    dim = torch_internals.ragged_dim(tensor) - 1
    offsets = _to_list(tensor.offsets())
    values = values.detach()
    if tensor.lengths() is None:
        return values.narrow(dim, offsets[0], offsets[-1] - offsets[0])
    spans = zip(offsets, _to_list(tensor.lengths()), strict=False)
    parts = [values.narrow(dim, start, length) for start, length in spans]
    # With `out`, autocast leaves the dtype alone.
    return torch.cat(parts or [values.narrow(dim, 0, 0)], dim, out=values.new_empty(0))


def _to_list(indices: Tensor) -> list[int]:
    if indices.is_cpu or indices.is_inference():  # an inference tensor has no version
        return indices.tolist()
    version = torch_internals.version_of(indices)
    if indices not in _host_copies or _host_copies[indices][0] != version:
        _host_copies[indices] = version, indices.tolist()
    return _host_copies[indices][1]
