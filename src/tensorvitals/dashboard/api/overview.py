"""The report, the evidence for each of its findings, and the audit's example."""

from collections.abc import Iterator
from typing import Any

from tensorvitals.analysis.evidence import Evidence, evidence_for
from tensorvitals.analysis.example import latest_example
from tensorvitals.analysis.report import Report, build_report
from tensorvitals.core.findings import Finding
from tensorvitals.dashboard.findings import findings_for
from tensorvitals.dashboard.request import ApiRequest, OfflineRequest, Route
from tensorvitals.store import RunSource

_OFFLINE_FINDINGS = 20


def report(request: ApiRequest) -> Report:
    return build_report(request.reader(), request.registry.progress)


def evidence(request: ApiRequest) -> Evidence | None:
    """Return a finding's evidence. It is looked up by identity, since a live run shifts indices."""
    for finding in findings_for(request):
        if all(request.text(key) == str(value) for key, value in _identity(finding).items()):
            return evidence_for(request.reader(), finding)
    return None


def example(request: ApiRequest) -> dict[str, Any] | None:
    return latest_example(request.reader())


def offline(reader: RunSource) -> Iterator[OfflineRequest]:
    yield "overview/report", {}
    yield "overview/example", {}


def offline_evidence(request: ApiRequest) -> Iterator[OfflineRequest]:
    for finding in findings_for(request)[:_OFFLINE_FINDINGS]:
        yield "overview/evidence", _identity(finding)


def _identity(finding: Finding) -> dict[str, str | int]:
    return {key: getattr(finding, key) for key in ("kind", "step", "rank", "where")}


ROUTES: dict[str, Route] = {
    "overview/report": report,
    "overview/evidence": evidence,
    "overview/example": example,
}
