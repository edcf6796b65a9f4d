"""Finds other tools' logs in a folder, and the files of each. tensorvitals runs are skipped."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from tensorvitals.analysis.importers import mlflow_stores, wandb_runs
from tensorvitals.analysis.importers.formats import CONSOLE_SUFFIXES, is_event_file, looks_like_log
from tensorvitals.analysis.importers.mindspore.layout import (
    STATISTICS,
    GraphIteration,
    find_iterations,
)
from tensorvitals.core.errors import ReadError
from tensorvitals.core.utils import atomic_io
from tensorvitals.core.utils.console import warn
from tensorvitals.store.format import layout
from tensorvitals.store.read.catalog import MAX_DEPTH

_EVENTS_DEPTH = 4  # below the folder of their log
_MAX_TABLES = 200  # in one folder; more are a data set
_USUAL_NAMES = ("trainer_state.json", "stats.json", "metrics.csv", "results.csv")
_SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson", ".json", *CONSOLE_SUFFIXES)
_LISTED_SUFFIXES = (*_SUFFIXES, wandb_runs.SUFFIX, *mlflow_stores.DATABASE_SUFFIXES)
# The last two are W&B's link to a run that is listed anyway, and its own diagnostics.
_IGNORED = re.compile(
    r"[.].*|__pycache__|node_modules|site-packages|venv|latest-run|debug-internal\.log"
)
_CHECKPOINT = re.compile(r"checkpoint-(\d+)")
_SPLIT = re.compile(
    r"train(ing)?|val(id(ation)?)?|eval(uation)?|test(ing)?|dev|rank\d+", re.IGNORECASE
)
# Beside a "train" folder, these belong to the same run. On their own they may name experiments.
_COMPANION = re.compile(rf"{_SPLIT.pattern}|train_inner|metrics|(val|eval)\w*", re.IGNORECASE)
_PROCESS = re.compile(r"tfevents\.\d+\.(.+\.\d+)\.\d+(\.v2)?$")


@dataclass(frozen=True)
class LogFiles:
    """The files that make up one log."""

    path: Path  # the log's file or folder
    files: tuple[Path, ...]
    unread: tuple[Path, ...] = ()  # the same run in other formats
    dump: tuple[GraphIteration, ...] = ()  # set for a MindSpore dump
    stored_run: mlflow_stores.StoredRun | None = None  # set for a run in MLflow's database

    @property
    def is_from_tracker(self) -> bool:
        """Whether this is a run of W&B or MLflow."""
        first = self.files[0]
        return (
            bool(self.stored_run)
            or first.suffix == wandb_runs.SUFFIX
            or first.name == mlflow_stores.META
        )

    def changed(self) -> float:
        """Return when a file was last written, in seconds since 1970."""
        return max((stamp[2] for stamp in self.stamps()), default=0) / 1e9

    def stamps(self) -> list[tuple[Path, int, int]]:
        """Return each file's path, size and mtime, for detecting changes."""
        stats = ((file, _stat(file)) for file in self.files)
        return [(file.absolute(), stat.st_size, stat.st_mtime_ns) for file, stat in stats if stat]


def log_at(path: Path) -> LogFiles | None:
    """Return the log that is exactly this file or folder, without searching below it."""
    if _is_native_run(path):
        return None
    if mlflow_stores.is_database(path.parent):
        return _stored_run(path)
    if mlflow_stores.is_database(path):
        return None
    return _file(path) if path.is_file() else _folder_log(path)


def logs_in(path: Path) -> list[LogFiles]:
    """Return the logs at and under a path, the one written last at the end."""
    if _is_native_run(path):
        return []
    if mlflow_stores.is_database(path):
        return _stored_runs(path)
    if mlflow_stores.is_database(path.parent):
        return [_stored_run(path)]
    logs = [_file(path)] if path.is_file() else _search(path, (), set())
    # The runs of one database keep their order.
    return sorted(
        logs, key=lambda log: (log.changed(), log.files[0] if log.stored_run else log.path)
    )


def _stored_runs(database: Path) -> list[LogFiles]:
    files = (database, mlflow_stores.journal_of(database))
    runs = mlflow_stores.runs_in(database)
    return [LogFiles(database / run.label, files, stored_run=run) for run in runs]


def _stored_run(path: Path) -> LogFiles:
    """Return the run that `DATABASE/RUN` means, where RUN is its label, id or name."""
    logs = _stored_runs(path.parent)
    found = [log for log in logs if log.path == path or path.name in (log.stored_run or ())]
    if len(found) != 1:
        raise ReadError(
            f"{path.parent} has {len(found) or 'no'} runs called {path.name} with metrics. "
            f"`tensorvitals ls {path.parent}` lists the names to give."
        )
    return replace(found[0], path=path)


def _file(path: Path) -> LogFiles:
    return _dump(path) or LogFiles(path, (path,))


def _dump(path: Path) -> LogFiles | None:
    """Return the MindSpore dump at a path.

    Its folders are listed instead of its many arrays: adding an array changes its folder's mtime.
    """
    parts = find_iterations(path)
    files = [file for part in parts for file in (part.path, part.path / STATISTICS)]
    return LogFiles(path, tuple(files), dump=tuple(parts)) if parts else None


def _is_native_run(path: Path) -> bool:
    """Return whether a path is a tensorvitals run or a record in one. A writer's file is not."""
    path = path.absolute()
    inner = (part for part in (path, *path.parents) if re.match(r"rank-\d|incidents$", part.name))
    runs = [path, *(part.parent for part in inner)]
    return any(map(layout.is_run, [*runs, path.parent] if path.name == layout.MANIFEST else runs))


