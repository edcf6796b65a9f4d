"""The records of a few consecutive steps, as arrays for the rules."""

import copy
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
from tensorvitals.rules.engine.model_info import ModelInfo
from tensorvitals.rules.engine.progress import Progress

Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]
Trait = Callable[[ModelInfo, SeriesKey], Any]

_GRADIENTS = "weight_grad", "train"


class ColumnIndex:
    """Assigns each series a fixed column within its signal and mode, in order of appearance."""

    def __init__(self, series: list[SeriesKey]) -> None:
        self.series = series
        self.groups: dict[tuple[str, str], list[SeriesKey]] = {}
        self.model = ModelInfo()
        self._group = np.zeros(0, np.intp)
        self._column = np.zeros(0, np.intp)
        self._cache: dict[object, tuple[object, Any]] = {}

    def cached(self, key: object, state: object, compute: Callable[[], Any]) -> Any:
        """Return `compute()`, reusing the result for `key` until `state` changes."""
        if key not in self._cache or self._cache[key][0] != state:
            self._cache[key] = state, compute()
        return self._cache[key][1]

    def locate(self, indices: NDArray[np.integer]) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
        """Return the group number and the column of each series index."""
        if (missing := len(self.series) - len(self._group)) > 0:
            # `_group` is always written last, so that interrupted work is redone.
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
    """One signal's statistics, with a row for each of `steps` and a column for each of `names`.

    Each statistic (`rms`, `max`, `zeros`, `count`, ...) is an attribute: a float array that is NaN
    where `present` is false. Columns are in execution order. They keep their position from block to
    block, and later blocks only append new ones.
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
        """Each cell's position in the block's execution order, or -1 where it is absent."""
        return self._row_at

    def rearranged(self, columns: NDArray[np.intp], like: "StatsGrid") -> "StatsGrid":
        """Return these statistics under the names of `like`; a column of -1 is left empty."""
        nowhere = np.full((len(self.steps), 1), -1, np.intp)
        row_at = np.hstack([self._row_at, nowhere])[:, columns]
        return StatsGrid(like.key, self.steps, like.series, self._rows, row_at)


class Block:
    """The records of a few consecutive steps, which `Rule.check` receives.

    Blocks are created by tensorvitals, not by rules.

    Attributes:
        first: The block's first step.
        last: The block's last step.
        steps: The steps of the block that have layer statistics. On a GPU these are the steps in
            which layers were read; `with_unread_steps` also has the others.
        is_last: Whether this is the final block of the run.
        signals: The signals that `stats` accepts: the built-in ones, and those of the probes.
        metric_names: The names of the metrics logged in these steps.
        all_metric_names: The names of those logged so far in the run.
        facts: The events of these steps, other than losses.
        timings: A NumPy record for each step, with the fields of `Recording.timings` except `rank`.
            GPU timings arrive late, so a step's record may be in the next block.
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
        progress: Progress,
        is_last: bool,
    ) -> None:
        self.first = span[0]
        self.last = span[-1]
        self.is_last = is_last
        self.metric_names = metrics.names()
        self.all_metric_names = progress.add_names(self.metric_names)
        self.model = columns.model
        self.signals = columns.model.signals
        self.facts = facts
        self.progress = progress
        self._columns = columns
        self._metrics = metrics
        self._units = units
        self._whole: Block | None = None
        self._take(rows)
        groups = list(columns.groups)
        if self.model.is_sampled and _GRADIENTS in groups and len(groups) > 1:
            self._whole = copy.copy(self)
            read = rows["step"][self._group != groups.index(_GRADIENTS)]
            self._take(rows[np.isin(rows["step"], read)])

    @property
    def with_unread_steps(self) -> "Block":
        """This block, with the steps that recorded only "weight_grad" among its `steps`."""
        return self._whole or self

    def _take(self, rows: NDArray[np.void]) -> None:
        self._rows = rows
        self._group, self._column = self._columns.locate(rows["series"])
        step = np.ascontiguousarray(rows["step"])
        begins_step = np.diff(step, prepend=-1) != 0
        self.steps: NDArray[np.int64] = step[begins_step]
        self._step_index = begins_step.cumsum() - 1
        self._grids: dict[object, StatsGrid] = {}

    def stats(self, signal: str, mode: str = "train") -> StatsGrid:
        """Return the statistics of one signal.

        Args:
            signal: A signal's name, such as "output" or "weight_grad".
            mode: "train", or "eval" for validation passes.

        Returns:
            A grid with `steps`, `names`, `present`, and each statistic (`rms`, `max`, `zeros`, ...)
            as an array of steps by names. A statistic is NaN where the tensor was not recorded.

        Raises:
            UsageError: The signal or the mode is unknown.
        """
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
        """Return the statistics of another signal, aligned column for column with `grid`.

        A parameter is matched with its module, and a module with its `weight`.

        Args:
            grid: A result of `stats`.
            signal: The signal to align with it.

        Returns:
            A grid with the names of `grid`. Columns with no match are NaN.
        """
        key = grid.key, signal
        if key not in self._grids:
            self._grids[key] = self.stats(signal).rearranged(self.matches(grid, signal), grid)
        return self._grids[key]

    def matches(self, grid: StatsGrid, signal: str) -> NDArray[np.intp]:
        """Return the column of `stats(signal)` that matches each column of `grid`, or -1.

        Args:
            grid: A result of `stats`.
            signal: The signal to match with, as in `beside`.
        """
        other = self.stats(signal)
        sizes = len(grid.series), len(other.series)
        found: NDArray[np.intp] = self._columns.cached(
            (grid.key, signal), sizes, lambda: _match(grid, other)
        )
        return found

    def trait(self, grid: StatsGrid, trait: Trait, dtype: type = bool) -> NDArray[Any]:
        """Return a property of each column's layer or parameter, as an array.

        Args:
            grid: A result of `stats`.
            trait: Called as `trait(model, series)` for each column. The results are cached by
                function until the model changes, so pass the same function every time.
            dtype: The dtype of the array.
        """
        values: NDArray[Any] = self._columns.cached(
            (grid.key, trait),
            (len(grid.series), self.model.version),
            lambda: np.array([trait(self.model, series) for series in grid.series], dtype),
        )
        return values

    def metric(self, name: str) -> tuple[NDArray[np.int64], Floats]:
        """Return the steps and the values of a metric, in the order logged.

        Args:
            name: The metric's name. One that was not logged in this block gives empty arrays.
        """
        pairs = self._metrics.pairs(name)
        return pairs[:, 0].astype(np.int64), pairs[:, 1].copy()

    def curve(self, name: str | None) -> tuple[NDArray[np.int64], Floats]:
        """Return the sorted steps at which a metric has finite values, and its mean at each.

        Args:
            name: The metric's name. `None` gives empty arrays.
        """
        steps, values = self.metric(name or "")
        finite = np.isfinite(values)
        if finite.all() and (steps[1:] > steps[:-1]).all():
            return steps, values
        steps, index = np.unique(steps[finite], return_inverse=True)
        return steps, np.bincount(index, values[finite]) / np.bincount(index)

    def at_steps(self, name: str) -> Floats:
        """Return a metric's last value at each of `steps`, or NaN where it was not logged.

        Args:
            name: The metric's name.
        """
        logged = dict(self._metrics.pairs(name).tolist())
        return np.array([logged.get(step, np.nan) for step in self.steps.tolist()], np.float64)

    def units(self) -> Iterator[tuple[str, UnitActivity]]:
        """Yield each layer's name and per-unit activity, for the steps that take histograms."""
        for record in self._units:
            yield self._columns.series[record.series].name, record


def _match(grid: StatsGrid, other: StatsGrid) -> NDArray[np.intp]:
    columns = {(series.name, series.slot): column for column, series in enumerate(other.series)}
    from_parameter = grid.key[0] in PARAMETER_SIGNALS
    to_parameter = other.key[0] in PARAMETER_SIGNALS

    def column_of(series: SeriesKey) -> int:
        if from_parameter and not to_parameter:
            # Some modules are never called: attention only reads its out_proj's weights.
            return next((columns[m, 0] for m in lineage(series.name) if (m, 0) in columns), -1)
        if to_parameter and not from_parameter:
            return columns.get((f"{series.name}.weight".lstrip("."), series.slot), -1)
        return columns.get((series.name, series.slot), -1)

    return np.array([column_of(series) for series in grid.series], np.intp)
