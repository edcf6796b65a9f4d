"""The list of runs, their scores, and whether those on screen have changed."""

import dataclasses
from contextlib import suppress
from typing import Any

from tensorvitals.analysis.listing import RunEntry, RunSummary, summarize
from tensorvitals.analysis.scores import RunScores, scores_of
from tensorvitals.core.errors import ReadError
from tensorvitals.core.findings import ranked
from tensorvitals.core.metric_roles import direction, is_validation, validation_metric
from tensorvitals.dashboard.cache import ResponseCache
from tensorvitals.dashboard.request import ApiRequest, Route
from tensorvitals.dashboard.run_registry import DeletedRunError
from tensorvitals.store import RunSource

Row = dict[str, Any]

_MAX_ALARMS = 100
_ROWS: ResponseCache[Row] = ResponseCache(20_000)
_SCORES: ResponseCache[RunScores] = ResponseCache(10**6, size=lambda one: len(one.by_metric) + 1)


def names(request: ApiRequest) -> Row:
    """Return the run names, latest first. No run is opened, so that the page starts at once."""
    registry = request.registry
    return {"folder": str(registry.folder), "names": [e.name for e in reversed(registry.entries())]}


def table(request: ApiRequest) -> list[Row]:
    return [_row(request.about(e.name), e) for e in reversed(request.registry.entries())]


def scores(request: ApiRequest) -> Row:
    """Return each run's measure of progress, and the scores of those measures and of `metric`."""
    found = {}
    for name in request.registry.names():
        with suppress(Exception):  # its row in the table says what is wrong
            found[name] = request.about(name).answer(_scores)
    measures = dict(one.measure for one in found.values() if one.measure)
    metrics = sorted({metric for one in found.values() for metric in one.by_metric})
    wanted = {*measures, *request.texts("metric")}
    return {
        "signs": {metric: measures.get(metric) or direction(metric) for metric in metrics},
        "validation": [m for m in metrics if is_validation(m) or validation_metric([m])],
        "measures": [
            (name, one.measure.name, one.is_training_loss)
            for name, one in reversed(found.items())
            if one.measure
        ],
        "values": [
            (name, metric, *map(list, one.by_metric[metric]))
            for name, one in found.items()
            for metric in sorted(wanted & one.by_metric.keys())
        ],
        "unsearched": request.registry.unsearched,
    }


def _scores(request: ApiRequest) -> RunScores:
    return _SCORES.get(request, None, lambda: scores_of(request.reader()))


def pulse(request: ApiRequest) -> Row:
    """Return each run's state, alarms, damage, and a stamp that changes when its files do."""
    registry = request.registry
    found = {}
    for name in request.texts("run"):
        try:
            reader = registry.open(name)
            found[name] = {
                "state": reader.run_status()["state"],
                "stamp": registry.stamp(name),
                "alarms": _alarms(reader),
                "damage": registry.damage(name, reader),
            }
        except Exception as error:  # the view's own request reports why; keep polling the others
            state = "deleted" if isinstance(error, DeletedRunError) else "unreadable"
            found[name] = {"state": state, "stamp": "", "alarms": [], "damage": {}}
    return found


def _alarms(reader: RunSource) -> list[Row]:
    """Return the stored alarms, errors first. Rules or a comparison of ranks take too long."""
    return [
        {
            "key": f"{one.kind} {one.severity} {one.where}",
            "severity": one.severity,
            "text": one.message.partition("\n")[0],
        }
        for one in sorted(ranked(reader.findings()), key=lambda one: one.severity != "error")
        if one.is_alarm
    ][:_MAX_ALARMS]


def _row(request: ApiRequest, entry: RunEntry) -> Row:
    from tensorvitals.analysis.diff.settings import flat_config

    def read() -> Row:
        reader = request.reader()
        row = dataclasses.asdict(summarize(entry, lambda: reader))
        return row | {"config": flat_config(reader.manifest()), "damaged": len(reader.damage)}

    try:
        row = _ROWS.get(request, None, read)
        # A run can be killed without a change to any file.
        state = request.reader().run_status()["state"] if row["state"] == "running" else None
        return row if state in (None, "running") else _ROWS.get(request, state, read)
    except Exception as error:  # whatever is wrong with one run, the others are listed
        problem = str(error) if isinstance(error, ReadError) else f"It cannot be read: {error!r}"
        summary = RunSummary(entry.name, str(entry.path), "unreadable", problem=problem)
        return dataclasses.asdict(summary) | {"config": {}, "damaged": 0}


ROUTES: dict[str, Route] = {
    "runs/names": names,
    "runs/table": table,
    "runs/scores": scores,
    "runs/pulse": pulse,
}
