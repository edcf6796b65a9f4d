import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.text import Text

from tensorvitals.cli import output
from tensorvitals.cli.options import AsJson
from tensorvitals.cli.output import plain

if TYPE_CHECKING:
    from tensorvitals.analysis.listing import RunSummary

_HEADINGS = ("run", "state", "started", "last step", "loss", "alarms")


def ls(
    dir: Annotated[Path, typer.Argument(help="A folder of runs or logs.")] = Path("vitals"),
    as_json: AsJson = False,
) -> None:
    """List the runs in a folder and its subfolders, the latest last.

    Shows each run's state, start time, last step, last loss and number of alarms. Other tools' logs
    come first, with their format in place of a state.

    \b
    Example:
      tensorvitals ls vitals
    """
    from tensorvitals.analysis.listing import list_runs

    runs = list_runs(dir)
    if as_json:
        output.print_json(runs)
    elif runs:
        rows = [[plain(heading, "dim") for heading in _HEADINGS], *map(_cells, runs)]
        output.print_lines(output.columns(rows, right=(3, 4, 5)))
    else:
        output.print_lines([plain(f"No runs in {dir}. `tensorvitals demo` makes one.")])
    for run in runs:
        if run.problem:
            output.print_error(f"tensorvitals: {run.problem}")


def _cells(run: "RunSummary") -> list[Text]:
    started = run.created and time.strftime("%Y-%m-%d %H:%M", time.localtime(run.created))
    return [
        plain(run.name, "bold"),
        plain(run.imported_from or run.state, output.STATE_STYLES.get(run.state, "")),
        plain(started or "-"),
        plain("-" if run.last_step is None else f"{run.last_step:,}"),
        plain("-" if run.loss is None else output.number(run.loss)),
        plain(run.alarms, "red" if run.alarms else "dim"),
    ]
