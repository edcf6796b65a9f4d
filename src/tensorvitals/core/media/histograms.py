"""Histograms of the user's own values, which can be accumulated over many calls."""

import math
import numbers
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorvitals.core.media.base import Data, Loggable, as_array
from tensorvitals.core.utils.float_errors import ignore_float_errors

Floats = NDArray[np.float64]

_MAX_BINS = 4096


class Histogram(Loggable):
    """A histogram for `run.log`. NaN and Inf are counted separately from the bins.

    Args:
        values: A tensor, array or list of real numbers, of any shape.
        bins: The number of bins, from 2 to 4,096, or a list of rising edges.
        over: Accumulate the values of all calls under this name into one histogram for each "step",
            each "epoch", or each so many steps. The counts are exact and take constant memory.
            Unless you give edges, the bins are then a power of two wide, and there are between
            `bins / 2` and `bins` of them. By default each call logs its own histogram.

    Example:
        ```python
        run.log(confidence=vitals.Histogram(logits.softmax(1).amax(1), over="epoch"))
        ```
    """

    kind = "histogram"

    def __init__(self, values: Any, *, bins: Any = 64, over: int | str | None = None) -> None:
        self.over = over
        self._values = values
        self._bins = bins

    def to_data(self) -> Data:
        """Count the values. `run.log` calls this.

        Returns:
            `edges`, `counts` and `not_finite`, and of the finite values `count`, `min`, `max`,
                `sum` and `sum_squares`.

        Raises:
            ValueError: The values or the bins are invalid.
        """
        values, bins = self.read()
        finite = values[np.isfinite(values)]
        accumulator = HistogramAccumulator(
            _even_edges(finite, bins) if isinstance(bins, int) else bins
        )
        accumulator.add(values)
        return accumulator.to_data()

    def read(self) -> tuple[Floats, int | Floats]:
        """Check and copy the arguments, without counting.

        Returns:
            The values as a flat float64 array, and the number of bins or their edges.

        Raises:
            ValueError: The values or the bins are invalid.
        """
        values = as_array(self._values, "a histogram's values").astype(np.float64).ravel()
        if isinstance(self._bins, numbers.Integral):
            if not 2 <= int(self._bins) <= _MAX_BINS:
                raise ValueError(f"bins={self._bins} must be from 2 to {_MAX_BINS}")
            return values, int(self._bins)
        edges = as_array(self._bins, "the edges of the bins").astype(np.float64)
        is_list = edges.ndim == 1 and 2 <= len(edges) <= _MAX_BINS + 1
        if not (is_list and np.isfinite(edges).all() and (np.diff(edges) > 0).all()):
            raise ValueError("bins must be a number, or a list of finite edges that rise")
        return values, edges


class HistogramAccumulator:
    """Accumulates exact histogram counts in constant memory.

    With no edges given, a bin's width is a power of two. When the range of the values grows,
    neighbouring bins can then be merged without moving any value across an edge.
    """

    def __init__(self, bins: int | Floats) -> None:
        self._edges = None if isinstance(bins, int) else bins
        self._max_bins = bins if isinstance(bins, int) else len(bins) - 1
        self._counts = np.zeros(0 if self._edges is None else self._max_bins, np.int64)
        self._exponent = 0  # a bin is 2**exponent wide
        self._first = 0  # the first bin's lower edge, in bin widths
        self._low = math.inf
        self._high = -math.inf
        self._count = 0
        self._not_finite = 0
        self._sum = 0.0
        self._squares = 0.0

    @ignore_float_errors
    def add(self, values: Floats) -> None:
        finite = values[np.isfinite(values)]
        self._not_finite += len(values) - len(finite)
        if not len(finite):
            return
        self._low = min(self._low, finite.min())
        self._high = max(self._high, finite.max())
        self._count += len(finite)
        self._sum += float(finite.sum())
        self._squares += float(np.square(finite).sum())
        if self._edges is not None:
            self._counts += np.histogram(finite, self._edges)[0]
            return
        self._widen()
        places = _bin_numbers(finite, self._exponent) - self._first
        self._counts += np.bincount(places, minlength=len(self._counts))

    @ignore_float_errors
    def to_data(self) -> Data:
        edges = self._edges
        counts = self._counts.copy()
        if edges is None:
            counts = counts if len(counts) else np.zeros(1, np.int64)
            edges = np.ldexp(self._first + np.arange(len(counts) + 1.0), self._exponent)
        low, high = (self._low, self._high) if self._count else (math.nan, math.nan)
        return {
            "edges": edges,
            "counts": counts,
            "count": self._count,
            "not_finite": self._not_finite,
            "min": float(low),
            "max": float(high),
            "sum": self._sum,
            "sum_squares": self._squares,
        }

    def _widen(self) -> None:
        ends = np.array([self._low, self._high])
        # Finer than this, the number of a bin would not be exact.
        exponent = max(math.frexp(np.abs(ends).max())[1] - 40, -1022) if ends.any() else -1022
        exponent = max(exponent, self._exponent) if len(self._counts) else exponent
        while np.ptp(_bin_numbers(ends, exponent)) >= self._max_bins:
            exponent += 1
        first, last = _bin_numbers(ends, exponent).tolist()
        counts = np.zeros(last - first + 1, np.int64)
        if len(self._counts):
            earlier = self._first + np.arange(len(self._counts))
            np.add.at(counts, (earlier >> min(exponent - self._exponent, 62)) - first, self._counts)
        self._counts = counts
        self._exponent = exponent
        self._first = first


def _bin_numbers(values: Floats, exponent: int) -> NDArray[np.int64]:
    numbers = np.floor(np.ldexp(values, -exponent)).astype(np.int64)
    return np.where(values < 0, np.minimum(numbers, -1), numbers)  # a tiny value rounds to -0


@ignore_float_errors
def _even_edges(finite: Floats, bins: int) -> Floats:
    low, high = (finite.min(), finite.max()) if len(finite) else (0.0, 1.0)
    if low == high:
        low = low - max(0.5, abs(low) / 1e6)
        high = high + max(0.5, abs(high) / 1e6)
    # Halved, since the whole span may overflow. Values very close together get fewer bins.
    edges = np.linspace(low / 2, high / 2, bins + 1) * 2
    edges[[0, -1]] = low, high
    return np.unique(np.nan_to_num(edges))
