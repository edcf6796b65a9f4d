"""A JSON array on disk that is always valid, and whose updates write only the new items.

Two files alternate. The spare is brought up to date and renamed over the public file, which becomes
the new spare. If a reader still has the spare open, it is left alone and a full copy is made.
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

READER_SECONDS = 1.0  # how long a reader gets, where the OS cannot report open files
_CHUNK_BYTES = 2**20


class GrowingArray:
    """Appends encoded items to the JSON array at a path. They appear at the next `publish`."""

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
        self.close()  # remove the spare files of a killed process

    @property
    def waiting_bytes(self) -> int:
        return len(self._added)

    def add(self, item: bytes) -> None:
        self._added += self._separated(item)
        self._is_empty = False

    def publish(self, open_item: bytes | None = None) -> int:
        """Write the added items, and a last item that may still change.

        Returns the number of old bytes that had to be copied.
        """
        ending = (self._separated(open_item) if open_item else b"") + b"\n]\n"
        with self._take_spare() as (file, start):
            file.seek(start)
            self._catch_up(file, start)
            file.write(self._added + ending)
            file.truncate()
        try:
            os.link(self._path, self._link)
        except OSError:  # this is the first update, or the file system has no hard links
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
        """Yield a file that no reader has open, and how many of its bytes are up to date."""
        # A second hard link would be a backup snapshot, which must not change.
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
    """Yield whether Linux granted a write lease, which means that nobody else has the file open."""
    is_granted = False
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            # Opening a leased file signals its holder, and the default SIGIO is fatal.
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
