"""Decides when the experiments run, and on which call, within a budget of time."""

import math
import os
import time
from typing import Any, Literal

from torch import Tensor

from tensorvitals import torch_internals
from tensorvitals.capture.autograd.walk import op
from tensorvitals.capture.hooks.optimizer import OptimizerHook
from tensorvitals.capture.listener import StepListener
from tensorvitals.capture.state.loads import LoadTracker
from tensorvitals.capture.step import Step
from tensorvitals.capture.watcher import Watcher
from tensorvitals.core.checks import not_applicable, not_run
from tensorvitals.core.errors import ReplayError
from tensorvitals.core.records import Fact
from tensorvitals.debugging.audit.cached_casts import CachedCasts
from tensorvitals.debugging.audit.experiments import (
    EXPERIMENTS,
    OUT_OF_TIME,
    HeldCall,
    run_experiments,
)
from tensorvitals.debugging.audit.future_leak import offset_of_targets
from tensorvitals.debugging.audit.padding_leak import find_padding
from tensorvitals.debugging.audit.sharded_weights import gather_weights, is_sharded
from tensorvitals.debugging.audit.trial import OutOfTimeError
from tensorvitals.debugging.audit.validation import ValidationPasses
from tensorvitals.debugging.tracing.limits import Limits
from tensorvitals.debugging.tracing.rng_autocast import accelerators
from tensorvitals.debugging.tracing.sandbox import Isolation, NotIsolatedError, Sandbox
from tensorvitals.debugging.tracing.snapshot import StepSnapshot
from tensorvitals.debugging.tracing.step_buffer import StepSnapshotBuffer
from tensorvitals.pipeline.dispatcher import RecordDispatcher
from tensorvitals.torch_internals.pytree import tensor_leaves

# By the third step, layers that begin at zero pass something on, and there is a previous batch.
_FIRST_STEP = 2
_BUDGET_STEPS = 10
_BUDGET_SECONDS = 1.0
_USABLE_BUDGET = 0.9  # the rest is for the last op, and for a child to exit
_MAX_START_SECONDS = 0.3  # of a sandbox; more than that is the fault of a busy machine
_STEPS_TO_FIND_PADDING = 8
_MAX_MODULES = 2
_MAX_CALLS = 8
_UNEXPLAINED = ("plateau", "loss_spike")
_REASONS = ("validation", "load", "resume", "no progress")
_PADDING = ("padding_leak", "inputs")
_REGRESSIONS = ("MseLoss", "SmoothL1Loss", "HuberLoss")


def audit_listeners(
    watcher: Watcher,
    dispatcher: RecordDispatcher,
    step_buffer: StepSnapshotBuffer,
    audit: bool | Literal["auto"],
    may_replay: bool,
) -> list[StepListener]:
    """Return the listeners for `watch`'s argument `audit`. Some checks need no experiment."""
    validation = ValidationPasses(watcher.config.model_index, watcher.recorder)
    listeners: list[StepListener] = [CachedCasts(dispatcher), validation]
    if audit is False:
        reason = "audit=False was given"
    elif audit == "auto" and watcher.config.settings.defer:
        reason = "defer=True never waits for the device"
    elif audit == "auto" and not may_replay:
        reason = "incidents= forbids running the model again"
    else:
        return [*listeners, Auditor(watcher, dispatcher, step_buffer, validation, audit is True)]
    for kind, method in EXPERIMENTS:
        dispatcher.add_fact(not_run(kind, dispatcher.step, method, reason))
    return listeners


