import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tensorvitals.cli import output
from tensorvitals.cli.options import AsJson
from tensorvitals.core.errors import UsageError

if TYPE_CHECKING:
    from tensorvitals.samples import Samples

_PATH_HELP = "A run, a folder of runs (the latest is used), or a sample store."
_CONDITION = re.compile(r"(.+?)\s*(==|!=|<=|>=|=|<|>)\s*(.*)", re.DOTALL)
_MAX_CHARACTERS = 1000


def samples(
    path: Annotated[Path, typer.Argument(help=_PATH_HELP)] = Path("vitals"),
    name: Annotated[
        str | None, typer.Option(help="The name given to log_samples. By default the first.")
    ] = None,
    steps: Annotated[
        str | None,
        typer.Option(
            help="Steps such as 500, 0-99 or all. By default the last step with samples, the "
            "last epoch if the worst were chosen over one, or all steps if each has only a few."
        ),
    ] = None,
    where: Annotated[
        list[str] | None,
        typer.Option(
            metavar="CONDITION",
            help='Only rows that match, such as label=3 or "loss>2". Repeatable.',
        ),
    ] = None,
    worst: Annotated[
        str | None, typer.Option(metavar="FIELD", help="List the rows where this field is largest.")
    ] = None,
    lowest: Annotated[
        bool,
        typer.Option("--lowest", help="List the smallest values instead, as for a confidence."),
    ] = False,
    by: Annotated[
        str | None,
        typer.Option(metavar="FIELD", help="Count the rows in each category of this field."),
    ] = None,
    confusion: Annotated[
        tuple[str, str] | None,
        typer.Option(metavar="FIELD FIELD", help="Show the confusion matrix of two fields."),
    ] = None,
    limit: Annotated[int, typer.Option(min=1, help="How many rows to list.")] = 10,
    as_json: AsJson = False,
) -> None:
    """List the worst samples, with counts and a confusion matrix.

    Shows what run.log_samples kept. Without --worst, --by or --confusion, the loss, label and
    prediction fields are guessed from their names. Counts cover only the rows that were kept.

    \b
    Examples:
      tensorvitals samples --steps all --where label=3 --where "loss>2"
      tensorvitals samples --by prediction --confusion label prediction
    """
    from tensorvitals.analysis.sample_choice import guess_fields, parse_value, summarize_value
    from tensorvitals.cli.render.samples import render

    conditions = list(map(_condition, where or ()))
    found, chosen = _open(path, name, steps, any(field == "step" for field, *_ in conditions))
    usual = guess_fields(chosen)
    for field, sign, text in conditions:
        chosen = chosen.where((field, sign, parse_value(chosen, field, text)))
    lists_rows = bool(worst) or not (by or confusion)
    if not (worst or by or confusion):
        worst = usual.loss
        by = usual.label
        confusion = (usual.label, usual.prediction) if usual.label and usual.prediction else None
    found |= {"count": len(chosen), "schema": chosen.schema, "worst": worst, "lowest": lowest}
    rows = (chosen.sort(worst, descending=not lowest) if worst else chosen).page(0, limit)
    found["rows"] = [
        {field: summarize_value(value, _MAX_CHARACTERS) for field, value in row.items()}
        for row in (rows if lists_rows else ())
    ]
    found["categories"] = by and {"field": by, "counts": list(chosen.categories(by).items())}
    found["confusion"] = confusion and {
        "fields": confusion,
        "counts": [(*pair, count) for pair, count in chosen.confusion(*confusion).items()],
    }
    if as_json:
        output.print_json(found)
    else:
        output.print_lines(render(found))


def _open(
    path: Path, name: str | None, steps: str | None, filters_steps: bool
) -> tuple[dict[str, Any], "Samples"]:
    from tensorvitals.analysis.open_path import open_reader
    from tensorvitals.analysis.recording import Recording
    from tensorvitals.analysis.sample_choice import NONE_LOGGED, kept_sets, steps_of
    from tensorvitals.samples import manifest, reading

    if (path / manifest.NAME).is_file():
        if name is not None or steps is not None:
            raise UsageError(f"{path} is one store. --name and --steps are for a run; try --where.")
        about = {"name": path.absolute().name, "names": [], "steps": [], "steps_logged": 0}
        return about, reading.load(path)
    reader = open_reader(path)
    recording = Recording(reader)
    if not (names := recording.sample_names):
        raise UsageError(f"{recording.path} {NONE_LOGGED}")
    name = names[0] if name is None else name
    chosen = recording.samples(name)
    logged = steps_of(chosen)
    if steps or filters_steps or not logged:
        shown = _steps_among(logged, steps or "all")
    else:
        shown = kept_sets(reader, name, chosen)[-1]
    if shown != logged:
        chosen = chosen.where(("step", "in", shown))
    return {"name": name, "names": names, "steps": shown, "steps_logged": len(logged)}, chosen


def _steps_among(logged: list[int], steps: str) -> list[int]:
    import numpy as np

    from tensorvitals.analysis.selection import parse_steps

    if steps == "all" or not logged:
        return logged
    each = np.array(logged)
    if not (shown := list(each[parse_steps(steps).touch(each, each)].tolist())):
        raise UsageError(
            f"No samples at steps {steps}. There are some from step {logged[0]} to {logged[-1]}."
        )
    return shown


def _condition(text: str) -> tuple[str, str, str]:
    if (match := _CONDITION.fullmatch(text)) is None:
        raise UsageError(
            f'--where takes a condition such as label=3 or "loss>2", but got {text!r}.'
        )
    field, sign, value = match.groups()
    return field, "==" if sign == "=" else sign, value
