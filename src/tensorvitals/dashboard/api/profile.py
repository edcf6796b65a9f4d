"""Where a run's time and memory went, and its timeline."""

from tensorvitals.analysis.performance import profiles, summary
from tensorvitals.analysis.performance.timeline import merged_timeline
from tensorvitals.core.errors import UsageError
from tensorvitals.dashboard.request import ApiRequest, File, Route


def performance(request: ApiRequest) -> summary.Performance:
    return summary.of_run(request.reader())


def timeline(request: ApiRequest) -> File:
    if not (stored := profiles.latest(request.reader())):
        raise UsageError("This run has no deep profile. Take one with run.profile().")
    name = f"{request.text('run')}-step-{stored[0].first_step}.timeline.json"
    return File(merged_timeline(stored), "application/json", name)


ROUTES: dict[str, Route] = {"profile/summary": performance, "profile/timeline": timeline}
