"""Describes how the script calls the model without gradients, for `eval_mismatch` to judge."""

from typing import Any

import torch
from torch import Tensor

from tensorvitals import torch_internals
from tensorvitals.capture.listener import StepListener
from tensorvitals.capture.model_index import Layer, ModelIndex
from tensorvitals.capture.protocols import Sink
from tensorvitals.capture.step import Step
from tensorvitals.core.checks import VALIDATION
from tensorvitals.core.module_names import is_within
from tensorvitals.core.records import Fact
from tensorvitals.torch_internals.pytree import tensor_leaves

_INSPECTED_PASSES = 3
_MAX_COMPARED_CALLS = 256


class ValidationPasses(StepListener):
    """Emits a "validation" fact for each of the first few passes between two training steps.

    Attributes:
        count: How many passes have ended.
    """

    def __init__(self, model_index: ModelIndex, sink: Sink) -> None:
        self.count = 0
        self._model_index = model_index
        self._sink = sink
        self._first_input: Tensor | None = None
        self._pass: dict[str, Any] | None = None

    def on_eval_begin(self, step: Step, layer: Layer, inputs: Any) -> None:
        # Within a step, such a call makes targets or samples for the training itself.
        is_between_steps = step.ended or not step.begun
        if self.count >= _INSPECTED_PASSES or torch.is_grad_enabled() or not is_between_steps:
            return
        tensors = [t for t in tensor_leaves(inputs) if _is_dense(t)]
        given = max(tensors, key=Tensor.numel, default=None)
        with torch_internals.unobserved():
            if self._pass is None:
                self._first_input = given
                repeats = given is not None and _has_repeated_rows(given)
                self._pass = {"calls": 0, "repeats": repeats, "in_training": self._active(layer)}
            elif self._pass["calls"] < _MAX_COMPARED_CALLS and not self._pass["repeats"]:
                self._pass["repeats"] = _are_equal(given, self._first_input)
        self._pass["calls"] += 1
        if not layer.module.training:
            self._pass["in_training"] = []

    def on_step_end(self, step: Step) -> None:
        if self._pass is not None:
            self._sink.add_fact(Fact(VALIDATION, step.number, self._pass))
            self._pass = None
            self._first_input = None
            self.count += 1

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


def _is_dense(tensor: Tensor) -> bool:
    is_plain = type(tensor) is Tensor and not torch_internals.is_func_wrapper(tensor)
    return is_plain and tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_meta)


def _are_equal(one: Tensor | None, other: Tensor | None) -> bool:
    if one is None or other is None or (one.dtype, one.device) != (other.dtype, other.device):
        return False
    return torch.equal(one, other)


def _has_repeated_rows(batch: Tensor) -> bool:
    """Return whether the first row comes again, as when a batch is tiled to sample each row."""
    if batch.ndim < 2 or len(batch) < 2 or not batch[0].numel():
        return False
    sampled = batch.flatten(1)[:, :: max(1, batch[0].numel() // 256)]
    return bool((sampled[1:] == sampled[0]).all(1).any())
