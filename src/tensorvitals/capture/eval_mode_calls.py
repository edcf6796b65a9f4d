"""Tells validation from training for calls made in eval mode with gradients enabled.

Such a call is validation that lacks `no_grad`, unless a backward follows from it. It is therefore
"pending": its statistics are held until its autograd graph is either used or freed.

Where such calls are the usual way to train, a pending call is "provisional": it counts as a
training forward at once, so that the step is timed and can be replayed, and only its rows wait.
"""

import threading
import weakref
from collections import deque
from collections.abc import Callable
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.compiler import is_compiling

from tensorvitals.capture.autograd.forward_nodes import ForwardNodeRanges
from tensorvitals.capture.autograd.walk import walk
from tensorvitals.capture.backends import TensorSummary
from tensorvitals.capture.histograms import HistogramCollector
from tensorvitals.capture.hooks.call_stack import EVAL, TRAIN, summarize_inputs
from tensorvitals.capture.hooks.optimizer import OptimizerHook
from tensorvitals.capture.listener import Listeners, StepListener
from tensorvitals.capture.model_index import Layer
from tensorvitals.capture.nonfinite.detector import NonFiniteDetector
from tensorvitals.capture.recorder import Recorder
from tensorvitals.capture.step import Step
from tensorvitals.core.records import NAN
from tensorvitals.torch_internals import next_node_number, unobserved
from tensorvitals.torch_internals.dynamo import never_compiled
from tensorvitals.torch_internals.pytree import tensor_leaves

_MAX_NODES = 1_000_000  # autograd nodes that are searched for a pending call
_MAX_FROZEN_CALLS = 16  # that wait for the call which uses their outputs
_MAX_DEAD_CALLS = 16  # provisional ones that are kept, since a loss may use their inner layers
_MAY_INCLUDE_VALIDATION = (
    "it is trained in eval mode and was called repeatedly before a backward, so any validation "
    "without no_grad may be merged into its training rows"
)
_GRADIENTS_MISSED = "left out of a step whose forward, in eval mode, was taken for validation"


class TrainingModes(StepListener):
    """Remembers which modules train in which mode, so that most calls need not be pending."""

    def __init__(self, model: nn.Module) -> None:
        self.has_trained = False
        self.every_call_trains = not any(module.training for module in model.modules())
        self._model = model
        self._in_train_mode = {id(model): model} if model.training else {}
        self._trained_in_eval: set[str] = set()
        self._trained_since_update: dict[str, nn.Module] = {}  # in eval mode
        self._has_updated = False
        self._may_have_changed = False

    def may_be_validation(self, layer: Layer, has_optimizer: bool) -> bool:
        """Return whether a call with gradients enabled has to wait to be classified."""
        module = layer.module
        if module.training:
            self._in_train_mode[id(module)] = module
            self.has_trained = True
            return False
        if self.every_call_trains and not (has_optimizer or self.has_trained):
            self.saw_training_in_eval(layer)  # there may never be a backward to wait for
            return False
        if not self._has_updated and self._is_frozen_submodule(layer):
            self.saw_training_in_eval(layer)  # no backward would ever reach it
            return False
        if layer.name in self._trained_in_eval and not self.is_switched():
            return False
        self._may_have_changed = True
        return True

    def is_switched(self) -> bool:
        """Return whether a module that trains in train mode is now in eval mode."""
        return not all(module.training for module in list(self._in_train_mode.values()))

    def trains_wholly_in_eval(self, layer: Layer) -> bool:
        return layer.name in self._trained_in_eval and not self._in_train_mode

    def snapshot(self) -> list[bool]:
        return [module.training for module in self._model.modules()]

    def expects_training(self, layer: Layer) -> bool:
        return layer.name in self._trained_in_eval or not self.is_switched()

    def saw_training_in_eval(self, layer: Layer) -> None:
        self._trained_since_update[layer.name] = layer.module
        self._may_have_changed = True

    def on_pending_confirmed(self, step: Step, call: "PendingCall") -> None:
        self.saw_training_in_eval(call.layer)

    def on_gradients_ready(
        self, step: Step, optimizer: OptimizerHook | None, is_last: bool
    ) -> None:
        """Take the current modes as those of training.

        An adversarial attack, which runs in eval mode, has switched them back by now.
        """
        if not is_last:
            return
        self._has_updated = True
        if self._may_have_changed:
            trained = self._trained_since_update.items()
            self._trained_in_eval.update(name for name, module in trained if not module.training)
            self._trained_since_update = {}
            self._in_train_mode = {id(m): m for m in self._model.modules() if m.training}
            self._may_have_changed = False

    def _is_frozen_submodule(self, layer: Layer) -> bool:
        return _is_frozen(layer) and any(self.snapshot())


