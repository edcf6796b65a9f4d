from pathlib import Path
from typing import Annotated

import typer

from tensorvitals.cli import output
from tensorvitals.cli.options import RUN_HELP, AsJson
from tensorvitals.core.errors import UsageError

_STATUS = {"different": 1, "incomparable": 2}

First = Annotated[Path, typer.Argument(help=RUN_HELP)]
Second = Annotated[Path, typer.Argument(help="The run to compare A with.")]
Rtol = Annotated[float | None, typer.Option(help="The gap allowed, relative to a tensor's size.")]
Atol = Annotated[float | None, typer.Option(help="The absolute gap allowed.")]
Rename = Annotated[
    list[str] | None,
    typer.Option(
        metavar="IN_A=IN_B",
        help="Match a metric, or a layer and its children, with another name in B. Repeatable.",
    ),
]


def diff(
    a: First,
    b: Second = Path("vitals"),
    rtol: Rtol = None,
    atol: Atol = None,
    rename: Rename = None,
    as_json: AsJson = False,
) -> None:
    """Find where two runs diverge, and why. Exits with 1 if so.

    Reports the first step and tensor that differ, the likely cause, how the gap grew, and the
    metrics and settings that differ. Tensors are compared bit for bit, unless --rtol or --atol is
    given; a statistic may then move by atol + rtol * size. Exits with 2 if nothing could be
    compared.

    \b
    Examples:
      tensorvitals diff vitals/baseline vitals/seed
      tensorvitals diff vitals/fp32 vitals/bf16 --rtol 0.05
    """
    from tensorvitals.analysis.diff import diff as compare
    from tensorvitals.cli.render.diff import render

    result = compare(a, b, rtol=rtol, atol=atol, rename=dict(map(_entry, rename or [])))
    if as_json:
        output.print_json(result)
    else:
        output.print_lines(render(result))
    if result.verdict == "incomparable":
        output.print_error(f"tensorvitals: nothing could be compared in {result.a} and {result.b}.")
    if result.verdict in _STATUS:
        raise typer.Exit(_STATUS[result.verdict])


def _entry(text: str) -> tuple[str, str]:
    from_a, equals, from_b = text.partition("=")
    if not equals:
        raise UsageError(f"--rename takes two names, as in enc=encoder, not {text!r}.")
    return from_a, from_b
