"""Collects a run's findings over all ranks, and feeds recorded steps to the rules offline."""

import dataclasses
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from tensorvitals.analysis.judged import metrics_by_run
from tensorvitals.analysis.losses import losses_named_by_split
from tensorvitals.core.findings import KINDS, Finding, Withdrawn, finding_key, of_rank, ranked
from tensorvitals.core.progress import Request
from tensorvitals.core.records import Fact, MetricsRecord, SeriesKey
from tensorvitals.core.utils.console import warn
from tensorvitals.core.utils.weak import WeakKeyDict
from tensorvitals.distributed.compare_ranks import RankComparison, step_windows
from tensorvitals.distributed.dedupe_findings import (
    dedupe_across_ranks,
    demote_straggler_effects,
    not_yet_stored,
)
from tensorvitals.rules import Rule, defaults
from tensorvitals.rules.engine.runner import RuleRunner, check_rules
from tensorvitals.store import History, RunSource
from tensorvitals.store.read.history import RecordedStep

RuleChanges = Mapping[str, bool | Mapping[str, Any]]

_WINDOWS_TO_READ = 8  # so that a long run opens quickly; `check` reads them all
_IMPORTED_FINDINGS = WeakKeyDict[RunSource, list[Finding]]()
_METRIC_RULES = (
    "nonfinite",
    "no_gradient",
    "exploding_gradient",
    "bad_schedule",
    "loss_spike",
    "divergence",
    "plateau",
    "overfitting",
    "reward_collapse",
    "entropy_collapse",
    "kl_runaway",
    "zero_advantage",
)


def findings_of(reader: RunSource) -> list[Finding]:
    """Return the stored findings, deduplicated, plus those that need a comparison of ranks."""
    found = _imported_findings(reader) if reader.imported_from else reader.findings()
    if len(reader.ranks()) < 2:
        return ranked(found)
    comparison = RankComparison(rules_of(reader, quiet=True))
    kinds = {rule.kind for rule in comparison.rules}
    # The live check misses hosts that share no disk, and the other ranks' last steps.
    compared = compare_ranks(reader, comparison.rules, _WINDOWS_TO_READ)
    live = [finding for finding in found if finding.kind in kinds]
    late = not_yet_stored(compared, live)
    own = dedupe_across_ranks((f for f in found if f.kind not in kinds), reader)
    return ranked(demote_straggler_effects([*own, *live, *late]))


def _imported_findings(reader: RunSource) -> list[Finding]:
    """Run the default rules on an imported log, which stores no findings.

    The result is cached, because the reader of a log is a fixed snapshot.
    """
    if reader not in _IMPORTED_FINDINGS:
        rules = rules_of(reader)
        _IMPORTED_FINDINGS[reader] = [
            f for rank in reader.ranks() for f in run_rules_on_rank(reader, rank, rules, Request())
        ]
    return _IMPORTED_FINDINGS[reader]


def compare_ranks(
    reader: RunSource, rules: Iterable[Rule], max_windows: int | None
) -> list[Finding]:
    """Run the cross-rank rules over at most `max_windows` windows of steps, or over all."""
    is_over = reader.run_status()["state"] != "running"
    return RankComparison(rules).check_windows(reader, step_windows(reader), is_over, max_windows)


def rules_of(
    reader: RunSource, changes: RuleChanges | None = None, quiet: bool = False
) -> list[Rule]:
    """Return the built-in rules with the run's recorded settings, overridden by `changes`."""
    known = {rule.kind: rule.default_settings() for rule in defaults()}
    recorded = reader.manifest().get("rules")
    if not isinstance(recorded, dict):
        named = losses_named_by_split(reader)
        recorded = {kind: {**own, **named} for kind, own in known.items()}
    settings: dict[str, Any] = dict.fromkeys(known, False)
    for kind, own in recorded.items():
        if kind in known and isinstance(own, dict):
            # Ignore settings that this version does not have.
            settings[kind] = {k: v for k, v in own.items() if v != known[kind].get(k, v)}
        elif not quiet:
            warn(
                f"the run's rule {kind!r} is not built in, and is left out. To run it too, "
                "pass it in rules=."
            )
    for kind, change in (changes or {}).items():
        if isinstance(change, Mapping):
            change = {**(settings.get(kind) or {}), **change}
        settings[kind] = change
    return defaults(**settings)


