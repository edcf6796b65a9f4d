"""Attaches to a model and its optimizers, and keeps the step clock."""

import functools
import math
from collections.abc import Callable
from time import perf_counter
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from tensorvitals import torch_internals
from tensorvitals.capture import details, patches
from tensorvitals.capture.coverage import find_gaps
from tensorvitals.capture.inspector import Inspector
from tensorvitals.capture.inventory import Layer
from tensorvitals.capture.optimizers import OptimizerTap, unwrap
from tensorvitals.capture.plan import Plan
from tensorvitals.capture.recorder import Recorder
from tensorvitals.capture.sentry import Sentry
from tensorvitals.capture.sink import Sink
from tensorvitals.capture.state import StateReader
from tensorvitals.capture.taps import EVAL, IGNORE, REPEAT, TRAIN, Calls, Tap
from tensorvitals.capture.weight_gradients import WeightGradients
from tensorvitals.records import GRAD_SCALE, OBJECTIVE
from tensorvitals.stats.dense import plain

Method = TypeVar("Method", bound=Callable[..., None])


def _guarded(method: Method) -> Method:
    """Time a method that the training calls into, and keep its failures from ending the run."""

    @functools.wraps(method)
    def guarded(self: "Watcher", *args: Any) -> None:
        if self._closed:
            return
        started = perf_counter()
        try:
            method(self, *args)
        except Exception as error:
            self.recorder.survive(error)
        self.recorder.seconds += perf_counter() - started

    return cast(Method, guarded)


class _Step:
    """How far the open step has got."""

    def __init__(self, recorded: bool) -> None:
        self.recorded = recorded
        self.begun = False  # its weights have been read
        self.forwards = 0
        self.backwards = 0
        self.ended = False  # the next training forward begins another
        self.read_buffers = False


