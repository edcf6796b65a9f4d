"""A diagnosis, and how it is ranked and worded."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

SEVERITIES = ("note", "warning", "error")


@dataclass(frozen=True, kw_only=True)
class Finding:
    """What a rule concluded. `where` names a module or tensor; "" is the model or code around it.

    The first line of `message` stands alone as a headline.
    """

    kind: str
    severity: str
    step: int
    rank: int = 0
    where: str
    message: str
    advice: str
    phase: str | None = None
    op: str | None = None
    source: str | None = None
    micro_batch: int | None = None
    samples: list[int] | None = None
    incident: str | None = None

    @property
    def is_alarm(self) -> bool:
        return self.severity != "note"

    def __str__(self) -> str:
        headline, *details = self.message.split("\n")
        if self.advice:
            details.append(f"Try: {self.advice}")
        return "\n  ".join([headline, *details])


def ranked(findings: Iterable[Finding]) -> list[Finding]:
    """Sort the likeliest root cause first: alarms before notes, and causes come before effects."""
    return sorted(findings, key=lambda f: (not f.is_alarm, f.step, -SEVERITIES.index(f.severity)))


def is_loss(metric: str) -> bool:
    return "loss" in metric.lower() and "scale" not in _words(metric)


def is_validation(metric: str) -> bool:
    return not _words(metric).isdisjoint({"val", "valid", "validation", "eval", "test"})


def _words(metric: str) -> set[str]:
    return set(re.findall(r"[a-z]+", metric.lower()))
