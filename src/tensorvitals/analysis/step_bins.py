"""Reduces layer statistics to a minimum and maximum per bucket of steps, one file at a time."""

import copy
import threading
from collections.abc import Hashable, Iterable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from cachetools import LRUCache

from tensorvitals.analysis.selection import where_label
from tensorvitals.core.records import SeriesKey
from tensorvitals.core.utils.float_errors import ignore_float_errors
from tensorvitals.store import RunReader, RunSource
from tensorvitals.store.format import parquet_segment, schemas
from tensorvitals.store.format.layout import NO_LIMIT, Segment
from tensorvitals.store.format.schemas import Column
from tensorvitals.store.read.step_set import StepSet

HAS_NAN = 1
HAS_INF = 2
MAGNITUDES = ("rms", "std", "abs_mean", "abs_max", "update_ratio")  # never negative
STATISTICS = (*MAGNITUDES, "mean", "min", "max", "zeros")
_LABELS = ("mode", "name", "signal")
_ALWAYS_READ = ("step", "last_step", *_LABELS, "slot", "nans", "infs")
_SOURCE_COLUMNS = {"abs_max": ("min", "max"), "zeros": ("zeros", "count"), "update_ratio": ("rms",)}
_OF_CALLS = ("input", "output", "output_grad", "input_grad")
_BYTES_TO_KEEP = 128 * 2**20
_GRIDS_TO_KEEP = 32
_AFTER_NANS = 2**61  # added to the step of an Inf, so that any NaN comes before it
_NEVER = np.iinfo(np.int64).max


@dataclass(frozen=True)
class StatsQuery:
    """The statistics, series and steps to read."""

    statistics: tuple[str, ...]
    mode: str = "train"
    signal: str | None = None
    layer: str | None = None  # with the tensors that it holds, and the probes of its children
    rank: int | None = None
    first: int = 0
    last: int = NO_LIMIT

    def has(self, series: SeriesKey) -> bool:
        if series.mode != self.mode or self.signal not in (None, series.signal):
            return False
        is_held = series.signal not in _OF_CALLS
        owner = series.name.rpartition(".")[0] if is_held else series.name
        return self.layer in (None, series.name, owner)

    def columns(self) -> set[str]:
        return {
            *_ALWAYS_READ,
            *(c for one in self.statistics for c in _SOURCE_COLUMNS.get(one, [one])),
        }


