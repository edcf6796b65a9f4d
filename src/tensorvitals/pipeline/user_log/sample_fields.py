"""Converts the arguments of `log_samples` to a `Batch`.

A call that worked for one batch must not end training at a later one, which may be empty or short,
be padded to another length, or hold an unusual file name or image mode.
"""

import contextlib
import numbers
from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any

from tensorvitals.core.errors import UsageError
from tensorvitals.core.media.images import Image, as_batch
from tensorvitals.samples.batch import Batch
from tensorvitals.samples.schema import FLOATS, HALVES, INTEGERS, Schema, Type
from tensorvitals.samples.values import is_array


def batch_of(given: object, fields: Mapping[str, Any], schema: Schema | None) -> Batch | None:
    """Return the rows, or None if there are none. The batch's schema may be wider than `schema`."""
    if isinstance(given, Batch):  # its schema also covers columns that hold only None
        schema = schema or given.schema
        given = {name: given.column(name) for name in given.schema}
    columns = _merged(given, fields)
    count = next((len(one) for one in columns.values() if _has_rows(one)), None)
    columns = {name: _as_rows(name, one, count) for name, one in columns.items()}
    if columns and all(_has_rows(one) and not len(one) for one in columns.values()):
        return None
    with contextlib.suppress(UsageError):
        return Batch.of(columns, schema)
    for name, one in columns.items():
        if _has_rows(one) and not is_array(one) and not isinstance(one, set):
            columns[name] = list(map(_storable, one))
    return Batch.of(columns, schema and _widened_schema(columns, schema))


def _merged(given: object, fields: Mapping[str, Any]) -> dict[str, Any]:
    given = {} if given is None else given
    if not isinstance(given, Mapping):
        raise UsageError(
            f"Name the fields, as in image=x, or pass a dict of them, not a {type(given).__name__}."
        )
    for name in given:
        if name in fields:
            raise UsageError(f"The field {name!r} is given twice.")
    columns = {**given, **fields}
    for name in ("step", "rank"):
        if name in columns:
            raise UsageError(f"Each row is given the run's own {name!r}. Rename that field.")
    return {name: list(one) if isinstance(one, Iterator) else one for name, one in columns.items()}


def _has_rows(column: object) -> bool:
    is_single = isinstance(column, str | bytes | bytearray | Mapping) or _is_number(column)
    return isinstance(column, Sized) and isinstance(column, Iterable) and not is_single


def _is_number(column: object) -> bool:
    return isinstance(column, numbers.Number) or getattr(column, "ndim", None) == 0


def _as_rows(name: str, column: Any, count: int | None) -> Any:
    if isinstance(column, Image):
        return as_batch(column, count)
    if not _is_number(column):
        return column
    if count in (0, 1):  # `squeeze` makes a scalar of a last batch with one row
        return [column] * count
    raise UsageError(
        f"The field {name!r} is a single number, and needs one value for each row. "
        'A loss gives those with reduction="none".'
    )


def _storable(value: Any) -> Any:
    if isinstance(value, str):  # a file's name need not be Unicode
        return str.encode(value, errors="backslashreplace").decode()
    return value.convert("RGB") if getattr(value, "mode", None) in ("CMYK", "YCbCr") else value


def _widened_schema(columns: Mapping[str, Any], schema: Schema) -> Schema:
    wider = dict(schema)
    for name in schema.keys() & columns.keys():
        with contextlib.suppress(UsageError):
            wider[name] = _widened(schema[name], Batch.of({name: columns[name]}).schema[name])
    return wider


def _widened(old: Type, new: Type) -> Type:
    if isinstance(old, str) or isinstance(new, str):
        return "float64" if old in INTEGERS and new in FLOATS else old
    (dtype, shape) = old
    (new_dtype, new_shape) = new
    if len(shape) != len(new_shape):
        return old
    if dtype != new_dtype and {dtype, new_dtype} <= {*HALVES, *FLOATS}:
        dtype = "float64" if "float64" in (dtype, new_dtype) else "float32"
    return dtype, tuple(m if m == n else -1 for m, n in zip(shape, new_shape, strict=True))
