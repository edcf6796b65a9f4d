"""Tracks the loss that backward starts from, and the scale that a GradScaler applies to it."""

from typing import Any

import torch
from torch import Tensor

from tensorvitals import torch_internals
from tensorvitals.capture.backends import Number, as_scale
from tensorvitals.capture.hooks.optimizer import OptimizerHook
from tensorvitals.capture.listener import StepListener
from tensorvitals.capture.recorder import Recorder
from tensorvitals.capture.step import Step
from tensorvitals.core.records import OBJECTIVE
from tensorvitals.stats.dense import plain


class LossTracker(StepListener):
    """Keeps `recorder.scale` and `step.loss` current, and logs the loss and learning rates."""

    def __init__(self, recorder: Recorder) -> None:
        self.scaler: torch.amp.GradScaler | None = None  # the latest to scale a loss
        self._recorder = recorder
        self._before_scaling: Number | None = None

    def scaled(self, scaler: torch.amp.GradScaler, loss: Any) -> None:
        recorder = self._recorder
        self.scaler = scaler
        scale = torch_internals.loss_scale(scaler)
        self._before_scaling = self._as_number(loss)
        number = 1.0 if scale is None else recorder.backend.number(scale)
        recorder.scale = number if recorder.is_deferred else as_scale(number)
        recorder.is_scaled = True

    def unscaled(self) -> None:
        self._recorder.scale = 1.0
        self._recorder.is_scaled = False

    def on_backward_begin(self, step: Step, roots: Any, loss_nodes: list[Any]) -> None:
        step.loss = self._before_scaling if self._recorder.is_scaled else self._as_number(roots)
        if step.loss is not None:
            self._recorder.log(OBJECTIVE, step.loss)

    def on_update_end(self, step: Step, optimizer: OptimizerHook) -> None:
        for name, rate in optimizer.learning_rates():
            self._recorder.log(name, self._recorder.backend.number(rate))

    def _as_number(self, roots: Any) -> Number | None:
        """Return the value of the loss, if backward starts from one number."""
        if isinstance(roots, tuple | list) and len(roots) == 1:
            roots = roots[0]
        if type(roots) is not Tensor and isinstance(roots, Tensor):
            with torch_internals.unobserved():
                roots = plain(roots)
        is_number = isinstance(roots, Tensor) and roots.numel() == 1 and roots.is_floating_point()
        return self._recorder.backend.number(roots, keep=False) if is_number else None
