"""Converts watchpoints to and from plain data, for TOML files and the run's manifest."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from tensorvitals.core.errors import UsageError
from tensorvitals.core.utils.toml import read_toml
from tensorvitals.rules.engine.rule import Rule
from tensorvitals.rules.watchpoints import changes, thresholds
from tensorvitals.rules.watchpoints.base import Watchpoint, assign_kinds

_CLASSES: tuple[type[Watchpoint], ...] = (
    thresholds.TensorTooLarge,
    thresholds.TensorTooSmall,
    thresholds.TensorRange,
    thresholds.TensorAllZero,
    thresholds.TensorOverflow,
    changes.TensorChangeAboveThreshold,
    changes.TensorChangeBelowThreshold,
    changes.TensorUnchanged,
)
_FORM = 'Begin each with a line [[watchpoint]], and then one such as condition = "TensorOverflow".'


def from_toml(path: str | os.PathLike[str]) -> list[Rule]:
    """Read watchpoints from a TOML file.

    Args:
        path: A file of `[[watchpoint]]` tables. Each has a `condition`, which is a watchpoint's
            class name or kind, and that watchpoint's settings.

    Returns:
        The watchpoints, for the `rules` argument of `watch`, `start` or `check`.

    Raises:
        ReadError: The file cannot be read, is too large, or is not TOML.
        UsageError: The file has no watchpoints, or an entry is invalid.

    Example:
        ```toml
        [[watchpoint]]
        condition = "TensorTooSmall"
        signals = "weight_grad"
        abs_mean_lt = 1e-9
        ```
    """
    if not isinstance(path, str | os.PathLike):
        raise UsageError(f"from_toml takes the path of a file, but got {path!r}.")
    document = read_toml(Path(path).expanduser(), "watchpoints", "[[watchpoint]]")
    entries = document.pop("watchpoint", [])
    if document:
        raise UsageError(f"{path} has {next(iter(document))!r}, which is not a watchpoint. {_FORM}")
    entries = [entries] if isinstance(entries, dict) else entries
    if not entries or not isinstance(entries, list):
        raise UsageError(f"{path} has no watchpoints. {_FORM}")
    rules: list[Rule] = []
    for number, entry in enumerate(entries, start=1):
        try:
            rules.append(from_entry(entry))
            assign_kinds(rules)
        except UsageError as error:
            raise UsageError(f"{path}, watchpoint {number}: {error}") from None
    return rules


def from_entry(entry: Any) -> Watchpoint:
    if not isinstance(entry, Mapping):
        raise UsageError(f"{entry!r} is not a table. {_FORM}")
    settings = dict(entry)
    for end in ("range_start_inclusive", "range_end_inclusive"):
        if settings.get(end) in ("-inf", "inf"):  # strict JSON stores an infinite bound as text
            settings[end] = float(settings[end])
    condition = settings.pop("condition", None)
    for known in _CLASSES:
        if condition in (known.__name__, known.kind):
            return known(**settings)
    fault = "It has no `condition`" if condition is None else f"There is no condition {condition!r}"
    raise UsageError(f"{fault}. Choose from: {', '.join(known.__name__ for known in _CLASSES)}.")


def merge_watchpoints(own: list[Rule], added: list[Rule]) -> list[Rule]:
    """Return a run's watchpoints and the added ones, which replace any of the same name."""
    entries = to_entries(own)
    names = {getattr(rule, "name", None) for rule in added} - {None}
    rules = [rule for rule in own if getattr(rule, "name", None) not in names]
    rules += [
        rule
        for rule, entry in zip(added, to_entries(added), strict=True)
        if "name" in entry or entry not in entries
    ]
    assign_kinds(rules)
    # Name them all, so that they keep their kinds when one is disabled.
    return [
        from_entry(entry | {"name": rule.kind})
        for rule, entry in zip(rules, to_entries(rules), strict=True)
    ]


def is_storable(rule: Rule) -> bool:
    return type(rule) in _CLASSES


def to_entries(rules: Iterable[Rule]) -> list[dict[str, Any]]:
    return [
        {"condition": type(rule).__name__}
        | {
            name: value
            for name in rule.default_settings()
            if (value := getattr(rule, name)) is not None
        }
        for rule in rules
        if is_storable(rule)
    ]
