"""Saved tensors: the list for a step, and 2-D slices of one tensor."""

import math
from dataclasses import dataclass
from typing import Any

from tensorvitals.analysis import slicing
from tensorvitals.core.errors import ReadError, UsageError
from tensorvitals.core.records import MODES
from tensorvitals.core.saved_tensor import SavedTensor
from tensorvitals.dashboard.cache import ResponseCache
from tensorvitals.dashboard.request import ApiRequest, Route

Row = dict[str, Any]

_LISTED = ("name", "signal", "slot", "call", "mode", "dtype", "shape", "missing")
_MAX_CELLS = 128, 256
_TABLE = 7, 8


@dataclass(frozen=True)
class _OpenedTensor:
    """A loaded tensor and its summary, cached between slices."""

    values: slicing.Array | None
    about: Row


_STEPS: ResponseCache[list[int]] = ResponseCache(8)
_OPENED: ResponseCache[_OpenedTensor] = ResponseCache(1)


def listing(request: ApiRequest) -> Row:
    """Return the tensors of the dumped step nearest to the one asked for, or to the alarm."""
    recording = request.recording()
    steps = _STEPS.get(request, None, lambda: recording.dumped_steps)
    if not steps:
        return {"steps": [], "imported": bool(request.reader().imported_from)}
    alarm = next((finding for finding in recording.findings if finding.is_alarm), None)
    wanted = request.integer("step", alarm.step if alarm else steps[0])
    step = min(steps, key=lambda step: abs(step - wanted))
    tensors = recording.tensors(steps=step)
    ranks = sorted({tensor.rank for tensor in tensors})
    rank = request.integer("rank", alarm.rank if alarm else ranks[0])
    rank = rank if rank in ranks else ranks[0]
    return {
        "steps": steps,
        "step": step,
        "ranks": ranks,
        "rank": rank,
        "alarm": {"where": alarm.where, "step": alarm.step} if alarm else None,
        "tensors": [{k: getattr(one, k) for k in _LISTED} for one in tensors if one.rank == rank],
    }


def about(request: ApiRequest) -> Row:
    return _open(request).about


def plane(request: ApiRequest) -> Row:
    """Return a window of the plane through `at`, as a picture, and the values around `at`."""
    if (values := _open(request).values) is None or not values.size:
        raise UsageError("This tensor has no values.")
    at = _index(request, values.shape)
    rows, columns = (request.integer(key, None) for key in ("rows", "columns"))
    axes = [axis for axis in (rows, columns) if axis is not None]
    if len(set(axes)) < len(axes) or not set(axes) <= set(range(values.ndim)):
        raise UsageError(f"rows and columns take two different axes of {list(values.shape)}.")
    whole = slicing.plane_of(values, rows, columns, at)
    top, bottom = _window(request, "top", "bottom", whole.shape[0])
    left, right = _window(request, "left", "right", whole.shape[1])
    shown = whole[top:bottom, left:right]
    block = [math.ceil(size / most) for size, most in zip(shown.shape, _MAX_CELLS, strict=True)]
    row, column = (
        max(min((0 if axis is None else at[axis]) - (count - 1) // 2, size - count), 0)
        for axis, count, size in zip((rows, columns), _TABLE, whole.shape, strict=True)
    )
    table = whole[row : row + _TABLE[0], column : column + _TABLE[1]]
    return {
        "window": [top, bottom, left, right],
        "block": block,
        "cells": slicing.downsample_plane(shown, *block),
        "corner": [row, column],
        "table": [[slicing.format_value(value) for value in line] for line in table],
    }


def _open(request: ApiRequest) -> _OpenedTensor:
    name = request.text("name")
    signal = request.text("signal")
    mode = request.choice("mode", MODES)
    step = request.integer("step")
    rank, slot, call = (request.integer(key, 0) for key in ("rank", "slot", "call"))

    def read() -> _OpenedTensor:
        found = request.recording().tensors(name, signal=signal, steps=step, ranks=rank, slots=slot)
        for tensor in found:
            if (tensor.name, tensor.mode, tensor.call) == (name, mode, call):
                values = tensor.value()
                summary = None if values is None else slicing.summary(values)
                shape = tensor.shape if values is None else values.shape
                return _OpenedTensor(
                    values, {"shape": shape, "summary": summary, "node": _node(tensor)}
                )
        raise UsageError(f"Step {step} has no saved {signal} of {name!r} on rank {rank}.")

    return _OPENED.get(request, (name, signal, mode, step, rank, slot, call), read)


def _node(tensor: SavedTensor) -> Row | None:
    try:
        node = tensor.node
    except ReadError:  # the graph is saved when the run closes
        return None
    return None if node is None else {"name": node.name, "op": node.op, "source": node.source}


def _index(request: ApiRequest, shape: tuple[int, ...]) -> list[int]:
    parts = [part for part in request.text("at", "").split(",") if part]
    try:
        index = [int(part) for part in parts] or [0] * len(shape)
        if all(0 <= at < size for at, size in zip(index, shape, strict=True)):
            return index
    except ValueError:
        pass
    raise UsageError(f"at takes an index into {list(shape)}, but got {','.join(parts)!r}.")


def _window(request: ApiRequest, start_key: str, stop_key: str, size: int) -> tuple[int, int]:
    start = min(max(request.integer(start_key, 0), 0), size - 1)
    return start, min(max(request.integer(stop_key, size), start + 1), size)


ROUTES: dict[str, Route] = {"tensors/list": listing, "tensors/about": about, "tensors/plane": plane}
