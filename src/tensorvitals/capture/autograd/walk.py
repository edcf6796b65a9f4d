"""Walks an autograd graph without running it, or unpacking anything that it has saved."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import Tensor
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


def builtin_op(node: Node) -> str:
    """Like `op`, but "" for a custom function, such as a straight-through `Round`."""
    return op(node) if is_builtin(node) else ""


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


def source_of(node: Node, through: frozenset[str] = RESHAPING) -> Node:
    """Return the first node, from `node` along first operands, whose op is not in `through`."""
    while builtin_op(node) in through:
        node = first_operand(node)
    return node


def first_operand(node: Node) -> Node:
    """Return the node of the op's first operand, or None if that needs no gradient."""
    return node.next_functions[0][0]


def root_nodes(roots: Any) -> list[Node]:
    """Return the nodes of what `backward` was called on."""
    tensors = roots if isinstance(roots, tuple | list) else [roots]
    return [one.grad_fn for one in tensors if isinstance(one, Tensor) and one.grad_fn]
