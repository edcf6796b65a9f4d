import enum
import json
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from tensorvitals.cli.options import Off, Progress, RunsDir, Settings, rule_changes
from tensorvitals.core.errors import UsageError

# Everything after the script's name is the script's.
SETTINGS = {"allow_interspersed_args": False}
_CHECK_RULES = """
import json, sys
from tensorvitals import Error, rules
from tensorvitals.core.progress import parse_request
options = json.load(sys.stdin)
try:
    rules.defaults(**options.get("rules", {}))
    parse_request(options.get("progress"))
except Error as error:
    json.dump(str(error), sys.stdout)
"""


class StartScript(Exception):
    """Exits the command, so that the script runs outside the CLI's error handlers and settings."""

    def __init__(self, script: Callable[[], None]) -> None:
        self.script = script


class OnFault(str, enum.Enum):
    """The choices of --on-fault."""

    WARN = "warn"
    RAISE = "raise"
    SKIP = "skip"
    RECOVER = "recover"


# The options that `run` and `audit` share.
ScriptName = Annotated[
    str, typer.Argument(metavar="SCRIPT", help="A Python file, or with -m a module.")
]
ScriptArguments = Annotated[
    list[str] | None, typer.Argument(metavar="[ARGS]...", help="The script's own arguments.")
]
IsModule = Annotated[bool, typer.Option("-m", help="Run a module, as python -m does.")]
RunName = Annotated[str | None, typer.Option(metavar="TEXT", help="The run's name.")]
Resume = Annotated[
    bool,
    typer.Option(
        "--resume/--no-resume",
        help="Resume the run named by --name, or this job's run, after its last step.",
    ),
]
OnFaultOption = Annotated[
    OnFault | None,
    typer.Option(
        help="What to do before a NaN reaches the weights: warn (the default), raise an error, or "
        "skip the update. recover also skips outliers, restores snapshots and lowers the rate."
    ),
]
Every = Annotated[
    str,
    typer.Option(
        metavar="N",
        help="Record statistics every N steps. With auto, a GPU's layers are read as often as "
        "--budget allows.",
    ),
]
Budget = Annotated[
    float | None,
    typer.Option(
        metavar="FRACTION",
        help="The fraction of a step that --every auto may add on a GPU. The default is 0.02.",
    ),
]
Layers = Annotated[
    list[str] | None, typer.Option(metavar="GLOB", help="Record only matching layers. Repeatable.")
]
Exclude = Annotated[
    list[str] | None,
    typer.Option(metavar="GLOB", help="Do not record matching layers. Repeatable."),
]


def run(
    script: ScriptName,
    arguments: ScriptArguments = None,
    is_module: IsModule = False,
    dir: RunsDir = Path("vitals"),
    name: RunName = None,
    resume: Resume = False,
    on_fault: OnFaultOption = None,
    every: Every = "auto",
    budget: Budget = None,
    layers: Layers = None,
    exclude: Exclude = None,
    off: Off = None,
    set: Settings = None,
    progress: Progress = None,
) -> None:
    """Run an unmodified training script, and watch its model.

    The script runs in this process, and the module whose weights an optimizer holds is watched from
    step 0. The value that backward is called on is recorded as optimizer/objective, beside what the
    script logs through transformers, Lightning, Stable-Baselines3, SummaryWriter or wandb.
    Everything after the script's name is passed to the script, including --help. Its output,
    signals and exit status are as under python; tensorvitals writes to stderr.

    \b
    Examples:
      tensorvitals run train.py --lr 3e-4
      tensorvitals run --name baseline --on-fault raise -m package.train
      tensorvitals run --off plateau --set loss_spike.sigmas=30 train.py
      torchrun --nproc-per-node 4 -m tensorvitals run train.py
    """
    from tensorvitals.integrations.script import Script

    check_script(script, is_module)
    options = watch_options(dir, name, resume, on_fault, every, budget, layers, exclude)
    options |= rule_options(rule_changes(off, set), progress)
    raise StartScript(Script(script, arguments or [], is_module, options).run)


def check_script(script: str, is_module: bool) -> None:
    if not is_module and not Path(script).is_file():
        raise UsageError(f"{script} is not a file. Name a Python script, or a module after -m.")


def rule_options(changes: dict[str, Any], progress: str | None) -> dict[str, Any]:
    """Check arguments of `rules.defaults` and `progress`, and return them as options of the run.

    Another process checks them, since the rules import NumPy, which reads variables that the script
    may be about to set.
    """
    options: dict[str, Any] = {"rules": changes} if changes else {}
    if progress is not None:
        options["progress"] = progress
    if not options:
        return {}
    checked = subprocess.run(
        [sys.executable, "-c", _CHECK_RULES],
        input=json.dumps(options),
        capture_output=True,
        text=True,
        cwd=Path(__file__).parents[2],  # so that it imports this same package
    )
    if checked.stdout.endswith('"'):
        raise UsageError(json.loads(checked.stdout.splitlines()[-1]))
    return options


def watch_options(
    dir: Path,
    name: str | None,
    resume: bool,
    on_fault: OnFault | None,
    every: str,
    budget: float | None,
    layers: list[str] | None,
    exclude: list[str] | None,
) -> dict[str, Any]:
    """Check the command's options, and return those that were given as arguments of `watch`."""
    folder = dir.expanduser().absolute()  # the script may change directory
    if blocking := [path for path in (folder, *folder.parents) if path.is_file()]:
        raise UsageError(f"--dir {dir} cannot hold runs: {blocking[0]} is a file. Name a folder.")
    if name is not None and (name.strip() in ("", ".", "..") or {"/", "\\"} & set(name)):
        raise UsageError(f"--name {name!r} cannot name a folder. Put any parent folders in --dir.")
    if every != "auto" and not (every.isdecimal() and int(every)):
        raise UsageError(f"--every takes auto or a whole number from 1, but got {every!r}.")
    if budget is not None and not 0 < budget <= 1:
        raise UsageError(f"--budget takes a fraction above 0 and up to 1, but got {budget}.")
    options: dict[str, Any] = {"dir": folder, "name": name, "resume": resume, "budget": budget}
    options["every"] = None if every == "auto" else int(every)
    options |= {"layers": layers, "exclude": exclude, "on_fault": on_fault and on_fault.value}
    return {key: value for key, value in options.items() if value}
