"""Breaks step time down by phase and rank, from a run or from MindSpore's profiler."""

import csv
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import TextIO

import numpy as np
from numpy.typing import NDArray

from tensorvitals.analysis.importers.mindspore import profiler
from tensorvitals.analysis.importers.mindspore.profiler import TimelineSummary
from tensorvitals.analysis.performance.advice import Advice
from tensorvitals.core.records import OPTIONAL_PHASES, STEP_PHASES
from tensorvitals.core.utils.formatting import duration
from tensorvitals.distributed.placements import Placements
from tensorvitals.rules.speed import (
    BETWEEN_ADVICE,
    LOADER_ADVICE,
    PART_LABELS,
    has_rollouts,
    winsorized_mean,
)
from tensorvitals.rules.straggler import (
    advice_for_straggler,
    slowest_rank_lag,
    timings_of_common_steps,
)
from tensorvitals.store import RunSource
from tensorvitals.store.read.history import read_timings
from tensorvitals.store.read.step_set import StepSet

Timings = NDArray[np.void]

JOINED = "forward_and_backward"  # MindSpore does not tell them apart
_LATEST_STEPS = 10_000
# Below these thresholds, a saving is negligible or just noise.
_MIN_STEPS = 10
_MIN_GAIN = 0.1
_MIN_SECONDS = 0.001
_HEAVY_TAIL = 0.35
_MIN_STALLS = 5
_MIN_STALLED = 0.2  # the fraction of all the time


@dataclass(frozen=True)
class StepTrace:
    """The timings of every step of every rank."""

    timings: dict[int, Timings]
    imported_from: str | None = None
    timelines: list[TimelineSummary] = field(default_factory=list)
    stages: dict[int, int | None] = field(default_factory=dict)  # of a pipeline, by rank
    sees_optimizer: bool = True
    cut_short: dict[int, list[int]] = field(default_factory=dict)  # steps, by rank

    @property
    def fields(self) -> dict[str, str]:
        """Maps each phase of a step to the field of `timings` that holds it."""
        if self.imported_from:
            return {"data": "data", JOINED: "forward", "tail": "tail"}
        return {
            part: part
            for part in STEP_PHASES
            if part not in OPTIONAL_PHASES or any(own[part].any() for own in self.timings.values())
        }

    def typical_steps(self, rank: int) -> Timings:
        """Return a rank's timings without the first step and the aborted ones."""
        return _typical_steps(self.timings[rank], self.cut_short.get(rank, []))


@dataclass(frozen=True)
class StepBreakdown:
    """One rank's step time by phase, in seconds, without the first and any aborted steps."""

    rank: int
    steps: int
    parts: dict[str, float]  # the means, which sum to `mean`
    mean: float
    median: float
    p95: float
    pause: float  # the mean time between steps that was not training
    typical_wait: float  # for a loader, without the rare long ones
    typical_between: float  # likewise, for the loop's own code between steps
    stalls: int  # waits of either kind that took over twice the median step

    @property
    def has_rollouts(self) -> bool:
        return has_rollouts(self.parts.get("rollout", 0), self.mean)


@dataclass(frozen=True)
class SlowRank:
    """A straggler, and the phase in which it is slow."""

    rank: int
    part: str
    seconds: float  # for which the others wait, in each step
    share: float  # those seconds, as a fraction of the step


@dataclass(frozen=True)
class StepSummary:
    """The step time of all ranks."""

    imported_from: str | None
    parts: list[str]
    ranks: list[StepBreakdown]  # empty if there is only a timeline summary
    slow_rank: SlowRank | None
    sees_optimizer: bool
    timelines: list[TimelineSummary]


def trace_of(reader: RunSource) -> StepTrace:
    timings = {rank: read_timings(reader, rank) for rank in reader.ranks()}
    return StepTrace(
        {rank: own for rank, own in timings.items() if len(own)},
        stages={p.rank: p.stage for p in Placements(reader).at(0)} if len(timings) > 1 else {},
        sees_optimizer=bool(reader.manifest().get("optimizers")),
        cut_short={rank: _cut_short(reader, rank) for rank in timings},
    )


def is_mindspore(path: Path) -> bool:
    return bool(profiler.files_in(path))


def trace_of_mindspore(path: Path) -> StepTrace:
    """Read the profiler's folder, a step trace or a timeline summary."""
    timings, timelines = profiler.read(path)
    return StepTrace(timings, "MindSpore", timelines)