class Auditor(StepListener):
    """Runs the experiments just before an update, when the weights still match the held calls.

    The first round is in the third step. Others follow the first validation, a loaded checkpoint
    and a plateau, as long as all rounds together take at most ten steps' time, or a second.

    Args:
        watcher: The watched model.
        dispatcher: Receives the facts.
        step_buffer: Holds the calls.
        validation: Counts the validation passes.
        is_forced: Whether custom code may also run in the training process, and without a budget.
    """

    only_inspects = True

    def __init__(
        self,
        watcher: Watcher,
        dispatcher: RecordDispatcher,
        step_buffer: StepSnapshotBuffer,
        validation: ValidationPasses,
        is_forced: bool,
    ) -> None:
        self._validation = validation
        self._model = watcher.config.model_index.model
        self._listeners = watcher.listeners
        self._dispatcher = dispatcher
        self._step_buffer = step_buffer
        self._is_forced = is_forced
        self._steps = 0
        self._due_at: int | None = _FIRST_STEP
        self._is_holding = False  # this step is the one that is due, or the one before it
        self._previous: dict[str, HeldCall] = {}
        self._regression_targets: list[Tensor] = []
        self._seeks_padding_until = 0
        self._handled = (0, 0)  # the numbers of validation passes and findings
        self._reasons_used: set[str] = set()
        self._spent = 0.0  # of the budget
        self._stopwatch = _Stopwatch()
        self._last_round = 0.0
        self._step_seconds = math.inf
        self._weights: dict[str, Tensor] = {}  # gathered for this round, if they are sharded
        self._limits: Limits | None = None  # of the whole round, since other ranks wait for it
        self._has_run = False

    def before_step(self, step: Step) -> None:
        counts = self._validation.count, len(self._dispatcher.findings)
        if counts != self._handled:
            self._handled = counts
            self._look_for_reasons()
        is_near = self._due_at is not None and self._steps >= self._due_at - 1
        self._is_holding = is_near or self._steps < self._seeks_padding_until
        step.inspects_loss |= self._is_holding
        self._steps += 1

    def on_state_loaded(self, step: Step) -> None:
        loads = self._listeners.find(LoadTracker)
        if not loads.is_swap:
            self._repeat("resume" if loads.has_loaded_optimizer else "load")

    def on_backward_begin(self, step: Step, roots: Any, loss_nodes: list[Any]) -> None:
        if self._is_holding and not self._regression_targets:
            nodes = (node for node in loss_nodes if op(node) in _REGRESSIONS)
            saved = (torch_internals.saved_by(node).get("target") for node in nodes)
            self._regression_targets = [t.detach() for t in saved if isinstance(t, Tensor)]

    def on_gradients_checked(self, step: Step, optimizer: OptimizerHook | None) -> None:
        if not self._is_holding or step.is_profiled:
            return
        self._is_holding = False
        self._audit_step(step)

    def before_close(self, step: Step, error: BaseException | None) -> None:
        if self._is_forced and not self._has_run and step.backwards and error is None:
            self._due_at = -1  # the run is short, so its last step has to do
            self._audit_step(step)
        self._previous = {}
        if not self._has_run:
            self._give_up(step, list(EXPERIMENTS), "the run had too few ordinary steps")

    def _look_for_reasons(self) -> None:
        if self._validation.count:
            self._repeat("validation")
        findings = list(self._dispatcher.findings.values())
        if any(finding.kind in _UNEXPLAINED and finding.is_alarm for finding in findings):
            self._repeat("no progress")

    def _repeat(self, reason: str) -> None:
        """Plan another round, once for each reason, if it fits the budget."""
        if reason not in self._reasons_used:
            self._reasons_used.add(reason)
            if self._due_at is None and self._seconds_left() >= self._last_round / 2:
                self._due_at = self._steps + 1

    def _seconds_left(self) -> float:
        if self._is_forced:
            return math.inf
        budget = max(_BUDGET_SECONDS, _BUDGET_STEPS * self._step_seconds)
        return _USABLE_BUDGET * budget - self._spent

    def _audit_step(self, step: Step) -> None:
        # The shortest, since a step may include compiling, or a pause.
        self._step_seconds = min(self._step_seconds, self._step_buffer.step_seconds())
        self._listeners.on_audit_begin()
        self._stopwatch = _Stopwatch()
        try:
            snapshot = self._step_buffer.snapshot()
            if self._due_at is None:
                self._check_padding(step, snapshot)
            elif self._steps > self._due_at:
                self._due_at = None
                self._run_round(step, snapshot)
                self._last_round = self._stopwatch.busy()
            else:
                last = {call.layer: index for index, call in enumerate(snapshot.forwards)}
                self._previous = {layer: _held(step, snapshot, i) for layer, i in last.items()}
        finally:
            self._spent += self._stopwatch.busy()
            self._regression_targets = []
            self._weights = {}
            self._limits = None
            self._listeners.on_audit_end()

    def _run_round(self, step: Step, snapshot: StepSnapshot) -> None:
        previous = self._previous
        self._previous = {}
        if is_sharded(self._model) and not self._gather(step):
            return
        if snapshot.gap is not None:
            self._give_up(step, list(EXPERIMENTS), f"the step is not held: {snapshot.gap}")
            return
        padded, has_mask = self._find_padded(step, snapshot)
        if has_mask and padded is None and not self._has_run and not self._weights:
            self._seeks_padding_until = self._steps + _STEPS_TO_FIND_PADDING
        layers = [call.layer for call in snapshot.forwards]
        firsts = [layers.index(layer) for layer in dict.fromkeys(layers)][:_MAX_MODULES]
        for index in firsts:
            held = self._with_regression_offset(_held(step, snapshot, index), snapshot)
            self._run(step, snapshot, held, previous.get(layers[index]), list(EXPERIMENTS))
        if padded is not None and padded not in firsts:
            self._run(step, snapshot, _held(step, snapshot, padded), None, [_PADDING])

    def _gather(self, step: Step) -> bool:
        """Gather sharded weights, and return whether that worked.

        Only the first round does so, since the ranks may not agree on the reasons for another.
        """
        self._reasons_used.update(_REASONS)
        if not self._is_forced:
            self._skip(step, list(EXPERIMENTS), "the weights are sharded over the ranks")
            return False
        try:
            self._weights = gather_weights(self._model, self._dispatcher.writer.job)
        except ReplayError as error:
            self._give_up(step, list(EXPERIMENTS), f"the weights were not gathered: {error}")
        return bool(self._weights)

    def _check_padding(self, step: Step, snapshot: StepSnapshot) -> None:
        """Run the experiment on padding, if this batch has some and the first round's had none."""
        if self._seconds_left() < self._last_round / 2:
            self._seeks_padding_until = 0
        elif (padded := self._find_padded(step, snapshot)[0]) is not None and not snapshot.gap:
            self._seeks_padding_until = 0
            self._run(step, snapshot, _held(step, snapshot, padded), None, [_PADDING])

    def _find_padded(self, step: Step, snapshot: StepSnapshot) -> tuple[int | None, bool]:
        """Return the index of the first call with padding, and whether any call has a mask."""
        has_mask = False
        with torch_internals.unobserved():
            for index in range(min(len(snapshot.forwards), _MAX_CALLS)):
                samples = _held(step, snapshot, index).samples(self._model, snapshot.batch_dim)
                has_mask |= samples.roles.mask is not None
                if find_padding(samples):
                    return index, has_mask
        return None, has_mask

    def _with_regression_offset(self, held: HeldCall, snapshot: StepSnapshot) -> HeldCall:
        if held.supervision is not None or not self._regression_targets:
            return held
        with torch_internals.unobserved():
            samples = held.samples(self._model, snapshot.batch_dim)
            return HeldCall(held.call, None, offset_of_targets(samples, self._regression_targets))

    def _run(
        self,
        step: Step,
        snapshot: StepSnapshot,
        held: HeldCall,
        previous: HeldCall | None,
        chosen: list[tuple[str, str]],
    ) -> None:
        self._has_run = True
        inputs = tensor_leaves(held.call.inputs)
        devices = accelerators([*self._model.parameters(), *inputs])
        self._limits = self._limits or Limits.for_diagnosis(devices, self._step_seconds)
        sandbox = Sandbox(self._model, inputs, self._limits, allow_in_process=self._is_forced)
        arguments = held, self._weights, previous, chosen, snapshot.batch_dim, step.number
        seconds = self._seconds_left() - self._stopwatch.busy()
        starting = _Stopwatch()

        def experiments(isolation: Isolation) -> list[Fact]:
            # Not `busy`, since a child's CPU time begins at zero.
            left = seconds - min(starting.elapsed(), _MAX_START_SECONDS)
            return run_experiments(self._model, *arguments, left, isolation)

        try:
            if seconds <= 0:
                raise OutOfTimeError
            facts = sandbox.run(experiments)
        except OutOfTimeError:
            self._skip(step, chosen, OUT_OF_TIME)
        except NotIsolatedError as error:
            self._reasons_used.update(_REASONS)
            self._seeks_padding_until = 0
            self._skip(step, chosen, str(error))
        except ReplayError as error:
            self._give_up(step, chosen, f"the model could not be run again: {error}")
        else:
            for fact in facts:
                self._dispatcher.add_fact(fact)

    def _skip(self, step: Step, chosen: list[tuple[str, str]], reason: str) -> None:
        self._has_run = True
        for kind, method in chosen:
            self._dispatcher.add_fact(not_run(kind, step.number, method, reason))

    def _give_up(self, step: Step, chosen: list[tuple[str, str]], reason: str) -> None:
        self._has_run = True
        for kind, method in chosen:
            self._dispatcher.add_fact(not_applicable(kind, step.number, method, reason))


class _Stopwatch:
    """Measures the time since it was created."""

    def __init__(self) -> None:
        self._began_at = time.monotonic()
        self._cpu_at_start = _cpu_seconds()

    def elapsed(self) -> float:
        return time.monotonic() - self._began_at

    def busy(self) -> float:
        """Return the elapsed time, without what a busy machine gave to other programs."""
        return min(self.elapsed(), _cpu_seconds() - self._cpu_at_start)


def _cpu_seconds() -> float:
    times = os.times()
    return time.process_time() + times.children_user + times.children_system


def _held(step: Step, snapshot: StepSnapshot, index: int) -> HeldCall:
    heads = [supervision for supervision in step.supervision if supervision.call == index]
    supervision = min(heads, key=lambda head: head.offset != 1, default=None)
    return HeldCall(snapshot.forwards[index], supervision)
