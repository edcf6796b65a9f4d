"""The list of runs, and whether those on screen have changed."""

import dataclasses
from typing import Any

from tensorvitals.analysis.listing import RunEntry, RunSummary, summarize
from tensorvitals.core.errors import ReadError
from tensorvitals.core.findings import ranked
from tensorvitals.dashboard.cache import ResponseCache
from tensorvitals.dashboard.request import ApiRequest, Route
from tensorvitals.dashboard.run_registry import DeletedRunError
from tensorvitals.store import RunSource

Row = dict[str, Any]

_MAX_ALARMS = 100
_ROWS: ResponseCache[Row] = ResponseCache(20_000)


def names(request: ApiRequest) -> Row:
    """Return the run names, latest first. No run is opened, so that the page starts at once."""
    registry = request.registry
    return {"folder": str(registry.folder), "names": [e.name for e in reversed(registry.entries())]}


def table(request: ApiRequest) -> list[Row]:
    return [_row(request.about(e.name), e) for e in reversed(request.registry.entries())]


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
    """Return the stored alarms. Those that need rules or a comparison of ranks take too long."""
    return [
        {
            "key": f"{one.kind} {one.severity} {one.where}",
            "severity": one.severity,
            "text": one.message.partition("\n")[0],
        }
        for one in ranked(reader.findings())
        if one.is_alarm
    ][:_MAX_ALARMS]


def _row(request: ApiRequest, entry: RunEntry) -> Row:
    from tensorvitals.analysis.diff.settings import flatten

    def read() -> Row:
        reader = request.reader()
        row = dataclasses.asdict(summarize(entry, lambda: reader))
        config = reader.manifest()["config"]
        settings = dict(pair for key in config for pair in flatten(key, config[key]))
        return row | {"config": settings, "damaged": len(reader.damage)}

    try:
        row = _ROWS.get(request, None, read)
        # A run can be killed without a change to any file.
        state = request.reader().run_status()["state"] if row["state"] == "running" else None
        return row if state in (None, "running") else _ROWS.get(request, state, read)
    except Exception as error:  # whatever is wrong with one run, the others are listed
        problem = str(error) if isinstance(error, ReadError) else f"It cannot be read: {error!r}"
        summary = RunSummary(entry.name, str(entry.path), "unreadable", problem=problem)
        return dataclasses.asdict(summary) | {"config": {}, "damaged": 0}


ROUTES: dict[str, Route] = {"runs/names": names, "runs/table": table, "runs/pulse": pulse}
