"""Splits an op graph into groups that could be fused, and finds its independent branches."""

from collections import defaultdict
from typing import Any

from tensorvitals.analysis.performance.op_graph import Op, runs_kernel

MAX_OPS = 200
_BATCH = -1  # stands for an op that made the model's inputs


def fusable_groups(ops: list[Op]) -> list[list[int]]:
    """Return the op indices of each group with two or more kernels, in execution order.

    Ops are joined only within a level, and any path through an opaque (unfusable) op leads to a
    higher level. So no path leaves a group and comes back to it.
    """
    levels = _levels(ops)
    leaders = list(range(len(ops)))

    def leader(index: int) -> int:
        while leaders[index] != index:
            leaders[index] = leaders[leaders[index]]
            index = leaders[index]
        return index

    for index, op in enumerate(ops):
        for earlier in _dependencies(ops, index) if op["pattern"] != "opaque" else ():
            if levels[earlier] == levels[index]:
                leaders[leader(index)] = leader(earlier)
    joined = defaultdict(list)
    for index in range(len(ops)):
        joined[leader(index)].append(index)
    # Splitting a group in execution order cannot create a cycle either.
    pieces = (g[at : at + MAX_OPS] for g in joined.values() for at in range(0, len(g), MAX_OPS))
    return [piece for piece in pieces if sum(runs_kernel(ops[index]) for index in piece) > 1]


def _dependencies(ops: list[Op], index: int) -> list[int]:
    return [at for at in ops[index]["after"] if ops[at]["phase"] == ops[index]["phase"]]


def _levels(ops: list[Op]) -> list[int]:
    """Give fusable ops even levels and opaque ops odd levels, never decreasing along an edge."""
    levels: list[int] = []
    for index, op in enumerate(ops):
        level = max((levels[at] for at in _dependencies(ops, index)), default=0)
        levels.append(level + (level % 2 != (op["pattern"] == "opaque")))
    # Delay an op that depends on no opaque op, such as arithmetic on a saved tensor, until its
    # first user.
    latest: dict[int, int] = {}
    for index in reversed(range(len(ops))):
        if levels[index] == 0:
            levels[index] = latest.get(index, 0)
        even = levels[index] - levels[index] % 2
        for at in _dependencies(ops, index):
            latest[at] = min(latest.get(at, even), even)
    return levels


def users_of(ops: list[Op]) -> dict[int, set[int]]:
    """Return the ops that read each tensor."""
    users: dict[int, set[int]] = defaultdict(set)
    for index, op in enumerate(ops):
        for tensor in op["inputs"]:
            users[tensor].add(index)
    return users


def border(
    group: list[int], graph: dict[str, Any], users: dict[int, set[int]]
) -> tuple[list[int], list[int], int]:
    """Return a group's input tensors, its output tensors, and the bytes that it moves if fused."""
    ops = graph["ops"]
    tensors = graph["tensors"]
    inside = set(group)
    roots: dict[int, int] = {}  # what each view is a view of
    made: set[int] = set()
    taken: dict[int, None] = {}
    reads: dict[int, int] = defaultdict(int)
    for op in (ops[index] for index in group):
        taken |= {tensor: None for tensor in op["inputs"] if tensor not in made}
        made.update(op["outputs"])
        if op["pattern"] == "reshape":
            roots |= dict.fromkeys(op["outputs"], roots.get(op["inputs"][0], op["inputs"][0]))
            continue
        for tensor in op["inputs"]:
            if (root := roots.get(tensor, tensor)) in taken:
                reads[root] = min(reads[root] + tensors[tensor]["bytes"], tensors[root]["bytes"])
    given = {
        roots.get(tensor, tensor)
        for tensor in made
        if not users[tensor] or users[tensor] - inside or tensors[tensor].get("is_result")
    } - set(taken)
    moved = sum(reads.values()) + sum(tensors[tensor]["bytes"] for tensor in given)
    return list(taken), sorted(given), moved


def branches(graph: dict[str, Any]) -> list[list[list[int]]]:
    """Return sets of chains of forward kernels. The chains of a set depend on the same ops.

    A chain continues while each op depends only on the previous one. Ops that do not depend on the
    batch, such as casts of weights, are left out.
    """
    ops = graph["ops"]
    tensors = graph["tensors"]
    needs: list[frozenset[int]] = []  # kernels, seen through any views between
    followers: dict[frozenset[int], list[int]] = defaultdict(list)
    for index, op in enumerate(ops):
        found = {_BATCH for tensor in op["inputs"] if tensors[tensor].get("is_input")}
        for at in op["after"] if op["phase"] == "forward" else ():
            found |= {at} if runs_kernel(ops[at]) and needs[at] else needs[at]
        needs.append(frozenset(found))
        if found and runs_kernel(op):
            followers[needs[index]].append(index)
    chains: dict[int, list[int]] = {}  # by their last op
    starts: dict[frozenset[int], list[list[int]]] = defaultdict(list)
    for index in sorted(index for some in followers.values() for index in some):
        before = needs[index]
        if len(followers[before]) > 1:
            chains[index] = [index]
            starts[before].append(chains[index])
        elif len(before) == 1 and (chain := chains.pop(min(before), None)):
            chain.append(index)
            chains[index] = chain
    return list(starts.values())
