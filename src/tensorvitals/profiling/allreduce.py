"""Records when each gradient is ready, and the all-reduces that DDP makes of them.

It starts no collective, so any ranks may profile, at any steps.
"""

import bisect
import functools
import math
import os
import time
from collections import deque
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from tensorvitals.profiling.annotations import OWN, PREFIX
from tensorvitals.profiling.events import ID, KERNEL, OP, Event
from tensorvitals.torch_internals import profiler, reducer
from tensorvitals.torch_internals.distributed import is_initialized

_MARK = "clock"  # a span that aligns `perf_counter` with the timeline's clock
_ACCUMULATION = "autograd::engine::evaluate_function: torch::autograd::AccumulateGrad"


@dataclass
class _Pass:
    """A training forward, and the backward that follows it."""

    step: int
    began: float
    is_exchanged: bool  # not under no_sync()
    ready: dict[int, Any] = field(default_factory=dict)  # a time, or a CUDA event


class AllReduceSection:
    """The profile's section "exchange": gradient-ready times and DDP's all-reduces."""

    section = "exchange"

    def __init__(self, model: nn.Module, allow_in_process: bool) -> None:
        wrappers = (one for one in model.modules() if isinstance(one, DistributedDataParallel))
        self._ddp = next(wrappers, None)
        self._parameters = _exchanged(model, self._ddp)
        self._is_cuda = bool(self._parameters) and self._parameters[0].is_cuda
        self._passes: list[_Pass] = []
        self._step_seconds: list[float] = []
        self._step_began = time.perf_counter()
        self._hooks = [
            parameter.register_post_accumulate_grad_hook(functools.partial(self._on_ready, index))
            for index, parameter in enumerate(self._parameters)
        ]

    def step_begins(self) -> None:
        self._step_began = time.perf_counter()

    def model_called(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if self._parameters:
            is_exchanged = self._ddp is None or self._ddp.require_backward_grad_sync
            with profiler.span(f"{PREFIX}{OWN}/{_MARK}"):
                began = time.perf_counter()
            self._passes.append(_Pass(len(self._step_seconds), began, is_exchanged))

    def step_ends(self) -> None:
        self._step_seconds.append(time.perf_counter() - self._step_began)

    def result(self, events: list[Event]) -> dict[str, Any] | None:
        passes = self._timed_passes(events)
        if not passes:
            return None
        ddp = self._ddp
        return {
            "ranks": ddp.process_group.size() if ddp else 1,
            "backend": _backend(ddp, self._parameters[0].device.type) if ddp else None,
            "caps": reducer.bucket_caps(ddp) if ddp else reducer.DEFAULT_CAPS,
            "buckets": reducer.rebuilt_buckets(ddp) if ddp else None,
            "is_reordered": not ddp or ddp.static_graph or not ddp.find_unused_parameters,
            "has_one_clock": not self._is_cuda,
            "cores": _cores(),
            "threads": torch.get_num_threads(),
            "local_ranks": _local_ranks(),
            "gradients": [
                {"bytes": one.nbytes, "kind": f"{one.dtype} {one.device}"}
                for one in self._parameters
            ],
            "step_seconds": self._step_seconds,
            "passes": passes,
        }

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def _on_ready(self, index: int, parameter: Tensor) -> None:
        if self._passes:
            self._passes[-1].ready[index] = _event() if self._is_cuda else time.perf_counter()

    def _timed_passes(self, events: list[Event]) -> list[dict[str, Any]]:
        """Return each pass's times, in seconds from its first gradient."""
        marks = sorted(
            (event["ts"] + event["dur"] / 2) / 1e6
            for event in events
            if (event["cat"], event["name"]) == (OWN, _MARK)
        )
        calls = _all_reduces(events) if self._ddp and len(marks) == len(self._passes) else []
        timed: dict[tuple[int, int], dict[str, Any]] = {}
        for position, one in enumerate(self._passes):
            if not (one.ready and one.is_exchanged and one.step < len(self._step_seconds)):
                continue
            ready = _elapsed(one.ready) if self._is_cuda else one.ready
            first = min(ready.values())
            all_reduces = []
            if calls:
                since, until = [*marks, math.inf][position : position + 2]
                zero = since if self._is_cuda else since + first - one.began
                all_reduces = [
                    {"start": start - zero, "seconds": seconds}
                    for launched, start, seconds in calls
                    if since <= launched < until
                ]
            # Without DDP, micro-batches are taken to exchange once, after the last.
            number = sum(step == one.step for step, _ in timed) if self._ddp else 0
            timed[one.step, number] = {
                "step": one.step,
                "number": number,
                # DDP counts an unused parameter as ready from the start.
                "ready": [ready.get(i, first) - first for i in range(len(self._parameters))],
                "all_reduces": all_reduces,
            }
        return list(timed.values())


def _exchanged(model: nn.Module, ddp: DistributedDataParallel | None) -> list[nn.Parameter]:
    """Return the parameters that are all-reduced, or none if that cannot be simulated."""
    if ddp is None and is_initialized() and dist.get_world_size() > 1:
        return []  # sharded, or wrapped in DDP outside the watched model
    if any(
        isinstance(one, nn.Embedding | nn.EmbeddingBag) and one.sparse for one in model.modules()
    ):
        return []
    trained = [one for one in model.parameters() if one.requires_grad]
    parameters = reducer.reduced_parameters(ddp) if ddp else trained
    devices = {one.device for one in parameters}
    is_plain = all(type(one) is nn.Parameter for one in parameters)
    is_timed = len(devices) == 1 and devices.pop().type in ("cpu", "cuda")
    return parameters if is_plain and is_timed else []


def _event() -> Any:
    event = torch.cuda.Event(enable_timing=True)
    event.record()  # autograd has made the gradient's device and stream the current ones
    return event


def _elapsed(events: dict[int, Any]) -> dict[int, float]:
    first = next(iter(events.values()))
    for event in events.values():
        event.synchronize()
    return {index: first.elapsed_time(event) / 1e3 for index, event in events.items()}


def _all_reduces(events: list[Event]) -> list[tuple[float, float, float]]:
    """Return the launch time, start time and duration of DDP's all-reduces, in seconds.

    DDP launches them while a gradient is accumulated, which distinguishes them from the user's.
    """
    spans = [(one["ts"], one["ts"] + one["dur"]) for one in events if one["name"] == _ACCUMULATION]

    def is_from_ddp(launched: float) -> bool:
        after = bisect.bisect(spans, (launched, math.inf))
        return after > 0 and launched <= spans[after - 1][1]

    on_host = (one for one in events if one["cat"] != KERNEL and ID in one["args"])
    launch_of = {one["args"][ID]: one["ts"] for one in on_host}
    queued: deque[float] = deque()
    calls = []
    for event in events:
        name = event["name"]
        if event["cat"] == OP and name == "c10d::allreduce_":
            queued.append(event["ts"])
        elif name == "gloo:all_reduce" and queued:
            calls.append((queued.popleft(), event))
        elif event["cat"] == KERNEL and name.startswith("nccl") and "AllReduce" in name:
            calls.append((launch_of.get(event["args"][ID], -math.inf), event))
    return sorted(
        (at / 1e6, one["ts"] / 1e6, one["dur"] / 1e6) for at, one in calls if is_from_ddp(at)
    )


def _backend(ddp: DistributedDataParallel, device: str) -> str:
    pairs = (one.split(":") for one in dist.get_backend_config(ddp.process_group).split(","))
    return dict(pairs).get(device, "unknown")


def _local_ranks() -> int:
    world_size = dist.get_world_size() if is_initialized() else 1
    return int(os.environ.get("LOCAL_WORLD_SIZE", world_size))


def _cores() -> int:
    allowed = getattr(os, "sched_getaffinity", None)
    return len(allowed(0)) if allowed else os.cpu_count() or 1
