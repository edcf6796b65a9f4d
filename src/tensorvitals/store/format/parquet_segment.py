"""Sealed segments: Parquet files whose names give their steps and the CRC-32 of their bytes.

Parquet's own checksums leave out the page headers and the footer, where a flipped bit also
changes what is read.
"""

import zlib
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from tensorvitals.core import read_limits
from tensorvitals.core.utils import atomic_io
from tensorvitals.store.format import layout, schemas
from tensorvitals.store.format.jsonl import CorruptFileError
from tensorvitals.store.format.layout import Segment
from tensorvitals.store.format.schemas import SCHEMAS

_LABELS = {
    table: [field.name for field in schema if pa.types.is_dictionary(field.type)]
    for table, schema in SCHEMAS.items()
}
_INCOMPRESSIBLE = (*schemas.MOMENTS, "fingerprint")  # 3x the time to save a sixth
_OPTIONS: dict[str, dict[str, Any]] = {
    "stats": {
        "compression": {
            c: "none" if c in _INCOMPRESSIBLE else "lz4" for c in SCHEMAS["stats"].names
        },
    },
    # Metrics are kept for ever, so here size counts for more than time.
    "metrics": {
        "compression": "zstd",
        "column_encoding": {
            "step": "DELTA_BINARY_PACKED",
            "value": "BYTE_STREAM_SPLIT",
            "time": "BYTE_STREAM_SPLIT",
        },
    },
    "timings": {
        "compression": "zstd",
        "column_encoding": {
            field.name: "BYTE_STREAM_SPLIT" if field.type == pa.float64() else "DELTA_BINARY_PACKED"
            for field in SCHEMAS["timings"]
        },
    },
    "histograms": {"compression": "lz4"},
    "units": {"compression": "lz4"},
}


def write(
    folder: Path, batches: Sequence[pa.RecordBatch], numbers: tuple[int, int], width: int = 1
) -> tuple[Segment, int]:
    """Write one file of the table that `folder` is named after, and return it with its size."""
    table = folder.name
    sink = pa.BufferOutputStream(schemas.POOL)
    with pq.ParquetWriter(
        sink,
        SCHEMAS[table],
        use_dictionary=_LABELS[table],
        write_statistics=["step"],
        write_batch_size=2**15,
        store_schema=False,
        memory_pool=schemas.POOL,
        **_OPTIONS[table],
    ) as writer:
        writer.write_table(pa.Table.from_batches(batches).unify_dictionaries(schemas.POOL))
    data = memoryview(sink.getvalue())

    bounds = [schemas.step_bounds(batch) for batch in batches]
    steps = (min(int(f.min()) for f, _ in bounds), max(int(last.max()) for _, last in bounds))
    checksum = zlib.crc32(data)
    path = folder / layout.sealed_name(numbers, steps, width, checksum)
    # A merged file replaces data that has long been safe from a power cut, so it must be too.
    atomic_io.replace(path, data, durable=width > 1)
    return Segment(path, *numbers, *steps, width, checksum), len(data)


def checked_bytes(segment: Segment) -> bytes:
    data = segment.path.read_bytes()
    if zlib.crc32(data) != segment.checksum:
        raise CorruptFileError("its checksum does not match")
    return data


def read(segment: Segment, columns: Collection[str] | None = None) -> pa.RecordBatch:
    """The whole file is checked, however few of its columns are decoded."""
    table = segment.path.parent.name
    # `ParquetFile` takes no memory pool.
    reader = pq.ParquetReader(schemas.POOL)
    reader.open(pa.BufferReader(checked_bytes(segment)), read_dictionary=_LABELS[table])
    if not schemas.is_schema_of(table, reader.schema_arrow):
        raise CorruptFileError(f"it does not have the columns of {table}")
    if reader.metadata.num_rows * len(SCHEMAS[table]) * 8 > read_limits.UNPACKED.most:
        raise CorruptFileError(read_limits.UNPACKED.excess)
    wanted = pa.schema([field for field in SCHEMAS[table] if not columns or field.name in columns])
    chosen = [at for at, name in enumerate(reader.schema_arrow.names) if name in wanted.names]
    batches = reader.read_all(chosen, use_threads=False).to_batches()
    return schemas.join([schemas.with_added_columns(batch, wanted) for batch in batches], table)
