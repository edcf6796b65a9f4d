"""Times two things in turn, so that a noisy machine slows both alike."""

import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np


class Ratio(NamedTuple):
    value: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.value:.3f} ({self.low:.3f}–{self.high:.3f})"


def time_pairs(
    base: Callable[[], object], other: Callable[[], object], pairs: int
) -> list[tuple[float, float]]:
    """Return the seconds of `base` and `other` in each pair. They take turns at going first."""
    seconds = []
    for pair in range(pairs):
        taken = {}
        for action in (base, other) if pair % 2 else (other, base):
            started = time.perf_counter()
            action()
            taken[action] = time.perf_counter() - started
        seconds.append((taken[base], taken[other]))
    return seconds


def ratio_of_totals(seconds: list[tuple[float, float]]) -> Ratio:
    """With a 95% bootstrap interval. Totals keep the rare costs that a median would drop."""
    pairs = np.array(seconds)
    resampled = pairs[np.random.default_rng(0).integers(len(pairs), size=(4000, len(pairs)))]
    base, other = resampled.sum(axis=1).T
    low, high = np.percentile(other / base, [2.5, 97.5])
    return Ratio(pairs[:, 1].sum() / pairs[:, 0].sum(), low, high)
