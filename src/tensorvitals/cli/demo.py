import shlex
from pathlib import Path
from typing import Annotated

import typer

from tensorvitals.cli import output
from tensorvitals.cli.options import RunsDir
from tensorvitals.core.errors import UsageError


def demo(
    text: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="Train on this text file, not on Python's documentation."
        ),
    ] = None,
    healthy: Annotated[
        bool, typer.Option("--healthy", help="Train the fixed model, which has no bug.")
    ] = False,
    silent: Annotated[
        bool,
        typer.Option("--silent", help="Train a model whose bug only makes the loss look better."),
    ] = False,
    steps: Annotated[
        int | None,
        typer.Option(
            metavar="N", min=1, help="Steps to train; 400 by default, or 150 with --silent."
        ),
    ] = None,
    dir: RunsDir = Path("vitals"),
) -> None:
    """Train a small model with a bug, and watch it being found.

    Trains a character-level language model on the CPU until the bug causes a NaN, and prints the
    diagnosis. The run is recorded, so you can try the other commands on it.

    \b
    Examples:
      tensorvitals demo
      tensorvitals demo --silent
      tensorvitals demo --healthy --steps 100
    """
    from tensorvitals.demo.train import run_demo

    if healthy and silent:
        raise UsageError("--healthy and --silent choose different models. Give one of them.")
    path = run_demo(text=text, healthy=healthy, silent=silent, steps=steps, dir=dir)
    if path.is_relative_to(Path.cwd()):
        path = path.relative_to(Path.cwd())
    output.print_lines([output.plain(f"Next: tensorvitals report {shlex.quote(str(path))}")])
