"""Statistics in a form that can be merged: the twin of csrc/moments.h."""

import math
import struct
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tensorvitals.core.records import NAN, NEGATIVE_INF, POSITIVE_INF

_LAYOUT = struct.Struct("6q5dQ")
PACKED_BYTES = _LAYOUT.size
BLOCK_BYTES = 8192  # of the fingerprint
UINT64_MASK = 2**64 - 1
MIX_FIRST = 0xBF58476D1CE4E5B9
MIX_SECOND = 0x94D049BB133111EB


class Moments(NamedTuple):
    """`min` to `abs_sum` are over the finite values. `m2` sums their squared deviations."""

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

    def merge_chunk(self, part: "Moments") -> "Moments":
        """Join another part of the same tensor."""
        share = part.finite / (self.finite + part.finite) if part.finite else 0.0
        gap = part.mean - self.mean
        return Moments(
            self.calls + part.calls,
            self.size + part.size,
            self.zeros + part.zeros,
            self.nans + part.nans,
            self.infs + part.infs,
            self.flags | part.flags,
            min(self.min, part.min),
            max(self.max, part.max),
            self.mean + gap * share,
            self.m2 + part.m2 + gap * self.finite * share * gap,
            self.abs_sum + part.abs_sum,
            (self.fingerprint + part.fingerprint) & UINT64_MASK,
        )

    def merge_call(self, call: "Moments") -> "Moments":
        """Join a later tensor of the same series."""
        return self._replace(fingerprint=mix(self.fingerprint)).merge_chunk(call)

    def divided(self, scale: float) -> "Moments":
        return self._replace(
            min=self.min / scale,
            max=self.max / scale,
            mean=self.mean / scale,
            m2=self.m2 / scale / scale,
            abs_sum=self.abs_sum / scale,
        )


PACKED = np.dtype(list(zip(Moments._fields, ["i8"] * 6 + ["f8"] * 5 + ["u8"], strict=True)))


def mix(x: int) -> int:
    """SplitMix64's finaliser, a bijection on 64-bit numbers."""
    x = (x ^ x >> 30) * MIX_FIRST & UINT64_MASK
    x = (x ^ x >> 27) * MIX_SECOND & UINT64_MASK
    return x ^ x >> 31


def fingerprint_keys() -> NDArray[np.int16]:
    """Distinct odd numbers, so that no flipped bit and no swap of two words can cancel."""
    x = np.arange(BLOCK_BYTES // 2)
    for multiplier in (0x2E4B, 0x4D35, 0x1B87):
        x = (x * multiplier + 0x1357) & 0x7FFF
        x ^= x >> 7
    return (2 * x + 1).astype(np.int16)


def flags_of(nans: int, above: int, below: int) -> int:
    return NAN * bool(nans) | POSITIVE_INF * bool(above) | NEGATIVE_INF * bool(below)


class MomentsBatch:
    """The moments of a list of tensors, packed as the kernel writes and the ledger reads them."""

    __slots__ = ("failures", "flags", "packed", "squares")

    def __init__(self, packed: bytearray, flags: int = 0, squares: float = 0.0) -> None:
        self.packed = packed
        self.flags = flags
        self.squares = squares
        self.failures: dict[int, Exception] = {}

    def __getitem__(self, index: int) -> Moments:
        return Moments(*_LAYOUT.unpack_from(self.packed, index * PACKED_BYTES))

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

    def divided(self, scale: float) -> "MomentsBatch":
        """Return the batch of the same tensors, each divided by `scale`."""
        batch = MomentsBatch(bytearray(self.packed), self.flags)
        batch.failures.update(self.failures)
        table = np.frombuffer(batch.packed, PACKED)
        # A loss scale can fall to zero or grow to infinity.
        with np.errstate(all="ignore"):
            for name in ("min", "max", "mean", "m2", "m2", "abs_sum"):
                table[name] /= scale
            batch.squares = float(np.float64(self.squares) / scale / scale)
        return batch

    def flagged(self) -> list[int]:
        """Return the indices of the tensors that hold NaN or Inf."""
        if not self.flags:
            return []
        words = np.frombuffer(self.packed, np.int64).reshape(-1, len(Moments._fields))
        indices: list[int] = np.flatnonzero(words[:, Moments._fields.index("flags")]).tolist()
        return indices
