"""Caches a run's findings, which several views need. Comparing many ranks takes seconds."""

from tensorvitals.analysis.check import findings_under
from tensorvitals.core.findings import Finding
from tensorvitals.dashboard.cache import ResponseCache
from tensorvitals.dashboard.request import ApiRequest

_FOUND: ResponseCache[list[Finding]] = ResponseCache(256)


def findings_for(request: ApiRequest) -> list[Finding]:
    reader = request.reader()
    # A run can be killed without a change to any file, and some rules wait for its end.
    state = reader.run_status()["state"]
    progress = request.registry.progress
    return _FOUND.get(request, (state, progress), lambda: findings_under(reader, progress))
