"""Checks the `probes` argument, and runs each probe as a listener of the step machine."""

import copy
import functools
import traceback
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from torch import Tensor

from tensorvitals import torch_internals
from tensorvitals.capture.autograd.walk import root_nodes
from tensorvitals.capture.backends import Number
from tensorvitals.capture.guard import reraise_if_users
from tensorvitals.capture.hooks.call_stack import EVAL, IGNORE, TRAIN, ModuleCallStack
from tensorvitals.capture.hooks.optimizer import OptimizerHook
from tensorvitals.capture.listener import StepListener
from tensorvitals.capture.model_index import Layer
from tensorvitals.capture.probes import defaults
from tensorvitals.capture.probes.base import (
    BuiltInProbe,
    Measurement,
    Probe,
    ProbeContext,
    ProbeStep,
)
from tensorvitals.capture.settings import as_tuple
from tensorvitals.capture.step import Step
from tensorvitals.capture.step_cost import ProbeCost
from tensorvitals.core.errors import UsageError
from tensorvitals.core.records import SIGNALS
from tensorvitals.core.selectors import is_probe_signal_name
from tensorvitals.core.utils.console import warn

_NOTHING_RECORDED = "its probe has recorded nothing"


def check_probes(probes: Any) -> list[Probe]:
    """Return the `probes` argument as a list. None gives the built-in probes."""
    listed = defaults() if probes is None else list(as_tuple(probes))
    for probe in listed:
        if not isinstance(probe, Probe):
            raise UsageError(f"probes takes instances of vitals.probes.Probe, not {probe!r}.")
        if not (signals := signals_of([probe])):
            raise UsageError(f'{type(probe).__name__} must set `signal`, such as "expert_load".')
        if isinstance(probe.every, bool) or not isinstance(probe.every, int) or probe.every < 1:
            raise UsageError(
                f"{type(probe).__name__}.every takes a whole number from 1, not {probe.every!r}."
            )
        for signal in signals:
            if not is_probe_signal_name(signal):
                raise UsageError(
                    f"{type(probe).__name__} cannot name its signal {signal!r}. Use lower-case "
                    "letters, digits and underscores, and a name that could not be a typo for a "
                    f"built-in signal: {', '.join(SIGNALS)}."
                )
    signals = signals_of(listed)
    if repeated := [signal for signal in signals if signals.count(signal) > 1]:
        raise UsageError(f"The probes name the signal {repeated[0]!r} more than once.")
    return listed


def signals_of(probes: Iterable[Probe]) -> tuple[str, ...]:
    return tuple(signal for probe in probes for signal in as_tuple(getattr(probe, "signal", None)))


