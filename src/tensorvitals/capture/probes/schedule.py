"""Chooses the steps in which each probe runs, from counts and never from a clock."""

import math
from dataclasses import dataclass

import numpy as np

from tensorvitals.capture.listener import Listeners, StepListener
from tensorvitals.capture.probes.base import BuiltInProbe
from tensorvitals.capture.probes.listener import ProbeListener
from tensorvitals.capture.recorder import Recorder
from tensorvitals.capture.step import Step
from tensorvitals.capture.step_cost import ProbeCost
from tensorvitals.core.records import ROW

_FIRST_RUNS = 3  # of a built-in probe, in consecutive recorded steps
_MAX_EMPTY_RUNS = 3  # after which a built-in probe that has recorded nothing does not apply
_BUDGET = 0.005  # of a step on a CPU, for each built-in probe
_DEVICE_BUDGET = 0.002  # the same on a GPU
# Round figures for one core. Only their ratios matter.
_SECONDS_PER_OP = 5e-6
_SECONDS_PER_VALUE = 0.5e-9  # that a probe's op reads
_STEP_SECONDS_PER_TENSOR = 20e-6  # of the training, for each tensor that is recorded
_STEP_SECONDS_PER_VALUE = 2e-9


@dataclass
class _Plan:
    """When one probe runs next."""

    listener: ProbeListener
    due: float = 0
    runs: int = 0
    empty_runs: int = 0
    is_running: bool = False


class ProbeSchedule(StepListener):
    """Pauses the listeners of periodic probes between their steps, where they then cost nothing.

    A probe runs in the first recorded step from each multiple of its period. A built-in probe's
    period is a power of two, so that two runs or ranks share all steps of the longer one.
    """

    def __init__(
        self, probes: list[ProbeListener], listeners: Listeners, recorder: Recorder
    ) -> None:
        self._plans = [_Plan(listener) for listener in probes if listener.probe.every > 1]
        self._listeners = listeners
        self._recorder = recorder
        self._step_seconds = 0.0
        self._is_counting = False
        listeners.due_at = 0

    def on_model_change(self) -> None:
        for plan in self._plans:
            if plan.due == math.inf:
                plan.due = 0
                plan.empty_runs = 0
                self._listeners.due_at = 0

    def on_due_step(self, step: Step) -> None:
        for plan in self._plans:
            if plan.is_running:
                self._plan_next_run(plan, step.number)
            # An extra step is read on one rank alone.
            plan.is_running = step.recorded and not step.is_extra and step.number >= plan.due
            self._listeners.set_paused(plan.listener, not plan.is_running)
        self._listeners.due_at = min((plan.due for plan in self._plans), default=math.inf)
        self._is_counting = any(plan.is_running for plan in self._plans)
        self._listeners.set_paused(self, not self._is_counting)

    def on_step_end(self, step: Step) -> None:
        if self._is_counting and not self._recorder.is_deferred:
            rows = np.frombuffer(self._recorder.accumulator.rows(), ROW)
            self._step_seconds = float(
                _STEP_SECONDS_PER_TENSOR * rows["calls"].sum()
                + _STEP_SECONDS_PER_VALUE * rows["count"].sum()
            )

    def _plan_next_run(self, plan: _Plan, number: int) -> None:
        """Choose the next step, from `number` on, for a probe that ran in the step before it."""
        listener = plan.listener
        probe = listener.probe
        period = probe.every
        plan.runs += 1
        if isinstance(probe, BuiltInProbe):
            # A step that a GradScaler skips shows nothing about a probe of the optimizer.
            plan.empty_runs += not listener.saw_skipped_step
            if not listener.has_recorded and plan.empty_runs >= _MAX_EMPTY_RUNS:
                plan.due = math.inf
                listener.cost.ops = 0
                listener.cost.values = 0
                return
            period = 1 if plan.runs < _FIRST_RUNS else self._period_for(probe, listener.cost)
        plan.due = number + -number % period

    def _period_for(self, probe: BuiltInProbe, cost: ProbeCost) -> int:
        if self._recorder.is_deferred and (step_seconds := self._recorder.device_step_seconds):
            needed = cost.seconds_on_device() / (_DEVICE_BUDGET * step_seconds)
        elif self._step_seconds:
            seconds = _SECONDS_PER_OP * cost.ops + _SECONDS_PER_VALUE * cost.values
            needed = seconds / (_BUDGET * self._step_seconds)
        else:
            return probe.every
        return 1 << round(math.log2(min(max(needed, probe.every), probe.longest_period)))