def _search(folder: Path, above: tuple[str, ...], taken: set[Path]) -> Iterator[LogFiles]:
    """Search as deep as `find_runs`, which says what lies deeper. `above` has the real parents."""
    if (real := os.path.realpath(folder)) in above:  # a link in a cycle
        return
    files, folders = _listing(folder)
    if (own := _folder_log(folder)) and taken.isdisjoint(own.files):
        taken.update(own.files, own.unread)
        if own.files[0].name != mlflow_stores.META or mlflow_stores.is_listed(folder):
            yield own
    if own and own.is_from_tracker:  # the rest of its folder is artifacts and diagnostics
        return
    for database in filter(
        mlflow_stores.is_database, (f for f in files if f.suffix in mlflow_stores.DATABASE_SUFFIXES)
    ):
        with suppress(ReadError):  # another program's
            yield from _stored_runs(database)
    if own and own.dump:
        taken.update(part.rank_folder for part in own.dump if part.rank_folder)
        files = [] if folder in taken else files
        folders = [] if folder in taken else [inner for inner in folders if inner not in taken]
    tables = [file for file in files if file.suffix.lower() in _SUFFIXES and file not in taken]
    tables.sort(key=lambda file: file.suffix == ".txt")  # often labels, by the thousand
    logs = list(filter(looks_like_log, tables[:_MAX_TABLES]))
    if len(logs) == _MAX_TABLES < len(tables):
        warn(f"only the first {_MAX_TABLES} logs in {folder} are listed. Move some to subfolders.")
    yield from (LogFiles(file, (file,)) for file in logs)
    # A Trainer's checkpoints, and its runs/, repeat its state.
    is_trainer = own is not None and own.files[0].name == "trainer_state.json"
    for inner in folders if len(above) < MAX_DEPTH else ():
        if not (is_trainer and (inner.name == "runs" or _CHECKPOINT.fullmatch(inner.name))):
            yield from _search(inner, (*above, real), taken)


def _folder_log(folder: Path) -> LogFiles | None:
    """Return the log that a folder as a whole represents, if there is one."""
    if mlflow_stores.is_run_folder(folder):
        return LogFiles(folder, mlflow_stores.files_of(folder))
    files, folders = _listing(folder)
    if len(records := [file for file in files if file.suffix == wandb_runs.SUFFIX]) == 1:
        return LogFiles(folder, (records[0],))
    usual = [
        file
        for name in _USUAL_NAMES
        if (file := folder / name) in files and (name != "stats.json" or looks_like_log(file))
    ]
    if events := _event_files(files, folders):
        return LogFiles(folder, tuple(events), tuple(usual))
    if usual:
        return LogFiles(folder, (usual[0],), tuple(usual[1:]))
    saved = {
        int(m[1]): f / _USUAL_NAMES[0] for f in folders if (m := _CHECKPOINT.fullmatch(f.name))
    }
    states = [saved[step] for step in sorted(saved) if _stat(saved[step])]
    return LogFiles(folder, (states[-1],)) if states else _dump(folder)


def _event_files(files: list[Path], folders: list[Path]) -> list[Path]:
    own = list(filter(is_event_file, files))
    if not own and not any(_SPLIT.fullmatch(folder.name) for folder in folders):
        return []
    inner = {folder: list(filter(is_event_file, _listing(folder)[0])) for folder in folders}
    names = [folder.name.lower() for folder, events in inner.items() if events]
    if not (own or {"train", "training"} & set(names) or all(map(_SPLIT.fullmatch, names))):
        return []
    parts = [
        e for folder, events in inner.items() if _COMPANION.fullmatch(folder.name) for e in events
    ]
    # `add_scalars` and `add_hparams` make subfolders of any name, from the same process.
    processes = set(map(_process, own))
    below = _all_events(folders, _EVENTS_DEPTH) if own else ()
    return [*own, *dict.fromkeys([*parts, *(e for e in below if _process(e) in processes)])]


def _all_events(folders: list[Path], depth: int) -> Iterator[Path]:
    for files, inner in map(_listing, folders if depth else ()):
        yield from filter(is_event_file, files)
        yield from _all_events(inner, depth - 1)


def _process(file: Path) -> str | None:
    return match[1] if (match := _PROCESS.search(file.name)) else None


def _listing(folder: Path) -> tuple[list[Path], list[Path]]:
    """Return the files that may be logs, in natural order, and the subfolders to search."""
    try:
        with os.scandir(folder) as scan:
            entries = [entry for entry in scan if not _IGNORED.fullmatch(entry.name)]
        # `is_dir` raises at a link that leads to itself, or to a place that may not be read.
        entries = [entry for entry in entries if not entry.is_symlink() or _stat(Path(entry))]
        named = (
            e for e in entries if "tfevents" in e.name or e.name.lower().endswith(_LISTED_SUFFIXES)
        )
        files = [entry.name for entry in named if entry.is_file()]
        folders = sorted(folder / entry.name for entry in entries if entry.is_dir())
    except OSError:
        return [], []
    folders = [f for f in folders if f.suffix != atomic_io.PARTIAL_SUFFIX and not layout.is_run(f)]
    files.sort(key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(20), name))
    return [folder / name for name in files], folders


def _stat(file: Path) -> os.stat_result | None:
    try:
        return file.stat()
    except OSError:
        return None
