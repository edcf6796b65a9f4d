"""Describes how each optimizer's learning-rate scheduler advances."""

import functools
import gc
import math
from typing import Any

from torch import distributed
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from tensorvitals.capture.data.passes import LoaderPasses
from tensorvitals.capture.hooks.optimizer import OptimizerHook
from tensorvitals.capture.listener import StepListener
from tensorvitals.capture.recorder import Recorder
from tensorvitals.capture.state.epoch_counts import find_epoch_counts
from tensorvitals.capture.state.stale_scheduler import StaleScheduler, find_stale_scheduler
from tensorvitals.capture.step import Step
from tensorvitals.core.checks import checked, not_applicable
from tensorvitals.core.records import Fact
from tensorvitals.core.utils.formatting import counted
from tensorvitals.torch_internals.distributed import is_initialized

_KIND = "bad_schedule"
_FIRST_FACT = 4  # updates; then each time that their number has doubled
_ENOUGH_STEPS = 100
_FIRST_SCAN = 64  # updates without a scheduler, after which one is looked for elsewhere
_JUMP = 3.0
_MAX_JUMPS = 256

# A scheduler's attributes. They change as it advances.
SchedulerState = dict[str, Any]


class ScheduleTracker(StepListener):
    """Emits `schedule` for an optimizer with a scheduler, `stale_scheduler` and `rate_jump`."""

    def __init__(self, passes: LoaderPasses, recorder: Recorder) -> None:
        self._passes = passes
        self._sink = recorder.sink
        self._updates: dict[OptimizerHook, int] = {}
        self._rates: dict[OptimizerHook, float] = {}
        self._schedulers: dict[OptimizerHook, tuple[Optimizer, list[SchedulerState]]] = {}
        self._stale: dict[OptimizerHook, tuple[Optimizer, StaleScheduler | None]] = {}
        self._jumps = 0
        self._epoch_batches: int | None = None
        self._epoch_counts: list[int] | None = None
        self._first_rates: dict[OptimizerHook, float] = {}

    def on_update_end(self, step: Step, optimizer: OptimizerHook) -> None:
        updates = self._updates.get(optimizer, 0) + 1
        self._updates[optimizer] = updates
        if type(rate := optimizer.optimizer.param_groups[0].get("lr")) is float:
            before = self._rates.get(optimizer, rate)
            self._rates[optimizer] = rate
            if updates == 1:
                self._first_rates[optimizer] = rate
            if (rate > _JUMP * before > 0 or rate < 0 <= before) and self._jumps < _MAX_JUMPS:
                self._jumps += 1
                self._sink.add_fact(Fact("rate_jump", step.number, {"from": before, "to": rate}))
        if updates >= _FIRST_FACT and updates.bit_count() == 1:
            if (source := self._passes.latest) and (loader := source.describe()):
                self._epoch_batches = loader.batches  # at close, the latest may be validation's
            if self._epoch_counts is None and self._is_past_end(optimizer):
                self._epoch_counts = find_epoch_counts()
            self._emit_schedule(step, optimizer, is_finished=False)
            if updates >= _FIRST_SCAN:
                self._look_for_stale(step, optimizer)

    def on_state_loaded(self, step: Step) -> None:
        self._rates.clear()  # a rate that was loaded has not jumped

    def before_close(self, step: Step, error: BaseException | None) -> None:
        for optimizer in self._schedulers:
            self._emit_schedule(step, optimizer, is_finished=error is None)
        for hook, (known, stale) in self._stale.items():
            if stale is not None:
                stale.remove()
                if known is hook.optimizer:
                    self._look_for_stale(step, hook)
        if step.begun:
            for fact in self._checks(step.number):
                self._sink.add_fact(fact)

    def _checks(self, step: int) -> list[Fact]:
        if not self._updates:
            return [not_applicable(_KIND, step, "rates", "no optimizer's step was seen")]
        updates = max(self._updates.values())
        steps = counted(updates, "step")
        if updates >= _ENOUGH_STEPS:
            detail = f"the rate was not negative, stuck or early to end in {steps}"
        elif self._schedulers and updates >= 2 * _FIRST_FACT:
            detail = (
                f"the rate's sign and the scheduler's pace were checked, but {steps} are too few "
                "to judge the schedule's length"
            )
        else:
            return [not_applicable(_KIND, step, "rates", f"{steps} cannot show a schedule")]
        return [checked(_KIND, step, "rates", detail)]

    def _emit_schedule(self, step: Step, hook: OptimizerHook, is_finished: bool) -> None:
        optimizer = hook.optimizer
        groups = optimizer.param_groups
        if not (_has_initial_rate(optimizer) or self._has_fallen(hook)):
            return
        known, schedulers = self._schedulers.get(hook, (None, []))
        if known is not optimizer:
            schedulers = _scan_for_schedulers(optimizer)
            self._schedulers[hook] = optimizer, schedulers
        bases = [group.get("max_lr", group.get("initial_lr")) for group in groups]
        data = {
            "optimizer": hook.label,
            "updates": self._updates[hook],
            "base_rate": max((base for base in bases if isinstance(base, int | float)), default=0),
            "position": position_of(schedulers),
            "length": length_of(schedulers),
            "has_factors": any("lr_lambdas" in state for state in schedulers),
            "follows_metric": any("patience" in state for state in schedulers),
            "is_finished": is_finished,
            "is_first_epoch": self._is_first_epoch(hook),
            "epoch_batches": self._epoch_batches,
            "epoch_counts": self._epoch_counts or [],
            "processes": distributed.get_world_size() if is_initialized() else 1,
        }
        self._sink.add_fact(Fact("schedule", step.number, data))

    def _look_for_stale(self, step: Step, hook: OptimizerHook) -> None:
        optimizer = hook.optimizer
        known, stale = self._stale.get(hook, (None, None))
        if known is not optimizer:
            if stale is not None:
                stale.remove()
            is_scheduled = _has_initial_rate(optimizer)
            self._stale[hook] = optimizer, None if is_scheduled else find_stale_scheduler(optimizer)
        elif stale is not None and (evidence := stale.evidence(optimizer)):
            self._sink.add_fact(Fact("stale_scheduler", step.number, evidence))

    def _is_past_end(self, hook: OptimizerHook) -> bool:
        """Return whether the scheduler, or a part of it, has been stepped to its end or beyond."""
        _, parts = self._schedulers.get(hook, (None, []))
        return any((position_of([one]) or 0) >= (length_of([one]) or math.inf) for one in parts)

    def _has_fallen(self, hook: OptimizerHook) -> bool:
        """Detect what may be ReduceLROnPlateau, which leaves no mark in the optimizer."""
        rate = self._rates.get(hook, 0.0)
        return rate < self._first_rates.get(hook, rate) / 2

    def _is_first_epoch(self, hook: OptimizerHook) -> bool:
        source = self._passes.latest
        return bool(source and not source.is_exhausted and source.given >= self._updates[hook])


