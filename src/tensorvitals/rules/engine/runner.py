"""Runs the rules on one rank's records. The result depends on the records alone, not on timing."""

import copy
import functools
import itertools
import math
from collections import deque
from collections.abc import Callable, Iterable
from operator import methodcaller
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorvitals.core.errors import UsageError
from tensorvitals.core.findings import OF_DYNAMICS, Finding
from tensorvitals.core.interrupts import reraise_interrupt
from tensorvitals.core.metric_roles import is_loss, is_objective, training_losses
from tensorvitals.core.progress import Request
from tensorvitals.core.records import (
    CADENCE,
    GRAD_NORM,
    OBJECTIVE,
    RECOVERY,
    RESTARTING_ACTIONS,
    ROW,
    SIGNALS,
    SKIPPED,
    TIMING,
    Fact,
    MetricsRecord,
    SeriesKey,
    TensorDump,
    UnitActivity,
)
from tensorvitals.core.utils.console import warn
from tensorvitals.core.utils.float_errors import ignore_float_errors
from tensorvitals.rules import BUILT_IN_RULES
from tensorvitals.rules.engine.block import Block, ColumnIndex
from tensorvitals.rules.engine.block_metrics import BlockMetrics
from tensorvitals.rules.engine.layer_predicates import is_among
from tensorvitals.rules.engine.progress import Progress
from tensorvitals.rules.engine.root_cause import RootCauseFilter
from tensorvitals.rules.engine.rule import EarlyRule, Rule, notices_losses
from tensorvitals.rules.watchpoints.base import Watchpoint, assign_kinds
from tensorvitals.rules.watchpoints.config import is_storable

# Checking a block costs about the same whatever its length. So blocks are short early in a run or
# when steps are heavy, and long where that cost would be noticeable. A heavy step that reads no
# layers is quick on its device, so there a block lasts as long as the period of the reads.
_SHORT_BLOCK = 10
_LONG_BLOCK = 100
_EARLY_STEPS = 100
_HEAVY_STEP_VALUES = 20_000_000
_MAX_BLOCK_BYTES = 8 << 20
_EARLY_PERIOD = 16  # steps between the checks of an `EarlyRule`


def check_rules(rules: Any) -> list[Rule]:
    """Validate rules and return copies, since a rule keeps state and may go to several runs."""
    listed = list(rules) if isinstance(rules, Iterable) and not isinstance(rules, str) else [rules]
    for rule in listed:
        if not isinstance(rule, Rule) or not isinstance(getattr(rule, "kind", None), str):
            raise UsageError(
                f"rules takes instances of tensorvitals.rules.Rule that set `kind`, not {rule!r}."
            )
    copies = [copy.deepcopy(rule) for rule in listed]
    assign_kinds(copies)
    return copies


def describe_rules(rules: Iterable[Rule]) -> dict[str, dict[str, Any] | None]:
    """Return each kind's settings for the run's manifest. A user's own rule has None."""
    return {
        rule.kind: {name: getattr(rule, name) for name in rule.default_settings()}
        if type(rule) in BUILT_IN_RULES
        else None
        for rule in rules
        if not is_storable(rule)  # watchpoints are stored separately
    }


