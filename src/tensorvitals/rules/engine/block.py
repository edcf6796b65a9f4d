"""A few consecutive steps, laid out as arrays for the rules."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorvitals.core.errors import UsageError
from tensorvitals.core.module_names import lineage
from tensorvitals.core.records import (
    MODES,
    PARAMETER_SIGNALS,
    ROW,
    TIMING,
    Fact,
    SeriesKey,
    UnitActivity,
)
from tensorvitals.rules.engine.block_metrics import BlockMetrics
from tensorvitals.rules.engine.loss_trend import LossTrend
from tensorvitals.rules.engine.model_info import ModelInfo

Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]
Trait = Callable[[ModelInfo, SeriesKey], Any]


class ColumnIndex:
    """Gives each series a lasting column among those of its signal, in the order first met."""

    def __init__(self, series: list[SeriesKey]) -> None:
        self.series = series
        self.groups: dict[tuple[str, str], list[SeriesKey]] = {}
        self.model = ModelInfo()
        self._group = self._column = np.zeros(0, np.intp)
        self._cache: dict[object, tuple[object, Any]] = {}

    def cached(self, key: object, state: object, compute: Callable[[], Any]) -> Any:
        """Work that takes Python for each column is done again only when `state` changes."""
        if key not in self._cache or self._cache[key][0] != state:
            self._cache[key] = state, compute()
        return self._cache[key][1]

    def locate(self, indices: NDArray[np.integer]) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
        """Return, for each index of a series, the number of its group and its column there."""
        if (missing := len(self.series) - len(self._group)) > 0:
            # `_group` is written last each time, so that work cut short is done again.
            self._column = np.pad(self._column[: len(self._group)], (0, missing))
            self._group = np.pad(self._group, (0, missing), constant_values=-1)
        for index in dict.fromkeys(indices[self._group[indices] < 0].tolist()):
            series = self.series[index]
            group = self.groups.setdefault((series.signal, series.mode), [])
            if group[-1:] != [series]:
                group.append(series)
            self._column[index] = len(group) - 1
            self._group[index] = list(self.groups).index((series.signal, series.mode))
        return self._group[indices], self._column[indices]


class StatsGrid:
    """One signal's statistics: a row for each of `steps`, a column for each of `names`.

    Each statistic (`rms`, `max`, `zeros`, `count`, ...) is an attribute, a float array that is
    NaN where `present` is false. Columns are in execution order, and keep their place from block
    to block: later blocks only add to them.
    """

    def __init__(
        self,
        key: tuple[str, str],
        steps: NDArray[np.int64],
        series: list[SeriesKey],
        rows: NDArray[np.void],
        row_at: NDArray[np.intp],
    ) -> None:
        self.key = key
        self.steps = steps
        self.series = series
        self.present: Mask = row_at >= 0
        self._rows = rows
        self._row_at = row_at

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

    @functools.cached_property
    def zero_fraction(self) -> Floats:
        return self.zeros / self.count

    @functools.cached_property
    def norm(self) -> Floats:
        return self.rms * np.sqrt(self.count)

    @property
    def order(self) -> NDArray[np.intp]:
        """Each row's place among those of the block, which are in execution order; or -1."""
        return self._row_at

    def rearranged(self, columns: NDArray[np.intp], like: "StatsGrid") -> "StatsGrid":
        """Return these statistics under the names of `like`; a column of -1 is left empty."""
        nowhere = np.full((len(self.steps), 1), -1, np.intp)
        row_at = np.hstack([self._row_at, nowhere])[:, columns]
        return StatsGrid(like.key, self.steps, like.series, self._rows, row_at)


