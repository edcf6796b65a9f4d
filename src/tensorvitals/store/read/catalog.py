"""Finds runs in a folder."""

import os
import re
from pathlib import Path
from typing import NamedTuple

from tensorvitals.core.errors import ReadError
from tensorvitals.core.utils import atomic_io
from tensorvitals.store.format import layout, status

MAX_DEPTH = 6  # enough for Hydra's multirun/DATE/TIME/JOB/vitals/RUN
_MAX_FOLDERS = 20_000  # that are not runs; more are a data set
_IGNORED = re.compile(r"[.].*|__pycache__|node_modules|site-packages|venv")


class Found(NamedTuple):
    """The runs under a folder, with the latest last, and a sentence on what was not searched."""

    runs: list[Path]
    unsearched: str | None


def find_runs(folder: Path) -> Found:
    """Search a folder and its subfolders, level by level."""
    runs = list_runs(folder)
    known = set(runs)
    level = [] if folder in known else [f for f in _subfolders(folder) if f not in known]
    visited = {os.path.realpath(folder)}
    nested: list[Path] = []
    depth = 1
    left = 0
    while level:
        below: list[Path] = []
        for parent in level:
            # A link may lead to a folder that is listed anyway.
            if (real := os.path.realpath(parent)) in visited:
                continue
            inner = _subfolders(parent)
            if depth == MAX_DEPTH or len(visited) > _MAX_FOLDERS:
                left += bool(inner)
                continue
            visited.add(real)
            for one in inner:
                (nested if layout.is_run(one) else below).append(one)
        level = below
        depth += 1
    reason = f"it stops {MAX_DEPTH} levels down, or after {_MAX_FOLDERS:,} folders"
    note = f"The search for runs did not go into {left:,} of the folders: {reason}."
    runs = sorted([*runs, *nested], key=lambda r: (_started(r), r.name)) if nested else runs
    return Found(runs, f"{note} Give a folder further down to see theirs." if left else None)


def list_runs(folder: Path) -> list[Path]:
    """Return the runs directly in a folder, with the one started or resumed last at the end."""
    try:
        if layout.is_run(folder):
            return [folder]
        whole = (path for path in folder.iterdir() if path.suffix != atomic_io.PARTIAL_SUFFIX)
        return sorted(filter(layout.is_run, whole), key=lambda r: (_started(r), r.name))
    except FileNotFoundError:
        raise ReadError(
            f"{folder} does not exist. Give the path of a run, or of a folder of runs."
        ) from None
    except NotADirectoryError:
        raise ReadError(f"{folder} is a file. Give the folder of the run instead.") from None
    except OSError as error:
        raise ReadError(f"Cannot read {folder}: {error.strerror}.") from error


def _subfolders(folder: Path) -> list[Path]:
    try:
        with os.scandir(folder) as scan:
            named = (entry for entry in scan if not _IGNORED.fullmatch(entry.name))
            # `is_dir` raises at a link that leads to itself.
            folders = [e for e in named if (os.path.isdir(e) if e.is_symlink() else e.is_dir())]  # noqa: PTH112
    except OSError:
        return []
    folders.sort(key=lambda entry: (entry.is_symlink(), entry.name))
    return [Path(entry) for entry in folders if not entry.name.endswith(atomic_io.PARTIAL_SUFFIX)]


def _started(run: Path) -> float:
    attempts = layout.list_attempts(run)
    of_first_rank = [attempt for attempt in attempts if attempt.rank == attempts[0].rank]
    return status.start_time(of_first_rank[-1]) if attempts else status.changed_at(run)
