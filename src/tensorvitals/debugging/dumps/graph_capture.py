"""Gives a dump its graph, by which its tensors lead to one another.

Tracing runs the forward again. Where the sandbox cannot fork, that could change the training, so it
waits until the run has ended.
"""

import time
from typing import Any

import torch
from torch import nn

from tensorvitals.core.interrupts import reraise_interrupt
from tensorvitals.core.records import Media
from tensorvitals.core.utils.console import say
from tensorvitals.debugging.tracing.graph_tracer import trace_calls
from tensorvitals.debugging.tracing.snapshot import Forward
from tensorvitals.debugging.tracing.step_buffer import Recall
from tensorvitals.pipeline.dispatcher import Journal

_MAX_CALLS = 32


class GraphTaker:
    def __init__(self, model: nn.Module, recall: Recall, journal: Journal) -> None:
        self._model, self._recall, self._journal = model, recall, journal
        self._calls: dict[str, Forward] = {}  # the first of each module that is called from outside
        self._step = 0

    def saw_call(self, layer: str, inputs: Any) -> None:
        if layer not in self._calls and "" not in self._calls and len(self._calls) < _MAX_CALLS:
            self._step = self._step if self._calls else self._journal.step
            [call] = self._recall.scene_of_validation(layer, inputs).forwards
            call.grad_enabled = torch.is_grad_enabled()
            self._calls[layer] = call

    def close(self) -> None:
        held, self._calls, journal = self._calls, {}, self._journal
        if not held:
            return
        try:
            nodes = trace_calls(self._model, [held[""]] if "" in held else list(held.values()))
        except ValueError as error:
            reraise_interrupt(error)
            say(f"The dump has no graph: {error}.")
            return
        graph = Media(self._step, time.time(), "graph", "graph", {"nodes": nodes}, journal.rank)
        journal.add_media(graph)
