"""Statistics from torch ops that never synchronize. Call these under `unobserved()`."""

import functools
import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from tensorvitals.core.records import HISTOGRAM_BINS, HISTOGRAM_SHIFT
from tensorvitals.stats.device.partials import NARROW, PART_WORDS, WIDE
from tensorvitals.stats.device.result_buffer import ResultBuffer
from tensorvitals.stats.moments import BLOCK_BYTES, MIX_FIRST, MIX_SECOND, fingerprint_keys
from tensorvitals.stats.units import sum_units
from tensorvitals.stats.updates import RUN_VALUES, RUNS, in_lines, sampled_lines

# Values taken at a time, which bounds the temporaries. A whole number of blocks for any dtype.
CHUNK = 512 * BLOCK_BYTES
# What `measure` costs for each chunk of each tensor.
LAUNCHES = 64
PASSES = 40  # over the tensor's bytes
_WITH_FLOAT64 = ("cpu", "cuda")
_NARROW_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
WITH_NORMS = (*_NARROW_FLOATS, torch.float64)
# Most values fall in a few bins, where atomic additions would contend, so counts are spread out.
_HISTOGRAM_TABLES = 128


def widest(values: Tensor) -> torch.dtype:
    """Return float64, if the device is sure to have it."""
    has_float64 = values.dtype == torch.float64 or values.device.type in _WITH_FLOAT64
    return torch.float64 if has_float64 else torch.float32


def exact_float(values: Tensor) -> torch.dtype:
    """Return the narrowest float dtype that holds these values, as far as the device has one."""
    is_narrow = values.element_size() < 4 or values.dtype == torch.float32
    return torch.float32 if is_narrow else widest(values)


def stack(rows: list[Tensor]) -> Tensor:
    # Autocast leaves an op with `out` alone. Without, it refuses some dtypes.
    return torch.stack(rows, out=rows[0].new_empty(len(rows), *rows[0].shape))


