"""Builds the tree that the dashboard's graph view draws, from a trace or the list of modules."""

import re
from collections.abc import Collection
from dataclasses import dataclass, field
from itertools import pairwise

from tensorvitals.analysis.graph.nodes import NodeGraph
from tensorvitals.analysis.recording import Recording
from tensorvitals.analysis.selection import LabelFilter
from tensorvitals.core.errors import ReadError
from tensorvitals.core.findings import Finding
from tensorvitals.core.module_names import is_within, lineage
from tensorvitals.store import RunSource
from tensorvitals.store.read.step_set import StepSet

_STATE = ("parameter", "buffer", "constant")
_ENDS = ("input", "output")


@dataclass
class OutlineNode:
    """One box in the graph view.

    `kind` is "module", "op", "end" (a model input or output), "state" (a parameter, buffer or
    constant) or "scope" (a name prefix).
    """

    name: str
    op: str
    kind: str
    parent: str | None
    source: str | None = None
    inputs: list[str] = field(default_factory=list)
    consumers: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Outline:
    """A model's nodes, with the location of the first alarm and the nodes downstream of it.

    `basis` is "trace" if the edges are real. Otherwise a node's input is just the module that
    "ran", or was "defined", before it.
    """

    basis: str
    parts: list[OutlineNode]
    alarm: Finding | None
    culprit: str | None
    downstream: list[str]


def outline(reader: RunSource) -> Outline:
    recording = Recording(reader)
    alarm = next((finding for finding in recording.findings if finding.is_alarm), None)
    types = {module["name"]: module["type"] for module in reader.manifest().get("modules", ())}
    try:
        graph = recording.graph
    except ReadError:
        return _outline_from_modules(reader, types, alarm)
    parts = _parts_from_graph(graph, types, bool(reader.imported_from))
    culprit = _locate_alarm(parts, alarm)
    reached = (
        graph[culprit].downstream
        if culprit and culprit in graph and _spreads_forward(alarm)
        else []
    )
    return Outline("trace", [*parts.values()], alarm, culprit, [node.name for node in reached])


def _parts_from_graph(
    graph: NodeGraph, types: Collection[str], is_imported: bool
) -> dict[str, OutlineNode]:
    parts = {"": OutlineNode("", "model", "scope", None)}
    for node in graph:
        if node.op in _STATE:
            kind = "state"
        elif node.op in _ENDS:
            kind = "end"
        else:
            kind = "module" if node.name in types or node.op == "module" else "op"
        if is_imported and kind == "op":
            for cut in list(re.finditer("/", node.name))[1:]:  # all lie in the first scope
                scope = node.name[: cut.start()]
                parts.setdefault(scope, OutlineNode(scope, "", "scope", None))
        inputs, consumers = ([one.name for one in side] for side in (node.inputs, node.consumers))
        parts[node.name] = OutlineNode(
            node.name, node.op, kind, None, node.source, inputs, consumers
        )
    holders = {name for name, part in parts.items() if part.kind in ("module", "scope")}
    for part in parts.values():
        if part.name:
            part.parent = "" if part.kind == "end" else _enclosing(part.name, holders)
    return parts


def _outline_from_modules(
    reader: RunSource, types: dict[str, str], alarm: Finding | None
) -> Outline:
    if not types:
        return Outline("defined", [], alarm, None, [])
    ran = _order_of_outputs(reader, alarm)
    parts: dict[str, OutlineNode] = {}
    for name in ran or types:
        for module in reversed([*lineage(name)]):
            parent = module.rpartition(".")[0] if module else None
            parts.setdefault(
                module, OutlineNode(module, types.get(module, "module"), "module", parent)
            )
    holders = {part.parent for part in parts.values()}
    leaves = [name for name in ran or types if name not in holders]
    for before, after in pairwise(leaves):
        parts[before].consumers = [after]
        parts[after].inputs = [before]
    culprit = _locate_alarm(parts, alarm)
    inside = [at for at, name in enumerate(leaves) if culprit and is_within(name, culprit)]
    later = leaves[inside[-1] + 1 :] if inside and ran and _spreads_forward(alarm) else []
    return Outline("ran" if ran else "defined", [*parts.values()], alarm, culprit, later)


def _order_of_outputs(reader: RunSource, alarm: Finding | None) -> list[str]:
    """Return module names in execution order, from the alarm's step if that is complete."""
    rank = alarm.rank if alarm else min(reader.ranks(), default=0)
    spans = [(alarm.step, alarm.step)] if alarm else []
    spans += [(chunk[0], chunk[-1]) for chunk in reader.step_chunks(rank)[:1]]
    orders = []
    for first, last in spans:
        rows = reader.rows(
            "stats", StepSet.between(first, last), [rank], LabelFilter(None, "output").keep
        )
        orders.append([*dict.fromkeys(rows["name"].to_pylist())])
    return max(orders, key=len, default=[])


def _locate_alarm(parts: dict[str, OutlineNode], alarm: Finding | None) -> str | None:
    """Return the alarm's op if exactly one fits, else its layer, else the enclosing module."""
    if alarm is None:
        return None
    where = alarm.where if alarm.where in parts else _enclosing(alarm.where, parts)
    if where != alarm.where and not where:
        return None
    ops = [part for part in parts.values() if part.kind == "op" and part.parent == where]
    on_line = [part for part in ops if alarm.source and part.source == alarm.source]
    named = [part for part in on_line or ops if alarm.op and _stem(part.op) == _stem(alarm.op)]
    if alarm.source and not on_line:  # such as a softmax in the loss, beside one in the model
        named = [part for part in named if part.source is None]
    return fitting[0].name if len(fitting := named or on_line) == 1 else where


def _spreads_forward(alarm: Finding | None) -> bool:
    """Return whether the fault reaches downstream nodes, which one in backward does not."""
    return alarm is not None and alarm.phase != "backward"


def _enclosing(name: str, holders: Collection[str]) -> str:
    around = (name[: cut.start()] for cut in reversed([*re.finditer(r"[./]", name)]))
    return next((one for one in around if one in holders), "")


def _stem(op: str) -> str:
    return re.sub(r"^aten(::|\.)", "", op).partition(".")[0].strip("_").lower()