def _is_frozen(layer: Layer) -> bool:
    return not any(weight.requires_grad for weight in layer.module.parameters())


def _comes_from_another_model(inputs: Any, model: nn.Module) -> bool:
    """Return whether the inputs depend on several outside parameters. One may be a perturbation."""
    nodes = walk([t.grad_fn for t in tensor_leaves(inputs) if t.grad_fn], _MAX_NODES)
    leaves = (getattr(node, "variable", None) for node in nodes)
    own = set(map(id, model.parameters()))
    outside = (leaf for leaf in leaves if isinstance(leaf, nn.Parameter) and id(leaf) not in own)
    return len(list(islice(outside, 2))) == 2


class _HeldRow(NamedTuple):
    """The statistics of one tensor of a pending call."""

    name: str
    signal: str
    slot: int
    summary: TensorSummary
    stack: list[Any] | None  # if the tensor may hold NaN or Inf
    copy: Tensor | None  # in a step that is dumped


class _GraphToken:
    """An object that only a call's output nodes refer to, so that it is freed with the graph."""


class PendingCall:
    """One outermost call that is not yet known to be training or validation."""

    def __init__(self, layer: Layer, recorder: Recorder) -> None:
        self.layer = layer
        self.details: HistogramCollector | None = None  # its own histograms and unit activity
        self.is_held = False  # whether its inputs are kept for a replay
        self.is_attribution = False  # whether a backward would be for its input's gradient
        self.is_critic = False  # whether a backward would train the model that made its input
        self.is_provisional = False
        self.begins_step = False  # if it is provisional
        self.on_gradient: Callable[[PendingCall], None] | None = None  # until it is recorded
        self.had_backward = False  # one that was taken for attribution, or that no patch sees
        self.detects_backward = False  # whether to notice `torch.autograd.grad`
        self.frozen_calls: list[PendingCall] = []  # those just before it, which share its outcome
        self.is_waiting = False  # whether it has no graph, and waits for the next call's
        self.first_node = next_node_number()
        self.end_node = self.first_node
        self.on_record: deque[Callable[[str], None]] = deque()  # each gets the mode, once known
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
        if is_compiling():
            return
        if self.on_gradient is not None:
            self._recorder.run_guarded(self.on_gradient, self)
        if self._takes_gradients:
            record(gradient)

    def ends(self, output: Any) -> None:
        self.end_node = next_node_number()
        token = _GraphToken()
        for tensor in tensor_leaves(output):
            if tensor.grad_fn is not None:
                tensor.grad_fn.metadata[token] = None  # type: ignore[index]
                if self.detects_backward:
                    tensor.grad_fn.register_prehook(self._note_backward)
        for call in (self, *self.frozen_calls):
            call._graph = weakref.ref(token)
        for call in self.frozen_calls:
            call.is_waiting = False
            call.is_attribution = self.is_attribution

    def _note_backward(self, gradients: Any) -> None:
        self.had_backward = True

    def has_nan(self) -> bool:
        """Return whether a NaN was seen. With deferred reads, call this only after a sync."""
        return any(row.stack is not None and row.summary.read().flags & NAN for row in self._rows)

    def is_dead(self) -> bool:
        """Return whether the call has ended and its graph is gone."""
        return not self.is_waiting and self._graph is not None and self._graph() is None

    def is_marked_by(self, marks: set[object]) -> bool:
        return self._graph is not None and self._graph() in marks

    def record(self, mode: str, is_recorded: bool, detector: NonFiniteDetector) -> None:
        """Record what was held, in the open step, as TRAIN or EVAL."""
        recorder = self._recorder
        details = self.details
        self.details = None
        self.on_gradient = None
        self._takes_gradients = mode is TRAIN and is_recorded
        if not is_recorded:
            self._rows.clear()
            self.on_record.clear()
            return
        while self.on_record:
            self.on_record.popleft()(mode)
        while self._rows:  # one at a time, so that an interrupt does not cost them all
            row = self._rows.popleft()
            series = recorder.series(row.name, row.signal, row.slot, mode)
            recorder.after_sync(self._record_row, series, row, detector)
            if row.copy is not None and recorder.dumper is not None:
                recorder.run_guarded(recorder.dumper.save, series, row.copy)
        if mode is TRAIN and details is not None and recorder.details is not None:
            recorder.after_sync(recorder.details.absorb, details)

    def _record_row(self, series: int, row: _HeldRow, detector: NonFiniteDetector) -> None:
        batch = row.summary.read()
        self._recorder.merge([series], batch)
        if batch.flags and row.stack is not None:
            detector.saw_activation(series, row.summary, batch.flags, row.stack)


