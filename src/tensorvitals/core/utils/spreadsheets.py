"""Keeps users' text from being taken for a formula."""

import re

_FORMULA = re.compile(r"[\t\r]|\s*[-=+@]")


def escape_formula(cell: str) -> str:
    return f"'{cell}" if _FORMULA.match(cell) else cell
