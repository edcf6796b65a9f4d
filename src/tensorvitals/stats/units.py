"""Measures the activity of each unit (feature or channel) of an output."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tensorvitals.stats.dense import plain
from tensorvitals.torch_internals import unobserved

# Values taken at a time, so that the temporaries stay in cache.
_CHUNK = 1 << 18


def unit_sums(tensor: Tensor, axis: int) -> NDArray[np.float64]:
    """Return two rows, each unit's count of non-zero values and its sum of magnitudes."""
    with unobserved():
        return sum_units(plain(tensor), axis, _CHUNK).cpu().double().numpy()


def sum_units(values: Tensor, axis: int, chunk_values: int) -> Tensor:
    """Return the same two rows in float32, on the device of `values`."""
    axis %= values.dim()
    others = [dim for dim in range(values.dim()) if dim != axis]
    longest = max(others, key=values.size)
    length = max(1, chunk_values * values.size(longest) // values.numel())
    sums = values.new_zeros(2, values.size(axis), dtype=torch.float32)
    for chunk in values.split(length, longest):
        magnitudes = chunk.abs().float()
        sums[1] += magnitudes.sum(others)
        sums[0] += magnitudes.sign_().sum(others)
    return sums
