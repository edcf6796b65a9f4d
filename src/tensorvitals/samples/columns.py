"""Converts columns to and from Arrow by raw buffers, as `pa.array` and `to_numpy` import pandas."""

import io
import math
from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tensorvitals.samples.batch import Batch, Column, objects
from tensorvitals.samples.schema import HALVES, NUMBERS, Type, dtype_of


def to_table(batch: Batch) -> pa.Table:
    arrays = [_encode(batch.column(name), kind) for name, kind in batch.schema.items()]
    return pa.Table.from_arrays(arrays, list(batch.schema))


def _encode(column: Column, kind: Type) -> pa.Array:
    count = len(column)
    present = present_in(column)
    valid = None if present.all() else _bits(present)
    if not isinstance(kind, str):
        return _encode_arrays(column, *kind, valid)
    if kind in NUMBERS:
        return _numbers(column if valid is None else np.where(present, column, 0), kind, valid)
    encode: Any = {"string": str.encode, "bytes": bytes, "image": _png}[kind]
    parts = [b"" if value is None else encode(value) for value in column]
    buffers = [valid, _offsets(map(len, parts)), pa.py_buffer(b"".join(parts))]
    arrow_type = pa.large_string() if kind == "string" else pa.large_binary()
    return pa.Array.from_buffers(arrow_type, count, buffers)


def _encode_arrays(column: Column, dtype: str, shape: tuple[int, ...], valid: Any) -> pa.Array:
    if not _needs_shape(shape):
        return _lists(column, dtype, valid)
    shapes = objects(None if value is None else np.array(value.shape) for value in column)
    parts = {"shape": _lists(shapes, "int64", valid), "values": _lists(column, dtype, valid)}
    kind = pa.struct([(name, part.type) for name, part in parts.items()])
    return pa.Array.from_buffers(kind, len(column), [valid], children=list(parts.values()))


def _needs_shape(shape: tuple[int, ...]) -> bool:
    """Return whether an array's shape cannot be derived from its number of values."""
    return shape.count(-1) + (0 in shape) > 1


def _lists(column: Column, dtype: str, valid: Any) -> pa.Array:
    if column.dtype == object:
        lengths = [0 if value is None else value.size for value in column]
        flat = np.concatenate([value.ravel() for value in column if value is not None] or [[]])
    else:
        lengths = [math.prod(column.shape[1:])] * len(column)
        flat = column.ravel()
    child = _numbers(flat, dtype, None)
    kind = pa.large_list(pa.field("element", child.type))
    return pa.Array.from_buffers(kind, len(column), [valid, _offsets(lengths)], children=[child])


def _stored(dtype: str) -> np.dtype[Any]:
    """Return the file's dtype. 16-bit floats, which few readers support, are widened exactly."""
    return np.dtype("float32" if dtype in HALVES else dtype)


def _numbers(values: Column, dtype: str, valid: Any) -> pa.Array:
    values = np.ascontiguousarray(values, _stored(dtype))
    data = _bits(values) if dtype == "bool" else pa.py_buffer(values)
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), [valid, data])


def _bits(flags: Column) -> pa.Buffer:
    return pa.py_buffer(np.packbits(flags, bitorder="little"))


def _offsets(lengths: Iterable[int]) -> pa.Buffer:
    return pa.py_buffer(np.cumsum([0, *lengths], dtype=np.int64))


def _png(picture: Any) -> bytes:
    picture.save(file := io.BytesIO(), "PNG", compress_level=3)
    return file.getvalue()


def decode(chunks: pa.ChunkedArray, kind: Type, rows: Column | None = None) -> Column:
    """Return copies of the values at `rows`, or of all."""
    array = _one_array(chunks)
    if isinstance(kind, str) and kind in NUMBERS and not array.null_count:
        flat = _view(array, kind)
        return flat.copy() if rows is None else flat[rows]
    if rows is None and kind in (*NUMBERS, "string"):
        return objects(array.to_pylist())
    places = range(len(array)) if rows is None else rows.tolist()
    return objects(_value(array[place], kind) for place in places)


def _one_array(chunks: pa.ChunkedArray) -> pa.Array:
    return chunks.chunk(0) if chunks.num_chunks == 1 else pa.concat_arrays(chunks.chunks)


def _value(scalar: pa.Scalar, kind: Type) -> Any:
    if not scalar.is_valid:
        return None
    if kind == "image":
        import PIL.Image

        with PIL.Image.open(io.BytesIO(scalar.as_py()), formats=["PNG"]) as picture:
            return picture.copy()
    if isinstance(kind, str):
        return scalar.as_py()
    dtype, shape = kind
    if _needs_shape(shape):
        shape = scalar["shape"].as_py()
        scalar = scalar["values"]
    return _view(scalar.values, dtype).reshape(shape).astype(dtype_of(dtype))


def _view(array: pa.Array, dtype: str) -> Column:
    stored = _stored(dtype)
    start = array.offset
    count = len(array)
    if not count:
        return np.empty(0, stored)
    if dtype != "bool":
        return np.frombuffer(array.buffers()[1], stored, count, start * stored.itemsize)
    packed = np.frombuffer(array.buffers()[1], np.uint8)[start // 8 : (start + count + 7) // 8]
    return np.unpackbits(packed, bitorder="little")[start % 8 :][:count].view(bool)


def encoded_sizes(chunks: pa.ChunkedArray) -> Column:
    """Return how many bytes each row takes."""
    array = _one_array(chunks)
    if pa.types.is_struct(array.type):
        array = array.field("values")
    if pa.types.is_primitive(array.type):
        return np.full(len(array), array.type.bit_width // 8)
    offsets = np.frombuffer(array.buffers()[1], np.int64, len(array) + 1, array.offset * 8)
    bits = array.type.value_type.bit_width if pa.types.is_large_list(array.type) else 8
    sizes: Column = np.diff(offsets) * bits // 8
    return sizes


def present_in(column: Column) -> NDArray[np.bool_]:
    """Return a mask of the values that are not None."""
    if column.dtype != object:
        return np.ones(len(column), bool)
    return np.fromiter((value is not None for value in column), bool, len(column))


def count_values(column: Column) -> dict[Any, int]:
    if column.dtype == object:
        return Counter(column.tolist())
    distinct, counts = np.unique(column, return_counts=True)
    return dict(zip(distinct.tolist(), counts.tolist(), strict=True))
