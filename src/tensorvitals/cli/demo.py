import shlex
from pathlib import Path
from typing import Annotated

import typer

from tensorvitals.cli import output


def demo(
    text: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Train on this text file.")
    ] = None,
    healthy: Annotated[bool, typer.Option("--healthy", help="Train the mended model.")] = False,
    steps: Annotated[int | None, typer.Option(metavar="N", min=1, help="Steps to train.")] = None,
    dir: Annotated[Path, typer.Option("--dir", metavar="DIR", help="The folder of runs.")] = Path(
        "vitals"
    ),
) -> None:
    """Train a small model, and watch its bug being found."""
    from tensorvitals.demo.train import run_demo

    path = run_demo(text=text, healthy=healthy, steps=steps, dir=dir)
    if path.is_relative_to(Path.cwd()):
        path = path.relative_to(Path.cwd())
    output.print_lines([output.plain(f"Next: tensorvitals report {shlex.quote(str(path))}")])
