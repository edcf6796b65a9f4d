"""Finds misused loss functions, such as a double softmax, in the autograd graph of the loss."""

import math
from collections.abc import Iterator
from typing import Any

from tensorvitals.capture.autograd.walk import RESHAPING, Node, op, operands, walk
from tensorvitals.torch_internals import result_shape

_NEAR_THE_LOSS = 96  # nodes

# For each op, the ops that should not produce its operand, with the name of that problem.
_WRONG_SOURCES = {
    "LogSoftmax": {"Softmax": "softmax_twice", "Sigmoid": "sigmoid_then_softmax"},
    "Logsumexp": {"Softmax": "softmax_twice"},
    "BinaryCrossEntropyWithLogits": {"Sigmoid": "sigmoid_twice", "Softmax": "sigmoid_twice"},
    "NllLoss": dict.fromkeys(("Softmax", "Addmm", "Mm"), "nll_without_log"),
    "NllLoss2D": dict.fromkeys(("Softmax", "Convolution"), "nll_without_log"),
}
_PAIRED_LOSSES = frozenset({"MseLoss", "SmoothL1Loss", "HuberLoss"})
# A loss made only of these ops treats all pairs alike, which a deliberate pairwise loss does not.
_PLAIN = _PAIRED_LOSSES | {
    *("Abs", "Add", "Clamp", "Div", "Log", "Mean", "Minimum", "Mul", "Neg", "Pow", "Rsub"),
    *("Sqrt", "Sub", "Sum", "ToCopy", "Where"),
}


def misuses(roots: list[Node]) -> Iterator[dict[str, Any]]:
    for node in walk(roots, _NEAR_THE_LOSS):
        if sources := _WRONG_SOURCES.get(op(node)):
            source = _source(node)
            if problem := sources.get(op(source)):
                yield {"problem": problem, "source": op(source)}
    for node in walk(roots, _NEAR_THE_LOSS, lambda node: op(node) in _PLAIN):
        if shapes := _crossing(node):
            yield {"problem": "broadcast", "operand": list(shapes[0]), "result": list(shapes[1])}


def _source(node: Node) -> Node:
    """Return the op behind the first operand. A mean of probabilities is still a probability."""
    source = node.next_functions[0][0]
    while op(source) in RESHAPING or op(source) == "Mean":
        source = source.next_functions[0][0]
    return source


def _crossing(node: Node) -> tuple[tuple[int, ...], tuple[int, ...]] | None:
    """Return the shapes before and after, if the node broadcasts samples against each other."""
    if op(node) in _PAIRED_LOSSES or (op(node) == "Sub" and _is_of_expansions(node)):
        # torch's own losses expand both operands first.
        crossings = (_expansion(child) for child in operands(node) if op(child) == "Expand")
        return next(filter(None, crossings), None)
    if op(node) not in ("Sub", "Mul") or len(operands(node)) != 1:
        return None  # with predictions on both sides it is a ranking loss
    if op(operands(node)[0]) == "Unsqueeze":
        return None  # the new axis is deliberate
    shapes = _expansion(node)
    return shapes if shapes and (op(node) == "Sub" or len(shapes[1]) == 2) else None


def _is_of_expansions(node: Node) -> bool:
    return [op(child) for child in operands(node)] == ["Expand"]


def _expansion(node: Node) -> tuple[tuple[int, ...], tuple[int, ...]] | None:
    child, index = next(edge for edge in node.next_functions if edge[0] is not None)
    if op(child) == "AccumulateGrad":
        return None  # a parameter has no samples
    before = result_shape(child, index)
    after = result_shape(node)
    if before is None or after is None or len(after) < 2 or not after[0] == after[1] > 1:
        return None
    is_crossed = before in (after[1:], (after[0], 1, *after[2:])) and math.prod(before) > 0
    return (before, after) if is_crossed else None
