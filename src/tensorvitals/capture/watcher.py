"""Attaches to a model and its optimizers, and runs each stage of a step in its turn."""

import functools
import threading
from collections.abc import Callable
from time import perf_counter
from types import FrameType
from typing import Any, TypeVar, cast

import torch
from torch import nn

from tensorvitals import torch_internals
from tensorvitals.capture import histograms, parallel
from tensorvitals.capture.autograd.forward_nodes import ForwardNodeRanges
from tensorvitals.capture.autograd.walk import walk
from tensorvitals.capture.backends import AsyncBackend, for_ops, is_remote
from tensorvitals.capture.config import WatchConfig
from tensorvitals.capture.coverage import COMPILED, find_gaps
from tensorvitals.capture.eval_mode_calls import PendingCall, TrainingModes, calls_reached
from tensorvitals.capture.guard import guarded, method_names
from tensorvitals.capture.hooks import hidden as hiding
from tensorvitals.capture.hooks import torch_patches
from tensorvitals.capture.hooks.call_stack import (
    EVAL,
    IGNORE,
    PENDING,
    REPEAT,
    TRAIN,
    ModuleCallStack,
)
from tensorvitals.capture.hooks.compiled_module import CompiledCalls
from tensorvitals.capture.hooks.model_tracker import ModelTracker
from tensorvitals.capture.hooks.optimizer import OptimizerHook, unwrap
from tensorvitals.capture.hooks.torch_patches import is_capturing
from tensorvitals.capture.loss_scale import LossTracker
from tensorvitals.capture.memory.tracker import MemoryTracker
from tensorvitals.capture.model_facts import ModelFactCollector
from tensorvitals.capture.model_index import Layer
from tensorvitals.capture.nonfinite.detector import NonFiniteDetector
from tensorvitals.capture.parameters import ParameterRecorder
from tensorvitals.capture.protocols import Dumper, IncidentHandler, Profiler, Sink
from tensorvitals.capture.recorder import Recorder
from tensorvitals.capture.step import Step
from tensorvitals.capture.step_timer import StepTimer
from tensorvitals.capture.weight_gradients import WeightGradients
from tensorvitals.core.interrupts import run_to_completion
from tensorvitals.core.records import GRAD_SCALE, OBJECTIVE
from tensorvitals.core.utils.console import warn
from tensorvitals.torch_internals.pytree import tensor_leaves

_MAX_NODES = 1_000_000  # that are searched for a pending call

T = TypeVar("T")
Method = TypeVar("Method", bound=Callable[..., None])


def _isolated(method: Method) -> Method:
    """Keep a failure of this method from stopping its caller."""

    @functools.wraps(method)
    def isolated(self: "Watcher", *args: Any, **kwargs: Any) -> Any:
        return self.recorder.run_guarded(functools.partial(method, self, *args, **kwargs))

    return cast(Method, isolated)


