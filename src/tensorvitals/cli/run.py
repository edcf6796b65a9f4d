import enum
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from tensorvitals.cli.options import RunsDir
from tensorvitals.core.errors import UsageError

# Everything after the script's name is the script's.
SETTINGS = {"allow_interspersed_args": False}


class StartScript(Exception):
    """Exits the command, so that the script runs outside the CLI's error handlers and settings."""

    def __init__(self, script: Callable[[], None]) -> None:
        self.script = script


class OnFault(str, enum.Enum):
    """The choices of --on-fault."""

    WARN = "warn"
    RAISE = "raise"
    SKIP = "skip"


def run(
    script: Annotated[
        str, typer.Argument(metavar="SCRIPT", help="A Python file, or with -m a module.")
    ],
    arguments: Annotated[
        list[str] | None, typer.Argument(metavar="[ARGS]...", help="The script's own arguments.")
    ] = None,
    is_module: Annotated[bool, typer.Option("-m", help="Run a module, as python -m does.")] = False,
    dir: RunsDir = Path("vitals"),
    name: Annotated[str | None, typer.Option(metavar="TEXT", help="The run's name.")] = None,
    resume: Annotated[
        bool,
        typer.Option(
            "--resume",
            help="Resume the run named by --name, or this job's run, after its last step.",
        ),
    ] = False,
    on_fault: Annotated[
        OnFault | None,
        typer.Option(
            help="What to do before a NaN reaches the weights: warn (the default), raise an "
            "error, or skip the update."
        ),
    ] = None,
    every: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Record statistics every N steps.")
    ] = None,
    layers: Annotated[
        list[str] | None,
        typer.Option(metavar="GLOB", help="Record only matching layers. Repeatable."),
    ] = None,
    exclude: Annotated[
        list[str] | None,
        typer.Option(metavar="GLOB", help="Do not record matching layers. Repeatable."),
    ] = None,
) -> None:
    """Run an unmodified training script, and watch its model.

    The script runs in this process, and the module whose weights an optimizer holds is watched from
    step 0. The value that backward is called on is recorded as optimizer/objective. Everything
    after the script's name is passed to the script, including --help. Its output, signals and exit
    status are as under python; tensorvitals writes to stderr.

    \b
    Examples:
      tensorvitals run train.py --lr 3e-4
      tensorvitals run --name baseline --on-fault raise -m package.train
      torchrun --nproc-per-node 4 -m tensorvitals run train.py
    """
    from tensorvitals.integrations.script import Script

    if not is_module and not Path(script).is_file():
        raise UsageError(f"{script} is not a file. Name a Python script, or a module after -m.")
    folder = dir.expanduser().absolute()  # the script may change directory
    if blocking := [path for path in (folder, *folder.parents) if path.is_file()]:
        raise UsageError(f"--dir {dir} cannot hold runs: {blocking[0]} is a file. Name a folder.")
    if name is not None and (name.strip() in ("", ".", "..") or {"/", "\\"} & set(name)):
        raise UsageError(f"--name {name!r} cannot name a folder. Put any parent folders in --dir.")
    options: dict[str, Any] = {"dir": folder, "name": name, "resume": resume, "every": every}
    options |= {"layers": layers, "exclude": exclude, "on_fault": on_fault and on_fault.value}
    chosen = {key: value for key, value in options.items() if value}
    raise StartScript(Script(script, arguments or [], is_module, chosen).run)