class ProbeListener(StepListener):
    """Calls one probe in recorded steps, and merges what it records into the step's rows.

    The rows bypass the NaN detector, the histograms and the dumps. A probe that raises is
    switched off. `ProbeSchedule` pauses this listener in the steps that the probe leaves out.
    """

    def __init__(self, probe: Probe, calls: ModuleCallStack, context: ProbeContext) -> None:
        if isinstance(probe, BuiltInProbe):  # it keeps state, and may be given to several runs
            probe = copy.deepcopy(probe)
            probe.context = context
        self.probe = probe
        self._signals = signals_of([probe])
        self._recorder = context.recorder
        self._calls = calls
        self._parameters = context.model_index.parameters
        self._series: dict[tuple[tuple[str, ...], str, int, int, str], list[int]] = {}
        self._is_updating = False  # False in a step that a GradScaler skips
        self._is_off = False
        self._is_built_in = isinstance(probe, BuiltInProbe)
        self._latest_step = -1  # in which the probe was called
        self.cost = ProbeCost()  # of that step
        self.has_recorded = False
        self.saw_skipped_step = False  # in the latest update
        if not self._is_built_in:
            self._set_gap(_NOTHING_RECORDED)

    def wants_module(self, layer: Layer) -> bool:
        is_candidate = layer.selected and self._overrides("on_forward")
        return is_candidate and bool(self._call(self.probe.wants, layer.name, layer.module))

    def on_module_call(self, step: Step, layer: Layer, inputs: Any, output: Any) -> None:
        calls = self._calls
        mode = calls.mode
        if mode is EVAL and self._is_built_in:
            return
        args, kwargs = inputs
        measured: list[Measurement] = []
        probe_step = self._new_step(measured, kwargs)
        try:
            calls.mode = IGNORE  # so that a module which the probe calls is not recorded again
            self._call(self.probe.on_forward, probe_step, layer.name, layer.module, args, output)
        finally:
            calls.mode = mode
        self._record_in_forward(measured)

    def on_forward_begin(self, step: Step, layer: Layer, inputs: Any) -> None:
        if isinstance(probe := self.probe, BuiltInProbe) and self._overrides("before_forward"):
            self._run(step, probe.before_forward)

    def before_backward(self, step: Step, roots: Any) -> None:
        if isinstance(probe := self.probe, BuiltInProbe) and self._overrides("before_backward"):
            self._run(step, probe.before_backward, root_nodes(roots))

    def after_backward(self, step: Step) -> None:
        if isinstance(probe := self.probe, BuiltInProbe) and self._overrides("after_backward"):
            self._run(step, probe.after_backward)

    def before_update(self, step: Step, optimizer: OptimizerHook) -> None:
        self._is_updating = True

    def on_gradients_ready(
        self, step: Step, optimizer: OptimizerHook | None, is_last: bool
    ) -> None:
        if optimizer and step.recorded and self._is_updating and self._overrides("before_update"):
            measured: list[Measurement] = []
            probe_step = self._new_step(measured, {}, optimizer.gradient_scale())
            self._call(self.probe.before_update, probe_step, optimizer.optimizer)
            self._record(measured, TRAIN)

    def after_update(self, step: Step, optimizer: OptimizerHook, was_skipped: Number) -> None:
        # Whether a fused optimizer did nothing is known only once it has been read from the device.
        if step.recorded and was_skipped != 1.0 and self._overrides("after_update"):
            measured: list[Measurement] = []
            self._call(self.probe.after_update, self._new_step(measured, {}), optimizer.optimizer)
            self._record(measured, TRAIN, was_skipped)

    def on_update_end(self, step: Step, optimizer: OptimizerHook) -> None:
        self.saw_skipped_step = not self._is_updating or step.is_skipped
        self._is_updating = False

    def _overrides(self, event: str) -> bool:
        return getattr(type(self.probe), event) is not getattr(BuiltInProbe, event)

    def _run(self, step: Step, method: Callable[..., None], *args: Any) -> None:
        if step.recorded:
            measured: list[Measurement] = []
            self._call(method, self._new_step(measured, {}), *args)
            self._record(measured, TRAIN)

    def _new_step(
        self, measured: list[Measurement], kwargs: dict[str, Any], grad_scale: Tensor | float = 1.0
    ) -> ProbeStep:
        recorder = self._recorder
        if self._latest_step != recorder.sink.step:
            self._latest_step = recorder.sink.step
            self.cost = ProbeCost()
            if not self._is_built_in:  # whose period follows its cost
                recorder.probe_costs[self._signals] = self.cost
        return ProbeStep(
            self._signals,
            recorder.backend,
            measured,
            self._parameters,
            kwargs,
            grad_scale,
            self.cost,
            recorder.gap_reasons,
        )

    def _call(self, method: Callable[..., Any], *args: Any) -> Any:
        if self._is_off:
            return None
        try:
            return torch_internals.call_outside_modes(method, *args)
        except Exception as error:
            reraise_if_users(error)
            self._switch_off(error)
            return None

    def _switch_off(self, error: Exception) -> None:
        self._is_off = True
        frames = traceback.extract_tb(error.__traceback__)
        frame = frames[min(2, len(frames) - 1)]  # the probe's own method
        reason = (
            f"the probe {type(self.probe).__name__} raised {type(error).__name__}: {error} (at "
            f"{Path(frame.filename).name}:{frame.lineno}) in step {self._recorder.sink.step}"
        )
        self._set_gap(reason)
        warn(f"{reason}, and is switched off. Training and the rest of the recording continue.")

    def _set_gap(self, reason: str) -> None:
        self._recorder.gap_reasons.update((("", signal), reason) for signal in self._signals)

    def _record_in_forward(self, measured: list[Measurement]) -> None:
        if (pending := self._calls.pending) is None:
            self._record(measured, self._calls.mode)
        else:
            pending.on_record.append(functools.partial(self._record, measured))

    def _record(self, measured: list[Measurement], mode: str, was_skipped: Number = 0.0) -> None:
        if measured:
            self.has_recorded = True
            self._recorder.after_sync(self._merge, measured, mode, was_skipped)

    def _merge(self, measured: list[Measurement], mode: str, was_skipped: Number) -> None:
        if float(was_skipped):
            return
        recorder = self._recorder
        for names, signal, first_slot, slots, read in measured:
            if (batch := read()) is None:
                continue
            key = names, signal, first_slot, slots, mode
            if key not in self._series:
                chosen = range(first_slot, first_slot + slots)
                self._series[key] = [
                    recorder.series(name, signal, slot, mode) for name in names for slot in chosen
                ]
                if recorder.gap_reasons.get(("", signal)) == _NOTHING_RECORDED:
                    del recorder.gap_reasons["", signal]
            recorder.merge(self._series[key], batch)
