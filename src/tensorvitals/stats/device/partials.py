"""The partial statistics that a device writes for one part of a tensor, and their merge."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorvitals.core.records import NAN, NEGATIVE_INF, POSITIVE_INF
from tensorvitals.stats.moments import PACKED, PACKED_BYTES, mix_array

RECORD_WORDS = PACKED_BYTES // 8

# A part is ten 64-bit words. Five are integers: the counts of zeros, NaN, +Inf and -Inf, and the
# fingerprint's sum over blocks. Five are floats: min, max, mean, m2 and abs_sum.
PART_WORDS = 10

# From torch ops, the last three floats are those of the values divided by their largest magnitude,
# which keeps squares in float32's range. Their form is the bits of a float64, or of a float32.
WIDE, NARROW = range(2)

# For each part the host keeps a descriptor: entry, offset in the block, values, bytes and form.
# An entry is one tensor of one call, numbered consecutively within the transfer.
DESCRIPTOR_WORDS = 5


def join(entries: int, descriptors: NDArray[np.int64], parts: NDArray[np.int64]) -> NDArray[Any]:
    """Return a PACKED record for each entry. An entry without parts has `calls` 0."""
    table = np.zeros(entries, PACKED)
    if not len(descriptors):
        return table
    order = np.argsort(descriptors[:, 0], kind="stable")
    entry, _, size, byte_count, form = descriptors[order].T
    parts = parts[order]
    is_first = np.diff(entry, prepend=-1) != 0
    starts = np.flatnonzero(is_first)
    owner = np.cumsum(is_first) - 1

    def total(column: NDArray[Any]) -> NDArray[Any]:
        return np.add.reduceat(column, starts)

    joined = np.zeros(len(starts), PACKED)
    zeros, nans, above, below, fingerprint = total(parts[:, :5]).T
    joined["calls"] = 1
    joined["size"] = total(size)
    joined["zeros"] = zeros
    joined["nans"] = nans
    joined["infs"] = above + below
    joined["flags"] = NAN * (nans > 0) | POSITIVE_INF * (above > 0) | NEGATIVE_INF * (below > 0)
    joined["fingerprint"] = fingerprint.astype(np.uint64) + mix_array(total(byte_count))

    low, high, mean, m2, abs_sum = _floats(parts[:, 5:], form)
    finite = size - parts[:, 1:4].sum(axis=1)
    all_finite = total(finite)
    joined["min"] = np.minimum.reduceat(low, starts)
    joined["max"] = np.maximum.reduceat(high, starts)
    middle = total(mean * (finite / np.maximum(all_finite, 1)[owner]))
    joined["mean"] = np.where(all_finite, middle.clip(joined["min"], joined["max"]), 0)
    delta = mean - joined["mean"][owner]
    joined["m2"] = total(m2 + delta * finite * delta)
    joined["abs_sum"] = total(abs_sum)
    table[entry[starts]] = joined
    return table


def _floats(words: NDArray[np.int64], form: NDArray[np.int64]) -> tuple[NDArray[np.float64], ...]:
    narrow = words.astype(np.int32).view(np.float32)
    low, high, mean, m2, abs_sum = np.where(form == NARROW, narrow.T, words.T.view(np.float64))
    peak = np.maximum(-low, high)
    unit = np.where(peak > 0, peak, 1)
    return low, high, mean * unit, m2 * unit * unit, abs_sum * unit
