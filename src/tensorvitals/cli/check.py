from pathlib import Path
from typing import Annotated

import typer

from tensorvitals.cli import output
from tensorvitals.cli.options import AsJson, Off, Progress, RunPath, Settings, rule_changes
from tensorvitals.core.errors import UsageError
from tensorvitals.core.utils.formatting import counted

ALARM = 1

Watchpoints = Annotated[
    list[Path] | None,
    typer.Option(
        "--watchpoints",
        metavar="FILE",
        help="Also run the watchpoints in this TOML file. Repeatable.",
    ),
]


def check(
    path: RunPath = Path("vitals"),
    off: Off = None,
    set: Settings = None,
    watchpoints: Watchpoints = None,
    progress: Progress = None,
    as_json: AsJson = False,
) -> None:
    """Run the rules again on a run. Exits with 1 on an alarm.

    Runs the built-in rules, with the settings that the run had, and the run's watchpoints. It needs
    no torch and writes nothing, so it suits CI. Other tools' logs, and steps that were merged to
    stay within the disk budget, are checked on their metrics only.

    \b
    Examples:
      tensorvitals check vitals/my-run
      tensorvitals check --off plateau --set loss_spike.sigmas=30 --json
    """
    from tensorvitals.analysis.check import check_reader, watchpoints_of
    from tensorvitals.analysis.findings import rules_of
    from tensorvitals.analysis.losses import summarize_losses
    from tensorvitals.analysis.open_path import open_reader
    from tensorvitals.rules import from_toml
    from tensorvitals.rules.watchpoints.config import merge_watchpoints

    changes = rule_changes(off, set)
    added = [rule for file in watchpoints or [] for rule in from_toml(file)]
    reader = open_reader(path)
    watched = []
    for rule in merge_watchpoints(watchpoints_of(reader), added):
        if isinstance(changes.get(rule.kind), dict):
            raise UsageError(f"--set cannot change the watchpoint {rule.kind}. Use --watchpoints.")
        if changes.pop(rule.kind, True):
            watched.append(rule)
    findings = check_reader(reader, [*rules_of(reader, changes), *watched], progress)
    is_named = any("loss" in change for change in changes.values() if isinstance(change, dict))
    is_log = reader.imported_from and not any(map(reader.step_chunks, reader.ranks()))
    if is_log and not is_named and not summarize_losses(reader):
        output.print_error(
            f"tensorvitals: nothing was checked, as no metric in {reader.path} has 'loss' in its "
            "name. Name one, as in --set loss_spike.loss=NAME."
        )
    alarms = sum(finding.is_alarm for finding in findings)
    if as_json:
        output.print_json({"run": str(reader.path), "alarms": alarms, "findings": findings})
    else:
        lines = []
        for finding in findings:
            lines += f"{finding.severity} ({finding.kind}): {finding}\n".split("\n")
        notes = counted(len(findings) - alarms, "note")
        lines.append(f"{reader.path.name}: {counted(alarms, 'alarm')}, {notes}")
        output.print_lines(map(output.plain, lines))
    if alarms:
        raise typer.Exit(ALARM)
