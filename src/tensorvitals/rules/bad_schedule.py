"""Detects a learning rate that is negative, or is stepped at the wrong cadence."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np

from tensorvitals.core.findings import Finding
from tensorvitals.core.metric_roles import learning_rate
from tensorvitals.core.records import Fact
from tensorvitals.core.utils.formatting import counted
from tensorvitals.rules.engine.block import Block, Floats
from tensorvitals.rules.engine.loss_trend import SLOW, STALLED
from tensorvitals.rules.engine.rate_history import RateHistory, rate_names
from tensorvitals.rules.engine.rule import Rule
from tensorvitals.rules.engine.zero_start import MAX_RUN_EPOCHS, ZeroStart
from tensorvitals.rules.logged_values import LoggedZeroRate
from tensorvitals.rules.schedule_shapes import cosine_rises, find_floor, find_stairs

_NEGATIVE_STEPS = 3  # a schedule may overshoot its end by a step
_MAX_EPOCHS = 500  # a decay that took more steps than this was not meant to count epochs
_MAX_WARM_UP_EPOCHS = 90
_MIN_EPOCH_STEPS = 8
_NEVER_ROSE = "never_rose"  # a `cause`
_PER_EPOCH = (
    "if the schedule's length is in epochs, step it once an epoch; or give the length in steps."
)
_PER_UPDATE = (
    "call scheduler.step() once after each optimizer.step(), and not for each micro-batch or "
    "process; or multiply the schedule's length by {pace:.3g}."
)
_TOO_RARELY = "if the warm-up is in steps, call scheduler.step() after each optimizer.step()."


class _Schedule:
    """What is known of one optimizer's rate and scheduler."""

    def __init__(self) -> None:
        self.history = RateHistory()
        self.facts: list[dict[str, Any]] = []

    def setting(self, name: str) -> Any:
        return self.facts[-1].get(name) if self.facts else None

    def as_epochs(self, fall: int, end: int) -> int | None:
        """Return the number of epochs that a decay was meant to last, if the run shows it.

        The decay took `fall` updates, and with its warm-up `end`.
        """
        counts = self.setting("epoch_counts") or []
        if self.setting("is_finished") and (batches := self.setting("epoch_batches")):
            counts = [*counts, self.setting("updates") / batches]
        # A range may begin at 1, and a decay may be made to end in the last epoch.
        return next((int(count) for count in counts if count in (fall, fall + 1, end)), None)

    def pace(self) -> float:
        """Return how far the scheduler advances for each update, if that is steady and over 1."""
        known = [fact for fact in self.facts if fact["position"] is not None][:3]
        paces = [
            (later["position"] - earlier["position"]) / (later["updates"] - earlier["updates"])
            for earlier, later in pairwise(known)
            if later["updates"] - earlier["updates"] >= 4
        ]
        return min(paces) if paces and min(paces) > max(1.5, 0.8 * max(paces)) else 1.0


