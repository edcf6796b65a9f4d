"""Builds drawable grids of one tensor's histograms and unit activity over time."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from tensorvitals.analysis.selection import where_label
from tensorvitals.core.records import SeriesKey, bin_edges
from tensorvitals.store import RunReader, RunSource
from tensorvitals.store.format import parquet_segment, schemas
from tensorvitals.store.format.layout import Segment
from tensorvitals.store.format.schemas import Column
from tensorvitals.store.read.step_set import ALL_STEPS, StepSet

_MIN_STEPS = 8
_MAX_STEPS = 64
_KEY_COLUMNS = ("step", *SeriesKey._fields)
_VALUE_ROWS = 31
_UNIT_ROWS = 48
_TAIL = 0.002  # the fraction of values at each end that goes into the outermost row
_LARGEST = float(np.finfo(np.float32).max)


@dataclass(frozen=True)
class Histograms:
    """A tensor's distribution at several steps, rebinned onto common rows."""

    steps: Column
    lower: Column  # edge of each row, from the highest values down
    upper: Column
    shares: Column  # rows × steps; fractions of the finite, nonzero values


@dataclass(frozen=True)
class Units:
    """A layer's unit activity at several steps."""

    steps: Column
    count: int
    silent: Column  # at each step, the number of units that output only zeros
    # Rows × steps. A row is a group of units, ranked at the last step.
    active: Column  # the group's minimum, so that one dead unit shows
    abs_mean: Column  # the group's mean


def histograms(
    reader: RunSource, series: SeriesKey, rank: int, steps: StepSet
) -> Histograms | None:
    rows = _rows(reader, "histograms", series, rank, steps)
    bins, counts = (schemas.to_numpy(rows[name].flatten()) for name in ("bins", "counts"))
    if not len(bins):
        return None
    lower, upper = (np.clip(edge, -_LARGEST, _LARGEST) for edge in bin_edges(bins))
    column = schemas.to_numpy(rows["bins"].value_parent_indices())
    fractions = counts / np.bincount(column, counts)[column]
    order = np.argsort(lower)
    below = np.cumsum(fractions[order]) / fractions.sum()
    least, most = order[np.searchsorted(below, [_TAIL, 1 - _TAIL])]
    edges = np.linspace(lower[least], upper[most], _VALUE_ROWS + 1)
    edges[0] = lower.min()
    edges[-1] = upper.max()
    # Stored bins widen with magnitude. Spread each evenly over the rows that it overlaps.
    passed = np.clip((edges[:, None] - lower) / (upper - lower), 0, 1)
    grid = [
        np.bincount(column, part * fractions, rows.num_rows) for part in np.diff(passed, axis=0)
    ]
    steps_taken = schemas.to_numpy(rows["step"])
    return Histograms(steps_taken, edges[-2::-1], edges[:0:-1], np.array(grid[::-1]))


def units(reader: RunSource, series: SeriesKey, rank: int, steps: StepSet) -> Units | None:
    rows = _rows(reader, "units", series, rank, steps)
    if not rows.num_rows:
        return None
    # If the last axis is a sequence length, the number of units varies between batches.
    lengths = schemas.to_numpy(rows["active"].value_lengths())
    rows = schemas.take(rows, np.flatnonzero(lengths == lengths[-1]))
    count = int(lengths[-1])
    active, sizes = (
        schemas.to_numpy(rows[name].flatten()).reshape(-1, count).T
        for name in ("active", "abs_mean")
    )
    latest = np.flatnonzero(np.isfinite(sizes).all(0))[-1:].tolist() or [-1]
    order = np.lexsort((-sizes[:, latest[0]], -active[:, latest[0]]))
    starts = np.unique(np.arange(_UNIT_ROWS) * count // _UNIT_ROWS)
    lowest = np.minimum.reduceat(active[order], starts)
    means = np.add.reduceat(sizes[order], starts) / np.diff(starts, append=count)[:, None]
    return Units(schemas.to_numpy(rows["step"]), count, (active == 0).sum(0), lowest, means)


def _rows(
    reader: RunSource, table: str, series: SeriesKey, rank: int, steps: StepSet
) -> pa.RecordBatch:
    """Return up to `_MAX_STEPS` rows of a series, spread evenly over `steps`.

    These tables are recorded rarely, so a narrow range also gets the nearest steps outside it.
    """
    files = reader.step_chunks(rank, of=(table,))
    firsts, lasts = (np.array([file[end] for file in files], np.int64) for end in (0, -1))
    inside = np.flatnonzero((firsts >= steps.firsts[0]) & (lasts <= steps.lasts[-1]))
    if len(inside) > _MAX_STEPS:
        # One file for each column is enough, unless the tensor is in few of them.
        some = _subsample(inside)
        spans = StepSet.of_spans(firsts[some], lasts[some])
        rows = schemas.join([*_read(reader, table, series, rank, spans)], table)
        if rows.num_rows >= _MAX_STEPS:
            return schemas.take(rows, _subsample(np.arange(rows.num_rows)))
    # List columns decode far slower than labels, so choose the steps from the labels first.
    found = _read(reader, table, series, rank, ALL_STEPS, _KEY_COLUMNS)
    at = np.concatenate(
        [np.empty(0, np.int64), *(schemas.to_numpy(rows["step"]) for rows in found)]
    )
    distance = np.maximum(np.maximum(steps.firsts[0] - at, at - steps.lasts[-1]), 0)
    count = max(int((distance == 0).sum()), _MIN_STEPS)
    shown = _subsample(at[np.sort(np.argsort(distance, kind="stable")[:count])])
    return schemas.join(
        [*_read(reader, table, series, rank, StepSet.of_spans(shown, shown))], table
    )


def _subsample(values: Column) -> Column:
    places = np.linspace(0, len(values) - 1, min(len(values), _MAX_STEPS))
    return values[places.round().astype(np.int64)]


def _read(
    reader: RunSource,
    table: str,
    series: SeriesKey,
    rank: int,
    steps: StepSet,
    columns: tuple[str, ...] | None = None,
) -> Iterator[pa.RecordBatch]:
    if not isinstance(reader, RunReader):  # an imported log has neither table
        return
    for attempt in reader.attempts([rank]):
        for rows in reader.visit(
            attempt,
            table,
            lambda r: _rows_of_series(r, series),
            lambda s: _read_sealed(s, series, columns),
            steps,
        ):
            at = schemas.to_numpy(rows["step"])
            is_kept = (at < attempt.superseded_from) & steps.touch(at, at)
            yield rows if is_kept.all() else schemas.take(rows, np.flatnonzero(is_kept))


@functools.lru_cache(1024)
def _read_sealed(
    segment: Segment, series: SeriesKey, columns: tuple[str, ...] | None
) -> pa.RecordBatch:
    return _rows_of_series(parquet_segment.read(segment, columns), series)


def _rows_of_series(rows: pa.RecordBatch, series: SeriesKey) -> pa.RecordBatch:
    matches = schemas.to_numpy(rows["slot"]) == series.slot
    for label in ("name", "signal", "mode"):
        matches &= where_label(rows[label], getattr(series, label).__eq__)
    return schemas.take(rows, np.flatnonzero(matches))
