"""Makes a long series small enough to draw, without hiding what happened in one step."""

import numpy as np

from tensorvitals.store.format.schemas import Column


def extremes(x: Column, y: Column, buckets: int) -> Column:
    """Return the indices to draw, in order. `x` must not fall.

    They are both ends and, of each of `buckets` equal parts of `x`, the first least and greatest
    finite value, and the first NaN, Inf and -Inf. So every point that is drawn is a real one.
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
    """Return the moving average in which each earlier value counts `weight` times the next.

    It is debiased, so it begins at the first value. NaN and Inf stay, and are left out of it.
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
