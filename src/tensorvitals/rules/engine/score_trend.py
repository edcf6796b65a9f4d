"""Tracks a reward or a task's metric. Unlike a loss, it has no known scale and may be negative."""

import math
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tensorvitals.core.metric_roles import Signed
from tensorvitals.rules.engine.metric_history import MetricHistory

if TYPE_CHECKING:
    from tensorvitals.rules.engine.block import Block

_MIN_WINDOW = 3  # values
_MAX_WINDOW = 50
_MIN_COLLAPSED = 5  # values
_MAX_WAIT = 200  # values, for a patience of under 1
_GAIN_SIGMAS = 4
_DROP_SIGMAS = 5
_LEAST_GAIN = 0.1  # of the score's size
_LOST = 0.75  # of the gain
_NEAR_ZERO = 0.1  # of the peak


class Collapse(NamedTuple):
    """A fall from the best level that lasts until now. The levels are multiplied by the sign."""

    since: int
    values: int
    duration: float  # as a fraction of the steps before it
    peak: float
    peak_step: int
    level: float
    has_gained: bool  # the peak was far above the start


class ScoreTrend:
    """Compares the running mean of a score with its first and its best level.

    Attributes:
        has_improved: It is clearly better than at the start.
        is_at_best: It has also kept nearly all of its gain.
        level: The latest running mean, times the sign.
        peak: The best running mean, times the sign.
        collapse: The fall that it is in, if it has lost most of what it gained.
    """

    def __init__(self, metric: Signed | None) -> None:
        self.metric = metric
        self.history = MetricHistory()
        self.has_improved = False
        self.is_at_best = False
        self.level = math.nan
        self.peak = math.nan
        self.collapse: Collapse | None = None

    def update(self, block: "Block") -> None:
        if self.metric is None or not self.history.update(block, self.metric.name):
            return
        values = self.history.values * self.metric.sign
        width = min(max(len(values) // 20, _MIN_WINDOW), _MAX_WINDOW, max(len(values) // 3, 1))
        means = np.convolve(values, np.ones(width) / width, "valid")
        self.level = float(means[-1])
        self.peak = float(means.max())
        if len(values) > _MIN_WINDOW:
            self.collapse = self._find_collapse(values, means, width)
            self.has_improved = self.collapse is None and _has_improved(values)
            has_kept = self.peak - self.level <= (1 - _LOST) * (self.peak - means.min())
            self.is_at_best = self.has_improved and bool(has_kept)

    def is_lasting(self, patience: float) -> bool:
        """Return whether a collapse has lasted `patience` times the steps before it, or long."""
        collapse = self.collapse
        return collapse is not None and (
            collapse.duration >= patience or (patience < 1 and collapse.values >= _MAX_WAIT)
        )

    def _find_collapse(
        self, values: NDArray[np.float64], means: NDArray[np.float64], width: int
    ) -> Collapse | None:
        peak = self.peak
        gain = peak - means[0]
        has_gained = bool(gain >= max(abs(peak), abs(means[0])) / 2)
        if has_gained:
            limit = peak - _LOST * gain
        elif peak > 0:  # a policy that began well, as a pretrained one does
            limit = _NEAR_ZERO * peak
        else:
            return None
        if self.level > limit or peak <= limit:
            return None
        begins = int(np.flatnonzero(means > limit)[-1]) + 1
        begins += int((values[begins:] <= limit).argmax())
        low = values[begins:]
        best = int(means.argmax())
        noise = max(_noise(values[:begins]), _noise(values[best : best + width]), _noise(low))
        error = noise * math.sqrt(1 / width + 1 / len(low))
        if len(low) < _MIN_COLLAPSED or peak - low.mean() < _DROP_SIGMAS * error:
            return None
        steps = self.history.steps
        duration = (steps[-1] - steps[begins]) / max(steps[begins] - steps[0], 1)
        peak_step = int(steps[best + width // 2])
        return Collapse(
            int(steps[begins]), len(low), duration, peak, peak_step, float(low.mean()), has_gained
        )


def _has_improved(values: NDArray[np.float64]) -> bool:
    """Compare the last third with the first values, of which few may precede a quick rise."""
    late = values[-max(len(values) // 3, 1) :]
    for count in {max(len(values) // parts, 1) for parts in (3, 10, 50)}:
        first = values[:count].mean()
        error = _noise(values) * math.sqrt(1 / count + 1 / len(late))
        least = max(_GAIN_SIGMAS * error, _LEAST_GAIN * min(abs(first), abs(late.mean())))
        if late.mean() - first > least:
            return True
    return False


def _noise(values: NDArray[np.float64]) -> float:
    """Return the standard deviation around the trend."""
    return math.sqrt(np.square(np.diff(values, 2)).mean() / 6) if len(values) > 2 else 0.0
