"""Evaluates filters on a field, from its column or, where possible, from the manifest alone."""

import operator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tensorvitals.core.errors import UsageError
from tensorvitals.core.media.base import is_tensor
from tensorvitals.core.utils.float_errors import ignore_float_errors
from tensorvitals.samples.batch import Column, objects
from tensorvitals.samples.columns import present_in
from tensorvitals.samples.manifest import Shard
from tensorvitals.samples.schema import Type

_ORDERS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_OPERATORS = ("==", "!=", *_ORDERS, "in", "not in")


class Condition(NamedTuple):
    """One comparison of `Samples.where`. Only "in" and "not in" have more than one value."""

    field: str
    operator: str
    values: tuple[Any, ...]

    @classmethod
    def of(cls, field: str, kind: Type, sign: Any, value: Any) -> "Condition":
        if sign not in _OPERATORS:
            raise UsageError(f"The operator {sign!r} is not one of {', '.join(_OPERATORS)}.")
        value = _plain(value)
        if sign.endswith("in") and not isinstance(value, list | tuple | set | frozenset | range):
            raise UsageError(f"{sign!r} takes a list of values, not {value!r}.")
        values = tuple(map(_plain, value)) if sign.endswith("in") else (value,)
        for one in values:
            fits = isinstance(one, str if kind == "string" else int | float)
            if not fits and (one is not None or sign in _ORDERS):
                raise UsageError(f"Field {field!r} is {kind}, and cannot be {sign} {one!r}.")
        if kind == "float32":  # so that a loss logged as 0.1 equals 0.1
            values = tuple(map(_as_float32, values))
        return cls(field, sign, values)

    @ignore_float_errors
    def mask(self, column: Column) -> NDArray[np.bool_]:
        """Return which values meet the condition.

        NaN equals NaN and is larger than any number. None is neither larger nor smaller.
        """
        column = _exactly_comparable(column, self.values)
        present = present_in(column)
        found = np.zeros(len(column), bool)
        known = column[present]
        if self.operator in _ORDERS:
            compare = _ORDERS[self.operator]
            value = self.values[0]
            nans = known != known
            either = nans | (value != value)
            by_nan = compare(nans, value != value)
            found[present] = np.where(either, by_nan, compare(known, value))
            return found
        wanted = set(self.values)
        if column.dtype == object or len(wanted) > 8:
            found[:] = [value in wanted for value in column.tolist()]
        else:
            for value in wanted - {None}:
                found |= column == value
        if any(value != value for value in wanted):
            found |= column != column
        return found if self.operator in ("==", "in") else ~found

    def count_in(self, shard: Shard) -> int | None:
        """Return how many of a shard's rows match, or None if the manifest does not say."""
        if self.field in shard.counts:
            values, counts = shard.counts[self.field]
            if self.operator == "==":  # a fast path, since paging asks every earlier shard
                return counts[values.index(self.values[0])] if self.values[0] in values else 0
            return int(np.array(counts)[self.mask(objects(values))].sum())
        if self.field in shard.ranges:
            low, high = ends = shard.ranges[self.field]
            if self.operator in _ORDERS:
                return {0: 0, 2: shard.rows}.get(int(self.mask(objects(ends)).sum()))
            if not any(value is not None and low <= value <= high for value in self.values):
                return 0 if self.operator in ("==", "in") else shard.rows
        return None


def _exactly_comparable(column: Column, values: tuple[Any, ...]) -> Column:
    """Convert a column so that NumPy compares without rounding, as the manifest's counts do."""
    if any(isinstance(value, int | float) and 2**53 <= abs(value) < np.inf for value in values):
        return column.astype(object)
    return column.astype(np.float64) if column.dtype == np.float32 else column


def _plain(value: Any) -> Any:
    is_array = is_tensor(value) or isinstance(value, np.ndarray | np.generic)
    return value.tolist() if is_array else value


def _as_float32(value: Any) -> Any:
    is_in_range = isinstance(value, float) and abs(value) <= float(np.finfo(np.float32).max)
    return float(np.float32(value)) if is_in_range else value
