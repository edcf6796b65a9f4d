"""Lists and opens the runs in the served folder. It follows no link that leads outside."""

import os
import threading
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from cachetools import LRUCache

from tensorvitals.analysis.listing import RunEntry, find_entries
from tensorvitals.core.errors import ReadError
from tensorvitals.store import RunSource

_LOGS_TO_KEEP = 64  # other tools' logs are held in memory once read


class UnknownRunError(ReadError):
    """The served folder has no run of the requested name."""


class DeletedRunError(UnknownRunError):
    """The served folder had a run of the requested name, and no longer has."""


class RunRegistry:
    """Looks up runs by name. A name from a request is never used as a path."""

    progress: str | None = None  # if set, runs are checked again with this measure

    def __init__(self, folder: Path) -> None:
        self.folder = folder.expanduser().resolve()
        self.unsearched: str | None = None  # says which folders the last search left out
        self._entries: dict[str, RunEntry] = {}
        self._ever_listed: set[str] = set()
        self._logs: LRUCache[str, RunSource] = LRUCache(_LOGS_TO_KEEP)
        self._damage: dict[str, dict[Path, tuple[str, int]]] = {}  # reason, and file's mtime
        self._lock = threading.Lock()

    def entries(self) -> list[RunEntry]:
        """Search the folder again, and return its runs."""
        # A folder that was deleted as a whole is empty, unlike one that was never there.
        is_deleted = self._ever_listed and not any(e.exists() for e in self._entries.values())
        is_gone = is_deleted and not self.folder.exists()
        listed, self.unsearched = ([], None) if is_gone else find_entries(self.folder)
        found = (_named_in_unicode(self._stop_at_outside_link(one)) for one in listed)
        self._entries = {entry.name: entry for entry in found}
        self._ever_listed.update(self._entries)
        return list(self._entries.values())

    def names(self) -> list[str]:
        """Return the runs that the last search found, or search if there was none."""
        return list(self._entries) or [entry.name for entry in self.entries()]

    def stamp(self, name: str) -> str:
        """Return a string that changes whenever any of the run's files changes."""
        size = 0
        changed = 0
        for file in self._files_inside(name):
            with suppress(OSError):
                status = file.stat()
                size = size + status.st_size
                changed = max(changed, status.st_mtime_ns)
        return f"{size}-{changed}"

    def open(self, name: str) -> RunSource:
        entry = self._entry(name)
        if entry.log is None:
            self._files_inside(name)
            return entry.open(warn=False)
        # Hold the lock, so that a page's concurrent requests parse a long log only once.
        with self._lock:
            entry = self._entries[name] = entry.current()
            self._files_inside(name)
            known = self._logs.pop(name, None)
            reader = self._logs[name] = known.current() if known else entry.open(warn=False)
        return reader

    def note_damage(self, name: str, reader: RunSource) -> None:
        """Remember the damage that a reader found, since a reader lasts for only one request."""
        if reader.damage and not reader.imported_from:
            paths = {reader.path / file: why for file, why in reader.damage.items()}
            met = {path: (why, _mtime(path)) for path, why in paths.items()}
            with self._lock:
                self._damage[name] = self._damage.get(name, {}) | met

    def damage(self, name: str, reader: RunSource) -> dict[str, str]:
        """Return the damage that any request has found, in files that have not changed since."""
        return reader.damage | {
            path.relative_to(reader.path).as_posix(): why
            for path, (why, written) in self._damage.get(name, {}).items()
            if _mtime(path) == written
        }

    def _stop_at_outside_link(self, entry: RunEntry) -> RunEntry:
        """Replace an entry behind a link to the outside with that link, so that no name leaks."""
        for part in reversed(entry.path.relative_to(self.folder).parents):
            if not self._is_inside(self.folder / part):
                return RunEntry(part.as_posix(), self.folder / part)
        return entry

    def _entry(self, name: str) -> RunEntry:
        if name not in self._entries or not self._entries[name].exists():
            self.entries()
        if (entry := self._entries.get(name)) is not None:
            return entry
        if name in self._ever_listed:
            raise DeletedRunError(f"The run {name!r} has been deleted or renamed.")
        raise UnknownRunError(f"There is no run named {name!r} in {self.folder}.")

    def _files_inside(self, name: str) -> list[Path | os.DirEntry[str]]:
        """Return a run's files, or raise if any lies outside the folder."""
        entry = self._entry(name)
        is_folder = entry.log is None or entry.log.dump
        log_files = () if entry.log is None else entry.log.files
        if entry.log is not None and entry.log.stored_run:
            self._require_inside(log_files[0], name)  # SQLite follows no link to its journal
            return list(log_files)
        for path in (entry.path, *log_files):
            self._require_inside(path, name)
        return [*log_files, *(self._files(entry.path, name) if is_folder else ())]

    def _files(self, folder: Path | str, name: str) -> Iterator[os.DirEntry[str]]:
        try:
            with os.scandir(folder) as listing:
                children = list(listing)
        except OSError:
            return
        for child in children:
            if not child.is_symlink():
                yield from self._files(child.path, name) if child.is_dir() else [child]
            elif child.is_dir():
                # A linked folder might contain further links, or form a cycle.
                raise ReadError(f"{name} is not served, because {child.path} links to a folder.")
            else:
                self._require_inside(Path(child.path), name)
                yield child

    def _is_inside(self, path: Path) -> bool:
        # A run in a database is served from the database's file, which is above it.
        root = self.folder.parent if self.folder.parent.is_file() else self.folder
        return Path(os.path.realpath(path)).is_relative_to(root)

    def _require_inside(self, path: Path, name: str) -> None:
        if not self._is_inside(path):
            raise ReadError(
                f"{name} is not served, because {path} links to a place outside {self.folder}. "
                "Open a folder that holds both."
            )


def _named_in_unicode(entry: RunEntry) -> RunEntry:
    """Escape the bytes of a name that are not UTF-8, which a browser could not send back."""
    return replace(entry, name=os.fsencode(entry.name).decode(errors="backslashreplace"))


def _mtime(path: Path) -> int:
    """Return a file's mtime. For a missing file use the folder's, which changes when it appears."""
    for one in (path, path.parent):
        with suppress(OSError):
            return one.stat().st_mtime_ns
    return 0
