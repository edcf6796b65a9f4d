"""Column access to the metrics of a block."""

import functools
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from tensorvitals.core.records import MetricsRecord


class BlockMetrics:
    """Holds a block's `log` calls, and builds a metric's array only when a rule asks for it."""

    def __init__(self, records: list[MetricsRecord]) -> None:
        # Keyed by the names in a call. Each entry is the call's sequence number, step and values.
        self._calls: dict[tuple[str, ...], list[tuple[int, int, tuple[float, ...]]]] = {}
        for sequence, (step, _, names, values) in enumerate(records):
            self._calls.setdefault(names, []).append((sequence, step, values))
        self._pairs: dict[str, NDArray[np.float64]] = {}

    def names(self) -> list[str]:
        return list(dict.fromkeys(chain.from_iterable(self._calls)))

    def pairs(self, name: str) -> NDArray[np.float64]:
        """Return a metric's steps and values, in the order logged."""
        if name not in self._pairs:
            self._pairs[name] = self._gather(name)
        return self._pairs[name]

    def _gather(self, name: str) -> NDArray[np.float64]:
        found = [
            (sequence, step, values[index])
            for names, calls in self._calls.items()
            for index in _indices_by_name(names).get(name, ())
            for sequence, step, values in calls
        ]
        table = np.fromiter(chain.from_iterable(found), np.float64).reshape(-1, 3)
        return table[table[:, 0].argsort(kind="stable"), 1:]


@functools.lru_cache(maxsize=1024)
def _indices_by_name(names: tuple[str, ...]) -> dict[str, list[int]]:
    indices: dict[str, list[int]] = {}
    for index, name in enumerate(names):
        indices.setdefault(name, []).append(index)
    return indices
