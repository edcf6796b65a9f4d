"""Checks a tensor for NaN and Inf, with one reduction and one wait on a device."""

import torch
from torch import Tensor

from tensorvitals.core.records import flags_of_number
from tensorvitals.stats.measure import measure_all


def nonfinite_flags(tensor: Tensor) -> int:
    """Return which kinds of non-finite value a tensor has. On a device, NaN hides the others."""
    if not (tensor.is_floating_point() or tensor.is_complex()):
        return 0
    if not is_plain_on_device(tensor):
        return measure_all((tensor,)).flags
    low, high = torch.stack(tensor.detach().aminmax()).tolist()
    return flags_of_number(low) | flags_of_number(high)


def is_plain_on_device(tensor: Tensor) -> bool:
    """Return whether one reduction can check this tensor on its accelerator.

    `measure_all` launches hundreds of kernels there.
    """
    is_dense = tensor.layout == torch.strided and not tensor.is_nested and tensor.numel() > 0
    is_float = tensor.is_floating_point() and tensor.element_size() > 1
    return is_dense and is_float and not (tensor.is_cpu or tensor.is_meta)
