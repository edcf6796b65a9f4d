"""One line about each run in a folder."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from tensorvitals.analysis.losses import last_training_loss
from tensorvitals.analysis.verdicts import findings_of
from tensorvitals.errors import ReadError
from tensorvitals.importers import search
from tensorvitals.importers.reader import reader_of
from tensorvitals.store import RunReader, catalog


@dataclass(frozen=True)
class RunSummary:
    name: str
    path: str
    state: str
    created: float | None = None
    last_step: int | None = None
    loss: float | None = None
    alarms: int = 0
    problem: str | None = None  # why the run cannot be read
    imported_from: str | None = None  # the format, if it is another tool's log


def list_runs(folder: Path) -> list[RunSummary]:
    """Return other tools' logs and then our runs, of each the latest last.

    One that cannot be read is listed too, with the reason.
    """
    logs = search.logs_in(folder)
    runs = [] if logs and folder.is_file() else catalog.list_runs(folder)
    return [
        *(_summarize(log.path, folder, partial(reader_of, log)) for log in logs),
        *(_summarize(run, folder, partial(RunReader, run)) for run in runs),
    ]


def _summarize(path: Path, folder: Path, open_it: Callable[[], RunReader]) -> RunSummary:
    name = path.absolute().name if path == folder else path.relative_to(folder).as_posix()
    try:
        reader = open_it()
        return RunSummary(
            name=name,
            path=str(path.absolute()),
            state=reader.run_status()["state"],
            created=reader.manifest().get("created"),
            last_step=reader.last_step(),
            loss=last_training_loss(reader),
            alarms=sum(finding.is_alarm for finding in findings_of(reader)),
            imported_from=reader.imported_from,
        )
    except ReadError as error:
        return RunSummary(name, str(path.absolute()), "unreadable", problem=str(error))
