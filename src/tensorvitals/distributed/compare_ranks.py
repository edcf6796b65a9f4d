"""Reads the ranks' statistics from the run folder, and runs the cross-rank rules on them."""

import copy
import functools
from bisect import bisect_left
from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa

from tensorvitals.core.findings import Finding
from tensorvitals.core.module_names import owner
from tensorvitals.core.records import EXPERT_LOAD, ROUTER_ENTROPY, Fact
from tensorvitals.core.utils.float_errors import ignore_float_errors
from tensorvitals.distributed.placements import Placements
from tensorvitals.rules import Rule
from tensorvitals.rules.engine.cross_rank import CrossRankBlock, CrossRankRule, RankGrid
from tensorvitals.store import RunSource
from tensorvitals.store.format import schemas
from tensorvitals.store.format.schemas import Column
from tensorvitals.store.read.history import timings_by_rank
from tensorvitals.store.read.step_set import StepSet

_OF_ROUTERS = (EXPERT_LOAD, ROUTER_ENTROPY)
_SIGNALS = ("input", "weight", "weight_grad", "update", "output_grad", *_OF_ROUTERS)
_STATISTICS = ("count", "zeros", "nans", "min", "max", "mean", "std", "rms")
# A window's steps times its ranks, which bounds its memory.
_WINDOW_ROWS = 1024
_MIN_WINDOW = 8


class RankComparison:
    """Runs its own copies of the cross-rank rules. Windows must be given in step order."""

    def __init__(self, rules: Iterable[Rule]) -> None:
        self.rules = [copy.deepcopy(rule) for rule in rules if isinstance(rule, CrossRankRule)]

    def check_windows(
        self, reader: RunSource, step_windows: list[range], is_over: bool, most: int | None = None
    ) -> list[Finding]:
        """Check about `most` of the windows. Sampling is enough, since these faults persist."""
        if (
            not self.rules
            or not step_windows
            or not (placements := Placements(reader)).change_steps
        ):
            return []
        if any(placement.has_own_steps for placement in placements.at(step_windows[-1][-1])):
            return []  # the same step number no longer means the same moment on every rank
        events = reader.events("fact")

        @ignore_float_errors
        def run_rules(rules: list[CrossRankRule], index: int) -> list[Finding]:
            is_end = is_over and index == len(step_windows) - 1
            window = _read(reader, placements, events, step_windows[index], is_end)
            return [f for rule in rules if window.steps for f in rule.compare(window)]

        def has_findings(rules: list[CrossRankRule], index: int) -> bool:
            return bool(run_rules(copy.deepcopy(rules), index))

        found: list[Finding] = []
        previous = -1
        for index in _sample_indices(len(step_windows), most or len(step_windows)):
            before = copy.deepcopy(self.rules)
            new_findings = run_rules(self.rules, index)
            if new_findings and (skipped := range(previous + 1, index)):
                # Bisect the skipped windows to find the step in which the fault began.
                first = bisect_left(skipped, True, key=functools.partial(has_findings, before))
                self.rules = before
                again = [*skipped[max(first - 1, 0) : first + 1], index]
                new_findings = [
                    finding for one in again for finding in run_rules(self.rules, one)
                ] or new_findings
            found += new_findings
            previous = index
        return found


def step_windows(reader: RunSource, first: int = 0) -> list[range]:
    """Split into windows the steps from `first` on that at least two ranks have finished."""
    ranks = reader.ranks()
    if len(ranks) < 2:
        return []
    step_chunks = reader.step_chunks(ranks[0], whole_steps=True)
    others = reader.step_chunks(ranks[1], whole_steps=True)
    end = others[-1].stop if others else 0
    every = reader.manifest().get("watch", {}).get("every", 1)
    length = max(_WINDOW_ROWS // len(ranks), _MIN_WINDOW) * (1 if every == "auto" else every)
    return [
        range(start, min(start + length, chunk.stop, end))
        for chunk in step_chunks
        for start in range(max(chunk.start, first), min(chunk.stop, end), length)
    ]


def _sample_indices(count: int, most: int) -> list[int]:
    """Return about `most` indices below `count`: both ends, and evenly spaced ones between."""
    if count <= most:
        return list(range(count))
    between = np.linspace(0, count - 1, most - 2).round().astype(int).tolist()
    return sorted({0, 1, count - 2, count - 1, *between})


def _read(
    reader: RunSource,
    placements: Placements,
    events: list[dict[str, Any]],
    steps: range,
    is_end: bool,
) -> CrossRankBlock:
    placed = placements.at(steps[-1])
    ranks = np.array([placement.rank for placement in placed])
    span = StepSet.between(steps[0], steps[-1])
    rows = reader.rows("stats", span, set(ranks.tolist()), _is_wanted)
    found, step_at = np.unique(schemas.to_numpy(rows["step"]), return_inverse=True)
    rank_at = np.searchsorted(ranks, schemas.to_numpy(rows["rank"]))
    keys = schemas.series_keys(rows)

    def rank_grid(is_own: Column) -> RankGrid:
        own = np.flatnonzero(is_own)
        _, firsts, inverse = np.unique(keys[own], return_index=True, return_inverse=True)
        order = np.argsort(firsts)
        cells = step_at[own], np.argsort(order)[inverse], rank_at[own]

        def spread(values: Column, fill: object) -> Column:
            cube = np.full((len(found), len(firsts), len(ranks)), fill)
            cube[cells] = values[own]
            return cube

        return RankGrid(
            schemas.series_at(rows, own[firsts[order]]),
            spread(np.ones(rows.num_rows, bool), False),
            spread(schemas.to_numpy(rows["fingerprint"]), np.uint64(0)),
            {name: spread(schemas.to_numpy(rows[name]), np.nan) for name in _STATISTICS},
        )

    chosen = {signal: _has_label(rows["signal"], signal) for signal in _SIGNALS}
    chosen["mixture_grad"] = chosen["output_grad"]
    chosen["output_grad"] = chosen["output_grad"] & _has_label(rows["name"], "")
    signals = {signal: rank_grid(is_own) for signal, is_own in chosen.items()}
    timings = timings_by_rank(reader, ranks.tolist(), span)
    facts: dict[int, list[Fact]] = {}
    for event in events:
        if event["step"] in steps:
            fact = Fact(event["kind"], event["step"], event["data"])
            facts.setdefault(event["rank"], []).append(fact)
    return CrossRankBlock(found.tolist(), placed, signals, is_end, timings, facts)


def _is_wanted(rows: pa.RecordBatch) -> Column:
    names = rows["name"].dictionary.to_pylist()
    routers = np.unique(schemas.to_numpy(rows["name"])[_has_label(rows["signal"], EXPERT_LOAD)])
    is_kept = _has_label(rows["name"], "", *(owner(names[at]) for at in routers.tolist()))
    is_of_a_layer = _has_label(rows["signal"], "output_grad") & ~is_kept
    is_whole_step = np.equal(*schemas.step_bounds(rows))
    wanted: Column = _has_label(rows["signal"], *_SIGNALS) & _has_label(rows["mode"], "train")
    return np.asarray(wanted & is_whole_step & ~is_of_a_layer)


def _has_label(labels: pa.Array, *texts: str) -> Column:
    passes = np.array([text in texts for text in labels.dictionary.to_pylist()], bool)
    return passes[schemas.to_numpy(labels)]
