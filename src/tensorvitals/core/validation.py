"""Checks of a user's arguments that several packages share."""

import operator
from typing import Any

from tensorvitals.core.errors import UsageError
from tensorvitals.core.selectors import END


def whole_number(argument: str, value: Any, least: int | None, most: int = END - 1) -> int:
    """Return `value` as an int within the limits. NumPy integers are accepted, bools are not."""
    try:
        number = None if isinstance(value, bool) else operator.index(value)
    except TypeError:
        number = None
    if number is not None and (least is None or least <= number) and number <= most:
        return number
    limits = "" if least is None else f" from {least}"
    if most < END - 1 or (number is not None and number > most):
        limits += f" {'to' if limits else 'up to'} {most:,}"
    raise UsageError(f"{argument} takes a whole number{limits}, but got {value!r}.")
