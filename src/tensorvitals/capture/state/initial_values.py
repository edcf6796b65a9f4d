"""Tells from a tensor's statistics whether it was ever trained, loaded or filled."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from tensorvitals.stats.moments import Moments

MIN_VALUES = 128  # fewer cannot be told from trained weights
_SIGMAS = 4.0
_ROUNDING = 0.004  # of bfloat16


class Initializer(NamedTuple):
    """A uniform distribution with its bound, or a normal one with its standard deviation."""

    is_uniform: bool
    scale: float

    def __str__(self) -> str:
        kind = "uniform within ±" if self.is_uniform else "normal with a standard deviation of "
        return f"{kind}{self.scale:.3g}"


def initializer_of(moments: Moments, shape: Sequence[int]) -> Initializer | None:
    """Return the common initializer whose distribution a weight matrix follows, or None."""
    count = moments.size
    if count < MIN_VALUES or moments.flags or not moments.m2 > 0:
        return None
    fan_in = math.prod(shape[1:])
    fan_out = shape[0] * math.prod(shape[2:])
    error = _SIGMAS / math.sqrt(count)
    std = math.sqrt(moments.m2 / count)
    peak = max(moments.max, -moments.min)
    if abs(moments.mean) > error * std:
        return None
    for bound in map(math.sqrt, (1 / fan_in, 6 / fan_in, 6 / (fan_in + fan_out))):
        # Any training takes some values past the bound.
        fills_bound = 1 - 12 / count - _ROUNDING <= peak / bound <= 1 + _ROUNDING
        if fills_bound and _is_near(std * math.sqrt(3), bound, 0.45 * error):
            return Initializer(True, bound)
    if _is_near(moments.abs_sum / count, std * math.sqrt(2 / math.pi), 0.27 * error):
        for variance in (1, 0.02**2, 2 / fan_in, 2 / fan_out, 2 / (fan_in + fan_out)):
            if _is_near(std, math.sqrt(variance), 0.71 * error):
                return Initializer(False, math.sqrt(variance))
    return None


def looks_uninitialized(moments: Moments) -> bool:
    """Return whether floating-point values look like the memory that `torch.empty` returns."""
    if not moments.finite:
        return False  # a placeholder, filled with NaN or Inf on purpose
    peak = max(moments.max, -moments.min)
    if peak < 1e20:
        return 0 < peak < 1e-30 and moments.min != moments.max
    # Masks hold the largest value of their type, half of it, or a power of ten.
    is_chosen = peak > 1.6e38 or _is_near(peak, 10.0 ** round(math.log10(peak)), 0.0)
    return moments.nans > 0 or (not is_chosen and moments.min < 1e-30)


def _is_near(value: float, expected: float, tolerance: float) -> bool:
    return abs(value - expected) <= (tolerance + _ROUNDING) * expected
