"""Arguments that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

RUN_HELP = "A run, another tool's log, or a folder of them (the latest is used)."

RunPath = Annotated[Path, typer.Argument(help=RUN_HELP)]
AsJson = Annotated[bool, typer.Option("--json", help="Print the full result as JSON.")]
RunsDir = Annotated[
    Path, typer.Option("--dir", metavar="DIR", help="The folder in which to create the run.")
]
