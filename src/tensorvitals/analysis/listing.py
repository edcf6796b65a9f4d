"""Finds the runs and logs in a folder, and summarizes each for `ls` and the dashboard."""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from tensorvitals.analysis.findings import findings_of
from tensorvitals.analysis.importers import search
from tensorvitals.analysis.importers.reader import reader_of
from tensorvitals.analysis.losses import last_training_loss
from tensorvitals.core.errors import ReadError
from tensorvitals.core.utils import console
from tensorvitals.store import RunReader, RunSource
from tensorvitals.store.read import catalog


@dataclass(frozen=True)
class RunSummary:
    """One row in a list of runs."""

    name: str
    path: str
    state: str
    created: float | None = None
    last_step: int | None = None
    loss: float | None = None
    alarms: int = 0
    problem: str | None = None  # why the run cannot be read
    imported_from: str | None = None  # the format, if it is another tool's log


@dataclass(frozen=True)
class RunEntry:
    """A run or a log that has been found but not opened."""

    name: str  # its path relative to the folder
    path: Path
    log: search.LogFiles | None = None

    def exists(self) -> bool:
        return os.path.lexists(self.log.files[0] if self.log and self.log.stored_run else self.path)

    def current(self) -> "RunEntry":
        """Return this entry with an up-to-date list of the log's files."""
        return replace(self, log=search.log_at(self.path) or self.log) if self.log else self

    def open(self, *, warn: bool = True) -> RunSource:
        return reader_of(self.log, warn=warn) if self.log else RunReader(self.path, warn=warn)


def find_entries(folder: Path) -> tuple[list[RunEntry], str | None]:
    """Return other tools' logs and then tensorvitals runs, each group oldest first.

    The second value is a sentence on the folders that were not searched, if there are any.
    """

    def name(path: Path) -> str:
        return path.absolute().name if path == folder else path.relative_to(folder).as_posix()

    logs = search.logs_in(folder)
    runs, unsearched = ([], None) if logs and not folder.is_dir() else catalog.find_runs(folder)
    entries = [RunEntry(name(log.path), log.path, log) for log in logs]
    return entries + [RunEntry(name(run), run) for run in runs], unsearched


def list_runs(folder: Path) -> list[RunSummary]:
    entries, unsearched = find_entries(folder)
    if unsearched:
        console.info(unsearched)
    return [summarize(entry, entry.open) for entry in entries]


def summarize(entry: RunEntry, open_run: Callable[[], RunSource]) -> RunSummary:
    """Summarize a run. An unreadable run gets a summary that gives the reason."""
    name = entry.name
    path = str(entry.path.absolute())
    try:
        reader = open_run()
        return RunSummary(
            name=name,
            path=path,
            state=reader.run_status()["state"],
            created=reader.manifest().get("created"),
            last_step=reader.last_step(),
            loss=last_training_loss(reader),
            alarms=sum(finding.is_alarm for finding in findings_of(reader)),
            imported_from=reader.imported_from,
        )
    except ReadError as error:
        return RunSummary(name, path, "unreadable", problem=str(error))
