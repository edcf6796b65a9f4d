"""Cuts an event file into records: a length, its checksum, the bytes, and their checksum."""

import os
import struct
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tensorvitals.analysis.importers.checksums import at_every_byte, masked_crc
from tensorvitals.core import read_limits
from tensorvitals.store.format.schemas import Column

HEADER = 12
FOOTER = 4
_CHUNK = 2 << 20
_LENGTH = struct.Struct("<Q")


class Records(NamedTuple):
    """Intact records in `data`, which begins at `offset` in the file."""

    data: bytes
    offset: int
    starts: Column
    lengths: Column


def begins_with_record(data: bytes) -> bool:
    return len(data) >= HEADER and bool(_are_headers(data, np.zeros(1, np.int64))[0])


def scan(path: Path, damaged: Callable[[str], None]) -> Iterator[Records]:
    """Yield a few megabytes at a time. A last record that is not all there is no damage."""
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        at = 0
        while at + HEADER <= size:
            file.seek(at)
            if not begins_with_record(data := file.read(_CHUNK)):
                damaged(f"the record at byte {at:,} has a wrong length")
                records, passed = _salvage(data, at)
                yield records
                at += passed
                continue
            needed = HEADER + (length := _LENGTH.unpack_from(data)[0]) + FOOTER
            if length > read_limits.RECORD.most:
                damaged(f"at byte {at:,}, {read_limits.RECORD.excess}")
                at += needed if at + needed <= size else HEADER
                continue
            if at + needed > size:
                return
            data += file.read(max(needed - len(data), 0))
            edges = _edges(data)
            if len(edges) < 2:  # the file has shrunk
                return
            starts = edges[:-1] + HEADER
            lengths = np.diff(edges) - HEADER - FOOTER
            intact = are_intact(data, starts, lengths)
            if not intact.all():
                damaged(f"the record at byte {at + edges[intact.argmin()]:,} fails its checksum")
            yield Records(data, at, starts[intact], lengths[intact])
            at += int(edges[-1])


def are_intact(data: bytes, starts: Column, lengths: Column) -> Column:
    stored = at_every_byte(data, "<u4")[starts + lengths]
    return np.asarray(masked_crc(data, starts, lengths) == stored)


def _edges(data: bytes) -> Column:
    """Return where each whole record begins and the last ends, up to the first false length."""
    edges = []
    at = 0
    size = len(data)
    length_at = _LENGTH.unpack_from
    while at <= size:
        edges.append(at)
        if at + HEADER > size:
            break
        at += length_at(data, at)[0] + (HEADER + FOOTER)
    found = np.array(edges, np.int64)
    is_true = _are_headers(data, found[:-1])
    return found if is_true.all() else found[: is_true.argmin() + 1]


def _are_headers(data: bytes, starts: Column) -> Column:
    return are_intact(data, starts, np.full(len(starts), _LENGTH.size))


def _salvage(data: bytes, offset: int) -> tuple[Records, int]:
    """Return the intact records before the last header in `data`, and where to go on from.

    They are all sought at once, since a file that was copied as text is damaged in every record.
    """
    claimed = at_every_byte(data[:-FOOTER], "<u8")
    places = np.flatnonzero((claimed > 0) & (claimed <= read_limits.RECORD.most))
    places = places[_are_headers(data, places)]
    starts = places[:-1] + HEADER
    lengths = claimed[places[:-1]].astype(np.int64)
    kept = np.flatnonzero(starts + lengths + FOOTER <= places[1:])
    kept = kept[are_intact(data, starts[kept], lengths[kept])]
    passed = int(places[-1]) if len(places) else max(len(data) - HEADER + 1, 1)
    return Records(data, offset, starts[kept], lengths[kept]), passed