class Block:
    """The steps from `first` to `last`. `steps` are those of them that have layer statistics.

    `timings` has a record for each step, with the fields of `recording.timings()`. From a GPU they
    come late, so a step's record may be in the next block.
    """

    timings: NDArray[np.void] = np.empty(0, TIMING)

    def __init__(
        self,
        span: range,
        rows: NDArray[np.void],
        columns: ColumnIndex,
        metrics: BlockMetrics,
        units: list[UnitActivity],
        facts: list[Fact],
        progress: LossTrend,
        is_last: bool,
    ) -> None:
        self.first = span[0]
        self.last = span[-1]
        self.is_last = is_last
        self.metric_names = metrics.names()
        self.model = columns.model
        self.signals = columns.model.signals  # what `stats` accepts, with the probes' signals
        self.facts = facts
        self.progress = progress
        self._rows = rows
        self._columns = columns
        self._metrics = metrics
        self._units = units
        self._group, self._column = columns.locate(rows["series"])
        step = np.ascontiguousarray(rows["step"])
        begins_step = np.diff(step, prepend=-1) != 0
        self.steps: NDArray[np.int64] = step[begins_step]
        self._step_index = begins_step.cumsum() - 1
        self._grids: dict[object, StatsGrid] = {}

    def stats(self, signal: str, mode: str = "train") -> StatsGrid:
        key = signal, mode
        if key not in self._grids:
            if signal not in self.signals or mode not in MODES:
                raise UsageError(f"stats takes one of {self.signals} and of {MODES}, not {key}.")
            series = list(self._columns.groups.get(key, ()))
            row_at = np.full((len(self.steps), len(series)), -1, np.intp)
            if series:
                own = np.flatnonzero(self._group == list(self._columns.groups).index(key))
                row_at[self._step_index[own], self._column[own]] = own
            self._grids[key] = StatsGrid(key, self.steps, series, self._rows, row_at)
        return self._grids[key]

    def beside(self, grid: StatsGrid, signal: str) -> StatsGrid:
        """Return another signal, column for column with `grid`.

        A parameter is matched with its module, and a module with its `weight`.
        """
        key = grid.key, signal
        if key not in self._grids:
            self._grids[key] = self.stats(signal).rearranged(self.matches(grid, signal), grid)
        return self._grids[key]

    def matches(self, grid: StatsGrid, signal: str) -> NDArray[np.intp]:
        """Return the column of `signal` that goes with each of `grid`'s, or -1."""
        other = self.stats(signal)
        sizes = len(grid.series), len(other.series)
        found: NDArray[np.intp] = self._columns.cached(
            (grid.key, signal), sizes, lambda: _match(grid, other)
        )
        return found

    def trait(self, grid: StatsGrid, trait: Trait, dtype: type = bool) -> NDArray[Any]:
        """Return `trait(model, series)` for each column. Give the same function every time."""
        values: NDArray[Any] = self._columns.cached(
            (grid.key, trait),
            (len(grid.series), self.model.version),
            lambda: np.array([trait(self.model, series) for series in grid.series], dtype),
        )
        return values

    def metric(self, name: str) -> tuple[NDArray[np.int64], Floats]:
        """Return the steps and the values logged under `name`, in the order logged."""
        pairs = self._metrics.pairs(name)
        return pairs[:, 0].astype(np.int64), pairs[:, 1].copy()

    def curve(self, name: str | None) -> tuple[NDArray[np.int64], Floats]:
        """Return the steps that have finite values of a metric, in order, and their means."""
        steps, values = self.metric(name or "")
        finite = np.isfinite(values)
        if finite.all() and (steps[1:] > steps[:-1]).all():
            return steps, values
        steps, index = np.unique(steps[finite], return_inverse=True)
        return steps, np.bincount(index, values[finite]) / np.bincount(index)

    def at_steps(self, name: str) -> Floats:
        """Return a metric at each of `steps`, and NaN where it was not logged."""
        logged = dict(self._metrics.pairs(name).tolist())
        return np.array([logged.get(step, np.nan) for step in self.steps.tolist()], np.float64)

    def units(self) -> Iterator[tuple[str, UnitActivity]]:
        """Yield the name and the per-unit activity of each layer, in steps that took it."""
        for record in self._units:
            yield self._columns.series[record.series].name, record


def _match(grid: StatsGrid, other: StatsGrid) -> NDArray[np.intp]:
    columns = {(series.name, series.slot): column for column, series in enumerate(other.series)}
    from_parameter = grid.key[0] in PARAMETER_SIGNALS
    to_parameter = other.key[0] in PARAMETER_SIGNALS

    def column_of(series: SeriesKey) -> int:
        if from_parameter and not to_parameter:
            # Some modules are never called: attention only borrows its out_proj's weights.
            return next((columns[m, 0] for m in lineage(series.name) if (m, 0) in columns), -1)
        if to_parameter and not from_parameter:
            return columns.get((f"{series.name}.weight".lstrip("."), series.slot), -1)
        return columns.get((series.name, series.slot), -1)

    return np.array([column_of(series) for series in grid.series], np.intp)
