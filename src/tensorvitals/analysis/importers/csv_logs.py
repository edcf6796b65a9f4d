"""Reads delimited text, as Lightning, Keras, Ultralytics, TensorBoard and spreadsheets write it."""

import bisect
import csv
import io
import re
from collections.abc import Callable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from tensorvitals.analysis.importers import cells
from tensorvitals.analysis.importers.log import Log
from tensorvitals.analysis.importers.tabular import TabularLog, is_axis
from tensorvitals.analysis.importers.text import FORMATS
from tensorvitals.core.errors import ReadError
from tensorvitals.core.metric_roles import is_loss

Row = tuple[int, list[str]]  # a line number, and the cells

_SUFFIXES = (".csv", ".tsv")
_DELIMITERS = ",;\t| "
_ROWS_TO_SEARCH = 60
_CELLS_TO_COMPARE = 20
_WRITE_BLOCK_BYTES = 4096
_SEP_LINE = re.compile(r'"?sep=([^"\n\0])"?[,;\t]*(?=\n)', re.IGNORECASE)
_FORMULA_ESCAPE = re.compile(r"'(?=[\t\n]|\s*[-=+@])")  # keeps a spreadsheet from running a formula
_INDEX = re.compile(r"(Unnamed: \d+)?")  # what pandas calls its index
_DOWNLOAD = re.compile(r"-tag-(.+?)( ?\(\d+\))?$")


class Header(NamedTuple):
    """The row of column names, with its line number and the file's delimiter."""

    delimiter: str
    line: int
    names: list[str]


def read(path: Path, text: str, on_damage: Callable[[str], None]) -> Log:
    header = find_header(text)
    if header is None or (path.suffix.lower() not in _SUFFIXES and _is_mostly_text(text, header)):
        raise ReadError(
            f"{path} is not a training log: it has no row of column names with numbers under it, "
            "such as step,loss, and no value that is printed at several steps. If it has only "
            f"just begun, try again later. Otherwise give {FORMATS}."
        )
    try:
        rows = [row for row in rows_of(text, header.delimiter) if row[0] > header.line]
    except csv.Error as error:
        raise ReadError(f"Cannot read {path}: {error}. Look for a quote left open.") from None
    is_unterminated = bool(rows) and not text.endswith("\n")
    if is_unterminated and _is_truncated(rows, len(header.names)):
        rows.pop()
        is_unterminated = False

    table = TabularLog(path, on_damage)
    has_commas = header.delimiter != "," or '"' in text
    if has_commas and "," in text:
        mark = cells.find_decimal_mark(chain.from_iterable(row for _, row in rows))
        if header.delimiter == ";":  # the usual delimiter in locales with decimal commas
            table.decimal_mark = mark or ","
        else:
            table.decimal_mark = mark if mark in (".", ",") else None
    names, places = _columns(path, header.names, header.line, rows)
    axes = {name for name in header.names if is_axis(name)}
    remarks = {}
    for line, row in rows:
        if row[0].startswith("#") and not cells.is_missing(row[0]):
            continue
        if row == header.names or (not axes.isdisjoint(row) and not _has_number(row)):
            # A repeated header: the logger was restarted, perhaps with other columns.
            names, places = _columns(path, row, line, [])
        elif any(row[len(names) :]):
            raise ReadError(
                f"{path}, line {line:,}: there are {len(row)} cells under {len(names)} column "
                "names. Name every column, and if numbers have decimal commas, save them with "
                "points or with semicolons between the cells."
            )
        else:
            if is_unterminated and line == rows[-1][0] and len(row) <= len(names):
                name = names[len(row) - 1]
                if last_number_may_be_cut(path, text, rows, is_counter=is_axis(name)):
                    remarks[name] = cut_number_remark(line, row[-1])
                    row = [] if is_axis(name) else row[:-1]  # values need their step
            if row:
                table.add(line, [(names[place], row[place]) for place in _within(row, places)])
    log = table.to_log()
    log.remarks |= remarks
    return log


def _is_mostly_text(text: str, header: Header) -> bool:
    """Return whether the header is a chance match in source code, prose or a config."""
    lines = text[: 2**20].split("\n")[header.line :]
    rows = [line.split(header.delimiter) for line in lines if line.strip() and line[0] != "#"]
    rows = [[cell.strip('" ') for cell in row] for row in rows[:_ROWS_TO_SEARCH]]
    return sum(map(_has_number, rows)) < (len(rows) - 1) / 2


