"""Sends a dump or profile request to a running job, and waits for the answer."""

import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tensorvitals.cli import output
from tensorvitals.core.errors import UsageError

if TYPE_CHECKING:
    from tensorvitals.store import RunReader

POLL_SECONDS = 0.2
_PACE_SECONDS = 1.0
_LEAD = 3  # in units of _PACE_SECONDS, as the folder lags the job and ranks poll it twice a second


def open_live_run(path: Path) -> "RunReader":
    """Open a run that is training a watched model, or raise `UsageError`."""
    from tensorvitals.analysis.recording import load
    from tensorvitals.store import RunReader

    recording = load(path)
    if recording.state != "running" or "modules" not in recording.manifest:
        state = "watches no model" if recording.state == "running" else f"is {recording.state}"
        raise UsageError(f"{recording.path} {state}. Only a run that is training can be asked.")
    return RunReader(recording.path, warn=False)


def send_request(
    reader: "RunReader", kind: str, payload: dict[str, Any], wait: float
) -> dict[str, Any] | None:
    """Return the first rank's answer, or print a notice and return None on a timeout.

    A refusal is raised as `UsageError`.
    """
    from tensorvitals.store import control

    request_id = control.request(reader.path, kind, payload)
    deadline = time.monotonic() + wait
    while not (answers := [one for one in reader.events("answer") if one["request"] == request_id]):
        if time.monotonic() > deadline:
            output.write("Asked, with no answer yet. The job answers when its next step begins.\n")
            return None
        time.sleep(POLL_SECONDS)
    if (refusal := answers[0]["refusal"]) is not None:
        raise UsageError(refusal)
    return answers[0]


def request_profile(path: Path, steps: int, wait: float = 60) -> bool:
    """Request a deep profile, and return whether it arrived. If not, print why."""
    from tensorvitals.profiling.request import MAX_STEPS

    if not 1 <= steps <= MAX_STEPS:
        raise UsageError(
            f"--request takes from 1 to {MAX_STEPS} steps, but got {steps}. Try --request 3."
        )
    reader = open_live_run(path)
    deadline = time.monotonic() + wait
    payload = {"steps": steps, "first_step": _step_for_all_ranks(reader)}
    if (answer := send_request(reader, "profile", payload, wait)) is None:
        return False
    while True:
        # The state is read first, so that a profile written as the run closes is not missed.
        state = reader.run_status()["state"]
        arrived = [one for one in reader.profiles() if one.request == answer["request"]]
        is_over = state != "running" or time.monotonic() > deadline
        if arrived and (is_over or len(arrived) >= _live_ranks(reader)):
            return True
        if state != "running":
            raise UsageError(f"{reader.path} is {state}, and ended before the profile was taken.")
        if is_over:
            output.write("The job will take the profile, but has not yet. Look again later.\n")
            return False
        time.sleep(POLL_SECONDS)


def _step_for_all_ranks(reader: "RunReader") -> int | None:
    """Return a step that no rank will have passed by the time it sees the request."""
    if _live_ranks(reader) < 2:
        return None
    before = reader.last_step() or 0
    time.sleep(_PACE_SECONDS)
    now = reader.last_step() or 0
    return now + _LEAD * (now - before) + 2


def _live_ranks(reader: "RunReader") -> int:
    return sum(reader.status(attempt)["state"] == "running" for attempt in reader.attempts())
