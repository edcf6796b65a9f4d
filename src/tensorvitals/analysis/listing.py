"""One line about each run in a folder."""

from dataclasses import dataclass
from pathlib import Path

from tensorvitals.analysis.losses import last_training_loss
from tensorvitals.analysis.verdicts import findings_of
from tensorvitals.errors import ReadError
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


def list_runs(folder: Path) -> list[RunSummary]:
    """Return the runs, the latest last. One that cannot be read is listed too, with the reason."""
    return [_summarize(path) for path in catalog.list_runs(folder)]


def _summarize(path: Path) -> RunSummary:
    path = path.absolute()
    try:
        reader = RunReader(path)
        return RunSummary(
            name=path.name,
            path=str(path),
            state=reader.run_status()["state"],
            created=reader.manifest().get("created"),
            last_step=reader.last_step(),
            loss=last_training_loss(reader),
            alarms=sum(finding.is_alarm for finding in findings_of(reader)),
        )
    except ReadError as error:
        return RunSummary(path.name, str(path), "unreadable", problem=str(error))
