"""Logged metrics: their names, their lines for the charts, and their raw values as CSV."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from tensorvitals.analysis.series import ChartView, MetricSeries
from tensorvitals.core.errors import UsageError
from tensorvitals.core.metric_roles import is_loss, is_objective
from tensorvitals.core.records import RECOVERY
from tensorvitals.core.utils.table_export import csv_chunks
from tensorvitals.dashboard.cache import ResponseCache
from tensorvitals.dashboard.findings import findings_for
from tensorvitals.dashboard.request import ApiRequest, File, OfflineRequest, Route
from tensorvitals.store import RunSource
from tensorvitals.store.format import schemas

_MAX_BUCKETS = 4000
_MAX_ACTIONS = 2000
_OFFLINE_POINTS = 120_000  # of all series together; about 3 MB
_METRICS: ResponseCache[MetricSeries] = ResponseCache(2**29, size=lambda metrics: metrics.nbytes)


def names(request: ApiRequest) -> dict[str, Any]:
    stamp, metrics = _metrics(request)
    return {
        "stamp": stamp,
        "names": list(metrics.by_name),
        "losses": [name for name in metrics.by_name if is_loss(name) or is_objective(name)],
        "ranks": metrics.ranks,
        "rewinds": metrics.rewinds,
        "has_times": math.isfinite(metrics.began),
    }


def series(request: ApiRequest) -> dict[str, Any]:
    """Return one metric's line. The default `width` lets all lines fit in the HTML report."""
    _, metrics = _metrics(request)
    points_per_series = max(_OFFLINE_POINTS // (2 * len(metrics.by_name) or 1), 8)
    view = ChartView(
        buckets=request.count("width", points_per_series, _MAX_BUCKETS),
        first=request.number("from", -math.inf),
        last=request.number("to", math.inf),
        by_time=request.choice("axis", ("step", "time")) == "time",
        smoothing=request.number("smoothing", 0.0),
        rank=request.integer("rank", None),
    )
    if not 0 <= view.smoothing < 1:
        raise UsageError(f"smoothing takes a number from 0 to under 1, but got {view.smoothing}.")
    return metrics.line(request.text("name"), view)


def marks(request: ApiRequest) -> list[dict[str, Any]]:
    """Return the alarms. Recoveries are in the timeline."""
    alarms = (f for f in findings_for(request) if f.is_alarm and f.kind != RECOVERY)
    return [{"step": f.step, "label": f.kind, "severity": f.severity} for f in alarms]


def timeline(request: ApiRequest) -> dict[str, Any]:
    """Return the run's first and last step, and each action of a recovery.

    They are read from the facts, since one finding may stand for many skips. With `axis=time`, all
    are also given in seconds.
    """
    reader = request.reader()
    chunks = reader.step_chunks(min(reader.ranks(), default=0), ("stats", "metrics", "timings"))
    facts = (fact for fact in reader.events("fact") if fact["kind"] == RECOVERY)
    actions = {fact["step"]: fact["data"]["action"] for fact in facts}  # ranks act together
    recoveries = [
        {"step": step, "label": f"recovery: {action.replace('_', ' ')}", "severity": RECOVERY}
        for step, action in list(actions.items())[-_MAX_ACTIONS:]
    ]
    found: dict[str, Any] = {"step": [chunks[0][0], chunks[-1][-1]] if chunks else []}
    if request.choice("axis", ("step", "time")) == "time":
        _, metrics = _metrics(request)
        if math.isfinite(metrics.began):
            found["time"] = [0, metrics.seconds]
            times = metrics.times_of([mark["step"] for mark in recoveries])
            recoveries = [mark | {"time": t} for mark, t in zip(recoveries, times, strict=True)]
    return found | {"recoveries": recoveries}


def csv(request: ApiRequest) -> File:
    """Return every value of `name` in every `run`, ignoring zoom, rank and smoothing."""
    name = request.text("name")
    parts = []
    for run in request.texts("run") or [request.text("run")]:
        _, metrics = request.about(run).answer(_metrics)
        if (values := metrics.by_name.get(name)) is not None:
            same = np.zeros(len(values.step), np.int32)
            labels = {
                key: schemas.to_labels(same, schemas.to_strings([text])).dictionary_decode()
                for key, text in (("run", run), ("name", name))
            }
            parts.append(pa.table(labels | values._asdict()))
    if not parts:
        raise UsageError(f"None of these runs has a metric named {name!r}.")
    content = "".join(csv_chunks(pa.concat_tables(parts))).encode()
    return File(content, "text/csv", f"{name.replace('/', '-')}.csv")


def offline(reader: RunSource) -> Iterator[OfflineRequest]:
    yield "metrics/names", {}
    yield "metrics/marks", {}
    yield "metrics/timeline", {}
    for name in MetricSeries(reader).by_name:
        yield "metrics/series", {"name": name}


def _metrics(request: ApiRequest) -> tuple[str, MetricSeries]:
    return _METRICS.stamped(request, None, lambda: MetricSeries(request.reader()))


ROUTES: dict[str, Route] = {
    "metrics/names": names,
    "metrics/series": series,
    "metrics/marks": marks,
    "metrics/timeline": timeline,
    "metrics/csv": csv,
}
