"""Divides the training into steps, and turns what the hooks see into listener events."""

import functools
import threading
from typing import Any

import torch
from torch import nn

from tensorvitals import torch_internals
from tensorvitals.capture import parallel
from tensorvitals.capture.autograd.forward_nodes import ForwardNodeRanges
from tensorvitals.capture.backends import AsyncBackend, DeferredResult, Number, is_capturing
from tensorvitals.capture.config import WatchConfig
from tensorvitals.capture.eval_mode_calls import EvalModeCalls, PendingCall
from tensorvitals.capture.hooks.call_stack import (
    EVAL,
    IGNORE,
    PENDING,
    REPEAT,
    TRAIN,
    ModuleCallStack,
)
from tensorvitals.capture.hooks.optimizer import OptimizerHook, unwrap
from tensorvitals.capture.listener import Listeners
from tensorvitals.capture.model_index import Layer
from tensorvitals.capture.nonfinite.detector import NonFiniteDetector
from tensorvitals.capture.recorder import Recorder
from tensorvitals.capture.step import Step
from tensorvitals.capture.update_wait import UpdateWait
from tensorvitals.core.interrupts import run_to_completion
from tensorvitals.core.records import GRAD_SCALE
from tensorvitals.core.utils.console import warn
from tensorvitals.stats.moments import MomentsBatch

_BACKWARDS_BETWEEN_OPTIMIZER_CHECKS = 8


