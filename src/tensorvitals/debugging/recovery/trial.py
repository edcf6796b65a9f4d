"""Runs one step on a snapshot's weights, and hides them from the rest of the script."""

from typing import Any

import torch
from torch import nn
from torch.compiler import is_compiling

from tensorvitals.capture.hooks.hidden import HiddenHook
from tensorvitals.capture.listener import StepListener
from tensorvitals.capture.model_index import Layer
from tensorvitals.capture.step import Step
from tensorvitals.capture.watcher import Watcher
from tensorvitals.core.interrupts import run_to_completion
from tensorvitals.core.replay_flag import is_replaying
from tensorvitals.debugging.recovery.history import SavedStep
from tensorvitals.torch_internals.distributed import is_fsdp_unit
from tensorvitals.torch_internals.dynamo import never_compiled


class Trial(StepListener):
    """Gives the model a snapshot's weights only while a training forward or backward runs.

    Attributes:
        saved: The snapshot on which the open or the coming step runs. That step must be skipped.
    """

    def __init__(self, watcher: Watcher) -> None:
        self.saved: SavedStep | None = None
        self._watcher = watcher
        self._hooks: list[HiddenHook] = []
        self._is_swapped = False
        self._calls = 0  # since the last backward: the script may call the model's parts in turn
        self._calls_before_loss = 1
        self._loss_reads_weights = False

    def begin(self, saved: SavedStep) -> None:
        self.saved = saved
        # FSDP2 gathers a unit's weights in a hook that runs before the one that begins a step.
        for unit in self._fsdp_units():
            self._hooks.append(HiddenHook(unit, "_forward_pre_hooks", self._before_gather))
            self._hooks[-1].install(is_first=True)

    def end(self) -> None:
        self.hide()
        self.saved = None
        while self._hooks:
            self._hooks.pop().remove()

    def hide(self) -> None:
        """Give the model its own weights."""
        if self._is_swapped and self.saved is not None:
            run_to_completion(self.saved.snapshot.swap_weights, False)
            self._is_swapped = False

    def on_backward_end(self, step: Step) -> None:
        self.hide()

    def on_backward_error(self, roots: Any) -> None:
        self.hide()

    def on_eval_begin(self, step: Step, layer: Layer, inputs: Any) -> None:
        self.hide()

    def before_state_access(self) -> None:
        self.hide()

    def on_forward_begin(self, step: Step, layer: Layer, inputs: Any) -> None:
        self._calls += 1
        self._show()

    def on_forward_end(self, step: Step, output: Any) -> None:
        is_last = self._calls >= self._calls_before_loss and not self._loss_reads_weights
        if is_last or output is None:
            self.hide()

    def on_backward_begin(self, step: Step, roots: Any, loss_nodes: list[Any]) -> None:
        self._calls_before_loss = self._calls or self._calls_before_loss
        self._calls = 0
        inputs = (child for node in loss_nodes for child, _ in node.next_functions)
        self._loss_reads_weights = any(hasattr(child, "variable") for child in inputs)
        self._show()

    def _show(self) -> None:
        if self.saved is not None:
            self._is_swapped = True  # first, so that `hide` undoes an interrupted swap
            try:
                self.saved.snapshot.swap_weights(True)
            except BaseException:
                self.hide()
                raise

    def _fsdp_units(self) -> list[Any]:
        return list(filter(is_fsdp_unit, self._watcher.config.model_index.model.modules()))

    @never_compiled
    def _before_gather(self, unit: nn.Module, args: Any) -> None:
        if is_compiling() or is_replaying() or self._is_swapped:
            return
        if unit.training and torch.is_grad_enabled():
            self._watcher.recorder.run_guarded(self._show)
            for one in self._fsdp_units():  # a validation leaves some of them gathered
                self._watcher.recorder.run_guarded(one.reshard)
