from pathlib import Path
from typing import Annotated

import typer

from tensorvitals.cli import output
from tensorvitals.cli.options import AsJson, Progress, RunPath
from tensorvitals.core.errors import UsageError


def report(
    path: RunPath = Path("vitals"),
    as_json: AsJson = False,
    html: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="Write the report and its charts as one HTML file that needs no server.",
        ),
    ] = None,
    progress: Progress = None,
) -> None:
    """Summarize a run: loss, findings, layers worth a look, cost.

    Prints one screen, with alarms first and the likeliest root cause at the top. The layers "worth
    a look" come from comparing the first five steps with the last five, and are pointers, not
    diagnoses. "Not covered" lists missing ranks, damaged files and what could not be watched.

    \b
    Examples:
      tensorvitals report
      tensorvitals report vitals/my-run --html report.html
    """
    from tensorvitals.analysis.report import build_report
    from tensorvitals.cli.render.report import render

    is_private = html is not None and _write_html(path, html, progress)
    if as_json:
        output.print_json(build_report(path, progress))
    elif html is not None:
        lines = [f"Wrote {html}, which opens with no server or network."]
        if is_private:
            lines.append("It shows logged images, text or tensors, so only you can read it.")
        output.print_lines(map(output.plain, lines))
    else:
        output.print_lines(render(build_report(path, progress), output.new_console()))


def _write_html(path: Path, file: Path, progress: str | None) -> bool:
    """Return whether the file holds training data, and so is private."""
    from tensorvitals.analysis.exporters.files import new_file
    from tensorvitals.analysis.open_path import open_reader
    from tensorvitals.dashboard import static_report

    # `report --html metrics.csv` is an easy mistake, and must not overwrite the log.
    is_replaceable = file.is_file() and (
        file.suffix in (".html", ".htm") or not file.stat().st_size
    )
    if file.exists() and not is_replaceable:
        raise UsageError(
            f"{file} exists and is not an HTML file, so it is left alone. "
            "The call is: tensorvitals report RUN --html report.html"
        )
    reader = open_reader(path, warn=False)
    page = static_report.render(reader, progress)
    is_private = static_report.holds_training_data(reader)
    with new_file(file, force=True, private=is_private) as staging:
        staging.write_bytes(page.encode(errors="backslashreplace"))
    return is_private
