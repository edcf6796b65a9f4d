"""Mergeable statistics. csrc/moments.h has the same layout and arithmetic."""

import math
import struct
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tensorvitals.core.records import NAN, NEGATIVE_INF, POSITIVE_INF
from tensorvitals.core.utils.float_errors import ignore_float_errors

_LAYOUT = struct.Struct("6q5dQ")
PACKED_BYTES = _LAYOUT.size
BLOCK_BYTES = 8192  # of the fingerprint
UINT64_MASK = 2**64 - 1
MIX_FIRST = 0xBF58476D1CE4E5B9
MIX_SECOND = 0x94D049BB133111EB


class Moments(NamedTuple):
    """The statistics of one tensor, or of several merged.

    `min` to `abs_sum` are over the finite values. `m2` is the sum of their squared deviations.
    """

    calls: int = 0
    size: int = 0
    zeros: int = 0
    nans: int = 0
    infs: int = 0
    flags: int = 0
    min: float = math.inf
    max: float = -math.inf
    mean: float = 0.0
    m2: float = 0.0
    abs_sum: float = 0.0
    fingerprint: int = 0

    @property
    def finite(self) -> int:
        return self.size - self.nans - self.infs

    @property
    def squares(self) -> float:
        return self.m2 + self.mean * self.mean * self.finite

    def merge_chunk(self, chunk: "Moments") -> "Moments":
        """Merge another chunk of the same tensor."""
        fraction = chunk.finite / (self.finite + chunk.finite) if chunk.finite else 0.0
        delta = chunk.mean - self.mean
        return Moments(
            self.calls + chunk.calls,
            self.size + chunk.size,
            self.zeros + chunk.zeros,
            self.nans + chunk.nans,
            self.infs + chunk.infs,
            self.flags | chunk.flags,
            min(self.min, chunk.min),
            max(self.max, chunk.max),
            self.mean + delta * fraction,
            self.m2 + chunk.m2 + delta * self.finite * fraction * delta,
            self.abs_sum + chunk.abs_sum,
            (self.fingerprint + chunk.fingerprint) & UINT64_MASK,
        )

    def merge_call(self, call: "Moments") -> "Moments":
        """Merge a later tensor of the same series. The fingerprint depends on their order."""
        return self._replace(fingerprint=mix(self.fingerprint)).merge_chunk(call)

    def divided(self, scale: float) -> "Moments":
        return self._replace(
            min=self.min / scale,
            max=self.max / scale,
            mean=self.mean / scale,
            m2=self.m2 / scale / scale,
            abs_sum=self.abs_sum / scale,
        )


_MIN = Moments._fields.index("min")  # `max` follows it
PACKED = np.dtype(list(zip(Moments._fields, ["i8"] * 6 + ["f8"] * 5 + ["u8"], strict=True)))


def mix(x: int) -> int:
    """Apply SplitMix64's finaliser, a bijection on 64-bit numbers."""
    x = (x ^ x >> 30) * MIX_FIRST & UINT64_MASK
    x = (x ^ x >> 27) * MIX_SECOND & UINT64_MASK
    return x ^ x >> 31


def mix_array(numbers: NDArray[np.integer]) -> NDArray[np.uint64]:
    """Apply `mix` to each number."""
    x = numbers.astype(np.uint64)
    x = (x ^ x >> np.uint64(30)) * np.uint64(MIX_FIRST)
    x = (x ^ x >> np.uint64(27)) * np.uint64(MIX_SECOND)
    return x ^ x >> np.uint64(31)


