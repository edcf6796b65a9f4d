"""Tells validation from training for calls made in eval mode with gradients enabled.

Such a call is validation that lacks `no_grad`, unless a backward follows from it. So what it
measures is held until its graph is used, or freed.
"""

import weakref
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.compiler import is_compiling

from tensorvitals.capture.autograd.walk import Node
from tensorvitals.capture.backends import TensorSummary
from tensorvitals.capture.histograms import HistogramCollector
from tensorvitals.capture.hooks.call_stack import TRAIN, summarize_inputs
from tensorvitals.capture.model_index import Layer
from tensorvitals.capture.nonfinite.detector import NonFiniteDetector
from tensorvitals.capture.recorder import Recorder
from tensorvitals.torch_internals import next_node_number, unobserved
from tensorvitals.torch_internals.dynamo import never_compiled
from tensorvitals.torch_internals.pytree import tensor_leaves


class TrainingModes:
    """Remembers the modes that the model trains in, so that most calls need not wait."""

    def __init__(self, model: nn.Module) -> None:
        self.has_trained = False
        self._model = model
        self._in_train_mode = {id(model): model} if model.training else {}
        self._trained_in_eval: set[str] = set()
        self._trained_since_update: dict[str, nn.Module] = {}  # in eval mode
        self._has_updated = False
        self._may_have_changed = False

    def may_be_validation(self, layer: Layer) -> bool:
        """Return whether a call with gradients enabled has to wait to be classified."""
        module = layer.module
        if module.training:
            self._in_train_mode[id(module)] = module
            self.has_trained = True
            return False
        if not self._has_updated and self._is_frozen_part(layer):
            self.saw_training_in_eval(layer)  # no backward would ever reach it
            return False
        if layer.name in self._trained_in_eval and not self.is_switched():
            return False
        self._may_have_changed = True
        return True

    def is_switched(self) -> bool:
        """Return whether a module that trains in train mode is now in eval mode."""
        return not all(module.training for module in list(self._in_train_mode.values()))

    def expects_training(self, layer: Layer) -> bool:
        return layer.name in self._trained_in_eval or not self.is_switched()

    def saw_training_in_eval(self, layer: Layer) -> None:
        self._trained_since_update[layer.name] = layer.module
        self._may_have_changed = True

    def update_begins(self) -> None:
        """Take the present modes as those of training. An attack has switched them back by now."""
        self._has_updated = True
        if self._may_have_changed:
            trained = self._trained_since_update.items()
            self._trained_in_eval.update(name for name, module in trained if not module.training)
            self._trained_since_update = {}
            self._in_train_mode = {id(m): m for m in self._model.modules() if m.training}
            self._may_have_changed = False

    def _is_frozen_part(self, layer: Layer) -> bool:
        if any(weight.requires_grad for weight in layer.module.parameters()):
            return False
        return any(module.training for module in self._model.modules())


class _HeldRow(NamedTuple):
    name: str
    signal: str
    slot: int
    summary: TensorSummary
    stack: list[Any] | None  # if the tensor may hold NaN or Inf
    copy: Tensor | None  # in a step that is dumped


class _GraphToken:
    """Only the autograd nodes of a call's outputs refer to this, so it dies with the graph."""


class PendingCall:
    """One outermost call that is not yet known to be training or validation."""

    def __init__(
        self,
        layer: Layer,
        recorder: Recorder,
        details: HistogramCollector | None,
        is_attribution: bool,
    ) -> None:
        self.layer = layer
        self.details = details  # its own histograms and unit activity
        self.is_attribution = is_attribution  # a backward would be for its input's gradient
        self.first_node = self.end_node = next_node_number()
        self._recorder = recorder
        self._rows: deque[_HeldRow] = deque()
        self._takes_gradients = False
        self._graph: weakref.ref[_GraphToken] | None = None

    def hold(
        self, name: str, signal: str, slot: int, tensor: Tensor, stack: list[Any] | None
    ) -> None:
        """Measure a tensor now, to be recorded later."""
        recorder = self._recorder
        summary = recorder.backend.summarize_again(tensor)
        if stack is not None and (recorder.is_deferred or summary.read().flags):
            stack = stack[:]
            for call in stack:  # its inputs would keep the graph alive
                summarize_inputs(call, recorder.backend.summarize)
        else:
            stack = None
        copy = None
        if recorder.dumper is not None:
            with unobserved():
                copy = tensor.detach().clone()
        if self.details is not None:
            self.details.add_histogram(recorder.series(name, signal, slot), tensor)
        self._rows.append(_HeldRow(name, signal, slot, summary, stack, copy))

    @never_compiled
    def gate(self, record: Callable[[Tensor | None], None], gradient: Tensor | None) -> None:
        """Pass a gradient on to `record`, if the call has turned out to be training."""
        if not is_compiling() and self._takes_gradients:
            record(gradient)

    def ends(self, output: Any) -> None:
        self.end_node = next_node_number()
        token = _GraphToken()
        for tensor in tensor_leaves(output):
            if tensor.grad_fn is not None:
                tensor.grad_fn.metadata[token] = None  # type: ignore[index]
        self._graph = weakref.ref(token)

    def is_dead(self) -> bool:
        """Return whether the call has ended and its graph is gone."""
        return self._graph is not None and self._graph() is None

    def is_marked_by(self, marks: set[object]) -> bool:
        return self._graph is not None and self._graph() in marks

    def enter(self, mode: str, is_recorded: bool, detector: NonFiniteDetector) -> None:
        """Record what was held, in the open step, as TRAIN or EVAL."""
        recorder = self._recorder
        details = self.details
        self.details = None
        self._takes_gradients = mode is TRAIN and is_recorded
        if not is_recorded:
            self._rows.clear()
            return
        while self._rows:  # one at a time, so that an interrupt does not cost them all
            row = self._rows.popleft()
            series = recorder.series(row.name, row.signal, row.slot, mode)
            recorder.after_sync(self._enter_row, series, row, detector)
            if row.copy is not None and recorder.dumper is not None:
                recorder.dumper.save(series, row.copy)
        if mode is TRAIN and details is not None and recorder.details is not None:
            recorder.after_sync(recorder.details.absorb, details)

    def _enter_row(self, series: int, row: _HeldRow, detector: NonFiniteDetector) -> None:
        batch = row.summary.read()
        self._recorder.merge([series], batch)
        if batch.flags and row.stack is not None:
            detector.saw_activation(series, row.summary, batch.flags, row.stack)


def calls_reached(calls: list[PendingCall], nodes: list[Node]) -> list[PendingCall]:
    """Return the calls that have an output among these autograd nodes."""
    marks = {mark for node in nodes for mark in node.metadata}
    return [call for call in calls if call.is_marked_by(marks)]
