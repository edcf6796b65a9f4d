"""Tells a real fall of a score from a running mean's wandering.

A logged reward is often the mean of the last 100 episodes. Even if the policy never changes, that
moves like a random walk, and one lucky episode lifts it until it leaves the window. The limits
here were chosen on simulated running means and collapses.
"""

import math

import numpy as np
from numpy.typing import NDArray

_MIN_HIGH = 8  # values before the fall
_LONG_HIGH = 30
# The evidence that values are independent, in standard deviations.
_WEAK = 1.75
_STRONG = 2.7
# The fall, in standard deviations of a random walk.
_LIKELY_WALK = 3.5
_LONG_WALK = 5  # after a long rise
_CERTAIN_WALK = 8
# The fall, in standard deviations around the low level or the rise.
_STEADY = 6.5
_STRAIGHT = 10
_CONSTANT = 50
# A rise or a fall, as a multiple of its largest single change.
_SUDDEN = 1.5
_GRADUAL = 3.5
_LONG_RISE = 9
_COMMON = 0.5  # a lower mean may be that of a few lucky successes
_SOLVED = 10  # times the low level


class FallEvidence:
    """Weighs a fall from `peak`, which starts at index `starts` and is complete at `ends`.

    Attributes:
        is_certain: A running mean of noise would almost never do this.
        is_likely: It would seldom do so.
    """

    def __init__(self, values: NDArray[np.float64], starts: int, ends: int, peak: float) -> None:
        high = values[: max(starts, _MIN_HIGH)]
        low = values[ends:]
        drop = peak - low.mean()
        length = ends - starts + 1
        changes = np.diff(values)
        independence = _independence(high, low)
        walk = math.sqrt(3 * length) * max(noise(high), noise(low))

        has_own_noise = independence > _STRONG and (
            starts > _LONG_HIGH or drop > _STEADY * low.std()
        )
        rise = (peak - values[0]) / changes.max() if changes.max() > 0 else 0.0
        is_gradual = rise > _GRADUAL or (
            drop > _GRADUAL * -changes.min() and starts >= max(length, _MIN_HIGH)
        )
        is_rare = peak < _COMMON and np.count_nonzero(np.diff(high)) < len(high) / 2
        scatter = max(_scatter(high), low.std())
        is_straight = rise > _GRADUAL and independence > _WEAK and drop > _STRAIGHT * scatter
        least = _LONG_WALK if rise > _LONG_RISE else _CERTAIN_WALK
        is_trend = is_straight or (is_gradual and drop > least * walk)
        was_solved = np.median(high[len(high) // 2 :]) >= max(_COMMON, _SOLVED * abs(low.mean()))
        is_switch = (
            starts >= _MIN_HIGH
            and _CONSTANT * low.std() < drop < _SUDDEN * -changes.min()
            and (independence > _WEAK or was_solved)
        )
        self.is_certain = bool(has_own_noise or (is_trend and not is_rare) or is_switch)
        is_unusual = independence > _WEAK or drop > _LIKELY_WALK * walk
        self.is_likely = self.is_certain or bool(is_unusual and not is_rare)


def noise(values: NDArray[np.float64], lag: int = 1) -> float:
    """Return the standard deviation around the trend, from values that are `lag` apart."""
    bends = values[2 * lag :] - 2 * values[lag:-lag] + values[: -2 * lag]
    return math.sqrt(np.square(bends).mean() / 6) if len(bends) else 0.0


def _scatter(values: NDArray[np.float64]) -> float:
    """Return the standard deviation around a straight line."""
    places = np.arange(len(values)) - (len(values) - 1) / 2
    return float(np.std(values - places * (places @ values) / (places @ places)))


def _independence(*parts: NDArray[np.float64]) -> float:
    """Return a z-score for changes that undo the one before, as those of independent values do."""
    changes = [np.diff(part) - np.diff(part).mean() for part in parts]
    products = np.concatenate([one[1:] * one[:-1] for one in changes])
    return float(-products.sum() / np.linalg.norm(products)) if products.any() else 0.0
