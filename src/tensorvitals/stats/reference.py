"""The readable reference for the kernels: the same statistics from torch ops, for any dtype."""

import functools
import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tensorvitals.core.records import HISTOGRAM_BINS, HISTOGRAM_SHIFT
from tensorvitals.stats.moments import (
    BLOCK_BYTES,
    UINT64_MASK,
    Moments,
    fingerprint_keys,
    flags_of,
    mix,
)

# Values taken at a time, which bounds the temporaries. A whole number of blocks for any dtype.
_CHUNK = 128 * BLOCK_BYTES


def measure(values: Tensor) -> Moments:
    """Measure one-dimensional, contiguous values."""
    moments = Moments(calls=1, fingerprint=fingerprint(values))
    for chunk in _chunks(values):
        moments = moments.merge_chunk(_measure_doubles(widen(chunk)))
    return moments


def fingerprint(values: Tensor) -> int:
    """Sum, over blocks, a mix of the block's number and its 16-bit words' dot with fixed keys."""
    digests = [digest for chunk in _chunks(values) for digest in _digests(chunk.view(torch.uint8))]
    terms = (mix(number << 32 | digest) for number, digest in enumerate(digests, start=1))
    return (sum(terms) + mix(values.numel() * values.element_size())) & UINT64_MASK


def histogram(values: Tensor, scale: float) -> NDArray[np.int64]:
    """Count the finite, non-zero values of `values / scale` in each bin."""
    counts = np.zeros(HISTOGRAM_BINS, np.int64)
    for chunk in _chunks(values):
        floats = (widen(chunk) * (1 / scale)).float()
        counted = floats[floats.isfinite() & (floats != 0)]
        bins = (counted.view(torch.int32) >> HISTOGRAM_SHIFT) & (HISTOGRAM_BINS - 1)
        counts += torch.bincount(bins, minlength=HISTOGRAM_BINS).cpu().numpy()
    return counts


def widen(values: Tensor) -> Tensor:
    """Convert to float64. Apple's GPUs have none, so their tensors are copied to the CPU."""
    return (values.cpu() if values.is_mps else values).double()


def _chunks(values: Tensor) -> tuple[Tensor, ...]:
    return values.split(_CHUNK) if values.numel() else ()


def _measure_doubles(values: Tensor) -> Moments:
    finite = values[values.isfinite()]
    tests = (values == 0, values.isnan(), values == math.inf, values == -math.inf)
    zeros, nans, above, below = torch.stack([test.sum() for test in tests]).tolist()
    counts = (0, values.numel(), zeros, nans, above + below, flags_of(nans, above, below))
    if not finite.numel():
        return Moments(*counts)
    low, high = finite.aminmax()
    mean = finite.mean().clamp(low, high)
    sums = [low, high, mean, (finite - mean).square().sum(), finite.abs().sum()]
    return Moments(*counts, *torch.stack(sums).tolist())


def _digests(data: Tensor) -> list[int]:
    padded = data.new_zeros(math.ceil(len(data) / BLOCK_BYTES), BLOCK_BYTES)
    padded.view(-1)[: len(data)] = data
    products = padded.view(torch.int16).int() * _keys(data.device)
    digests: list[int] = (products.sum(dim=1) & 0xFFFFFFFF).tolist()
    return digests


@functools.cache
def _keys(device: torch.device) -> Tensor:
    return torch.tensor(fingerprint_keys(), dtype=torch.int32, device=device)
