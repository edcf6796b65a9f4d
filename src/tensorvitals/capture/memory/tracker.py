"""Emits facts about memory limits, autograd graphs that stay alive, and failed allocations."""

import math
import sys
from collections import deque
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tensorvitals import torch_internals
from tensorvitals.capture.hooks.call_stack import IGNORE, INPUTS, LAYER, ModuleCallStack
from tensorvitals.capture.hooks.optimizer import OptimizerHook
from tensorvitals.capture.listener import Listeners, StepListener
from tensorvitals.capture.memory import limits, oom_errors
from tensorvitals.capture.memory.breakdown import memory_breakdown
from tensorvitals.capture.model_index import ModelIndex
from tensorvitals.capture.recorder import Recorder
from tensorvitals.capture.step import Step
from tensorvitals.core.records import Fact
from tensorvitals.core.utils.formatting import code_at
from tensorvitals.torch_internals.pytree import tensor_leaves

_RECENT_BATCHES = 64
_FIRST_GRAPH_COUNT = 16  # the first count of live graphs that is emitted
_GRAPH_COUNT_GROWTH = 1.25  # the factor from one emitted count to the next
_EMIT_EVERY_FAILURE_UNTIL = 8  # and after those, each time that their number has doubled
_MAX_SHAPES = 4
_RECENT_STEPS = 1  # before the open one
_MAX_RECENT_GRAPHS = 2**16


