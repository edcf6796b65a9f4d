"""Follows the rows of a loss's input back through the autograd graph, to their positions.

Each op on the way is undone on a grid of row numbers. A grid has the shape of the op's tensor,
except that the axis of the classes has size 1, and holds -1 where no row came from.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from operator import methodcaller
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from tensorvitals.capture.autograd.walk import Node, is_builtin, op
from tensorvitals.torch_internals import node_number, result_shape
from tensorvitals.torch_internals.saved import saved_setting, saved_tensors

Array = NDArray[Any]
Shape = tuple[int, ...]
ReadTensor = Callable[[Tensor], Callable[[], Array]]
Undo = Callable[[Array], Array]

MATMULS = frozenset({"Mm", "Addmm"})
SOFTMAXES = frozenset({"LogSoftmax", "Softmax"})
_COPIES = frozenset({"Alias", "Clone", "ToCopy"})
_ELEMENTWISE = SOFTMAXES | {
    *("Add", "Clamp", "ClampMin", "Div", "Log", "MaskedFill", "Mul", "Neg", "Sigmoid", "Sub"),
    *("Tanh", "Where"),
}
_VIEWS = frozenset({"ReshapeAlias", "Squeeze", "UnsafeView", "Unsqueeze", "View"})
_MAX_OPS = 48


class _Edge(NamedTuple):
    """A tensor in the graph: an output of `node`, whose classes or features are along `axis`."""

    node: Node
    output: int
    shape: Shape
    axis: int

    @property
    def grid_shape(self) -> Shape:
        return tuple(1 if axis == self.axis else size for axis, size in enumerate(self.shape))

    @property
    def leading(self) -> Shape:
        return self.shape[: self.axis] + self.shape[self.axis + 1 :]


@dataclass
class RowOrigins:
    """Where the rows of a loss's input came from. It holds no node, so it keeps no graph alive.

    Attributes:
        key: Identifies the tensor that they came from. Its first item is the number of its node.
        classes: The number of classes that the head scores.
        is_normalized: Whether a softmax was on the way.
        sign: 1 if the loss was given log-probabilities or logits, -1 for their negatives, and None
            for anything else, such as probabilities.
        is_sum: Whether a trained term, such as an adapter's, was added to the head's product.
    """

    key: tuple[int, int]
    classes: int
    is_normalized: bool = False
    sign: int | None = 1
    is_sum: bool = False
    _shapes: list[Shape] = field(default_factory=list)  # of the grids, from the loss back
    _undos: list[Undo] = field(default_factory=list)
    _leading: Shape = ()
    _head_at: int | None = None

    def rows(self) -> Array:
        """Return the number of the loss's row at each position of the source, or -1."""
        return self._undo_from(0)

    def scored(self) -> Array:
        """Return whether the head computed logits at each position of the source."""
        at = len(self._undos) if self._head_at is None else self._head_at
        return self._undo_from(at) >= 0

    def _undo_from(self, level: int) -> Array:
        grid = np.arange(math.prod(self._shapes[level])).reshape(self._shapes[level])
        for undo in self._undos[level:]:
            grid = undo(grid)
        return grid.reshape(self._leading)


def trace_rows(
    scores: tuple[Node | None, int], axis: int, read: ReadTensor
) -> tuple[RowOrigins, Node | None] | None:
    """Follow a loss's input: an output of a node, whose classes are along `axis`.

    The source is the sequence of hidden states that the head reads or, if there is no head in the
    graph, the logits. Return it with the head's matrix product, or None if the logits are not
    (rows,) or (rows, positions).
    """
    child, output = scores
    if child is None or (shape := result_shape(child, output)) is None:
        return None
    edges = [_Edge(child, output, shape, axis % len(shape))]
    undos: list[Undo] = []
    head_at = None
    while len(undos) < _MAX_OPS and (found := _undo(edges[-1], head_at is not None, read)):
        if op(edges[-1].node) in MATMULS:
            head_at = len(undos)
        edges.append(found[0])
        undos.append(found[1])
    if (last := _source_level(edges, head_at)) is None:
        return None
    after_head = edges if head_at is None else edges[:head_at]
    source = edges[last]
    logits = edges[head_at or 0]
    origins = RowOrigins(
        key=(node_number(source.node), source.output),
        classes=logits.shape[logits.axis],
        is_normalized=any(op(edge.node) in SOFTMAXES for edge in after_head),
        sign=_sign([op(edge.node) for edge in after_head]),
        is_sum=any(op(edge.node) == "Add" and _has_two_operands(edge.node) for edge in after_head),
        _shapes=[edge.grid_shape for edge in edges[: last + 1]],
        _undos=undos[:last],
        _leading=source.leading,
        _head_at=head_at if head_at is not None and head_at <= last else None,
    )
    return origins, None if head_at is None else edges[head_at].node


def _source_level(edges: list[_Edge], head_at: int | None) -> int | None:
    """Return the index of the deepest tensor that is a batch of samples or of sequences."""
    levels = [level for level, edge in enumerate(edges) if 1 <= len(edge.leading) <= 2]
    if not levels:
        return None
    if head_at is not None:
        is_sequence = any(len(edge.leading) > 1 for edge in edges[:head_at])
        samples = edges[head_at].shape[0]
        if not is_sequence and edges[levels[-1]].leading[0] == samples:
            return head_at  # a classifier, which pools each sequence
    # A linear layer flattens its input, so a flat tensor may lie below a batch of sequences.
    sequences = [level for level in levels if len(edges[level].leading) == 2]
    return (sequences or levels)[-1]


