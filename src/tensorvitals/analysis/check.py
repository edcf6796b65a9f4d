"""Runs the rules again over a recorded run."""

import dataclasses
import os
from collections.abc import Iterable

from tensorvitals.analysis.judging import judge_rank, key_of
from tensorvitals.analysis.opening import open_reader
from tensorvitals.analysis.verdicts import compare_ranks, rules_of
from tensorvitals.findings import Finding, ranked
from tensorvitals.peers.folding import fold
from tensorvitals.rules import Rule
from tensorvitals.rules.judge import check_rules
from tensorvitals.store import RunReader

# What only the live run could learn, by running a step again.
_FROM_REPLAY = ("op", "source", "samples", "incident")


def check(
    path: str | os.PathLike[str] | None = None, rules: Iterable[Rule] | None = None
) -> list[Finding]:
    """Judge a run again, by default with the built-in rules as it had them. Nothing is written."""
    return check_reader(open_reader(path), rules)


def check_reader(reader: RunReader, rules: Iterable[Rule] | None) -> list[Finding]:
    chosen = check_rules(rules_of(reader) if rules is None else rules)
    stored = {key_of(finding): finding for finding in reader.findings()}
    found = [f for rank in reader.ranks() for f in judge_rank(reader, rank, chosen)]
    found = [_with_replay(finding, stored.get(key_of(finding))) for finding in found]
    if len(reader.ranks()) > 1:
        found = [*fold(found, reader), *compare_ranks(reader, chosen, None)]
    return ranked(found)


def _with_replay(finding: Finding, stored: Finding | None) -> Finding:
    if stored is None:
        return finding
    if finding.kind == "nonfinite":
        return dataclasses.replace(stored, severity=finding.severity)
    return dataclasses.replace(finding, **{name: getattr(stored, name) for name in _FROM_REPLAY})
