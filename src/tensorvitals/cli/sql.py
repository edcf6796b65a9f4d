import numbers
import os
from typing import Annotated

import typer
from rich.text import Text

from tensorvitals.cli import output
from tensorvitals.cli.options import RUN_HELP, AsJson
from tensorvitals.cli.output import plain
from tensorvitals.core.errors import UsageError

_MAX_ROWS = 1000


def sql(
    query: Annotated[str, typer.Argument(help='A DuckDB query, such as "select * from findings".')],
    path: Annotated[str | None, typer.Argument(help=RUN_HELP)] = None,
    as_json: AsJson = False,
) -> None:
    """Query a run with SQL.

    The views are metrics, stats (training and evaluation), timings and findings; "describe stats"
    lists the columns of one. Prints the first 1,000 rows, or all with --json. PATH may also come
    before QUERY.

    \b
    Example:
      tensorvitals sql "select name, max(max) as peak from stats group by name"
    """
    from tensorvitals.analysis.recording import load

    if path is not None and _are_swapped(query, path):
        query, path = path, query
    table = load(path).sql(query)
    shown = table if as_json else table.slice(0, _MAX_ROWS)
    try:
        cells = [column.to_pylist() for column in shown.columns]
    except (ValueError, OverflowError) as error:
        raise UsageError(f"Cannot print the result ({error}). Cast it to varchar.") from None
    rows = list(zip(*cells, strict=True))
    if as_json:
        output.print_json([dict(zip(table.column_names, row, strict=True)) for row in rows])
        return
    numeric = [i for i, c in enumerate(cells) if any(isinstance(v, numbers.Number) for v in c)]
    headings = [plain(name, "bold") for name in table.column_names]
    lines = output.columns([headings, *([_cell(value) for value in row] for row in rows)], numeric)
    if shown.num_rows < table.num_rows:
        lines.append(plain(f"{shown.num_rows:,} of {table.num_rows:,} rows; --json prints all."))
    elif not rows:
        lines.append(plain("No rows.", "dim"))
    output.print_lines(lines)


def _are_swapped(query: str, path: str) -> bool:
    # Unlike `Path.exists`, this does not raise on a string that is too long for a path.
    exists = os.path.exists
    return not exists(path) and (exists(query) or (" " in path and " " not in query))


def _cell(value: object) -> Text:
    if value is None:
        return plain("null", "dim")
    if isinstance(value, float):
        # Timestamps are large and close together, so keep their decimals.
        return plain(f"{value:.2f}" if 1e6 <= abs(value) < 1e12 else output.number(value, digits=6))
    return plain(value if value != "" else '""')
