from pathlib import Path
from typing import Annotated

import typer

from tensorvitals.cli import output
from tensorvitals.cli.options import AsJson, Off, Progress, RunPath, Settings, rule_changes
from tensorvitals.core.errors import UsageError
from tensorvitals.core.utils.formatting import counted, first_few

ALARM = 1
_MAX_NAMED = 12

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
    stay within the disk budget, are checked on their metrics only. It lists the metrics that it
    did not judge, and exits with 2 if it could judge nothing.

    \b
    Examples:
      tensorvitals check vitals/my-run
      tensorvitals check --off plateau --set loss_spike.sigmas=30 --json
    """
    from tensorvitals.analysis.check import check_reader, watchpoints_of
    from tensorvitals.analysis.findings import rules_of
    from tensorvitals.analysis.judged import judged_metrics
    from tensorvitals.analysis.open_path import open_reader
    from tensorvitals.analysis.progress import request_of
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
    rules = [*rules_of(reader, changes), *watched]
    findings = check_reader(reader, rules, progress)
    judged = judged_metrics(reader, rules, request_of(reader, progress))
    alarms = sum(finding.is_alarm for finding in findings)
    if as_json:
        result = {"run": str(reader.path), "alarms": alarms, "findings": findings}
        output.print_json(result | ({"judged": judged} if judged else {}))
    else:
        lines = []
        for finding in findings:
            lines += f"{finding.severity} ({finding.kind}): {finding}\n".split("\n")
        if judged and judged.metrics:
            lines.append(f"{first_few(judged.metrics, _MAX_NAMED)}: judged")
        for reason, names in judged.skipped.items() if judged else ():
            lines.append(f"{first_few(names, _MAX_NAMED)}: {reason}")
        notes = counted(len(findings) - alarms, "note")
        lines.append(f"{reader.path.name}: {counted(alarms, 'alarm')}, {notes}")
        output.print_lines(map(output.plain, lines))
    if alarms:
        raise typer.Exit(ALARM)
    if judged and judged.is_empty:
        raise UsageError(
            f"nothing was checked, as {reader.path} has no series of losses, rewards or gradient "
            "norms. Name the loss, as in --set loss_spike.loss=NAME."
        )
