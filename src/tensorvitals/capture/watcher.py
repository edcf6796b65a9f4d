"""Assembles the step machine, the listeners and the hooks for one watched model."""

from collections.abc import Sequence
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from tensorvitals import torch_internals
from tensorvitals.capture.autograd.inspector import LossInspector
from tensorvitals.capture.backends import is_remote
from tensorvitals.capture.budget import Budget, is_on_device
from tensorvitals.capture.config import WatchConfig
from tensorvitals.capture.coverage import COMPILED, find_gaps
from tensorvitals.capture.data.passes import LoaderPasses
from tensorvitals.capture.data.recurrence import SampleRecurrence
from tensorvitals.capture.data.reseeding import Reseeding
from tensorvitals.capture.gradient_reach import GradientReach
from tensorvitals.capture.gradient_scale import GradientScaleListener
from tensorvitals.capture.histograms import HistogramCollector
from tensorvitals.capture.hooks import hidden, torch_patches
from tensorvitals.capture.hooks.call_stack import ModuleCallStack
from tensorvitals.capture.hooks.compiled_module import CompiledCalls
from tensorvitals.capture.hooks.cuda_graphs import CudaGraphs
from tensorvitals.capture.hooks.model_tracker import ModelTracker
from tensorvitals.capture.hooks.timing import TimingHooks
from tensorvitals.capture.hooks.unread_calls import UnreadCalls
from tensorvitals.capture.listener import Listeners, StepListener
from tensorvitals.capture.loop_signs import LoopSigns
from tensorvitals.capture.loss_scale import LossTracker
from tensorvitals.capture.memory.tracker import MemoryTracker
from tensorvitals.capture.model_facts import ModelFactCollector
from tensorvitals.capture.nonfinite.detector import NonFiniteDetector
from tensorvitals.capture.nonfinite.unread_validation import UnreadValidation
from tensorvitals.capture.overhead import OverheadMeter
from tensorvitals.capture.parameters import ParameterRecorder
from tensorvitals.capture.probes.attention.listener import AttentionListener
from tensorvitals.capture.probes.attention.probe import AttentionProbe
from tensorvitals.capture.probes.base import ProbeContext
from tensorvitals.capture.probes.listener import ProbeListener
from tensorvitals.capture.probes.schedule import ProbeSchedule
from tensorvitals.capture.protocols import Sink
from tensorvitals.capture.recorder import Recorder
from tensorvitals.capture.state.loads import LoadTracker
from tensorvitals.capture.state.resumes import ResumeTracker
from tensorvitals.capture.state.schedules import ScheduleTracker
from tensorvitals.capture.state.unfilled import UnfilledTensors
from tensorvitals.capture.step import Step
from tensorvitals.capture.step_machine import StepMachine
from tensorvitals.capture.step_timer import StepTimer
from tensorvitals.capture.supervision.checks.listener import LabelChecks
from tensorvitals.capture.supervision.listener import SupervisionListener
from tensorvitals.capture.supervision.token_count import TokenCounter
from tensorvitals.capture.weight_copies import MasterWeights, WeightCopies
from tensorvitals.capture.weight_gradients import WeightGradients
from tensorvitals.capture.workload import WorkloadCounter
from tensorvitals.core.records import PROBES, Fact


