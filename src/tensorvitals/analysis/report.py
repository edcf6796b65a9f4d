"""Builds the summary of a run that `tensorvitals report` and the dashboard's overview show."""

from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tensorvitals.analysis.check import findings_under
from tensorvitals.analysis.checklist import Check, checklist
from tensorvitals.analysis.findings import rules_of
from tensorvitals.analysis.headlines import Headline, summarize_headlines
from tensorvitals.analysis.judged import judged_metrics
from tensorvitals.analysis.losses import Loss, summarize_losses
from tensorvitals.analysis.notable_layers import NotableLayer, notable_layers
from tensorvitals.analysis.open_path import open_reader
from tensorvitals.analysis.overhead import Overhead, overhead
from tensorvitals.analysis.performance.steps import StepBreakdown, latest_breakdown
from tensorvitals.analysis.progress import measure_of, request_of
from tensorvitals.analysis.throughput import Throughput, throughput
from tensorvitals.analysis.unused_layers import unused_layers
from tensorvitals.core.findings import Finding
from tensorvitals.core.progress import Measure
from tensorvitals.core.records import SAMPLED_LAYERS
from tensorvitals.distributed.placements import Placements
from tensorvitals.store import RunSource
from tensorvitals.store.format import layout
from tensorvitals.store.read.verify import check_attachments

# Past this, only the files that the report reads anyway are checked for damage.
_CHECK_BYTES = 128 * 2**20


@dataclass(frozen=True)
class CoverageGap:
    """The layers that were not recorded for one reason."""

    reason: str
    names: list[str]
    signals: list[str]  # empty if all signals are affected


@dataclass(frozen=True)
class DroppedSteps:
    """Steps in which records of one kind were dropped."""

    what: str
    step: int
    last_step: int
    reason: str


@dataclass(frozen=True)
class FailedRank:
    """A rank that did not finish."""

    rank: int
    state: str
    last_step: int | None
    error: str | None


@dataclass(frozen=True)
class Report:
    """The summary of a run. The field names are the keys of `tensorvitals report --json`."""

    name: str
    path: str
    state: str
    imported_from: str | None  # the format, if it is another tool's log
    error: str | None
    first_step: int
    last_step: int | None
    ranks: int
    unrecorded_ranks: list[int]
    casualties: list[FailedRank]  # if there are several ranks; the likeliest cause first
    losses: list[Loss]
    findings: list[Finding]
    layers: list[NotableLayer]
    layers_rank: int | None  # None: all ranks together
    uncovered: list[CoverageGap]
    gaps: list[DroppedSteps]
    damaged: dict[str, str]
    unchecked_files: int
    cost: Overhead | None
    disk_bytes: int
    step_time: StepBreakdown | None = None
    read_as: str | None = None  # for console output, which names and which step were taken
    unreadable: list[str] = field(default_factory=list)  # the parts that this user may not read
    checks: list[Check] = field(default_factory=list)
    progress: Measure | None = None
    headlines: list[Headline] = field(default_factory=list)
    throughput: Throughput | None = None  # of the rank of `step_time`


def build_report(path: Path | RunSource, progress: str | None = None) -> Report:
    """Summarize a run, or the latest in a folder of runs. With `progress`, it is checked again."""
    # The report lists damaged files, so do not warn about them too.
    reader = open_reader(path, warn=False)
    status = reader.run_status()
    findings = findings_under(reader, progress)
    ranks = reader.ranks()
    rank = next((f.rank for f in findings if f.is_alarm and f.rank in ranks), min(ranks, default=0))
    # The stages of a pipeline may use the same names for different layers.
    is_single_rank = len(ranks) < 2 or any(p.stage is not None for p in Placements(reader).at(0))
    latest = layout.latest_attempts(reader.attempts())
    expected = max((reader.status(attempt).get("world_size", 1) for attempt in latest), default=0)
    step_time = latest_breakdown(reader, rank)
    return Report(
        name=reader.manifest()["name"],
        path=str(reader.path),
        state=status["state"],
        imported_from=reader.imported_from,
        read_as=reader.manifest().get("read_as") if reader.imported_from else None,
        error=status.get("error"),
        first_step=reader.first_step(),
        last_step=reader.last_step(),
        ranks=len(ranks),
        unrecorded_ranks=sorted(set(range(expected)) - {attempt.rank for attempt in latest}),
        casualties=_failed_ranks(reader, latest) if expected > 1 else [],
        losses=summarize_losses(reader),
        progress=measure_of(reader, progress),
        headlines=summarize_headlines(reader),
        findings=findings,
        checks=checklist(reader, findings),
        layers=notable_layers(reader, [rank] if is_single_rank else ranks, findings),
        layers_rank=rank if is_single_rank else None,
        uncovered=_uncovered(reader, progress),
        gaps=_dropped_steps(reader),
        cost=overhead(reader.events("cost", [rank])),
        step_time=step_time,
        throughput=throughput(reader, step_time),
        disk_bytes=reader.disk_bytes(),
        unchecked_files=_check_for_damage(reader),
        damaged=reader.damage,
        unreadable=sorted(set(map(layout.section_of, reader.unreadable))),
    )


