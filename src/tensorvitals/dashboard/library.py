"""The runs that the server may read: those in its folder, with no link that leads out of it."""

import os
import threading
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from tensorvitals.analysis.listing import Entry, find_entries
from tensorvitals.errors import ReadError
from tensorvitals.store import RunReader

_LOGS_TO_KEEP = 64  # other tools' logs are held in memory once read


class UnknownRunError(ReadError):
    pass


class Library:
    """A request names a run, and the name is looked up. It is never used as a path."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder.expanduser().resolve()
        self._entries: dict[str, Entry] = {}
        self._logs: OrderedDict[str, RunReader] = OrderedDict()
        self._lock = threading.Lock()

    def entries(self) -> list[Entry]:
        """Search the folder again."""
        self._entries = {entry.name: entry for entry in find_entries(self.folder)}
        return list(self._entries.values())

    def stamp(self, name: str) -> str:
        """Return text that differs once any of the run's files does."""
        entry = self._entry(name)
        is_folder = entry.log is None or entry.log.dump
        log_files = () if entry.log is None else entry.log.files
        size = changed = 0
        for path in (entry.path, *log_files):
            self._require_inside(path, name)
        for file in (*log_files, *(self._files(entry.path, name) if is_folder else ())):
            with suppress(OSError):
                status = file.stat()
                size, changed = size + status.st_size, max(changed, status.st_mtime_ns)
        return f"{size}-{changed}"

    def open(self, name: str) -> RunReader:
        entry = self._entry(name)
        if entry.log is None:
            self.stamp(name)
            return entry.open(warn=False)
        # One lock, so that the requests of a page that has just opened read a long log once.
        with self._lock:
            entry = self._entries[name] = entry.current()
            self.stamp(name)
            known = self._logs.pop(name, None)
            reader = self._logs[name] = known.current() if known else entry.open(warn=False)
            if len(self._logs) > _LOGS_TO_KEEP:
                self._logs.popitem(last=False)
        return reader

    def _entry(self, name: str) -> Entry:
        if name not in self._entries:
            self.entries()
        if (entry := self._entries.get(name)) is None:
            raise UnknownRunError(f"There is no run named {name!r} in {self.folder}.")
        return entry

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
                # It might lead to further links, or round in a circle.
                raise ReadError(f"{name} is not served, because {child.path} links to a folder.")
            else:
                self._require_inside(Path(child.path), name)
                yield child

    def _require_inside(self, path: Path, name: str) -> None:
        if not Path(os.path.realpath(path)).is_relative_to(self.folder):
            raise ReadError(
                f"{name} is not served, because {path} links to a place outside {self.folder}. "
                "Open a folder that holds both."
            )
