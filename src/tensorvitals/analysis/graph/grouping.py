"""Groups traced ops into the nodes that a user knows: modules, and the ops between them."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from tensorvitals.analysis.graph.nodes import NodeGraph, NodeSpec, Selector
from tensorvitals.analysis.selection import LabelFilter
from tensorvitals.core.module_names import lineage
from tensorvitals.store import RunSource
from tensorvitals.store.format import schemas
from tensorvitals.store.format.jsonl import Document
from tensorvitals.store.read.step_set import StepSet

_STATE = ("parameter", "buffer")
_NOT_RUN = (*_STATE, "input", "output")


def graph_of(reader: RunSource, rank: int, select: Selector) -> NodeGraph | None:
    if not (ops := reader.graph_ops(rank)):
        return None
    edges = {op["name"]: [name for name, _ in op["inputs"]] for op in ops}
    if reader.imported_from:
        return NodeGraph(edges, (_op_spec(op, op["name"]) for op in ops), select)
    types = {module["name"]: module["type"] for module in reader.manifest().get("modules", [])}
    return NodeGraph(edges, _node_specs(ops, types, _output_fingerprints(reader, rank)), select)


def _output_fingerprints(reader: RunSource, rank: int) -> dict[str, int]:
    """Return the fingerprint of each module's output in the graph's step, in order."""
    step = max((item.step for item in reader.media([rank]) if item.kind == "graph"), default=0)
    rows = reader.rows(
        "stats", StepSet.between(step, step), [rank], LabelFilter(None, "output").keep
    )
    found: dict[str, int] = {}
    for name, bits in zip(
        rows["name"].to_pylist(), schemas.to_numpy(rows["fingerprint"]).tolist(), strict=True
    ):
        found.setdefault(name, bits)
    return found


def _node_specs(
    ops: list[Document], types: dict[str, str], outputs: dict[str, int]
) -> list[NodeSpec]:
    within: dict[str, list[Document]] = defaultdict(list)
    state: dict[str, set[str]] = defaultdict(set)
    for op in ops:
        for module in lineage(op["module"]):
            if op["op"] in _STATE:
                state[module].add(op["name"])
            elif op["op"] not in _NOT_RUN:
                within[module].append(op)
    # A child that is never called, such as attention's out_proj, does not make a container.
    containers = {above for name in (*within, *outputs) for above in list(lineage(name))[1:]}
    taken = {*types, *within, *outputs, *(op["name"] for op in ops)}
    groups: dict[str, NodeSpec] = {}
    for op in ops:
        is_run = op["op"] not in _NOT_RUN
        for module in reversed(list(lineage(op["module"]))) if is_run else ():
            if module not in groups:
                kind = types.get(module, "module")
                held = frozenset(state[module])
                groups[module] = _module_spec(
                    module, kind, within[module], held, module in containers
                )
        if not is_run or op["module"] in containers:
            name = op["name"]
            if name in types or name in within:  # F.relu beside self.relu
                name = next(n for n in _numbered(name) if n not in taken)
                taken.add(name)
            groups[name] = _op_spec(op, name)

    producers: dict[int, NodeSpec] = {}
    for name, bits in outputs.items():
        if name in groups:
            producers[bits] = groups[name]
        else:
            # Identity and disabled dropout run no op. The fingerprint shows whose output they
            # return.
            own = producers[bits].ops if bits in producers else ()
            groups[name] = NodeSpec(
                name, types.get(name, "module"), own, is_view=True, is_passthrough=True
            )
    return list(groups.values())


def _module_spec(
    name: str, kind: str, ops: list[Document], held: frozenset[str], is_container: bool
) -> NodeSpec:
    names = [op["name"] for op in ops]
    lines = _lines(op["source"] for op in ops)
    if not is_container:
        return NodeSpec(name, kind, names, next(iter(lines), None), lines)
    # A container's line is known only if no user code runs inside it, as in a Sequential.
    lines = lines if name and len(lines) == 1 else []
    return NodeSpec(name, kind, names, next(iter(lines), None), lines, is_view=True, holds=held)


def _op_spec(op: Document, name: str) -> NodeSpec:
    lines = _lines([op["source"], *op.get("stack", ())])
    return NodeSpec(name, op["op"], [op["name"]], op["source"], lines)


def _lines(sources: Iterable[str | None]) -> list[str]:
    return list(dict.fromkeys(filter(None, sources)))


def _numbered(name: str) -> Iterator[str]:
    return (f"{name}_{number}" for number in range(1, 2**31))
