"""Checks the output of the validation calls that the budget does not read, for NaN."""

from typing import Any

import torch

from tensorvitals.capture.listener import StepListener
from tensorvitals.capture.model_index import Layer
from tensorvitals.capture.nonfinite.detector import NonFiniteDetector
from tensorvitals.capture.recorder import Recorder
from tensorvitals.capture.step import Step
from tensorvitals.torch_internals.pytree import tensor_leaves


class UnreadValidation(StepListener):
    """Measures the first output of each unread call without gradients. It records no row."""

    def __init__(self, recorder: Recorder, detector: NonFiniteDetector) -> None:
        self._recorder = recorder
        self._detector = detector
        self._running: tuple[str, Any] | None = None  # the layer's name and inputs

    def on_call_begin(self, inputs: Any) -> None:
        self._running = None  # Ctrl-C in a forward runs no hook

    def on_eval_begin(self, step: Step, layer: Layer, inputs: Any) -> None:
        if layer.selected and not (
            step.recorded or step.reads_validation or torch.is_grad_enabled()
        ):
            self._running = layer.name, inputs

    def on_call_end(self, output: Any) -> None:
        if (running := self._running) is None:
            return
        self._running = None
        name, inputs = running
        for tensor in tensor_leaves(output)[:1]:
            is_input = any(tensor is given for given in tensor_leaves(inputs))
            if tensor.is_floating_point() and not is_input:
                summary = self._recorder.backend.summarize(tensor)
                self._recorder.after_sync(self._detector.check_unread_eval_call, name, summary)
