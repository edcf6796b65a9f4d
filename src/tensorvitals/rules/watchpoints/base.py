"""The base class of watchpoints: tensor selection, thresholds and kinds."""

import math
import numbers
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, ClassVar

from tensorvitals.core.errors import UsageError
from tensorvitals.core.findings import KINDS, SEVERITIES, Finding
from tensorvitals.core.module_names import is_under
from tensorvitals.core.records import MODES, SIGNALS, TensorDump
from tensorvitals.core.selectors import parse_signals
from tensorvitals.rules.engine.block import Block
from tensorvitals.rules.engine.rule import Names, Rule
from tensorvitals.rules.watchpoints.aggregate import HitAggregator
from tensorvitals.rules.watchpoints.condition import RELATIONS, Condition, Threshold
from tensorvitals.rules.watchpoints.evaluate import Evaluation, Outcome
from tensorvitals.rules.watchpoints.selection import ChosenSteps, checked_signals
from tensorvitals.rules.watchpoints.values import DumpMeasurer, DumpSource

_SELECTION = ("layers", "exclude", "signals", "steps", "mode")


class Watchpoint(Rule, Condition):
    """Base class for rules that compare selected tensors with thresholds.

    A setting that ends in `_gt`, `_lt` or `_ge` is a threshold, and meeting any one is a hit. A
    module's calls in one step count as one tensor. A tensor's consecutive hits are one finding, and
    a watchpoint lists its first 20 findings, at most 3 per tensor.

    Args:
        layers: Glob patterns of the modules to check, with their submodules. `""` is the model
            itself. By default, all.
        exclude: Glob patterns of the modules to leave out.
        signals: The signals to check, such as "output". By default, all built-in signals that are
            recorded. A probe's signal is checked only if it is named here.
        steps: A number, range, list, or text such as "0,5-8", "100-" or "0-900/100". By default,
            all.
        mode: "train", or "eval" for validation passes.
        severity: The severity of a hit: "note", "warning" or "error".
        name: The kind of the findings. By default it is the class's name in snake case, with "_2"
            appended for the second watchpoint of a class, and so on.

    Raises:
        UsageError: No threshold is given, or a setting is unknown or invalid.
    """

    signals: Names = None
    steps: Any = None
    mode: str = "train"
    severity: str = "warning"
    name: str | None = None
    _SIGNED: ClassVar[bool] = False  # whether a number may be negative

    def __init__(self, /, **settings: Any) -> None:
        own = self.default_settings().keys() - Watchpoint.default_settings().keys()
        for name in [name for name in settings if name in own]:
            if (value := settings.pop(name)) is not None:
                setattr(self, name, self._checked_number(name, value))
        super().__init__(**settings)

    def prepare(self) -> None:
        self._chosen = ChosenSteps(self.steps)
        self.steps = self._chosen.text
        self.signals = checked_signals(self.signals)
        for setting, choices in (("mode", MODES), ("severity", SEVERITIES)):
            if getattr(self, setting) not in choices:
                raise self.setting_error(
                    setting, f"one of {', '.join(choices)}", getattr(self, setting)
                )
        if self.name is not None:
            is_line = isinstance(self.name, str) and self.name.strip() and "\n" not in self.name
            if not is_line or self.name in KINDS:
                wanted = "a line of text, such as 'dead_relu', that is no built-in rule's kind"
                raise self.setting_error("name", wanted, self.name)
            self.kind = self.name
        if not self.limits():
            needed = ", ".join(self._thresholds())
            raise UsageError(f"{type(self).__name__} needs a threshold. It has: {needed}.")
        self._values = DumpMeasurer(self.measure, self.compares)
        self._hits = HitAggregator()
        # By signal: the number of columns seen, and the selected ones.
        self._columns: dict[str, tuple[int, list[int]]] = {}
        self._earlier: dict[str, Evaluation] = {}
        self._first_step: int | None = None
        self._has_matched = False

    def limits(self) -> list[Threshold]:
        return [
            Threshold(name, name[:-3], name[-2:], getattr(self, name))
            for name in self._thresholds()
            if getattr(self, name) is not None
        ]

    def read_from(self, source: DumpSource) -> None:
        """Read dumped tensors from a recorded run."""
        self._values.source = source

    def add_tensor(self, item: TensorDump) -> None:
        """Receive a tensor that a live run is dumping."""
        name, signal, _, mode = item.series
        is_chosen = (
            mode == self.mode and signal in (self.signals or SIGNALS) and self._selects(name)
        )
        if is_chosen and (
            self.selects_step(item.step) or self.selects_step(item.step + self.compares)
        ):
            self._values.hold(item)

    def step_ends(self, step: int) -> tuple[()]:
        self._values.step_ends(step, self.selects_step(step))
        return ()

    def selects_step(self, step: int) -> bool:
        return self.steps is None or bool(self._chosen.has(step))

    def selects_any(self, first: int, last: int) -> bool:
        return self._chosen.has_any(first, last)

    def check(self, block: Block) -> Iterable[Finding]:
        if self._first_step is None:
            self._first_step = block.first
        evaluations = list(self._evaluate(block))
        self._values.forget_results()
        self._has_matched |= any(
            (evaluation.state != Outcome.ABSENT).any() for evaluation in evaluations
        )
        self._hits.add(self.kind, self.severity, evaluations)
        if block.is_last and not self._has_matched:
            return [self._nothing_matched(block, self._first_step)]
        return list(self._hits.changed_findings(block.is_last))

    def setting_error(self, setting: str, wanted: str, value: Any) -> UsageError:
        return UsageError(f"{type(self).__name__}'s {setting} takes {wanted}, but got {value!r}.")

    def _evaluate(self, block: Block) -> Iterator[Evaluation]:
        for signal in self.signals or SIGNALS:  # a probe's signal is checked only if it is named
            own = block.with_unread_steps if signal == "weight_grad" else block
            if signal not in block.signals or not len(own.steps):
                continue
            grid = own.stats(signal, self.mode)
            seen, columns = self._columns.get(signal, (0, []))
            columns += [c for c in range(seen, len(grid.series)) if self._selects(grid.names[c])]
            self._columns[signal] = len(grid.series), columns
            if columns:
                evaluation = Evaluation(own, grid, columns, self)
                evaluation.evaluate(self._chosen, self._values, self._earlier.get(signal))
                self._earlier[signal] = evaluation
                yield evaluation

    def _selects(self, name: str) -> bool:
        """Like `covers`, except that the model itself is selected like any layer."""
        is_asked = self.layers is None or is_under(name, self.layers)
        return is_asked and not is_under(name, self.exclude or ())

    def _nothing_matched(self, block: Block, step: int) -> Finding:
        settings = {name: getattr(self, name) for name in _SELECTION}
        choice = ", ".join(f"{name}={v!r}" for name, v in settings.items() if v is not None)
        recorded = {s: names for s in block.signals if (names := block.stats(s, self.mode).names)}
        known = dict.fromkeys(name for names in recorded.values() for name in names if name)
        advice = (
            f"choose among the recorded steps, the signals {', '.join(recorded)}, and names such "
            f"as {', '.join(list(known)[:3]) or repr('')}."
            if recorded
            else f"record layers with vitals.watch(model); there are none in mode {self.mode!r}."
        )
        message = f"Watchpoint checked nothing: no recorded tensor matches {choice}."
        return self.finding(severity="note", step=step, where="", message=message, advice=advice)

    @classmethod
    def _thresholds(cls) -> list[str]:
        return [name for name in cls.default_settings() if name.split("_")[-1] in RELATIONS]

    def _checked_number(self, name: str, value: Any) -> float:
        try:
            is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
            number = float(value) if is_number else math.nan
        except OverflowError:
            number = math.nan
        if math.isnan(number) or (math.isinf(number) and not name.endswith("_inclusive")):
            raise self.setting_error(name, "a finite number", value)
        if "percentage" in name and not 0 <= number <= 100:
            raise self.setting_error(name, "a percentage from 0 to 100", value)
        if number < 0 and not self._SIGNED:
            raise self.setting_error(name, "a number from 0", value)
        return number


def check_watchpoint_signals(rules: Iterable[Rule], signals: Sequence[str]) -> None:
    """Raise UsageError if a watchpoint names a signal that is not among the run's `signals`."""
    for rule in rules:
        if isinstance(rule, Watchpoint):
            parse_signals(rule.signals or (), signals)


def assign_kinds(rules: list[Rule]) -> None:
    """Give each watchpoint a unique kind, since a run identifies findings by their kind."""
    unnamed = [rule for rule in rules if isinstance(rule, Watchpoint) and rule.name is None]
    taken = {rule.kind for rule in rules if not isinstance(rule, Watchpoint)}
    for rule in rules:
        if isinstance(rule, Watchpoint) and rule.name is not None:
            if rule.name in taken:
                raise UsageError(f"Two rules are named {rule.name!r}. Give each its own name.")
            taken.add(rule.name)
    counts: Counter[str] = Counter()
    for rule in unnamed:
        plain = type(rule).kind
        rule.kind = plain
        while rule.kind in taken:
            counts[plain] += 1
            rule.kind = f"{plain}_{counts[plain] + 1}"
        taken.add(rule.kind)
