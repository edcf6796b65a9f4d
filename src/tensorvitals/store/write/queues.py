"""The queues of records that wait for the writer threads, bounded in bytes.

Adding takes no lock. Producers only append to a list, the one consumer only deletes from its front,
and each of those is atomic. Items are removed only once they are on disk, so an outage loses
nothing until a queue is full.
"""

import threading
from bisect import bisect_left
from collections.abc import Callable
from itertools import accumulate
from typing import Any

from tensorvitals.core.records import (
    HistogramRecord,
    MetricsRecord,
    TensorDump,
    UnitActivity,
    size_of_media,
)
from tensorvitals.store.format.jsonl import Document

WAKE_BYTES = 4 * 2**20  # worth writing without waiting for the next round
LAYER_LIMIT = 16 * 2**20  # of everything waiting, past which layer statistics are dropped
METRIC_LIMIT = 24 * 2**20  # of metrics alone, past which they are dropped too
MEDIA_LIMIT = 256 * 2**20  # of media, and again of dumped tensors
EVENT_LIMIT = 4 * 2**20
TIMING_LIMIT = 4 * 2**20

_VALUE_BYTES = 32  # a pointer and a float
_CALL_BYTES = 192
_SMALLEST_BYTES = 96  # one row of statistics
_OBJECT_BYTES = 512  # a detail record and its two arrays


class SizedQueue:
    """A queue that tracks its size in bytes.

    Producers write `added`, and the consumer `removed`.
    """

    def __init__(self, size_of: Callable[[Any], int]) -> None:
        self.items: list[Any] = []
        self._size_of = size_of
        self.added = 0
        self.removed = 0

    @property
    def bytes(self) -> int:
        return self.added - self.removed

    def add(self, item: Any) -> None:
        self.added += self._size_of(item)
        self.items.append(item)

    def oldest(self, about_bytes: int) -> list[Any]:
        """Return about `about_bytes` of the oldest items, at least one, without removing them."""
        items = self.items[: about_bytes // _SMALLEST_BYTES + 1]
        return items[: bisect_left(list(accumulate(map(self._size_of, items))), about_bytes) + 1]

    def remove(self, count: int) -> None:
        self.removed += sum(map(self._size_of, self.items[:count]))
        del self.items[:count]


class WriteQueues:
    """One queue for each kind of record, and the ranges of steps that had to be dropped."""

    def __init__(self) -> None:
        self.stats = SizedQueue(len)
        self.metrics = SizedQueue(_metrics_bytes)
        self.timings = SizedQueue(len)
        self.media = SizedQueue(size_of_media)
        self.tensors = SizedQueue(_tensor_bytes)
        self.histograms = SizedQueue(_histogram_bytes)
        self.units = SizedQueue(_units_bytes)
        self.events = SizedQueue(len)
        self._gaps: dict[str, Document] = {}
        self._gaps_lock = threading.RLock()

    @property
    def bytes(self) -> int:
        return self.stats.bytes + self.metrics.bytes + self.histograms.bytes + self.units.bytes

    def note_gap(self, what: str, step: int, last_step: int, reason: str) -> None:
        """Record that `what` was lost for some steps.

        Gaps of one kind are merged into one range.
        """
        with self._gaps_lock:
            first = {"what": what, "step": step, "last_step": last_step, "reason": reason}
            gap = self._gaps.setdefault(what, first)
            gap.update(step=min(gap["step"], step), last_step=max(gap["last_step"], last_step))

    def take_gaps(self) -> list[Document]:
        with self._gaps_lock:
            gaps = self._gaps
            self._gaps = {}
        return list(gaps.values())


def _metrics_bytes(record: MetricsRecord) -> int:
    return _CALL_BYTES + _VALUE_BYTES * len(record.values)


def _tensor_bytes(record: TensorDump) -> int:
    return _OBJECT_BYTES + (0 if record.data is None else record.data.nbytes)


def _histogram_bytes(record: HistogramRecord) -> int:
    return _OBJECT_BYTES + record.bins.nbytes + record.counts.nbytes


def _units_bytes(record: UnitActivity) -> int:
    return _OBJECT_BYTES + record.active.nbytes + record.abs_mean.nbytes