class StepMachine:
    """Decides where each step begins and ends, and emits the events of `StepListener`.

    The hooks call the public methods through `Recorder.run_guarded`, so only the user's own
    exceptions leave them. A query to a helper is guarded too where its failure must not stop the
    steps from being counted.
    """

    def __init__(
        self,
        config: WatchConfig,
        recorder: Recorder,
        listeners: Listeners,
        calls: ModuleCallStack,
        detector: NonFiniteDetector,
        checks_every_step: bool,
    ) -> None:
        self.recorder = recorder
        self.optimizers = [
            OptimizerHook(optimizer, label, config.model_index.parameters, self)
            for label, optimizer in config.labelled_optimizers()
        ]
        self.forward_nodes = ForwardNodeRanges(config.model_index.parameters)
        self._lock = threading.RLock()  # DataParallel calls the model from several threads
        self.eval_calls = EvalModeCalls(
            config.model_index.model, recorder, detector, listeners, self._lock
        )
        self.update_wait = UpdateWait(recorder, detector)
        self.user_errors: list[Exception] = []  # raised in hooks whose errors torch silences
        self._new_step = functools.partial(
            Step, every=config.settings.every, checks_every_step=checks_every_step
        )
        self.step = self._new_step(recorder.sink.step)
        self._model_index = config.model_index
        self._emit = listeners
        self._calls = calls
        self._detector = detector
        self._guarded = recorder.run_guarded
        self._fingerprints: tuple[Step, dict[int, int]] = self.step, {}  # of a few weights, by id
        self._has_begun = False
        self._backward_trains_model = False
        self._is_closed = False

    def forward_begins(self, layer: Layer, inputs: Any) -> str:
        """Classify an outermost call, and return the mode in which its layers are recorded."""
        self.raise_user_errors()
        if torch_internals.jit_tracer() or layer.computes_a_weight:
            return IGNORE
        if self.recorder.is_deferred and is_capturing():
            return IGNORE
        if not self._has_begun and parallel.is_inferring_shapes():
            return IGNORE
        if torch_internals.backward_id() != -1:
            return REPEAT if self.step.recorded else IGNORE
        if isinstance(backend := self.recorder.backend, AsyncBackend):
            backend.clear_summaries()
            backend.sync_if_overdue()
        # Reentrant checkpointing makes its first pass without gradients, inside a Function.
        if not torch.is_grad_enabled() and not (
            layer.module.training and torch_internals.is_inside_function()
        ):
            self._eval_begins(layer, inputs)
            return EVAL if self.step.recorded or self.step.reads_validation else IGNORE
        with self._lock:
            for optimizer in self.optimizers:
                self._guarded(optimizer.recover)
            self._confirm_as_training(self._guarded(self.eval_calls.trained_before, layer) or [])
            eval_calls = self.eval_calls
            must_wait = self._guarded(eval_calls.must_wait, self.step, layer, bool(self.optimizers))
            is_provisional = not layer.module.training and self._guarded(
                eval_calls.is_provisional, self.step, layer, inputs, len(self.optimizers)
            )
            if must_wait and not is_provisional:
                return self._pending_call_begins(layer, inputs)
            self._emit.on_call_begin(inputs)
            if layer.name in self.step.held and not self.step.called:  # those were validation
                self._emit.on_release_memory()
            is_first = self.step.ended
            self._count_forward(layer)
            self._calls.trains = True
            if is_provisional:
                self._calls.pending = self._guarded(
                    eval_calls.add_provisional, self.step, layer, inputs, is_first
                )
            self._emit.on_forward_begin(self.step, layer, inputs)
        return TRAIN if self.step.recorded else IGNORE

    def forward_ends(self, layer: Layer, inputs: Any, output: Any) -> None:
        calls = self._calls
        self._emit.on_call_end(output)
        if calls.trains:
            calls.trains = False
            if (pending := calls.pending) is not None:
                calls.pending = None
                self._guarded(self.eval_calls.provisional_ends, self.step, pending, output)
            self._emit.on_forward_end(self.step, output)
            return
        self._emit.on_pause_end()
        if (pending := calls.pending) is not None:
            calls.pending = None
            pending.ends(output)
            self._emit.on_pending_end(self.step, output)
        elif calls.mode is EVAL:
            self._emit.on_eval_end(self.step, layer, inputs)

    def backward_begins(self, roots: Any) -> None:
        self._backward_trains_model = False
        self.recorder.backward_trail.clear()
        reached = self.eval_calls.reached_by(roots, self.forward_nodes)
        if reached is None:
            self._emit.on_input_backward(self.step, roots)
        else:
            self._confirm_as_training(reached)
            # Between the optimizer's step and the next forward, a backward is another model's.
            if not (self.step.ended and self.step.called and len(self.optimizers) == 1):
                self._guarded(self._count_backward, roots)
        if not self._backward_trains_model:
            if not self._calls.trains:  # a cached loss may be computed inside the forward
                self._emit.on_pause_begin()
            self._emit.on_other_backward(self.step, roots)

    def backward_ends(self) -> None:
        if not self._backward_trains_model:
            self._emit.on_pause_end()
            return
        self.step.backwards += 1
        self._emit.on_backward_end(self.step)
        if not self.optimizers:
            self.gradients_ready(None)
        self._emit.after_backward(self.step)

    def update_begins(self, optimizer: OptimizerHook) -> None:
        if not optimizer.has_closure and (self.step.ended or not self.step.called):
            # No backward was seen since the last update, so the gradients were made another way.
            self._confirm_as_training(self.eval_calls.trained_by_update())
        step = self.step
        is_last = optimizer is self.optimizers[-1]
        begins_next_step = step.ended and (optimizer.has_closure or not step.called or is_last)
        if begins_next_step or not step.begun:
            self._emit.on_work_begin(begins_next_step, False, True)
        self._enter_step(begins_next_step)
        self._emit.before_update(self.step, optimizer)
        if not optimizer.has_closure:
            self.gradients_ready(optimizer)

    def gradients_ready(self, optimizer: OptimizerHook | None) -> None:
        is_last = optimizer is None or optimizer is self.optimizers[-1]
        self._emit.on_gradients_ready(self.step, optimizer, is_last)
        if isinstance(backend := self.recorder.backend, AsyncBackend):
            is_plain = self._emit.is_routine and not (self.step.may_be_stopped or backend.lags)
            if is_plain and optimizer is not None and optimizer.is_stepping():
                self.update_wait.gradients_ready(backend, optimizer)
            else:
                self.recorder.sync()
        self._emit.on_gradients_checked(self.step, optimizer)

    def update_ends(self, optimizer: OptimizerHook) -> None:
        self.step.ended |= optimizer is self.optimizers[-1]  # first, in case of an interrupt
        if isinstance(backend := self.recorder.backend, AsyncBackend):
            self.update_wait.update_ends(backend)
        if (was_skipped := self._guarded(self._was_skipped, optimizer)) is not None:
            self._emit.after_update(self.step, optimizer, was_skipped)
        self._finish_update(optimizer)

    def scaler_stepped(self, stepped: Any) -> None:
        """After an overflow a GradScaler does not step the optimizer, so no hook has fired."""
        for optimizer in self.optimizers:
            if optimizer.optimizer is unwrap(stepped):
                was_skipped = not optimizer.stepped
                optimizer.stepped = False
                if optimizer is self.optimizers[-1]:
                    self._guarded(self.recorder.log, GRAD_SCALE, self.recorder.scale)
                if was_skipped:
                    self.gradients_ready(optimizer)
                    self._finish_update(optimizer)

    def graph_stepped(self) -> None:
        """Count a step that a CUDA graph has run. It is never begun, since nothing saw it."""
        self._emit.on_work_begin(self.step.ended, False, False)
        if self.step.ended:
            run_to_completion(self._advance_from, self.step)
        self.step.ended = True
        if isinstance(backend := self.recorder.backend, AsyncBackend):
            backend.sync_without_waiting()

    def state_dict_called(self) -> None:
        self._calls.drop_stale_calls()
        self._emit.before_state_access()  # a signal handler may save in the middle of a forward
        if not self._calls.stack:
            self._emit.on_pause_begin()

    def ddp_forward_begins(self, ddp: nn.parallel.DistributedDataParallel) -> None:
        trains = torch.is_grad_enabled() and not self.eval_calls.modes.is_switched()
        if self.optimizers and trains and not self._calls.stack and ddp.will_sync_module_buffers():
            self._emit.on_buffer_sync(self.step.ended)

    def raise_user_errors(self) -> None:
        if self.user_errors:
            raise self.user_errors.pop()

    def close(self, error: BaseException | None) -> None:
        """End the last step. If this is interrupted, a second call finishes it."""
        if not self._is_closed:
            self._guarded(self._end_last_step, error)
            self._is_closed = True

    def _eval_begins(self, layer: Layer, inputs: Any) -> None:
        self._emit.on_call_begin(inputs)
        self._emit.on_pause_begin()
        self._emit.on_eval_begin(self.step, layer, inputs)

    def _pending_call_begins(self, layer: Layer, inputs: Any) -> str:
        """Treat the call as validation for now, but keep what a training step would need."""
        self._eval_begins(layer, inputs)
        step = self.step
        call = self.eval_calls.add(step, layer, inputs, bool(self.optimizers))
        self._calls.pending = call
        self._emit.on_pending_begin(step, call, inputs)
        return PENDING if step.recorded or step.next_is_recorded else IGNORE

    def _confirm_as_training(self, calls: list[PendingCall]) -> None:
        for call in calls:
            if not call.is_provisional:
                self.eval_calls.remove(call)  # or the step that ends would record it as validation
        for call in calls:
            if not call.is_provisional:
                self._count_forward(call.layer)
                self._emit.on_pending_confirmed(self.step, call)
            self.eval_calls.confirm(self.step, call)

    def _count_forward(self, layer: Layer) -> None:
        """Count a training forward in the open step, or begin the next step with it."""
        step = self.step
        if step.backwards % _BACKWARDS_BETWEEN_OPTIMIZER_CHECKS == 2 and not step.ended:
            self._guarded(self._check_optimizer_is_seen)
        begins_next_step = step.begins_next_step(layer.name, bool(self.optimizers))
        in_closure = any(optimizer.in_closure for optimizer in self.optimizers)
        self._emit.on_work_begin(begins_next_step, in_closure, True)
        if not begins_next_step and self._guarded(self._detector.is_overdue):
            self._emit.on_step_overdue(step)
        self._enter_step(begins_next_step)
        self.step.called.add(layer.name)

    def _count_backward(self, roots: Any) -> None:
        self._calls.drop_stale_calls()
        if (loss_nodes := self.forward_nodes.loss_nodes(roots)) is None:
            return
        self._backward_trains_model = True
        begins_next_step = self.step.ended and not self.step.called  # no hook sees the forwards
        if not self.step.called:
            self._emit.on_work_begin(begins_next_step, False, False)
        self._enter_step(begins_next_step)
        self.step.loss = None
        self._emit.before_backward(self.step, roots)
        self._emit.on_backward_begin(self.step, roots, loss_nodes)

    def _was_skipped(self, optimizer: OptimizerHook) -> Number:
        if self.step.is_skipped:
            return 1.0
        return self.recorder.backend.number(optimizer.was_skipped())

    def _finish_update(self, optimizer: OptimizerHook) -> None:
        self.step.ended |= optimizer is self.optimizers[-1]
        self._emit.on_update_end(self.step, optimizer)
        self._emit.on_update_checked(self.step)

    def _enter_step(self, previous_is_over: bool) -> None:
        """Move to the next step if the open one is over, and begin it if it has not begun."""
        if previous_is_over:
            for _ in range(self.step.iterations):
                run_to_completion(self._advance_from, self.step)
        step = self.step
        if not step.begun:
            step.begun = True
            self._has_begun = True
            self._emit.before_step(step)
            if step.number >= self._emit.due_at:
                self._emit.on_due_step(step)
            self._emit.on_step_begin(step)
            is_inspected = step.inspects_loss or self.recorder.details is not None
            is_dumped = self.recorder.dumper is not None
            self._set_routine(not (is_inspected or is_dumped or step.is_profiled))

    def _set_routine(self, is_routine: bool) -> None:
        """Switch the shortcuts of a routine step on or off. Off is always correct."""
        self._emit.is_routine = is_routine
        self.recorder.adds_directly = is_routine and not self.recorder.is_deferred

    def _advance_from(self, step: Step) -> None:
        """End `step` and open the next. This is the only place that counts steps."""
        if self.step is step and not self._is_closed:  # a signal handler may close the run
            self._end_step(step)
            self._set_routine(False)
            self.recorder.sink.advance(step.number + 1)
            self.step = self._new_step(step.number + 1)

    def _end_step(self, step: Step) -> None:
        """Emit the step's records. This runs twice if it is interrupted."""
        step.is_complete = step.ended or not self.optimizers
        self._emit.on_step_end(step)
        self.recorder.end_step(step.number)
        self._emit.after_step(step)

    def _end_last_step(self, error: BaseException | None) -> None:
        step = self.step
        step.is_last = True
        self._emit.before_close(step, error)
        if step.begun:
            self.recorder.sync()  # while the step can still be replayed
        self._end_step(step)
        self.recorder.sync(everything=True)

    def _check_optimizer_is_seen(self) -> None:
        """In a long step, test whether the weights change although the optimizer never steps."""
        if self.optimizers and not self.optimizers[-1].in_closure:
            trainable = (weight for weight in self.optimizers[-1].held() if weight.requires_grad)
            smallest = sorted(trainable, key=lambda weight: weight.numel())[:4]
            backend = self.recorder.backend
            read = backend.measure(tuple(smallest))
            backend.after_sync(self._compare_weights, self.step, list(map(id, smallest)), read)

    def _compare_weights(
        self, step: Step, ids: list[int], read: DeferredResult[MomentsBatch]
    ) -> None:
        batch = read()
        earlier_step, earlier = self._fingerprints
        now = {key: batch[index].fingerprint for index, key in enumerate(ids)}
        self._fingerprints = step, now
        if earlier_step is step and any(earlier.get(key, now[key]) != now[key] for key in now):
            self._give_up_on_optimizers(step)

    def _give_up_on_optimizers(self, step: Step) -> None:
        if not self.optimizers:
            return
        reason = "the weights are updated by something other than the optimizer given to watch()"
        merged = (
            f"step {step.number} merges the {step.backwards} iterations before this was noticed"
        )
        self.recorder.gap_reasons["", "update"] = f"{reason}; {merged}"
        warn(
            f"from step {step.number}, {reason}: a new optimizer, or a traced step. Each forward "
            "now counts as a step; updates are not recorded, and no step can be skipped. The "
            f"recorded {merged}."
        )
        while self.optimizers:
            self.optimizers.pop().remove()
