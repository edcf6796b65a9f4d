import importlib
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from tensorvitals.cli import output
from tensorvitals.cli.options import AsJson
from tensorvitals.core.errors import UsageError

_IS_CLEAN = "was run again, and nothing goes wrong now."
_WITHOUT_MODEL = "The saved values give this again. To test a fix, add --model MODULE:FACTORY."


def replay(
    incident: Annotated[
        Path,
        typer.Argument(
            help="An incident's folder, or a run or folder of runs (its first incident is used)."
        ),
    ] = Path("vitals"),
    model: Annotated[
        str | None,
        typer.Option(
            metavar="MODULE:FACTORY",
            help="A function or class that builds the model with no arguments, such as "
            "train:build. Its module is imported.",
        ),
    ] = None,
    pdb: Annotated[
        bool,
        typer.Option("--pdb", help="Open the debugger at the faulty line, before the op runs."),
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Run a faulty step again, to see the fault or to test a fix.

    Without --model, the faulty op runs again on its saved operands. With --model, the whole step
    runs on your current code, with the saved weights and batch. --json prints the finding, or null
    if nothing goes wrong.

    \b
    Examples:
      tensorvitals replay vitals/demo/incidents/271
      tensorvitals replay --model train:build --pdb
    """
    from tensorvitals.debugging.incidents import replay_saved

    # There is no training here to protect, and the user may have added prints to the model.
    finding = replay_saved.replay_incident(
        _find(incident), _build(model) if model else None, debug=pdb, allow_fork=False
    )
    if as_json:
        output.print_json(finding)
    elif finding is None:
        output.write(f"{'The step' if model else 'The saved op'} {_IS_CLEAN}\n")
    else:
        lines = str(finding).split("\n") + ([] if model else [_WITHOUT_MODEL])
        output.print_lines(map(output.plain, lines))


def _find(path: Path) -> Path:
    from tensorvitals.analysis.recording import load
    from tensorvitals.debugging.incidents.io import is_incident
    from tensorvitals.store.format.layout import INCIDENTS_FOLDER

    if is_incident(path) or path.parent.name == INCIDENTS_FOLDER:
        return path
    recording = load(path)
    for finding in recording.findings:
        if finding.incident is not None:
            return Path(finding.incident)
    raise UsageError(f"{recording.path} has no incident. One is saved at a NaN or a loss spike.")


def _build(spec: str) -> Any:
    module, _, name = spec.rpartition(":")
    if not module or not name:
        raise UsageError(f"--model takes package.module:factory, but got {spec!r}.")
    sys.path.insert(0, "")  # as `python -m` would
    try:
        built = getattr(importlib.import_module(module.removesuffix(".py")), name)()
    except Exception as error:
        raise UsageError(
            f"--model {spec} failed with {type(error).__name__}: {error}. Name a function that "
            "takes no arguments and returns the model, in a module that imports from here."
        ) from None
    return built[0] if isinstance(built, tuple) and built else built  # (model, optimizer)
