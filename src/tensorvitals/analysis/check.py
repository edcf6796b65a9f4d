"""Runs the rules offline, over a recorded run."""

import dataclasses
import os
from collections.abc import Iterable, Iterator

import numpy as np

from tensorvitals.analysis.findings import compare_ranks, findings_of, rules_of, run_rules_on_rank
from tensorvitals.analysis.open_path import open_reader
from tensorvitals.analysis.progress import request_of
from tensorvitals.core.errors import UsageError
from tensorvitals.core.findings import KINDS, Finding, finding_key, ranked
from tensorvitals.core.progress import Request
from tensorvitals.core.records import RECOVERY
from tensorvitals.core.utils.console import warn
from tensorvitals.distributed.dedupe_findings import dedupe_across_ranks, demote_straggler_effects
from tensorvitals.rules import Rule
from tensorvitals.rules.engine.runner import check_rules
from tensorvitals.rules.watchpoints.base import Watchpoint, check_watchpoint_signals
from tensorvitals.rules.watchpoints.config import from_entry
from tensorvitals.rules.watchpoints.values import source_of
from tensorvitals.store import RunSource
from tensorvitals.store.format import schemas
from tensorvitals.store.read.step_set import StepSet

# Fields that come from replaying a step, which only the live run could do.
_FROM_REPLAY = ("op", "source", "samples", "incident")


def check(
    path: str | os.PathLike[str] | None = None,
    rules: Iterable[Rule] | None = None,
    progress: str | None = None,
) -> list[Finding]:
    """Run the rules again over a recorded run. Nothing is written.

    Steps whose statistics were merged to stay within the disk budget are checked on their metrics
    only.

    Args:
        path: A run, another tool's log, or a folder of runs, which means its latest. Defaults to
            `./vitals`.
        rules: The rules to run, which may include your own. Defaults to the built-in rules with the
            run's settings, plus the run's watchpoints.
        progress: What measures the run's progress, as in `start`. Defaults to the run's own.

    Returns:
        The findings, the likeliest root cause first.

    Raises:
        ReadError: There is no run or log at `path`.
        UsageError: `path`, `rules` or `progress` is invalid.

    Example:
        ```python
        findings = vitals.check("vitals/my-run")
        assert not any(finding.is_alarm for finding in findings)
        ```
    """
    return check_reader(open_reader(path), rules, progress)


def check_reader(
    reader: RunSource, rules: Iterable[Rule] | None, progress: str | None = None
) -> list[Finding]:
    request = request_of(reader, progress)
    chosen = check_rules([*rules_of(reader), *watchpoints_of(reader)] if rules is None else rules)
    if rules is not None:
        check_watchpoint_signals(chosen, reader.signals())
    stored = {finding_key(finding): finding for finding in reader.findings()}
    found = [f for rank in reader.ranks() for f in _check_rank(reader, rank, chosen, request)]
    found = [_with_replay(finding, stored.get(finding_key(finding))) for finding in found]
    if any(rule.kind in KINDS for rule in chosen):  # these are actions, which no rule finds
        found += [finding for finding in stored.values() if finding.kind == RECOVERY]
    if len(reader.ranks()) > 1:
        found = demote_straggler_effects(
            [*dedupe_across_ranks(found, reader), *compare_ranks(reader, chosen, None)]
        )
    return ranked(found)


def findings_under(reader: RunSource, progress: str | None) -> list[Finding]:
    """Return the run's findings or, given a measure of progress, those of a new check."""
    return findings_of(reader) if progress is None else check_reader(reader, None, progress)


def watchpoints_of(reader: RunSource) -> list[Rule]:
    """Return the watchpoints stored in the run's manifest."""
    rules: list[Rule] = []
    for entry in reader.manifest().get("watchpoints", ()):
        try:
            rules.append(from_entry(entry))
        except UsageError as error:
            warn(f"one of the run's watchpoints is left out, and the others are run. {error}")
    return rules


def _check_rank(reader: RunSource, rank: int, rules: list[Rule], request: Request) -> list[Finding]:
    watchpoints = [rule for rule in rules if isinstance(rule, Watchpoint)]
    source = source_of(lambda: reader.tensors(ranks=[rank]))
    for rule in watchpoints:
        rule.read_from(source)
    return [
        *run_rules_on_rank(reader, rank, rules, request),
        *_merged_step_notes(reader, rank, watchpoints),
    ]


def _merged_step_notes(reader: RunSource, rank: int, rules: list[Watchpoint]) -> Iterator[Finding]:
    """Yield a note for each watchpoint that covers merged steps.

    Rules never see merged steps, so without the note the watchpoint would seem to have passed.
    """
    if not rules or reader.imported_from:
        return
    buckets: set[tuple[int, int]] = set()
    for chunk in reader.step_chunks(rank):
        steps = StepSet.between(chunk[0], chunk[-1])
        rows = reader.rows("stats", steps, [rank], lambda r: np.less(*schemas.step_bounds(r)))
        buckets.update(zip(*(bound.tolist() for bound in schemas.step_bounds(rows)), strict=True))
    for rule in rules:
        if lost := sorted(bucket for bucket in buckets if rule.selects_any(*bucket)):
            first = lost[0][0]
            last = lost[-1][1]
            yield rule.finding(
                severity="note",
                step=first,
                rank=rank,
                where="",
                message=f"Watchpoint could not check some steps from {first} to {last}: their "
                "statistics were merged to stay within the disk budget.",
                advice="pass the watchpoint to watch(), or raise disk_budget.",
            )


def _with_replay(finding: Finding, stored: Finding | None) -> Finding:
    if stored is None:
        return finding
    if finding.kind == "nonfinite":
        return dataclasses.replace(stored, severity=finding.severity)
    return dataclasses.replace(finding, **{name: getattr(stored, name) for name in _FROM_REPLAY})