class EvalModeCalls(StepListener):
    """Keeps the pending calls, and records as validation those that no backward reaches."""

    def __init__(
        self,
        model: nn.Module,
        recorder: Recorder,
        detector: NonFiniteDetector,
        listeners: Listeners,
        lock: "threading.RLock",
    ) -> None:
        self.modes = TrainingModes(model)
        self._model = model
        self._emit = listeners
        self._recorder = recorder
        self._detector = detector
        self._lock = lock
        self._pending: list[PendingCall] = []
        self._modes_of_waiting: list[bool] = []
        self._trained_with_input_grad: set[str] = set()
        self._critics: set[str] = set()  # the layers through which another model was trained
        self._has_confirmed = False  # a provisional call, in this step
        self._has_dismissed = False  # one, in this run

    def trained_before(self, layer: Layer) -> list[PendingCall]:
        """Return the pending calls that are known to be training when `layer` is called."""
        if not self._pending:
            return []
        waiting = self._waiting()
        is_switched = bool(waiting) and self.modes.snapshot() != self._modes_of_waiting
        for call in waiting if is_switched else waiting[:-_MAX_FROZEN_CALLS]:
            call.is_waiting = False
        if layer.module.training:
            return self._waiting()
        trained = [call for call in self._pending if call.detects_backward and call.had_backward]
        self.modes.every_call_trains |= bool(trained)
        return trained

    def must_wait(self, step: Step, layer: Layer, has_optimizer: bool) -> bool:
        """Return whether a call with gradients enabled is to be pending."""
        if self._pending:
            self._recorder.run_guarded(self._record_as_validation, step, True)
        return self.modes.may_be_validation(layer, has_optimizer)

    def is_provisional(self, step: Step, layer: Layer, inputs: Any, optimizers: int) -> bool:
        """Return whether a call in eval mode is like those that were training before."""
        is_critic = optimizers == 1 and layer.name in self._critics
        if is_critic and _comes_from_another_model(inputs, self._model):
            return True
        if not (optimizers and self.modes.trains_wholly_in_eval(layer)):
            return False
        # A part's backward may follow the step's last update, as a generator's does.
        may_outlast_step = optimizers > 1 and bool(layer.name)
        is_repeated = layer.name in step.called and not (step.backwards or step.ended)
        if is_repeated and (may_outlast_step or _is_frozen(layer)):
            self._recorder.gap_reasons[layer.name, "output"] = _MAY_INCLUDE_VALIDATION
        return not may_outlast_step

    def add_provisional(self, step: Step, layer: Layer, inputs: Any, is_first: bool) -> PendingCall:
        """Hold the rows of a forward that has been counted in `step`, perhaps as its first."""
        call = PendingCall(layer, self._recorder)
        call.is_provisional = True
        call.begins_step = is_first
        call.on_gradient = partial(self._confirm_provisional, step)
        if self._recorder.details is not None:
            call.details = HistogramCollector(self._recorder.backend)
        self._append(call, any(tensor.requires_grad for tensor in tensor_leaves(inputs)))
        return call

    def provisional_ends(self, step: Step, call: PendingCall, output: Any) -> None:
        """Take the call for training at once if no backward could show it, or none may come."""
        call.ends(output)
        # A loop that checks its loss skips the backward after a NaN.
        checks_nan = not (self._has_dismissed or self._recorder.is_deferred)
        if call.is_dead() or (checks_nan and call.has_nan()):
            self._confirm_provisional(step, call)

    def add(self, step: Step, layer: Layer, inputs: Any, has_optimizer: bool) -> PendingCall:
        recorder = self._recorder
        call = PendingCall(layer, recorder)
        if not step.begins_next_step(layer.name, has_optimizer):
            if recorder.details is not None or (not step.begun and recorder.histograms_are_due()):
                call.details = HistogramCollector(recorder.backend)
            if not step.begun or self.modes.expects_training(layer):
                step.held.add(layer.name)
                call.is_held = True
        needs_input_grad = any(tensor.requires_grad for tensor in tensor_leaves(inputs))
        call.detects_backward = not (has_optimizer or self.modes.has_trained or needs_input_grad)
        call.is_attribution = (
            (has_optimizer or self.modes.has_trained)  # else nothing would correct a wrong guess
            and self.modes.is_switched()
            and needs_input_grad
            and layer.name not in self._trained_with_input_grad
        )
        if call.is_attribution and _comes_from_another_model(inputs, self._model):
            call.is_attribution = False
            call.is_critic = True
        self._append(call, needs_input_grad)
        return call

    def _confirm_those_with_nan(self, step: Step) -> None:
        """Make the check of `provisional_ends` on a device, at the cost of one more wait."""
        calls = [call for call in self._pending if call.is_provisional]
        if calls and self._recorder.is_deferred and not self._has_dismissed:
            self._recorder.sync(everything=True)
            for call in filter(PendingCall.has_nan, calls):
                self._confirm_provisional(step, call)

    def _append(self, call: PendingCall, needs_input_grad: bool) -> None:
        if call.layer.name and not needs_input_grad and _is_frozen(call.layer):
            call.is_waiting = True
            self._modes_of_waiting = self.modes.snapshot()
        else:
            call.frozen_calls = self._waiting()
        self._pending.append(call)

    def remove(self, call: PendingCall) -> None:
        self._pending = [other for other in self._pending if other is not call]

    def confirm(self, step: Step, call: PendingCall) -> None:
        """Record a call as training."""
        self.remove(call)
        self._has_confirmed |= call.is_provisional
        if call.is_critic:
            self._critics.add(call.layer.name)
        call.record(TRAIN, step.recorded, self._detector)

    def _confirm_provisional(self, step: Step, call: PendingCall) -> None:
        with self._lock:
            for one in (*call.frozen_calls, call):
                if one.is_provisional and one in self._pending:
                    self.confirm(step, one)

    def reached_by(self, roots: Any, training: ForwardNodeRanges) -> list[PendingCall] | None:
        """Return the calls that a backward trains, or None if it only serves an input."""
        if not self._pending:
            return []
        nodes = []
        marks: set[object] = set()
        for node in walk([t.grad_fn for t in tensor_leaves(roots) if t.grad_fn], _MAX_NODES):
            nodes.append(node)
            if metadata := node.metadata:
                marks.update(metadata)
                if all(call.is_provisional and call.is_marked_by(marks) for call in self._pending):
                    break
        reached = [call for call in self._pending if call.is_marked_by(marks)]
        is_attribution = bool(reached) and all(call.is_attribution for call in reached)
        if not is_attribution or training.contains_any(nodes):
            return reached
        for call in reached:
            call.had_backward = True
        return None

    def trained_by_update(self) -> list[PendingCall]:
        """Return the calls that made the gradients of an update which had no training forward."""
        calls = [c for c in self._pending if c.had_backward or not c.layer.module.training]
        self._trained_with_input_grad.update(c.layer.name for c in calls if c.had_backward)
        if calls:
            self._recorder.gap_reasons["", "output_grad"] = _GRADIENTS_MISSED
        return calls

    def _waiting(self) -> list[PendingCall]:
        return [call for call in self._pending if call.is_waiting]

    def on_gradients_ready(
        self, step: Step, optimizer: OptimizerHook | None, is_last: bool
    ) -> None:
        if not (is_last and self._pending):
            return
        if not (step.backwards or self._has_confirmed):  # the gradients were made another way
            for call in self._pending[:]:
                self._confirm_provisional(step, call)
        self._recorder.run_guarded(self._record_as_validation, step, False)
        self._pending = []

    def before_close(self, step: Step, error: BaseException | None) -> None:
        if any(call.is_provisional for call in self._pending):  # before the step's time is emitted
            self._record_as_validation(step, False)

    def on_step_end(self, step: Step) -> None:
        self._has_confirmed = False
        if self._pending:
            self._record_as_validation(step, False)

    def _record_as_validation(self, step: Step, only_dead: bool) -> None:
        """A call whose graph is alive stays pending, since it may yet be trained on."""
        with self._lock:
            if not only_dead:
                self._confirm_those_with_nan(step)
            recent = [call for call in self._pending[-_MAX_DEAD_CALLS:] if call.is_provisional]
            dead = [call for call in self._pending if call.is_dead() and call not in recent]
            for call in dead if only_dead else self._pending:
                call.is_waiting = False
                call.record(EVAL, step.recorded, self._detector)
                self._recorder.after_sync(self._detector.check_eval_call, None, True)
                self._has_dismissed |= call.is_provisional
                if call.begins_step:
                    call.begins_step = False
                    self._emit.on_step_began_early(step)
            kept = recent if only_dead else []
            self._pending = [call for call in self._pending if call in kept or not call.is_dead()]
