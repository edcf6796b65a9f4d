"""The `tensorvitals` command.

To add a command, write a module with one function of the command's name, and list it in `COMMANDS`.
The function's docstring is its help, and the command reference is generated from that. Import heavy
modules inside the function, so that `--help` and the other commands stay fast.
"""

import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Annotated

import typer

from tensorvitals.cli import (
    audit,
    check,
    demo,
    diff,
    dump,
    export,
    ls,
    output,
    profile,
    replay,
    report,
    run,
    samples,
    sql,
    tensors,
    ui,
)
from tensorvitals.cli.project_settings import ConfiguredCommand
from tensorvitals.core.errors import Error
from tensorvitals.core.utils.console import VitalsWarning
from tensorvitals.core.version import __version__

COMMANDS: list[Callable[..., None]] = [
    demo.demo,
    run.run,
    audit.audit,
    ls.ls,
    report.report,
    ui.ui,
    check.check,
    replay.replay,
    diff.diff,
    dump.dump,
    tensors.tensors,
    profile.profile,
    samples.samples,
    sql.sql,
    export.export,
]

USAGE_ERROR = 2


def main(arguments: Sequence[str] | None = None) -> None:
    excepthook = sys.excepthook  # Typer installs its own
    if (script := _dispatch(arguments)) is not None:
        sys.excepthook = excepthook
        script()


def _dispatch(arguments: Sequence[str] | None) -> Callable[[], None] | None:
    """Run the command and exit. For `run` and `audit`, return the script to be called instead."""
    app = typer.Typer(
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(_options)
    for command in COMMANDS:
        takes_script = command in (run.run, audit.audit)
        settings = run.SETTINGS if takes_script else None
        app.command(cls=ConfiguredCommand, context_settings=settings)(command)
    with warnings.catch_warnings():
        warnings.simplefilter("always", VitalsWarning)
        warnings.showwarning = lambda message, *_, **__: output.print_error(str(message))
        try:
            app(arguments, prog_name="tensorvitals")
        except run.StartScript as start:
            return start.script
        except (Error, OSError) as error:
            output.print_error(f"tensorvitals: {error}")
            sys.exit(USAGE_ERROR)
    return None


def _print_version(is_wanted: bool) -> None:
    if is_wanted:
        output.write(f"tensorvitals {__version__}\n")
        raise typer.Exit


def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Vital signs for every layer of a PyTorch model, at every step.

    Wherever a command takes a run, a folder of runs means the one started or resumed last, and no
    path means ./vitals. An invalid call or unreadable input exits with status 2. In JSON output,
    non-finite numbers are the strings "NaN", "Infinity" and "-Infinity".

    The options of run, audit and check can also be set in [tool.tensorvitals] of pyproject.toml.
    """
