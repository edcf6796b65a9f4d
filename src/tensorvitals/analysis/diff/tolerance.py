"""Decides whether two numbers, or two rows of statistics, count as equal."""

import math
from dataclasses import dataclass
from numbers import Real

import numpy as np

from tensorvitals.core.errors import UsageError
from tensorvitals.core.utils.float_errors import ignore_float_errors
from tensorvitals.store.format.schemas import MOMENTS, Column

Columns = dict[str, Column]

# The same values, summed in another order, give moments that are this far apart at most.
NOISE = 1e-6
_EXTREMES = ("min", "max")


@dataclass(frozen=True)
class Tolerance:
    """The gap allowed between two values. The default allows none."""

    rtol: float = 0.0
    atol: float = 0.0

    @classmethod
    def of(cls, rtol: float | None, atol: float | None) -> "Tolerance":
        for name, value in (("rtol", rtol), ("atol", atol)):
            is_number = isinstance(value, Real) and not isinstance(value, bool)
            if value is not None and not (is_number and 0 <= value < math.inf):
                raise UsageError(f"{name} takes a number from 0 up, such as 1e-3, not {value!r}.")
        return cls(float(rtol or 0), float(atol or 0))

    @property
    def is_exact(self) -> bool:
        return not (self.rtol or self.atol)

    def exceeded(self, distances: Column, scale: Column, noise: float = 0.0) -> Column:
        beyond: Column = distances > self.atol + max(self.rtol, noise) * scale
        return beyond

    def stats_exceed(self, a: Columns, b: Columns) -> Column:
        """Mark the rows whose statistics differ by more than the tolerance and rounding allow."""
        apart = _counts_differ(a, b)
        for moment, scale in _scales(a, b).items():
            noise = 1e-12 if moment in _EXTREMES else NOISE
            apart |= self.exceeded(distance(a[moment], b[moment]), scale, noise)
        return apart | (a["zeros"] != b["zeros"]) if self.is_exact else apart


@ignore_float_errors
def distance(a: Column, b: Column) -> Column:
    """Return |a - b|. NaN is at no distance from NaN, and infinitely far from a number."""
    apart: Column = np.abs(a - b)
    apart[np.isnan(apart)] = np.inf
    apart[(a == b) | (np.isnan(a) & np.isnan(b))] = 0
    return apart


def size(*values: Column) -> Column:
    """Return the largest finite magnitude at each place."""
    largest: Column = np.max([np.where(np.isfinite(v), np.abs(v), 0) for v in values], axis=0)
    return largest


@ignore_float_errors
def relative(distances: Column, scale: Column) -> Column:
    return np.where(distances == 0, 0, distances / scale)


def gaps(a: Columns, b: Columns) -> Column:
    """Return the largest relative change among each row's statistics."""
    each = [relative(distance(a[m], b[m]), scale) for m, scale in _scales(a, b).items()]
    is_broken = (a["nans"] != b["nans"]) | (a["infs"] != b["infs"])
    return np.where(is_broken, np.inf, np.max(each, axis=0))


@ignore_float_errors
def holds_integers(rows: Columns) -> Column:
    """Mark the rows whose extremes and sums are all integers. A row carries no dtype."""
    whole: Column = (rows["min"] % 1 == 0) & (rows["max"] % 1 == 0)
    whole &= size(rows["min"], rows["max"]) <= 2.0**64  # excludes masks filled with finfo.min
    mean = rows["mean"]
    abs_mean = rows["abs_mean"]
    squares = rows["rms"] ** 2
    for average, scale in ((mean, abs_mean), (abs_mean, abs_mean), (squares, squares)):
        total = average * rows["count"]
        whole &= np.abs(total - np.round(total)) <= 1e-6 + 1e-13 * scale * rows["count"]
    return whole


def _counts_differ(a: Columns, b: Columns) -> Column:
    differ: Column = np.any([a[name] != b[name] for name in ("count", "nans", "infs")], axis=0)
    return differ


def _scales(a: Columns, b: Columns) -> Columns:
    # A mean may be near zero, so measure its change against the rms.
    typical = size(a["rms"], b["rms"])
    extreme = size(a["min"], a["max"], b["min"], b["max"])
    return {moment: extreme if moment in _EXTREMES else typical for moment in MOMENTS}
