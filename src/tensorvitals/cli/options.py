"""Arguments that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

RUN_HELP = "A run, another tool's log, or a folder of them for the latest in it."

RunPath = Annotated[Path, typer.Argument(help=RUN_HELP)]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
