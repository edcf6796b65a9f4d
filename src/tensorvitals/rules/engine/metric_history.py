"""Keeps one metric over a whole run, in bounded memory."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from tensorvitals.rules.engine.block import Block, Floats

_MAX_POINTS = 2048


class MetricHistory:
    """One metric over the whole run. Past a size limit, the older half is averaged in pairs."""

    def __init__(self) -> None:
        self.name: str | None = None
        self.steps = np.zeros(0)
        self.values = np.zeros(0)

    def update(self, block: Block, name: str | None) -> int:
        """Add a block's values, always of the first name given. Return the number of new points."""
        self.name = self.name or name
        return self.add(*block.curve(self.name))

    def add(self, steps: NDArray[np.int64], values: Floats) -> int:
        """Add the values of later steps than any so far, and return their number."""
        is_new = steps > self.steps[-1:].max(initial=-1)
        self.steps, self.values = (
            _downsampled(np.concatenate([old, new[is_new]]))
            for old, new in ((self.steps, steps), (self.values, values))
        )
        return int(is_new.sum())

    def between(self, first: float, last: float) -> Floats:
        return self.values[(self.steps >= first) & (self.steps <= last)]


def noise_of(values: Floats) -> float:
    """Return the standard deviation of one value, from second differences, which ignore a trend."""
    return 0.6 * float(np.median(np.abs(np.diff(values, 2))))


def _downsampled(values: Floats) -> Floats:
    while len(values) > _MAX_POINTS:
        half = len(values) // 4 * 2
        values = np.concatenate([values[:half].reshape(-1, 2).mean(1), values[half:]])
    return values
