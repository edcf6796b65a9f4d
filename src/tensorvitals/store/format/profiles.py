"""Stores deep profiles. Each is a JSON document and a timeline, named by its start time."""

import gzip
import json
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from tensorvitals.core.secrets.redact import redact_strings
from tensorvitals.core.utils import atomic_io, decompress
from tensorvitals.store.format import jsonl, layout
from tensorvitals.store.format.jsonl import CorruptFileError, Document
from tensorvitals.store.format.layout import Attempt

_TIMELINE = ".trace.json.gz"


class PackedProfile(NamedTuple):
    """The encoded files of a profile that is waiting to be written."""

    name: str
    steps: range
    document: bytes
    timeline: bytes


@dataclass(frozen=True)
class StoredProfile:
    """One rank's profile. `started` is in seconds since 1970."""

    rank: int
    attempt: int
    started: float
    first_step: int
    last_step: int
    request: str | None  # the id of the command-line request, the same on all ranks
    _path: Path = field(repr=False)
    _document: Document = field(repr=False, compare=False)

    def section(self, name: str) -> dict[str, Any] | None:
        found: dict[str, Any] | None = redact_strings(self._document["sections"].get(name))
        return found

    def timeline(self) -> bytes:
        """Return JSON in Chrome's trace format. Its times are microseconds from `started`."""
        with jsonl.as_read_error(self.timeline_path):
            try:
                return decompress.gunzip(self.packed_timeline())
            except ValueError as error:
                raise CorruptFileError(error) from None

    @property
    def timeline_path(self) -> Path:
        return self._path.with_suffix(_TIMELINE)

    def packed_timeline(self) -> bytes:
        data = self.timeline_path.read_bytes()
        if zlib.crc32(data) != self._document["timeline_crc32"]:
            raise CorruptFileError("its checksum does not match")
        return data


def pack(
    started_ns: int, steps: range, request: str | None, sections: Document, events: list[Document]
) -> PackedProfile:
    trace = json.dumps(
        {"traceEvents": redact_strings(events)}, separators=(",", ":"), allow_nan=False
    )
    timeline = gzip.compress(trace.encode(), compresslevel=1)
    document = {
        "started": started_ns / 1e9,
        "first_step": steps[0],
        "last_step": steps[-1],
        "request": request,
        "timeline_crc32": zlib.crc32(timeline),
        "sections": redact_strings(sections),
    }
    return PackedProfile(f"{started_ns}.json", steps, jsonl.encode(document), timeline)


def write(attempt: Attempt, packed: PackedProfile) -> None:
    """Write the timeline and then the document, so that no document lacks its timeline."""
    (folder := attempt.path / layout.PROFILES_FOLDER).mkdir(exist_ok=True)
    atomic_io.replace((folder / packed.name).with_suffix(_TIMELINE), packed.timeline)
    atomic_io.replace(folder / packed.name, packed.document)


def paths(attempt: Attempt) -> list[Path]:
    return sorted((attempt.path / layout.PROFILES_FOLDER).glob("[0-9]*.json"))


def read(attempt: Attempt, path: Path) -> StoredProfile:
    document = jsonl.decode(path.read_bytes())
    heading = (document[key] for key in ("started", "first_step", "last_step", "request"))
    started, first_step, last_step, request = heading
    return StoredProfile(
        attempt.rank, attempt.number, started, first_step, last_step, request, path, document
    )
