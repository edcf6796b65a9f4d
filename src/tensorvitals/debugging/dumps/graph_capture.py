"""Traces the graph that links a dump's tensors to one another.

Tracing runs the forward again. Where the sandbox cannot fork, that could change the training, so
the trace waits until the run has ended.
"""

import time
from typing import Any

import torch
from torch import nn

from tensorvitals.core.interrupts import reraise_interrupt
from tensorvitals.core.records import Media
from tensorvitals.core.utils.console import info
from tensorvitals.debugging.tracing.graph_tracer import trace_calls
from tensorvitals.debugging.tracing.snapshot import ForwardCall
from tensorvitals.debugging.tracing.step_buffer import StepSnapshotBuffer
from tensorvitals.pipeline.dispatcher import RecordDispatcher

_MAX_CALLS = 32


class GraphCapture:
    """Keeps the model's first dumped call, and traces it when the run closes."""

    def __init__(
        self, model: nn.Module, step_buffer: StepSnapshotBuffer, dispatcher: RecordDispatcher
    ) -> None:
        self._model = model
        self._step_buffer = step_buffer
        self._dispatcher = dispatcher
        # The first call of each module that is called from outside the model.
        self._calls: dict[str, ForwardCall] = {}
        self._step = 0

    def model_called(self, layer: str, inputs: Any) -> None:
        if layer not in self._calls and "" not in self._calls and len(self._calls) < _MAX_CALLS:
            self._step = self._step if self._calls else self._dispatcher.step
            [call] = self._step_buffer.snapshot_of_validation(layer, inputs).forwards
            call.grad_enabled = torch.is_grad_enabled()
            self._calls[layer] = call

    def close(self) -> None:
        dispatcher = self._dispatcher
        held = self._calls
        self._calls = {}
        if not held:
            return
        try:
            nodes = trace_calls(self._model, [held[""]] if "" in held else list(held.values()))
        except ValueError as error:
            reraise_interrupt(error)
            info(f"The dump has no graph: {error}.")
            return
        graph = Media(self._step, time.time(), "graph", "graph", {"nodes": nodes}, dispatcher.rank)
        dispatcher.add_media(graph)
