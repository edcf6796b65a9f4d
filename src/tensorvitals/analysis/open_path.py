"""Opens a path as a tensorvitals run or as another tool's log."""

import os
from pathlib import Path

from tensorvitals.analysis import standard_input
from tensorvitals.core.errors import ReadError, UsageError
from tensorvitals.store import RunReader, RunSource
from tensorvitals.store.read import catalog

DEFAULT_DIR = Path("vitals")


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
    if not os.path.isfile(path) and (runs := catalog.list_runs(path)):  # noqa: PTH113 (never raises)
        return RunReader(runs[-1], warn=warn)

    from tensorvitals.analysis.importers import search
    from tensorvitals.analysis.importers.reader import reader_of

    if found := search.log_at(path) or next(reversed(search.logs_in(path)), None):
        return reader_of(found, warn=warn)
    if path.is_file():
        raise ReadError(f"{path} is a file of a run. Give the folder of the run instead.")
    raise ReadError(
        f"There is no run in {path}, and no TensorBoard, CSV or JSON log. Give the path of a run, "
        "of a log, or of a folder of them; `tensorvitals demo` makes one."
    )
