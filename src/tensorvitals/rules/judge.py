"""Feeds one rank's records to the rules, in a way that depends on the records alone."""

import copy
import functools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from tensorvitals.console import warn
from tensorvitals.errors import UsageError
from tensorvitals.findings import Finding, is_loss
from tensorvitals.records import OBJECTIVE, ROW, Fact, Series, UnitActivity
from tensorvitals.rules.base import Rule
from tensorvitals.rules.block import Block, Columns

# Judging a block costs about the same whatever its length, so blocks are short while a run is
# young or its steps are heavy, and long where that cost would show.
_SHORT_BLOCK, _LONG_BLOCK = 10, 100
_YOUNG_STEPS = 100
_HEAVY_STEP_VALUES = 20_000_000
_MAX_BLOCK_BYTES = 8 << 20


def check_rules(rules: Any) -> list[Rule]:
    """Return copies, since a rule keeps state and the user may give it to several runs."""
    listed = list(rules) if isinstance(rules, Iterable) and not isinstance(rules, str) else [rules]
    for rule in listed:
        if not isinstance(rule, Rule) or not isinstance(getattr(rule, "kind", None), str):
            raise UsageError(
                f"rules takes instances of tensorvitals.rules.Rule that set `kind`, not {rule!r}."
            )
    return [copy.deepcopy(rule) for rule in listed]


class Judge:
    def __init__(
        self, rules: list[Rule], series: list[Series], report: Callable[[Finding], None]
    ) -> None:
        self._rules, self._report = rules, report
        self._columns = Columns(series)
        self._steps_judged = 0
        self._length = _SHORT_BLOCK
        self._first: int | None = None
        self._rows: list[bytes] = []
        self._bytes = 0
        self._metrics: dict[str, list[tuple[int, float]]] = {}
        self._units: list[UnitActivity] = []
        self._logged_losses: list[Fact] = []

    def add_rows(self, rows: bytes) -> None:
        self._rows.append(rows)
        self._bytes += len(rows)

    def add_units(self, record: UnitActivity) -> None:
        self._units.append(record)

    def add_metric(self, step: int, name: str, value: float) -> None:
        self._metrics.setdefault(name, []).append((step, value))
        if name == OBJECTIVE:
            self.notice(Fact("loss", step, {"name": name, "value": value}))
        elif _is_loss(name):
            self._logged_losses.append(Fact("loss", step, {"name": name, "value": value}))

    def notice(self, fact: Fact) -> None:
        self._ask(lambda rule: rule.notice(fact))

    def notice_logged_losses(self) -> None:
        """These wait for the end of their step, whose layers may tell more of the same trouble."""
        losses, self._logged_losses = self._logged_losses, []
        for fact in losses:
            self.notice(fact)

    def step_ends(self, step: int, is_last: bool = False) -> None:
        self.notice_logged_losses()
        if self._first is None:
            self._first = step
        if is_last or step - self._first + 1 >= self._length or self._bytes > _MAX_BLOCK_BYTES:
            self._check(range(self._first, step + 1))

    def _check(self, span: range) -> None:
        rows = np.frombuffer(b"".join(self._rows), ROW)
        block = Block(span, rows, self._columns, self._metrics, self._units)
        self._first, self._rows, self._bytes, self._metrics, self._units = None, [], 0, {}, []
        self._steps_judged += len(span)
        is_heavy = rows["count"].sum() > _HEAVY_STEP_VALUES * len(span)
        self._length = (
            _SHORT_BLOCK if is_heavy or self._steps_judged < _YOUNG_STEPS else _LONG_BLOCK
        )
        with np.errstate(all="ignore"):
            self._ask(lambda rule: rule.check(block))

    def _ask(self, question: Callable[[Rule], Iterable[Finding]]) -> None:
        for rule in self._rules:
            try:
                for finding in question(rule) or ():
                    self._report(finding)
            except Exception as error:
                self._rules = [other for other in self._rules if other is not rule]
                warn(
                    f"the rule {rule.kind!r} raised {error!r} and is switched off. "
                    "Training, recording and the other rules continue."
                )


_is_loss = functools.lru_cache(maxsize=4096)(is_loss)