class Watcher:
    def __init__(self, plan: Plan, sink: Sink) -> None:
        self.settings, self._inventory, self._sink = plan.settings, plan.inventory, sink
        self.calls = Calls()
        self.recorder = Recorder(sink)
        self.sentry = Sentry(self.recorder)
        self._closed = False
        self._steps = self._recorded_steps = 0
        self._began_at = self._cost_reported_at = 0.0
        self._root_is_called = False
        self._scaled_loss: float | None = None
        self._step = _Step(sink.step % self.settings.every == 0)
        self._state = StateReader(plan, self.recorder, self.sentry)
        self._taps = [Tap(layer, self, plan.attributes_of(layer)) for layer in plan.hooked_layers()]
        self._optimizers = [
            OptimizerTap(optimizer, label, plan.inventory.parameters, self)
            for label, optimizer in plan.labelled_optimizers()
        ]
        self._gradients = WeightGradients(plan, self._optimizers, self.recorder, self.sentry)
        self.inspector = Inspector(plan, self._optimizers, self.recorder)
        patches.listen(self)
        sink.attach(self.recorder.ledger.rows, plan.describe())

    def close(self) -> None:
        self._finish()
        self.detach()

    def detach(self) -> None:
        self._closed = True
        patches.stop_listening(self)
        for tap in self._taps:
            tap.remove()
        for optimizer in self._optimizers:
            optimizer.remove()

    def forward_begins(self, layer: Layer) -> str:
        if torch_internals.jit_tracer():
            return IGNORE
        if torch_internals.backward_id() != -1:
            return REPEAT if self._step.recorded else IGNORE
        if not torch.is_grad_enabled():
            return EVAL if self._step.recorded else IGNORE
        # Once the model itself has been called, a call of a part of it is no step of its own.
        self._root_is_called |= not layer.name
        if self._step.ended and (self._optimizers or not layer.name or not self._root_is_called):
            self._turn()
        for tap in self._optimizers:
            tap.recover()
        self._begin()
        self._step.forwards += 1
        self._step.ended |= not self._optimizers
        self.sentry.micro_batch = self._step.backwards
        return TRAIN if self._step.recorded else IGNORE

    def forward_ends(self, mode: str) -> None:
        if mode is EVAL:
            self.sentry.eval_ends()

    @_guarded
    def backward_begins(self, roots: Any) -> None:
        self.calls.stack.clear()  # Ctrl-C in a forward runs no hook on the way out
        step = self._step
        if step.ended and not step.forwards:  # the forwards are out of our sight
            self._turn()
        elif step.ended and len(self._optimizers) == 1:
            return  # another model's
        self._begin()
        self.sentry.entered_in_backward = None
        loss = self._scaled_loss if self.recorder.is_scaled else _as_number(roots)
        if loss is not None:
            self._sink.add_metric(self._sink.step, OBJECTIVE, loss)
            if not math.isfinite(loss):
                self.sentry.saw_loss(loss)
        if self._step.recorded:
            self.inspector.backward_begins(roots, not self._step.backwards)

    @_guarded
    def backward_ends(self) -> None:
        step = self._step
        if step.ended and len(self._optimizers) == 1:
            return
        step.backwards += 1
        if step.recorded:
            self._gradients.read(self.recorder.scale)
            if not self._optimizers:
                self._gradients.enter(None)

    @_guarded
    def loss_scaled(self, scaler: torch.amp.GradScaler, loss: Any) -> None:
        self._scaled_loss = _as_number(loss)
        scale = torch_internals.loss_scale(scaler)
        self.recorder.is_scaled = True
        # A scale that has collapsed to zero leaves nothing to divide out.
        self.recorder.scale = (0.0 if scale is None else float(scale)) or 1.0

    @_guarded
    def scaler_stepped(self, scaler: torch.amp.GradScaler, optimizer: Any) -> None:
        for tap in self._optimizers:
            if tap.optimizer is unwrap(optimizer):
                if not tap.stepped:
                    self._gradients_ready(tap)
                    self._optimizer_done(tap)
                tap.stepped = False
                if tap is self._optimizers[-1]:
                    self._sink.add_metric(self._sink.step, GRAD_SCALE, self.recorder.scale)

    def scaler_updated(self) -> None:
        self.recorder.scale, self.recorder.is_scaled = 1.0, False

    @_guarded
    def update_begins(self, tap: OptimizerTap) -> None:
        step = self._step
        if step.ended and (tap.has_closure or not step.forwards or tap is self._optimizers[-1]):
            self._turn()
        self._begin()
        if not tap.has_closure:
            self._gradients_ready(tap)
        if self._step.recorded:
            self._state.before_update(tap.share())
            self.inspector.update_begins(tap)

    @_guarded
    def closure_ends(self, tap: OptimizerTap) -> None:
        if self._step.recorded and not self._gradients.are_read:
            self._gradients.read(1.0)

    @_guarded
    def update_ends(self, tap: OptimizerTap) -> None:
        if tap.has_closure:
            self._gradients.enter(tap)
        if not tap.was_skipped():
            if self._step.recorded:
                self._state.after_update(tap.share())
            self.sentry.weights_updated()
        self._optimizer_done(tap)

    def _gradients_ready(self, tap: OptimizerTap) -> None:
        if self._step.recorded and not self._gradients.are_read:  # set by hand, with no backward
            self._gradients.read(tap.gradient_scale())
        self._gradients.enter(tap)

    def _optimizer_done(self, tap: OptimizerTap) -> None:
        for name, rate in tap.learning_rates():
            self._sink.add_metric(self._sink.step, name, rate)
        if tap is self._optimizers[-1]:
            self._step.ended = True
            self._read_buffers()

    def _begin(self) -> None:
        step = self._step
        if step.begun:
            return
        step.begun = True
        self._steps += 1
        self._began_at = self._began_at or perf_counter()
        if step.recorded:
            if details.is_due(self._recorded_steps):
                self.recorder.details = details.Details()
            self._recorded_steps += 1
            self._state.read_weights()
            self.inspector.step_begins()

    def _read_buffers(self) -> None:
        if self._step.recorded and not self._step.read_buffers:
            self._step.read_buffers = True
            self._state.read_buffers()

    def _end_step(self) -> None:
        step = self._step
        if step.begun:
            self._read_buffers()
        self._gradients.step_ends()
        self.sentry.step_ends()
        if self.recorder.details is not None:
            self._report_coverage()
        self.recorder.hand_over()
        if perf_counter() - self._cost_reported_at > 1:
            self._report_cost()

    def _turn(self) -> None:
        try:
            self._end_step()
        finally:
            self._sink.advance()
            self._step = _Step(self._sink.step % self.settings.every == 0)

    @_guarded
    def _finish(self) -> None:
        if self._step.ended:
            self._state.read_weights(record=False)  # the last update has no next step to show it
        self._end_step()
        self._report_coverage()
        self._report_cost()

    def _report_cost(self) -> None:
        self._cost_reported_at = now = perf_counter()
        if self._steps:
            self._sink.add_cost(self._steps, now - self._began_at, self.recorder.seconds)

    def _report_coverage(self) -> None:
        gaps = find_gaps(
            self._inventory, self.settings, self._taps, self._optimizers, self.recorder.unread
        )
        self._sink.add_coverage(gaps)


def _as_number(roots: Any) -> float | None:
    """Return the value of the loss, if backward starts from one number."""
    if isinstance(roots, tuple | list) and len(roots) == 1:
        roots = roots[0]
    if type(roots) is not Tensor and isinstance(roots, Tensor):
        with torch_internals.unobserved():
            roots = plain(roots)
    is_number = isinstance(roots, Tensor) and roots.numel() == 1 and roots.is_floating_point()
    return float(roots.item()) if is_number else None