class BadSchedule(Rule):
    """Reports a learning rate that is negative, or whose schedule is stepped too often or rarely.

    Too often, the rate reaches 0 or its floor early and stays, or a cosine swings back up. Too
    rarely, the warm-up does not end. A scheduler may also drive an optimizer that is not used, or
    be given rates in place of factors. Warm restarts, cyclic rates, and one group with a negative
    rate beside others are not reported. What may be a choice is a note: the cycles of a cosine
    whose length is not the script's number of epochs, and an early floor above 0 while the loss
    falls. A rate that begins at 0 is an alarm only once a warm-up should have raised it, and a note
    if it rises.

    With no model, a logged rate is reported if it is negative, or stays 0 while the loss is level.

    Args:
        steps: The minimum number of steps for which the rate must stay at or near its lowest.
        swings: How often a cosine must have climbed back to its peak.
    """

    kind = "bad_schedule"
    steps: int = 100
    swings: int = 3

    def prepare(self) -> None:
        self._schedules: dict[str, _Schedule] = defaultdict(_Schedule)
        self._groups: dict[str, _Sign] = defaultdict(_Sign)
        self._reported: set[str] = set()  # severities
        self._logged = LoggedZeroRate(self.steps)
        self._start = ZeroStart()
        self._awaits_rise = False  # the alarm is for a rate that has not risen

    def check(self, block: Block) -> Iterator[Finding]:
        if "warning" in self._reported and not self._awaits_rise:
            return
        had_risen = self._start.rose_at is not None
        self._start.update(block)
        for fact in block.facts:
            if fact.kind == "schedule":
                self._schedules[fact.data["optimizer"]].facts.append(fact.data)
        names = rate_names(block)
        for label, own in names.items():
            self._schedules[label].history.add(block, own)
        if not self._schedules:
            yield from self._logged.check(block)
        rates = [name for own in names.values() for name in own]
        if not block.model.is_watched and (logged := learning_rate(block.metric_names)):
            rates = rates or [logged]
        if self._start.rose_at is not None and not had_risen and self._start.steps >= self.steps:
            self._awaits_rise = False
            self._reported.discard("warning")
            yield self._late_start()
        if self._awaits_rise:
            return
        found = [self._negative(block, rates)]
        found += [self._stale(fact) for fact in block.facts if fact.kind == "stale_scheduler"]
        for schedule in self._schedules.values():
            if len(schedule.history.rates) > 1 and not schedule.history.is_full:
                found += [self._too_often(schedule, block), self._too_rarely(schedule)]
                found += [self._rate_for_factor(schedule), self._several_steps(schedule)]
        for finding in sorted(filter(None, found), key=lambda finding: not finding.is_alarm)[:1]:
            if finding.severity not in self._reported:
                self._reported.add(finding.severity)
                self._awaits_rise = finding.is_alarm and finding.cause == _NEVER_ROSE
                yield finding

    def _late_start(self) -> Finding:
        """Return the note for a rate that has left 0, which replaces any alarm for it."""
        return self._describe(
            self._start.since,
            f"The learning rate was 0 until step {self._start.rose_at}",
            "The updates before that changed no weight. A warm-up that begins at 0 and is stepped "
            "by the epoch spends its whole first epoch there.",
            "unless that is intended, begin the warm-up above 0, or step it after each update.",
            "note",
        )

    def _negative(self, block: Block, names: list[str]) -> Finding | None:
        for name in names:
            self._groups[name].add(*block.curve(name))
        are_all_down = all(group.latest <= 0 for group in self._groups.values())
        for name in names:
            group = self._groups[name]
            if group.negative_steps >= _NEGATIVE_STEPS and (are_all_down or group.has_decayed):
                return self._describe(
                    group.since,
                    f"The learning rate is negative, from step {group.since}",
                    f"{name} has reached {group.latest:.3g}, so the updates raise the loss.",
                    "make the schedule as long as the run, or clamp it at 0."
                    if group.has_decayed
                    else "check the sign of the rate, and the formula that computes it.",
                    "note" if group.is_flipped else "warning",
                )
        return None

    def _too_often(self, schedule: _Schedule, block: Block) -> Finding | None:
        steps = schedule.history.steps
        rates = schedule.history.rates
        pace = schedule.pace()
        advice = _PER_EPOCH if pace == 1 else _PER_UPDATE.format(pace=pace)
        paced = "" if pace == 1 else f" The scheduler advances by {pace:.3g} for each update."
        # A schedule that has not reached its own length has several cycles by design.
        is_within_length = (schedule.setting("length") or 0) >= (len(rates) - 1) * pace
        rises = [] if is_within_length else cosine_rises(rates)
        if len(rises) >= (self.swings if pace == 1 else 1):
            since = steps[rises[0].start]
            epochs = schedule.as_epochs(len(rises[0]), rises[0].start) if pace == 1 else None
            counted_as = f" The training has {epochs:,} epochs." if epochs else ""
            return self._describe(
                since,
                f"The cosine schedule ended at step {since}, and swings back up",
                f"The rate has climbed back to {rates[rises[-1].stop]:.3g} along the same curve, "
                f"{counted(len(rises), 'time')} in {len(rates):,} steps.{paced}{counted_as}",
                advice,
                "warning" if pace > 1 or epochs else "note",  # or it may be meant to cycle
            )
        # A resumed run may begin at the very end of its decay.
        if steps[0] > 1 or (floor := find_floor(rates)) is None:
            return None
        stay = len(rates) - floor.since
        is_deep = rates[-1] <= 0.0101 * floor.peak
        if pace > 1:
            is_early = stay >= max(self.steps / 5, floor.since / 2)
        else:
            times = 2 if rates[-1] <= 1e-6 * floor.peak else 4 if is_deep else 10
            is_early = stay >= max(self.steps, floor.since * times)
        # One or two drops to a usable rate are stages.
        if not is_early or (floor.drops < (2 if is_deep else 4) and rates[-1] > 0):
            return None
        # An early floor may be a choice, so the loss must show that it is too low.
        is_too_low = block.progress.state in ((SLOW, STALLED) if is_deep else (STALLED,))
        is_fault = pace > 1 or (floor.since <= _MAX_EPOCHS and is_too_low)
        is_fault = is_fault or rates[-1] <= 1e-6 * floor.peak
        # A rate that answers to a metric may rightly end at its floor.
        has_risen = (np.diff(rates[int(rates.argmax()) :]) > 0).any()
        if has_risen or schedule.setting("follows_metric"):
            is_fault = is_fault and block.progress.state in (SLOW, STALLED)
        position = schedule.setting("position")
        if position and position <= schedule.setting("updates") / 2:
            advice = "unless that is intended, make the schedule as long as the run."
            is_fault = rates[-1] <= 0 and is_fault
        since = steps[floor.since]
        return self._describe(
            since,
            f"The learning rate's schedule ran out at step {since}",
            f"The rate fell from {floor.peak:.3g} to {rates[floor.since]:.3g} by then, and has "
            f"been no higher for {stay:,} steps.{paced}",
            advice,
            "warning" if is_fault else "note",
        )

    def _too_rarely(self, schedule: _Schedule) -> Finding | None:
        steps = schedule.history.steps
        rates = schedule.history.rates
        base = schedule.setting("base_rate") or 0.0
        is_finished = schedule.setting("is_finished")
        if len(rates) < self.steps or self._start.may_rise:
            return None
        is_zero = self._start.rose_at is None  # one of several optimizers may be held still
        is_unstepped = schedule.setting("position") == 0 and is_finished and rates[-1] <= base / 10
        if is_zero or (is_unstepped and rates[0] == rates[-1]):
            evidence = f"It has been {rates[-1]:.3g} for {len(rates):,} steps."
            if schedule.setting("position") == 0:
                evidence += f" Its scheduler, which leads to {base:.3g}, was never stepped."
            # A scheduler that is stepped by the epoch has had no turn before the first one ends.
            severity = "note" if schedule.setting("is_first_epoch") and not is_zero else "warning"
            what = "The learning rate never rose"
            return self._describe(steps[0], what, evidence, _TOO_RARELY, severity, _NEVER_ROSE)
        stairs = find_stairs(rates)
        if stairs is None or stairs.interval < _MIN_EPOCH_STEPS or rates[-1] >= base / 2:
            return None
        needed = (base - rates[0]) / stairs.height
        # A warm-up of tens of epochs is usual, but not one of hundreds. A curved one, such as
        # OneCycleLR's, begins slowly, so only its length tells.
        length = schedule.setting("length") or 0
        is_long = needed > _MAX_WARM_UP_EPOCHS if stairs.is_even else length > MAX_RUN_EPOCHS
        is_endless = is_long and rates[-1] < base / 10
        if is_endless or (is_finished and stairs.rises >= 4):
            is_in_steps = abs(length - len(rates)) <= stairs.interval
            return self._describe(
                steps[0],
                f"The warm-up advances only once in {stairs.interval:,} steps",
                f"After {len(rates):,} steps the rate is {rates[-1]:.3g}, of {base:.3g}. At this "
                f"pace the warm-up takes {needed * stairs.interval:,.0f} steps.",
                _TOO_RARELY,
                "warning" if is_long or is_in_steps else "note",  # a trial may end in its warm-up
            )
        return None

    def _stale(self, fact: Fact) -> Finding:
        seen = fact.data
        return self._describe(
            fact.step,
            f"{seen['scheduler']} drives an optimizer that is not stepped",
            f"It took that optimizer's rate from {seen['from']:.3g} to {seen['to']:.3g}. The one "
            f"that trains the same weights stayed at {seen['rate']:.3g}.",
            "create the scheduler again whenever the optimizer is replaced.",
            "warning" if seen["is_same_type"] else "note",  # another type may be another stage's
        )

    def _rate_for_factor(self, schedule: _Schedule) -> Finding | None:
        """Detect a function for LambdaLR that returns the rate, so that it is squared."""
        rates = schedule.history.rates
        base = schedule.setting("base_rate") or 0.0
        peak = float(rates.max())
        if not (schedule.setting("has_factors") and len(rates) >= self.steps and base <= 0.01):
            return None
        # A warm-up also has small factors, and so has the end of a resumed decay.
        updates = schedule.setting("updates")
        is_from_start = abs((schedule.setting("position") or 0) - updates) <= updates / 10
        is_past_peak = rates.argmax() < 0.8 * len(rates) and rates.min() < peak
        if not (is_from_start and is_past_peak and 0 < peak <= base / 99):
            return None
        return self._describe(
            schedule.history.steps[0],
            f"The learning rate peaks at {peak:.3g}, and the optimizer was given {base:.3g}",
            f"LambdaLR multiplies that by what its function returns, at most {peak / base:.3g}.",
            "return a factor from the function, which is 1 at the peak, and not the rate itself.",
            "warning" if abs(peak / base - base) <= 0.05 * base else "note",
        )

    def _several_steps(self, schedule: _Schedule) -> Finding | None:
        """Note a scheduler that advances faster than the updates. Its length may allow for that."""
        pace = schedule.pace()
        if pace == 1 or pace == schedule.setting("processes"):  # as Accelerate steps it
            return None
        length = schedule.setting("length")
        ends = f" Its {length:,} steps will last {length / pace:,.0f} updates." if length else ""
        return self._describe(
            schedule.history.steps[0],
            f"The scheduler advances by {pace:.3g} for each update",
            f"That is right only if its length was counted in the same way.{ends}",
            _PER_UPDATE.format(pace=pace),
            "note",
        )

    def _describe(
        self,
        step: Any,
        what: str,
        evidence: str,
        advice: str,
        severity: str = "warning",
        cause: str | None = None,
    ) -> Finding:
        return self.finding(
            severity=severity,
            step=int(step),
            where="",
            phase="optimizer",
            cause=cause,
            message=f"{what}\n{evidence}",
            advice=advice,
        )


class _Sign:
    """Follows whether one group's rate is negative, and how it came to be."""

    def __init__(self) -> None:
        self.latest = 0.0
        self.since = 0
        self.negative_steps = 0  # in a row
        self.has_decayed = False  # it fell gradually through 0, and was not flipped
        self.is_flipped = False  # only its sign changed, as for a phase of ascent
        self._peak = 0.0

    def add(self, steps: Any, rates: Floats) -> None:
        if len(rates) and rates.min() >= 0:
            self._peak = max(self._peak, float(rates.max()))
            self.latest = float(rates[-1])
            self.negative_steps = 0
            return
        for step, rate in zip(steps.tolist(), rates.tolist(), strict=True):
            if not rate < -1e-6 * self._peak:  # a decay to 0 may round to just below it
                self.negative_steps = 0
            elif not self.negative_steps:
                self.negative_steps = 1
                self.since = step
                self.has_decayed = self.latest - rate < self._peak / 2
                self.is_flipped = not self.has_decayed and rate == -self.latest
            else:
                self.negative_steps += 1
                self.is_flipped &= rate >= self.latest
            self._peak = max(self._peak, rate)
            self.latest = rate
