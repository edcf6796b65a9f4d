"""Finds a gradual, lasting rise at the end of a noisy curve, for the `divergence` rule."""

import math
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tensorvitals.rules.engine.block import Floats
from tensorvitals.rules.engine.metric_history import noise_of

_FACTOR = 4  # points of one scale to a point of the next
_MAX_POINTS = 640  # of a scale
_SEARCHED = 160  # the latest points; a longer climb shows at the next scale
_WINDOW = 7  # points whose median is a level
_NOISES = 2.5  # the least rise, in standard deviations of one point
_SWINGS = 2.0  # the least rise, in multiples of an earlier one that passed
_ERRATIC = 4.0  # times the noise before the climb
_CLEARLY = 16  # the squared error that a better fit must save, in variances of one point
_MAX_JUMPS = 6
_MAX_STAGES = 3  # more jumps fit any noisy ramp
_JUMP_COST = 6  # the squared error that a jump saves by chance, in the same unit
_LEAD = 2  # by which a ramp must beat the jumps, in the same unit
_MANY_POINTS = 225  # with fewer, a stage is easily missed, and the lead must be larger


class Climb(NamedTuple):
    """A rise from the level `low` at step `start` to the level `high` at step `end`."""

    start: int
    top: int  # the step at which it levelled off
    end: int
    low: float
    high: float
    noise: float  # of one point at its scale, as a logarithm
    is_gradual: bool
    may_be_stages: bool  # the noise could hide that it consists of a few jumps
    is_erratic: bool  # the noise grew several times over
    dropped_from: float  # the level before a sudden drop that preceded it, or 0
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
        return self.level() * math.exp(2 * noise_of(self.points[-_SEARCHED:, 1])) < limit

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
        noise = noise_of(values[min(first, len(values) - 2 * _WINDOW) :])
        if levels[lowest] >= min(math.log(needed), levels[-1] - _NOISES * noise):
            return None
        start, end, is_ramp = _fit_ramp(values[first:], noise)
        start += first
        end += first
        # The later half of the time before the ramp may already drift upwards.
        base = float(np.median(values[first : max((first + start) // 2 + 1, first + _WINDOW)]))
        height = math.log(high) - base
        if len(values) - start <= _WINDOW or math.exp(base) >= needed or height < _NOISES * noise:
            return None
        is_falling = levels[lowest:].max() - levels[-1] > max(height / 2, 2 * noise)
        if is_falling or height < _SWINGS * _largest_swing(values, start):
            return None
        # Several jumps look like a ramp at a coarse scale.
        span = steps[first], steps[start], steps[end]
        is_gradual = is_ramp and all(
            scale.jumps_beside_ramp(*span) < height / 2 for scale in [self, *self._finer]
        )
        # A jump is dated by its first high value, as a spike is.
        is_high = values[start:] > base + height / 2
        since = start if is_gradual else start + int(is_high.argmax())
        finest = next(s for s in [*self._finer, self] if s.points[0, 0] <= steps[first])
        return Climb(
            start=int(steps[since]),
            top=int(steps[end]),
            end=int(steps[-1]),
            low=math.exp(base),
            high=high,
            noise=noise,
            is_gradual=is_gradual,
            may_be_stages=not is_gradual or finest.fits_stages(*span),
            is_erratic=finest.has_grown_noisy(steps[start]),
            dropped_from=max(s.level_before_drop(steps[start], base) for s in [self, *self._finer]),
            scale=len(self._finer),
        )

    def jumps_beside_ramp(self, since: float, start: float, end: float) -> float:
        """Return how far the curve has risen in jumps since a step, as a curriculum's does.

        Jumps are added to a fit of the ramp from `start` to `end`, while they clearly improve it.
        """
        steps, values = self._since(since)
        return float(_fit_jumps(values, [steps, np.clip(steps, start, end)], _CLEARLY)[0].sum())

    def fits_stages(self, since: float, start: float, end: float) -> bool:
        """Return whether a few jumps fit the curve since a step about as well as the ramp does."""
        steps, values = self._since(since)
        jumps, error = _fit_jumps(values, [], _JUMP_COST, _MAX_STAGES)
        _, ramp_error = _fit_jumps(values, [np.clip(steps, start, end)], math.inf)
        lead = _LEAD * max(_MANY_POINTS / len(values), 1)
        return error + _JUMP_COST * (len(jumps) - 1) < ramp_error + lead

    def has_grown_noisy(self, start: float) -> bool:
        before = self.points[self.points[:, 0] <= start, 1][-_SEARCHED:]
        after = self._since(start)[1]
        is_known = min(len(before), len(after)) >= 4 * _WINDOW
        return is_known and noise_of(after) > _ERRATIC * noise_of(before)

    def level_before_drop(self, start: float, base: float) -> float:
        """Return the level from which the curve suddenly dropped to `base` before a step, or 0."""
        steps, values = self.points.T
        index = int(np.searchsorted(steps, start))
        before = values[max(index - 4 * (len(values) - index), 0) : index + _WINDOW]
        if len(before) < 3 * _WINDOW:
            return 0.0
        levels = _running_median(before, _WINDOW)
        falls = levels[:-_WINDOW] - levels[_WINDOW:]
        # A curve that was already falling has not dropped suddenly.
        is_drop = falls[_WINDOW:] > np.maximum(_NOISES * noise_of(before), 4 * falls[:-_WINDOW])
        tops = levels[_WINDOW:-_WINDOW]
        is_drop &= falls[_WINDOW:] > (tops - base) / 2
        return float(np.exp(tops[is_drop][-1:]).max(initial=0))

    def _since(self, step: float) -> Floats:
        return self.points[self.points[:, 0] >= step].T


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


def _fit_jumps(
    values: Floats, trends: list[Floats], least: float, most: int = _MAX_JUMPS
) -> tuple[Floats, float]:
    """Fit a constant and `trends`, and add jumps while each saves a squared error of `least`.

    Returns:
        The jumps' heights in their order, and the squared error, in variances of one point.
    """
    index = np.arange(len(values))
    scaled = [(trend - trend[0]) / max(np.ptp(trend), 1) for trend in trends]
    variance = max(noise_of(values) ** 2, 1e-12)
    places: list[int] = []
    while True:
        columns = np.column_stack(
            [np.ones(len(values)), *scaled, *(index >= place for place in sorted(places))]
        )
        basis = np.linalg.qr(columns)[0]
        errors = values - basis @ (basis.T @ values)
        # The product with a jump at each index is the sum from there on.
        squares = (len(values) - index) - np.square(basis[::-1].cumsum(0)[::-1]).sum(1)
        gains = errors[::-1].cumsum()[::-1] ** 2 / np.maximum(squares, 1e-6)
        if len(places) == most or gains.max() <= least * variance:
            heights = np.linalg.lstsq(columns, values, rcond=None)[0][1 + len(trends) :]
            return heights.astype(np.float64), float(errors @ errors) / variance
        places.append(int(gains.argmax()))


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