class MemoryTracker(StepListener):
    """Counts live autograd graphs, and describes each out-of-memory error and its outcome.

    It holds no tensor and no exception, so a script that catches the error gets its memory back.
    """

    def __init__(
        self,
        model_index: ModelIndex,
        optimizers: list[OptimizerHook],
        recorder: Recorder,
        calls: ModuleCallStack,
        listeners: Listeners,
    ) -> None:
        self._model_index = model_index
        self._optimizers = optimizers
        self._sink = recorder.sink
        self._backward_trail = recorder.backward_trail
        self._calls = calls
        self._listeners = listeners
        self._batch: list[torch.Size] = []
        self._trains = False
        self._batches: deque[list[torch.Size]] = deque(maxlen=_RECENT_BATCHES)
        self._limits: dict[str, Any] | None = None
        # Each forward's graph refers to this, so its references count the graphs that are alive.
        self._token = object()
        self._idle_references = sys.getrefcount(self._token)
        self._next_graph_count = _FIRST_GRAPH_COUNT
        self._without_backward = 0  # training forwards in a row
        self._graph_steps: deque[int] = deque(maxlen=_MAX_RECENT_GRAPHS)
        self._first_step = recorder.sink.step
        self._seen_error = 0  # the id of the latest error
        self._failures = 0
        self._failure: dict[str, Any] = {}  # the latest
        self._failed_in: str | None = None  # the phase that failed, until it succeeds again
        self._has_emitted_recovery = False

    def on_call_begin(self, inputs: Any) -> None:
        if (handled := sys.exc_info()[1]) is not None:  # a retry, from inside `except`
            self._failed_elsewhere(handled)
        self._seen_error = id(handled)
        if self._trains:
            self._batches.append(self._batch)
        self._batch = [tensor.shape for tensor in tensor_leaves(inputs) if not tensor.is_nested]
        self._trains = torch.is_grad_enabled()
        if self._limits is None:
            self._limits = limits.limits(self._gpu())
            self._emit("memory_limits", self._limits)

    def on_call_end(self, output: Any) -> None:
        if self._failed_in == "forward" and output is not None:
            self._recover()
        if not self._trains:
            return
        for tensor in tensor_leaves(output):
            if (node := tensor.grad_fn) is not None:
                node.metadata[self._token] = None  # type: ignore[index]
                self._without_backward += 1
                steps = self._graph_steps
                steps.append(self._sink.step)
                if steps[0] < steps[-1] - _RECENT_STEPS:
                    steps.popleft()
                break
        if (graphs := self._graphs()) < self._next_graph_count:
            return
        # REINFORCE keeps a whole episode for its backward, and the last loss keeps the one before.
        older = graphs - self._recent_graphs()
        if older >= self._next_graph_count:
            self._next_graph_count = math.ceil(graphs * _GRAPH_COUNT_GROWTH)
            self._emit("kept_graphs", {"count": graphs, "without_backward": self._without_backward})

    def on_backward_end(self, step: Step) -> None:
        self._without_backward = 0
        if self._failed_in in ("backward", "elsewhere"):
            self._recover()

    def on_update_end(self, step: Step, optimizer: OptimizerHook) -> None:
        if self._failed_in is not None:
            self._recover()

    def on_no_output(self) -> None:
        if error := self._new_oom_error(sys.exc_info()[1]):
            stack = self._calls.stack
            inputs = tensor_leaves([call[INPUTS] for call in stack])
            is_repeat = torch_internals.backward_id() != -1  # by checkpointing
            where = stack[-1][LAYER].name
            if self._calls.mode is IGNORE:  # the inner modules have no hooks
                names = {id(layer.module): layer.name for layer in self._model_index.layers}
                where = oom_errors.innermost_module(error, names) or where
            self._record(error, "backward" if is_repeat else "forward", where, inputs)

    def on_backward_error(self, roots: Any) -> None:
        if error := self._new_oom_error(sys.exc_info()[1]):
            self._record(error, "backward", _running_in(self._backward_trail), tensor_leaves(roots))

    def before_close(self, step: Step, error: BaseException | None) -> None:
        causes = (error, error and error.__cause__)
        fatal = next(filter(oom_errors.is_out_of_memory, causes), None)
        if fatal is not None:
            self._failed_elsewhere(fatal)
        if self._failures:
            is_stuck = self._failed_in is not None
            self._emit_failure("fatal" if fatal else "stopped" if is_stuck else "recovered")

    def _failed_elsewhere(self, handled: BaseException) -> None:
        """Record an error from the optimizer, the loss or the loader, which no hook saw."""
        if error := self._new_oom_error(handled):
            phase = "optimizer" if oom_errors.is_in_optimizer(error) else None
            self._record(error, phase, "", [])

    def _new_oom_error(self, error: BaseException | None) -> BaseException | None:
        if error is None or not oom_errors.is_out_of_memory(error):
            return None
        # A new error may get the id of one that was freed, but rarely the same source line too.
        is_same = id(error) == self._seen_error and (
            not self._failure or self._failure["source"] == oom_errors.users_line(error)
        )
        self._seen_error = id(error)
        return None if is_same else error

    def _record(
        self, error: BaseException, phase: str | None, where: str, live_tensors: list[Tensor]
    ) -> None:
        device = None if oom_errors.is_of_host(error) else self._gpu()
        live_tensors = live_tensors + oom_errors.tensors_left_behind(error)
        optimizers = [hook.optimizer for hook in self._optimizers]
        by_size = sorted(self._batches, key=lambda batch: sum(map(math.prod, batch)))
        self._failures += 1
        self._failure = {
            "at": self._sink.step,
            "phase": phase,
            "where": where,
            "source": (source := oom_errors.users_line(error)),
            "code": code_at(source),
            "device": str(device or "cpu"),
            "asked": oom_errors.bytes_asked(error),
            "in_use": limits.in_use(device),
            "limits": limits.limits(device),
            "parts": memory_breakdown(self._model_index, optimizers, live_tensors, device),
            "batch": _listed(self._batch),
            "usual": _listed(by_size[len(by_size) // 2]) if by_size else None,
            "largest": _listed(by_size[-1]) if by_size else None,
            "steps_done": self._sink.step - self._first_step,
            "has_gradients": self._trains,
            "graphs": self._graphs(),
            "without_backward": self._without_backward,
        }
        self._trains = False  # so that this batch does not count among the usual ones
        self._failed_in = phase or "elsewhere"
        self._listeners.on_release_memory()
        if self._failures <= _EMIT_EVERY_FAILURE_UNTIL or self._failures.bit_count() == 1:
            self._has_emitted_recovery = False
            # In an interactive session an error ends no run, so no alarm would follow.
            self._emit_failure("stopped" if hasattr(sys, "ps1") else "raised")

    def _recover(self) -> None:
        self._failed_in = None
        if not self._has_emitted_recovery:
            self._has_emitted_recovery = True
            self._emit_failure("recovered")

    def _emit_failure(self, outcome: str) -> None:
        self._emit("out_of_memory", self._failure | {"outcome": outcome, "count": self._failures})

    def _graphs(self) -> int:
        return sys.getrefcount(self._token) - self._idle_references

    def _recent_graphs(self) -> int:
        """Return how many graphs the latest steps have made, beyond one each."""
        steps = self._graph_steps
        while steps and steps[0] < self._sink.step - _RECENT_STEPS:
            steps.popleft()
        return max(len(steps) - _RECENT_STEPS - 1, 0)

    def _gpu(self) -> torch.device | None:
        weights = self._model_index.parameters.tensors()
        return next((w.device for w in weights if w is not None and w.is_cuda), None)

    def _emit(self, kind: str, data: dict[str, Any]) -> None:
        self._sink.add_fact(Fact(kind, self._sink.step, data))


def _running_in(trail: Sequence[str]) -> str:
    """Return the layer that backward is in, given the layers whose output gradients came last.

    A container shares its output, and so its autograd node, with its last layer. Its gradient
    comes just after that layer's, and the innermost of them is the answer.
    """
    where = ""
    for name in reversed(trail):
        if where and not name.startswith(f"{where}."):
            break
        where = name
    return where


def _listed(shapes: list[torch.Size]) -> list[list[int]]:
    return [list(shape) for shape in shapes[:_MAX_SHAPES]]
