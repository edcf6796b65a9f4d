"""Describes how the script calls the model without gradients, for `eval_mismatch` to judge."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tensorvitals import torch_internals
from tensorvitals.capture.backends import DeferredResult
from tensorvitals.capture.listener import StepListener
from tensorvitals.capture.model_index import Layer, ModelIndex
from tensorvitals.capture.recorder import Recorder
from tensorvitals.capture.step import Step
from tensorvitals.core.checks import VALIDATION
from tensorvitals.core.module_names import is_within
from tensorvitals.core.records import Fact
from tensorvitals.torch_internals.pytree import tensor_leaves

_INSPECTED_PASSES = 3
_MAX_COMPARED_CALLS = 128
_MAX_ROWS = 128
_VALUES_OF_A_ROW = 64


class ValidationPasses(StepListener):
    """Emits a "validation" fact for each of the first few passes between two training steps.

    Attributes:
        count: How many passes have ended.
    """

    def __init__(self, model_index: ModelIndex, recorder: Recorder) -> None:
        self.count = 0
        self._model_index = model_index
        self._recorder = recorder
        self._in_training: list[str] | None = None  # None between passes
        self._batches: list[DeferredResult[NDArray[Any]]] = []

    def on_eval_begin(self, step: Step, layer: Layer, inputs: Any) -> None:
        # Within a step, such a call makes targets or samples for the training itself.
        is_between_steps = step.ended or not step.begun
        if self.count >= _INSPECTED_PASSES or torch.is_grad_enabled() or not is_between_steps:
            return
        if not layer.module.training:
            self._in_training = []
        elif self._in_training is None:
            self._in_training = self._active(layer)
        tensors = [t for t in tensor_leaves(inputs) if _is_readable(t)]
        if tensors and len(self._batches) < _MAX_COMPARED_CALLS:
            with torch_internals.unobserved():
                rows = torch.atleast_2d(max(tensors, key=Tensor.numel))[:_MAX_ROWS].flatten(1)
                sample = rows[:, :: max(1, rows.size(1) // _VALUES_OF_A_ROW)]
            self._batches.append(self._recorder.backend.array(sample))

    def on_step_end(self, step: Step) -> None:
        if self._in_training is not None:
            self._recorder.after_sync(self._emit, step.number, self._in_training, self._batches)
            self._in_training = None
            self._batches = []
            self.count += 1

    def _emit(
        self, step: int, in_training: list[str], batches: list[DeferredResult[NDArray[Any]]]
    ) -> None:
        data = {"repeats": _has_repeats([read() for read in batches]), "in_training": in_training}
        self._recorder.sink.add_fact(Fact(VALIDATION, step, data))

    def _active(self, called: Layer) -> list[str]:
        """Return the first few dropouts and batch norms that are in training mode."""
        return [
            layer.name
            for layer in self._model_index.layers
            if is_within(layer.name, called.name)
            and layer.module.training
            and _depends_on_mode(layer.module)
        ][:8]


def _depends_on_mode(module: torch.nn.Module) -> bool:
    is_dropout = type(module).__module__ == torch.nn.Dropout.__module__ and bool(module.p)
    return is_dropout or bool(vars(module).get("track_running_stats"))


def _is_readable(tensor: Tensor) -> bool:
    is_plain = type(tensor) is Tensor and not torch_internals.is_func_wrapper(tensor)
    if not is_plain or tensor.layout != torch.strided or tensor.is_nested or tensor.is_meta:
        return False
    return tensor.numel() > 0 and not (tensor.is_complex() or tensor.is_quantized)


def _has_repeats(batches: list[NDArray[Any]]) -> bool:
    """Return whether the first batch comes again, or its first row does, as if it were tiled."""
    if not batches:
        return False
    first, *later = batches
    is_tiled = bool((first[1:] == first[0]).all(1).any())
    return is_tiled or any(np.array_equal(batch, first) for batch in later)
