"""Which rows a view holds, and in what order. It reads no more shards than a question needs."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from tensorvitals.samples.batch import Column, join
from tensorvitals.samples.columns import count_values, present_in
from tensorvitals.samples.conditions import Condition
from tensorvitals.samples.parts import ShardReader

Sorts = tuple[tuple[str, bool], ...]


class FilteredShard:
    """The rows of one shard that meet some conditions."""

    def __init__(self, part: ShardReader, conditions: tuple[Condition, ...]) -> None:
        self.part = part
        self.conditions = conditions
        self._count: int | None = None
        self._rows: Column | None = None

    def __len__(self) -> int:
        if self._count is None:
            total = self.part.shard.rows
            counts = [condition.count_in(self.part.shard) for condition in self.conditions]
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
        return len(self) == self.part.shard.rows

    def _matching(self) -> Column:
        if self._rows is None:
            found = self.part.read(list({condition.field for condition in self.conditions}))
            masks = [condition.mask(found[condition.field]) for condition in self.conditions]
            self._rows = np.flatnonzero(np.logical_and.reduce(masks))
        return self._rows

    def read(self, fields: list[str], places: Column | None = None) -> dict[str, Column]:
        if not self.is_whole:
            places = self._matching() if places is None else self._matching()[places]
        return self.part.read(fields, places)


class Selection:
    def __init__(self, shares: list[FilteredShard], sorts: Sorts = ()) -> None:
        self.shares = shares
        self._sorts = sorts
        self._order: Column | None = None
        self._ends: Column | None = None

    def narrowed(self, conditions: tuple[Condition, ...]) -> "Selection":
        shares = [FilteredShard(share.part, share.conditions + conditions) for share in self.shares]
        return Selection(shares, self._sorts)

    def sorted(self, field: str, descending: bool) -> "Selection":
        return Selection(self.shares, (*self._sorts, (field, descending)))

    def __len__(self) -> int:
        return self.count_up_to(np.inf)

    def count_up_to(self, limit: float) -> int:
        return int(min(limit, self._ends_past(limit)[-1]))

    def _ends_past(self, limit: float) -> Column:
        """Return 0 and the running count of rows by shard, at least until it reaches `limit`."""
        if self._ends is not None:
            return self._ends
        ends = [0]
        for share in self.shares:
            if ends[-1] >= limit:
                return np.array(ends)
            ends.append(ends[-1] + len(share))
        self._ends = np.array(ends)
        return self._ends

    def order(self) -> Column | None:
        if self._sorts and self._order is None and len(self):
            keys = [_ranks(self.unsorted(field), descending) for field, descending in self._sorts]
            self._order = np.lexsort(keys)
        return self._order

    def unsorted(self, field: str) -> Column:
        return join([share.read([field])[field] for share in self.shares if len(share)])

    def locate(self, positions: Column) -> Iterator[tuple[FilteredShard, Column, Column]]:
        """Yield each share, the places in it that are asked for, and which positions those are."""
        if (order := self.order()) is not None:
            positions = order[positions]
        ends = self._ends_past(positions.max() + 1)
        homes = np.searchsorted(ends, positions, "right") - 1
        by_home = np.argsort(homes, kind="stable")
        for which in np.split(by_home, np.flatnonzero(np.diff(homes[by_home])) + 1):
            home = homes[which[0]]
            yield self.shares[home], positions[which] - ends[home], which

    def count_values(self, field: str) -> Counter[Any]:
        counts: Counter[Any] = Counter()
        for share in filter(len, self.shares):
            if share.is_whole and field in share.part.shard.counts:
                counts.update(dict(zip(*share.part.shard.counts[field], strict=True)))
            else:
                counts.update(count_values(share.read([field])[field]))
        return counts


def _ranks(column: Column, descending: bool) -> Column:
    """NaN is the largest, and None comes last either way."""
    present = present_in(column)
    known = column[present]
    if known.dtype == object and any(isinstance(value, float) for value in known):
        known = known.astype(np.float64)
    ranks = np.full(len(column), len(column))
    ranks[present] = np.unique(known, return_inverse=True)[1] * (-1 if descending else 1)
    return ranks
