"""Serves a MindSpore dump as a `RunSource`."""

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator

import numpy as np
import pyarrow as pa

from tensorvitals.analysis.importers import search
from tensorvitals.analysis.importers.mindspore.entries import DumpEntry, entries_of
from tensorvitals.analysis.importers.mindspore.ir import IrOp
from tensorvitals.analysis.importers.mindspore.layout import GraphIteration
from tensorvitals.analysis.importers.mindspore.nonfinite import find_nonfinite_events
from tensorvitals.analysis.importers.mindspore.program import Program
from tensorvitals.core.saved_tensor import SavedTensor
from tensorvitals.stats.moments import Moments
from tensorvitals.store import RunSource
from tensorvitals.store.format import schemas
from tensorvitals.store.format.jsonl import Document
from tensorvitals.store.read.source import Ranks, RowTest, TensorTest
from tensorvitals.store.read.step_set import ALL_STEPS, StepSet

_ONLY_NONFINITE = "of the built-in rules, only nonfinite runs on a MindSpore dump"
_NO_EDGES = "there is no .ir file, so no edges or source lines, and names may be shortened"
_ONLY_STATISTICS = "of some tensors, only statistics were dumped"
_NO_COUNTS = "statistic.csv does not count {}, so the counts given are lower bounds"
# MindSpore dumps parameters when the iteration is over.
_ORDER_IN_STEP = {"constant": 0, "input": 0, "parameter": 2}
_MEASURED = ("calls", "count", *schemas.COUNTS, *schemas.MOMENTS, "fingerprint")


class DumpReader(RunSource):
    """A snapshot of a dump. Each folder is listed, and each array measured, at most once."""

    imported_from = "MindSpore"

    def __init__(self, found: search.LogFiles) -> None:
        super().__init__(found.path)
        self._found = found
        self._stamps = found.stamps()
        self._remarks: dict[str, str] = {}
        self._program = functools.cache(Program)
        self._entries = functools.cache(self._list_entries)
        self._facts = functools.cache(self._find_facts)
        # By step and rank.
        self._iterations: dict[tuple[int, int], list[GraphIteration]] = defaultdict(list)
        for iteration in found.dump:
            for step in self._steps_of(iteration):
                self._iterations[step, iteration.rank].append(iteration)

    def current(self) -> RunSource:
        found = search.log_at(self.path)
        has_changed = found and found.dump and found.stamps() != self._stamps
        return DumpReader(found) if found and has_changed else self

    def manifest(self) -> Document:
        return {
            "name": self.path.resolve().name,
            "config": {},
            "created": min((stamp[2] / 1e9 for stamp in self._stamps), default=None),
            "imported_from": self.imported_from,
        }

    def ranks(self) -> list[int]:
        return sorted({iteration.rank for iteration in self._found.dump})

    def first_step(self) -> int:
        return min((step for step, _ in self._iterations), default=0)

    def last_step(self, ranks: Ranks = None) -> int | None:
        return max((step for step, _ in self._chosen(ALL_STEPS, ranks)), default=None)

    def step_chunks(
        self, rank: int, of: Collection[str] = ("stats",), whole_steps: bool = False
    ) -> list[range]:
        steps = [step for step, _ in self._chosen(ALL_STEPS, [rank])] if "stats" in of else []
        return list(map(range, steps, [*steps[1:], max(steps, default=0) + 1]))

    def rows(
        self,
        table: str,
        steps: StepSet = ALL_STEPS,
        ranks: Ranks = None,
        keep: RowTest | None = None,
    ) -> pa.RecordBatch:
        calls: dict[tuple[int, int, str, str, int], list[DumpEntry]] = defaultdict(list)
        for step, rank in self._chosen(steps, ranks) if table == "stats" else ():
            for entry in self._step(step, rank):
                calls[(step, rank, *entry.series)].append(entry)
        keys = list(calls)
        if keys and keep is not None:  # filter by the labels alone, before any array is read
            blank = _batch(keys, [(0,) * len(_MEASURED)] * len(keys))
            keys = [keys[row] for row in np.flatnonzero(keep(blank))]
        keys = [key for key in keys if all(entry.moments for entry in calls[key])]
        if not keys:
            return schemas.join([], table)
        return _batch(keys, [_measured(calls[key]) for key in keys])

    def events(self, kind: str, ranks: Ranks = None) -> list[Document]:
        if kind == "fact":
            chosen = (rank for rank in self.ranks() if ranks is None or rank in ranks)
            return [fact for rank in chosen for fact in self._facts(rank)]
        if kind != "coverage":
            return []
        reasons = [("", _ONLY_NONFINITE)]
        for iteration in self._found.dump:
            if not self._program(iteration.rank_folder, iteration.graph).has_edges:
                reasons.append(("", _NO_EDGES))
            if rows := [e.statistics_row for e in self._entries(iteration) if e.statistics_row]:
                reasons.append(("", _ONLY_STATISTICS))
            if bounds := sorted({name for row in rows for name in row.lower_bounds}):
                reasons.append(("", _NO_COUNTS.format(", ".join(bounds))))
        reasons = [*self._remarks.items(), *dict.fromkeys(reasons)]
        gaps = [{"name": name, "signal": None, "reason": reason} for name, reason in reasons]
        return [{"rank": 0, "gaps": gaps}]

    def tensors(
        self, steps: StepSet = ALL_STEPS, ranks: Ranks = None, keep: TensorTest | None = None
    ) -> list[SavedTensor]:
        found = []
        for step, rank in self._chosen(steps, ranks):
            calls: Counter[object] = Counter()
            for entry in self._step(step, rank):
                tensor = entry.saved(step, rank, calls[entry.series])
                calls[entry.series] += 1
                if keep is None or keep(tensor):
                    found.append(entry.with_dtype_and_shape(tensor))
        return found

    def dumped_steps(self) -> list[int]:
        return sorted({step for step, _ in self._iterations})

    def graph_ops(self, rank: int) -> list[Document]:
        ops = self._ops(rank)
        if not any(op.inputs for op in ops.values()):
            return []
        for iteration in self._found.dump:
            for entry in (
                self._entries(iteration) if (iteration.rank, iteration.step) == (rank, None) else ()
            ):
                ops.setdefault(entry.name, IrOp(entry.name, entry.op))
        return [
            {
                "name": op.name,
                "op": op.op,
                "inputs": [[one.name, 0] for one in op.inputs if one.name in ops],
                "source": (op.user_frame() or [None])[0],
                "stack": [source for source, _ in op.frames],
            }
            for op in ops.values()
        ]

    def disk_bytes(self) -> int:
        return self._stamps[0][1] if self.path.is_file() else super().disk_bytes()

    def _steps_of(self, iteration: GraphIteration) -> Collection[int]:
        """Return the steps of a folder. Constants are dumped once, and apply to every iteration."""
        if iteration.step is not None:
            return [iteration.step]
        others = (other for other in self._found.dump if other.path.parent == iteration.path.parent)
        steps = {other.step for other in others if other.step is not None}
        return steps or self._program(iteration.rank_folder, iteration.graph).steps or [0]

    def _chosen(self, steps: StepSet, ranks: Ranks) -> Iterator[tuple[int, int]]:
        keys = sorted(key for key in self._iterations if ranks is None or key[1] in ranks)
        at = np.array([step for step, _ in keys], np.int64)
        return (keys[place] for place in np.flatnonzero(steps.touch(at, at)))

    def _list_entries(self, iteration: GraphIteration) -> list[DumpEntry]:
        return entries_of(
            iteration,
            self._program(iteration.rank_folder, iteration.graph),
            self._remarks.__setitem__,
        )

    def _step(self, step: int, rank: int) -> list[DumpEntry]:
        iterations = sorted(self._iterations[step, rank], key=lambda iteration: iteration.graph)
        graphs = sorted(
            map(self._entries, iterations), key=lambda g: min((e.time for e in g), default=0)
        )
        entries = [entry for graph in graphs for entry in graph]
        # Each graph that uses a weight dumps it.
        last = {entry.series: entry for entry in entries if entry.signal == "weight"}
        entries = [entry for entry in entries if last.get(entry.series, entry) is entry]
        return sorted(entries, key=lambda entry: _ORDER_IN_STEP.get(entry.op, 1))

    def _ops(self, rank: int) -> dict[str, IrOp]:
        graphs = {(p.rank_folder, p.graph): None for p in self._found.dump if p.rank == rank}
        return {name: op for graph in graphs for name, op in self._program(*graph).ops.items()}

    def _find_facts(self, rank: int) -> list[Document]:
        steps = ((step, self._step(step, rank)) for step, _ in self._chosen(ALL_STEPS, [rank]))
        return [
            fact._asdict() | {"rank": rank}
            for fact in find_nonfinite_events(steps, self._ops(rank))
        ]


