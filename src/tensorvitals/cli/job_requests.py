"""Asks a running job for something, and waits for its answer."""

import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tensorvitals.cli import output
from tensorvitals.core.errors import UsageError

if TYPE_CHECKING:
    from tensorvitals.store import RunReader

POLL_SECONDS = 0.2


def open_training(path: Path) -> "RunReader":
    from tensorvitals.analysis.recording import load
    from tensorvitals.store import RunReader

    recording = load(path)
    if recording.state != "running" or "modules" not in recording.manifest:
        state = "watches no model" if recording.state == "running" else f"is {recording.state}"
        raise UsageError(f"{recording.path} {state}. Only a run that is training can be asked.")
    return RunReader(recording.path, warn=False)


def ask(
    reader: "RunReader", kind: str, payload: dict[str, Any], wait: float
) -> dict[str, Any] | None:
    """Return the first rank's answer, or say that none came in time. A refusal is raised."""
    from tensorvitals.store import control

    asked = control.request(reader.path, kind, payload)
    deadline = time.monotonic() + wait
    while not (answers := [one for one in reader.events("answer") if one["request"] == asked]):
        if time.monotonic() > deadline:
            output.write("Asked, with no answer yet. The job answers when its next step begins.\n")
            return None
        time.sleep(POLL_SECONDS)
    if (refusal := answers[0]["refusal"]) is not None:
        raise UsageError(refusal)
    return answers[0]
