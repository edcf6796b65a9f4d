"""The graph of a recording: its nodes, their edges and source lines, and export to DOT and CSV."""

import csv
import io
import json
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePath

from tensorvitals.analysis.selection import RankChoice, SignalChoice, StepChoice, text_matcher
from tensorvitals.core.errors import UsageError
from tensorvitals.core.saved_tensor import SavedTensor
from tensorvitals.core.utils.formatting import printable
from tensorvitals.core.utils.table_export import escape_formula

# Takes a predicate, signals, steps and slots, and returns the matching saved tensors.
Selector = Callable[
    [Callable[[SavedTensor], bool], SignalChoice, StepChoice, RankChoice], list[SavedTensor]
]
_VALUE_OPS = ("parameter", "buffer", "constant", "input", "output")


@dataclass(frozen=True)
class NodeSpec:
    """The definition of a node: its name and the traced ops that it stands for."""

    name: str
    op: str
    ops: Sequence[str]
    source: str | None = None
    lines: Sequence[str] = ()  # every "file:line" that a search by source matches against
    is_view: bool = False  # its ops also belong to other nodes, as a container's do
    is_passthrough: bool = False  # a view of the ops whose result it returns unchanged
    holds: frozenset[str] = frozenset()  # parameters and buffers that lie inside it


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    """A module, op, parameter, buffer, constant, or an input or output of the model.

    A module that is called twice is one node, with the neighbours of both calls. A container's
    neighbours lie outside it, and a container is never another node's neighbour.

    Attributes:
        name: Such as `blocks.0.fc`, `blocks.0/add` or `input/x`. The model is `""`.
        op: The module's class, the ATen op, or `parameter`, `buffer`, `constant`, `input` or
            `output`.
        source: The `"file:line"` of the innermost code outside torch, or None.
    """

    name: str
    op: str
    source: str | None
    _group: NodeSpec = field()
    _graph: "NodeGraph" = field()

    @property
    def inputs(self) -> list["Node"]:
        """The nodes that feed this one directly."""
        return self._graph.inputs_of(self._group)

    @property
    def consumers(self) -> list["Node"]:
        """The nodes that use this one's result directly."""
        return self._graph.after(self._group, is_direct=True)

    @property
    def downstream(self) -> list["Node"]:
        """All the nodes that this one's values reach, in the order of execution."""
        return self._graph.after(self._group, is_direct=False)

    def tensors(
        self, *, signal: SignalChoice = None, steps: StepChoice = None, slots: RankChoice = None
    ) -> list[SavedTensor]:
        """Return this node's saved tensors on the graph's rank, with gradients and updates.

        Args:
            signal: One signal or several.
            steps: The steps to include.
            slots: One or several positions among the node's inputs or outputs.
        """
        graph = self._graph
        return graph.select(lambda tensor: graph.node_of(tensor) is self, signal, steps, slots)

    def __repr__(self) -> str:
        source = f", {self.source}" if self.source else ""
        return f"<{self.name or '(model)'}: {self.op}{source}>"


