"""Asks a running job for a deep profile, and waits until it is there."""

import time
from pathlib import Path
from typing import TYPE_CHECKING

from tensorvitals.cli import job_requests, output
from tensorvitals.core.errors import UsageError

if TYPE_CHECKING:
    from tensorvitals.store import RunReader

_PACE_SECONDS = 1.0
_LEAD = 3  # times that, since the folder lags behind the job, and ranks look at it twice a second


def request_profile(path: Path, steps: int, wait: float = 60) -> bool:
    """Return whether the profile has come. If not, a line has been printed that says why."""
    from tensorvitals.profiling.request import MAX_STEPS

    if not 1 <= steps <= MAX_STEPS:
        raise UsageError(
            f"--request takes from 1 to {MAX_STEPS} steps, but got {steps}. Try --request 3."
        )
    reader = job_requests.open_training(path)
    deadline = time.monotonic() + wait
    payload = {"steps": steps, "first_step": _step_for_all_ranks(reader)}
    if (answer := job_requests.ask(reader, "profile", payload, wait)) is None:
        return False
    while True:
        # The state is read first, so that a profile written as the run closes is not missed.
        state = reader.run_status()["state"]
        come = [one for one in reader.profiles() if one.request == answer["request"]]
        is_over = state != "running" or time.monotonic() > deadline
        if come and (is_over or len(come) >= _live_ranks(reader)):
            return True
        if state != "running":
            raise UsageError(f"{reader.path} is {state}, and ended before the profile was taken.")
        if is_over:
            output.write("The job will take the profile, but has not yet. Look again later.\n")
            return False
        time.sleep(job_requests.POLL_SECONDS)


def _step_for_all_ranks(reader: "RunReader") -> int | None:
    """Ranks get word at different moments, so name a step that none will have reached by then."""
    if _live_ranks(reader) < 2:
        return None
    before = reader.last_step() or 0
    time.sleep(_PACE_SECONDS)
    now = reader.last_step() or 0
    return now + _LEAD * (now - before) + 2


def _live_ranks(reader: "RunReader") -> int:
    return sum(reader.status(attempt)["state"] == "running" for attempt in reader.attempts())
