"""Compares dumped tensors element by element."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from tensorvitals.analysis.diff.names import NameMatcher
from tensorvitals.analysis.diff.pairing import Pairs, Readers
from tensorvitals.analysis.diff.result import Elements
from tensorvitals.analysis.diff.tolerance import Tolerance, distance, size
from tensorvitals.core.errors import ReadError
from tensorvitals.core.records import SeriesKey
from tensorvitals.core.saved_tensor import SavedTensor
from tensorvitals.core.utils.console import warn
from tensorvitals.core.utils.float_errors import ignore_float_errors
from tensorvitals.store.format.schemas import Column
from tensorvitals.store.read.step_set import StepSet

_CHUNK = 2**20  # values converted to float64 at a time


@dataclass(frozen=True)
class ElementComparison:
    """The result of comparing one dumped tensor between two runs."""

    dtypes: tuple[str, str]
    elements: Elements


class PairedDumps:
    """The tensors that both runs dumped in the steps of `pairs`. Values are read on demand."""

    def __init__(self, readers: Readers, names: NameMatcher, pairs: Pairs) -> None:
        self._names = names
        self._calls: list[dict[tuple[int, SeriesKey], list[SavedTensor]]] = []
        steps = StepSet.between(int(pairs.step[0]), int(pairs.step[-1]))
        for reader in readers:
            calls = defaultdict(list)
            for one in [] if pairs.rank is None else reader.tensors(steps, [pairs.rank]):
                calls[one.step, SeriesKey(one.name, one.signal, one.slot, one.mode)].append(one)
            self._calls.append(calls)
        left, right = ({step for step, _ in calls} for calls in self._calls)
        self.steps = sorted(left & right)

    def compare(
        self, step: int, series: SeriesKey, tolerance: Tolerance, rms: float
    ) -> ElementComparison | None:
        """Compare one series, or return None unless both runs have all calls in equal shapes."""
        partner = series._replace(name=self._names.in_b(series.name) or "")
        a = self._calls[0].get((step, series))
        b = self._calls[1].get((step, partner))
        if not a or not b or [one.shape for one in a] != [one.shape for one in b]:
            return None
        differing = 0
        count = 0
        worst: tuple[float, tuple[int, ...], int, float, float] = (0.0, (), 0, 0.0, 0.0)
        for left, right in zip(a, b, strict=True):
            x = _value(left)
            y = _value(right)
            if x is None or y is None:
                return None
            x = _as_reals(x)
            y = _as_reals(y)
            shape = x.shape
            x = x.reshape(-1)
            y = y.reshape(-1)
            count += len(x)
            for start in range(0, len(x), _CHUNK):
                p = x[start : start + _CHUNK]
                q = y[start : start + _CHUNK]
                apart = _distances(p, q, tolerance, rms)
                differing += int(np.count_nonzero(apart))
                if apart[at := int(apart.argmax())] > worst[0]:
                    index = tuple(map(int, np.unravel_index(start + at, shape)))
                    worst = float(apart[at]), index, left.call, p[at].item(), q[at].item()
        return ElementComparison(
            (str(a[0].dtype), str(b[0].dtype)), Elements(differing, count, *worst)
        )


def _value(tensor: SavedTensor) -> Column | None:
    try:
        return tensor.value()
    except ReadError as error:
        warn(f"{error} Its tensors are compared by their statistics.")
        return None


def _as_reals(values: Column) -> Column:
    return np.stack([values.real, values.imag], -1) if values.dtype.kind == "c" else values


@ignore_float_errors
def _distances(a: Column, b: Column, tolerance: Tolerance, rms: float) -> Column:
    """Return how far apart the values are, and 0 for those that count as equal."""
    x = a.astype(np.float64)
    y = b.astype(np.float64)
    apart = distance(x, y)
    if a.dtype.kind in "biu" and b.dtype.kind in "biu":
        return np.where(a != b, np.maximum(apart, 1), 0)  # float64 cannot hold every int64
    if tolerance.is_exact:
        other_zero = (x == 0) & (y == 0) & (np.signbit(x) != np.signbit(y))
        return np.where(other_zero, np.finfo(np.float64).smallest_subnormal, apart)
    # A value near zero often results from cancellation, and carries the larger terms' rounding.
    return np.where(tolerance.exceeded(apart, np.fmax(size(x, y), rms)), apart, 0)
