"""Reads two runs side by side, one chunk of steps at a time, and pairs their statistics."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from tensorvitals.analysis import rank_merging
from tensorvitals.analysis.diff.names import NameMatcher
from tensorvitals.analysis.diff.result import label
from tensorvitals.analysis.diff.tolerance import Columns
from tensorvitals.analysis.selection import LabelFilter
from tensorvitals.core.records import SIGNALS, SeriesKey
from tensorvitals.distributed.placements import Placements
from tensorvitals.store import RunSource
from tensorvitals.store.format import schemas
from tensorvitals.store.format.merging import merge_rows
from tensorvitals.store.format.schemas import COUNTS, MOMENTS, Column
from tensorvitals.store.read.step_set import StepSet

Readers = tuple[RunSource, RunSource]

STATISTICS = ("calls", "count", *MOMENTS, *COUNTS)
# A probe's values derive from the tensors, so they are never where two runs begin to diverge.
_BUILT_IN = LabelFilter(None, SIGNALS)


@dataclass(frozen=True)
class Pairs:
    """Rows that both runs have, in A's order of execution. `series` indexes `Pairing.series`."""

    rank: int | None
    step: Column
    last_step: Column
    series: Column
    a: Columns
    b: Columns


def ranks_to_compare(readers: Readers) -> list[int | None]:
    """Return the common ranks, or [None], meaning all merged, if the world sizes differ."""
    a, b = readers
    if a.world_size() != b.world_size():
        return [None]
    return [*sorted(set(a.ranks()) & set(b.ranks()))]


def windows(readers: Readers, rank: int | None, table: str) -> list[range]:
    """Split the common steps into windows that each lie within one chunk of both runs."""
    cuts = []
    for reader in readers:
        ranks = reader.ranks() if rank is None else [rank]
        cuts.append(max((reader.step_chunks(r, (table,)) for r in ranks), key=len, default=[]))
    if not all(cuts):
        return []
    start = max(cut[0].start for cut in cuts)
    stop = min(cut[-1].stop for cut in cuts)
    edges = sorted({one.start for cut in cuts for one in cut if start <= one.start < stop})
    return list(map(range, edges, [*edges[1:], stop]))


def pair_up(a: Column, b: Column) -> tuple[Column, Column]:
    """Return the indices, in `a` and in `b`, of their common keys, in the order of `a`."""
    _, in_a, in_b = np.intersect1d(a, b, return_indices=True)
    order = np.argsort(in_a)
    return in_a[order], in_b[order]


class Pairing:
    """Pairs the rows of two runs, and keeps track of those that have no counterpart."""

    def __init__(self, readers: Readers, names: NameMatcher) -> None:
        self.series: list[SeriesKey] = []  # under A's names, where A has them
        self._readers = readers
        self._names = names
        self._placements = [Placements(reader) for reader in readers]
        self._numbers: dict[tuple[str | None, SeriesKey], int] = {}
        self._seen: tuple[set[int], set[int]] = (set(), set())
        self.unpaired_rows = [0, 0]

    def pairs(self, rank: int | None, steps: range | None = None) -> Iterator[Pairs]:
        """Yield the pairs of all steps, or of `steps` and any that were merged with them."""
        done = None
        for window in windows(self._readers, rank, "stats"):
            first = window.start if done is None else done + 1
            last = window.stop - 1
            if steps is not None:
                first = max(first, steps.start)
                last = min(last, steps.stop - 1)
            if first > last:
                continue
            # A bucket of merged steps needs all the same steps from the other run.
            while True:
                a, b = (self._read(side, rank, first, last) for side in (0, 1))
                starts, ends = np.concatenate([schemas.step_bounds(rows) for rows in (a, b)], 1)
                start = int(starts.min(initial=first))
                done = int(ends.max(initial=last))
                if (start, done) == (first, last):
                    break
                first = start
                last = done
            if len(ends):
                yield self._pair(a, b, rank)

    def only_in(self, side: int) -> list[str]:
        return [label(*self.series[n]) for n in sorted(self._seen[side] - self._seen[1 - side])]

    def has(self, name: str) -> bool:
        return any(self.series[number].name == name for number in self._seen[0])

    def stage(self, rank: int | None, step: int) -> int:
        placement = None if rank is None else self._placements[0].of(rank, step)
        return (placement.stage or 0) if placement else 0

    def _read(self, side: int, rank: int | None, first: int, last: int) -> pa.RecordBatch:
        reader = self._readers[side]
        ranks = None if rank is None else [rank]
        rows = reader.rows("stats", StepSet.between(first, last), ranks, _BUILT_IN.keep)
        if rank is None and reader.world_size() > 1 and rows.num_rows:
            return rank_merging.merge_ranks(rows, self._placements[side])
        return rows

    def _pair(self, a: pa.RecordBatch, b: pa.RecordBatch, rank: int | None) -> Pairs:
        firsts, lasts = np.concatenate([schemas.step_bounds(a), schemas.step_bounds(b)], axis=1)
        spans = StepSet.of_spans(firsts, lasts)

        def buckets(rows: pa.RecordBatch) -> Column:
            return np.searchsorted(spans.lasts, schemas.to_numpy(rows["step"]))

        if (firsts != lasts).any():
            a = merge_rows(a, buckets(a))
            b = merge_rows(b, buckets(b))
        left = self._number(a, 0)
        right = self._number(b, 1)
        in_a, in_b = pair_up(buckets(a) << 32 | left, buckets(b) << 32 | right)
        self.unpaired_rows[0] += a.num_rows - len(in_a)
        self.unpaired_rows[1] += b.num_rows - len(in_b)
        bucket = buckets(a)[in_a]
        columns = [
            {name: schemas.to_numpy(rows[name])[at] for name in (*STATISTICS, "fingerprint")}
            for rows, at in ((a, in_a), (b, in_b))
        ]
        return Pairs(rank, spans.firsts[bucket], spans.lasts[bucket], left[in_a], *columns)

    def _number(self, rows: pa.RecordBatch, side: int) -> Column:
        """Return an id for each row's series. Its counterpart in the other run gets the same."""
        keys = schemas.series_keys(rows)
        _, firsts, inverse = np.unique(keys, return_index=True, return_inverse=True)
        numbers = np.zeros(len(firsts), np.int64)
        order = np.argsort(firsts)
        for index, series in zip(order, schemas.series_at(rows, firsts[order]), strict=True):
            name = series.name if side else self._names.in_b(series.name)
            key = name, series if name is None else series._replace(name="")
            number = self._numbers.setdefault(key, len(self.series))
            numbers[index] = number
            if number == len(self.series):
                self.series.append(series)
            elif not side:
                self.series[number] = series
            self._seen[side].add(number)
        return numbers[inverse]