def find_schedulers(optimizer: Optimizer) -> list[SchedulerState]:
    """Return the schedulers of an optimizer, if one of them sets the rate by the step."""
    return _scan_for_schedulers(optimizer) if _has_initial_rate(optimizer) else []


def _has_initial_rate(optimizer: Optimizer) -> bool:
    return any("initial_lr" in group for group in optimizer.param_groups)


def _scan_for_schedulers(optimizer: Optimizer) -> list[SchedulerState]:
    """An optimizer does not refer to its schedulers, so this scans the heap."""
    found = {}
    for referrer in gc.get_referrers(optimizer):
        # Depending on Python's version, an attribute is held by the object or by its dict.
        is_scheduler = issubclass(type(referrer), LRScheduler)
        state = vars(referrer) if is_scheduler else referrer
        if type(state) is not dict or state.get("optimizer") is not optimizer:
            continue
        if "last_epoch" in state and ("base_lrs" in state or "patience" in state):
            found[id(state)] = state
    return list(found.values())


def position_of(schedulers: list[SchedulerState]) -> float | None:
    """Return how often the schedule, or the furthest of its parts, has been stepped."""
    positions = [state["last_epoch"] for state in schedulers]
    return max((at for at in positions if isinstance(at, int | float)), default=None)


def length_of(schedulers: list[SchedulerState]) -> int | None:
    """Return the position at which the schedule ends, if its settings say."""
    settings = dict(schedulers[0]) if len(schedulers) == 1 else {}
    for function in settings.get("lr_lambdas", ())[:1]:
        if isinstance(function, functools.partial):  # as transformers makes them
            settings |= function.keywords
    names = ["T_max", "total_steps", "num_training_steps"] + ["total_iters"] * ("power" in settings)
    return next((settings[name] for name in names if type(settings.get(name)) is int), None)