class NodeGraph:
    """A model's traced graph. `graph[name]` is one `Node`, and iteration yields them all.

    Edges are followed op by op, so a module that is called twice creates no false path.
    """

    def __init__(
        self, edges: Mapping[str, Sequence[str]], groups: Iterable[NodeSpec], select: Selector
    ) -> None:
        self.select = select
        self._groups = {group.name: group for group in groups}
        self._nodes = {g.name: Node(g.name, g.op, g.source, g, self) for g in self._groups.values()}
        self._owners = {op: g.name for g in self._groups.values() if not g.is_view for op in g.ops}
        self._places = {op: place for place, op in enumerate(edges)}
        self._inputs = edges
        self._consumers: dict[str, list[str]] = defaultdict(list)
        for op, inputs in edges.items():
            for source in inputs:
                self._consumers[source].append(op)

    def __repr__(self) -> str:
        return f"<graph of {len(self):,} nodes>"

    def __len__(self) -> int:
        return len(self._nodes)

    def __iter__(self) -> Iterator[Node]:
        return iter(self._nodes.values())

    def __contains__(self, name: object) -> bool:
        return name in self._nodes

    def __getitem__(self, name: str) -> Node:
        if name not in self._nodes:
            raise UsageError(f"The graph has no node {name!r}. Search with graph.nodes(query).")
        return self._nodes[name]

    def nodes(
        self, query: str = "", *, regex: bool = False, source: str | None = None
    ) -> list[Node]:
        """Return the nodes that match a name and a source line.

        Args:
            query: A case-sensitive substring of the name.
            regex: Treat `query` and `source` as regular expressions.
            source: A substring of the node's `"file:line"`.
        """
        has_name = text_matcher("query", query, regex)
        found = [node for node in self if has_name(node.name)]
        if source is None:
            return found
        if not regex and isinstance(source, str) and re.search(r":\d+$", source):
            source = re.escape(source) + "$"  # so that line 3 does not match line 31
            regex = True
        has_source = text_matcher("source", source, regex)
        return [node for node in found if any(map(has_source, self._groups[node.name].lines))]

    def node_of(self, tensor: SavedTensor) -> Node | None:
        node = self._nodes.get(tensor.name)
        if node is None and tensor.signal == "attribute":
            return self._nodes.get(tensor.name.rpartition(".")[0])
        return node

    def inputs_of(self, group: NodeSpec) -> list[Node]:
        if group.is_passthrough:
            return self._owners_of(group.ops[-1:])
        inside = {*group.ops, *group.holds}
        return self._owners_of(s for op in group.ops for s in self._inputs[op] if s not in inside)

    def after(self, group: NodeSpec, is_direct: bool) -> list[Node]:
        seen = set(group.ops)
        pending = list(group.ops)
        while pending:
            fresh = {op for op in self._consumers.get(pending.pop(), ()) if op not in seen}
            seen |= fresh
            pending += () if is_direct else fresh
        return self._owners_of(sorted(seen.difference(group.ops), key=self._places.__getitem__))

    def to_dot(self) -> str:
        """Return the graph as Graphviz DOT. Containers are left out, and their children shown."""
        return _as_dot([node for node in self if not self._groups[node.name].is_view])

    def to_csv(self) -> str:
        """Return CSV with a row for each node: name, op, source, inputs and consumers."""
        return _as_csv(self)

    def export(self, path: str | os.PathLike[str]) -> None:
        """Write the graph to a file, replacing any that exists.

        Args:
            path: A file name whose suffix chooses the format: `.dot`, `.gv` or `.csv`.
        """
        formats = {".dot": self.to_dot, ".gv": self.to_dot, ".csv": self.to_csv}
        if (suffix := Path(path).suffix.lower()) not in formats:
            raise UsageError(f"A graph is saved as .dot or .csv, so not as {os.fspath(path)!r}.")
        Path(path).write_bytes(formats[suffix]().encode(errors="backslashreplace"))

    def _owners_of(self, ops: Iterable[str]) -> list[Node]:
        return [self._nodes[name] for name in dict.fromkeys(self._owners[op] for op in ops)]


def _as_dot(nodes: Sequence[Node]) -> str:
    ids = {node: f"n{place}" for place, node in enumerate(nodes)}
    lines = []
    for node in nodes:
        texts = [node.name or "(model)", node.op, node.source and PurePath(node.source).name]
        label = "\\n".join(_dot_escape(text) for text in texts if text)
        shape = "ellipse" if node.op in _VALUE_OPS else "box"
        lines.append(f'{ids[node]} [label="{label}", shape={shape}];')
    lines += [f"{ids[source]} -> {ids[node]};" for node in nodes for source in node.inputs]
    return "digraph {\n" + "".join(f"  {line}\n" for line in lines) + "}\n"


def _as_csv(nodes: Iterable[Node]) -> str:
    file = io.StringIO()
    file.write("name,op,source,inputs,consumers\n")
    writer = csv.writer(file, lineterminator="\n", quoting=csv.QUOTE_ALL)
    for node in nodes:
        sides = ([other.name for other in side] for side in (node.inputs, node.consumers))
        lists = (json.dumps(names, ensure_ascii=False) for names in sides)
        cells = [node.name, node.op, node.source or "", *lists]
        writer.writerow(map(escape_formula, cells))
    text = file.getvalue()
    # Without a byte order mark, Excel reads the file in a legacy encoding.
    return text if text.isascii() else f"\ufeff{text}"


def _dot_escape(text: str) -> str:
    """Escape a name, so that Graphviz never interprets it as markup."""
    return re.sub(r'["\\]', r"\\\g<0>", printable(text)).replace("&", "&amp;")
