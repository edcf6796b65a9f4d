"""Formats Arrow tables as CSV and JSON Lines, a few thousand rows at a time."""

import functools
import json
import math
import re
from collections.abc import Callable, Iterator
from typing import Any

import pyarrow as pa

_BATCH_ROWS = 16_384
_NEEDS_QUOTES = re.compile(r'[",;\t\r\n]')
_FORMULA = re.compile(r"[\t\r]|\s*[-=+@]")


def csv_chunks(table: pa.Table) -> Iterator[str]:
    # Excel needs a byte order mark to read UTF-8. It breaks some scripts, so ASCII gets none.
    mark = "" if _is_ascii(table) else "\ufeff"
    yield mark + ",".join(table.column_names) + "\n"
    formats = [_csv_format(field) for field in table.schema]
    for rows in _cells(table, formats, null=""):
        yield "".join(",".join(row) + "\n" for row in rows)


def jsonl_chunks(table: pa.Table) -> Iterator[str]:
    line = "{" + ", ".join(f'"{name}": %s' for name in table.column_names) + "}\n"
    formats = [_json_format(field.type) for field in table.schema]
    for rows in _cells(table, formats, null="null"):
        yield "".join(line % row for row in rows)


def _cells(
    table: pa.Table, formats: list[Callable[[Any], str]], null: str
) -> Iterator[Iterator[tuple[str, ...]]]:
    for batch in table.to_batches(_BATCH_ROWS):
        columns = [
            [null if value is None else format(value) for value in column.to_pylist()]
            for column, format in zip(batch.columns, formats, strict=True)
        ]
        yield zip(*columns, strict=True)


def _csv_format(field: pa.Field) -> Callable[[Any], str]:
    if field.name == "fingerprint":
        return "0x{:016x}".format  # a spreadsheet would keep 15 digits of a number
    if pa.types.is_floating(field.type):
        return _csv_float
    if pa.types.is_list(field.type):
        return lambda items: _csv_text(json.dumps(items))
    if pa.types.is_integer(field.type) or pa.types.is_boolean(field.type):
        return str
    return _csv_text


def _csv_float(value: float) -> str:
    # A spreadsheet takes a bare -inf for a formula. After a space it is text, and `float` reads it.
    return " -inf" if value == -math.inf else repr(value)


@functools.lru_cache(maxsize=1 << 14)
def _csv_text(text: str) -> str:
    text = escape_formula(text)
    return '"' + text.replace('"', '""') + '"' if _NEEDS_QUOTES.search(text) or not text else text


def _json_format(kind: pa.DataType) -> Callable[[Any], str]:
    if pa.types.is_floating(kind):
        return lambda value: repr(value) if math.isfinite(value) else f'"{json.dumps(value)}"'
    if pa.types.is_string(kind):
        return functools.lru_cache(maxsize=1 << 14)(json.dumps)
    return str if pa.types.is_integer(kind) else json.dumps


def _is_ascii(table: pa.Table) -> bool:
    columns = (column for column in table.columns if pa.types.is_string(column.type))
    return all((text or "").isascii() for column in columns for text in column.unique().to_pylist())


CHUNKS = {"csv": csv_chunks, "jsonl": jsonl_chunks}


def escape_formula(cell: str) -> str:
    """Prefix text that a spreadsheet would evaluate as a formula with an apostrophe."""
    return f"'{cell}" if _FORMULA.match(cell) else cell
