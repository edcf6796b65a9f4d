"""Manages a store's folder for its one writer: locking, committing and cleaning up."""

import io
import os
from pathlib import Path

from tensorvitals.core import interrupts
from tensorvitals.core.errors import Error, UsageError
from tensorvitals.core.utils import atomic_io
from tensorvitals.core.utils.weak import WeakSet
from tensorvitals.samples import manifest
from tensorvitals.samples.manifest import SHARD_NAME, Manifest, hidden

_LOCK = "_lock"
_locks = WeakSet[io.FileIO]()


def _close_locks_in_child() -> None:
    """Close inherited locks, or a DataLoader worker would hold them after its parent is killed."""
    for lock in _locks:
        lock.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_locks_in_child)


class FolderError(Error, OSError):
    """The store's folder cannot be written. It is an OSError, like other write failures."""


class StoreFolder:
    """A store's folder, locked against other writers until `close`.

    The first bytes of the manifest (its "head") hold its checksum, and so identify a commit.
    """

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
            # The file system has no locks. `commit` still detects another writer's commits.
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
        """Replace the manifest, and then rename and delete shards to match it."""
        if self._read_head() != self._head:
            raise self._taken()
        data = manifest.encode(store)
        before = self._head, self._kept
        # Set first: an interrupt just after the rename must not get committed shards deleted.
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
        """Unhide the shards of the last commit, and delete all others."""
        if self._read_head() != self._head:
            return
        names = {path.name for path in self.path.iterdir()}
        hidden_shards = {name[1:].removesuffix(".hidden") for name in names if name.startswith("_")}
        own_files = set(filter(SHARD_NAME.fullmatch, (names - self._kept) | hidden_shards))
        for name in (own_files - self._kept) & names:
            (self.path / name).replace(hidden(self.path / name))
        for name in sorted(own_files & self._kept):
            hidden(self.path / name).replace(self.path / name)
        # Nothing is deleted until the manifest that no longer lists it is safe from a power cut.
        descriptor = os.open(self.path, os.O_RDONLY)
        with interrupts.suppress(OSError):  # not every file system syncs folders
            os.fsync(descriptor)
        os.close(descriptor)
        for name in own_files - self._kept:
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
    own_files = (_LOCK, manifest.NAME, manifest.PENDING_NAME)
    return path.is_dir() and all(entry.name in own_files for entry in path.iterdir())
