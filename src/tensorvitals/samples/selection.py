"""Tracks which rows a view holds and in what order, reading as few shards as possible."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from tensorvitals.samples.batch import Column, join
from tensorvitals.samples.columns import count_values, present_in
from tensorvitals.samples.conditions import Condition
from tensorvitals.samples.shards import ShardReader

Sorts = tuple[tuple[str, bool], ...]


class FilteredShard:
    """The rows of one shard that meet some conditions."""

    def __init__(self, reader: ShardReader, conditions: tuple[Condition, ...]) -> None:
        self.reader = reader
        self.conditions = conditions
        self._count: int | None = None
        self._rows: Column | None = None

    def __len__(self) -> int:
        if self._count is None:
            total = self.reader.shard.rows
            counts = [condition.count_in(self.reader.shard) for condition in self.conditions]
            narrowing = [count for count in counts if count != total] or [total]
            if 0 in narrowing:
                self._count = 0
            elif len(narrowing) == 1 and narrowing[0] is not None:
                self._count = narrowing[0]
            else:
                self._count = len(self._matching())
        return self._count

    @property
    def is_whole(self) -> bool:
        return len(self) == self.reader.shard.rows

    def _matching(self) -> Column:
        if self._rows is None:
            found = self.reader.read(list({condition.field for condition in self.conditions}))
            masks = [condition.mask(found[condition.field]) for condition in self.conditions]
            self._rows = np.flatnonzero(np.logical_and.reduce(masks))
        return self._rows

    def read(self, fields: list[str], places: Column | None = None) -> dict[str, Column]:
        if not self.is_whole:
            places = self._matching() if places is None else self._matching()[places]
        return self.reader.read(fields, places)


class Selection:
    """The rows of a `Samples` view: filtered shards, and the sorts to apply, the last one first."""

    def __init__(self, shards: list[FilteredShard], sorts: Sorts = ()) -> None:
        self.shards = shards
        self._sorts = sorts
        self._order: Column | None = None
        self._ends: Column | None = None

    def narrowed(self, conditions: tuple[Condition, ...]) -> "Selection":
        shards = [
            FilteredShard(filtered.reader, filtered.conditions + conditions)
            for filtered in self.shards
        ]
        return Selection(shards, self._sorts)

    def sorted(self, field: str, descending: bool) -> "Selection":
        return Selection(self.shards, (*self._sorts, (field, descending)))

    def __len__(self) -> int:
        return self.count_up_to(np.inf)

    def count_up_to(self, limit: float) -> int:
        """Return `min(len(self), limit)`, without counting the shards beyond `limit`."""
        return int(min(limit, self._ends_past(limit)[-1]))

    def _ends_past(self, limit: float) -> Column:
        """Return 0 and the running count of rows by shard, at least until it reaches `limit`."""
        if self._ends is not None:
            return self._ends
        ends = [0]
        for filtered in self.shards:
            if ends[-1] >= limit:
                return np.array(ends)
            ends.append(ends[-1] + len(filtered))
        self._ends = np.array(ends)
        return self._ends

    def order(self) -> Column | None:
        """Return the permutation that sorts the rows, or None if there is nothing to sort."""
        if self._sorts and self._order is None and len(self):
            keys = [_ranks(self.unsorted(field), descending) for field, descending in self._sorts]
            self._order = np.lexsort(keys)
        return self._order

    def unsorted(self, field: str) -> Column:
        return join([filtered.read([field])[field] for filtered in self.shards if len(filtered)])

    def locate(self, positions: Column) -> Iterator[tuple[FilteredShard, Column, Column]]:
        """Yield each shard that holds some of `positions`.

        With it come the row numbers within the shard, and their indices in `positions`.
        """
        if (order := self.order()) is not None:
            positions = order[positions]
        ends = self._ends_past(positions.max() + 1)
        owners = np.searchsorted(ends, positions, "right") - 1
        by_owner = np.argsort(owners, kind="stable")
        for which in np.split(by_owner, np.flatnonzero(np.diff(owners[by_owner])) + 1):
            owner = owners[which[0]]
            yield self.shards[owner], positions[which] - ends[owner], which

    def count_values(self, field: str) -> Counter[Any]:
        counts: Counter[Any] = Counter()
        for filtered in filter(len, self.shards):
            if filtered.is_whole and field in filtered.reader.shard.counts:
                counts.update(dict(zip(*filtered.reader.shard.counts[field], strict=True)))
            else:
                counts.update(count_values(filtered.read([field])[field]))
        return counts


def _ranks(column: Column, descending: bool) -> Column:
    """Return each value's rank for sorting. NaN is the largest, and None always comes last."""
    present = present_in(column)
    known = column[present]
    if known.dtype == object and any(isinstance(value, float) for value in known):
        known = known.astype(np.float64)
    ranks = np.full(len(column), len(column))
    ranks[present] = np.unique(known, return_inverse=True)[1] * (-1 if descending else 1)
    return ranks