def _measured(calls: list[DumpEntry]) -> tuple[float, ...]:
    """Return the values of `_MEASURED`."""
    one = functools.reduce(Moments.merge_call, (entry.moments or Moments() for entry in calls))
    counts = (one.calls, one.size, one.zeros, one.nans, one.infs)
    if one.finite <= 0:
        return *counts, *[math.nan] * len(schemas.MOMENTS), one.fingerprint
    squares = sum(entry.squares for entry in calls)
    std = math.sqrt(one.m2 / one.finite)
    rms = math.sqrt(squares / one.finite)
    return *counts, one.min, one.max, one.mean, std, rms, one.abs_sum / one.finite, one.fingerprint


def _batch(
    keys: list[tuple[int, int, str, str, int]], values: list[tuple[float, ...]]
) -> pa.RecordBatch:
    def labels(texts: Collection[str]) -> pa.Array:
        codes = {text: code for code, text in enumerate(dict.fromkeys(texts))}
        return schemas.to_labels(np.array([codes[t] for t in texts]), schemas.to_strings([*codes]))

    step, rank, name, signal, slot = zip(*keys, strict=True)
    numbers = {"step": step, "last_step": step, "rank": rank, "slot": slot}
    numbers |= dict(zip(_MEASURED, zip(*values, strict=True), strict=True))
    columns = {
        column: np.array(cells, np.uint64 if column == "fingerprint" else None)
        for column, cells in numbers.items()
    }
    texts = {"name": name, "signal": signal, "mode": ("train",) * len(keys)}
    return schemas.make_batch("stats", columns | {c: labels(cells) for c, cells in texts.items()})
