"""Loads a run's metrics once, groups them by name, and turns each into a line to draw."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tensorvitals.analysis import rank_merging
from tensorvitals.analysis.downsampling import extremes, smooth
from tensorvitals.analysis.importers.log import Points
from tensorvitals.analysis.importers.reader import ImportedReader
from tensorvitals.core.utils.float_errors import ignore_float_errors
from tensorvitals.store import RunSource
from tensorvitals.store.format import schemas
from tensorvitals.store.format.layout import NO_LIMIT
from tensorvitals.store.format.schemas import Column

_MAX_PASSES = 32  # a log whose steps go back more often is unsorted, not restarted


class MetricPoints(NamedTuple):
    """The logged values of one metric, as parallel columns."""

    step: Column
    value: Column
    time: Column
    rank: Column

    def take(self, rows: Column | slice) -> "MetricPoints":
        return MetricPoints(*(column[rows] for column in self))


@dataclass(frozen=True)
class ChartView:
    """A chart's range and settings. `first` and `last` are steps, or seconds from the start."""

    buckets: int
    first: float = -math.inf
    last: float = math.inf
    by_time: bool = False
    smoothing: float = 0.0
    rank: int | None = None  # None: the mean over ranks

    def rows(self, x: Column) -> slice:
        """Return the rows in range, and one more on each side to extend a line to the edges."""
        start = max(int(np.searchsorted(x, self.first)) - 1, 0)
        return slice(start, int(np.searchsorted(x, self.last, "right")) + 1)

    def drawn(self, x: Column, *ys: Column) -> Column:
        """Return the indices of the points to draw, which include the extremes of each of `ys`."""
        rows = self.rows(x)
        kept = [extremes(x[rows], y[rows], self.buckets) for y in ys]
        return np.asarray(rows.start + np.unique(np.concatenate(kept)))


class MetricSeries:
    """All the metrics of a run, in memory and grouped by name."""

    def __init__(self, reader: RunSource) -> None:
        names, points = _as_written(reader)
        values = MetricPoints(points.step, points.value, points.time, points.rank)
        counts = np.bincount(points.code, minlength=len(names))
        if np.count_nonzero(counts) > 1:
            # NumPy sorts 16-bit keys in linear time.
            codes = points.code.astype(np.uint16) if len(names) <= 2**16 else points.code
            values = values.take(np.argsort(codes, kind="stable"))
        self.by_name = {
            name: values.take(slice(end - count, end))
            for name, count, end in zip(names, counts, np.cumsum(counts), strict=True)
            if count
        }
        self.ranks = reader.ranks()
        self.rewinds = _rewinds(reader)
        self.began = float(np.fmin.reduce(points.time, initial=np.nan))
        self.seconds = float(np.fmax.reduce(points.time, initial=np.nan)) - self.began
        self.nbytes = sum(column.nbytes for column in values)

    def line(self, name: str, view: ChartView) -> dict[str, Any]:
        """Return `x` and `y`, with None at breaks. Smoothing adds `raw`.

        Where they apply, `not_positive` counts the values in range that a log scale cannot show,
        and `mean_of` the ranks that were averaged.
        """
        line: dict[str, Any] = {"x": [], "y": []}
        not_positive = 0
        for whole in self._pieces(name, view.rank):
            piece = whole.take(np.isfinite(whole.time)) if view.by_time else whole
            # A clock can be set back.
            x = np.maximum.accumulate(piece.time - self.began) if view.by_time else piece.step
            if not len(x) or x[0] > view.last or x[-1] < view.first:
                continue
            forms = {"y": smooth(piece.value[: view.rows(x).stop], view.smoothing)}
            if view.smoothing:
                forms["raw"] = piece.value
            kept = view.drawn(x, *forms.values())
            for key, y in forms.items():
                line.setdefault(key, []).extend([None] * bool(line["x"]) + y[kept].tolist())
            line["x"] += line["x"][-1:] + x[kept].round(3).tolist()
            in_range = piece.value[(x >= view.first) & (x <= view.last)]
            not_positive += int(np.count_nonzero((in_range <= 0) & np.isfinite(in_range)))
        if not_positive:
            line["not_positive"] = not_positive
        if line["x"] and view.rank is None and np.ptp(ranks := self.by_name[name].rank):
            line["mean_of"] = int(np.count_nonzero(np.bincount(ranks)))
        return line

    def times_of(self, steps: list[int]) -> list[float]:
        """Return when steps took place, in seconds from the start, by the most frequent metric."""
        timed = (values.take(np.isfinite(values.time)) for values in self.by_name.values())
        values = max(timed, key=lambda values: len(values.step))
        values = values.take(np.argsort(values.step, kind="stable"))
        return list(np.interp(steps, values.step, values.time - self.began).round(3).tolist())

    def _pieces(self, name: str, rank: int | None) -> list[MetricPoints]:
        """Split a series where its steps go back, or where a resume rewound the run."""
        if (values := self.by_name.get(name)) is None:
            return []
        if rank is not None:
            values = values.take(np.flatnonzero(values.rank == rank))
        elif np.ptp(values.rank):
            values = _mean_of_ranks(values)
        cuts = np.flatnonzero(values.step[1:] < values.step[:-1]) + 1
        if len(cuts) >= _MAX_PASSES:
            values = values.take(np.argsort(values.step, kind="stable"))
            cuts = cuts[:0]
        edges = [0, *cuts, *np.searchsorted(values.step, self.rewinds), len(values.step)]
        return [values.take(part) for part in map(slice, edges, edges[1:])]


def _as_written(reader: RunSource) -> tuple[list[str], Points]:
    if isinstance(reader, ImportedReader):
        return reader.as_written()
    rows = schemas.join([reader.rows("metrics"), rank_merging.grad_norms(reader)], "metrics")
    columns = (schemas.to_numpy(rows[name]) for name in ("step", "name", "value", "time", "rank"))
    return rows["name"].dictionary.to_pylist(), Points(*columns)


def _rewinds(reader: RunSource) -> list[int]:
    """Return the steps that a resume went back to.

    A killed attempt has no recorded last step, so it always counts as rewound.
    """
    steps = set()
    for attempt in reader.attempts():
        if attempt.superseded_from < NO_LIMIT:
            last = reader.status(attempt).get("last_step")
            if last is None or last >= attempt.superseded_from:
                steps.add(attempt.superseded_from)
    return sorted(steps)


@ignore_float_errors
def _mean_of_ranks(values: MetricPoints) -> MetricPoints:
    """Average over ranks. If they log twice in a step, first and second values stay apart."""
    values = values.take(np.lexsort((values.rank, values.step)))
    place = np.arange(len(values.step))
    repeat = place - np.maximum.accumulate(place * _group_starts(values.step, values.rank))
    order = np.lexsort((repeat, values.step))
    values = values.take(order)
    starts = np.flatnonzero(_group_starts(values.step, repeat[order]))
    means = np.add.reduceat(values.value, starts) / np.diff(starts, append=len(order))
    return values.take(starts)._replace(value=means)


def _group_starts(first: Column, second: Column) -> Column:
    """Mark the rows in which either column differs from the previous row."""
    return np.append(True, (first[1:] != first[:-1]) | (second[1:] != second[:-1]))
