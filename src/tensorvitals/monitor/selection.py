"""Chooses a network's modules by type and by name."""

import difflib
import re
from collections.abc import Iterable
from typing import Any

from torch import nn

from tensorvitals.core.errors import UsageError
from tensorvitals.core.module_names import matches

Instance = type | tuple[type, ...] | None
Pattern = str | re.Pattern[str]
Names = Pattern | Iterable[Pattern] | None


def select(net: nn.Module, instance: Instance, names: Names) -> list[tuple[str, nn.Module]]:
    """Return the matching modules. As in SpikingJelly a type may match none; a pattern may not."""
    if not isinstance(net, nn.Module):
        raise UsageError(f"net takes a torch.nn.Module, but got a {type(net).__name__}.")
    if instance is None:
        instance = type(net) if names is None else nn.Module
    try:
        isinstance(None, instance)
    except TypeError:
        raise UsageError(
            f"instance takes a type or a tuple of types, but got {instance!r}. "
            "To choose layers by name, use `names=`."
        ) from None
    found = [one for one in net.named_modules() if isinstance(one[1], instance)]
    if names is None:
        return found
    patterns = _patterns(names)
    known = [name for name, _ in found]
    for pattern in patterns:
        if not any(matches(name, [pattern]) for name in known):
            closest = difflib.get_close_matches(str(pattern), known, cutoff=0)
            raise UsageError(
                f"names={pattern!r} matches none of the {len(known)} modules to choose from. "
                f"Closest names: {closest}."
            )
    return [one for one in found if matches(one[0], patterns)]


def _patterns(names: Any) -> list[Pattern]:
    is_many = isinstance(names, Iterable) and not isinstance(names, str)
    patterns = list(names) if is_many else [names]
    if not patterns or not all(isinstance(one, str | re.Pattern) for one in patterns):
        raise UsageError(
            f"names takes a glob pattern, a compiled regex or a list of them, but got {names!r}."
        )
    return patterns
