"""Passes requests from the command line to a running job, as files in the run folder.

Every rank reads each request, and answers it with an event.
"""

import os
import time
from collections import deque
from pathlib import Path

from tensorvitals.core.utils import atomic_io
from tensorvitals.store.format import jsonl, layout
from tensorvitals.store.format.jsonl import CorruptFileError, Document

KINDS = ("dump", "profile")


def request(run: Path, kind: str, payload: Document) -> str:
    """Write a request, and return the id that the answers will carry."""
    (folder := run / layout.REQUESTS_FOLDER).mkdir(exist_ok=True)
    name = f"{time.time_ns()}-{os.urandom(4).hex()}.json"
    atomic_io.replace(folder / name, jsonl.encode({"kind": kind, "id": name, "payload": payload}))
    return name


class RequestInbox:
    """Collects new requests. Those found by the first `collect` were for an earlier process."""

    def __init__(self) -> None:
        self.waiting: dict[str, deque[Document]] = {kind: deque(maxlen=64) for kind in KINDS}
        self._known: set[str] | None = None

    def collect(self, run: Path) -> None:
        try:
            names = {path.name for path in (run / layout.REQUESTS_FOLDER).iterdir()}
        except OSError:
            names = set()
        known = self._known
        self._known = names | (self._known or set())
        for name in () if known is None else sorted(names - known):
            found = _read(run / layout.REQUESTS_FOLDER / name) if name.endswith(".json") else {}
            if found.get("kind") in KINDS:
                self.waiting[found["kind"]].append(found)


def _read(path: Path) -> Document:
    try:
        return jsonl.decode(path.read_bytes())
    except (OSError, CorruptFileError):
        return {}
