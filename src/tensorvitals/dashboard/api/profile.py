"""Where a run's time and memory went, and its timeline."""

import math
from typing import Any

import numpy as np

from tensorvitals.analysis.performance import profiles, steps, summary
from tensorvitals.analysis.performance.timeline import merged_timeline
from tensorvitals.analysis.series import ChartView
from tensorvitals.core.errors import UsageError
from tensorvitals.dashboard.cache import ResponseCache
from tensorvitals.dashboard.request import ApiRequest, File, Route

_MAX_BUCKETS = 2000
_MEMORY = {"resident": "memory", "device": "device_memory"}
_TRACES: ResponseCache[steps.StepTrace] = ResponseCache(1)


def performance(request: ApiRequest) -> summary.Performance:
    return summary.of_run(request.reader())


def history(request: ApiRequest) -> dict[str, list[dict[str, Any]]]:
    """Return one rank's lines of seconds and of bytes. Each point is the value of a single step."""
    trace = _TRACES.get(request, None, lambda: steps.trace_of(request.reader()))
    if (rank := request.integer("rank", 0)) not in trace.timings:
        return {"parts": [], "memory": []}
    view = ChartView(
        buckets=request.count("width", _MAX_BUCKETS, _MAX_BUCKETS),
        first=request.number("from", -math.inf),
        last=request.number("to", math.inf),
    )
    memory = []
    own = trace.timings[rank]
    for name, field in _MEMORY.items():
        if len(read := own[np.isfinite(own[field])]):
            memory += _lines(read, {name: field}, view)
    return {"parts": _lines(trace.typical_steps(rank), trace.fields, view), "memory": memory}


def timeline(request: ApiRequest) -> File:
    if not (stored := profiles.latest(request.reader())):
        raise UsageError("This run has no deep profile. Take one with run.profile().")
    name = f"{request.text('run')}-step-{stored[0].first_step}.timeline.json"
    return File(merged_timeline(stored), "application/json", name)


def _lines(timings: steps.Timings, fields: dict[str, str], view: ChartView) -> list[dict[str, Any]]:
    """Return lines that share their steps, so that the readout has all the parts of one step."""
    drawn = timings[view.drawn(timings["step"], *(timings[field] for field in fields.values()))]
    return [{"name": name, "x": drawn["step"], "y": drawn[field]} for name, field in fields.items()]


ROUTES: dict[str, Route] = {
    "profile/summary": performance,
    "profile/history": history,
    "profile/timeline": timeline,
}
