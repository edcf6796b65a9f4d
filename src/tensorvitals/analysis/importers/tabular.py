"""Builds a `Log` from rows of named cells, by finding the step, epoch, time and metric columns."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tensorvitals.analysis.importers import cells
from tensorvitals.analysis.importers.log import MIN_UNIX_TIME, Log, Points, epochs_of, join_points
from tensorvitals.core.errors import ReadError
from tensorvitals.core.metric_roles import is_loss, is_validation
from tensorvitals.store.format.schemas import Column

# Column names as `_normalized` gives them, the most likely first.
_STEP = (
    *("globalstep", "trainerglobalstep", "trainglobalstep", "timetotaltimesteps", "numupdates"),
    *("step", "steps", "iteration", "iter", "currentsteps", "totaltimesteps"),
)
_BATCH = ("batchidx", "batch")
_EPOCH = ("epochnum", "epoch", "epochs")
_TIME = ("walltime", "timestamp", "time", "datetime", "createdat", "date")
_NAME = ("name", "metric", "metricname", "tag", "key")
_VALUE = ("value", "metricvalue")

_RUN_SEPARATOR = " - "  # W&B exports a chart with a column "RUN - METRIC" for each run
_BAND_SUFFIXES = ("__MIN", "__MAX")

_MAX_STEP = 2**53
_MAX_SPLITS = 16  # a column with more words is free text


def has_training_column(names: Iterable[str]) -> bool:
    return any(is_axis(name) or is_loss(name) for name in names)


def is_axis(name: str) -> bool:
    """Return whether a column holds steps or epochs."""
    return _normalized(name) in (*_STEP, *_EPOCH)


def _normalized(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


class TabularLog:
    """Collects rows, which may have different columns, and converts them to a `Log`.

    `unit` is the word that messages use for a row's position, such as "line" or "entry".
    """

    def __init__(self, path: Path, on_damage: Callable[[str], None], unit: str = "line") -> None:
        self.path = path
        self.on_damage = on_damage
        self.decimal_mark: str | None = "."
        self._unit = unit
        self._row_numbers: list[int] = []
        self._columns: dict[str, tuple[list[int], list[Any]]] = defaultdict(lambda: ([], []))
        self._remarks: dict[str, str] = {}

    def add(self, place: int, row: Iterable[tuple[str, Any]]) -> None:
        number = len(self._row_numbers)
        self._row_numbers.append(place)
        for name, cell in row:
            if cell is not None and cell != "":
                rows, contents = self._columns[name]
                rows.append(number)
                contents.append(cell)

    def to_log(self, has_fixed_schema: bool = False) -> Log:
        """Convert the rows. A fixed schema counts epochs from 1, and has no time or name column."""
        is_chart = self._drop_chart_bands()
        epochs = self._axis(_EPOCH)
        steps = self._steps(epochs)
        times = np.full(len(steps), np.nan) if has_fixed_schema else self._times()
        if not has_fixed_schema and (name := self._find(_NAME)) and (value := self._find(_VALUE)):
            ranks = self._ranks()
            names, rows, codes, values = self._long(name, value)
        else:
            ranks = np.zeros(len(steps), np.int32)
            names, rows, codes, values = self._wide()
        points = Points(steps[rows], codes, values, times[rows], ranks[rows])
        ended = [] if epochs is None else epochs_of(epochs, steps, 1 if has_fixed_schema else None)
        runs = _runs_of(names, is_chart)
        return Log(names, join_points([points]), ended, remarks=self._remarks, runs=runs)

    def _drop_chart_bands(self) -> bool:
        """Remove the columns that W&B adds to a chart's export. Return whether there were any."""
        added = [
            name
            for name in self._columns
            if (name.endswith(_BAND_SUFFIXES) and name.rpartition("__")[0] in self._columns)
            or name.endswith(f"{_RUN_SEPARATOR}_step")
        ]
        for name in added:
            del self._columns[name]
        return bool(added)

    def _find(self, titles: Sequence[str]) -> str | None:
        known = {_normalized(name): name for name in reversed(self._columns)}
        return next((known[title] for title in titles if title in known), None)

    def _axis(self, titles: Sequence[str]) -> Column | None:
        """Remove a column, and return its number for every row, with NaN where it has none."""
        if (name := self._find(titles)) is None:
            return None
        rows, contents = self._columns[name]
        # Progress is often written as "3/10".
        contents[:] = [c.partition("/")[0] if isinstance(c, str) else c for c in contents]
        if titles is _STEP:
            contents[:] = cells.strip_thousands_marks(contents)
        found, values = self._numbers(name)
        if not len(found):
            return None
        if len(found) < len(rows):
            # Text in place of a step marks a row of another sort, such as a total.
            filled = {r for r, c in zip(rows, contents, strict=True) if not cells.is_missing(c)}
            self._drop(filled - set(found.tolist()))
        del self._columns[name]
        return self._spread(found, values)

    def _drop(self, unwanted: set[int]) -> None:
        for rows, contents in self._columns.values():
            contents[:] = [c for r, c in zip(rows, contents, strict=True) if r not in unwanted]
            rows[:] = [row for row in rows if row not in unwanted]

    def _spread(self, rows: Column, values: Column) -> Column:
        spread = np.full(len(self._row_numbers), np.nan)
        spread[rows] = values
        return spread

    def _steps(self, epochs: Column | None) -> Column:
        name = self._find(_STEP)
        steps = self._axis(_STEP)
        if steps is None and epochs is not None and (name := self._find(_BATCH)):
            is_counter = len(set(map(str, self._columns[name][1]))) > 1  # or else it is a size
            steps = self._axis(_BATCH) if is_counter else None
        if steps is None:
            is_usable = epochs is not None and _are_steps(epochs).all()
            steps = (
                epochs if epochs is not None and is_usable else np.arange(len(self._row_numbers))
            )
            return _forward_fill(steps)
        if not (is_step := _are_steps(steps)).all():
            row = int(is_step.argmin())
            raise ReadError(
                f"{self.path}, {self._at(row)}: {name} is {steps[row]:g}, but a step is a whole "
                "number. Correct it, or rename the column."
            )
        if epochs is None or not _are_steps(epochs).all():
            return _forward_fill(steps)
        self._clear_epoch_counts(steps, epochs)
        epochs = _forward_fill(epochs)
        # Validation rows may count their own batches, so only training rows show a restart.
        training = np.where(self._validation_rows(), np.nan, steps)
        counted = _accumulate(_forward_fill(training), epochs, ~np.isnan(training))
        if counted is None:
            return _forward_fill(steps)
        self._remarks[name or ""] = "it restarts in each epoch, so steps are accumulated"
        return counted

    def _clear_epoch_counts(self, steps: Column, epochs: Column) -> None:
        """Clear the steps of rows that give the epoch as their step, as mmengine's validation does.

        A metric that training rows have too is renamed in those rows.
        """
        has_epoch = ~np.isnan(epochs)
        is_behind = steps < _forward_fill(np.where(has_epoch, steps, np.nan))
        is_behind &= ~has_epoch & (has_epoch.cumsum() > 0)
        if (
            not is_behind.any()
            or not np.isin((steps - _forward_fill(epochs))[is_behind], (0, 1)).all()
        ):
            return
        steps[is_behind] = np.nan
        for name, (rows, contents) in list(self._columns.items()):
            if is_behind[rows].any() and not is_behind[rows].all() and not self._is_clock(name):
                del self._columns[name]
                for row, cell in zip(rows, contents, strict=True):
                    column = self._columns[f"val/{name}" if is_behind[row] else name]
                    column[0].append(row)
                    column[1].append(cell)

    def _is_clock(self, name: str) -> bool:
        return name != "time" and _normalized(name) in _TIME  # "time" may be a duration

    def _validation_rows(self) -> Column:
        is_marked = np.zeros(len(self._row_numbers), bool)
        for rows, contents in self._columns.values():
            if contents and isinstance(contents[0], str) and _is_split_column(contents):
                is_marked[rows] = [isinstance(c, str) and is_validation(c) for c in contents]
        return is_marked

    def _times(self) -> Column:
        if (name := self._find(_TIME)) is not None:
            rows, contents = self._columns[name]
            if contents and re.match(r"\d{4}[-/]\d", str(contents[0])):
                found = np.array(rows)
                times = np.array(list(map(cells.parse_time, contents)))
            else:
                found, times = self._numbers(name)
            known = times[np.isfinite(times)]
            if contents and not len(known):
                self._remarks[name] = "not read; give seconds, or times as in 2025-03-01 10:00:00"
            # A time that goes up and down is how long each step took, which is a metric.
            if (known > MIN_UNIX_TIME).all() or (np.diff(known) >= 0).all():
                del self._columns[name]
                return self._spread(
                    found, np.where(times > 1e3 * MIN_UNIX_TIME, times / 1e3, times)
                )
        return np.full(len(self._row_numbers), np.nan)

    def _ranks(self) -> Column:
        ranks = self._axis(("rank",))
        if ranks is None:
            return np.zeros(len(self._row_numbers), np.int32)
        return np.where((ranks >= 0) & (ranks < 2**20), ranks, 0).astype(np.int32)

    def _long(self, name: str, value: str) -> tuple[list[str], Column, Column, Column]:
        """Read the long format, which has a column of metric names and a column of values."""
        rows, values = self._numbers(value)
        codes: dict[str, int] = {}
        named, texts = self._columns.pop(name)
        own = np.array([codes.setdefault(str(text), len(codes)) for text in texts])
        found = self._spread(np.array(named, np.intp), own)[rows]
        if not (has_name := np.isfinite(found)).all():
            self.on_damage(f"{self._at(rows[has_name.argmin()])} has a value and no {name}")
        others = self._columns.keys() - {value}
        self._remarks |= dict.fromkeys(sorted(others), f"only {name} and {value} are read")
        return list(codes), rows[has_name], found[has_name].astype(np.int32), values[has_name]

    def _wide(self) -> tuple[list[str], Column, Column, Column]:
        """Read the wide format, which has a column for each metric."""
        found = {name: self._numbers(name) for name in self._columns}
        if (parts := self._splits()) is not None:
            found = {
                f"{part}/{name}" if part else name: (rows[is_own[rows]], values[is_own[rows]])
                for name, (rows, values) in found.items()
                for part, is_own in parts.items()
            }
        found = {name: numbers for name, numbers in found.items() if len(numbers[0])}
        rows = np.concatenate([np.empty(0, np.intp), *(rows for rows, _ in found.values())])
        values = np.concatenate([np.empty(0), *(values for _, values in found.values())])
        counts = np.array([len(own) for own, _ in found.values()], np.intp)
        codes = np.repeat(np.arange(len(found), dtype=np.int32), counts)
        order = np.argsort(rows, kind="stable")
        return list(found), rows[order], codes[order], values[order]

    def _splits(self) -> dict[str, Column] | None:
        """Return a row mask for each split, if a column distinguishes training from validation."""
        for name, (rows, contents) in self._columns.items():
            if name in self._remarks and _is_split_column(contents):
                del self._remarks[name]
                words = np.full(len(self._row_numbers), "", object)
                words[rows] = ["" if cells.is_missing(c) else str(c).strip() for c in contents]
                return {word: words == word for word in dict.fromkeys(words)}
        return None

    def _numbers(self, name: str) -> tuple[Column, Column]:
        """Return the rows where a column has a number, and the numbers. A text column has none."""
        rows, contents = self._columns[name]
        if self.decimal_mark != "," and (plain := _plain_numbers(contents)) is not None:
            return np.array(rows, np.intp), plain
        numbers = {}
        texts = {}
        for row, cell in zip(rows, contents, strict=True):
            try:
                value = cells.parse_number(cell, self.decimal_mark)
            except cells.AmbiguousCommaError:
                raise ReadError(
                    f"{self.path}, {self._at(row)}: the comma in {cell!r} ({name}) may be a "
                    "decimal mark or stand between thousands. Save the numbers with decimal points "
                    "and no other marks."
                ) from None
            if value is not None:
                numbers[row] = value
            elif not cells.is_missing(cell):
                texts[row] = cell
        if len(texts) > len(numbers):
            self._leave_out(name, texts)
            numbers = {}
        elif texts:
            row, cell = next(iter(texts.items()))
            self.on_damage(f"{self._at(row)} has {_short(cell)} for {name}, which is not a number")
        return np.array(list(numbers), np.intp), np.array(list(numbers.values()), np.float64)

    def _leave_out(self, name: str, texts: dict[int, Any]) -> None:
        row, cell = next(iter(texts.items()))
        has_digits = isinstance(cell, str) and re.match(r"\W*\d", cell)
        if (is_loss(name) and has_digits) or _normalized(name) in _VALUE:
            raise ReadError(
                f"{self.path}, {self._at(row)}: {name} is {_short(cell)}, which is not a number. "
                "Save that column as plain numbers."
            )
        self._remarks[name] = "not numbers, so left out"

    def _at(self, row: int) -> str:
        return f"{self._unit} {self._row_numbers[row]:,}"


