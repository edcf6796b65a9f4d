"""Downsamples and smooths a long series for drawing, without hiding single-step events."""

import numpy as np

from tensorvitals.store.format.schemas import Column


def extremes(x: Column, y: Column, buckets: int) -> Column:
    """Return the sorted indices of the points to draw. `x` must be non-decreasing.

    `x` is split into `buckets` equal ranges. Each keeps its first minimum, maximum, NaN, Inf and
    -Inf, and both endpoints are kept too. Every point drawn is therefore a real one.
    """
    if len(x) <= 2 * buckets:
        return np.arange(len(x))
    edges = np.linspace(x[0], x[-1], buckets, endpoint=False)
    starts = np.unique(np.append(0, np.searchsorted(x, edges[1:])))
    starts = starts[starts < len(x)]
    sizes = np.diff(starts, append=len(x))
    is_finite = np.isfinite(y)
    finite = y
    wanted = []
    if not is_finite.all():
        finite = np.where(is_finite, y, np.nan)
        wanted = [np.isnan(y), y == np.inf, y == -np.inf]
    wanted += [
        finite == np.repeat(pick.reduceat(finite, starts), sizes) for pick in (np.fmin, np.fmax)
    ]
    firsts = [_first_from_each(starts, np.flatnonzero(is_wanted)) for is_wanted in wanted]
    return np.unique(np.concatenate([[0, len(x) - 1], *firsts]))


def smooth(y: Column, weight: float) -> Column:
    """Return the exponential moving average of `y`, with decay `weight`.

    The average is debiased, so it starts at the first value. NaN and Inf are passed through, and do
    not affect it.
    """
    is_finite = np.isfinite(y)
    finite = y[is_finite]
    if weight <= 0 or not len(finite):
        return y
    sums = finite * (1 - weight)
    # Each pass doubles how far back the sums reach, so a million values take twenty at most.
    reach = 1
    while reach < len(sums) and (factor := weight**reach) > 0:
        sums[reach:] += factor * sums[:-reach]
        reach *= 2
    weights = -np.expm1(np.arange(1, len(sums) + 1) * np.log(weight))
    smoothed = y.astype(np.float64)
    # Rounding must not make a constant series wobble.
    smoothed[is_finite] = np.clip(sums / weights, finite.min(), finite.max())
    return smoothed


def _first_from_each(starts: Column, indices: Column) -> Column:
    at = np.searchsorted(indices, starts)
    return np.asarray(indices[at[at < len(indices)]])
