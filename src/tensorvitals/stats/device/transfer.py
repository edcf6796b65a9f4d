"""The results measured between two calls of `DeviceReader.send`, and their copy to the host."""

import functools
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from tensorvitals.core.utils.float_errors import ignore_float_errors
from tensorvitals.stats.device.partials import DESCRIPTOR_WORDS, PART_WORDS, join
from tensorvitals.stats.device.result_buffer import HostCopy, ResultBuffer
from tensorvitals.stats.moments import PACKED_BYTES, Moments, MomentsBatch

# Results that needed no device, and failures, by the tensor's index in the call.
HostResults = dict[int, Moments | Exception]


class NotArrivedError(RuntimeError):
    """A reading was called before its copy to the host was complete."""


class PendingTransfer:
    """One asynchronous copy of results to the host.

    Callers need only `has_arrived` and `wait`. The other methods are for `DeviceReader`.
    """

    def __init__(self) -> None:
        self._bounds = [0]  # call n has the entries from _bounds[n] up to _bounds[n + 1]
        self._copies: dict[ResultBuffer, HostCopy] | None = None
        self._events: list[Any] = []

    def has_arrived(self) -> bool:
        """Return whether the copy is complete, without blocking."""
        self._events = [event for event in self._events if not event.query()]
        return self._copies is not None and not self._events

    def wait(self) -> None:
        for event in self._events:
            event.synchronize()
        self._events = []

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
        values: NDArray[Any] = self._arrived()[buffer].words.numpy()[offset:].view(dtype)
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
        descriptors = [np.empty((0, DESCRIPTOR_WORDS), np.int64)]
        parts = [np.empty((0, PART_WORDS), np.int64)]
        for copies in self._arrived().values():
            descriptors.append(np.array(copies.descriptors, np.int64).reshape(-1, DESCRIPTOR_WORDS))
            parts.append(copies.words.numpy()[descriptors[-1][:, 1:2] + np.arange(PART_WORDS)])
        table = join(self._bounds[-1], np.concatenate(descriptors), np.concatenate(parts))
        finite = table["size"] - table["nans"] - table["infs"]
        squares = table["m2"] + table["mean"] * table["mean"] * finite
        calls = len(self._bounds) - 1
        call = np.repeat(np.arange(calls), np.diff(self._bounds))
        flags = np.zeros(calls, np.int64)
        flagged = np.flatnonzero(table["flags"])
        np.bitwise_or.at(flags, call[flagged], table["flags"][flagged])
        totals = np.bincount(call, squares, calls).astype(np.float64)
        return bytearray(table.tobytes()), flags.tolist(), totals.tolist()