def _accumulate(steps: Column, epochs: Column, has_step: Column) -> Column | None:
    """Return steps that count on over epochs, or None if they do not restart in each."""
    rows = np.flatnonzero(has_step)
    begins = rows[1:][np.diff(epochs[rows]) > 0]
    if not len(begins) or (steps[begins] >= steps[begins - 1]).any():
        return None
    before = np.zeros_like(steps)
    before[begins] = steps[begins - 1] + (steps.min() == 0)
    return np.asarray(steps + before.cumsum())


def _runs_of(names: list[str], is_chart: bool) -> dict[str, list[str]]:
    """Return each run's metrics, if the names are those of several runs in a W&B chart."""
    runs = defaultdict(list)
    metrics = set()
    for name in names:
        run, _, metric = name.rpartition(_RUN_SEPARATOR)
        runs[run].append(name)
        metrics.add(metric)
    runs.pop("", None)
    # Without W&B's own columns, "train - loss" and "val - loss" are more likely one run.
    is_chart = is_chart or (len(metrics) < len(names) and not _is_split_column(list(runs)))
    return dict(runs) if is_chart and len(runs) > 1 else {}


def _is_split_column(contents: list[Any]) -> bool:
    words = {cell for cell in contents if isinstance(cell, str)}
    if len(words) > _MAX_SPLITS:
        return False
    return any(map(is_validation, words)) and any("train" in word.lower() for word in words)


def _plain_numbers(contents: list[Any]) -> Column | None:
    kinds = set(map(type, contents))
    if kinds <= {int, float} or (kinds == {str} and "_" not in "".join(contents)):
        try:
            return np.fromiter(map(float, contents), np.float64, len(contents))
        except (ValueError, OverflowError):
            pass
    return None


def _are_steps(values: Column) -> Column:
    return np.asarray(np.isnan(values) | ((abs(values) < _MAX_STEP) & (values == values.round())))


def _forward_fill(steps: Column) -> Column:
    """Give each row without a step the previous row's step, or else the first known one."""
    is_known = ~np.isnan(steps)
    known = steps[is_known] if is_known.any() else np.zeros(1)
    filled: Column = known[np.maximum(is_known.cumsum() - 1, 0)].astype(np.int64)
    return filled


def _short(cell: object) -> str:
    return text if len(text := repr(cell)) <= 40 else f"{text[:39]}…"