def measure(buffer: ResultBuffer, entries: Sequence[int], tensors: list[Tensor]) -> None:
    """Measure flat tensors of one dtype, none empty. Small ones of one size share their ops."""
    descriptors: list[int] = []
    by_size: dict[int, list[int]] = {}
    for index, values in enumerate(tensors):
        by_size.setdefault(len(values), []).append(index)
    for size, indices in by_size.items():
        together = max(1, CHUNK // size)
        for first in range(0, len(indices), together):
            chosen = indices[first : first + together]
            rows = [tensors[index] for index in chosen]
            matrix = stack(rows) if len(rows) > 1 else rows[0][None]
            for start in range(0, size, CHUNK):
                chunk = matrix[:, start : start + CHUNK]
                descriptors += _write_parts(
                    buffer, [entries[index] for index in chosen], chunk, start
                )
    buffer.descriptors += descriptors  # last, so that an error leaves no tensor half measured


def _write_parts(buffer: ResultBuffer, entries: list[int], matrix: Tensor, start: int) -> list[int]:
    size = matrix.size(1)
    item = matrix.element_size()
    fingerprints = _fingerprints(buffer, matrix, start * item // BLOCK_BYTES)
    x = matrix.to(exact_float(matrix))
    zeros = (x == 0).sum(1)
    nans = x.isnan().sum(1)
    above = (x == math.inf).sum(1)
    below = (x == -math.inf).sum(1)
    low = x.nan_to_num(math.inf, math.inf, math.inf).amin(1)
    high = x.nan_to_num(-math.inf, -math.inf, -math.inf).amax(1)
    peak = torch.maximum(-low, high)
    x = x / peak.masked_fill(peak <= 0, 1)[:, None]
    finite = x.nan_to_num(0, 0, 0)
    mean = finite.sum(1) / (size - nans - above - below).clamp(min=1)
    abs_sum = finite.abs_().sum(1)
    m2 = x.sub_(mean[:, None]).nan_to_num_(0, 0, 0).square_().sum(1)

    form, bits = (NARROW, torch.int32) if x.dtype == torch.float32 else (WIDE, torch.int64)
    floats = stack([low, high, mean, m2, abs_sum]).view(bits).long()
    words = stack([zeros, nans, above, below, fingerprints, *floats])
    offset = buffer.write(words.T, torch.int64)
    return [
        word
        for row, entry in enumerate(entries)
        for word in (entry, offset + row * PART_WORDS, size, size * item, form)
    ]


def _fingerprints(buffer: ResultBuffer, matrix: Tensor, blocks_before: int) -> Tensor:
    rows = len(matrix)
    length = matrix.size(1) * matrix.element_size()
    data = matrix.as_strided([matrix.numel()], [1]).view(torch.uint8).view(rows, length)
    width = min(BLOCK_BYTES, length + length % 2)
    blocks = -(-length // width)
    if length % width or data.storage_offset() % 2:
        padded = data.new_zeros(rows, blocks * width)
        padded[:, :length].copy_(data)
        data = padded
    keys = buffer.constant("wide keys", lambda: fingerprint_keys().astype(np.int32))
    products = data.view(torch.int16).view(rows, blocks, -1) * keys[: width // 2]
    numbers = torch.arange(blocks_before + 1, blocks_before + 1 + blocks, device=buffer.device)
    return _mix(numbers << 32 | products.sum(2) & 0xFFFFFFFF).sum(1)


def _mix(x: Tensor) -> Tensor:
    """Apply `moments.mix` in the signed integers that every device has."""

    def folded(x: Tensor, shift: int) -> Tensor:
        return x ^ (x >> shift) & ((1 << 64 - shift) - 1)

    return folded(folded(folded(x, 30) * (MIX_FIRST - 2**64), 27) * (MIX_SECOND - 2**64), 31)


def inverse(scale: Tensor | float, values: Tensor) -> Tensor | None:
    """Return 1 / scale on the device of `values`, or None if it is known to be 1."""
    if isinstance(scale, Tensor):
        # Only a copy to the host has to be waited for.
        scale = scale.to(values.device, non_blocking=not values.is_cpu)
        return scale.reshape(1).to(widest(values)).reciprocal()
    return None if scale == 1 else values.new_full([1], 1 / scale, dtype=widest(values))


def histogram(values: Tensor, factor: Tensor | None) -> Tensor:
    """Count the flat values in bins. `bincount` would synchronize to size its result."""
    counts = values.new_zeros(HISTOGRAM_BINS, dtype=torch.int64)
    for chunk in values.split(CHUNK) if len(values) else ():
        if factor is not None:
            chunk = chunk.to(factor.dtype) * factor
        floats = chunk.float().nan_to_num(0, 0, 0)
        bins = floats.view(torch.int32) >> HISTOGRAM_SHIFT & (HISTOGRAM_BINS - 1)
        tables = math.gcd(len(chunk), _HISTOGRAM_TABLES)
        added = bins.new_zeros(HISTOGRAM_BINS, tables)
        added.scatter_add_(0, bins.long().view(-1, tables), (floats != 0).int().view(-1, tables))
        counts += added.sum(1)
    return counts


def unit_sums(values: Tensor, axis: int) -> Tensor:
    """Return the rows of `sum_units`."""
    if not (values.is_cuda and values.dtype in _NARROW_FLOATS):  # which reduce without a copy
        return sum_units(values, axis, 4 * CHUNK)
    others = [dim for dim in range(values.dim()) if dim != axis % values.dim()]
    sums = values.new_empty(2, values.size(axis), dtype=torch.float32)
    for order, row in enumerate(sums):
        torch.linalg.vector_norm(values, order, others, dtype=torch.float32, out=row)
    return sums


def gather(buffer: ResultBuffer, weights: list[Tensor]) -> Tensor:
    """Return a row for each flat weight, of one dtype and larger than its sample."""
    samples = weights[0].new_empty(len(weights), RUNS, RUN_VALUES)
    for values, sample in zip(weights, samples, strict=True):
        lines = buffer.constant(len(values), functools.partial(sampled_lines, len(values)))
        torch.index_select(in_lines(values), 0, lines, out=sample)
    return samples.flatten(1)
