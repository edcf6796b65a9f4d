"""Probes whether a process on another host is still recording, and lets that process respond.

Heartbeats are too rare to tell a job that was killed seconds ago from one that is running. So the
prober leaves a file beside the attempt, and a live writer responds with a heartbeat in its next
round.
"""

import contextlib
import os
import time

from tensorvitals.store.format import layout
from tensorvitals.store.format.layout import Attempt

_ANSWER_SECONDS = 2.0  # four rounds of the writer
_POLL_SECONDS = 0.05


def responds_to_probe(attempt: Attempt) -> bool:
    """Whether the attempt's process writes anything within a short wait."""
    before = _write_state(attempt)
    probe = attempt.path.with_name(layout.PROBE)
    with contextlib.suppress(OSError):
        probe.touch()
    try:
        deadline = time.monotonic() + _ANSWER_SECONDS
        while time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
            if _write_state(attempt) != before:
                return True
        return False
    finally:
        with contextlib.suppress(OSError):
            probe.unlink()


def check_neighbours(attempt: Attempt) -> tuple[bool, bool]:
    """Return whether another process asks for a heartbeat, and whether one has resumed the run."""
    names = os.listdir(attempt.path.parent)  # noqa: PTH208 (names alone are much cheaper)
    numbers = (layout.attempt_number(name) for name in names)
    return layout.PROBE in names, any(n is not None and n > attempt.number for n in numbers)


def _write_state(attempt: Attempt) -> list[object]:
    """Return what changes as a process records. Opening a file gets past NFS's cache."""
    found: list[object] = []
    with contextlib.suppress(OSError):
        found.append((attempt.path / layout.STATUS).read_bytes())
        for path in sorted(attempt.path.glob("*/*.arrows")):
            with path.open("rb") as file:
                found.append(os.fstat(file.fileno()).st_size)
    return found
