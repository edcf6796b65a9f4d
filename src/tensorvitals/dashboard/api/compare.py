"""The diff of runs `a` and `b`, and the map of where they differ."""

from typing import Any

import numpy as np

from tensorvitals.analysis.diff import Diff
from tensorvitals.analysis.diff.comparing import compare, fill_map
from tensorvitals.analysis.diff.gap_map import NOT_COMPARED, GapMap
from tensorvitals.analysis.diff.result import label
from tensorvitals.core.records import SIGNALS
from tensorvitals.dashboard.cache import ResponseCache
from tensorvitals.dashboard.request import ApiRequest, Route

_COLUMNS = 400
_COMPARED: ResponseCache[tuple[Diff, GapMap]] = ResponseCache(8, runs=("a", "b"))
_ZOOMED: ResponseCache[GapMap] = ResponseCache(8, runs=("a", "b"))


def diff(request: ApiRequest) -> dict[str, Any]:
    found, gaps = _compare(request)
    present = {gaps.series[row].signal for row in _compared_rows(gaps)}
    return {**vars(found), "signals": [signal for signal in SIGNALS if signal in present]}


def gap_map(request: ApiRequest) -> dict[str, Any]:
    """Return the map. A cell is the largest difference, -1 if all agree, or -2 if not compared."""
    is_zoomed = request.texts("from") or request.texts("to")
    gaps = _zoom(request) if is_zoomed else _compare(request)[1]
    signal = request.text("signal")
    rows = [row for row in _compared_rows(gaps) if gaps.series[row].signal == signal]
    return {
        "rows": [{**gaps.series[n]._asdict(), "label": label(*gaps.series[n])} for n in rows],
        "first_step": gaps.first_step,
        "last_step": gaps.last_step,
        "width": gaps.width,
        "cells": gaps.cells[rows],
    }


def _compared_rows(gaps: GapMap) -> list[int]:
    return [*map(int, np.flatnonzero((gaps.cells != NOT_COMPARED).any(axis=1)))]


def _compare(request: ApiRequest) -> tuple[Diff, GapMap]:
    rtol, atol = (request.number(key, None) for key in ("rtol", "atol"))

    def run() -> tuple[Diff, GapMap]:
        readers = request.reader("a"), request.reader("b")
        gaps = GapMap(readers, _COLUMNS)
        return compare(readers, rtol, atol, {}, gaps), gaps

    return _COMPARED.get(request, (rtol, atol), run)


def _zoom(request: ApiRequest) -> GapMap:
    rtol, atol, first, last = (request.number(key, None) for key in ("rtol", "atol", "from", "to"))
    zoom = [None if end is None else round(np.clip(end, -1, 2**62)) for end in (first, last)]

    def run() -> GapMap:
        readers = request.reader("a"), request.reader("b")
        gaps = GapMap(readers, _COLUMNS, *zoom)
        fill_map(readers, rtol, atol, gaps)
        return gaps

    return _ZOOMED.get(request, (rtol, atol, *zoom), run)


ROUTES: dict[str, Route] = {"compare/diff": diff, "compare/map": gap_map}
