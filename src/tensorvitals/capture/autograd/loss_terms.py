"""Describes the form of a loss from the top of its autograd graph."""

import math
from collections.abc import Iterator

from tensorvitals.capture.autograd.walk import RESHAPING, Node, builtin_op, operands, walk
from tensorvitals.torch_internals import result_shape
from tensorvitals.torch_internals.saved import saved_setting

NEAR_THE_LOSS = 96  # nodes
_MAX_SUM_NODES = 1024
_COMBINING = RESHAPING | {"Add", "Div", "Mean", "Mul", "Neg", "Stack", "Sub", "Sum"}
_HINGES = {"ClampMin", "MultiMarginLoss", "MultilabelMarginLoss", "Relu", "Threshold"}
_AROUND_A_HINGE = _COMBINING | {"Cat", "MaskedSelect", "Max", "Pow", "Where"}
_MAX_PENALTY_NODES = 50_000
_NORMS = RESHAPING | {
    *("Abs", "AccumulateGrad", "Cat", "ForeachNorm", "LinalgVectorNorm", "Mean", "Norm", "Pow"),
    *("Sqrt", "Stack", "Sum"),
}


def is_scalar(node: Node) -> bool:
    shape = result_shape(node)
    return shape is not None and math.prod(shape) == 1


def terms(roots: list[Node]) -> list[Node]:
    """Return the nodes of the scalar losses that the objective adds up."""

    def combines(node: Node) -> bool:
        parts = operands(node)
        return builtin_op(node) in _COMBINING and all(
            builtin_op(p) == "Stack" or is_scalar(p) for p in parts
        )

    return [node for node in walk(roots, _MAX_SUM_NODES, combines) if not combines(node)]


def is_weight_penalty(roots: list[Node]) -> bool:
    """Return whether the whole loss is made of norms of weights, and so depends on no data."""
    has_matrix = False  # a temperature or a multiplier has a loss of its own
    for node in walk(roots, _MAX_PENALTY_NODES):
        name = builtin_op(node)
        is_square = name in ("Dot", "Mul") and len(operands(node)) == 2
        if not (name in _NORMS or is_square or (name in _COMBINING and is_scalar(node))):
            return False
        has_matrix |= name == "AccumulateGrad" and node.variable.dim() > 1
    return has_matrix


def has_hinge(roots: list[Node]) -> bool:
    """Return whether a term is clamped from below, and so has no gradient once it is satisfied."""
    return any(
        map(_is_hinge, walk(roots, NEAR_THE_LOSS, lambda node: builtin_op(node) in _AROUND_A_HINGE))
    )


def _is_hinge(node: Node) -> bool:
    if type(node).__name__ == "ClampBackward1":  # whose limits are numbers
        return saved_setting(node, "max") is None
    if builtin_op(node) in ("Index", "MaskedSelect", "Where") and len(operands(node)) == 1:
        # The violations of `margin - d` or of `d - other + margin` are picked by hand.
        gap = operands(node)[0]
        terms = list(map(builtin_op, operands(gap)))
        return builtin_op(gap) == "Rsub" or (builtin_op(gap), terms) == ("Add", ["Sub"])
    return builtin_op(node) in _HINGES or (
        builtin_op(node) == "Maximum" and len(operands(node)) == 1
    )


def reduces_each_row(roots: list[Node]) -> bool:
    """Return whether the losses of each sequence are reduced apart, before those of the batch."""

    def below(nodes: list[Node]) -> Iterator[Node]:
        return walk(nodes, NEAR_THE_LOSS, lambda node: builtin_op(node) in _COMBINING)

    partial = [
        node for node in below(roots) if builtin_op(node) in ("Sum", "Mean") and result_shape(node)
    ]
    return any(builtin_op(node) in ("Gather", "NllLoss", "NllLoss2D") for node in below(partial))