def coverage_gaps(reader: RunSource) -> list[dict[str, Any]]:
    """Return the coverage gaps of every rank's latest attempt, without duplicates."""
    latest = {event["rank"]: event["gaps"] for event in reader.events("coverage")}
    gaps = (gap for gaps in latest.values() for gap in gaps)
    return list({(gap["name"], gap["signal"], gap["reason"]): gap for gap in gaps}.values())


def _check_for_damage(reader: RunSource) -> int:
    return reader.check_files(_CHECK_BYTES) + check_attachments(reader, _CHECK_BYTES // 4)


def _failed_ranks(reader: RunSource, attempts: list[layout.Attempt]) -> list[FailedRank]:
    """Return the failed ranks, earliest first: when one dies, the others fail after it."""
    statuses = {attempt.rank: reader.status(attempt) for attempt in attempts}
    casualties = [
        FailedRank(rank, status["state"], reader.last_step([rank]), status.get("error"))
        for rank, status in statuses.items()
        if status["state"] in ("killed", "failed", "interrupted")
    ]

    def when(failure: FailedRank) -> tuple[bool, float]:
        # A killed process recorded no end time, so order it by its last step.
        is_killed = failure.state == "killed"
        ended = (failure.last_step or 0) if is_killed else statuses[failure.rank]["heartbeat"]
        return not is_killed, ended

    return sorted(casualties, key=when)


def _uncovered(reader: RunSource, progress: str | None) -> list[CoverageGap]:
    by_reason = defaultdict(list)
    gaps = coverage_gaps(reader)
    # These have no gradient to record. If they should have one, `no_gradient` says so.
    unused = unused_layers(reader, [gap["name"] for gap in gaps if gap["signal"] == "output_grad"])
    for gap in gaps:
        if gap["signal"] != "output_grad" or gap["name"] not in unused:
            by_reason[gap["reason"]].append(gap)
    groups = []
    for reason, gaps in by_reason.items():
        names, signals = (list(dict.fromkeys(g[key] for g in gaps)) for key in ("name", "signal"))
        groups.append(CoverageGap(reason, names, [] if None in signals else signals))
    groups.sort(key=lambda group: (SAMPLED_LAYERS not in group.names, -len(group.names)))
    judged = judged_metrics(reader, rules_of(reader, quiet=True), request_of(reader, progress))
    skipped = judged.skipped.items() if judged else ()
    return groups + [CoverageGap(reason, names, []) for reason, names in skipped]


def _dropped_steps(reader: RunSource) -> list[DroppedSteps]:
    gaps: list[DroppedSteps] = []
    for event in sorted(reader.events("gap"), key=lambda e: (e["what"], e["reason"], e["step"])):
        gap = DroppedSteps(event["what"], event["step"], event["last_step"], event["reason"])
        if gaps and _continues(gaps[-1], gap):
            earlier = gaps.pop()
            gap = DroppedSteps(
                gap.what, earlier.step, max(earlier.last_step, gap.last_step), gap.reason
            )
        gaps.append(gap)
    return sorted(gaps, key=lambda gap: (gap.what in ("histograms", "units"), gap.step))


def _continues(earlier: DroppedSteps, gap: DroppedSteps) -> bool:
    is_alike = (earlier.what, earlier.reason) == (gap.what, gap.reason)
    return is_alike and gap.step <= earlier.last_step + 1
