"""The list of runs, and whether those on screen have changed."""

import dataclasses
from typing import Any

from tensorvitals.analysis.listing import RunEntry, RunSummary, summarize
from tensorvitals.core.errors import ReadError
from tensorvitals.dashboard.cache import ResponseCache
from tensorvitals.dashboard.request import ApiRequest, Route

Row = dict[str, Any]

_ROWS: ResponseCache[Row] = ResponseCache(20_000)


def names(question: ApiRequest) -> Row:
    """Open none of them, so that the page can start at once. The latest is first."""
    library = question.library
    return {"folder": str(library.folder), "names": [e.name for e in reversed(library.entries())]}


def table(question: ApiRequest) -> list[Row]:
    return [_row(question.about(e.name), e) for e in reversed(question.library.entries())]


def pulse(question: ApiRequest) -> Row:
    """Return, for each run, its state, its damage, and text that differs once its files do."""
    library = question.library
    found = {}
    for name in question.texts("run"):
        try:
            reader = library.open(name)
            found[name] = {
                "state": reader.run_status()["state"],
                "stamp": library.stamp(name),
                "damage": library.damage(name, reader),
            }
        except Exception:  # the view's own request tells why, and the other runs are followed
            found[name] = {"state": "unreadable", "stamp": "", "damage": {}}
    return found


def _row(question: ApiRequest, entry: RunEntry) -> Row:
    from tensorvitals.analysis.diff.settings import flatten

    def read() -> Row:
        reader = question.reader()
        row = dataclasses.asdict(summarize(entry, lambda: reader))
        config = reader.manifest()["config"]
        settings = dict(pair for key in config for pair in flatten(key, config[key]))
        return row | {"config": settings, "damaged": len(reader.damage)}

    try:
        row = _ROWS.get(question, None, read)
        # A run can be killed without a change to any file.
        state = question.reader().run_status()["state"] if row["state"] == "running" else None
        return row if state in (None, "running") else _ROWS.get(question, state, read)
    except Exception as error:  # whatever is wrong with one run, the others are listed
        problem = str(error) if isinstance(error, ReadError) else f"It cannot be read: {error!r}"
        summary = RunSummary(entry.name, str(entry.path), "unreadable", problem=problem)
        return dataclasses.asdict(summary) | {"config": {}, "damaged": 0}


ROUTES: dict[str, Route] = {"runs/names": names, "runs/table": table, "runs/pulse": pulse}
