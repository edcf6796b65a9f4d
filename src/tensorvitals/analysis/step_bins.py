"""Reduces layer statistics to a minimum and maximum per bucket of steps, one file at a time."""

import threading
from collections.abc import Hashable, Iterable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from cachetools import LRUCache

from tensorvitals.analysis.selection import where_label
from tensorvitals.core.records import PARAMETER_SIGNALS, SeriesKey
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
_BYTES_TO_KEEP = 128 * 2**20
_GRIDS_TO_KEEP = 32


@dataclass(frozen=True)
class StatsQuery:
    """The statistics, series and steps to read."""

    statistics: tuple[str, ...]
    mode: str = "train"
    signal: str | None = None
    layer: str | None = None  # includes the layer's own parameters, buffers and attributes
    rank: int | None = None
    first: int = 0
    last: int = NO_LIMIT

    def has(self, series: SeriesKey) -> bool:
        if series.mode != self.mode or self.signal not in (None, series.signal):
            return False
        is_held = series.signal in (*PARAMETER_SIGNALS, "buffer", "attribute")
        owner = series.name.rpartition(".")[0] if is_held else series.name
        return self.layer in (None, series.name, owner)

    def columns(self) -> set[str]:
        return {
            *_ALWAYS_READ,
            *(c for one in self.statistics for c in _SOURCE_COLUMNS.get(one, [one])),
        }


class BinnedStats:
    """The minimum, maximum and NaN/Inf flags of each series in each bucket of steps.

    Adding rows is idempotent and independent of their order.
    """

    def __init__(self, query: StatsQuery, start: int, width: int, columns: int) -> None:
        self.query = query
        self.start = start
        self.width = width
        # In execution order: each series' row, or -1 if the query excludes it.
        self.seen: dict[SeriesKey, int] = {}
        self.low = np.empty((0, len(query.statistics), columns))
        self.high = self.low.copy()
        self.flags = np.empty((0, columns), np.uint8)
        self.merged = np.zeros(columns, np.int64)  # the most steps that one stored row stands for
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
        self.add_spans(rows[chosen], firsts[chosen], lasts[chosen], values, values, flags)

    def add_spans(
        self, rows: Column, firsts: Column, lasts: Column, low: Column, high: Column, flags: Column
    ) -> None:
        """Add values that each cover a span of steps, to every bucket that the span touches."""
        columns = self.flags.shape[1]
        left = np.maximum((firsts - self.start) // self.width, 0)
        right = np.minimum((lasts - self.start) // self.width, columns - 1)
        lengths = np.maximum(right - left + 1, 0)
        span = np.repeat(np.arange(len(rows)), lengths)
        column = left[span] + np.arange(len(span)) - (np.cumsum(lengths) - lengths)[span]
        for place in range(low.shape[1]):
            cells = (rows[span] * low.shape[1] + place) * columns + column
            np.fmin.at(self.low.reshape(-1), cells, low[span, place])
            np.fmax.at(self.high.reshape(-1), cells, high[span, place])
        if (lasts > firsts).any():
            np.maximum.at(self.merged, column, (lasts - firsts + 1)[span])
        bad = np.flatnonzero(flags[span])
        np.bitwise_or.at(self.flags, (rows[span[bad]], column[bad]), flags[span[bad]])

    def joined(self, other: "BinnedStats") -> "BinnedStats":
        whole = BinnedStats(self.query, self.start, self.width, self.flags.shape[1])
        for part in (self, other):
            whole._include(part.seen)
            rows = [whole.seen[series] for series, row in part.seen.items() if row >= 0]
            whole.low[rows] = np.fmin(whole.low[rows], part.low)
            whole.high[rows] = np.fmax(whole.high[rows], part.high)
            whole.flags[rows] |= part.flags
            whole.merged = np.maximum(whole.merged, part.merged)
        return whole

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
            blank = np.full((more, *self.low.shape[1:]), np.nan)
            self.low, self.high = (np.concatenate([old, blank]) for old in (self.low, self.high))
            self.flags = np.pad(self.flags, ((0, more), (0, 0)))


def _cache_size(grid: BinnedStats) -> int:
    """Return a grid's bytes, clamped so that at least one fits and at most `_GRIDS_TO_KEEP`."""
    return min(max(2 * grid.low.nbytes, _BYTES_TO_KEEP // _GRIDS_TO_KEEP), _BYTES_TO_KEEP)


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
