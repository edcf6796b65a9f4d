"""Fills `Step.supervision` in the steps whose loss is inspected."""

from typing import Any

from torch import Tensor, nn

from tensorvitals.capture.backends import Number, as_scale
from tensorvitals.capture.eval_mode_calls import PendingCall
from tensorvitals.capture.hooks.call_stack import TRAIN, ModuleCallStack
from tensorvitals.capture.listener import StepListener
from tensorvitals.capture.model_index import Layer, ModelIndex
from tensorvitals.capture.recorder import Recorder
from tensorvitals.capture.step import Step
from tensorvitals.capture.supervision.assembly import from_labels, from_terms
from tensorvitals.capture.supervision.batch import find_labels
from tensorvitals.capture.supervision.call_labels import LabelPairing
from tensorvitals.capture.supervision.calls import InspectedCall
from tensorvitals.capture.supervision.heads import HeadFinder
from tensorvitals.capture.supervision.loss_terms import LossTerm, find_terms, has_terms
from tensorvitals.torch_internals import next_node_number, unobserved
from tensorvitals.torch_internals.pytree import tensor_leaves

_FIRST_STEPS = 5  # recorded steps
_MAX_CALLS = 64  # that wait for one backward


class SupervisionListener(StepListener):
    """Reads the targets of every micro-batch from the loss's autograd graph, or from `labels`.

    The first recorded steps are inspected, then those with details, and any step in which a
    listener sets `inspects_loss`.
    """

    only_inspects = True

    def __init__(self, model_index: ModelIndex, recorder: Recorder, calls: ModuleCallStack) -> None:
        self._heads = HeadFinder(model_index)
        self._recorder = recorder
        self._stack = calls
        self._is_on = False
        self._forwards = 0
        self._calls: list[InspectedCall] = []
        self._labels: Tensor | None = None  # of the running call
        self._pairings: list[tuple[InspectedCall, LabelPairing]] = []
        self._terms: list[LossTerm] = []
        self._had_backward = False

    def on_step_begin(self, step: Step) -> None:
        recorder = self._recorder
        is_due = recorder.recorded_steps <= _FIRST_STEPS or recorder.details is not None
        step.inspects_loss |= step.recorded and is_due
        self._is_on = step.inspects_loss
        self._forwards = 0

    def on_forward_begin(self, step: Step, layer: Layer, inputs: Any) -> None:
        if self._is_on and (call := self._add_call(next_node_number())):
            labels = find_labels(call.read_arguments(layer.module, inputs))
            self._labels = None if labels is None else labels.tensor

    def on_pending_confirmed(self, step: Step, call: PendingCall) -> None:
        if self._is_on:
            self._add_call(call.first_node)

    def wants_module(self, layer: Layer) -> bool:
        return isinstance(layer.module, nn.Embedding)

    def on_module_call(self, step: Step, layer: Layer, inputs: Any, output: Any) -> None:
        if self._is_on and self._calls and self._stack.mode is TRAIN and inputs[0]:
            assert isinstance(layer.module, nn.Embedding)
            self._calls[-1].read_embedded(layer.module, inputs[0][0])

    def on_forward_end(self, step: Step, output: Any) -> None:
        if (labels := self._labels) is None:
            return
        self._labels = None
        losses = [t.grad_fn for t in tensor_leaves(output) if not t.ndim and t.grad_fn is not None]
        if losses and not labels.is_floating_point() and not has_terms(losses):
            pairing = LabelPairing(labels, output, self._recorder.backend)
            self._pairings.append((self._calls[-1], pairing))

    def on_backward_begin(self, step: Step, roots: Any, loss_nodes: list[Any]) -> None:
        if self._is_on:
            self._unhook()
            nodes = [root.grad_fn for root in tensor_leaves(roots) if root.grad_fn is not None]
            self._terms = find_terms(nodes, self._heads, self._recorder)

    def on_backward_end(self, step: Step) -> None:
        if not self._is_on:
            return
        found = self._terms, list(self._calls), self._pairings
        self._unhook()
        self._pairings = []
        self._had_backward = True
        self._recorder.after_sync(self._assemble, step, *found, self._recorder.scale)

    def on_step_end(self, step: Step) -> None:
        if self._is_on:
            self._is_on = False
            self._unhook()
            self._calls = []
            self._pairings = []

    def _add_call(self, first_node: int) -> InspectedCall | None:
        if self._had_backward:  # a new micro-batch
            self._had_backward = False
            self._calls = []
        self._forwards += 1
        if len(self._calls) >= _MAX_CALLS:
            return None
        self._calls.append(InspectedCall(self._forwards - 1, first_node, self._recorder.backend))
        return self._calls[-1]

    def _unhook(self) -> None:
        for term in self._terms:
            term.unhook()
        self._terms = []

    def _assemble(
        self,
        step: Step,
        terms: list[LossTerm],
        calls: list[InspectedCall],
        pairings: list[tuple[InspectedCall, LabelPairing]],
        loss_scale: Number,
    ) -> None:
        with unobserved():
            found = from_terms(terms, calls, as_scale(loss_scale))
            seen = {supervision.call for supervision in found}
            hidden = (from_labels(*pairing) for pairing in pairings if pairing[0].index not in seen)
            step.supervision += [*found, *filter(None, hidden)]
