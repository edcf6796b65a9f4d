from pathlib import Path

from tensorvitals.cli import output
from tensorvitals.cli.options import AsJson, RunPath


def report(path: RunPath = Path("vitals"), as_json: AsJson = False) -> None:
    """Sum up a run: loss, findings, layers worth a look, cost."""
    from tensorvitals.analysis.report import build_report
    from tensorvitals.cli.report_screen import render

    summary = build_report(path)
    if as_json:
        output.print_json(summary)
    else:
        output.print_lines(render(summary, output.new_console()))