class Watcher:
    """Owns everything that watches one model. Nothing is hooked until `attach` is called.

    Hooks report to `steps`, the step machine, which emits events to `listeners`.
    `checks_every_step` has gradients and buffers checked for NaN in unrecorded steps too.
    """

    def __init__(self, config: WatchConfig, sink: Sink, checks_every_step: bool) -> None:
        self.config = config
        self.checks_every_step = checks_every_step
        self.calls = ModuleCallStack()
        self.hook_key = hidden.new_key()
        recorder = Recorder(sink)
        self.recorder = recorder
        self.listeners = Listeners(recorder.report_internal_error)
        self.detector = NonFiniteDetector(
            recorder, self.listeners, self._has_compiled_layers, "output" in config.settings.signals
        )
        self.steps = StepMachine(
            config, recorder, self.listeners, self.calls, self.detector, checks_every_step
        )
        optimizers = self.steps.optimizers
        self.loss = LossTracker(recorder, optimizers, config.model_index.parameters)
        self._workload = WorkloadCounter(config, recorder, self.loss.accumulation)
        self.passes = LoaderPasses()
        self._timer = StepTimer(
            recorder, self.passes, self._workload.batch_sizes, self.loss.has_cached_loss
        )
        recorder.run_guarded(self.choose_backend)
        self.gradients = WeightGradients(
            config, optimizers, recorder, self.detector, checks_every_step
        )
        self.parameters = ParameterRecorder(
            config, recorder, self.detector, self.gradients.latest, checks_every_step
        )
        self.facts = ModelFactCollector(config, optimizers, recorder)
        self._memory = MemoryTracker(
            config.model_index, optimizers, recorder, self.calls, self.listeners
        )
        self._supervision = SupervisionListener(config.model_index, recorder, self.calls)
        self.loads = LoadTracker(config.model_index, sink, self.listeners)
        self.loop_signs = LoopSigns(
            config.model_index.parameters, optimizers, recorder, config.settings.batch_dim
        )
        self.resumes = ResumeTracker(
            config.model_index, optimizers, self.loads, self.passes, recorder
        )
        self._tracker = ModelTracker(config, self)
        self._timing_hooks = TimingHooks(config, self.steps)
        self._unread_calls = UnreadCalls(self._tracker.module_hooks)
        self._first_step = sink.step
        self.has_budget = False  # whether `Budget` chooses the steps that read layers
        self.graphs = CudaGraphs(
            config.model_index.model, self._tracker.module_hooks, self.calls, self.steps
        )

    def attach(self, extra_listeners: Sequence[StepListener]) -> None:
        """Order the listeners, and install the hooks: all of them or, after an interrupt, none."""
        config = self.config
        parameters = config.model_index.parameters
        context = ProbeContext(config.model_index, self.recorder, self.gradients.latest)
        probes = [
            (AttentionListener if isinstance(probe, AttentionProbe) else ProbeListener)(
                probe, self.calls, context
            )
            for probe in config.probes
        ]
        self.listeners.extend(
            [
                self._tracker,  # first, so that the others see the model as it is now
                _HistogramSchedule(self),
                self.loss,
                self._supervision,
                LabelChecks(config.model_index, self.recorder),
                TokenCounter(self.recorder, self.detector.saw_no_labels),
                self.gradients,
                self.parameters,
                self.steps.eval_calls.modes,
                self.steps.eval_calls,
                self.detector,  # after the listeners that report NaN to it
                self.facts,
                LossInspector(parameters, self.recorder),
                self.loop_signs,
                GradientReach(parameters, self.recorder, self.gradients.latest),
                GradientScaleListener(
                    config.model_index, self.steps.optimizers, self.recorder, self.gradients.latest
                ),
                MasterWeights(config.model_index, self.recorder),
                WeightCopies(config.model_index, self.recorder),
                self._workload,
                self._memory,
                self.loads,
                self.resumes,
                UnfilledTensors(config.model_index, self.loads, self.recorder),
                ScheduleTracker(self.passes, self.recorder),
                SampleRecurrence(self.passes, self.recorder, config.settings.batch_dim),
                Reseeding(self.steps.optimizers, self.recorder),
                ProbeSchedule(probes, self.listeners, self.recorder),
                *probes,
                *extra_listeners,
                self.steps.forward_nodes,
                self._timing_hooks,
                _Coverage(self),
                OverheadMeter(self.recorder),
                self._timer,  # last, so that the others' time counts in the phase that ends
            ]
        )
        rows = self.recorder.accumulator.rows
        self.recorder.sink.attach(rows, self.calls.position(), config.describe())
        if probes:
            signals = {"signals": list(config.probe_signals)}
            self.recorder.sink.add_fact(Fact(PROBES, self.recorder.sink.step, signals))
        try:
            self._tracker.attach()
            inside_compiled = config.settings.inside_compiled
            self.compiled = CompiledCalls(self._tracker.module_hooks, self.calls, inside_compiled)
            self.listeners.extend([self.compiled])
            if config.settings.every > 1:
                self.listeners.extend([self._unread_calls])
            for optimizer in self.steps.optimizers:
                optimizer.attach()
            torch_patches.listen(self, config.model_index.model)
        except BaseException:
            torch_patches.stop_listening(self)
            for layer in config.hooked_layers():
                hidden.remove_hooks(torch_internals.hook_tables(layer.module), self.hook_key)
            for optimizer in self.steps.optimizers:
                optimizer.remove()
            raise

    def close(self, error: BaseException | None = None) -> None:
        """Record the last step and remove the hooks. If interrupted, a second call finishes."""
        try:
            self.steps.close(error)
        finally:
            self.detach()
        self.listeners.on_close()
        self.steps.raise_user_errors()

    def detach(self) -> None:
        """Remove every hook, and the wrappers of torch's functions if no other run needs them."""
        run_guarded = self.recorder.run_guarded
        run_guarded(torch_patches.stop_listening, self)
        run_guarded(self.compiled.close)
        run_guarded(self._timing_hooks.remove)
        for hook in self._tracker.module_hooks:
            run_guarded(hook.remove)
        for optimizer in self.steps.optimizers:
            run_guarded(optimizer.remove)

    def own_work(self) -> list[tuple[object, str]]:
        """Return the methods, as owner and name, whose time a profile counts as overhead."""
        of_recorder = ("add", "run_guarded", "sync", "observe", "after_sync")
        return [
            *((self.recorder, name) for name in of_recorder),
            *self.listeners.methods(),
            *((hook, "_after_any_call") for hook in self._tracker.module_hooks),
        ]

    def end_steps_with(self, optimizer: torch.optim.Optimizer) -> None:
        """Make `optimizer` the one whose update ends a step."""
        self.steps.optimizers.sort(key=lambda hook: hook.optimizer is optimizer)

    def choose_backend(self, activation: Tensor | None = None) -> None:
        """Switch to deferred reads if the weights or an activation are on a device, or if asked."""
        defer = self.config.settings.defer
        weights = self.config.model_index.parameters.tensors()
        tensors = [tensor for tensor in (*weights, activation) if tensor is not None]
        if not self.recorder.is_deferred and (defer or any(map(is_remote, tensors))):
            self.recorder.defer(is_remote, lags=defer)
            self.recorder.weights_are_offloaded = activation is not None
        if self.recorder.is_deferred:
            self._timer.use_device_of(tensors)

    def apply_budget(self) -> None:
        """Under "auto", begin to sample once the model is on a device. A CPU pays nothing."""
        model_index = self.config.model_index
        fraction = self.config.settings.budget
        if fraction is None or self.has_budget or not is_on_device(model_index, self.recorder):
            return
        self.has_budget = True
        latest = self.gradients.latest
        budget = Budget(fraction, model_index, self.recorder, latest, self._first_step)
        self.listeners.extend([budget, self._unread_calls])
        if "output" in self.config.settings.signals:
            self.listeners.extend([UnreadValidation(self.recorder, self.detector)])

    def report_coverage(self) -> None:
        """Record what is not being recorded, and why."""
        self.recorder.run_guarded(self._tracker.update_shapes)
        compiled = {(name, "output"): COMPILED for name in self.compiled.hidden}
        gaps = find_gaps(
            self.config.model_index,
            self.config.settings,
            self._tracker.module_hooks,
            self.steps.optimizers,
            self.recorder.gap_reasons | compiled,
        )
        self.recorder.sink.add_coverage(gaps)

    def compiled_call_begins(self, caller: FrameType, module: nn.Module, inputs: Any) -> None:
        if not self.calls.stack:  # before the hooks are suspended, so that new hooks are too
            self.recorder.run_guarded(self._tracker.update)
        self.compiled.begins(caller, module, inputs)

    def gradients_divided(self) -> None:
        """Read the gradients again, now that a pipeline's schedule has averaged them."""
        if self.steps.step.begun and not self.steps.step.ended:
            self.gradients.on_backward_end(self.steps.step)

    def param_group_added(self, optimizer: torch.optim.Optimizer) -> None:
        """Hook a new optimizer of the model's parameters, which may replace a watched one."""
        added = set(map(id, optimizer.param_groups[-1]["params"]))
        hooks = self.steps.optimizers
        is_for_model = not added.isdisjoint(map(id, self.config.model_index.model.parameters()))
        if not is_for_model or any(hook.is_registered_on(optimizer) for hook in hooks):
            return
        if len(hooks) > 1:
            hooks = [hook for hook in hooks if not added.isdisjoint(map(id, hook.held()))]
        if hooks:  # the last, since its update ends a step
            hooks[-1].register_on(optimizer)

    def _has_compiled_layers(self, name: str) -> bool:
        return self.compiled.has_compiled_layers(name)


class _HistogramSchedule(StepListener):
    """Turns histograms on in the recorded steps that take them."""

    def __init__(self, watcher: Watcher) -> None:
        self._watcher = watcher
        self._recorder = watcher.recorder

    def on_step_begin(self, step: Step) -> None:
        if not step.recorded or step.is_extra:  # so that all ranks and runs take the same steps
            return
        recorder = self._recorder
        if recorder.histograms_are_due():
            # Since `watch`, the model may have been moved, or torch.compile imported.
            recorder.run_guarded(self._watcher.choose_backend)
            recorder.run_guarded(self._watcher.apply_budget)
            recorder.run_guarded(torch_patches.install)
            recorder.details = HistogramCollector(recorder.backend)
        recorder.recorded_steps += 1


class _Coverage(StepListener):
    """Records the coverage in steps with histograms, and at the end."""

    only_inspects = True

    def __init__(self, watcher: Watcher) -> None:
        self._watcher = watcher
        self._recorder = watcher.recorder

    def on_step_end(self, step: Step) -> None:
        if self._recorder.details is not None:
            self._recorder.after_sync(self._watcher.report_coverage)

    def on_close(self) -> None:
        self._recorder.run_guarded(self._watcher.report_coverage)