class RuleRunner:
    """Collects records into blocks, calls the rules, and passes their findings to `report`.

    A fact goes to `Rule.notice` immediately. Everything else is buffered until `step_ends`
    completes a block, which goes to `Rule.check`. All findings pass through a `RootCauseFilter`.
    """

    def __init__(
        self,
        rules: list[Rule],
        series: list[SeriesKey],
        report: Callable[[Finding], None],
        request: Request | None = None,
    ) -> None:
        self._checkers = [rule for rule in rules if type(rule).check is not Rule.check]
        self._early_rules = [rule for rule in rules if isinstance(rule, EarlyRule)]
        self._checkers = [rule for rule in self._checkers if rule not in self._early_rules]
        self._fact_rules = [rule for rule in rules if type(rule).notice is not Rule.notice]
        self._loss_rules = list(filter(notices_losses, self._fact_rules))
        self._dump_readers = [r for r in rules if isinstance(r, Watchpoint) and r.elementwise]
        self._named_losses = tuple(n for rule in rules for n in getattr(rule, "loss", None) or ())
        self._causes = RootCauseFilter(report)
        self.progress = Progress(request or Request(), self._named_losses)
        self._facts: list[Fact] = []
        self._columns = ColumnIndex(series)
        self._steps_checked = 0
        self._length = _SHORT_BLOCK
        self._heavy_length = _SHORT_BLOCK
        self._first: int | None = None
        self._rows: list[bytes] = []
        self._bytes = 0
        self._metrics: list[MetricsRecord] = []
        self._units: list[UnitActivity] = []
        self._timings: list[bytes] = []
        self._profiled: list[tuple[int, int]] = []  # the first and last step of each profile
        self._logged_losses: list[Fact] = []
        # The steps, rows, metrics and facts of the open block that the early rules have seen.
        self._seen_early = 0, 0, 0, 0
        self.alarms_of_dynamics: deque[Finding] = deque(maxlen=16)
        self._recovery: Fact | None = None  # the latest action

    def add_rows(self, rows: bytes) -> None:
        self._rows.append(rows)
        self._bytes += len(rows)

    def add_timing(self, timing: bytes) -> None:
        self._timings.append(timing)

    def add_units(self, record: UnitActivity) -> None:
        self._units.append(record)

    def add_tensor(self, item: TensorDump) -> None:
        for rule in self._dump_readers:
            rule.add_tensor(item)

    def add_metric(self, step: int, name: str, value: float) -> None:
        self.add_metrics(MetricsRecord(step, 0.0, (name,), (value,)))

    def add_metrics(self, record: MetricsRecord) -> None:
        self._metrics.append(record)
        step, _, names, values = record
        for index in _loss_indices(names, self._named_losses):
            fact = Fact("loss", step, {"name": names[index], "value": values[index]})
            if names[index].startswith(OBJECTIVE):
                fact.data["name"] = OBJECTIVE  # rules tell a step's backwards apart by their order
                self.notice(fact)
            else:
                self._logged_losses.append(fact)

    def notice(self, fact: Fact) -> None:
        rules = self._loss_rules
        if fact.kind != "loss":
            rules = self._fact_rules
            self._columns.model.update(fact)
            self.progress.notice(fact)
            self._facts.append(fact)
            if fact.kind == "profiled":
                self._profiled.append((fact.step, fact.data["last_step"]))
            elif fact.kind == RECOVERY:
                self._recovery = fact
            elif fact.kind == CADENCE:
                self._heavy_length = min(max(fact.data["period"], _SHORT_BLOCK), _LONG_BLOCK)
        elif not math.isfinite(fact.data["value"]):
            self._causes.extend_nonfinite_range(fact.step)
        found: list[Finding] = []
        # As in `_call_rules`, with fewer calls, since every loss comes here.
        for rule in rules:
            try:
                if findings := rule.notice(fact):
                    found += [finding for finding in findings if rule.covers(finding.where)]
            except Exception as error:
                self._disable(rule, error)
        if found:
            self._causes.submit(found)

    def notice_logged_losses(self) -> None:
        """Check the logged losses, held until now since layers may give a better diagnosis."""
        losses = self._logged_losses
        self._logged_losses = []
        if len(losses) > 1:  # so that a NaN in one part is known to have left the total finite
            losses.sort(key=lambda fact: not math.isfinite(fact.data["value"]))
        for fact in losses:
            self.notice(fact)

    def step_ends(self, step: int, is_last: bool = False) -> None:
        if self._logged_losses:
            self.notice_logged_losses()
        if self._dump_readers:
            self._call_rules(self._dump_readers, methodcaller("step_ends", step))
        if self._first is None:
            self._first = step
        is_full = step - self._first + 1 >= self._length or self._bytes > _MAX_BLOCK_BYTES
        restarts = False
        if (recovery := self._recovery) is not None:
            self._drop_if_skipped(step)
            restarts = recovery.step == step and recovery.data["action"] in RESTARTING_ACTIONS
        if is_last or is_full or restarts:
            self._check_early(range(self._first, step + 1), is_last)
            self._seen_early = 0, 0, 0, 0
            self._check(range(self._first, step + 1), is_last)
        elif not step % _EARLY_PERIOD:
            self._check_early(range(self._first, step + 1), is_last)
        if restarts:
            self._restart_rules_of_dynamics()

    def _drop_if_skipped(self, step: int) -> None:
        """Keep a bad batch that was not trained on from looking like a fault of the training."""
        own = list(itertools.takewhile(lambda r: r.step >= step, reversed(self._metrics)))[::-1]
        if not any(record.step == step and SKIPPED in record.names for record in own):
            return
        self._metrics[-len(own) :] = [
            record
            for record in own
            if record.step > step
            or not (training_losses(record.names) or GRAD_NORM in record.names)
        ]
        if self._rows and np.frombuffer(self._rows[-1], ROW)["step"][:1].tolist() == [step]:
            self._rows[-1] = b""

    def _restart_rules_of_dynamics(self) -> None:
        """After a rewind these rules' baselines are out of date, and a relapse is a new fault."""
        self._steps_checked = 0  # it is as likely now as at the start, so it is looked for as often
        self._length = _SHORT_BLOCK
        for rule in {*self._checkers, *self._early_rules}:
            if rule.kind in OF_DYNAMICS and type(rule) in BUILT_IN_RULES:
                settings = {name: getattr(rule, name) for name in rule.default_settings()}
                rule.__dict__ = vars(type(rule)(**settings))

    @ignore_float_errors
    def _check_early(self, span: range, is_last: bool) -> None:
        """Run the early rules on the steps of the open block that they have not seen."""
        steps, chunks, metrics, facts = self._seen_early
        self._seen_early = len(span), len(self._rows), len(self._metrics), len(self._facts)
        series = self._columns.series
        of_probes, of_weights = self._columns.cached(
            "early", len(series), lambda: _probes_and_weights(series)
        )
        rows = np.frombuffer(b"".join(self._rows[chunks:]), ROW)
        probed = rows[of_probes[rows["series"]]]
        signals = {series[index].signal for index in set(probed["series"].tolist())}
        rules = [rule for rule in self._early_rules if rule.applies_to(signals)]
        if rules and span[steps:]:
            shown = probed if len(probed) else rows[of_weights[rows["series"]]][-1:]
            rows = rows[np.isin(rows["step"], shown["step"])]
            records = (
                BlockMetrics(self._metrics[metrics:]),
                list[UnitActivity](),
                self._facts[facts:],
            )
            block = Block(span[steps:], rows, self._columns, *records, self.progress, is_last)
            self._call_rules(rules, methodcaller("check", block))

    def _check(self, span: range, is_last: bool) -> None:
        rows = np.frombuffer(b"".join(self._rows), ROW)
        records = BlockMetrics(self._metrics), self._units, self._facts
        block = Block(span, rows, self._columns, *records, self.progress, is_last)
        block.timings = self._timings_of_training()
        self._facts = []
        self._timings = []
        self._first = None
        self._rows = []
        self._bytes = 0
        self._units = []
        self._metrics = []
        self._steps_checked += len(span)
        is_heavy = rows["count"].sum() > _HEAVY_STEP_VALUES * len(span)
        if self._steps_checked >= _EARLY_STEPS:
            self._length = self._heavy_length if is_heavy else _LONG_BLOCK
        self._check_block(block)

    @ignore_float_errors
    def _check_block(self, block: Block) -> None:
        self.progress.update(block)
        if self._causes.has_seen_nonfinite and (block.stats("weight").nans[-1:] > 0).any():
            self._causes.extend_nonfinite_range(block.last)
        self._call_rules(self._checkers, methodcaller("check", block))

    def _timings_of_training(self) -> NDArray[np.void]:
        """Return the timings without the profiled steps, which are slow and use extra memory."""
        timings = np.frombuffer(b"".join(self._timings), TIMING)
        for first, last in self._profiled:
            timings = timings[(timings["step"] < first) | (timings["step"] > last)]
        return timings

    def _call_rules(self, rules: Iterable[Rule], call: Callable[[Rule], Iterable[Finding]]) -> None:
        found: list[Finding] = []
        for rule in rules:
            try:
                found += (finding for finding in call(rule) or () if rule.covers(finding.where))
            except Exception as error:
                self._disable(rule, error)
        if found:
            self.alarms_of_dynamics += (f for f in found if f.is_alarm and f.kind in OF_DYNAMICS)
            self._causes.submit(found)

    def _disable(self, rule: Rule, error: Exception) -> None:
        reraise_interrupt(error)
        self._checkers = [other for other in self._checkers if other is not rule]
        self._early_rules = [other for other in self._early_rules if other is not rule]
        self._fact_rules = [other for other in self._fact_rules if other is not rule]
        self._loss_rules = [other for other in self._loss_rules if other is not rule]
        self._dump_readers = [other for other in self._dump_readers if other is not rule]
        warn(
            f"the rule {rule.kind!r} raised {error!r} and is switched off. "
            "Training, recording and the other rules continue."
        )


def _probes_and_weights(series: list[SeriesKey]) -> NDArray[np.bool_]:
    """Return a mask of the probes' series, and one of the weights'."""
    signals = [key.signal for key in series]
    return np.stack([~is_among(signals, SIGNALS), is_among(signals, ["weight"])])


@functools.lru_cache(maxsize=4096)
def _loss_indices(names: tuple[str, ...], named: tuple[str, ...]) -> tuple[int, ...]:
    return tuple(
        index
        for index, name in enumerate(names)
        if is_objective(name) or is_loss(name) or name in named
    )
