"""Live segments: Arrow IPC streams in which every append can be checked before it is parsed.

A record is what one append wrote: the schema if it is the first, its dictionaries, and one batch.
The batch's metadata holds a stamp with the length and the CRC-32 of the whole record.
"""

import re
import zlib
from dataclasses import dataclass

import pyarrow as pa

from tensorvitals.store import tables

_MARK = b"tensorvitals-record:"
_BLANK = b"0" * 16
_STAMP = re.compile(re.escape(_MARK) + rb"([0-9a-f]{8})([0-9a-f]{8})")
# The stamp is a string of 36 bytes, with that length before it and a zero after.
_SPOILT_STAMP = re.compile(rb"\$\0\0\0(?:%b.{16}|.{20}[0-9a-f]{16})\0" % _MARK, re.DOTALL)
_OPTIONS = pa.ipc.IpcWriteOptions(use_threads=False)
_END_OF_STREAM_LENGTH = 8


@dataclass(frozen=True)
class LiveContents:
    rows: pa.RecordBatch
    # A complete record is wrong, so it and those after it are left out. An incomplete last record
    # is no damage: that is how the file looks during a write, or after a kill.
    is_damaged: bool


def encode(batch: pa.RecordBatch, *, is_first: bool) -> memoryview:
    # Measuring first saves copying a growing buffer.
    measure = pa.MockOutputStream()
    _write_stream(measure, batch)
    stream = bytearray(measure.size())
    _write_stream(pa.FixedSizeBufferWriter(pa.py_buffer(stream)), batch)

    start = 0 if is_first else 8 + int.from_bytes(stream[4:8], "little")
    record = memoryview(stream)[start:-_END_OF_STREAM_LENGTH]
    stamp = stream.index(_MARK + _BLANK) + len(_MARK)
    stream[stamp : stamp + len(_BLANK)] = b"%08x%08x" % (len(record), zlib.crc32(record))
    return record


def decode(data: bytes, table: str) -> LiveContents:
    view = memoryview(data)
    end = 0
    while stamp := _STAMP.search(data, end):
        record_end = end + int(stamp[1], 16)
        checksum = zlib.crc32(view[end : stamp.start(1)])
        checksum = zlib.crc32(view[stamp.end() : record_end], zlib.crc32(_BLANK, checksum))
        if checksum != int(stamp[2], 16) or not stamp.end() <= record_end <= len(data):
            # It may be whole but for its length, which the checksum does not cover.
            is_whole = checksum == int(stamp[2], 16)
            is_damaged = record_end <= len(data) or is_whole or _MARK in data[stamp.end() :]
            break
        end = record_end
    else:
        is_damaged = _SPOILT_STAMP.search(data, end) is not None
    batches = (
        list(pa.ipc.open_stream(pa.py_buffer(view[:end]), memory_pool=tables.POOL)) if end else []
    )
    return LiveContents(tables.join(batches, table), is_damaged)


def _write_stream(sink: pa.NativeFile, batch: pa.RecordBatch) -> None:
    with pa.ipc.new_stream(sink, batch.schema, options=_OPTIONS) as writer:
        writer.write_batch(batch, custom_metadata={b"check": _MARK + _BLANK})