def summarize(trace: StepTrace) -> StepSummary | None:
    if not trace.timings and not trace.timelines:
        return None
    usual = {rank: trace.typical_steps(rank) for rank in sorted(trace.timings)}
    return StepSummary(
        imported_from=trace.imported_from,
        parts=list(trace.fields),
        ranks=[_breakdown(rank, own, trace.fields) for rank, own in usual.items()],
        slow_rank=_slow_rank(trace, usual),
        sees_optimizer=trace.sees_optimizer,
        timelines=trace.timelines,
    )


def latest_breakdown(reader: RunSource, rank: int) -> StepBreakdown | None:
    """Return the breakdown of a rank's last steps only, which is fast even for a long run."""
    last = reader.last_step([rank]) or 0
    steps = StepSet.between(max(last - _LATEST_STEPS, 0), last + _LATEST_STEPS)
    timings = _typical_steps(read_timings(reader, rank, steps), _cut_short(reader, rank))
    return _breakdown(rank, timings, StepTrace({rank: timings}).fields) if len(timings) else None


def advice(summary: StepSummary) -> list[Advice]:
    """Advise on stragglers, data loading and a long tail, at lower thresholds than the rules'."""
    breakdowns = [
        breakdown
        for breakdown in summary.ranks
        if breakdown.steps >= _MIN_STEPS and breakdown.mean > 0
    ]
    if not breakdowns:
        return []
    found = []
    if slow := summary.slow_rank:
        found.append(
            Advice(
                kind="straggler",
                message=f"The other ranks wait {duration(slow.seconds)} a step for rank "
                f"{slow.rank}, which is slow in "
                f"{PART_LABELS.get(slow.part, 'forward and backward')}.",
                action=advice_for_straggler(slow.part),
                gain=slow.share,
            )
        )
    # With a straggler, report only a wait for data that every rank has.
    pick = min if slow else max
    waiting = pick(breakdowns, key=lambda breakdown: breakdown.typical_wait)
    if _is_significant(waiting.typical_wait, waiting.mean, _MIN_GAIN):
        found.append(_data_advice(waiting, summary))
    elif stalled := [breakdown for breakdown in breakdowns if _is_stalled(breakdown)]:
        found.append(_stall_advice(max(stalled, key=_rare_wait), summary))
    busy = pick(breakdowns, key=lambda breakdown: breakdown.typical_between)
    if _is_significant(busy.typical_between, busy.mean, _MIN_GAIN) and not busy.has_rollouts:
        found.append(_between_advice(busy, summary))
    # The last rank to arrive waits for no other, so its tail is all work.
    last = min(breakdowns, key=lambda breakdown: breakdown.parts["tail"])
    if _is_significant(last.parts["tail"], last.mean, _HEAVY_TAIL):
        found.append(_tail_advice(last, summary))
    return found


def write_csv(trace: StepTrace, file: TextIO) -> None:
    """Write a row for each step and rank, in seconds and bytes. What was not read is left empty."""
    columns = {"time": "time", "total": "total", **trace.fields}
    if trace.imported_from:
        del columns["time"]
    else:
        columns |= {name: name for name in ("pause", "memory", "device_memory")}
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(["step", "rank", *columns])
    if not trace.timings:
        return
    rows = np.concatenate(list(trace.timings.values()))
    ranks = np.repeat(list(trace.timings), [len(own) for own in trace.timings.values()])
    for at in np.lexsort((ranks, rows["step"])).tolist():
        row = rows[at]
        writer.writerow([row["step"], ranks[at], *(_cell(row[name]) for name in columns.values())])


def _cell(value: float) -> str:
    return "" if math.isnan(value) else np.format_float_positional(value, 9, trim="-")


def _cut_short(reader: RunSource, rank: int) -> list[int]:
    """Return the steps that ran out of memory, or in which an error or a signal ended the run."""
    facts = reader.events("fact", [rank])
    steps = [fact["data"]["at"] for fact in facts if fact["kind"] == "out_of_memory"]
    for attempt in reader.attempts([rank]):
        status = reader.status(attempt)
        last = status.get("last_step") if status["state"] in ("failed", "interrupted") else None
        if last is not None and last < attempt.superseded_from:
            steps.append(last)
    return steps


def _typical_steps(timings: Timings, cut_short: list[int]) -> Timings:
    """Drop the first (warm-up) step and the aborted steps, unless none would remain."""
    is_whole = ~np.isin(timings["step"], cut_short)
    choices = timings[1:][is_whole[1:]], timings[is_whole]
    return next((choice for choice in choices if len(choice)), timings)


