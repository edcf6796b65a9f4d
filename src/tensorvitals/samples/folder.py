"""A store's folder in the hands of its one writer: the lock, the commit, and tidying up."""

import io
import os
import weakref
from pathlib import Path

from tensorvitals.core import interrupts
from tensorvitals.core.errors import Error, UsageError
from tensorvitals.core.utils import atomic_io
from tensorvitals.samples import manifest
from tensorvitals.samples.manifest import SHARD_NAME, Manifest, hidden

_LOCK = "_lock"
_locks: "weakref.WeakSet[io.FileIO]" = weakref.WeakSet()


def _close_locks_in_child() -> None:
    """Or a DataLoader's worker would keep the store locked after its parent was killed."""
    for lock in list(_locks):
        lock.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_locks_in_child)


class FolderError(Error, OSError):
    """Also an OSError, like any other failure to write."""


class StoreFolder:
    def __init__(self, path: Path) -> None:
        import fcntl

        self.path = path
        if path.exists() and not (path / manifest.NAME).exists() and not _is_unused(path):
            raise UsageError(f"{path} exists and is not a sample store. Choose a new folder.")
        try:
            path.mkdir(parents=True, exist_ok=True)
            self._lock = io.FileIO(path / _LOCK, "a")
        except OSError as error:
            interrupts.reraise_interrupt(error)
            raise FolderError(
                error.errno, f"Cannot write in {path} ({error.strerror}). Choose another folder."
            ) from None
        _locks.add(self._lock)
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._lock.close()
            raise self._taken() from None
        except OSError as error:
            # a file system without locks: `commit` still looks for another writer's work
            interrupts.reraise_interrupt(error)
        self._head = self._read_head()
        self._kept: set[str] = set()

    @property
    def is_open(self) -> bool:
        return not self._lock.closed

    def read(self) -> Manifest | None:
        if not self._head:
            return None
        found = manifest.read(self.path)
        self._kept = {shard.file for shard in found.shards}
        return found

    def commit(self, store: Manifest) -> None:
        if self._read_head() != self._head:
            raise self._taken()
        data = manifest.encode(store)
        before = self._head, self._kept
        # Set first: an interrupt just after the rename must not get committed shards tidied away.
        self._head = data[: manifest.HEAD_BYTES]
        self._kept = {s.file for s in store.shards}
        try:
            pending = self.path / manifest.PENDING_NAME
            with atomic_io.staged(self.path / manifest.NAME, pending):
                atomic_io.write_file(pending, data, durable=True, private=True)
        except BaseException:
            if self._read_head() != self._head:
                self._head, self._kept = before
            raise
        self.clean_up()

    def clean_up(self) -> None:
        """Leave the shards of the last commit in sight, and no others."""
        if self._read_head() != self._head:
            return
        names = {path.name for path in self.path.iterdir()}
        unseen = {name[1:].removesuffix(".hidden") for name in names if name.startswith("_")}
        ours = set(filter(SHARD_NAME.fullmatch, (names - self._kept) | unseen))
        for name in (ours - self._kept) & names:
            (self.path / name).replace(hidden(self.path / name))
        for name in sorted(ours & self._kept):
            hidden(self.path / name).replace(self.path / name)
        # Nothing is deleted until the manifest that does without it would outlast a power cut.
        descriptor = os.open(self.path, os.O_RDONLY)
        with interrupts.suppress(OSError):  # not every file system syncs folders
            os.fsync(descriptor)
        os.close(descriptor)
        for name in ours - self._kept:
            hidden(self.path / name).unlink(missing_ok=True)

    def close(self) -> None:
        import fcntl

        if self.is_open:
            with self._lock, interrupts.suppress(OSError):
                fcntl.flock(self._lock, fcntl.LOCK_UN)

    def _read_head(self) -> bytes:
        try:
            with (self.path / manifest.NAME).open("rb") as file:
                return file.read(manifest.HEAD_BYTES) or b"empty"
        except FileNotFoundError:
            return b""

    def _taken(self) -> UsageError:
        return UsageError(
            f"Another writer is using {self.path}. Close that one first, "
            "or give each writer a folder of its own."
        )


def _is_unused(path: Path) -> bool:
    ours = (_LOCK, manifest.NAME, manifest.PENDING_NAME)
    return path.is_dir() and all(entry.name in ours for entry in path.iterdir())
