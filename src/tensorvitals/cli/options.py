"""Arguments that several commands share."""

from pathlib import Path
from typing import Annotated, Any

import typer

from tensorvitals.core.errors import UsageError
from tensorvitals.core.utils import strict_json

RUN_HELP = "A run, another tool's log, a folder of them (the latest is used), or - for a pipe."

RunPath = Annotated[Path, typer.Argument(help=RUN_HELP)]
AsJson = Annotated[bool, typer.Option("--json", help="Print the full result as JSON.")]
RunsDir = Annotated[
    Path, typer.Option("--dir", metavar="DIR", help="The folder in which to create the run.")
]
Progress = Annotated[
    str | None,
    typer.Option(
        metavar="METRIC",
        help="What measures progress: a metric's name, with :max or :min if that is not plain from "
        "it, or the kind of training (supervised, rl or adversarial), or both, as in rl:score:max.",
    ),
]
Off = Annotated[
    list[str] | None,
    typer.Option("--off", metavar="KIND", help="Turn off a rule or watchpoint. Repeatable."),
]
Settings = Annotated[
    list[str] | None,
    typer.Option(
        "--set",
        metavar="KIND.SETTING=VALUE",
        help="Change a rule's setting, as in loss_spike.sigmas=30. Repeatable.",
    ),
]


def rule_changes(off: list[str] | None, settings: list[str] | None) -> dict[str, Any]:
    """Return --off and --set as arguments of `rules.defaults`."""
    changes: dict[str, Any] = {}
    for setting in settings or []:
        target, equals, text = setting.partition("=")
        kind, dot, name = target.partition(".")
        if not (equals and dot):
            raise UsageError(f"--set takes a setting as in loss_spike.sigmas=30, not {setting!r}.")
        try:
            value = strict_json.loads(text)
        except ValueError:
            value = text
        changes.setdefault(kind, {})[name] = value
    return changes | dict.fromkeys(off or [], False)
