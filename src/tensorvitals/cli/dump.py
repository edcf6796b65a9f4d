"""`tensorvitals dump`: asks a running job for whole tensors."""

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
        float, typer.Option(metavar="SECONDS", help="How long to wait for the first tensors.")
    ] = 60,
) -> None:
    """Ask a running job to save whole tensors."""
    from tensorvitals.analysis.recording import load
    from tensorvitals.dumps.options import check_dump
    from tensorvitals.store import RunReader, dumps
    from tensorvitals.store.steps import Steps

    selection: dict[str, Any] = {"names": name or None, "signals": signal or None, "steps": steps}
    selection |= {} if max_bytes is None else {"max_bytes": max_bytes}
    check_dump(selection)
    recording = load(path)
    if recording.state != "running" or "modules" not in recording.manifest:
        state = "watches no model" if recording.state == "running" else f"is {recording.state}"
        raise UsageError(f"{recording.path} {state}. Only a run that is training can be asked.")
    reader = RunReader(recording.path, warn=False)
    last_step, refused = reader.last_step() or 0, len(reader.events("refusal"))
    last_step = max([last_step, *(t.step for t in reader.tensors(Steps.between(last_step)))])
    dumps.request(recording.path, selection)

    deadline = time.monotonic() + (wait if steps is None else min(wait, 2))
    while time.monotonic() < deadline:
        time.sleep(0.2)
        if refusals := reader.events("refusal")[refused:]:
            raise UsageError(refusals[0]["reason"])
        if found := reader.tensors(Steps.between(last_step + 1)):
            step = found[0].step
            output.write(f"Step {step} is being saved. Next: tensorvitals tensors --steps {step}\n")
            return
    output.write("Asked. Each rank saves its tensors when it comes to that step.\n")
