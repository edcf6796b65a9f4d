"""The base class of the rules that report what the audit's experiments saw."""

from collections.abc import Iterable
from pathlib import PurePath
from typing import ClassVar, NamedTuple

from tensorvitals.core.checks import DEVIATION, Deviation
from tensorvitals.core.findings import Finding
from tensorvitals.core.records import Fact
from tensorvitals.core.utils.formatting import module_label
from tensorvitals.rules.engine.rule import Rule, ignores_losses


class Problem(NamedTuple):
    """The text of a finding: its headline, why the evidence is wrong, and what to try."""

    headline: str
    why: str
    advice: str


class DeviationRule(Rule):
    """Reports each problem once: as an alarm if it is certain, and otherwise as a note."""

    _problems: ClassVar[dict[str, Problem]]

    def prepare(self) -> None:
        self._reported: dict[str, bool] = {}  # whether each problem was certain

    @ignores_losses
    def notice(self, fact: Fact) -> Iterable[Finding]:
        if fact.kind != DEVIATION or fact.data["kind"] != self.kind:
            return ()
        return self._report(Deviation(**fact.data), fact.step)

    def _report(self, deviation: Deviation, step: int) -> list[Finding]:
        was_certain = self._reported.get(deviation.problem)
        if was_certain is not None and deviation.is_certain <= was_certain:
            return []
        self._reported[deviation.problem] = deviation.is_certain
        problem = self._problems[deviation.problem]
        place = f", first in {module_label(deviation.where)}" if deviation.where else ""
        lines = [f"{problem.headline}{place}", f"{deviation.evidence} {problem.why}"]
        if deviation.source:
            lines.insert(1, f"{PurePath(deviation.source).name}   {deviation.code}".strip())
        finding = self.finding(
            severity="warning" if deviation.is_certain else "note",
            step=step,
            where=deviation.where,
            message="\n".join(lines),
            advice=problem.advice,
            phase="forward",
            op=deviation.op,
            source=deviation.source,
        )
        return [finding]
