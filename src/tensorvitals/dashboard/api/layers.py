"""The layer map, and the history and details of one layer."""

import base64
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from tensorvitals.analysis import layer_details
from tensorvitals.analysis.findings import findings_of
from tensorvitals.analysis.layer_map import layer_history, layer_map
from tensorvitals.analysis.report import coverage_gaps
from tensorvitals.core.records import MODES, SeriesKey
from tensorvitals.dashboard.findings import findings_for
from tensorvitals.dashboard.request import ApiRequest, OfflineRequest, Route
from tensorvitals.store import RunSource
from tensorvitals.store.format.layout import NO_LIMIT
from tensorvitals.store.format.schemas import Column
from tensorvitals.store.read.step_set import StepSet

Answer = dict[str, Any]

_OFFLINE_PANELS = 6


def about(request: ApiRequest) -> Answer:
    reader = request.reader()
    modules = reader.manifest().get("modules", ())
    return {
        "ranks": reader.ranks(),
        "signals": reader.signals(),
        "types": [[module["name"], module["type"]] for module in modules],
        "findings": findings_for(request),
        "gaps": coverage_gaps(reader),
        "imported_from": reader.imported_from,
    }


def heat(request: ApiRequest) -> Answer:
    signal = request.text("signal", "output")
    statistic = request.text("statistic", "rms")
    found = layer_map(request.reader(), signal, statistic, **_scope(request))
    holders: dict[str, dict[str, None]] = defaultdict(dict)
    for one in found.recorded:
        holders[one.signal][one.name] = None
    largest = np.finfo(np.float32).max
    return {
        "rows": [[one.name, one.slot] for one in found.series],
        "first": found.first,
        "last": found.last,
        "merged": found.merged,
        "values": _packed(np.clip(found.values[statistic], -largest, largest).astype("<f4")),
        "flags": _packed(found.flags),
        "names": {signal: list(names) for signal, names in holders.items()},
        "modes": [mode for mode in MODES if any(one.mode == mode for one in found.recorded)],
    }


def history(request: ApiRequest) -> Answer:
    found = layer_history(request.reader(), request.text("layer"), **_scope(request))
    tensors = [
        {
            **one._asdict(),
            **{name: _rounded(values[row]) for name, values in found.values.items()},
            "flags": found.flags[row],
        }
        for row, one in enumerate(found.series)
    ]
    return {"first": found.first, "last": found.last, "tensors": tensors}


def details(request: ApiRequest) -> Answer:
    """Return a layer's histograms and units on one rank, by default the lowest."""
    reader = request.reader()
    scope = _scope(request)
    name = request.text("layer")
    signal = request.text("signal")
    series = SeriesKey(name, signal, request.integer("slot", 0), scope["mode"])
    rank = request.integer("rank", min(reader.ranks(), default=0))
    steps = StepSet.between(request.integer("from", 0), request.integer("to", NO_LIMIT))
    return {
        "rank": rank,
        "histograms": layer_details.histograms(reader, series, rank, steps),
        "units": layer_details.units(reader, series, rank, steps),
    }


def offline(reader: RunSource) -> Iterator[OfflineRequest]:
    yield "layers/about", {}
    yield "layers/map", {"signal": "output", "statistic": "rms"}
    recorded = [one for one in layer_map(reader).recorded if one.mode == "train"]
    for signal in sorted({one.signal for one in recorded} - {"output"}):
        statistic = "update_ratio" if signal == "update" else "rms"
        yield "layers/map", {"signal": signal, "statistic": statistic}
    named = dict.fromkeys(finding.where for finding in findings_of(reader))
    for layer in list(named)[:_OFFLINE_PANELS] if recorded else ():
        yield "layers/history", {"layer": layer}
        for one in layer_history(reader, layer).series:
            yield "layers/details", {"layer": one.name, "signal": one.signal, "slot": one.slot}


def _scope(request: ApiRequest) -> Answer:
    return {
        "mode": request.choice("mode", MODES),
        "rank": request.integer("rank", None),
        "first": request.integer("from", None),
        "last": request.integer("to", None),
    }


def _packed(values: Column) -> str:
    return base64.b64encode(values.tobytes()).decode()


def _rounded(values: Column) -> list[float]:
    return [float(f"{value:.5g}") for value in values.tolist()]


ROUTES: dict[str, Route] = {
    "layers/about": about,
    "layers/map": heat,
    "layers/history": history,
    "layers/details": details,
}
