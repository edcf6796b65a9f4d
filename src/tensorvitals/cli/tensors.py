import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tensorvitals.cli import output
from tensorvitals.cli.options import RUN_HELP, AsJson
from tensorvitals.core.errors import UsageError
from tensorvitals.core.utils.formatting import counted, first_few

if TYPE_CHECKING:
    from tensorvitals.analysis.graph.nodes import Node
    from tensorvitals.analysis.recording import Recording
    from tensorvitals.core.saved_tensor import SavedTensor

_LINES = 50
_DETAILED = 10
_NEIGHBOURS = 8
_FIELDS = ("name", "signal", "step", "rank", "slot", "call", "mode", "dtype", "shape", "missing")
_INTEGER = r"(?:[-+]?[0-9]{1,18})"
_NO_DUMP = (
    "has no saved tensors. Train with vitals.watch(model, optimizer, dump=True), or ask a running "
    "job with `tensorvitals dump`."
)

Index = tuple[Any, ...]


def tensors(
    run: Annotated[str | None, typer.Argument(help=RUN_HELP)] = None,
    query: Annotated[
        str | None, typer.Argument(help="A case-sensitive substring of the tensor's name.")
    ] = None,
    regex: Annotated[
        bool, typer.Option("--regex", help="QUERY and --source are regular expressions.")
    ] = False,
    signal: Annotated[
        list[str] | None, typer.Option(help="Only this signal, such as output. Repeatable.")
    ] = None,
    steps: Annotated[str | None, typer.Option(help="Only these steps, such as 0,5-8.")] = None,
    rank: Annotated[list[int] | None, typer.Option(help="Only this rank. Repeatable.")] = None,
    slot: Annotated[
        list[int] | None,
        typer.Option(help="Only this position among a module's inputs or outputs. Repeatable."),
    ] = None,
    source: Annotated[
        str | None,
        typer.Option(metavar="FILE:LINE", help="Only tensors that this file or line produced."),
    ] = None,
    part: Annotated[
        str | None,
        typer.Option(
            "--slice", help='Show the values at an index, such as "0,:4", or "..." for all.'
        ),
    ] = None,
    node: Annotated[
        bool, typer.Option("--node", help="Show each tensor's graph node and its neighbours.")
    ] = False,
    graph: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="Write the model's graph as .dot or .csv, replacing the file."
        ),
    ] = None,
    limit: Annotated[
        int | None,
        typer.Option(
            min=0,
            help="How many tensors to show; 0 for all. By default 50, or 10 with --slice or "
            "--node, or all with --json.",
        ),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """List saved tensors, and show their values or graph nodes.

    Reads what a dump saved. A single argument is taken as the query if it is not a path and
    ./vitals exists. A selection that matches nothing exits with 0.

    \b
    Examples:
      tensorvitals tensors attn --signal output --steps 412
      tensorvitals tensors head --slice "0,:4"
      tensorvitals tensors --source model.py:22 --node
    """
    from tensorvitals.analysis.recording import load

    index = None if part is None else parse_slice(part)
    if query is None and run is not None and _is_query(run):
        query = run
        run = None
    recording = load(run)
    if graph is not None:
        _export(recording, graph, as_json)
        return
    found = recording.tensors(
        query or "",
        regex=regex,
        signal=signal or None,
        steps=steps,
        ranks=rank or None,
        slots=slot or None,
        source=source,
    )
    if limit is None:
        limit = 0 if as_json else _DETAILED if node or index is not None else _LINES
    shown = found[: limit or None]
    values = [None] * len(shown) if index is None else _slices(shown, index)
    if not found:
        _explain_nothing(recording, query, as_json)
    if as_json:
        pairs = zip(shown, values, strict=True)
        output.print_json([_document(*pair, index is not None, node) for pair in pairs])
    elif found:
        lines = [line for pair in zip(shown, values, strict=True) for line in _lines(*pair, node)]
        if rest := len(found) - len(shown):
            lines.append(f"and {rest:,} more. Narrow the choice, or see all with --limit 0.")
        output.print_lines(map(output.plain, lines))


def parse_slice(text: str) -> Index:
    index: list[Any] = []
    for part in re.sub(r"\s", "", text).removeprefix("[").removesuffix("]").rstrip(",").split(","):
        if part == "..." and ... not in index:
            index.append(...)
        elif re.fullmatch(_INTEGER, part):
            index.append(int(part))
        elif re.fullmatch(rf"{_INTEGER}?:{_INTEGER}?(:(?![-+]?0+$){_INTEGER}?)?", part):
            index.append(slice(*(int(bound) if bound else None for bound in part.split(":"))))
        else:
            raise UsageError(f'--slice takes indices and ranges, as in "0,:4", but got {text!r}.')
    return tuple(index)


def _is_query(word: str) -> bool:
    """Return whether a lone argument is a query: it is not a path, and ./vitals exists."""
    return Path("vitals").is_dir() and not os.path.lexists(Path(word.split("/")[0] or "/"))


def _export(recording: "Recording", path: Path, as_json: bool) -> None:
    recording.graph.export(path)
    if as_json:
        output.print_json({"graph": str(path), "nodes": len(recording.graph)})
    else:
        output.print_lines([output.plain(f"Saved the graph as {path}.")])


def _explain_nothing(recording: "Recording", query: str | None, as_json: bool) -> None:
    text = f"{recording.path} {_NO_DUMP}"
    if steps := recording.dumped_steps:
        asked = f" {query!r}" if query else ""
        span = f"step {steps[0]}" if len(steps) == 1 else f"steps {steps[0]} to {steps[-1]}"
        text = f"No saved tensor matches{asked}. {recording.path} has some of {span}."
    if as_json:
        output.print_error(text)
    else:
        output.print_lines([output.plain(text)])


def _slices(shown: list["SavedTensor"], index: Index) -> list[Any]:
    """Return each tensor's slice, or its IndexError. Raise if the slice fits no tensor."""
    values: list[Any] = []
    for tensor in shown:
        whole = tensor.value()
        try:
            values.append(None if whole is None else whole[index].copy())
        except IndexError as error:
            values.append(IndexError(str(error)))
    if values and all(isinstance(value, IndexError) for value in values):
        raise UsageError(f"--slice does not fit {shown[0]!r}: {values[0]}.")
    return values


def _lines(tensor: "SavedTensor", value: Any, with_node: bool) -> Iterator[str]:
    yield repr(tensor)[1:-1]
    if with_node and (node := tensor.node) is None:
        yield "  It is not in the graph."
    elif with_node and node is not None:
        yield f"  node: {repr(node)[1:-1]}"
        yield f"  inputs: {_listed(node.inputs)}"
        yield f"  consumers: {_listed(node.consumers)}"
        yield f"  downstream: {counted(len(node.downstream), 'node')}"
    if isinstance(value, IndexError):
        yield f"  The slice does not fit: {value}."
    elif value is not None:
        yield from (f"  {line}".rstrip() for line in str(value).split("\n"))


def _listed(nodes: list["Node"]) -> str:
    return first_few([node.name or "(model)" for node in nodes], _NEIGHBOURS) or "none"


def _document(tensor: "SavedTensor", value: Any, with_values: bool, with_node: bool) -> Any:
    document = {name: getattr(tensor, name) for name in _FIELDS}
    if isinstance(value, IndexError):
        document |= {"values": None, "problem": str(value)}
    elif with_values:
        document["values"] = None if value is None else value.tolist()
    if with_node:
        node = tensor.node
        document["node"] = node and {
            **{name: getattr(node, name) for name in ("name", "op", "source")},
            **{
                side: [other.name for other in getattr(node, side)]
                for side in ("inputs", "consumers", "downstream")
            },
        }
    return document
