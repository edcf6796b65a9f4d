"""Walks an autograd graph without running it, or unpacking anything that it has saved."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch.autograd.function import BackwardCFunction

Node = Any

# Ops that only move, pick or convert values.
RESHAPING = frozenset(
    {
        *("Alias", "Clone", "Expand", "Index", "IndexSelect", "Permute", "ReshapeAlias"),
        *("Select", "Slice", "Split", "SplitWithSizes", "Squeeze", "T", "ToCopy", "Transpose"),
        *("Unbind", "UnsafeView", "Unsqueeze", "View"),
    }
)


def op(node: Node) -> str:
    """Return "Softmax" for a SoftmaxBackward0."""
    return type(node).__name__.partition("Backward")[0]


def is_builtin(node: Node) -> bool:
    """Return False for a custom function, whose name may be that of a built-in op."""
    return not isinstance(node, BackwardCFunction)


def operands(node: Node) -> list[Node]:
    """Return the nodes of the operands that need a gradient."""
    return [child for child, _ in node.next_functions if child is not None]


def walk(
    roots: Iterable[Node], limit: int, enters: Callable[[Node], bool] = lambda node: True
) -> Iterator[Node]:
    """Yield up to `limit` nodes, breadth first, descending only where `enters` is true."""
    pending = deque(roots)
    seen = set(pending)
    for _ in range(limit):
        if not pending:
            return
        yield (node := pending.popleft())
        for child in operands(node) if enters(node) else ():
            if child not in seen:
                seen.add(child)
                pending.append(child)
