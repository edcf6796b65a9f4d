"""Parses one cell as a number or a time, as people and spreadsheets write them."""

import math
import re
import unicodedata
from collections.abc import Iterable
from datetime import datetime
from decimal import Decimal

from tensorvitals.core import read_limits

_MISSING = {"", "-", "--", "–", "—", "?", "na", "n/a", "#n/a", "<na>", "null", "none", "no log"}
_WRAPPED = re.compile(r'(?:tensor|np\.float\d+|tf\.Tensor)\(([^,()]+)[,)].*|\[([^,]+)\]|="(.*)"')
_GROUP_MARK = re.compile(r"(?<=\d)[ '\u2019](?=\d{3}(?!\d))")
_SPELLINGS = str.maketrans({"\u2212": "-", "–": "-", "∞": "inf", "\u200b": None})
_GROUPED = {
    mark: re.compile(rf"[-+]?[1-9]\d{{0,2}}(\{mark}\d{{3}})+(\{other}\d*)?")
    for mark, other in (",.", ".,")
}
_DIGITS = re.compile(r"[-+]?[\d.,]*\d[.,]?")
_WHOLE = re.compile(r"\d+|[1-9]\d{0,2}([.,]\d{3})+")


class AmbiguousCommaError(ValueError):
    """A comma could be a decimal mark or a thousands separator."""


def is_missing(cell: object) -> bool:
    return cell is None or (isinstance(cell, str) and cell.strip().lower() in _MISSING)


def find_decimal_mark(cells: Iterable[str]) -> str | None:
    """Return the decimal marks that unambiguous cells use: ".", ",", both, or None."""
    marks = set()
    for cell in cells:
        if ("," in cell or "." in cell) and _DIGITS.fullmatch(
            text := _clean_cell(cell).rstrip("% ")
        ):
            mark, other = ",." if text.rfind(",") > text.rfind(".") else ".,"
            if text.count(mark) == 1 and (other in text or not _GROUPED[mark].fullmatch(text)):
                marks.add(mark)
    return "".join(sorted(marks)) or None


def parse_number(cell: object, mark: str | None = ".") -> float | None:
    """Return a cell's value, or None if it is not a number. `mark` is the file's decimal mark."""
    if isinstance(cell, int | float) and not isinstance(cell, bool):
        return cell if isinstance(cell, float) else float(Decimal(cell))
    if not isinstance(cell, str) or "_" in (text := _clean_cell(cell)):  # `float` accepts 2024_01
        return None
    is_percentage = text.endswith("%")
    text = text.rstrip("% ")
    if _GROUPED[","].fullmatch(text) and (mark == "." or "." in text or text.count(",") > 1):
        text = text.replace(",", "")
    elif _GROUPED[","].fullmatch(text) and not mark:
        raise AmbiguousCommaError(cell)
    elif _GROUPED["."].fullmatch(text) and (mark == "," or "," in text or text.count(".") > 1):
        text = text.replace(".", "")
    try:
        value = float(text := text.replace(",", "."))
    except ValueError:
        return None
    return float(Decimal(repr(value)) / 100) if is_percentage else value


def strip_thousands_marks(counts: list[object]) -> list[object]:
    """Remove the marks from 1.000 or 1,000, if the other cells are integers such as 500."""
    texts = [cell for cell in counts if isinstance(cell, str)]
    has_marks = not all(map(str.isdigit, texts))
    if has_marks and any(map(str.isdigit, texts)) and all(map(_WHOLE.fullmatch, texts)):
        return [re.sub("[.,]", "", cell) if isinstance(cell, str) else cell for cell in counts]
    return counts


def parse_time(cell: object) -> float:
    """Return an ISO 8601 time in seconds since 1970, or NaN. Without a zone it is local."""
    try:
        return datetime.fromisoformat(
            str(cell).strip().replace("Z", "+00:00").replace("/", "-")
        ).timestamp()
    except (ValueError, OverflowError, OSError):
        return math.nan


def _clean_cell(cell: str) -> str:
    # So long a cell is not a number, and normalising it can take quadratic time.
    if len(cell) > read_limits.NAME.most:
        return ""
    text = unicodedata.normalize("NFKC", cell).strip().lstrip("'").translate(_SPELLINGS)
    if wrapped := _WRAPPED.fullmatch(text):
        text = wrapped[wrapped.lastindex or 0].strip("[] ")
    return _GROUP_MARK.sub("", text)