class BinnedStats:
    """The minimum, maximum and NaN/Inf flags of each series in each bucket of steps.

    Each comes with the first step that has it, or the first step of its merged row. Adding rows is
    idempotent and independent of their order.
    """

    def __init__(self, query: StatsQuery, start: int, width: int, columns: int) -> None:
        self.query = query
        self.start = start
        self.width = width
        # In execution order: each series' row, or -1 if the query excludes it.
        self.seen: dict[SeriesKey, int] = {}
        self.low = np.empty((0, len(query.statistics), columns))
        self.high = self.low.copy()
        self.low_step = np.empty(self.low.shape, np.int64)
        self.high_step = self.low_step.copy()
        self.flags = np.empty((0, columns), np.uint8)
        self._faults = np.empty((0, columns), np.int64)
        self.is_merged = np.zeros(columns, bool)  # whether a stored row stands for several steps
        self._spans = [np.empty((0, 2), np.int64)]
        self.files: set[Segment] = set()
        # Most files have the same labels as the previous one, so the key lookup can be reused.
        self._labels: list[pa.Array] = []
        self._keys: Column = np.empty(0, np.int64)
        self._rows_of_keys: Column = np.empty(0, np.int64)

    def add(self, batch: pa.RecordBatch, end: int = NO_LIMIT) -> None:
        """Add one rank's rows, up to the step `end`."""
        firsts, lasts = schemas.step_bounds(batch)
        rows = self._rows_of(batch)
        is_inside = (firsts < end) & (firsts <= self.query.last) & (lasts >= self.query.first)
        chosen = np.flatnonzero((rows >= 0) & is_inside)
        values = np.stack([_measure(batch, chosen, name) for name in self.query.statistics], 1)
        nans, infs = (schemas.to_numpy(batch[name])[chosen] > 0 for name in ("nans", "infs"))
        flags = (nans * HAS_NAN | infs * HAS_INF).astype(np.uint8)
        self._add_spans(rows[chosen], firsts[chosen], lasts[chosen], values, flags)

    def fault_steps(self) -> Column:
        """Return the first step with NaN, or else with Inf, of each cell that has flags."""
        return self._faults % _AFTER_NANS

    def spans(self) -> tuple[Column, Column]:
        """Return the steps at which rows begin, in order, and the last step that those cover."""
        firsts, lasts = _distinct_spans(*np.concatenate(self._spans).T).T
        return firsts, lasts

    def joined(self, other: "BinnedStats") -> "BinnedStats":
        whole = copy.copy(self)
        whole.seen = dict(self.seen)
        whole._grow(0)  # copies the arrays
        whole._include(other.seen)
        rows = np.array([whole.seen[one] for one, row in other.seen.items() if row >= 0], np.int64)
        row, place, column = cells = np.nonzero(~np.isnan(other.low))
        flat = np.ravel_multi_index((rows[row], place, column), whole.low.shape)
        _keep(np.fmin, whole.low, whole.low_step, flat, other.low[cells], other.low_step[cells])
        _keep(np.fmax, whole.high, whole.high_step, flat, other.high[cells], other.high_step[cells])
        whole.flags[rows] |= other.flags
        whole._faults[rows] = np.minimum(whole._faults[rows], other._faults)
        whole.is_merged = self.is_merged | other.is_merged
        whole._spans = self._spans + other._spans
        return whole

    def nbytes(self) -> int:
        return 4 * self.low.nbytes + self._faults.nbytes + sum(one.nbytes for one in self._spans)

    def _add_spans(
        self, rows: Column, firsts: Column, lasts: Column, values: Column, flags: Column
    ) -> None:
        """Add values that each cover a span of steps, to every bucket that the span touches."""
        columns = self.flags.shape[1]
        left = np.maximum((firsts - self.start) // self.width, 0)
        right = np.minimum((lasts - self.start) // self.width, columns - 1)
        lengths = np.maximum(right - left + 1, 0)
        span = np.repeat(np.arange(len(rows)), lengths)
        column = left[span] + np.arange(len(span)) - (np.cumsum(lengths) - lengths)[span]
        row = rows[span]
        step = firsts[span]
        for place in range(values.shape[1]):
            cells = (row * values.shape[1] + place) * columns + column
            _keep(np.fmin, self.low, self.low_step, cells, values[span, place], step)
            _keep(np.fmax, self.high, self.high_step, cells, values[span, place], step)
        self.is_merged[column[lasts[span] > step]] = True
        self._spans.append(_distinct_spans(firsts[lengths > 0], lasts[lengths > 0]))
        bad = np.flatnonzero(flags[span])
        kinds = flags[span[bad]]
        np.bitwise_or.at(self.flags, (row[bad], column[bad]), kinds)
        order = step[bad] + np.where(kinds & HAS_NAN, 0, _AFTER_NANS)
        np.minimum.at(self._faults, (row[bad], column[bad]), order)

    def _rows_of(self, batch: pa.RecordBatch) -> Column:
        keys = schemas.series_keys(batch)
        labels = [batch[label].dictionary for label in _LABELS]
        if len(self._keys) and all(map(pa.Array.equals, labels, self._labels)):
            places = np.searchsorted(self._keys[:-1], keys)
            if np.array_equal(self._keys[places], keys):
                return self._rows_of_keys[places]
        self._keys, firsts, inverse = np.unique(keys, return_index=True, return_inverse=True)
        found = schemas.series_at(batch, firsts)
        self._include(found[place] for place in np.argsort(firsts).tolist())
        self._labels = labels
        self._rows_of_keys = np.array([self.seen[series] for series in found], np.int64)
        return self._rows_of_keys[inverse]

    def _include(self, found: Iterable[SeriesKey]) -> None:
        count = len(self.flags)
        for series in found:
            if series not in self.seen:
                self.seen[series] = count if self.query.has(series) else -1
                count += self.seen[series] >= 0
        if more := count - len(self.flags):
            self._grow(more)

    def _grow(self, more: int) -> None:
        def grown(old: Column, blank: float) -> Column:
            return np.concatenate([old, np.full((more, *old.shape[1:]), blank, old.dtype)])

        self.low = grown(self.low, np.nan)
        self.high = grown(self.high, np.nan)
        self.low_step = grown(self.low_step, _NEVER)
        self.high_step = grown(self.high_step, _NEVER)
        self.flags = grown(self.flags, 0)
        self._faults = grown(self._faults, _NEVER)


def _keep(
    better: np.ufunc, best: Column, best_step: Column, cells: Column, values: Column, steps: Column
) -> None:
    """Update the extreme of each of the cells, and the first step that has it."""
    best = best.reshape(-1)
    best_step = best_step.reshape(-1)
    before = best[cells]
    better.at(best, cells, values)
    after = best[cells]
    hits = np.flatnonzero(values == after)
    best_step[cells[hits[before[hits] != after[hits]]]] = _NEVER
    np.minimum.at(best_step, cells[hits], steps[hits])


def _distinct_spans(firsts: Column, lasts: Column) -> Column:
    """Return each first step once, in order, paired with the latest of its last steps."""
    order = np.argsort(firsts, kind="stable")
    starts = np.flatnonzero(np.diff(firsts[order], prepend=-1))
    return np.stack([firsts[order[starts]], np.maximum.reduceat(lasts[order], starts)], 1)


def _cache_size(grid: BinnedStats) -> int:
    """Return a grid's bytes, clamped so that at least one fits and at most `_GRIDS_TO_KEEP`."""
    return min(max(grid.nbytes(), _BYTES_TO_KEEP // _GRIDS_TO_KEEP), _BYTES_TO_KEEP)


# Holds the rows of sealed files only, which never change.
_CACHE: LRUCache[Hashable, BinnedStats] = LRUCache(_BYTES_TO_KEEP, _cache_size)
_LOCK = threading.Lock()


def reduce_run(
    reader: RunSource, query: StatsQuery, first: int, last: int, columns: int
) -> BinnedStats:
    """Bin the steps into at most `columns` buckets. A repeated call reads only new files."""
    # Buckets are aligned powers of two, like the store's, so they do not shift as a run grows.
    width = 1
    while last // width - first // width >= columns:
        width *= 2
    start = first - first % width
    ranks = None if query.rank is None else [query.rank]
    if not isinstance(reader, RunReader):
        grid = BinnedStats(query, start, width, columns)
        for rank in ranks or reader.ranks():
            for chunk in reader.step_chunks(rank):
                if chunk[0] <= last and chunk[-1] >= first:
                    grid.add(reader.rows("stats", StepSet.between(chunk[0], chunk[-1]), [rank]))
        return grid

    attempts = reader.attempts(ranks)
    key = (reader.manifest().get("created"), *attempts, query, start, width, columns)
    with _LOCK:
        kept = _CACHE.pop(key, None) or BinnedStats(query, start, width, columns)
    live = BinnedStats(query, start, width, columns)
    for attempt in attempts:

        def add_sealed(segment: Segment, end: int = attempt.superseded_from) -> None:
            if segment not in kept.files:
                kept.add(parquet_segment.read(segment, query.columns()), end)
                kept.files.add(segment)

        def add_live(rows: pa.RecordBatch, end: int = attempt.superseded_from) -> None:
            live.add(rows, end)

        reader.visit(attempt, "stats", add_live, add_sealed, StepSet.between(first, last))
    whole = kept.joined(live)
    with _LOCK:
        _CACHE[key] = kept
    return whole


@ignore_float_errors
def _measure(batch: pa.RecordBatch, rows: Column, statistic: str) -> Column:
    def column(name: str) -> Column:
        return schemas.to_numpy(batch[name])[rows]

    if statistic == "abs_max":
        values = np.maximum(-column("min"), column("max"))
    elif statistic == "zeros":
        values = column("zeros") / column("count")
    elif statistic == "update_ratio":
        values = column("rms") / _weight_rms(batch, rows)
    else:
        values = column(statistic)
    return np.where(np.isfinite(values), values, np.nan)


def _weight_rms(batch: pa.RecordBatch, rows: Column) -> Column:
    """Return, for each of the rows, the rms of the weight with its name in its step."""
    weights = np.flatnonzero(where_label(batch["signal"], "weight".__eq__))
    if not len(weights):
        return np.full(len(rows), np.nan)
    step = schemas.to_numpy(batch["step"])
    keys = (step - step.min()) * len(batch["name"].dictionary) + schemas.to_numpy(batch["name"])
    weights = weights[np.argsort(keys[weights])]
    near = weights[np.minimum(np.searchsorted(keys[weights], keys[rows]), len(weights) - 1)]
    return np.where(keys[near] == keys[rows], schemas.to_numpy(batch["rms"])[near], np.nan)
