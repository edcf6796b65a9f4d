"""Finds a gradual, lasting rise at the end of a noisy curve, for the `divergence` rule."""

import math
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tensorvitals.rules.engine.block import Floats

_FACTOR = 4  # points of one scale to a point of the next
_MAX_POINTS = 640  # of a scale
_SEARCHED = 160  # the latest points; a longer climb shows at the next scale
_WINDOW = 7  # points whose median is a level
_NOISES = 2.5  # the least rise, in standard deviations of one point
_SWINGS = 2.0  # the least rise, in multiples of an earlier one that passed
_CLEARLY = 16  # the squared error that a better fit must save, in variances of one point
_MAX_JUMPS = 6


class Climb(NamedTuple):
    """A rise from the level `low` at step `start` to the level `high` at step `end`."""

    start: int
    end: int
    low: float
    high: float
    is_gradual: bool
    scale: int  # the index of the scale at which it shows


class Scale:
    """The latest points of a curve at one resolution. Its values are logarithms."""

    def __init__(self, finer: list["Scale"]) -> None:
        self._finer = finer
        self.points = np.zeros((0, 2))  # step and value
        self.unmerged = 0  # the latest points, which the next scale does not have yet

    def level(self) -> float:
        """Return the median of the latest points, as a value of the curve."""
        latest = sorted(self.points[-_WINDOW:, 1].tolist())
        return math.exp(latest[len(latest) // 2])

    def is_clearly_under(self, limit: float) -> bool:
        return self.level() * math.exp(2 * _noise(self.points[-_SEARCHED:, 1])) < limit

    def climb(self, rise: float, least: float) -> Climb | None:
        """Return a climb that has not passed, of at least the fraction `rise` and of `least`."""
        steps, values = self.points.T
        if len(values) < 2 * _WINDOW:
            return None
        high = self.level()
        needed = min(high / (1 + rise), high - least)
        offset = max(len(values) - _SEARCHED, 0)
        # Nearly every call ends here.
        if needed <= 0 or (values[offset:] < math.log(needed)).sum() <= _WINDOW // 2:
            return None
        levels = _running_median(values[offset:], _WINDOW)
        lowest = int(levels.argmin())
        first = offset + lowest
        noise = _noise(values[min(first, len(values) - 2 * _WINDOW) :])
        if levels[lowest] >= min(math.log(needed), levels[-1] - _NOISES * noise):
            return None
        start, end, is_ramp = _fit_ramp(values[first:], noise)
        start += first
        end += first
        base = float(np.median(values[first : max(start + 1, first + _WINDOW)]))
        height = math.log(high) - base
        if len(values) - start <= _WINDOW or math.exp(base) >= needed or height < _NOISES * noise:
            return None
        is_falling = levels[lowest:].max() - levels[-1] > max(height / 2, 2 * noise)
        if is_falling or height < _SWINGS * _largest_swing(values, start):
            return None
        # Several jumps look like a ramp at a coarse scale.
        is_gradual = is_ramp and all(
            scale.jumps(steps[first], steps[start], steps[end]) < height / 2
            for scale in [self, *self._finer]
        )
        # A jump is dated by its first high value, as a spike is.
        is_high = values[start:] > base + height / 2
        since = start if is_gradual else start + int(is_high.argmax())
        span = int(steps[since]), int(steps[-1])
        return Climb(*span, math.exp(base), high, is_gradual, len(self._finer))

    def jumps(self, since: float, start: float, end: float) -> float:
        """Return how far the curve has risen in jumps since a step, as a curriculum's does.

        Jumps are added to a fit of the ramp from `start` to `end`, while they clearly improve it.
        """
        steps, values = self.points[self.points[:, 0] >= since].T
        index = np.arange(len(values))
        columns = np.stack([np.ones(len(values)), steps, np.clip(steps, start, end)], 1)
        columns[:, 1:] = (columns[:, 1:] - since) / (steps[-1] - since)
        least = _CLEARLY * _noise(values) ** 2
        for _ in range(_MAX_JUMPS):
            basis = np.linalg.qr(columns)[0]
            errors = values - basis @ (basis.T @ values)
            # The product with a jump at each index is the sum from there on.
            squares = (len(values) - index) - np.square(basis[::-1].cumsum(0)[::-1]).sum(1)
            gains = errors[::-1].cumsum()[::-1] ** 2 / np.maximum(squares, 1e-6)
            if gains.max() <= least:
                break
            columns = np.column_stack([columns, index >= gains.argmax()])
        return float(np.linalg.lstsq(columns, values, rcond=None)[0][3:].sum())


class Scales:
    """A positive curve at resolutions of 1, 4, 16, ... values to a point.

    A short climb shows at a fine scale, and a long one under noise at a coarse one. Memory grows
    with the logarithm of the curve's length.
    """

    def __init__(self) -> None:
        self.scales = [Scale([])]

    def add(self, steps: Floats, values: Floats) -> list[Scale]:
        """Add values, and return the scales that have new points, the finest first."""
        points = np.stack([steps, np.log(values)], 1)
        index = 0
        while len(points):
            if index == len(self.scales):
                self.scales.append(Scale([*self.scales]))
            scale = self.scales[index]
            joined = np.concatenate([scale.points, points])
            waiting = joined[len(scale.points) - scale.unmerged :]
            scale.points = joined[-_MAX_POINTS:]
            scale.unmerged = len(waiting) % _FACTOR
            points = waiting[: len(waiting) - scale.unmerged].reshape(-1, _FACTOR, 2).mean(1)
            index += 1
        return self.scales[:index]


def _running_median(values: Floats, width: int) -> Floats:
    return np.sort(sliding_window_view(values, width))[:, width // 2]


def _noise(values: Floats) -> float:
    """Return the standard deviation of one point, from second differences, which ignore a trend."""
    return 0.6 * float(np.median(np.abs(np.diff(values, 2))))


def _fit_ramp(values: Floats, noise: float) -> tuple[int, int, bool]:
    """Fit a curve that is level, rises linearly and is level again, by least squares.

    Returns:
        Where the rise begins and ends, and whether it fits clearly better than a single jump.
    """
    index = np.arange(len(values))
    # The ramp from a to b is the difference of the columns a and b.
    hinges = np.maximum(index[:, None] - index, 0.0)
    hinges -= hinges.mean(0)
    gram = _times_hinges(hinges)
    products = _times_hinges(values - values.mean())
    lengths = index - index[:, None]
    squares = np.where(lengths > 0, gram.diagonal()[:, None] + gram.diagonal() - 2 * gram, np.inf)
    explained = np.maximum(products[:, None] - products, 0) ** 2 / squares
    start, end = np.unravel_index(explained.argmax(), explained.shape)
    # A jump may fall within a point, so a ramp over two intervals is also one.
    gain = explained.max() - explained[lengths <= 2].max()
    return int(start), int(end), bool(end - start >= 3 and gain > _CLEARLY * noise**2)


def _times_hinges(values: Floats) -> Floats:
    """Return the sum over t of max(t - a, 0) * values[t] for each a, in linear time."""
    sums = values[::-1].cumsum(0)
    products: Floats = (sums.cumsum(0) - sums)[::-1]
    return products


def _largest_swing(values: Floats, start: int) -> float:
    """Return the largest rise shortly before `start`, on the time scale of the climb since then.

    Cycles of the learning rate, epochs and unshuffled data all make a loss rise and fall again.
    """
    length = len(values) - start
    width = max(length // 8, 2) * 2 + 1
    before = values[max(start - 4 * length, 0) : start + 1]
    if len(before) <= width:
        return 0.0
    levels = _running_median(before, width)
    return float((levels - np.minimum.accumulate(levels)).max())