def last_number_may_be_cut(
    path: Path, text: str, rows: list[Row], is_counter: bool = False
) -> bool:
    """Return whether the file may end within the digits of its last cell.

    Spreadsheets and editors also leave out the last line end, so that alone proves nothing. The
    cell is compared with the numbers above it. `is_counter` is for a column of steps or epochs.
    """
    cell = rows[-1][1][-1]
    value = cells.parse_number(cell)
    if value is None or text[-1] not in "0123456789.," or not text.endswith(cell):
        return False
    if path.stat().st_size % _WRITE_BLOCK_BYTES == 0:  # where a live or killed writer has stopped
        return True
    column = len(rows[-1][1]) - 1
    above = (row[column] for _, row in reversed(rows[:-1]) if len(row) > column)
    numeric = (one for one in above if one[-1:].isdigit() and cells.parse_number(one) is not None)
    if not (recent := list(islice(numeric, _CELLS_TO_COMPARE))):
        return False
    previous = cells.parse_number(recent[0]) or 0.0
    if is_counter:
        return len(cell) < len(recent[0]) and value < previous
    lost_exponent = 0 < abs(previous) < 1e-3 and 1 <= abs(value) < 10  # as 9.5 from 9.5e-05
    return lost_exponent or _precision(cell) < min(map(_precision, recent))


def cut_number_remark(line: int, cell: str) -> str:
    return (
        f"{cell!r} in line {line:,} is left out, since the file may be cut off within that number. "
        "If it is complete, add a line end after it"
    )


def _precision(number: str) -> tuple[bool, int]:
    """Return whether a number has a decimal mark, and its length after the mark or else in all."""
    *before, after = re.split("[.,]", number.lstrip("+-"))
    return bool(before), len(after)


def find_header(text: str) -> Header | None:
    """Return the row that is most like column names. Titles and settings may stand above it."""
    declared = _SEP_LINE.match(text)
    found = []
    for delimiter in declared[1] if declared else _DELIMITERS:
        try:
            rows = list(islice(rows_of(text[: 2**20], delimiter), _ROWS_TO_SEARCH))
        except csv.Error:
            continue
        for place, (line, row) in enumerate(rows):
            names = [row[0].lstrip("# "), *row[1:]] if row[0].startswith("#") else row
            names = names[1:] if delimiter == " " and not names[0] else names
            below = [later for _, later in rows[place + 1 : place + 3]]
            if score := _header_score(names, below, delimiter):
                found.append(((*score, -line, len(names)), Header(delimiter, line, names)))
    return max(found)[1] if found else None


def _header_score(names: list[str], below: list[list[str]], delimiter: str) -> tuple[bool, ...]:
    """Return a sortable score of how much a row looks like a header. It is empty if not at all."""
    if not any(names) or _has_number(names):
        return ()
    has_axis = any(map(is_axis, names))
    fits = bool(below) and _has_number(below[0])
    if delimiter == " ":  # any sentence has spaces
        fits = fits and len(below[0]) == len(names)
        fits = fits and all(cells.is_missing(cell) or _has_number([cell]) for cell in below[0])
    elif has_axis and len(names) > 1:
        # A row of units may come first, and a live log may have no rows yet.
        fits = not below or any(map(_has_number, below))
    return (has_axis, len(names) > 1, any(map(is_loss, names))) if fits else ()


def rows_of(text: str, delimiter: str) -> Iterator[Row]:
    lines = (line.strip(" \n") + "\n" for line in io.StringIO(text))
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    has_escapes = "'" in text
    for row in reader:
        row = [cell.strip() for cell in row]
        if has_escapes:
            row = [cell[1:] if _FORMULA_ESCAPE.match(cell) else cell for cell in row]
        if any(row):
            yield reader.line_num, row


def _has_number(row: list[str]) -> bool:
    return any(cells.parse_number(cell) is not None for cell in row)


def _is_truncated(rows: list[Row], width: int) -> bool:
    """Return whether an unterminated last row lacks cells, or ends in a broken number.

    Editors also leave out the last line end, so a row that looks complete is kept.
    """
    last = rows[-1][1]
    before = rows[-2][1] if len(rows) > 1 else [""] * width
    if len(last) < min(len(before), width):
        return True
    is_cut = bool(last[-1]) and cells.parse_number(last[-1]) is None
    return is_cut and cells.parse_number(before[-1]) is not None


def _columns(
    path: Path, names: list[str], line: int, rows: list[Row]
) -> tuple[list[str], list[int]]:
    """Return the column names, and the indices of the columns to read."""
    if names == ["Wall time", "Step", "Value"] and (tag := _DOWNLOAD.search(path.stem)):
        names = [*names[:2], tag[1]]  # TensorBoard puts the tag in the name of the file
    firsts: dict[str, int] = {}
    repeats = [
        place
        for place, name in enumerate(names)
        if not _INDEX.fullmatch(name) and firsts.setdefault(name, place) != place
    ]
    for _, row in rows if repeats else ():
        for place in _within(row, repeats):
            if row[place] != row[firsts[name := names[place]]]:
                raise ReadError(
                    f"{path}, line {line:,}: two columns are called {name!r}. Rename one."
                )
    return names, list(firsts.values())


def _within(row: list[str], places: list[int]) -> list[int]:
    """Return the indices that a row has, by bisection, so that short rows stay cheap."""
    return places[: bisect.bisect_left(places, len(row))]
