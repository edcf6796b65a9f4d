"""Decides when the experiments run, and on which call, within a budget of time."""

import functools
import math
import time
from typing import Any, Literal

from torch import Tensor

from tensorvitals import torch_internals
from tensorvitals.capture.autograd.walk import op
from tensorvitals.capture.hooks.optimizer import OptimizerHook
from tensorvitals.capture.listener import StepListener
from tensorvitals.capture.step import Step
from tensorvitals.capture.watcher import Watcher
from tensorvitals.core.checks import not_applicable, not_run
from tensorvitals.core.errors import ReplayError
from tensorvitals.debugging.audit.cached_casts import CachedCasts
from tensorvitals.debugging.audit.experiments import EXPERIMENTS, HeldCall, run_experiments
from tensorvitals.debugging.audit.future_leak import offset_of_targets
from tensorvitals.debugging.audit.padding_leak import find_padding
from tensorvitals.debugging.audit.validation import ValidationPasses
from tensorvitals.debugging.tracing.limits import Limits
from tensorvitals.debugging.tracing.rng_autocast import accelerators
from tensorvitals.debugging.tracing.sandbox import NotIsolatedError, Sandbox
from tensorvitals.debugging.tracing.snapshot import StepSnapshot
from tensorvitals.debugging.tracing.step_buffer import StepSnapshotBuffer
from tensorvitals.pipeline.dispatcher import RecordDispatcher
from tensorvitals.torch_internals.pytree import tensor_leaves

# By the third step, layers that begin at zero pass something on, and there is a previous batch.
_FIRST_STEP = 2
_BUDGET_STEPS = 10
_BUDGET_SECONDS = 1.0
_STEPS_TO_FIND_PADDING = 8
_MAX_MODULES = 2
_MAX_CALLS = 8
_UNEXPLAINED = ("plateau", "loss_spike")
_REASONS = ("validation", "load", "no progress")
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
        self._spent = 0.0
        self._last_round = 0.0
        self._step_seconds = 0.0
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
        self._repeat("load")

    def on_backward_begin(self, step: Step, roots: Any, loss_nodes: list[Any]) -> None:
        if self._is_holding and not self._regression_targets:
            nodes = (node for node in loss_nodes if op(node) in _REGRESSIONS)
            saved = (torch_internals.saved_by(node).get("target") for node in nodes)
            self._regression_targets = [t.detach() for t in saved if isinstance(t, Tensor)]

    def on_gradients_checked(self, step: Step, optimizer: OptimizerHook | None) -> None:
        if not self._is_holding or step.is_profiled:
            return
        self._is_holding = False
        self._listeners.on_audit_begin()
        began_at = time.monotonic()
        try:
            self._audit_step(step)
        finally:
            self._spent += time.monotonic() - began_at
            self._regression_targets = []
            self._listeners.on_audit_end()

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
            if self._due_at is None and self._can_afford(self._last_round):
                self._due_at = self._steps + 1

    def _can_afford(self, seconds: float) -> bool:
        return self._spent + seconds <= self._budget()

    def _budget(self) -> float:
        if self._is_forced:
            return math.inf
        return max(_BUDGET_SECONDS, _BUDGET_STEPS * self._step_seconds)

    def _audit_step(self, step: Step) -> None:
        self._limits = None
        self._step_seconds = self._step_buffer.step_seconds()
        snapshot = self._step_buffer.snapshot()
        is_due = self._due_at is not None and self._steps > self._due_at
        with torch_internals.unobserved():
            calls = [self._hold(step, snapshot, i) for i in range(len(snapshot.forwards))]
            samples = [held.samples(self._model, snapshot.batch_dim) for held in calls[:_MAX_CALLS]]
            padded = next((i for i, one in enumerate(samples) if find_padding(one)), None)
        previous = self._previous
        self._previous = {}
        if not is_due:
            if self._due_at is not None:
                self._previous = {held.call.layer: held for held in calls}
            elif padded is not None and self._can_afford(self._last_round / 2):
                self._seeks_padding_until = 0
                self._run(step, snapshot, calls[padded], None, [_PADDING])
            return
        self._due_at = None
        if not self._has_run and padded is None and any(one.roles.mask for one in samples):
            self._seeks_padding_until = self._steps + _STEPS_TO_FIND_PADDING
        if snapshot.gap is not None:
            self._give_up(step, list(EXPERIMENTS), f"the step is not held: {snapshot.gap}")
            return
        began_at = time.monotonic()
        for layer in list(dict.fromkeys(held.call.layer for held in calls))[:_MAX_MODULES]:
            first = next(held for held in calls if held.call.layer == layer)
            self._run(step, snapshot, first, previous.get(layer), list(EXPERIMENTS))
        self._last_round = time.monotonic() - began_at
        if padded is not None and not find_padding(samples[0]):
            self._run(step, snapshot, calls[padded], None, [_PADDING])

    def _hold(self, step: Step, snapshot: StepSnapshot, index: int) -> HeldCall:
        call = snapshot.forwards[index]
        heads = [supervision for supervision in step.supervision if supervision.call == index]
        supervision = min(heads, key=lambda head: head.offset != 1, default=None)
        held = HeldCall(call, supervision)
        if supervision is not None or not self._regression_targets:
            return held
        samples = held.samples(self._model, snapshot.batch_dim)
        return HeldCall(call, None, offset_of_targets(samples, self._regression_targets))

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
        arguments = held, previous, chosen, snapshot.batch_dim, step.number, self._budget()
        experiments = functools.partial(run_experiments, self._model, *arguments)
        try:
            facts = sandbox.run(experiments)
        except NotIsolatedError as error:
            self._reasons_used.update(_REASONS)
            self._seeks_padding_until = 0
            for kind, method in chosen:
                self._dispatcher.add_fact(not_run(kind, step.number, method, str(error)))
        except ReplayError as error:
            self._give_up(step, chosen, f"the model could not be run again: {error}")
        else:
            for fact in facts:
                self._dispatcher.add_fact(fact)

    def _give_up(self, step: Step, chosen: list[tuple[str, str]], reason: str) -> None:
        self._has_run = True
        for kind, method in chosen:
            self._dispatcher.add_fact(not_applicable(kind, step.number, method, reason))
