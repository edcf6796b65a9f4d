"""Merges the findings of several ranks, so that one fault gives one finding."""

import dataclasses
import math
from collections.abc import Iterable, Iterator, Sequence

from tensorvitals.core.findings import KINDS, SEVERITIES, Finding, name_ranks
from tensorvitals.core.nonfinite_event import NonFiniteEvent
from tensorvitals.rules.nonfinite import finding_of
from tensorvitals.store import RunSource

# A persistent fault is reported once, and ranks may see it begin at different steps and layers.
_SAME_EPISODE = 200
_MOMENTARY = ("nonfinite", "loss_spike", "stall", "out_of_memory")
_UNKNOWN = NonFiniteEvent(phase=None, where="", flags=0)
_CLAIMS = ("own", "unsure", "received", None)


def dedupe_key(finding: Finding) -> str:
    """Return a key that other ranks' findings of the same fault usually share."""
    if _is_lasting(finding):
        return f"{finding.kind} {finding.severity} {finding.step // _SAME_EPISODE}"
    cause = finding.cause or f"{finding.phase} {finding.op}"
    return f"{finding.kind} {finding.severity} {finding.step} {finding.where} {cause}"


def not_yet_stored(compared: list[Finding], stored: list[Finding]) -> list[Finding]:
    """Return those of the cross-rank rules' findings whose fault no stored finding reports."""

    def place(finding: Finding) -> tuple[str, int, int, str]:
        return finding.kind, finding.step, finding.rank, finding.where

    def fault(finding: Finding) -> tuple[str, str | None, bool]:
        return finding.kind, finding.cause, finding.phase == "input"

    # A stored finding may lack its cause, so one that was found again counts as it is now.
    again = {place(finding): finding for finding in compared}
    reported = {fault(f if f.cause else again.get(place(f), f)) for f in stored}
    return [finding for finding in compared if fault(finding) not in reported]


def dedupe_across_ranks(findings: Iterable[Finding], reader: RunSource) -> list[Finding]:
    """Return one finding for each fault, with a line that names the other ranks that saw it."""
    found = sorted(findings, key=lambda f: (-SEVERITIES.index(f.severity), f.step, f.rank))
    harmful = [f for f in found if (f.kind, f.severity) == ("nonfinite", "error")]
    origins = list(_origin_findings(harmful, reader))
    # A NaN from one rank also shows in the others' logged losses, which is not a separate fault.
    rest = [
        finding
        for finding in found
        if finding not in harmful
        and not (finding.kind == "nonfinite" and any(_is_propagated(finding, f) for f in origins))
    ]
    return [*origins, *map(_merge_group, _groups(rest))]


def demote_straggler_effects(findings: list[Finding]) -> list[Finding]:
    """Turn a straggler's wait for data, and the slowdown that it causes, into notes."""
    stragglers = [finding for finding in findings if finding.kind == "straggler"]

    def demoted(finding: Finding) -> Finding:
        for cause in stragglers:
            is_its_loader = finding.kind == "data_bound" and finding.rank == cause.rank
            is_effect = finding.kind == "slowdown" or (is_its_loader and cause.phase == "input")
            if is_effect and abs(finding.step - cause.step) < _SAME_EPISODE:
                line = f"It likely has the same cause as the straggler at step {cause.step}."
                return dataclasses.replace(_with_lines(finding, [line]), severity="note")
        return finding

    return list(map(demoted, findings))


def _is_propagated(finding: Finding, cause: Finding) -> bool:
    is_soon = finding.step == cause.step or (finding.step > cause.step and not finding.where)
    return finding.rank != cause.rank and is_soon


def _origin_findings(findings: list[Finding], reader: RunSource) -> Iterator[Finding]:
    """Yield, for each step, the finding of the rank on which NaN appeared first."""
    events: dict[tuple[int, int], NonFiniteEvent] = {}
    for fact in reader.events("fact", {finding.rank for finding in findings}):
        if fact["kind"] == "nonfinite":
            event = NonFiniteEvent.from_data(fact["data"])
            if event.reached not in (None, "output"):
                events.setdefault((fact["rank"], fact["step"]), event)

    def event_of(finding: Finding) -> NonFiniteEvent:
        return events.get((finding.rank, finding.step), _UNKNOWN)

    def precedence(finding: Finding) -> tuple[bool, Sequence[float], int]:
        claim = _CLAIMS.index(event_of(finding).claim)
        return claim > 1, event_of(finding).position or [math.inf], claim

    origins: set[int] = set()
    for step in sorted({finding.step for finding in findings}):
        first, *rest = sorted((f for f in findings if f.step == step), key=precedence)
        claim = event_of(first).claim
        if claim != "own" and origins - {first.rank}:
            continue  # an earlier NaN is still propagating
        if claim == "received" and origins:
            continue
        origins.add(first.rank)
        tied = [f for f in rest if precedence(f) == precedence(first)]
        if claim == "unsure" and not tied and len(reader.ranks()) == reader.world_size():
            certain = finding_of(step, first.severity, event_of(first).replace(claim="own"))
            first = dataclasses.replace(
                first, message=certain.message, advice=certain.advice, cause=certain.cause
            )
        besides = [f for f in rest if f not in tied and event_of(f).claim == "own"]
        lines = [
            f"In this step rank {f.rank} has it too, in {f.where or 'the model'}." for f in besides
        ]
        yield _with_lines(_merge_group([first, *tied]), lines[:3])


def _groups(findings: list[Finding]) -> list[list[Finding]]:
    """Group the findings of the same fault. A group has at most one finding per rank."""
    groups: list[dict[int, Finding]] = []
    for finding in findings:
        for group in groups:
            if finding.rank not in group and _is_same(next(iter(group.values())), finding):
                group[finding.rank] = finding
                break
        else:
            groups.append({finding.rank: finding})
    return [list(group.values()) for group in groups]


def _is_same(one: Finding, other: Finding) -> bool:
    if one.kind != other.kind or one.kind == "stall":  # each stall has its own rank's stacks
        return False
    if _is_lasting(one):
        is_alike = one.where == other.where or one.severity == other.severity
        return is_alike and abs(one.step - other.step) < _SAME_EPISODE
    return one.where == other.where and (one.step == other.step or one.kind == "nonfinite")


def _is_lasting(finding: Finding) -> bool:
    return finding.kind in KINDS and finding.kind not in _MOMENTARY


def _merge_group(group: list[Finding]) -> Finding:
    ranks = sorted({finding.rank for finding in group} - {group[0].rank})
    return _with_lines(group[0], [f"It also shows on {name_ranks(ranks)}."] if ranks else [])


def _with_lines(finding: Finding, lines: list[str]) -> Finding:
    return dataclasses.replace(finding, message="\n".join([finding.message, *lines]))