def run_rules_on_rank(
    reader: RunSource, rank: int, rules: list[Rule], request: Request
) -> list[Finding]:
    """Feed one rank's records to the rules in step order, and return their findings."""
    if reader.imported_from:
        # The other built-in rules need layers, and would take most of the time to find none.
        rules = [rule for rule in rules if rule.kind in _METRIC_RULES or rule.kind not in KINDS]
    history = History(reader, rank)
    if not (runs := metrics_by_run(reader, rules)):
        return _run_rules(reader, rank, rules, request, history, history.series)
    steps = list(history)
    return [
        _of_run(finding, run)
        for run, names in runs.items()
        for finding in _run_rules(reader, rank, rules, request, _steps_of(steps, names), [])
    ]


def _steps_of(steps: list[RecordedStep], names: dict[str, str]) -> Iterator[RecordedStep]:
    """Yield the steps of one compared run, with its metrics under their own names."""
    for recorded in steps:
        if own := [(names[n], value, time) for n, value, time in recorded.metrics if n in names]:
            yield dataclasses.replace(recorded, metrics=own)


def _of_run(finding: Finding, run: str) -> Finding:
    headline, *details = finding.message.split("\n")
    message = "\n".join([f"{headline} (run {run})", *details])
    return dataclasses.replace(finding, where=run, message=message)


def _run_rules(
    reader: RunSource,
    rank: int,
    rules: list[Rule],
    request: Request,
    history: Iterable[RecordedStep],
    series: list[SeriesKey],
) -> list[Finding]:
    found: dict[object, Finding] = {}
    is_distributed = reader.world_size() > 1

    def report(finding: Finding) -> None:
        finding = of_rank(finding, rank, is_distributed)
        if isinstance(finding, Withdrawn):
            found.pop(finding_key(finding), None)
        else:
            found[finding_key(finding)] = finding

    by_step = defaultdict(list)
    for event in reader.events("fact", [rank]):
        by_step[event["step"]].append(Fact(event["kind"], event["step"], event["data"]))
    for event in reader.events("pending_fact", [rank]):
        # A pending fact counts only if the process was killed before its replay finished.
        final = [fact.data for fact in by_step[event["step"]] if fact.kind == event["kind"]]
        if all(data["mode"] != event["data"]["mode"] for data in final):
            by_step[event["step"]].append(Fact(event["kind"], event["step"], event["data"]))
    fact_steps = deque(sorted(by_step))
    # A resumed run started with fresh rules, so do the same here.
    restarts = deque(sorted(attempt.first_step for attempt in reader.attempts([rank])))
    runner: RuleRunner | None = None
    open_step = 0
    for recorded in history:
        is_restart = False
        while restarts and restarts[0] <= recorded.step:
            restarts.popleft()
            is_restart = True
        if runner is not None:
            runner.step_ends(open_step, is_last=is_restart)
        if runner is None or is_restart:
            runner = RuleRunner(check_rules(rules), series, report, request)
        open_step = recorded.step
        if recorded.metrics:
            names, values, _ = zip(*recorded.metrics, strict=True)
            runner.add_metrics(MetricsRecord(open_step, 0.0, names, values))
        while fact_steps and fact_steps[0] <= open_step:
            for fact in by_step[fact_steps.popleft()]:
                runner.notice(fact)
        for units in recorded.units:
            runner.add_units(units)
        runner.add_timing(recorded.timing)
        runner.add_rows(recorded.rows.tobytes())
    if runner is None and fact_steps:  # the process hung before its first record
        runner = RuleRunner(check_rules(rules), series, report, request)
        open_step = fact_steps[0]
    if runner is not None:
        for step in fact_steps:  # the process was killed before it wrote that step's rows
            for fact in by_step[step]:
                runner.notice(fact)
        runner.step_ends(open_step, is_last=True)
    return list(found.values())
