"""What a rule is, and how its settings are checked."""

import inspect
import math
import numbers
from collections.abc import Iterable
from typing import Any

from tensorvitals.core.errors import UsageError
from tensorvitals.core.findings import Finding
from tensorvitals.core.module_names import is_under
from tensorvitals.core.records import Fact
from tensorvitals.rules.engine.block import Block

Names = tuple[str, ...] | None


class Rule:
    """Set `kind`, and override `check` or `notice`. Each run works on a copy of its own.

    Every annotated class attribute with a default is a setting, which the constructor takes by
    keyword. `layers` and `exclude` are name patterns, as in `watch`.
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
        """Set up whatever the rule remembers from block to block."""

    def check(self, block: Block) -> Iterable[Finding]:
        """Judge the next few steps. Every step comes in exactly one block."""
        return ()

    def notice(self, fact: Fact) -> Iterable[Finding]:
        """Judge something at once, while its step is still running."""
        return ()

    def finding(self, *, severity: str = "warning", advice: str = "", **fields: Any) -> Finding:
        return Finding(kind=self.kind, severity=severity, advice=advice, **fields)

    def covers(self, name: str) -> bool:
        """Findings about other layers are dropped. The model itself, "", is always covered."""
        asked = self.layers is None or is_under(name, self.layers)
        return not name or (asked and not is_under(name, self.exclude or ()))

    @classmethod
    def default_settings(cls) -> dict[str, Any]:
        names = (name for base in cls.__mro__ for name in inspect.get_annotations(base))
        return {
            name: getattr(cls, name)
            for name in names
            if name != "kind" and not name.startswith("_") and hasattr(cls, name)
        }


def _checked(rule: str, name: str, value: Any, default: Any) -> Any:
    """A setting must be of the same sort as its default."""

    def refuse(wanted: str) -> UsageError:
        return UsageError(f"{rule}'s {name} takes {wanted}, but got {value!r}.")

    if name in ("layers", "exclude", "loss", "validation_loss") and default is None:
        if value is None:
            return None
        several = isinstance(value, Iterable) and not isinstance(value, str)
        names = tuple(value) if several else (value,)
        if not all(isinstance(item, str) for item in names):
            raise refuse("a name or a list of names")
        return names
    if isinstance(default, bool) or not isinstance(default, int | float):
        return value
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not math.isfinite(value):
        raise refuse("a finite number")
    if name in ("steps", "evaluations"):
        if not isinstance(value, numbers.Integral) or int(value) < 1:
            raise refuse("a whole number from 1")
        return int(value)
    if default > 0 and float(value) <= 0:
        raise refuse("a number above 0")
    if name.endswith("share") and float(value) > 1:
        raise refuse("a share, which is at most 1")
    return int(value) if isinstance(value, numbers.Integral) else float(value)
