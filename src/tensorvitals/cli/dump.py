import shlex
from pathlib import Path
from typing import Annotated, Any

import typer

from tensorvitals.cli import job_requests, output
from tensorvitals.cli.options import RunPath


def dump(
    path: RunPath = Path("vitals"),
    name: Annotated[
        list[str] | None,
        typer.Option(metavar="GLOB", help="Save only matching layers or weights. Repeatable."),
    ] = None,
    signal: Annotated[
        list[str] | None, typer.Option(help="Save only this signal, such as output. Repeatable.")
    ] = None,
    steps: Annotated[
        str | None,
        typer.Option(help="Future steps to save, such as 500,600-602. By default the next step."),
    ] = None,
    max_bytes: Annotated[
        int | None, typer.Option(help="A new size limit for all of each rank's dumps, in bytes.")
    ] = None,
    wait: Annotated[
        float, typer.Option(metavar="SECONDS", help="How long to wait for the job's answer.")
    ] = 60,
) -> None:
    """Ask a running job to save whole tensors.

    Leaves a request in the run's folder, which each rank looks for twice a second. Ranks may
    therefore save different steps, unless you give --steps. Dumps are limited to 4 GiB per rank by
    default. Read them with `tensorvitals tensors`.

    \b
    Examples:
      tensorvitals dump --name "blocks.3" --signal output
      tensorvitals dump --steps 5000-5002
    """
    from tensorvitals.debugging.dumps.options import check_dump

    selection: dict[str, Any] = {"names": name or None, "signals": signal or None, "steps": steps}
    selection |= {} if max_bytes is None else {"max_bytes": max_bytes}
    check_dump(selection)
    answer = job_requests.send_request(job_requests.open_live_run(path), "dump", selection, wait)
    if answer is None:
        return
    step = answer["step"]
    status = f"Step {step} is being saved." if steps is None else "Those steps will be saved."
    output.write(f"{status} Next: tensorvitals tensors --steps {shlex.quote(str(steps or step))}\n")