def fingerprint_keys() -> NDArray[np.int16]:
    """Return distinct odd multipliers, so that no bit flip or swap of two words cancels out."""
    x = np.arange(BLOCK_BYTES // 2)
    for multiplier in (0x2E4B, 0x4D35, 0x1B87):
        x = (x * multiplier + 0x1357) & 0x7FFF
        x ^= x >> 7
    return (2 * x + 1).astype(np.int16)


def flags_of(nans: int, positive_infs: int, negative_infs: int) -> int:
    return (
        NAN * bool(nans) | POSITIVE_INF * bool(positive_infs) | NEGATIVE_INF * bool(negative_infs)
    )


class MomentsBatch:
    """The moments of a list of tensors, packed as the kernel writes them."""

    __slots__ = ("failures", "flags", "packed", "squares")

    def __init__(self, packed: bytearray, flags: int = 0, squares: float = 0.0) -> None:
        self.packed = packed
        self.flags = flags
        self.squares = squares
        self.failures: dict[int, Exception] = {}

    @classmethod
    def of_elements(cls, values: NDArray[np.float64]) -> "MomentsBatch":
        """Return the batch in which each value counts as a tensor of its own."""
        is_finite = np.isfinite(values)
        table = np.zeros(len(values), PACKED)
        table["calls"] = 1
        table["size"] = 1
        table["zeros"] = values == 0
        table["nans"] = np.isnan(values)
        table["infs"] = np.isinf(values)
        signed = np.where(values > 0, POSITIVE_INF, NEGATIVE_INF)
        table["flags"] = NAN * table["nans"] + signed * table["infs"]
        table["min"] = np.where(is_finite, values, math.inf)
        table["max"] = np.where(is_finite, values, -math.inf)
        table["mean"] = np.where(is_finite, values, 0)
        table["abs_sum"] = np.abs(table["mean"])
        table["fingerprint"] = mix_array(~values.view(np.uint64))  # 0 would mean "none"
        return cls(bytearray(table.tobytes()), int(np.bitwise_or.reduce(table["flags"])))

    def __getitem__(self, index: int) -> Moments:
        return tuple.__new__(Moments, _LAYOUT.unpack_from(self.packed, index * PACKED_BYTES))

    def __len__(self) -> int:
        return len(self.packed) // PACKED_BYTES

    def sizes(self) -> list[int]:
        """Return each tensor's number of values, without unpacking the rest."""
        words = memoryview(self.packed).cast("q")
        return words[Moments._fields.index("size") :: len(Moments._fields)].tolist()

    def put(self, index: int, moments: Moments) -> None:
        _LAYOUT.pack_into(self.packed, index * PACKED_BYTES, *moments)
        self.flags |= moments.flags
        self.squares += moments.squares

    @ignore_float_errors
    def put_norms(self, indices: list[int], sizes: list[int], norms: NDArray[np.floating]) -> None:
        """Put tensors of which only the L2 norm is known. They make no row, as `calls` stays 0.

        `squares` is right, and the counts of zeros, NaN and Inf are lower bounds.
        """
        table = np.zeros(len(indices), PACKED)
        table["size"] = sizes
        table["zeros"] = table["size"] * (norms == 0)
        table["nans"] = np.isnan(norms)
        table["infs"] = np.isinf(norms)
        table["flags"] = NAN * table["nans"] + (POSITIVE_INF | NEGATIVE_INF) * table["infs"]
        table["m2"] = np.square(np.where(table["flags"], 0, norms), dtype=np.float64)
        np.frombuffer(self.packed, PACKED)[indices] = table
        self.flags |= int(np.bitwise_or.reduce(table["flags"]))
        self.squares += float(table["m2"].sum())

    def leave_out_extremes(self, indices: list[int]) -> None:
        """Set `min` and `max` of these tensors to NaN."""
        floats = memoryview(self.packed).cast("d")
        for index in indices:
            at = index * len(Moments._fields) + _MIN
            floats[at] = math.nan
            floats[at + 1] = math.nan

    def put_all(self, indices: list[int], batch: "MomentsBatch") -> None:
        """Put the entries of another batch at these indices, which are empty."""
        for at, index in enumerate(indices):
            entry = batch.packed[at * PACKED_BYTES : (at + 1) * PACKED_BYTES]
            self.packed[index * PACKED_BYTES : (index + 1) * PACKED_BYTES] = entry
        self.flags |= batch.flags
        self.squares += batch.squares

    @ignore_float_errors
    def divided(self, scale: float) -> "MomentsBatch":
        """Return the batch of the same tensors, each divided by `scale`."""
        batch = MomentsBatch(bytearray(self.packed), self.flags)
        batch.failures.update(self.failures)
        table = np.frombuffer(batch.packed, PACKED)
        # A loss scale can fall to zero or grow to infinity.
        for name in ("min", "max", "mean", "m2", "m2", "abs_sum"):
            table[name] /= scale
        batch.squares = float(np.float64(self.squares) / scale / scale)
        return batch

    def repeated(self, count: int) -> "MomentsBatch":
        """Return the batch in which each tensor holds its values `count` times."""
        batch = MomentsBatch(bytearray(self.packed), self.flags, self.squares * count)
        table = np.frombuffer(batch.packed, PACKED)
        for name in ("size", "zeros", "nans", "infs", "m2", "abs_sum"):
            table[name] *= count
        return batch

    def flagged(self) -> list[int]:
        """Return the indices of the tensors that hold NaN or Inf."""
        if not self.flags:
            return []
        words = np.frombuffer(self.packed, np.int64).reshape(-1, len(Moments._fields))
        indices: list[int] = np.flatnonzero(words[:, Moments._fields.index("flags")]).tolist()
        return indices
