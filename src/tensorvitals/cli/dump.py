"""`tensorvitals dump`: asks a running job for whole tensors."""

import shlex
import time
from pathlib import Path
from typing import Annotated, Any

import typer

from tensorvitals.cli import output
from tensorvitals.cli.options import RunPath
from tensorvitals.errors import UsageError


def dump(
    path: RunPath = Path("vitals"),
    name: Annotated[
        list[str] | None, typer.Option(metavar="GLOB", help="Only these layers or weights.")
    ] = None,
    signal: Annotated[list[str] | None, typer.Option(help="Only these signals.")] = None,
    steps: Annotated[
        str | None,
        typer.Option(help="Steps still to come, such as 500,600-602. By default the next."),
    ] = None,
    max_bytes: Annotated[
        int | None, typer.Option(help="A new budget for each rank's dumps.")
    ] = None,
    wait: Annotated[
        float, typer.Option(metavar="SECONDS", help="How long to wait for the job's answer.")
    ] = 60,
) -> None:
    """Ask a running job to save whole tensors."""
    from tensorvitals.analysis.recording import load
    from tensorvitals.dumps.options import check_dump
    from tensorvitals.store import RunReader, dumps

    selection: dict[str, Any] = {"names": name or None, "signals": signal or None, "steps": steps}
    selection |= {} if max_bytes is None else {"max_bytes": max_bytes}
    check_dump(selection)
    recording = load(path)
    if recording.state != "running" or "modules" not in recording.manifest:
        state = "watches no model" if recording.state == "running" else f"is {recording.state}"
        raise UsageError(f"{recording.path} {state}. Only a run that is training can be asked.")
    reader, asked = RunReader(recording.path, warn=False), dumps.request(recording.path, selection)
    deadline = time.monotonic() + wait
    while not (answers := [one for one in reader.events("answer") if one["request"] == asked]):
        if time.monotonic() > deadline:
            output.write("Asked, with no answer yet. The job answers when its next step begins.\n")
            return
        time.sleep(0.2)
    if (refusal := answers[0]["refusal"]) is not None:
        raise UsageError(refusal)
    step = answers[0]["step"]
    news = f"Step {step} is being saved." if steps is None else "Those steps will be saved."
    output.write(f"{news} Next: tensorvitals tensors --steps {shlex.quote(str(steps or step))}\n")
