"""Checks the values that a run is given, and turns them into plain Python ones."""

import numbers
from collections.abc import Iterable, Mapping
from typing import Any

from tensorvitals.errors import UsageError


def as_floats(values: Mapping[Any, Any]) -> dict[str, float]:
    return {_checked_name(name): _as_float(name, value) for name, value in values.items()}


def as_ids(ids: Any) -> list[int | str]:
    items = ids.tolist() if hasattr(ids, "tolist") else ids
    if not isinstance(items, Iterable) or isinstance(items, str | bytes):
        raise UsageError(f"set_sample_ids takes one id for each sample, but got {ids!r}.")
    plain = (item.item() if hasattr(item, "item") else item for item in items)
    return [item if isinstance(item, int) else str(item) for item in plain]


def _checked_name(name: Any) -> str:
    if not isinstance(name, str) or not name:
        raise UsageError(f"A metric's name must be text that is not empty, but got {name!r}.")
    return name


def _as_float(name: str, value: Any) -> float:
    try:
        # Tensors, arrays and NumPy's scalars, told apart without importing their libraries.
        number = value.item() if hasattr(value, "item") else value
        if isinstance(number, numbers.Number):
            return float(number)  # type: ignore[arg-type]
        problem = f"it is a {type(number).__name__}"
    except (ValueError, RuntimeError, TypeError, OverflowError) as error:
        shape = tuple(getattr(value, "shape", ()))
        problem = f"it has shape {shape}" if shape else str(error)
    raise UsageError(
        f"Cannot log {name!r}: {problem}. Pass one real number, such as `.mean()` gives."
    )
