"""The results measured between two calls of `DeviceReader.send`, and their copy to the host."""

import functools
import math
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from tensorvitals.core.utils.float_errors import ignore_float_errors
from tensorvitals.stats.device.partials import DESCRIPTOR_WORDS, PART_WORDS, RECORD_WORDS, join
from tensorvitals.stats.device.result_buffer import HostCopy, ResultBuffer
from tensorvitals.stats.moments import PACKED, PACKED_BYTES, Moments, MomentsBatch

# Results that needed no device, and failures, by the tensor's index in the call.
HostResults = dict[int, Moments | Exception]

_FLAGS_WORD = Moments._fields.index("flags")


class NotArrivedError(RuntimeError):
    """A reading was called before its copy to the host was complete."""


class PendingTransfer:
    """One asynchronous copy of results to the host.

    Callers need only `has_arrived`, `wait` and `is_finite`. The rest is for `DeviceReader`.
    """

    def __init__(self) -> None:
        self.was_waited_for = False
        self.has_host_results = False  # values that were measured on the host
        self.numbers: list[tuple[ResultBuffer, int, int, str]] = []  # the arguments of `array`
        self._bounds = [0]  # call n has the entries from _bounds[n] up to _bounds[n + 1]
        self._copies: dict[ResultBuffer, HostCopy] | None = None
        self._events: list[Any] = []

    def has_arrived(self) -> bool:
        """Return whether the copy is complete, without blocking."""
        if self._events:
            self._events = [event for event in self._events if not event.query()]
        return self._copies is not None and not self._events

    def wait(self) -> None:
        for event in self._events:
            event.synchronize()
        self._events = []
        self.was_waited_for = True

    def is_finite(self) -> bool:
        """Wait for the copy, and return whether all tensors and numbers are known to be finite.

        The device is idle after the wait, so the views are made before it.
        """
        copies = self._copies
        if copies is None or self.has_host_results:
            return False
        flags = [
            copy.words.data[offset + _FLAGS_WORD :: RECORD_WORDS][: len(entries)]
            for copy in copies.values()
            for offset, entries, _ in copy.records
        ]
        numbers = [
            copies[buffer].words[offset:].view(dtype)[:count].data
            for buffer, offset, count, dtype in self.numbers
        ]
        has_parts = any(copy.descriptors for copy in copies.values())
        self.wait()
        if any(map(any, flags)) or not math.isfinite(sum(map(sum, numbers))):
            return False
        return not (has_parts and any(self._joined[1]))

    def add_call(self, entries: int) -> tuple[int, int]:
        """Return the number of the call, and of its first entry."""
        first = self._bounds[-1]
        self._bounds.append(first + entries)
        return len(self._bounds) - 2, first

    def mark_sent(self, copies: dict[ResultBuffer, HostCopy]) -> None:
        self._events = [each.event for each in copies.values() if each.event is not None]
        self._copies = copies

    def batch(self, call: int, host_results: HostResults) -> MomentsBatch:
        packed, flags, squares = self._joined
        first, end = self._bounds[call : call + 2]
        batch = MomentsBatch(
            packed[first * PACKED_BYTES : end * PACKED_BYTES], flags[call], squares[call]
        )
        for index, outcome in host_results.items():
            if isinstance(outcome, Exception):
                batch.failures[index] = outcome
            else:
                batch.put(index, outcome)
        return batch

    def array(
        self, buffer: ResultBuffer, offset: int, count: int, dtype: DTypeLike
    ) -> NDArray[Any]:
        """Return values from a buffer as a copy, which keeps no pinned memory alive."""
        values: NDArray[Any] = self._arrived()[buffer].words[offset:].view(dtype)
        return values[:count].copy()

    def _arrived(self) -> dict[ResultBuffer, HostCopy]:
        if self._copies is None or not self.has_arrived():
            raise NotArrivedError(
                "this reading has not arrived: `send`, and `wait` for the transfer"
            )
        return self._copies

    @functools.cached_property
    @ignore_float_errors  # the squares of float64 values can overflow
    def _joined(self) -> tuple[bytearray, list[int], list[float]]:
        """Merge the moments of each entry, and the flags and sum of squares of each call."""
        copies = self._arrived().values()
        table = self._from_parts([copy for copy in copies if copy.descriptors])
        words = table.view(np.int64).reshape(-1, RECORD_WORDS)
        for copy in copies:
            for offset, entries, sizes in copy.records:
                records = copy.words[offset : offset + RECORD_WORDS * len(entries)]
                words[entries] = records.reshape(-1, RECORD_WORDS)
                table["calls"][entries] = 1
                table["size"][entries] = sizes
        finite = table["size"] - table["nans"] - table["infs"]
        squares = table["m2"] + table["mean"] * table["mean"] * finite
        calls = len(self._bounds) - 1
        bounds = np.array(self._bounds)
        call = np.arange(calls).repeat(bounds[1:] - bounds[:-1])
        flags = [0] * calls
        for entry in table["flags"].nonzero()[0].tolist():
            flags[call[entry]] |= int(table["flags"][entry])
        totals = np.bincount(call, squares, calls).astype(np.float64)
        return bytearray(table.tobytes()), flags, totals.tolist()

    def _from_parts(self, copies: list[HostCopy]) -> NDArray[Any]:
        """Return a PACKED record for each entry, filled in for those that torch ops measured."""
        if not copies:
            return np.zeros(self._bounds[-1], PACKED)
        descriptors = [
            np.array(c.descriptors, np.int64).reshape(-1, DESCRIPTOR_WORDS) for c in copies
        ]
        parts = [
            copy.words[own[:, 1:2] + np.arange(PART_WORDS)]
            for copy, own in zip(copies, descriptors, strict=True)
        ]
        return join(self._bounds[-1], np.concatenate(descriptors), np.concatenate(parts))
