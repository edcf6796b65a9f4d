"""The base class of all rules, and the validation of their settings."""

import inspect
import math
import numbers
from collections.abc import Callable, Collection, Iterable
from typing import Any, TypeVar

from tensorvitals.core.errors import UsageError
from tensorvitals.core.findings import Finding, Withdrawn
from tensorvitals.core.module_names import is_under
from tensorvitals.core.records import Fact
from tensorvitals.rules.engine.block import Block

Names = tuple[str, ...] | None
Notice = TypeVar("Notice", bound=Callable[..., Iterable[Finding]])

_ignoring_losses: set[Callable[..., Iterable[Finding]]] = set()


def ignores_losses(notice: Notice) -> Notice:
    """Mark a `notice` that has no use for the facts of kind "loss", which come in every step."""
    _ignoring_losses.add(notice)
    return notice


def notices_losses(rule: "Rule") -> bool:
    """Return whether the rule is to be given the facts of kind "loss"."""
    return type(rule).notice not in _ignoring_losses


class Rule:
    """Base class for a check that turns a run's records into findings.

    A subclass sets `kind`, and overrides `check` or `notice`. Every annotated class attribute with
    a default is a setting, which the constructor takes by keyword. Each run works on its own deep
    copy of the rule. A rule that raises is disabled with one warning.

    Args:
        **settings: Values for the rule's settings. Every rule has `layers` and `exclude`.

    Attributes:
        kind: The kind of the rule's findings, which `on_fault` and `check --off` refer to.
        layers: Name patterns, as in `watch`, of the modules to report on, with their submodules. By
            default, all. Findings about the whole model, whose `where` is `""`, are always kept.
        exclude: Name patterns of the modules not to report on.

    Raises:
        UsageError: A setting is unknown, or its value is invalid.

    Example:
        ```python
        class LargeWeights(vitals.rules.Rule):
            kind = "large_weights"
            limit: float = 100.0  # a setting: LargeWeights(limit=5)

            def check(self, block):
                weights = block.stats("weight")
                for row, column in np.argwhere(weights.max > self.limit)[:1]:
                    step = int(weights.steps[row])
                    name = weights.names[column]
                    yield self.finding(step=step, where=name, message=f"{name} is large")


        vitals.watch(model, optimizer, rules=[*vitals.rules.defaults(), LargeWeights()])
        ```
    """

    kind: str
    layers: Names = None
    exclude: Names = None

    def __init__(self, /, **settings: Any) -> None:
        known = self.default_settings()
        for name, value in settings.items():
            if name not in known:
                raise UsageError(
                    f"{type(self).__name__} has no setting {name!r}. It has: {', '.join(known)}."
                )
            setattr(self, name, _checked(type(self).__name__, name, value, known[name]))
        self.prepare()

    def prepare(self) -> None:
        """Initialise the state that the rule keeps between blocks. The constructor calls this."""

    def check(self, block: Block) -> Iterable[Finding]:
        """Check the next block of steps. Every step is in exactly one block.

        A block has 10 steps, or 100 after the first 100 steps of a small model. The last block is
        checked when the run closes.

        Args:
            block: The statistics, metrics and timings of those steps.

        Returns:
            Any findings, made with `finding`. The method may be a generator.
        """
        return ()

    def notice(self, fact: Fact) -> Iterable[Finding]:
        """Check one event immediately, without waiting for the end of the block.

        Args:
            fact: The event, with a `kind`, a `step` and a `data` dict. Each value of a loss is a
                fact of kind "loss", whose data has `name` and `value`.

        Returns:
            Any findings, made with `finding`.
        """
        return ()

    def finding(self, *, severity: str = "warning", advice: str = "", **fields: Any) -> Finding:
        """Create a finding of this rule's kind.

        Args:
            severity: "note", "warning" or "error". The last two are alarms, and are printed.
            advice: What to try. It is printed after "Try:".
            **fields: Other fields of `Finding`. `step`, `where` and `message` are required.

        Returns:
            The finding. Once reported, it replaces any earlier one of the same kind, step and
            `where`.
        """
        return Finding(kind=self.kind, severity=severity, advice=advice, **fields)

    def withdraw(self, finding: Finding) -> Finding:
        """Take back a finding that has proved wrong. Return the result as you would a finding.

        Args:
            finding: A finding that this rule has reported.
        """
        return Withdrawn(**vars(finding))

    def covers(self, name: str) -> bool:
        """Return whether `layers` and `exclude` select a name. Findings about others are dropped.

        Args:
            name: The name of a module or parameter. The model itself, `""`, is always selected.
        """
        asked = self.layers is None or is_under(name, self.layers)
        return not name or (asked and not is_under(name, self.exclude or ()))

    @classmethod
    def default_settings(cls) -> dict[str, Any]:
        """Return the default value of each of the rule's settings, by name."""
        names = (name for base in cls.__mro__ for name in inspect.get_annotations(base))
        return {
            name: getattr(cls, name)
            for name in names
            if name != "kind" and not name.startswith("_") and hasattr(cls, name)
        }


class EarlyRule(Rule):
    """Base class for a rule that warns early, from the probes' signals and the metrics.

    Its `check` is given short blocks: one ends with every step that is a multiple of 16, in which
    the built-in probes run, and with every ordinary block. Every step is in exactly one, live and
    in `vitals.check`. Such a block has the metrics, the facts, and the statistics of its `steps`,
    which are those in which a probe ran or, if none did, the last in which weights were read. It
    has no units or timings, and its `progress` is that of the latest ordinary block.

    `check` runs six times as often as that of other rules, so it should return early while all is
    well. A subclass that needs a probe names its signal in `_signal`. It is then called only for
    the blocks that have the signal, and costs nothing in a run without it.
    """

    _signal: str | None = None

    def applies_to(self, signals: Collection[str]) -> bool:
        """Return whether to check a block that has these signals.

        Args:
            signals: The probes' signals that the block has statistics for.
        """
        return self._signal is None or self._signal in signals


def _checked(rule: str, name: str, value: Any, default: Any) -> Any:
    """Return a setting's value, validated against the type and sign of its default."""

    def invalid(wanted: str) -> UsageError:
        return UsageError(f"{rule}'s {name} takes {wanted}, but got {value!r}.")

    if name in ("layers", "exclude", "loss", "validation_loss") and default is None:
        if value is None:
            return None
        several = isinstance(value, Iterable) and not isinstance(value, str)
        names = tuple(value) if several else (value,)
        if not all(isinstance(item, str) for item in names):
            raise invalid("a name or a list of names")
        return names
    if isinstance(default, bool) or not isinstance(default, int | float):
        return value
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not math.isfinite(value):
        raise invalid("a finite number")
    if name in ("steps", "evaluations"):
        if not isinstance(value, numbers.Integral) or int(value) < 1:
            raise invalid("a whole number from 1")
        return int(value)
    if default > 0 and float(value) <= 0:
        raise invalid("a number above 0")
    if name.endswith("share") and float(value) > 1:
        raise invalid("a fraction, which is at most 1")
    return int(value) if isinstance(value, numbers.Integral) else float(value)
