"""Tests what a fault depends on, by running the forward again with one thing changed."""

import dataclasses
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tensorvitals.capture.trees import tensors_in
from tensorvitals.errors import ReplayError
from tensorvitals.incidents.nests import map_nest
from tensorvitals.incidents.scene import Forward, Scene

_MAX_RUNS, _MAX_SECONDS = 48, 60.0  # for the search for samples

# Runs the forwards in this precision, and says whether the fault is there.
Trial = Callable[[list[Forward], torch.dtype | None], bool]


def find_cause(trial: Trial, scene: Scene, forward: Forward, has_16_bits: bool) -> dict[str, Any]:
    """Return what each experiment showed. One that could not be run is left out."""

    def fails(forwards: list[Forward], precision: torch.dtype | None = None) -> bool | None:
        try:
            return trial(forwards, precision)
        except ReplayError:
            return None

    is_alone = len(scene.forwards) == 1 or fails([forward])
    results: dict[str, Any] = {}
    precision = torch.float32 if has_16_bits or forward.autocast else torch.float64
    if fails([forward] if is_alone else scene.forwards, precision) is False:
        results["passes_in"] = str(precision).removeprefix("torch.")
    if not is_alone:
        return results

    earlier = next((f for f in reversed(scene.previous) if f.layer == forward.layer), None)
    if earlier is not None:
        if (failed := fails([dataclasses.replace(forward, inputs=earlier.inputs)])) is not None:
            results["previous_passes"] = not failed
        if failed:
            return results
    batch = _Batch(forward, earlier if results.get("previous_passes") else None, scene.batch_dim)

    def part_fails(rows: list[int]) -> bool | None:
        failed = fails([batch.only(rows)])
        # Batch norm refuses a batch of one.
        return fails([batch.only(rows * 2)]) if failed is None and len(rows) == 1 else failed

    return results | _search(part_fails, batch.size)


def rows_not_finite(tensor: Tensor, batch_dim: int) -> list[int] | None:
    if not -tensor.dim() <= batch_dim < tensor.dim():
        return None
    rows = tensor.detach().movedim(batch_dim, 0).unsqueeze(-1).flatten(1)
    found: list[int] = (~rows.isfinite()).any(dim=1).nonzero().flatten().tolist()
    return found


class _Batch:
    """Cuts a batch down to some of its samples."""

    def __init__(self, forward: Forward, sound: Forward | None, dim: int) -> None:
        self._forward, self._dim = forward, dim
        tensors = tensors_in(forward.inputs)
        self.size = next((t.size(dim) for t in tensors if -t.dim() <= dim < t.dim()), 0)
        others = tensors_in(sound.inputs) if sound else []
        same_shapes = [t.shape for t in tensors] == [t.shape for t in others]
        # Filling up with sound samples keeps every shape, and with that the dropout masks.
        self._fill = {id(a): b for a, b in zip(tensors, others, strict=True)} if same_shapes else {}

    def only(self, rows: list[int]) -> Forward:
        def cut(tensor: Tensor) -> Tensor:
            dim = self._dim
            if not -tensor.dim() <= dim < tensor.dim() or tensor.size(dim) != self.size:
                return tensor
            index = torch.tensor(rows, device=tensor.device)
            part = tensor.detach().index_select(dim, index)
            if self._fill:
                part = self._fill[id(tensor)].detach().index_copy(dim, index, part)
            return part.requires_grad_(tensor.requires_grad)

        forward = self._forward
        gradients = forward.gradients if self._fill else map_nest(forward.gradients, cut)
        return dataclasses.replace(
            forward, inputs=map_nest(forward.inputs, cut), gradients=gradients
        )


def _search(fails: Callable[[list[int]], bool | None], size: int) -> dict[str, Any]:
    """Halve the batch until single samples fail. It shows nothing unless some part passes."""
    guilty: list[int] = []
    failing = [list(range(size))] if size > 1 else []
    some_pass, runs, deadline = False, 0, time.monotonic() + _MAX_SECONDS
    while failing and runs < _MAX_RUNS and time.monotonic() < deadline:
        rows = failing.pop()
        halves = [rows[len(rows) // 2 :], rows[: len(rows) // 2]]
        verdicts = [fails(half) for half in halves]
        runs += 2
        some_pass |= False in verdicts
        if not any(verdicts):
            # It takes samples of both halves, or the model cannot run on so few.
            guilty += rows if len(rows) <= 4 else []
        for half in (half for half, failed in zip(halves, verdicts, strict=True) if failed):
            if len(half) == 1:
                guilty += half
            else:
                failing.append(half)
    return {"samples": sorted(guilty), "may_be_more": bool(failing)} if guilty and some_pass else {}
