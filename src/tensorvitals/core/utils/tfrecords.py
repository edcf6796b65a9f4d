"""Writes and reads an event file's records: a length and a payload, each with its checksum."""

import os
import re
import struct
from collections.abc import Callable, Generator, Iterator
from itertools import pairwise
from pathlib import Path

import google_crc32c

from tensorvitals.core import read_limits

Record = tuple[int, bytes]  # the payload's offset in the file, and the payload

HEADER = 12
FOOTER = 4
_CHUNK = 2 << 20  # bytes searched at a time after damage
_LENGTH = struct.Struct("<Q")
_POSSIBLE_LENGTH = re.compile(rb"(?=(?!\0{4}).{4}\0{4})", re.DOTALL)  # from 1 to under 2**32


def masked_crc32c(data: bytes) -> bytes:
    """Return the CRC-32C of `data` as the four masked bytes that a TFRecord file stores."""
    crc: int = google_crc32c.value(data)
    return (((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF).to_bytes(4, "little")


def framed(payload: bytes) -> bytes:
    length = _LENGTH.pack(len(payload))
    return b"".join((length, masked_crc32c(length), payload, masked_crc32c(payload)))


def begins_with_record(data: bytes) -> bool:
    return masked_crc32c(data[: _LENGTH.size]) == data[_LENGTH.size : HEADER]


def checked_payload(data: bytes) -> bytes | None:
    """Return `data` without the checksum at its end, or None if the checksum is wrong."""
    payload = data[:-FOOTER]
    return payload if masked_crc32c(payload) == data[-FOOTER:] else None


def scan(path: Path, on_damage: Callable[[str], None]) -> Iterator[Record]:
    """Yield the intact records. An incomplete last record is not reported as damage."""
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        at = 0
        while at + HEADER <= size:
            file.seek(at)
            if not begins_with_record(header := file.read(HEADER)):
                on_damage(f"the record at byte {at:,} has a wrong length")
                at += yield from _salvage(header + file.read(_CHUNK), at)
                continue
            (length,) = _LENGTH.unpack_from(header)
            end = at + HEADER + length + FOOTER
            if length > read_limits.RECORD.most:
                on_damage(f"at byte {at:,}, {read_limits.RECORD.excess}")
                at = end if end <= size else at + HEADER
                continue
            if end > size or len(data := file.read(length + FOOTER)) < length + FOOTER:
                return
            if (payload := checked_payload(data)) is None:
                on_damage(f"the record at byte {at:,} fails its checksum")
            else:
                yield at + HEADER, payload
            at = end


def _salvage(data: bytes, offset: int) -> Generator[Record, None, int]:
    """Yield the intact records before the last header in `data`, and return the bytes consumed.

    All headers are found in one pass, since a file copied as text is damaged in every record.
    """
    candidates = (match.start() for match in _POSSIBLE_LENGTH.finditer(data))
    headers = [at for at in candidates if begins_with_record(data[at : at + HEADER])]
    for at, next_header in pairwise(headers):
        end = at + HEADER + _LENGTH.unpack_from(data, at)[0] + FOOTER
        if end <= next_header and (payload := checked_payload(data[at + HEADER : end])):
            yield offset + at + HEADER, payload
    return max(headers[-1] if headers else len(data) - HEADER + 1, 1)
