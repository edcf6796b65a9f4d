"""Reads a run from MLflow's file store or from its SQLite database.

MLflow's own stores cannot be used for this: they create folders and tables when they are opened,
and refuse a file store or a database of another version.
"""

import math
import re
import sqlite3
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tensorvitals.analysis.importers.log import Log, Points, join_points
from tensorvitals.analysis.importers.text import read_text
from tensorvitals.core import read_limits
from tensorvitals.core.errors import ReadError
from tensorvitals.core.secrets.redact import redact_name

META = "meta.yaml"
DATABASE_SUFFIXES = (".db", ".sqlite", ".sqlite3")

Row = tuple[str, float, int, float]  # a metric's name, the milliseconds, the step and the value

_SQLITE_SIGNATURE = b"SQLite format 3\0"
_MAX_STEP = 2**53
_RUN_NAME = re.compile(r"^run_name: '?(.+?)'?$", re.MULTILINE)
_DELETED = re.compile(r"^lifecycle_stage: deleted$", re.MULTILINE)
_RUNS = """
    select run_uuid, coalesce(name, '') from runs
    where lifecycle_stage != 'deleted'
    and experiment_id in (select experiment_id from experiments where lifecycle_stage != 'deleted')
    and exists (select 1 from metrics where metrics.run_uuid = runs.run_uuid)
    order by start_time, run_uuid
"""
_METRICS = "select key, timestamp, step, value, is_nan from metrics where run_uuid = ?"
_PARAMETERS = "select key, value from params where run_uuid = ?"


class StoredRun(NamedTuple):
    """A run in a database."""

    id: str
    name: str

    @property
    def label(self) -> str:
        """The last part of the path that opens this run, as in `mlflow.db/LABEL`."""
        return re.sub(r"[^\w.=-]+", "_", f"{redact_name(self.name)[:60]}-{self.id[:8]}").lstrip("-")


def is_run_folder(folder: Path) -> bool:
    try:
        return (folder / "metrics").is_dir() and (folder / META).is_file()
    except OSError:
        return False


def is_listed(folder: Path) -> bool:
    """Return whether a run's folder has metrics, and has not been deleted."""
    try:
        is_deleted = _DELETED.search(read_text(folder / META, read_limits.SETTINGS.most))
        return not is_deleted and any((folder / "metrics").iterdir())
    except (OSError, ReadError):
        return False


def files_of(folder: Path) -> tuple[Path, ...]:
    """Return the files that are read from a run's folder, the first being its `meta.yaml`."""
    inner = (path for part in ("metrics", "params") for path in sorted((folder / part).rglob("*")))
    return (folder / META, *(path for path in inner if path.is_file() and path.name[0] != "."))


def read_folder(files: Sequence[Path], on_damage: Callable[[Path, str], None]) -> Log:
    folder = files[0].parent
    rows: list[Row] = []
    config = {}
    for file in files[1:]:
        part, _, name = file.relative_to(folder).as_posix().partition("/")
        try:
            text = read_text(file)
        except ReadError:
            on_damage(file, "it is not text")
            continue
        if part == "params":
            config[name] = text
            continue
        # MLflow ends every line, so what follows the last line end is still being written.
        for number, line in enumerate(text.split("\n")[:-1], 1):
            try:
                time, value, *rest = line.split()
                rows.append((name, float(time), int(rest[0]) if rest else 0, float(value)))
            except ValueError:
                if line.strip():
                    on_damage(file, f"line {number:,} is not a time, a value and a step")
    title = _RUN_NAME.search(read_text(files[0], read_limits.SETTINGS.most))
    return _log_of(rows, config, title[1] if title else None)


def is_database(path: Path) -> bool:
    return _header(path).startswith(_SQLITE_SIGNATURE)


def runs_in(database: Path) -> list[StoredRun]:
    """Return the runs that have metrics, the one started last at the end."""
    return [StoredRun(str(id), str(name)) for id, name in _query(database, _RUNS)]


def read_database(database: Path, run: StoredRun) -> Log:
    rows = []
    try:
        for name, time, step, value, is_nan in _query(database, _METRICS, run.id):
            # SQL has no NaN, and MLflow stores Inf as the largest float.
            is_inf = abs(value) == sys.float_info.max
            number = math.nan if is_nan else value * math.inf if is_inf else float(value)
            rows.append((str(name), float(time or 0), int(step), number))
    except (TypeError, ValueError, OverflowError):
        raise ReadError(f"{database} is damaged: a metric is not a number.") from None
    config = {str(name): str(value) for name, value in _query(database, _PARAMETERS, run.id)}
    return _log_of(rows, config, run.name or None)


def journal_of(database: Path) -> Path:
    """Return the file that has the latest changes of a database in WAL mode."""
    return database.with_name(f"{database.name}-wal")


def _query(database: Path, sql: str, *arguments: str) -> list[Any]:
    # In WAL mode even a reader creates files, unless it is told that nobody writes.
    is_idle = _header(database)[18:19] == b"\2" and not journal_of(database).exists()
    uri = f"{database.absolute().as_uri()}?mode=ro&immutable={int(is_idle)}"
    try:
        with closing(sqlite3.connect(uri, uri=True)) as connection:
            return connection.execute(sql, arguments).fetchall()
    except (sqlite3.Error, UnicodeError) as error:
        raise ReadError(f"Cannot read {database} as MLflow's database: {error}.") from None


def _header(path: Path) -> bytes:
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return file.read(20)
    return b""


def _log_of(rows: Iterable[Row], config: dict[str, str], title: str | None) -> Log:
    series = defaultdict(list)
    for name, time, step, value in rows:
        if abs(step) < _MAX_STEP:
            series[name].append((time / 1000, step, value))
    parts = []
    remarks = {}
    for code, (name, own) in enumerate(series.items()):
        own.sort(key=lambda row: row[:2])
        times, steps, values = map(np.array, zip(*own, strict=True))
        if len(steps) > 1 and not steps.any():
            steps = np.arange(len(steps))
            remarks[name] = "logged without steps, so its values are numbered"
        codes = np.full(len(steps), code, np.int32)
        parts.append(Points(steps, codes, values, times, np.zeros_like(codes)))
    return Log(list(series), join_points(parts), config=dict(config), remarks=remarks, title=title)
