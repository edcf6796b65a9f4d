"""Reads the values that an autograd node has saved. Use the results under `unobserved()`."""

import torch
from torch import Tensor

from tensorvitals.capture.autograd.walk import Node
from tensorvitals.torch_internals.saved import saved_tensor

_MAX_VALUES = 2**16


def saved(node: Node, argument: str) -> Tensor | None:
    """Return a saved tensor, if it is an ordinary one that can be read without a recomputation."""
    tensor = saved_tensor(node, argument)
    if type(tensor) is not Tensor or tensor.layout != torch.strided or tensor.is_nested:
        return None
    return tensor if tensor.numel() and not (tensor.is_meta or tensor.is_complex()) else None


def constant_factor(product: Node) -> Tensor | None:
    """Return the factor of a Mul node that needs no gradient, if there is one."""
    for (child, _), argument in zip(product.next_functions, ("self", "other"), strict=False):
        if child is None:
            return saved(product, argument)
    return None


def some_rows(tensor: Tensor, dim: int) -> Tensor:
    """Return a float32 matrix of a limited number of the tensor's whole slices along `dim`."""
    tensor = tensor.movedim(dim, -1)
    rows = max(_MAX_VALUES // tensor.shape[-1], 2)
    for axis in reversed(range(tensor.dim() - 1)):
        tensor = tensor.narrow(axis, 0, min(tensor.shape[axis], rows))
        rows = max(rows // tensor.shape[axis], 1)
    return tensor.reshape(-1, tensor.shape[-1]).float()