def _sign(ops: list[str]) -> int | None:
    """Return `RowOrigins.sign`, from the ops between the loss and the head."""
    softmax = next((at for at, name in enumerate(ops) if name in SOFTMAXES), None)
    if softmax is None:
        return 1
    applied = [name for name in ops[: softmax + 1] if name in _ELEMENTWISE]
    if [name for name in applied if name != "Neg"] not in (["LogSoftmax"], ["Log", "Softmax"]):
        return None
    return -1 if applied.count("Neg") % 2 else 1


def _has_two_operands(node: Node) -> bool:
    return sum(child is not None for child, _ in node.next_functions) > 1


def _undo(edge: _Edge, is_past_head: bool, read: ReadTensor) -> tuple[_Edge, Undo] | None:
    """Return the operand of the op that made a tensor, and how to map a grid onto it."""
    node = edge.node
    name = op(node)
    operands = [
        _Edge(child, output, shape, edge.axis)
        for child, output in node.next_functions
        if child is not None and (shape := result_shape(child, output)) is not None
    ]
    if name in MATMULS:
        hidden = node.next_functions[name == "Addmm"][0]
        operands = [operand for operand in operands if operand.node is hidden]
    elif name in _COPIES | _ELEMENTWISE:
        operands = [operand for operand in operands if operand.shape == edge.shape]
    if not operands or not is_builtin(node):
        return None
    operand = operands[0]
    if name in _COPIES:
        return operand, np.asarray
    if name in _ELEMENTWISE or (name in MATMULS and edge.axis == 1):
        return None if is_past_head else (operand, np.asarray)
    if name in _VIEWS:
        return _undo_view(edge, operand)
    if name in ("Transpose", "Permute", "T"):
        return _undo_permute(edge, operand)
    if name in ("Index", "IndexSelect"):
        return _undo_index(edge, operand, read)
    if name in ("Slice", "Split", "SplitWithSizes", "Select", "Unbind"):
        return _undo_slice(edge, operand)
    return None


def _undo_view(edge: _Edge, operand: _Edge) -> tuple[_Edge, Undo] | None:
    before = math.prod(edge.shape[: edge.axis])
    for axis, size in enumerate(operand.shape):
        if size == edge.shape[edge.axis] and math.prod(operand.shape[:axis]) == before:
            moved = operand._replace(axis=axis)
            return moved, methodcaller("reshape", moved.grid_shape)
    return None


def _undo_permute(edge: _Edge, operand: _Edge) -> tuple[_Edge, Undo]:
    node = edge.node
    ndim = len(edge.shape)
    order = list(range(ndim))
    if op(node) == "Permute":
        order = [dim % ndim for dim in saved_setting(node, "dims")]
    elif op(node) == "Transpose":
        first = saved_setting(node, "dim0") % ndim
        second = saved_setting(node, "dim1") % ndim
        order[first] = second
        order[second] = first
    else:
        order.reverse()
    return operand._replace(axis=order[edge.axis]), lambda grid: grid.transpose(np.argsort(order))


def _undo_slice(edge: _Edge, operand: _Edge) -> tuple[_Edge, Undo] | None:
    node = edge.node
    name = op(node)
    dim = saved_setting(node, "dim") % len(operand.shape)
    part: int | slice
    if name in ("Select", "Unbind"):
        part = edge.output if name == "Unbind" else saved_setting(node, "index")
        operand = operand._replace(axis=edge.axis + (dim <= edge.axis))
    elif name == "Slice":
        part = slice(*(saved_setting(node, setting) for setting in ("start", "end", "step")))
    else:
        start = sum((result_shape(node, earlier) or ())[dim] for earlier in range(edge.output))
        part = slice(start, start + edge.shape[dim])
    if dim == operand.axis:  # a padded vocabulary is trimmed; any other part renumbers the classes
        keeps_numbers = isinstance(part, slice) and not part.start and part.step in (None, 1)
        return (operand, np.asarray) if keeps_numbers else None
    return operand, _scatter(operand.grid_shape, lambda: (*[slice(None)] * dim, part))


def _undo_index(edge: _Edge, operand: _Edge, read: ReadTensor) -> tuple[_Edge, Undo] | None:
    node = edge.node
    if op(node) == "Index":
        indices = saved_tensors(node, "indices")
    else:
        indices = saved_tensors(node, "index")
        skipped: list[Tensor | None] = [None] * (saved_setting(node, "dim") % len(operand.shape))
        indices = indices and skipped + indices
    if not indices or edge.axis != len(edge.shape) - 1:
        return None
    used = sum(i.ndim if i is not None and i.dtype.itemsize == 1 else 1 for i in indices)
    if used >= len(operand.shape):
        return None  # it picks among the classes
    readings = [None if index is None else read(index) for index in indices]
    operand = operand._replace(axis=len(operand.shape) - 1)
    return operand, _scatter(
        operand.grid_shape, lambda: tuple(slice(None) if r is None else r() for r in readings)
    )


def _scatter(shape: Shape, index: Callable[[], tuple[Any, ...]]) -> Undo:
    def undo(grid: Array) -> Array:
        whole = np.full(shape, -1)
        whole[index()] = grid
        return whole

    return undo
