"""Reads statistic.csv, whose columns depend on the dump's settings."""

import csv
import hashlib
import io
import math
import re
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from tensorvitals.analysis.importers import cells, csv_logs
from tensorvitals.analysis.importers.text import read_text
from tensorvitals.core import read_limits
from tensorvitals.core.errors import ReadError
from tensorvitals.stats.moments import Moments, flags_of

_PEEK_BYTES = 2**12
_TITLE_LINES = 30
_NEEDED = ("optype", "opname", "io", "slot", "shape")
_MEASURES = ("maxvalue", "minvalue", "avgvalue", "l2normvalue")
_COUNTS = ("count", "zerocount", "nancount", "positiveinfcount", "negativeinfcount")
_COLUMNS_OF_COUNT = {
    "zeros": {"zerocount"},
    "nans": {"nancount"},
    "infs": {"positiveinfcount", "negativeinfcount"},
}
_STATISTICS = (*_MEASURES, *_COUNTS)
_NUMBERS = (*_STATISTICS, "slot")
_BOOLEANS = {"true": 1.0, "false": 0.0}
_SHAPE = re.compile(r"[(\[][\d,\s]*[)\]]|-\d+")  # a spreadsheet takes (3) for -3


class StatisticsRow(NamedTuple):
    """The statistics of one tensor."""

    op: str
    name: str
    io: str
    slot: int
    time: float
    dtype: str | None
    shape: tuple[int, ...]
    moments: Moments
    squares: float  # the sum of squares, which a file may give without the mean
    lower_bounds: tuple[str, ...]  # those of zeros, nans and infs that the file does not count


def is_statistics(path: Path) -> bool:
    try:
        return _header(read_text(path, _PEEK_BYTES)) is not None
    except (OSError, ReadError):
        return False


def read(path: Path, remark: Callable[[str, str], None]) -> list[StatisticsRow]:
    text = read_text(path)
    if not text.strip():
        return []  # it is being written
    if (header := _header(text)) is None:
        raise ReadError(f"{path} has no row of column names that begins with Op Type,Op Name.")
    start, delimiter, names = header
    if absent := [name for name in _NEEDED if name not in names]:
        raise ReadError(f"{path}, line {start}: there is no column {absent[0]!r}.")
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    try:
        lines = [(reader.line_num, [cell.strip() for cell in row]) for row in reader]
    except csv.Error as error:
        raise ReadError(f"Cannot read {path}: {error}. Look for a quote left open.") from None
    lines = [(n, row) for n, row in lines if n > start and _is_data(row, names)]
    if lines and not text.endswith("\n") and len(lines[-1][1]) < len(names):
        lines.pop()  # the last row is incomplete
    elif lines and names[-1] in _STATISTICS and csv_logs.last_number_may_be_cut(path, text, lines):
        line, row = lines[-1]
        remark(row[names.index("opname")], csv_logs.cut_number_remark(line, row[-1]))
        row[-1] = ""
    numbers = (c for _, row in lines for n, c in zip(names, row, strict=False) if n in _MEASURES)
    mark = cells.find_decimal_mark(numbers) or ("," if delimiter == ";" else ".")
    rows = []
    for line, row in lines:
        try:
            if len(row) < len(names) or any(row[len(names) :]):
                raise ValueError(f"there are {len(row)} cells under {len(names)} column names")
            rows.append(_row(dict(zip(names, row, strict=False)), mark))
        except ValueError as error:
            raise ReadError(f"{path}, line {line:,}: {error}.") from None
    return rows


def _header(text: str) -> tuple[int, str, list[str]] | None:
    """Return the header's line number, delimiter, and names in lower case without spaces."""
    for number, line in enumerate(islice(io.StringIO(text), _TITLE_LINES), start=1):
        for delimiter in ",;\t|":
            names = [_key(name) for name in line.rstrip(f"{delimiter} \n").split(delimiter)]
            if len({*names} & {*_NEEDED}) >= len(_NEEDED) - 1:  # `read` names one that is absent
                return number, delimiter, names
    return None


def _key(name: str) -> str:
    return re.sub(r"[^a-z\d]", "", name.lower()).replace("inputoutput", "io")


def _is_data(row: list[str], names: list[str]) -> bool:
    is_header = _key(row[names.index("opname")]) == "opname" if len(row) >= len(names) else False
    return any(row) and not is_header and not row[0].startswith("#")


def _row(given: dict[str, str], mark: str) -> StatisticsRow:
    numbers = {}
    for name in _NUMBERS:
        if not cells.is_missing(cell := given.get(name)):
            value = _BOOLEANS.get(str(cell).lower(), cells.parse_number(cell, mark))
            if value is None or (name not in _MEASURES and not 0 <= value < 2**62):
                raise ValueError(f"{cell!r} is not a valid number for the column {name!r}")
            numbers[name] = value
    side = given["io"].lower()
    if side not in ("input", "output") or not numbers.get("slot", math.inf) < 2**31:
        raise ValueError(f"{given['io']!r} {given['slot']!r} is not an input or output with a slot")
    if not given["opname"]:
        raise ValueError("the op has no name")
    if not _SHAPE.fullmatch(given["shape"]):
        raise ValueError(f"{given['shape']!r} is not a shape, such as (2,3)")
    shape = tuple(map(int, re.findall(r"\d+", given["shape"])))
    read_limits.DIMENSIONS.check(len(shape))
    time = cells.parse_number(given.get("timestamp")) or 0
    dtype = given.get("datatype", "").lower() or None
    moments = _moments(numbers, math.prod(shape), given.get("md5", ""))
    norm = numbers.get("l2normvalue", math.nan)
    squares = norm * norm if math.isfinite(norm) else moments.squares
    slot = int(numbers["slot"])
    bounds = tuple(name for name, needed in _COLUMNS_OF_COUNT.items() if needed - numbers.keys())
    op = given["optype"]
    name = given["opname"]
    return StatisticsRow(op, name, side, slot, time, dtype, shape, moments, squares, bounds)


def _moments(numbers: dict[str, float], size: int, checksum: str) -> Moments:
    """Build the moments. A missing statistic is NaN, and a missing count is its lower bound."""
    given = [numbers[name] for name in _MEASURES if name in numbers]
    size = min(int(numbers.get("count", size)), 2**62)
    above = int(numbers.get("positiveinfcount", numbers.get("maxvalue") == math.inf))
    below = int(numbers.get("negativeinfcount", numbers.get("minvalue") == -math.inf))
    # Infinities of both signs make the mean NaN.
    has_nan = size > 0 and not (above and below) and any(map(math.isnan, given))
    nans = int(numbers.get("nancount", has_nan))
    high, low, mean, norm = (
        value if math.isfinite(value := numbers.get(name, math.nan)) else math.nan
        for name in _MEASURES
    )
    if high == low and not nans + above + below:
        mean = high
        norm = abs(high) * math.sqrt(size)
    zeros = int(numbers.get("zerocount", size if norm == 0 else 0))
    finite = size - nans - above - below
    spread = 0.0 if high == low else max(norm * norm - mean * mean * finite, 0.0)
    abs_sum = abs(mean) * finite if low >= 0 or high <= 0 else math.nan
    digest = hashlib.sha256((checksum or repr((size, given, nans, above, below))).encode()).digest()
    counts = (1, size, zeros, nans, above + below, flags_of(nans, above, below))
    return Moments(*counts, low, high, mean, spread, abs_sum, int.from_bytes(digest[:8], "big"))
