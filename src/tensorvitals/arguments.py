"""Checks of a user's arguments that several packages share."""

import operator
from typing import Any

from tensorvitals.errors import UsageError

_LARGEST = 2**62 - 1  # which leaves room for arithmetic in int64


def whole_number(argument: str, value: Any, least: int | None, most: int = _LARGEST) -> int:
    """NumPy's integers will do, and True will not."""
    try:
        number = None if isinstance(value, bool) else operator.index(value)
    except TypeError:
        number = None
    if number is not None and (least is None or least <= number) and number <= most:
        return number
    limits = "" if least is None else f" from {least}"
    if most < _LARGEST or (number is not None and number > most):
        limits += f" {'to' if limits else 'up to'} {most:,}"
    raise UsageError(f"{argument} takes a whole number{limits}, but got {value!r}.")
