import enum
import io
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import typer

from tensorvitals.cli import output
from tensorvitals.cli.options import RUN_HELP
from tensorvitals.core.errors import UsageError
from tensorvitals.core.utils.formatting import counted


class Format(str, enum.Enum):
    """The choices of --format."""

    csv = "csv"
    jsonl = "jsonl"
    parquet = "parquet"
    tensorboard = "tensorboard"


class Table(str, enum.Enum):
    """The choices of --table."""

    metrics = "metrics"
    stats = "stats"
    findings = "findings"


def export(
    path: Annotated[str | None, typer.Argument(help=RUN_HELP)] = None,
    to: Annotated[
        Path | None,
        typer.Option(
            "--output",
            "-o",
            help="The file to write, or a folder for TensorBoard. Without it, CSV and JSON Lines "
            "are printed.",
        ),
    ] = None,
    format: Annotated[
        Format | None,
        typer.Option(help="By default, from the output's suffix, or csv when printing."),
    ] = None,
    table: Annotated[
        Table, typer.Option(help="The table to export. stats includes evaluation.")
    ] = Table.metrics,
    name: Annotated[
        str | None,
        typer.Option(
            help='Only this name, or a glob such as "val/*". For findings, it matches where.'
        ),
    ] = None,
    steps: Annotated[str | None, typer.Option(help="Only these steps, such as 0,100-200.")] = None,
    force: Annotated[
        bool,
        typer.Option(
            "--force",
            help="Replace an existing file, or the folder of an earlier TensorBoard export.",
        ),
    ] = False,
) -> None:
    """Write a run as CSV, JSON Lines, Parquet or TensorBoard files.

    The output appears whole or not at all. In CSV, JSON Lines and Parquet, every float reads back
    exactly. A TensorBoard export holds the metrics (as float32), media, config and findings.

    \b
    Examples:
      tensorvitals export -o metrics.csv
      tensorvitals export vitals/gpt --table stats --steps 400-420 -o stats.parquet
    """
    from tensorvitals.analysis.exporters import files, tables
    from tensorvitals.analysis.recording import load
    from tensorvitals.core.utils import table_export

    to = None if to is None or str(to) == "-" else to.expanduser()
    kind = format.value if format else files.FORMATS.get(to.suffix.lower()) if to else "csv"
    if kind is None:
        raise UsageError(f"Cannot infer a format from {to}. Add --format {'|'.join(Format)}.")
    if to is None and kind not in table_export.CHUNKS:
        raise UsageError(f"The format {kind} cannot be printed. Give a path with -o.")
    if kind == "tensorboard" and table is not Table.metrics:
        raise UsageError(
            "TensorBoard files hold the metrics, media, config and findings together. "
            f"Leave out --table, or export {table.value} in another format."
        )
    recording = load(path)
    select = tables.TABLES[table.value]
    if to is None:
        rows = select(recording, name, steps)
        _print(table_export.CHUNKS[kind](rows))
        if not rows.num_rows:
            output.print_error(f"No rows of {table.value} were found.")
        return
    if to.exists() and to.samefile(recording.path):
        raise UsageError(f"{to} is what is being exported. Give another path with -o.")
    if kind == "tensorboard":
        from tensorvitals.analysis.exporters.events import write_events

        with files.new_event_folder(to, force) as folder:
            written = counted(write_events(recording, folder, name, steps), "value")
    else:
        with files.new_file(to, force) as file:
            rows = select(recording, name, steps)
            files.write_table(rows, kind, file)
        written = counted(rows.num_rows, "row")
    output.print_lines([output.plain(f"Wrote {written} to {to}.")])


def _print(chunks: Iterable[str]) -> None:
    is_terminal = sys.stdout.isatty()
    if not is_terminal and isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", newline="")  # the same bytes as in a file
    for chunk in chunks:
        if is_terminal:
            lines = chunk.removeprefix("\ufeff").split("\n")
            chunk = "\n".join(output.plain(line).plain for line in lines)
        output.write(chunk)
