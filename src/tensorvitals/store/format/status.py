"""Reads an attempt's status, and detects whether its process is still alive."""

import os
import socket
import time
from pathlib import Path

from tensorvitals.core import interrupts
from tensorvitals.store.format import jsonl, layout
from tensorvitals.store.format.jsonl import CorruptFileError, Document
from tensorvitals.store.format.layout import Attempt

END_STATES = ("finished", "failed", "interrupted")
HEARTBEAT_SECONDS = 10.0
_SILENCE_SECONDS = 60.0  # after which a process on another host counts as gone
_CLOCK_SLACK_SECONDS = 2.0


def of_this_process() -> Document:
    return {
        "state": "running",
        "host": socket.gethostname(),
        "pid": os.getpid(),
        "started": time.time(),
    }


def read(attempt: Attempt) -> Document:
    """Return the attempt's status, with the state "killed" if its process left no end record."""
    status = jsonl.decode((attempt.path / layout.STATUS).read_bytes())
    is_taken_over = attempt.superseded_from != layout.NO_LIMIT and not is_on_this_host(status)
    if status["state"] == "running" and (is_taken_over or not _is_alive(status)):
        # It may have ended properly since the first read.
        status = jsonl.decode((attempt.path / layout.STATUS).read_bytes())
        if status["state"] == "running":
            status["state"] = "killed"
    return status


def start_time(attempt: Attempt) -> float:
    try:
        return float(jsonl.decode((attempt.path / layout.STATUS).read_bytes())["started"])
    except (OSError, CorruptFileError, KeyError, TypeError, ValueError) as error:
        # The status is damaged, or is of a newer format.
        interrupts.reraise_interrupt(error)
        return changed_at(attempt.path)


def changed_at(folder: Path) -> float:
    """Return a folder's modification time, or 0 if it was deleted while runs were being listed."""
    try:
        return folder.stat().st_mtime
    except OSError as error:
        interrupts.reraise_interrupt(error)
        return 0.0


def is_on_this_host(status: Document) -> bool:
    return status.get("host") == socket.gethostname()


def _is_alive(status: Document) -> bool:
    if not is_on_this_host(status):
        return bool(time.time() - status["heartbeat"] < _SILENCE_SECONDS)
    import psutil

    try:
        process = psutil.Process(status["pid"])
        if process.status() == psutil.STATUS_ZOMBIE:
            return False
        # A process younger than the attempt has only reused the pid, as after a container restart.
        return bool(process.create_time() < status["started"] + _CLOCK_SLACK_SECONDS)
    except psutil.NoSuchProcess:
        return False
    except psutil.AccessDenied:
        return bool(time.time() - status["heartbeat"] < _SILENCE_SECONDS)