def _breakdown(rank: int, timings: Timings, fields: dict[str, str]) -> StepBreakdown:
    median, p95 = np.quantile(timings["total"], [0.5, 0.95]).tolist()
    return StepBreakdown(
        rank=rank,
        steps=len(timings),
        parts={part: float(timings[name].mean()) for part, name in fields.items()},
        mean=float(timings["total"].mean()),
        median=median,
        p95=p95,
        pause=float(timings["pause"].mean()),
        typical_wait=winsorized_mean(timings["data"]),
        typical_between=winsorized_mean(timings["between"]),
        stalls=int((timings["data"] + timings["between"] > 2 * median).sum()),
    )


def _slow_rank(trace: StepTrace, timings: dict[int, Timings]) -> SlowRank | None:
    part_in = {name: part for part, name in trace.fields.items()}
    found = []
    for stage in dict.fromkeys(map(trace.stages.get, timings)):
        ranks = [rank for rank in timings if trace.stages.get(rank) == stage]
        together = timings_of_common_steps([timings[rank][-_LATEST_STEPS:] for rank in ranks])
        if (
            len(ranks) < 2
            or together.shape[1] < _MIN_STEPS
            or not (lag := slowest_rank_lag(together))
        ):
            continue
        if _is_significant(lag.seconds, lag.step_seconds, _MIN_GAIN):
            part = part_in[STEP_PHASES[int(np.argmax(lag.excess))]]
            found.append(SlowRank(ranks[lag.at], part, lag.seconds, lag.seconds / lag.step_seconds))
    return max(found, key=lambda slow: slow.seconds, default=None)


def _is_significant(seconds: float, step_seconds: float, fraction: float) -> bool:
    return seconds >= max(_MIN_SECONDS, fraction * step_seconds)


def _rare_wait(breakdown: StepBreakdown) -> float:
    between = breakdown.parts.get("between", 0) - breakdown.typical_between
    return breakdown.parts["data"] - breakdown.typical_wait + between * (not breakdown.has_rollouts)


def _is_stalled(breakdown: StepBreakdown) -> bool:
    return breakdown.stalls >= _MIN_STALLS and _is_significant(
        _rare_wait(breakdown), breakdown.mean, _MIN_STALLED
    )


def _on_rank(breakdown: StepBreakdown, summary: StepSummary) -> str:
    return f" on rank {breakdown.rank}" if len(summary.ranks) > 1 else ""


def _stall_advice(breakdown: StepBreakdown, summary: StepSummary) -> Advice:
    keep = "" if summary.imported_from else " (try persistent_workers=True)"
    return Advice(
        kind="data_stalls",
        message=f"{breakdown.stalls:,} of {breakdown.steps:,} steps{_on_rank(breakdown, summary)} "
        f"wait long before they begin: {duration(_rare_wait(breakdown) * breakdown.steps)} in all.",
        action=f"find them with --csv. They may be the starts of epochs{keep}, a loader that "
        "delivers in bursts, or saving and logging.",
        gain=_rare_wait(breakdown) / breakdown.mean,
    )


def _data_advice(breakdown: StepBreakdown, summary: StepSummary) -> Advice:
    on_rank = _on_rank(breakdown, summary)
    mindspore_advice = (
        "raise num_parallel_workers in the dataset's map and batch, and use dataset_sink_mode."
    )
    return Advice(
        kind="data_bound",
        message=f"A step of {duration(breakdown.mean)}{on_rank} waits "
        f"{duration(breakdown.typical_wait)} for data.",
        action=mindspore_advice if summary.imported_from else LOADER_ADVICE,
        gain=breakdown.typical_wait / breakdown.mean,
    )


def _between_advice(breakdown: StepBreakdown, summary: StepSummary) -> Advice:
    caveat = "" if summary.sees_optimizer else ", or in an optimizer that is not watched"
    return Advice(
        kind="between_steps",
        message=f"A step of {duration(breakdown.mean)}{_on_rank(breakdown, summary)} spends "
        f"{duration(breakdown.typical_between)} in the code between steps{caveat}.",
        action=BETWEEN_ADVICE,
        gain=breakdown.typical_between / breakdown.mean,
    )


def _tail_advice(breakdown: StepBreakdown, summary: StepSummary) -> Advice:
    is_distributed = len(summary.ranks) > 1 or bool(summary.imported_from)
    what = PART_LABELS["tail"] if is_distributed else "the optimizer"
    if summary.imported_from:
        action = "use a larger batch, or regroup the all-reduces with comm_fusion."
    elif is_distributed:
        action = "accumulate gradients under no_sync(), or give the optimizer fused=True."
    else:
        action = "give the optimizer fused=True, or use a larger batch."
    fraction = breakdown.parts["tail"] / breakdown.mean
    return Advice(
        kind="heavy_tail", message=f"{fraction:.0%} of a step goes to {what}.", action=action
    )
