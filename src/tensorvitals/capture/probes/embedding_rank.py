"""Records how many directions are used by the embeddings that a loss compares."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from tensorvitals.capture.autograd.walk import RESHAPING, Node, builtin_op, operands, walk
from tensorvitals.capture.probes import marked_outputs
from tensorvitals.capture.probes.base import BuiltInProbe, ProbeStep
from tensorvitals.capture.probes.marked_outputs import Mark
from tensorvitals.core.records import EMBEDDING_RANK, EMBEDDING_SIMILARITY
from tensorvitals.torch_internals.pytree import tensor_leaves

_KEY = "tensorvitals.embeddings"
_MAX_ROWS = 128
_MIN_ROWS = 4
_MIN_WIDTH = 4
_MAX_CHILDREN = 8
_MAX_OUTPUTS = 4  # of one call
_MAX_NODES = 128
_MAX_NODES_ON_THE_WAY = 24
_MATRICES = frozenset({"Mm", "Cdist", "EuclideanDist"})  # may compare a batch with itself
_PAIRS = frozenset({"Mul", "Sub", "MseLoss"})
_ON_THE_WAY = RESHAPING | {"Cat", "Stack", "Div"}


class EmbeddingRank(BuiltInProbe):
    """Records the effective rank of compared embeddings, and the mean cosine of two of them.

    The rank is the participation ratio of the embeddings at unit length: 1 if all lie on one line,
    and n if they spread evenly over n directions. Unlike an SVD, it needs no wait for a device.
    """

    signal = (EMBEDDING_RANK, EMBEDDING_SIMILARITY)
    every = 16

    def __init__(self) -> None:
        self._names = {""}

    def wants(self, name: str, module: nn.Module) -> bool:
        if not name:  # its loss may be inside it, or the script may call its parts
            children = [name for name, _ in module.named_children()]
            self._names = {"", *children[-_MAX_CHILDREN:]}
        return name in self._names

    def on_forward(
        self, step: ProbeStep, name: str, module: nn.Module, inputs: tuple[Any, ...], output: Any
    ) -> None:
        matrices = [t for t in tensor_leaves(output) if t.ndim == 2 and not t.is_nested]
        for tensor in matrices[:_MAX_OUTPUTS]:
            if len(tensor) >= _MIN_ROWS and _MIN_WIDTH <= tensor.shape[1] <= 2**14:
                step.add_cost(4, marked_outputs.mark(_KEY, name, tensor, _MAX_ROWS))

    def before_backward(self, step: ProbeStep, roots: list[Node]) -> None:
        compared = {id(found): (found, by_angle) for found, by_angle in _compared(roots)}
        for (name, rows, _), by_angle in compared.values():
            count = len(rows)
            unit = torch.nn.functional.normalize(rows, dim=1, eps=1e-30)
            cosines = unit @ unit.T
            trace = cosines.diagonal().sum()  # less than the count if some rows are zero
            step.add_cost(24, rows.numel() * count // 8)
            rank = trace.square() / cosines.square().sum().clamp_(min=1)
            step.record(name, rank, signal=EMBEDDING_RANK)
            if by_angle:  # a distance ignores a common offset, which makes every cosine 1
                similarity = (cosines.sum() - trace) / (count * (count - 1))
                step.record(name, similarity, signal=EMBEDDING_SIMILARITY)


def _compared(roots: list[Node]) -> Iterator[tuple[Mark, bool]]:
    """Yield the outputs that the loss compares with others, and whether it does so by angle."""
    summed: set[Node] = set()
    for node in walk(roots, _MAX_NODES, lambda node: not _is_embedding(node)):
        kind = builtin_op(node)
        if kind == "Sum":
            summed.update(operands(node))
        if kind not in _MATRICES | _PAIRS or (kind == "Mul" and node not in summed):
            continue
        edges = [edge for edge in node.next_functions if edge[0] is not None]
        paths = [list(walk([one], _MAX_NODES_ON_THE_WAY, _leads_on)) for one, _ in edges]
        sides = [[m for one in path if (m := marked_outputs.find(_KEY, one))] for path in paths]
        is_unit = any(map(_normalizes, paths[0]))
        if len(edges) == 2:
            is_comparison = all(sides) and (kind in _MATRICES or edges[0] != edges[1])
        else:  # the other side is detached, as is a one-hot mask, so look for unit length
            is_comparison = is_unit
        if is_comparison:
            by_angle = is_unit or kind in ("Mm", "Mul")
            yield from ((found, by_angle) for side in sides for found in side)


def _is_embedding(node: Node) -> bool:
    """Return whether the search ends here. An output that compares others is no embedding."""
    is_marked = marked_outputs.find(_KEY, node) is not None
    return is_marked and builtin_op(node) not in _MATRICES | {"Mul", "Div"}


def _leads_on(node: Node) -> bool:
    if marked_outputs.find(_KEY, node) is not None:
        return False
    is_scaled = builtin_op(node) == "Mul" and len(operands(node)) == 1
    return is_scaled or builtin_op(node) in _ON_THE_WAY


def _normalizes(node: Node) -> bool:
    """Return whether the node divides by a norm."""
    divisor = node.next_functions[-1][0] if builtin_op(node) == "Div" else None
    below = walk([] if divisor is None else [divisor], 5)
    return any(builtin_op(one) in ("LinalgVectorNorm", "Norm", "Sqrt") for one in below)
