"""Live segments: Arrow IPC streams in which every append can be checked before it is parsed.

A record is what one append wrote: the schema if it is the first, its dictionaries, and one batch.
The batch's metadata holds a stamp with the length and the CRC-32 of the whole record. Names and
values can look like a stamp, so only Arrow's framing says where a record ends.
"""

import re
import struct
import zlib
from dataclasses import dataclass
from typing import NamedTuple

import pyarrow as pa

from tensorvitals.store.format import schemas
from tensorvitals.store.format.jsonl import CorruptFileError

_MARK = b"tensorvitals-record:"
_BLANK = b"0" * 16
_STAMP = re.compile(re.escape(_MARK) + rb"([0-9a-f]{8})([0-9a-f]{8})")
_OPTIONS = pa.ipc.IpcWriteOptions(use_threads=False)
_END_OF_STREAM_LENGTH = 8

# A message is this marker, the length of its metadata, the metadata (a flatbuffer), and its body.
_CONTINUATION = b"\xff" * 4
_PREFIX_LENGTH = 8
# From Arrow's Message.fbs: where the vtable lists two fields, and the header type of a batch.
_HEADER_TYPE_SLOT = 6
_BODY_LENGTH_SLOT = 10
_RECORD_BATCH = 3


@dataclass(frozen=True)
class LiveContents:
    """The intact rows of a live segment."""

    rows: pa.RecordBatch
    # A complete record is wrong, so it and those after it are left out. An incomplete last record
    # is no damage: that is how the file looks during a write, or after a kill.
    is_damaged: bool


class _Message(NamedTuple):
    """The offsets of a message. Its body may reach past the end of the data."""

    start: int
    body: int
    end: int


def encode(batch: pa.RecordBatch, *, is_first: bool) -> memoryview:
    """Return one record, with its stamp. The first record of a file includes the schema."""
    # Measuring first saves copying a growing buffer.
    measure = pa.MockOutputStream()
    _write_stream(measure, batch)
    stream = bytearray(measure.size())
    _write_stream(pa.FixedSizeBufferWriter(pa.py_buffer(stream)), batch)

    start = 0 if is_first else _PREFIX_LENGTH + int.from_bytes(stream[4:8], "little")
    record = memoryview(stream)[start:-_END_OF_STREAM_LENGTH]
    message = _find_batch(stream, start)
    assert message is not None
    stamp = stream.index(_MARK + _BLANK, message.start) + len(_MARK)
    stream[stamp : stamp + len(_BLANK)] = b"%08x%08x" % (len(record), zlib.crc32(record))
    return record


def decode(data: bytes, table: str) -> LiveContents:
    """Return the rows of all records up to the first that is incomplete or damaged."""
    end = 0
    is_damaged = False
    try:
        while (record_end := _check_record(data, end)) is not None:
            end = record_end
    except CorruptFileError:
        # After a power cut, a file can end in zeros where its last append did not arrive.
        is_damaged = data.count(0, end) < len(data) - end
    intact = pa.py_buffer(memoryview(data)[:end])
    batches = list(pa.ipc.open_stream(intact, memory_pool=schemas.POOL)) if end else []
    if batches and schemas.is_schema_of(table, batches[0].schema):
        batches = [schemas.with_added_columns(batch, schemas.SCHEMAS[table]) for batch in batches]
    return LiveContents(schemas.join(batches, table), is_damaged)


def _check_record(data: bytes, start: int) -> int | None:
    """Return where the record at `start` ends, or None if it is incomplete. Damage raises."""
    batch = _find_batch(data, start)
    if batch is None:
        return None
    expected = _MARK + b"%08x" % (batch.end - start)
    if batch.end > len(data):
        if data.find(expected, batch.start, batch.body) < 0:
            raise CorruptFileError("a record's length is wrong")
        return None
    view = memoryview(data)
    position = start
    while (position := data.find(expected, position, batch.end)) >= 0:
        position += len(_MARK)
        after = position + len(_BLANK)
        checksum = zlib.crc32(_BLANK, zlib.crc32(view[start:position]))
        if data[after - 8 : after] == b"%08x" % zlib.crc32(view[after : batch.end], checksum):
            return batch.end
    raise CorruptFileError("a record's checksum does not match")


def _find_batch(data: bytes | bytearray, start: int) -> _Message | None:
    """Return the batch of the record at `start`, or None if the data ends before its body."""
    position = start
    while position + _PREFIX_LENGTH <= len(data):
        marker, length = struct.unpack_from("<4sI", data, position)
        if marker != _CONTINUATION:
            raise CorruptFileError("a message does not start where it should")
        body = position + _PREFIX_LENGTH + length
        if body > len(data):
            # Metadata holds none of the user's bytes, so a stamp in it is real.
            stamps = _STAMP.finditer(data, position)
            if any(start + int(stamp[1], 16) <= len(data) for stamp in stamps):
                raise CorruptFileError("a message's length is wrong")
            return None
        metadata = data[position + _PREFIX_LENGTH : body]
        end = body + _read_field(metadata, _BODY_LENGTH_SLOT, "<Q")
        if _MARK in metadata or _read_field(metadata, _HEADER_TYPE_SLOT, "B") == _RECORD_BATCH:
            return _Message(position, body, end)
        # A dictionary holds UTF-8 text and small offsets, neither of which can spell the marker.
        if data.find(_CONTINUATION, body, min(end, len(data))) >= 0:
            raise CorruptFileError("a dictionary's length is wrong")
        position = end
    return None


def _read_field(flatbuffer: bytes | bytearray, slot: int, kind: str) -> int:
    """Return a scalar field of the root table. One that is left out is 0."""
    try:
        (table,) = struct.unpack_from("<I", flatbuffer)
        vtable = table - struct.unpack_from("<i", flatbuffer, table)[0]
        if slot >= struct.unpack_from("<H", flatbuffer, vtable)[0]:
            return 0
        (offset,) = struct.unpack_from("<H", flatbuffer, vtable + slot)
        return int(struct.unpack_from(kind, flatbuffer, table + offset)[0]) if offset else 0
    except struct.error:
        raise CorruptFileError("a message's metadata is wrong") from None


def _write_stream(sink: pa.NativeFile, batch: pa.RecordBatch) -> None:
    with pa.ipc.new_stream(sink, batch.schema, options=_OPTIONS) as writer:
        writer.write_batch(batch, custom_metadata={b"check": _MARK + _BLANK})
