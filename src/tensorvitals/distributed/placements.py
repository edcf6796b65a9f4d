"""Looks up how the model was replicated and sharded at each step, from `placement` facts."""

import bisect
import dataclasses
from collections import Counter

from tensorvitals.core.records import EXTRA_READ, Placement
from tensorvitals.store import RunSource

_FIELDS = {field.name for field in dataclasses.fields(Placement)}


class Placements:
    """Each rank's placements. One holds from its step on, as a resumed run may be resharded."""

    def __init__(self, reader: RunSource) -> None:
        self._by_rank: dict[int, list[tuple[int, Placement]]] = {}
        extra_reads: Counter[int] = Counter()  # ranks, by step
        for event in reader.events("fact") if reader.world_size() > 1 else ():
            if event["kind"] == "placement":
                placement = Placement(**{k: v for k, v in event["data"].items() if k in _FIELDS})
                self._by_rank.setdefault(event["rank"], []).append((event["step"], placement))
            elif event["kind"] == EXTRA_READ:
                extra_reads[event["step"]] += 1
        # The steps in which only some of the ranks read layers.
        self.uneven_steps = [step for step, n in extra_reads.items() if n < len(self._by_rank)]
        # The steps at which any rank's placement changes.
        self.change_steps = sorted(
            {step for history in self._by_rank.values() for step, _ in history}
        )

    def of(self, rank: int, step: int) -> Placement | None:
        history = self._by_rank.get(rank)
        if not history:
            return None
        return history[max(bisect.bisect_right(history, step, key=lambda entry: entry[0]) - 1, 0)][
            1
        ]

    def partial_gradients(self) -> set[str]:
        return {name for placement in self._all() for name in placement.partial_gradients}

    def sharded(self) -> set[str]:
        return {name for placement in self._all() for name in placement.shards}

    def tensor_parallel_ranks(self) -> dict[int, int]:
        """Return the ranks that share a batch with another, each with the lowest of its group."""
        batches = {placement.rank: placement.batch for placement in self._all()}
        shared = {batch for rank, batch in batches.items() if batch != rank}
        return {rank: batch for rank, batch in batches.items() if batch in shared}

    def _all(self) -> list[Placement]:
        return [placement for history in self._by_rank.values() for _, placement in history]

    def at(self, step: int) -> list[Placement]:
        return [placement for rank in sorted(self._by_rank) if (placement := self.of(rank, step))]
