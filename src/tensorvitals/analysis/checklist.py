"""Lists what the audit checked in a run, and what came of each check."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tensorvitals.core.checks import CHECK, CHECKS
from tensorvitals.core.findings import Finding
from tensorvitals.store import RunSource


@dataclass(frozen=True)
class Check:
    """One line of the checklist.

    Attributes:
        kind: The kind of finding that it looks for.
        status: "passed", "failed", "note" or "not applicable".
        details: What was checked, the findings' headlines, or why it does not apply.
        needs_command: Whether its experiments did not run, and would under `tensorvitals audit`.
    """

    kind: str
    status: str
    details: list[str]
    needs_command: bool = False


def checklist(reader: RunSource, findings: Sequence[Finding]) -> list[Check]:
    """Return every check, or none for a run that records no checks, such as an imported log."""
    latest: dict[tuple[str, str], dict[str, Any]] = {}
    for event in reader.events("fact"):
        if event["kind"] == CHECK:
            data = event["data"]
            key = data["kind"], data["method"]
            if data["applies"] or key not in latest or not latest[key]["applies"]:
                latest[key] = data
    if not latest:
        return []
    rules = reader.manifest().get("rules", CHECKS)
    return [
        _check(kind, [data for key, data in latest.items() if key[0] == kind], findings, rules)
        for kind in CHECKS
    ]


def _check(
    kind: str, facts: list[dict[str, Any]], findings: Sequence[Finding], rules: Any
) -> Check:
    found = [finding for finding in findings if finding.kind == kind]
    if found:
        status = "failed" if any(finding.is_alarm for finding in found) else "note"
        return Check(kind, status, [finding.message.partition("\n")[0] for finding in found])
    if cause := next((one for one in findings if kind in (one.explains or ())), None):
        return Check(kind, "note", [f"it did not pass, likely as an effect of {cause.kind}"])
    if kind not in rules:
        return Check(kind, "not applicable", ["its rule is switched off"])
    made = [fact for fact in facts if fact["applies"]]
    details = list(dict.fromkeys(fact["detail"] for fact in made or facts))
    status = "passed" if made else "not applicable"
    needs_command = any(fact.get("needs_command") for fact in facts)
    return Check(kind, status, details or ["it was not reached"], needs_command)
