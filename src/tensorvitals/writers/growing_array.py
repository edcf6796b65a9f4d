"""A JSON array on disk that is whole at every moment, and costs only what is added to it.

Two files take turns. The hidden one is brought up to date and renamed over the public one, which
becomes the hidden one. Should a reader still have that open, it is left alone and a copy is made.
"""

import contextlib
import os
import signal
import sys
from collections.abc import Iterator
from pathlib import Path
from time import monotonic
from typing import BinaryIO

if sys.platform == "linux":
    import fcntl

READER_SECONDS = 1.0  # that a reader is given, where the system cannot say whether there is one
_CHUNK_BYTES = 2**20


class GrowingArray:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._spare = path.with_name(f"{path.name}.tmp")
        self._link = path.with_name(f"{path.name}.tmp2")
        self._added = bytearray(b"[")
        self._is_empty = True
        # How many bytes of each file are final. The rest is the open item and the bracket.
        self._public_bytes = 0
        self._spare_bytes = 0
        self._retired_at = 0.0
        self._has_leases = False
        self.close()  # what a killed process has left

    @property
    def waiting_bytes(self) -> int:
        return len(self._added)

    def add(self, item: bytes) -> None:
        self._added += self._separated(item)
        self._is_empty = False

    def publish(self, open_item: bytes | None = None) -> int:
        """Show what was added, and a last item that may yet change. Return the bytes recopied."""
        ending = (self._separated(open_item) if open_item else b"") + b"\n]\n"
        with self._take_spare() as (file, start):
            file.seek(start)
            self._catch_up(file, start)
            file.write(self._added + ending)
            file.truncate()
        try:
            os.link(self._path, self._link)
        except OSError:  # it is the first, or the file system has no hard links
            self._spare.replace(self._path)
            self._spare_bytes = 0
        else:
            self._spare.replace(self._path)
            self._link.replace(self._spare)
            self._spare_bytes = self._public_bytes
        recopied = 0 if start else self._public_bytes
        self._public_bytes += len(self._added)
        self._added = bytearray()
        self._retired_at = monotonic()
        return recopied

    def close(self) -> None:
        self._spare.unlink(missing_ok=True)
        self._link.unlink(missing_ok=True)

    def _separated(self, item: bytes) -> bytes:
        return (b"\n" if self._is_empty else b",\n") + item

    @contextlib.contextmanager
    def _take_spare(self) -> Iterator[tuple[BinaryIO, int]]:
        """Yield a file that no reader has open, and how much of it is right already."""
        # A second link would be somebody's snapshot.
        if self._spare_bytes and self._spare.exists() and self._spare.stat().st_nlink == 1:
            with self._spare.open("r+b") as file, _lease(file) as is_alone:
                is_old = monotonic() - self._retired_at >= READER_SECONDS
                if is_alone if self._has_leases else is_old:
                    yield file, self._spare_bytes
                    return
        self._spare.unlink(missing_ok=True)
        with self._spare.open("xb") as fresh, _lease(fresh) as self._has_leases:
            yield fresh, 0

    def _catch_up(self, file: BinaryIO, start: int) -> None:
        if not (missing := self._public_bytes - start):
            return
        with self._path.open("rb") as public:
            public.seek(start)
            while missing:
                if not (chunk := public.read(min(missing, _CHUNK_BYTES))):
                    raise OSError(f"another program has changed {self._path}")
                missing -= file.write(chunk)


@contextlib.contextmanager
def _lease(file: BinaryIO) -> Iterator[bool]:
    """Linux grants a write lease only on a file that nobody else has open."""
    is_granted = False
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            # Whoever opens it now sets off a signal, and the default one would end the process.
            fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_WRLCK)
            is_granted = True
    try:
        yield is_granted
    finally:
        if sys.platform == "linux" and is_granted:
            # Closing is not enough, since a forked worker may hold the descriptor.
            with contextlib.suppress(OSError):
                fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_UNLCK)
