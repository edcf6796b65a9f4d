"""Opens a path as a tensorvitals run or as another tool's log."""

import os
from pathlib import Path

from tensorvitals.analysis import standard_input
from tensorvitals.core.errors import ReadError, UsageError
from tensorvitals.core.utils import console
from tensorvitals.store import RunReader, RunSource
from tensorvitals.store.read import catalog

DEFAULT_DIR = Path("vitals")
_OTHERS_SHOWN = 5


def open_reader(path: str | os.PathLike[str] | RunSource | None, *, warn: bool = True) -> RunSource:
    """Open a run or log. In a folder of them, open the latest run, or else the latest log."""
    if isinstance(path, RunSource):
        return path
    if path is not None and not isinstance(path, str | os.PathLike):
        raise UsageError(
            f"path must be a run's folder, such as `run.path`, or a log, not {path!r}."
        )
    path = DEFAULT_DIR if path is None else Path(path).expanduser()
    if path == standard_input.PATH:
        path = standard_input.read_all()
    if not os.path.lexists(path) and os.path.lexists(by_name := DEFAULT_DIR / path):
        raise ReadError(f"{path} does not exist. For the run of that name, give {by_name}.")
    is_in_file = any(map(os.path.isfile, (path, path.parent)))  # a log, or a run in a database
    if not is_in_file and (runs := catalog.list_runs(path)):
        return RunReader(runs[-1], warn=warn)

    from tensorvitals.analysis.importers import search
    from tensorvitals.analysis.importers.mlflow_stores import is_database
    from tensorvitals.analysis.importers.reader import reader_of

    if found := search.log_at(path):
        return reader_of(found, warn=warn)
    if logs := search.logs_in(path):
        if len(logs) > 1 and logs[-1].is_from_tracker:
            _name_the_others(path, [log.path for log in logs])
        return reader_of(logs[-1], warn=warn)
    if path.is_file() and not is_database(path):
        raise ReadError(f"{path} is a file of a run. Give the folder of the run instead.")
    raise ReadError(
        f"There is no run in {path}, and no log of another tool. Give the path of a run, "
        "of a log, or of a folder of them; `tensorvitals demo` makes one."
    )


def _name_the_others(store: Path, runs: list[Path]) -> None:
    others = "".join(f"\n  {run}" for run in runs[-2::-1][:_OTHERS_SHOWN])
    console.info(
        f"{store} has {len(runs):,} runs. Reading the latest, {runs[-1]}. To choose another, give "
        f"its path; `tensorvitals ls {store}` lists them all.{others}"
    )
