from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tensorvitals.cli import output, run
from tensorvitals.cli.options import Off, Progress, RunsDir, Settings, rule_changes

if TYPE_CHECKING:
    from tensorvitals.integrations.audited_script import AuditResult


def audit(
    script: run.ScriptName,
    arguments: run.ScriptArguments = None,
    is_module: run.IsModule = False,
    steps: Annotated[
        int, typer.Option(metavar="N", min=1, help="Stop after N optimizer steps.")
    ] = 12,
    keep_example: Annotated[
        bool,
        typer.Option(
            "--keep-example",
            help="Store the example's tokens, in a private file, for the dashboard to show.",
        ),
    ] = False,
    dir: RunsDir = Path("vitals"),
    name: run.RunName = None,
    resume: run.Resume = False,
    on_fault: run.OnFaultOption = None,
    every: run.Every = "auto",
    budget: run.Budget = None,
    layers: run.Layers = None,
    exclude: run.Exclude = None,
    off: Off = None,
    set: Settings = None,
    progress: Progress = None,
) -> None:
    """Check an unmodified training script for silent faults, before a long job.

    Runs the script for a few steps with every experiment allowed, on any device, and prints a
    checklist. For a language model it also prints one example as the loss sees it. No checkpoint is
    saved, overwritten or removed. Exits with 1 on an alarm, and with 2 if the script fails or does
    not train.

    \b
    Examples:
      tensorvitals audit train.py --lr 3e-4
      tensorvitals audit --steps 50 -m package.train
      torchrun --nproc-per-node 4 -m tensorvitals audit train.py
    """
    from tensorvitals.integrations.audited_script import AuditedScript
    from tensorvitals.integrations.tokenizers import decode_each
    from tensorvitals.session import current

    run.check_script(script, is_module)
    options = run.watch_options(dir, name, resume, on_fault, every, budget, layers, exclude)
    options |= run.rule_options(rule_changes(off, set), progress)
    current.decode_example = decode_each if keep_example else None
    audited = AuditedScript(script, arguments or [], is_module, options, steps, _show)
    raise run.StartScript(audited.run)


def _show(result: "AuditResult") -> bool:
    from tensorvitals.analysis.report import build_report
    from tensorvitals.cli.render.audit import render
    from tensorvitals.integrations.tokenizers import decode_each

    reports = [build_report(path) for path in result.runs]
    pieces = result.example and decode_each([token["id"] for token in result.example])
    console = output.new_console()
    output.print_lines(render(reports, result.stopped, result.example, pieces or None, console))
    return any(finding.is_alarm for report in reports for finding in report.findings)
