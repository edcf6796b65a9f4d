"""Merges a watchpoint's outcomes, one for each tensor and step, into a few findings."""

import dataclasses
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from tensorvitals.core.findings import Finding
from tensorvitals.core.records import SeriesKey
from tensorvitals.core.utils.formatting import counted
from tensorvitals.rules.watchpoints import messages
from tensorvitals.rules.watchpoints.evaluate import Evaluation, Outcome

MAX_HITS = 20
_MAX_HITS_PER_TENSOR = 3  # so that an intermittent tensor leaves room for the others


@dataclass
class _HitStreak:
    """The hits of one tensor up to its next miss."""

    last: int
    hits: int = 0
    is_over: bool = False


@dataclass
class _Unevaluated:
    """The tensors that could not be evaluated for one reason."""

    finding: Finding
    last: int
    tensors: set[SeriesKey] = field(default_factory=set)


class HitAggregator:
    """Keeps one finding for each streak of hits, and one note for each reason to skip a tensor."""

    def __init__(self) -> None:
        self._open: dict[SeriesKey, _HitStreak] = {}
        self._listed: list[tuple[_HitStreak, Finding]] = []
        self._listed_of: Counter[SeriesKey] = Counter()
        self._unlisted: Counter[SeriesKey] = Counter()
        self._reasons: dict[Outcome, _Unevaluated] = {}
        self._reported: dict[tuple[int, str], Finding] = {}

    def add(self, kind: str, severity: str, signals: list[Evaluation]) -> None:
        begun = [
            (evaluation.steps[cell], evaluation.order[cell], evaluation, cell, streak)
            for evaluation in signals
            for cell, streak in self._update_streaks(evaluation)
        ]
        # In execution order, so that downstream tensors cannot displace the origin.
        for _, _, evaluation, cell, streak in sorted(begun, key=lambda one: one[:2]):
            series = evaluation.series[cell[1]]
            if len(self._listed) < MAX_HITS and self._listed_of[series] < _MAX_HITS_PER_TENSOR:
                self._listed.append((streak, messages.hit(kind, severity, evaluation, cell)))
                self._listed_of[series] += 1
            else:
                self._unlisted[series] += 1
        for evaluation in signals:
            self._add_reasons(kind, evaluation)

    def changed_findings(self, is_last: bool) -> Iterator[Finding]:
        """Yield new and changed findings. Each version is stored, so totals wait until final."""
        merged: dict[tuple[int, str], Finding] = {}
        for finding in self._findings(is_last):
            # A run keeps one finding of a kind, step and name, and tensors can share a name.
            if (key := (finding.step, finding.where)) in merged:
                first = merged[key]
                finding = dataclasses.replace(
                    _with_line(first, finding.message), advice=first.advice or finding.advice
                )
            merged[key] = finding
        yield from (
            finding for key, finding in merged.items() if self._reported.get(key) != finding
        )
        self._reported = merged

    def _update_streaks(self, evaluation: Evaluation) -> Iterator[tuple[messages.Cell, _HitStreak]]:
        """Extend or end the open streaks, and yield those that begin."""
        has_hit = (evaluation.state == Outcome.HIT).any(axis=0).tolist()
        for column, series in enumerate(evaluation.series):
            if not has_hit[column] and series not in self._open:
                continue
            steps = evaluation.steps[:, column].tolist()
            for row, state in enumerate(evaluation.state[:, column].tolist()):
                streak = self._open.get(series)
                if state == Outcome.HIT:
                    if streak is None:
                        streak = _HitStreak(steps[row])
                        self._open[series] = streak
                        yield (row, column), streak
                    streak.last = steps[row]
                    streak.hits += 1
                elif state == Outcome.MISS and streak is not None:
                    self._open.pop(series).is_over = True

    def _add_reasons(self, kind: str, evaluation: Evaluation) -> None:
        for state in map(
            Outcome, np.unique(evaluation.state[evaluation.state > Outcome.HIT]).tolist()
        ):
            where = evaluation.state == state
            row, column = np.argwhere(where)[0].tolist()
            if (reason := self._reasons.get(state)) is None:
                finding = messages.unevaluated(kind, evaluation, (row, column))
                reason = _Unevaluated(finding, finding.step)
                self._reasons[state] = reason
            elif evaluation.steps[row, column] < reason.finding.step:  # in a later signal
                reason.finding = messages.unevaluated(kind, evaluation, (row, column))
            reason.last = max(reason.last, int(evaluation.steps[where].max()))
            reason.tensors.update(evaluation.series[c] for c in np.flatnonzero(where.any(axis=0)))

    def _findings(self, is_last: bool) -> Iterator[Finding]:
        for streak, finding in self._listed:
            if streak.hits > 1 and (is_last or streak.is_over):
                finding = _with_line(
                    finding, f"It held in {streak.hits} steps, up to {streak.last}."
                )
            if streak is self._listed[-1][0] and self._unlisted and is_last:
                names = ", ".join(map(messages.name_of, list(self._unlisted)[:3]))
                finding = _with_line(
                    finding,
                    f"Not listed: {counted(self._unlisted.total(), 'more hit')}, in "
                    f"{counted(len(self._unlisted), 'tensor')}, beginning with {names}.",
                )
            yield finding
        for reason in self._reasons.values():
            finding = reason.finding
            others = len(reason.tensors) - 1
            extent = [f"for {counted(others, 'more tensor')}"] if others else []
            extent += [f"in steps up to {reason.last}"] if reason.last > finding.step else []
            if extent and is_last:
                finding = _with_line(finding, f"The same goes {', '.join(extent)}.")
            yield finding


def _with_line(finding: Finding, line: str) -> Finding:
    return dataclasses.replace(finding, message=f"{finding.message}\n{line}")
