"""The layer map, the ranking of layers, and the history and details of one layer."""

import base64
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from tensorvitals.analysis import layer_details
from tensorvitals.analysis.findings import findings_of
from tensorvitals.analysis.layer_map import LayerMap, layer_extremes, layer_history, layer_map
from tensorvitals.analysis.report import coverage_gaps
from tensorvitals.core.records import MODES, SIGNALS, SeriesKey
from tensorvitals.dashboard.findings import findings_for
from tensorvitals.dashboard.request import ApiRequest, OfflineRequest, Route
from tensorvitals.store import RunSource
from tensorvitals.store.format.layout import NO_LIMIT
from tensorvitals.store.format.schemas import Column
from tensorvitals.store.read.step_set import StepSet

Answer = dict[str, Any]

_OFFLINE_PANELS = 6
_LEAST_SHARE = 0.05  # of the steps, for a period of reading to be named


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
    values = np.clip(found.values[statistic], -largest, largest).astype("<f4")
    filled = np.flatnonzero(~np.isnan(values).all(0) | found.flags.any(0))
    offsets = (found.steps[statistic] - found.first)[:, filled]
    widest = offsets.max(initial=0)
    return {
        "rows": [[one.name, one.slot] for one in found.series],
        "first": found.first[filled],
        "last": found.last[filled],
        "merged": [found.merged[column] for column in filled],
        "values": _packed(values[:, filled]),
        "flags": _packed(found.flags[:, filled]),
        "offsets": _packed(offsets.astype("u1" if widest < 256 else "<u4")) if widest else "",
        "span": found.span,
        "sampling": _sampling(found),
        "names": {signal: list(names) for signal, names in holders.items()},
        "modes": [mode for mode in MODES if any(one.mode == mode for one in found.recorded)],
    }


def ranking(request: ApiRequest) -> list[Answer]:
    """Return each layer's extremes over the steps, or in the read step that is `near` one."""
    found = layer_extremes(
        request.reader(),
        request.text("signal"),
        request.text("statistic"),
        near=request.integer("near", None),
        **_scope(request),
    )
    return [
        {
            "name": one.series.name,
            "slot": one.series.slot,
            "least": [one.least, one.least_at],
            "greatest": [one.greatest, one.greatest_at],
            "flags": one.flags,
        }
        for one in found
    ]


def history(request: ApiRequest) -> Answer:
    found = layer_history(request.reader(), request.text("layer"), **_scope(request))
    is_binned = (found.last > found.first).any()
    tensors = [
        {
            **one._asdict(),
            **{name: _rounded(values[row]) for name, values in found.values.items()},
            "offsets": {
                name: found.steps[name][row] - found.first for name in ("rms", "mean") if is_binned
            },
            "flags": found.flags[row],
        }
        for row, one in enumerate(found.series)
    ]
    return {"first": found.first, "merged": found.merged, "tensors": tensors}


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
    recorded = [one for one in layer_map(reader).recorded if one.mode == "train"]
    for signal in sorted({"output", *(one.signal for one in recorded)}):
        usual = "rms" if signal in SIGNALS else "mean"
        asked = {"signal": signal, "statistic": "update_ratio" if signal == "update" else usual}
        yield "layers/map", asked
        yield "layers/ranking", asked
    named = dict.fromkeys(finding.where for finding in findings_of(reader))
    for layer in list(named)[:_OFFLINE_PANELS] if recorded else ():
        yield "layers/history", {"layer": layer}
        tensors = layer_history(reader, layer).series
        for one in (one for one in tensors if one.signal in SIGNALS):
            yield "layers/details", {"layer": one.name, "signal": one.signal, "slot": one.slot}


def _scope(request: ApiRequest) -> Answer:
    return {
        "mode": request.choice("mode", MODES),
        "rank": request.integer("rank", None),
        "first": request.integer("from", None),
        "last": request.integer("to", None),
    }


def _sampling(found: LayerMap) -> Answer | None:
    """Return how many steps were read, and each main period with the step where it begins."""
    steps = found.span[1] - found.read_from + 1
    gaps = np.diff(found.read)
    # In a live run, the last step may be still to come.
    if not len(found.read) or (len(found.read) >= steps - 1 and (gaps == 1).all()):
        return None
    periods, firsts, counts = np.unique(gaps, return_index=True, return_counts=True)
    is_main = (counts > 1) & (periods * counts >= _LEAST_SHARE * steps)
    main = np.flatnonzero(is_main)[np.argsort(firsts[is_main])]
    return {
        "read": len(found.read),
        "of": steps,
        "periods": [[periods[at], found.read[firsts[at]]] for at in main],
    }


def _packed(values: Column) -> str:
    return base64.b64encode(values.tobytes()).decode()


def _rounded(values: Column) -> list[float]:
    return [float(f"{value:.5g}") for value in values.tolist()]


ROUTES: dict[str, Route] = {
    "layers/about": about,
    "layers/map": heat,
    "layers/ranking": ranking,
    "layers/history": history,
    "layers/details": details,
}
