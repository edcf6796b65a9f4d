"""The schemas of the tables, and their columns as numpy arrays.

Columns are converted as raw buffers, because `pa.array` and `to_numpy` import pandas where it is
installed, and `take` imports `pyarrow.compute`. The training process should pay for neither.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tensorvitals.core.records import OPTIONAL_PHASES, TIMING, SeriesKey

Column = NDArray[Any]

# Arrow's default allocator holds on to tens of megabytes that it no longer uses.
POOL = pa.system_memory_pool()

COUNTS = ("zeros", "nans", "infs")
MOMENTS = ("min", "max", "mean", "std", "rms", "abs_mean")
_LABEL = pa.dictionary(pa.int32(), pa.string())


def _schema(**types: pa.DataType) -> pa.Schema:
    # Columns that cannot be null encode a third faster.
    return pa.schema([pa.field(name, kind, nullable=False) for name, kind in types.items()])


def _list_of(kind: pa.DataType) -> pa.DataType:
    return pa.list_(pa.field("element", kind, nullable=False))


_SERIES_COLUMNS = {
    "rank": pa.int32(),
    "mode": _LABEL,
    "name": _LABEL,
    "signal": _LABEL,
    "slot": pa.int32(),
}
SCHEMAS = {
    "stats": _schema(
        step=pa.int64(),
        last_step=pa.int64(),
        **_SERIES_COLUMNS,
        calls=pa.int64(),
        count=pa.int64(),
        **dict.fromkeys(MOMENTS, pa.float64()),
        **dict.fromkeys(COUNTS, pa.int64()),
        fingerprint=pa.uint64(),
    ),
    "metrics": _schema(
        step=pa.int64(), name=_LABEL, value=pa.float64(), time=pa.float64(), rank=pa.int32()
    ),
    "timings": _schema(
        step=pa.int64(), rank=pa.int32(), **dict.fromkeys((TIMING.names or ())[1:], pa.float64())
    ),
    "histograms": _schema(
        step=pa.int64(), **_SERIES_COLUMNS, bins=_list_of(pa.int16()), counts=_list_of(pa.int64())
    ),
    "units": _schema(
        step=pa.int64(),
        **_SERIES_COLUMNS,
        samples=pa.int64(),
        active=_list_of(pa.float32()),
        abs_mean=_list_of(pa.float32()),
    ),
}

_DTYPES = {pa.from_numpy_dtype(np.dtype(c)): c for c in ("i2", "i4", "i8", "u8", "f4", "f8")}


def to_arrow(values: Column, kind: pa.DataType) -> pa.Array:
    values = np.ascontiguousarray(values, dtype=_DTYPES[kind])
    return pa.Array.from_buffers(kind, len(values), [None, pa.py_buffer(values)])


def to_strings(texts: Sequence[str]) -> pa.Array:
    encoded = [text.encode(errors="backslashreplace") for text in texts]
    offsets = np.cumsum([0, *map(len, encoded)], dtype=np.int32)
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(b"".join(encoded))]
    return pa.Array.from_buffers(pa.string(), len(encoded), buffers)


def to_labels(codes: Column, strings: pa.Array) -> pa.Array:
    return pa.DictionaryArray.from_arrays(to_arrow(codes, pa.int32()), strings, safe=False)


def to_lists(parts: Sequence[Column], kind: pa.DataType) -> pa.Array:
    offsets = np.cumsum([0, *map(len, parts)], dtype=np.int32)
    values = to_arrow(np.concatenate(parts), kind.value_type)
    return pa.Array.from_buffers(kind, len(parts), [None, pa.py_buffer(offsets)], children=[values])


def to_numpy(array: pa.Array) -> Column:
    """Return a view of a column without nulls; of a label column, its codes."""
    if pa.types.is_dictionary(array.type):
        array = array.indices
    dtype = np.dtype(_DTYPES[array.type])
    if not len(array):
        return np.empty(0, dtype)
    return np.frombuffer(array.buffers()[1], dtype, len(array), array.offset * dtype.itemsize)


def make_batch(table: str, columns: Mapping[str, Column | pa.Array]) -> pa.RecordBatch:
    schema = SCHEMAS[table]
    arrays = [
        to_arrow(column, field.type) if isinstance(column, np.ndarray) else column
        for field in schema
        for column in [columns[field.name]]
    ]
    return pa.RecordBatch.from_arrays(arrays, schema=schema)


def with_added_columns(batch: pa.RecordBatch, schema: pa.Schema) -> pa.RecordBatch:
    """Return rows in `schema`, with NaN for each statistic that their file predates."""
    if batch.schema == schema:
        return batch
    stored = batch.schema.names
    missing = to_arrow(np.full(batch.num_rows, np.nan), pa.float64())
    arrays = [batch[name] if name in stored else missing for name in schema.names]
    return pa.RecordBatch.from_arrays(arrays, schema=schema)


def is_schema_of(table: str, stored: pa.Schema) -> bool:
    """Return whether a file has a table's columns, apart from statistics added since.

    So that old runs stay readable, a new statistic must be a float64 column of "stats".
    The optional phases of "timings" may be missing too.
    """
    expected = [
        field
        for field in SCHEMAS[table]
        if field.name in stored.names
        or not (field.type == pa.float64() if table == "stats" else field.name in OPTIONAL_PHASES)
    ]
    return bool(stored == pa.schema(expected))


def join(batches: Sequence[pa.RecordBatch], table: str) -> pa.RecordBatch:
    """Return the rows of all batches as one, with one dictionary to a label column."""
    batches = [batch for batch in batches if batch.num_rows]
    if not batches:
        schema = SCHEMAS[table]
        return pa.RecordBatch.from_arrays([pa.nulls(0, f.type) for f in schema], schema=schema)
    if len(batches) == 1:
        return batches[0]
    (joined,) = pa.Table.from_batches(batches).combine_chunks(POOL).to_batches()
    return joined


def take(batch: pa.RecordBatch, rows: Column) -> pa.RecordBatch:
    """Select rows. Only readers may call this, since it imports `pyarrow.compute`."""
    return batch.take(to_arrow(rows, pa.int64()))


def step_bounds(batch: pa.RecordBatch) -> tuple[Column, Column]:
    """Return the first and the last step that each row covers."""
    last = "last_step" if "last_step" in batch.schema.names else "step"
    return to_numpy(batch["step"]), to_numpy(batch[last])


def series_keys(batch: pa.RecordBatch) -> Column:
    """Return a number for each row, the same for rows of the same series."""
    keys = to_numpy(batch["slot"]).astype(np.int64)
    for label in ("mode", "signal", "name"):
        keys = keys * len(batch[label].dictionary) + to_numpy(batch[label])
    return keys


def series_at(batch: pa.RecordBatch, rows: Column) -> list[SeriesKey]:
    def labels(column: str) -> list[str]:
        texts = batch[column].dictionary.to_pylist()
        return [texts[code] for code in to_numpy(batch[column])[rows].tolist()]

    slots = to_numpy(batch["slot"])[rows].tolist()
    return list(map(SeriesKey, labels("name"), labels("signal"), slots, labels("mode")))
