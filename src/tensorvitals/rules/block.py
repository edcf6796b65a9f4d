"""A few consecutive steps, laid out as arrays for the rules."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorvitals.records import ROW, Series, UnitActivity

Floats = NDArray[np.float64]


class Columns:
    """Gives each series a lasting column among those of its signal, in the order first met."""

    def __init__(self, series: list[Series]) -> None:
        self.series = series
        self.groups: dict[tuple[str, str], list[Series]] = {}
        self._group = self._column = np.zeros(0, np.intp)

    def place(self, indices: NDArray[np.integer]) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
        """Return, for each index of a series, the number of its group and its column there."""
        if (missing := len(self.series) - len(self._group)) > 0:
            self._group = np.pad(self._group, (0, missing), constant_values=-1)
            self._column = np.pad(self._column, (0, missing))
        for index in dict.fromkeys(indices[self._group[indices] < 0].tolist()):
            series = self.series[index]
            group = self.groups.setdefault((series.signal, series.mode), [])
            self._group[index] = list(self.groups).index((series.signal, series.mode))
            self._column[index] = len(group)
            group.append(series)
        return self._group[indices], self._column[indices]


class Grid:
    """One signal's statistics: a row for each of `steps`, a column for each of `names`.

    Each statistic (`rms`, `max`, `zeros`, `count`, ...) is an attribute, a float array that is
    NaN where `present` is false. Columns are in execution order, and keep their place from block
    to block: later blocks only add to them.
    """

    def __init__(
        self,
        steps: NDArray[np.int64],
        series: list[Series],
        rows: NDArray[np.void],
        row_at: NDArray[np.intp],
    ) -> None:
        self.steps, self.series = steps, series
        self.present = row_at >= 0
        self._rows, self._row_at = rows, row_at

    @functools.cached_property
    def names(self) -> list[str]:
        return [series.name for series in self.series]

    @functools.cached_property
    def fingerprint(self) -> NDArray[np.uint64]:
        return np.where(self.present, self._rows["fingerprint"][self._row_at], np.uint64(0))

    def __getattr__(self, statistic: str) -> Floats:
        if statistic not in (ROW.names or ()):
            raise AttributeError(f"There is no statistic {statistic!r}. Choose from {ROW.names}.")
        values = np.where(self.present, self._rows[statistic][self._row_at], np.nan)
        setattr(self, statistic, values)
        return values

    def only(self, wanted: Callable[[str], bool]) -> "Grid":
        keep = [column for column, name in enumerate(self.names) if wanted(name)]
        return Grid(self.steps, [self.series[c] for c in keep], self._rows, self._row_at[:, keep])


class Block:
    """The steps from `first` to `last`. `steps` are those of them that have layer statistics."""

    def __init__(
        self,
        span: range,
        rows: NDArray[np.void],
        columns: Columns,
        metrics: dict[str, list[tuple[int, float]]],
        units: list[UnitActivity],
    ) -> None:
        self.first, self.last = span[0], span[-1]
        self.metric_names = list(metrics)
        self._rows, self._columns, self._metrics, self._units = rows, columns, metrics, units
        self._group, self._column = columns.place(rows["series"])
        step = np.ascontiguousarray(rows["step"])
        begins_step = np.diff(step, prepend=-1) != 0
        self.steps: NDArray[np.int64] = step[begins_step]
        self._step_index = begins_step.cumsum() - 1
        self._grids: dict[tuple[str, str], Grid] = {}

    def stats(self, signal: str, mode: str = "train") -> Grid:
        key = signal, mode
        if key not in self._grids:
            series = list(self._columns.groups.get(key, ()))
            row_at = np.full((len(self.steps), len(series)), -1, np.intp)
            if series:
                own = np.flatnonzero(self._group == list(self._columns.groups).index(key))
                row_at[self._step_index[own], self._column[own]] = own
            self._grids[key] = Grid(self.steps, series, self._rows, row_at)
        return self._grids[key]

    def metric(self, name: str) -> tuple[NDArray[np.int64], Floats]:
        """Return the steps and the values logged under `name`, in the order logged."""
        pairs: Any = np.array(self._metrics.get(name, ()), np.float64).reshape(-1, 2)
        return pairs[:, 0].astype(np.int64), pairs[:, 1]

    def units(self) -> Iterator[tuple[str, UnitActivity]]:
        """Yield the name and the per-unit activity of each layer, in steps that took it."""
        for record in self._units:
            yield self._columns.series[record.series].name, record