class Watcher:
    """Divides the training into steps, and passes each event on to the listeners.

    Every hook enters through `Recorder.run_guarded`, so only the user's own exceptions leave it. The
    listeners are held as guarded proxies, so one that fails does not stop the others. A stage that
    needs what was measured runs through `_after_sync`, which on a GPU holds it until the step's one read.
    """

    def __init__(
        self,
        config: WatchConfig,
        sink: Sink,
        incident_handler: IncidentHandler,
        dumper: Dumper,
        profiler: Profiler,
    ) -> None:
        self.settings = config.settings
        self.calls = ModuleCallStack()
        self.hook_key = hiding.new_key()
        self.recorder = Recorder(sink)
        self.detector = NonFiniteDetector(
            self.recorder, incident_handler.on_nonfinite, self._hides_layers
        )
        # Unguarded, for the calls of `Run`, where a wrong argument must raise.
        self.dumper = dumper
        self.profiler = profiler
        self.postponed: list[Exception] = []  # the user's, raised where torch would silence them
        self._model_index = config.model_index
        self._sink = sink
        self._after_sync = self.recorder.after_sync
        self._lock = threading.RLock()  # DataParallel calls the model from several threads
        self._step = Step(sink.step, self.settings.every)
        self._pending: list[PendingCall] = []
        self._steps = 0
        self._recorded_steps = 0
        self._began_at = 0.0
        self._cost_reported_at = 0.0
        self._backward_is_ours = False
        self._is_profiled = False
        self._is_closed = False
        self._checks_every_step = incident_handler.checks_every_step

        self._listeners: list[object] = []
        self.incident_handler = self._guard(incident_handler)
        self._dumper = self._guard(dumper)
        self._profiler = self._guard(profiler)
        self._recorder = self._guard(self.recorder)
        self._detector = self._guard(self.detector)
        self._timer = self._guard(StepTimer(sink, self.recorder.run_guarded))
        self._objective = self._guard(LossTracker(self.recorder))
        self._forward_nodes = self._guard(ForwardNodeRanges(config.model_index.parameters))
        self._modes = self._guard(TrainingModes(config.model_index.model))
        self._choose_reader()
        self._state = self._guard(ParameterRecorder(config, self.recorder, self.detector))
        self._optimizers = [
            OptimizerHook(optimizer, label, config.model_index.parameters, self)
            for label, optimizer in config.labelled_optimizers()
        ]
        self._gradients = self._guard(
            WeightGradients(
                config, self._optimizers, self.recorder, self.detector, self._checks_every_step
            )
        )
        self.facts = self._guard(ModelFactCollector(config, self._optimizers, self.recorder))
        self._memory = self._guard(
            MemoryTracker(
                config.model_index, self._optimizers, sink, incident_handler.release_memory
            )
        )
        sink.running_module = self.calls.position()
        sink.attach(self.recorder.accumulator.rows, config.describe())
        self._attach(config)

    def _attach(self, config: WatchConfig) -> None:
        """Install the hooks: all of them or, after an interrupt, none."""
        try:
            self._tracker = self._guard(ModelTracker(config, self))
            self._module_hooks = self._tracker.module_hooks
            self._compiled = CompiledCalls(
                self._module_hooks, self.calls, self.settings.inside_compiled
            )
            followers = (self._state, self._gradients, self._compiled, self.facts)
            self._tracker.listeners = [follower.model_changed for follower in followers]
            for hook in self._optimizers:
                hook.attach()
            torch_patches.listen(self, config.model_index.model)
        except BaseException:
            torch_patches.stop_listening(self)
            for layer in config.hooked_layers():
                hiding.remove_hooks(torch_internals.hook_tables(layer.module), self.hook_key)
            for hook in self._optimizers:
                hook.remove()
            raise

    def close(self, error: BaseException | None = None) -> None:
        """Record the last step and remove the hooks. If interrupted, a second call finishes."""
        try:
            if not self._is_closed:
                self.recorder.run_guarded(self._end_last_step, error)
                self._is_closed = True
        finally:
            self.detach()
        self._dumper.close()
        self._raise_postponed()

    def detach(self) -> None:
        run_guarded = self.recorder.run_guarded
        run_guarded(torch_patches.stop_listening, self)
        run_guarded(self._compiled.close)
        for hook in self._module_hooks:
            run_guarded(hook.remove)
        for optimizer in self._optimizers:
            run_guarded(optimizer.remove)

    def own_work(self) -> list[tuple[object, str]]:
        """Return the methods through which our work passes, for a profile to time them apart."""
        of_recorder = ("add", "run_guarded", "sync", "observe", "after_sync")
        stages: list[tuple[object, str]] = [(self, "_after_sync")]
        stages += [(self.recorder, name) for name in of_recorder]
        stages += [(each, name) for each in self._listeners for name in method_names(each)]
        return stages + [(hook, "_leave") for hook in self._module_hooks]

    def end_steps_with(self, optimizer: torch.optim.Optimizer) -> None:
        self._optimizers.sort(key=lambda hook: hook.optimizer is optimizer)

    def is_recording(self) -> bool:
        return self._step.recorded

    def forward_begins(self, layer: Layer, inputs: Any) -> str:
        self._raise_postponed()
        if torch_internals.jit_tracer() or layer.computes_a_weight:
            return IGNORE
        if self.recorder.is_deferred and is_capturing():
            return IGNORE
        if not self._steps and parallel.is_inferring_shapes():
            return IGNORE
        if torch_internals.backward_id() != -1:
            return REPEAT if self._step.recorded else IGNORE
        if isinstance(backend := self.recorder.backend, AsyncBackend):
            backend.clear_summaries()
            backend.sync_if_overdue()
        # Reentrant checkpointing makes its first pass without gradients, inside a Function.
        if not torch.is_grad_enabled() and not (
            layer.module.training and torch_internals.is_inside_function()
        ):
            self._evaluation_begins(layer, inputs)
            return EVAL if self._step.recorded else IGNORE
        with self._lock:
            self._recover_optimizers()
            if self._pending:
                self._release_pending(only_dead=True)
            if self._modes.may_be_validation(layer):
                return self._pending_call_begins(layer, inputs)
            self._memory.forward_begins(inputs)
            self._training_forward_begins(layer, inputs)
        return TRAIN if self._step.recorded else IGNORE

    def _evaluation_begins(self, layer: Layer, inputs: Any) -> None:
        if not layer.name:
            self._tracker.follow()
        if not self._step.begun:  # a model that is only ever evaluated can be dumped too
            self._ask_dumper()
        self._memory.forward_begins(inputs)
        self._timer.pause_begins()
        self._show_dumper(layer, inputs)

    def _training_forward_begins(self, layer: Layer, inputs: Any) -> None:
        if layer.name in self._step.held and not self._step.called:  # those were validation
            self.incident_handler.release_memory()
        self._count_forward(layer)
        self._show_dumper(layer, inputs)
        self.calls.trains = True
        self.incident_handler.forward_begins(layer.name, inputs, self._step.backwards)
        self._forward_nodes.forward_begins()
        if self._is_profiled:
            self._profiler.model_called(layer, inputs)

    def _count_forward(self, layer: Layer) -> None:
        """Enter a training forward in the open step, or begin the next step with it."""
        if self._step.is_due_a_look() and self._optimizers:
            self._check_optimizer_is_seen()
        is_over = self._step.is_over(layer.name, bool(self._optimizers))
        in_closure = any(hook.in_closure for hook in self._optimizers)
        self._timer.work_begins(is_over, in_closure)
        if is_over:
            self._turn()
        elif self._detector.is_overdue():  # a loop that skips bad batches never ends its step
            self._conclude()
        self._begin()
        self._step.called.add(layer.name)
        sees_layers = self._step.recorded and "output" in self.settings.signals
        self._after_sync(self.detector.forward_begins, self._step.backwards, sees_layers)

    def _pending_call_begins(self, layer: Layer, inputs: Any) -> str:
        """Treat the call as validation for now, but keep what a training step would need."""
        self._evaluation_begins(layer, inputs)
        step = self._step
        own_details = None
        if not step.is_over(layer.name, bool(self._optimizers)):
            is_due = not step.begun and histograms.is_due(self._recorded_steps)
            if is_due or self.recorder.details is not None:
                own_details = histograms.HistogramCollector(self.recorder.backend)
            if not step.begun or self._modes.expects_training(layer):
                step.held.add(layer.name)
                self.incident_handler.forward_begins(layer.name, inputs, step.backwards)
        is_attribution = (
            (bool(self._optimizers) or self._modes.has_trained)  # else nothing would correct this
            and self._modes.is_switched()
            and any(tensor.requires_grad for tensor in tensor_leaves(inputs))
        )
        call = PendingCall(layer, self.recorder, own_details, is_attribution)
        self._pending.append(call)
        self.calls.pending = call
        if self._is_profiled:
            self._profiler.evaluation_begins()
        return PENDING if self._records_this_or_next_step() else IGNORE

    def _records_this_or_next_step(self) -> bool:
        return self._step.recorded or (self._step.number + 1) % self.settings.every == 0

    @_isolated
    def _release_pending(self, only_dead: bool = False) -> None:
        """Record pending calls as validation. Those with a live graph may yet be trained on."""
        with self._lock:
            for call in [call for call in self._pending if call.is_dead() or not only_dead]:
                call.enter(EVAL, self._step.recorded, self.detector)
                self._after_sync(self._eval_ends, None, True)
            self._pending = [call for call in self._pending if not call.is_dead()]

    def _confirm_as_training(self, calls: list[PendingCall]) -> None:
        self._pending = [call for call in self._pending if call not in calls]
        for call in calls:
            self._count_forward(call.layer)
            self._modes.saw_training_in_eval(call.layer)
            self._timer.forward_was_missed()
            self._forward_nodes.add_forward(call.first_node, call.end_node)
            call.enter(TRAIN, self._step.recorded, self.detector)

    def _resolve_pending(self, roots: Any) -> bool:
        """Confirm the calls that a backward reaches. Return False if it only serves an input."""
        nodes = list(walk([t.grad_fn for t in tensor_leaves(roots) if t.grad_fn], _MAX_NODES))
        reached = calls_reached(self._pending, nodes)
        is_attribution = bool(reached) and all(call.is_attribution for call in reached)
        if is_attribution and not self._forward_nodes.contains_any(nodes):
            return False
        self._confirm_as_training(reached)
        return True

    def forward_gave_none(self) -> None:
        self._memory.forward_failed(self.calls.stack)

    def forward_ends(self, layer: Layer, inputs: Any, output: Any) -> None:
        self._memory.forward_ends(output)
        if self.calls.trains:
            self.calls.trains = False
            self._forward_nodes.forward_ends()
            self.incident_handler.forward_ends(output)
            self._timer.forward_ends()
            return
        self._timer.pause_ends()
        if (pending := self.calls.pending) is not None:
            self.calls.pending = None
            pending.ends(output)
            self.incident_handler.forward_ends(output)
        elif self.calls.mode is EVAL:
            self._after_sync(
                self._eval_ends, None if self.recorder.is_deferred else (layer.name, inputs)
            )

    def compiled_call_begins(self, caller: FrameType, module: nn.Module, inputs: Any) -> None:
        if not self.calls.stack:  # before the hooks are lifted, so that new ones are lifted too
            self._tracker.follow()
        self._compiled.begins(caller, module, inputs)

    def compiled_call_ends(self, caller: FrameType, inputs: Any, output: Any) -> None:
        self._compiled.ends(caller, inputs, output)

    def backward_begins(self, roots: Any) -> None:
        self._backward_is_ours = False
        self.recorder.backward_trail.clear()
        if self._pending and not self._resolve_pending(roots):
            if self._records_this_or_next_step():  # it adds to the weights' gradients all the same
                self.facts.backward_begins(roots)
        # Between our optimizer's step and our next forward, it is another model's.
        elif not (self._step.ended and self._step.called and len(self._optimizers) == 1):
            self._backward_begins(roots)
        if not self._backward_is_ours:
            self._timer.pause_begins()

    def backward_failed(self, roots: Any) -> None:
        self._memory.backward_failed(roots, self.recorder.backward_trail)

    def backward_ends(self) -> None:
        if not self._backward_is_ours:
            self._timer.pause_ends()
            return
        self._step.backwards += 1
        self._memory.backward_ends()
        if self._reads_gradients:
            self._tracker.follow()  # a forward may have added parameters
            self._gradients.read(self.recorder.scale)
        if not self._optimizers:
            self._gradients_ready(None)
        self._timer.backward_ends()

    def state_dict_taken(self) -> None:
        if not self.calls.stack:
            self._timer.pause_begins()

    def buffer_exchange_begins(self, ddp: nn.Module) -> None:
        is_ours = any(driver() is ddp for driver in self._model_index.drivers)
        trains = torch.is_grad_enabled() and not self._modes.is_switched()
        if is_ours and self._optimizers and trains and not self.calls.stack:
            self._timer.exchange_begins(self._step.ended)

    def loss_scaled(self, scaler: torch.amp.GradScaler, loss: Any) -> None:
        self._objective.scaled(scaler, loss)

    def scaler_stepped(self, scaler: torch.amp.GradScaler, optimizer: Any) -> None:
        for hook in self._optimizers:
            if hook.optimizer is unwrap(optimizer):
                was_skipped = not hook.stepped
                hook.stepped = False
                if hook is self._optimizers[-1]:
                    self._recorder.log(GRAD_SCALE, self.recorder.scale)
                if was_skipped:
                    self._gradients_ready(hook)
                    self._optimizer_done(hook)

    def scaler_updated(self) -> None:
        self._objective.unscaled()

    def param_group_added(self, optimizer: torch.optim.Optimizer) -> None:
        """A new optimizer for the model's parameters may be about to replace the watched one."""
        added = set(map(id, optimizer.param_groups[-1]["params"]))
        is_for_model = not added.isdisjoint(map(id, self._model_index.model.parameters()))
        if is_for_model and len(self._optimizers) == 1:
            self._optimizers[0].register_on(optimizer)

    def update_begins(self, hook: OptimizerHook) -> None:
        if self._pending and not hook.has_closure and (self._step.ended or not self._step.called):
            # No backward of ours led here, so the gradients were made in some other way.
            self._confirm_as_training([c for c in self._pending if not c.layer.module.training])
        step = self._step
        is_last = hook is self._optimizers[-1]
        is_over = step.ended and (hook.has_closure or not step.called or is_last)
        if is_over or not step.begun:
            self._timer.work_begins(is_over)
        if is_over:
            self._turn()
        self._begin()
        if self._step.recorded:
            self._sample_weights(hook)
            self.facts.update_begins(hook)
        if not hook.has_closure:
            self._gradients_ready(hook)

    def closure_ends(self, hook: OptimizerHook) -> None:
        self._gradients_ready(hook)

    def update_ends(self, hook: OptimizerHook) -> None:
        self._step.ended |= hook is self._optimizers[-1]  # first, in case of an interrupt
        if hook.has_closure and self._step.recorded:
            self._gradients.enter(hook)
        if not self.incident_handler.is_skipping:
            self._weights_updated(hook)
        self._optimizer_done(hook)

    @property
    def _reads_gradients(self) -> bool:
        return self._step.recorded or self._checks_every_step

    @_isolated
    def _backward_begins(self, roots: Any) -> None:
        self.calls.drop_stale_calls()
        if (loss_nodes := self._forward_nodes.loss_nodes(roots)) is None:
            return
        self._backward_is_ours = True
        is_over = self._step.ended and not self._step.called  # the forwards are out of our sight
        if not self._step.called:
            self._timer.work_begins(is_over, is_seen=False)
        if is_over:
            self._turn()
        self._begin()
        self._timer.backward_begins(roots)
        loss = self._objective.of_backward(roots)
        scale = for_ops(self.recorder.scale)
        # By the time that a deferred loss is read, backward has freed its graph.
        if self.recorder.is_deferred:
            self.incident_handler.backward_begins([], None, scale)
        else:
            self.incident_handler.backward_begins(loss_nodes, cast(float | None, loss), scale)
        if loss is not None:
            self._recorder.log(OBJECTIVE, loss)
        self._after_sync(self.detector.backward_begins, loss)
        if self._step.recorded:
            self.facts.backward_begins(roots)

    def _hides_layers(self, name: str) -> bool:
        return self._compiled.hides_layers(name)

    def _eval_ends(self, call: tuple[str, Any] | None, is_late: bool = False) -> None:
        if self.detector.eval_ends(is_late):
            self.incident_handler.process_pending(call)

    @_isolated
    def _recover_optimizers(self) -> None:
        for hook in self._optimizers:
            hook.recover()

    @_isolated
    def _sample_weights(self, hook: OptimizerHook) -> None:
        self._state.before_update(hook.param_indices())

    @_isolated
    def _weights_updated(self, hook: OptimizerHook) -> None:
        was_skipped = self.recorder.backend.number(hook.was_skipped())
        if self._step.recorded:
            self._state.after_update(was_skipped, self._gradients.latest)
        self._after_sync(self.detector.weights_updated, was_skipped)

    def _gradients_ready(self, hook: OptimizerHook | None) -> None:
        """The last moment at which the weights are still those that made the gradients."""
        if self._reads_gradients and hook is not None:
            self._gradients.read_if_replaced(hook)
        if self._step.recorded and not (hook and hook.has_closure):
            self._gradients.enter(hook)
        self._read_buffers()
        if hook is None or hook is self._optimizers[-1]:
            self._modes.update_begins()
            if self._pending:
                self._release_pending()
                self._pending = []
            self._conclude()
        else:
            self._after_sync(self.incident_handler.process_pending)
        self._recorder.sync()
        is_checked = self._checks_every_step and not self.settings.defer
        step_has_nonfinite = is_checked and self._detector.step_has_nonfinite
        update_is_nonfinite = step_has_nonfinite and (
            self._detector.last_forward_was_nonfinite or not self._gradients.are_finite()
        )
        if self.incident_handler.act(
            step_has_nonfinite, update_is_nonfinite, hook and hook.optimizer
        ):
            self._state.reset_buffer_baseline()
        if self._is_profiled and hook is not None:
            self._profiler.update_begins()

    def _optimizer_done(self, hook: OptimizerHook) -> None:
        self._step.ended |= hook is self._optimizers[-1]
        if self._is_profiled:
            self._profiler.update_ends()
        self._log_learning_rates(hook)
        self._memory.update_ends()
        self._after_sync(self.incident_handler.process_pending)
        self._timer.update_ends()
        self.incident_handler.update_ends()

    @_isolated
    def _log_learning_rates(self, hook: OptimizerHook) -> None:
        for name, rate in hook.learning_rates():
            self._recorder.log(name, self.recorder.backend.number(rate))

    @_isolated
    def _check_optimizer_is_seen(self) -> None:
        if not (last := self._optimizers[-1]).in_closure:
            self._step.look_at(last.held(), self.recorder.backend, self._give_up_on_optimizers)

    def _give_up_on_optimizers(self) -> None:
        if not self._optimizers:
            return
        reason = "the weights are updated by something other than the optimizer given to watch()"
        self.recorder.gap_reasons["", "update"] = reason
        warn(
            f"from step {self._sink.step}, {reason}: a new optimizer, or a traced step. Each "
            "forward now counts as a step; updates are not recorded, and no step can be skipped."
        )
        while self._optimizers:
            self._optimizers.pop().remove()

    def _begin(self) -> None:
        step = self._step
        if step.begun:
            return
        step.begun = True
        self._tracker.follow()
        self._steps += 1
        self._began_at = self._began_at or perf_counter()
        if self._is_profiled or self._profiler.wanted:
            self._ask_profiler()
        self._ask_dumper()
        if step.recorded:
            if histograms.is_due(self._recorded_steps):
                self._choose_reader()
                self.recorder.run_guarded(torch_patches.install)
                self.recorder.details = histograms.HistogramCollector(self.recorder.backend)
            self._recorded_steps += 1
            self._state.read_weights()
            self.facts.step_begins()
        self.incident_handler.step_begins()

    def _ask_profiler(self) -> None:
        was_profiled = self._is_profiled
        self._is_profiled = bool(self._profiler.step_begins(self))
        if was_profiled != self._is_profiled:
            self._timer.profiler_pause_ends()

    def _ask_dumper(self) -> None:
        """A step that is dumped is recorded, whatever `every` says."""
        if self._dumper.step_begins():
            self._step.recorded = True
            self.recorder.dumper = self._dumper

    @_isolated
    def _choose_reader(self) -> None:
        """Asked again from time to time, since the model may be moved after `watch`."""
        weights = (w for w in self._model_index.parameters.tensors() if w is not None)
        if not self.recorder.is_deferred and (self.settings.defer or any(map(is_remote, weights))):
            self.recorder.defer(lags=self.settings.defer)
        if self.recorder.is_deferred:
            self._timer.follow(self._model_index.parameters.tensors())

    def _show_dumper(self, layer: Layer, inputs: Any) -> None:
        if self.recorder.dumper is not None:
            self._dumper.model_called(layer.name, inputs)

    def _read_buffers(self) -> None:
        if self._reads_gradients and not self._step.read_buffers:
            self._step.read_buffers = True
            self._state.read_buffers(self._step.recorded)

    def _conclude(self) -> None:
        if self.recorder.is_deferred or self._detector.has_evidence:
            self._after_sync(self.detector.report_harmless)
        self._after_sync(self.incident_handler.process_pending)

    def _end_last_step(self, error: BaseException | None) -> None:
        self._memory.run_ends(error)
        self._timer.close(self._step.begun)
        if self._step.begun and self.recorder.is_deferred:  # while it can still be replayed
            self._read_buffers()
            self._conclude()
            self._recorder.sync()
        if self._step.ended:  # the last update has no next step to show what it did
            self._state.read_weights(False)
        self._end_step(self._step)
        self._profiler.close()
        self._recorder.sync(everything=True)
        self._report_coverage()
        self._report_cost()

    def _end_step(self, step: Step) -> None:
        """Send off the step's records. This may run twice, if it is interrupted."""
        self._notify_step_ends(step)
        self._after_sync(self.recorder.emit_step, step.number, self.recorder.details)
        if self.recorder.is_deferred:  # an interrupt costs the stage that it hits
            self._after_sync(self.recorder.emit_step, step.number, None)
        self.recorder.details = None
        # A step that was cut off stays out of the profile.
        if self._is_profiled and not step.left_profiler and (step.ended or not self._optimizers):
            step.left_profiler = True
            self._profiler.step_ends()
        if perf_counter() - self._cost_reported_at > 1:
            self._report_cost()

    @_isolated
    def _notify_step_ends(self, step: Step) -> None:
        if self._pending:
            self._release_pending()
        if step.begun:
            self._read_buffers()
        self._gradients.step_ends(step.recorded)
        self._conclude()
        self._after_sync(self.detector.step_ends)
        self._forward_nodes.step_ends()
        self.incident_handler.step_ends()
        if self.recorder.dumper is not None:
            self._dumper.step_ends()
            self.recorder.dumper = None
        if self.recorder.details is not None:
            self._after_sync(self._report_coverage)

    def _turn(self) -> None:
        run_to_completion(self._advance_from, self._step)

    def _advance_from(self, step: Step) -> None:
        """End `step` and open the next. This is the only place that counts steps."""
        if self._step is step and not self._is_closed:  # a signal handler may close the run
            self._end_step(step)
            self._sink.advance(step.number + 1)
            self._step = Step(step.number + 1, self.settings.every)

    def _guard(self, listener: T) -> T:
        self._listeners.append(proxy := guarded(listener, self.recorder.report_internal_error))
        return proxy

    def _raise_postponed(self) -> None:
        if self.postponed:
            raise self.postponed.pop()

    @_isolated
    def _report_cost(self) -> None:
        self._cost_reported_at = now = perf_counter()
        if self._steps:
            self._sink.add_cost(self._steps, now - self._began_at, self.recorder.seconds)

    @_isolated
    def _report_coverage(self) -> None:
        self._tracker.follow_shapes()
        hidden = {(name, "output"): COMPILED for name in self._compiled.hidden}
        gaps = find_gaps(
            self._model_index,
            self.settings,
            self._module_hooks,
            self._optimizers,
            self.recorder.gap_reasons | hidden,
        )
        self._sink.add_coverage(gaps)
