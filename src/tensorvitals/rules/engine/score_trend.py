"""Tracks a reward or a task's metric. Unlike a loss, it has no known scale and may be negative."""

import math
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tensorvitals.core.metric_roles import Signed
from tensorvitals.rules.engine.fall_evidence import FallEvidence, noise
from tensorvitals.rules.engine.metric_history import MetricHistory

if TYPE_CHECKING:
    from tensorvitals.rules.engine.block import Block

_MIN_WINDOW = 3  # values
_MAX_WINDOW = 50
_MIN_COLLAPSED = 5  # values
_MAX_WAIT = 200  # values, for a patience of under 1
_GAIN_SIGMAS = 4
_DROP_SIGMAS = 5
_GOOD_START = 0.1  # less may be the mean of a few lucky successes
_LEAST_GAIN = 0.1  # of the score's size
_LOST = 0.75  # of the gain, or of a good start
# The gain from which losing it is a collapse, as a fraction of the score's size.
_GAIN = 0.5
_COST_GAIN = 0.4  # a negative reward cannot come close to 0
_OFF_POLICY_GAIN = 0.75  # an early greedy policy is often worse than a random one


class Collapse(NamedTuple):
    """A fall from the best level that lasts until now. The levels are multiplied by the sign."""

    since: int
    values: int
    duration: float  # as a fraction of the steps before it
    peak: float
    peak_step: int
    level: float
    has_gained: bool  # the peak was far above the start
    is_certain: bool  # a running mean would not wander so far by chance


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
        self.is_off_policy = False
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
        means = _means(values, width)
        self.level = float(means[-1])
        self.peak = float(means.max())
        if len(values) > _MIN_WINDOW:
            self.collapse = self._find_collapse(values, means, width)
            self.has_improved = self.collapse is None and _has_improved(values)
            has_kept = self.peak - self.level <= (1 - _LOST) * (self.peak - means.min())
            self.is_at_best = self.has_improved and bool(has_kept)

    def is_lasting(self, patience: float) -> bool:
        """Return whether a certain collapse has lasted `patience` times the run before, or long."""
        collapse = self.collapse
        if collapse is None or not collapse.is_certain:
            return False
        return collapse.duration >= patience or (patience < 1 and collapse.values >= _MAX_WAIT)

    def has_improved_since(self, step: float) -> bool:
        """Return whether nearly all of the gain is over the usual level before `step`."""
        if self.metric is None or not self.has_improved:
            return False
        before = self.history.values[self.history.steps < step] * self.metric.sign
        first = before[: max(len(before) // 10, _MIN_WINDOW)]
        return not len(before) or bool(
            self.level - np.median(before) >= _LOST * (self.level - first.mean()) > 0
        )

    def _find_collapse(
        self, values: NDArray[np.float64], means: NDArray[np.float64], width: int
    ) -> Collapse | None:
        peak = self.peak
        gain = peak - means[0]
        least = _OFF_POLICY_GAIN if self.is_off_policy else _GAIN if peak > 0 else _COST_GAIN
        has_gained = bool(gain >= least * max(abs(peak), abs(means[0])))
        if has_gained:
            limit = peak - _LOST * gain
        elif peak >= _GOOD_START and not self.is_off_policy:  # as a pretrained policy has
            limit = peak - _LOST * peak
        else:
            return None
        if self.level > limit or peak <= limit:
            return None
        begins = int(np.flatnonzero(means > limit)[-1]) + 1
        begins += int((values[begins:] <= limit).argmax())
        low = values[begins:]
        if min(len(low), begins) < _MIN_COLLAPSED or not _is_clear(values, begins, width):
            return None
        high = peak - (peak - limit) / 4
        near = int(np.flatnonzero(means >= high)[-1])
        falls = min(
            near + int(np.flatnonzero(values[near : near + width] >= high).max(initial=0)) + 1,
            begins,
        )
        evidence = FallEvidence(values, falls, begins, peak)
        if not evidence.is_likely:
            return None
        steps = self.history.steps
        duration = (steps[-1] - steps[begins]) / max(steps[begins] - steps[0], 1)
        return Collapse(
            since=int(steps[begins]),
            values=len(low),
            duration=duration,
            peak=peak,
            peak_step=int(steps[means.argmax() + width // 2]),
            level=float(low.mean()),
            has_gained=has_gained,
            is_certain=evidence.is_certain,
        )


def _is_clear(values: NDArray[np.float64], begins: int, width: int) -> bool:
    """Return whether the values from `begins` on are far under the best long period before it.

    A logged reward is often a running mean, which is smooth and yet wanders. So the noise is also
    measured between values that lie far apart.
    """
    before = values[:begins]
    low = values[begins:]
    period = max(begins // 4, width)
    drop = _means(before, period).max() - low.mean()
    error = max(noise(before), noise(low)) * math.sqrt(1 / period + 1 / len(low))
    lag = max(begins // 6, 1)
    wander = max(noise(_means(part, lag), lag) for part in (before, low))
    return bool(drop >= _DROP_SIGMAS * max(error, wander))


def _means(values: NDArray[np.float64], width: int) -> NDArray[np.float64]:
    width = min(width, len(values))
    return np.convolve(values, np.ones(width) / width, "valid")


def _has_improved(values: NDArray[np.float64]) -> bool:
    """Compare the last third with the first values, of which few may precede a quick rise."""
    late = values[-max(len(values) // 3, 1) :]
    for count in {max(len(values) // parts, 1) for parts in (3, 10, 50)}:
        first = values[:count].mean()
        error = noise(values) * math.sqrt(1 / count + 1 / len(late))
        least = max(_GAIN_SIGMAS * error, _LEAST_GAIN * min(abs(first), abs(late.mean())))
        if late.mean() - first > least:
            return True
    return False
