"""Finds the run or attempt that other ranks of the same job have begun, by their job token."""

import time
from pathlib import Path

from tensorvitals.core import interrupts
from tensorvitals.store.format import jsonl, layout
from tensorvitals.store.format.jsonl import CorruptFileError, Document
from tensorvitals.store.format.layout import Attempt

# A launcher may give two jobs the same token, and the earlier need not have recorded every rank.
_RECENT_SECONDS = 600
_SETTLE_SECONDS = 1.0


def is_new_run_of(job: str, run: Path, rank: int, began: float) -> bool:
    """Whether the job that `began` at about that time created `run`, and `rank` has yet to join."""
    is_same_job = _is_near(_read(run / layout.MANIFEST), job, "created", began)
    return is_same_job and not (run / f"rank-{rank}").exists()


def find_new_run(job: str, folder: Path, rank: int) -> Path | None:
    """Find the job's run by its token. A default name depends on the first rank's start time."""
    # A rank that started at the end of the previous minute may still be creating its folder.
    time.sleep(max(_SETTLE_SECONDS - time.time() % 60, 0))
    try:
        runs = [run for run in folder.iterdir() if not run.name.startswith(".")]
        matching = [run for run in runs if is_new_run_of(job, run, rank, time.time())]
        return max(matching, key=lambda run: run.stat().st_mtime, default=None)
    except OSError as error:
        interrupts.reraise_interrupt(error)
        return None


def attempt_to_join(job: str, run: Path, rank: int) -> Attempt | None:
    """Return another rank's attempt, if the job has just resumed this run and `rank` has not."""
    latest = layout.latest_attempts(layout.list_attempts(run))
    if latest and all(attempt.rank != rank for attempt in latest):
        process = _read(latest[0].path / layout.STATUS)
        return latest[0] if _is_near(process, job, "started", time.time()) else None
    return None


def has_ended(run: Path, rank: int) -> bool:
    """Whether `rank` has recorded an end state in its latest attempt."""
    own = [attempt for attempt in layout.list_attempts(run) if attempt.rank == rank]
    return bool(own) and _read(own[-1].path / layout.STATUS).get("state", "running") != "running"


def _is_near(document: Document, job: str, when: str, moment: float) -> bool:
    return document.get("job") == job and moment - document.get(when, 0) < _RECENT_SECONDS


def _read(path: Path) -> Document:
    try:
        return jsonl.decode(path.read_bytes())
    except (OSError, CorruptFileError) as error:
        interrupts.reraise_interrupt(error)
        return {}
