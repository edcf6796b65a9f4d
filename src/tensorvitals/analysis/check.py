"""Runs the rules again over a recorded run."""

import dataclasses
import os
from collections import defaultdict, deque
from collections.abc import Iterable

from tensorvitals.analysis.recording import load
from tensorvitals.analysis.verdicts import compare_ranks, rules_of
from tensorvitals.findings import Finding, of_rank, ranked
from tensorvitals.peers.folding import fold
from tensorvitals.records import Fact
from tensorvitals.rules import Rule
from tensorvitals.rules.judge import Judge, check_rules
from tensorvitals.store import History, RunReader

# What only the live run could learn, by running a step again.
_FROM_REPLAY = ("op", "source", "samples", "incident")


def check(
    path: str | os.PathLike[str] | None = None, rules: Iterable[Rule] | None = None
) -> list[Finding]:
    """Judge a run again, by default with the built-in rules as it had them. Nothing is written."""
    reader = RunReader(load(path).path)
    chosen = check_rules(rules_of(reader) if rules is None else rules)
    stored = {_key(finding): finding for finding in reader.findings()}
    found = [f for rank in reader.ranks() for f in _judge_rank(reader, rank, chosen)]
    found = [_with_replay(finding, stored.get(_key(finding))) for finding in found]
    if len(reader.ranks()) > 1:
        found = [*fold(found, reader), *compare_ranks(reader, chosen, None)]
    return ranked(found)


def _judge_rank(reader: RunReader, rank: int, rules: list[Rule]) -> list[Finding]:
    found: dict[object, Finding] = {}
    is_among_several = reader.world_size() > 1

    def report(finding: Finding) -> None:
        finding = of_rank(finding, rank, is_among_several)
        found[_key(finding)] = finding

    by_step = defaultdict(list)
    for event in reader.events("fact", [rank]):
        by_step[event["step"]].append(Fact(event["kind"], event["step"], event["data"]))
    fact_steps = deque(sorted(by_step))
    # The rules of a resumed run began afresh.
    restarts = deque(sorted(attempt.first_step for attempt in reader.attempts([rank])))
    history = History(reader, rank)
    judge: Judge | None = None
    open_step = 0
    for recorded in history:
        is_restart = False
        while restarts and restarts[0] <= recorded.step:
            restarts.popleft()
            is_restart = True
        if judge is not None:
            judge.step_ends(open_step, is_last=is_restart)
        if judge is None or is_restart:
            judge = Judge(check_rules(rules), history.series, report)
        open_step = recorded.step
        for name, value, _ in recorded.metrics:
            judge.add_metric(open_step, name, value)
        while fact_steps and fact_steps[0] <= open_step:
            for fact in by_step[fact_steps.popleft()]:
                judge.notice(fact)
        for units in recorded.units:
            judge.add_units(units)
        judge.add_rows(recorded.rows.tobytes())
    if judge is None and fact_steps:  # it hung before its first record
        judge, open_step = Judge(check_rules(rules), history.series, report), fact_steps[0]
    if judge is not None:
        for step in fact_steps:  # the process was killed before it wrote that step's rows
            for fact in by_step[step]:
                judge.notice(fact)
        judge.step_ends(open_step, is_last=True)
    return list(found.values())


def _with_replay(finding: Finding, stored: Finding | None) -> Finding:
    if stored is None:
        return finding
    if finding.kind == "nonfinite":
        return dataclasses.replace(stored, severity=finding.severity)
    return dataclasses.replace(finding, **{name: getattr(stored, name) for name in _FROM_REPLAY})


def _key(finding: Finding) -> tuple[str, int, int, str]:
    return finding.kind, finding.step, finding.rank, finding.where
