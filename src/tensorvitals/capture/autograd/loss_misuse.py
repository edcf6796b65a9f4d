"""Finds misused loss functions, such as a double softmax, in the autograd graph of the loss."""

import math
from collections.abc import Iterator
from typing import Any

from tensorvitals.capture.autograd.class_axis import origin_of
from tensorvitals.capture.autograd.loss_terms import NEAR_THE_LOSS
from tensorvitals.capture.autograd.walk import (
    RESHAPING,
    Node,
    builtin_op,
    first_operand,
    operands,
    source_of,
    walk,
)
from tensorvitals.torch_internals import result_shape
from tensorvitals.torch_internals.saved import saved_setting

Misuse = dict[str, Any]

_LAYERS = ("Addmm", "Convolution", "Mm")
_NOT_LOGARITHMS = (*_LAYERS, "Gelu", "Relu", "Sigmoid", "Softmax", "Tanh")
_NLL_LOSSES = ("NllLoss", "NllLoss2D")
_CTC_LOSSES = ("CtcLoss", "CudnnCtcLoss")
# For each op, the ops that should not produce its operand, with the name of that problem.
_WRONG_SOURCES = {
    "LogSoftmax": {"Softmax": "softmax_twice", "Sigmoid": "sigmoid_then_softmax"},
    "Logsumexp": {"Softmax": "softmax_twice"},
    "BinaryCrossEntropyWithLogits": {
        **dict.fromkeys(("Sigmoid", "Softmax"), "sigmoid_twice"),
        "Relu": "never_negative",
    },
    "LogSigmoid": {"Sigmoid": "sigmoid_twice"},
    "SoftMarginLoss": dict.fromkeys(("Relu", "Sigmoid", "Softmax"), "never_negative"),
    **dict.fromkeys(
        _NLL_LOSSES,
        dict.fromkeys(_NOT_LOGARITHMS, "nll_without_log") | {"Softmax": "nll_of_probabilities"},
    ),
    **dict.fromkeys(_CTC_LOSSES, dict.fromkeys(_NOT_LOGARITHMS, "ctc_without_log")),
}
_PAIRED_LOSSES = frozenset({"MseLoss", "SmoothL1Loss", "HuberLoss"})
# A loss made only of these ops treats all pairs alike, which a deliberate pairwise loss does not.
# A logarithm is left out, since Cox's partial likelihood takes that of a sum over pairs.
_PLAIN = _PAIRED_LOSSES | {
    *("Abs", "Add", "Clamp", "Div", "Mean", "Minimum", "Mul", "Neg", "Pow", "Rsub"),
    *("Sqrt", "Sub", "Sum", "ToCopy", "Where"),
}
_AROUND_PAIRS = _PLAIN | RESHAPING | {"MaskedFill", "MaskedSelect", "Tril", "Triu"}


def misuses(roots: list[Node]) -> Iterator[Misuse]:
    nodes = list(walk(roots, NEAR_THE_LOSS))
    names = list(map(builtin_op, nodes))
    for node, name in zip(nodes, names, strict=True):
        # `logsumexp(x) + nll_loss(x)` is cross-entropy.
        if name in _WRONG_SOURCES and not (name in _NLL_LOSSES and "Logsumexp" in names):
            source = builtin_op(_source(node))
            if (problem := _WRONG_SOURCES[name].get(source)) and not _is_pooling(node):
                yield {"problem": problem, "source": source}
        if name in (*_NLL_LOSSES, *_CTC_LOSSES):
            yield from _wrong_axis(node, names.count("LogSoftmax") <= 1)
        elif name == "BinaryCrossEntropy":
            yield from _not_probabilities(node)
        elif name == "Sub":
            yield from _rate_for_log_rate(node)
        elif name == "Neg" and builtin_op(total := first_operand(node)) == "Sum":
            # Cross-entropy with probabilities for targets.
            product = first_operand(total)
            if (
                builtin_op(product) == "Mul"
                and builtin_op(softmax := first_operand(product)) == "LogSoftmax"
            ):
                yield from _one_class(softmax)
                yield from _scrambled(softmax)
    for node in walk(roots, NEAR_THE_LOSS, lambda node: builtin_op(node) in _PLAIN):
        if (shapes := _crossing(node)) and not _is_paired_with_itself(node, roots):
            yield {"problem": "broadcast", "operand": list(shapes[0]), "result": list(shapes[1])}


def _source(node: Node) -> Node:
    """Return the op behind the first operand. Probabilities may be averaged or clamped."""
    source = source_of(first_operand(node), RESHAPING | {"Mean", "NativeDropout"})
    return _probabilities_behind(source) or source


def _probabilities_behind(node: Node) -> Node | None:
    """Return the softmax or sigmoid behind a clamp, an epsilon or an ensemble's mean."""
    if builtin_op(node) in ("Clamp", "ClampMin"):
        source = source_of(first_operand(node))
        return source if builtin_op(source) in ("Sigmoid", "Softmax") else None
    if builtin_op(node) == "Div" and list(map(builtin_op, operands(node))) == ["Add"]:
        node = operands(node)[0]
        if len(operands(node)) < 2:
            return None  # a temperature
    if builtin_op(node) not in ("Add", "Stack"):
        return None
    parts = [source_of(part) for part in operands(node)]
    return parts[0] if set(map(builtin_op, parts)) == {"Softmax"} else None


def _is_pooling(node: Node) -> bool:
    """Detect a logsumexp of probabilities over positions, and not over the classes."""
    if builtin_op(node) != "Logsumexp":
        return False
    softmax = _source(node)
    given = result_shape(*node.next_functions[0])
    made = result_shape(softmax)
    if not (given and made):
        return False
    dims = [dim % len(given) for dim in saved_setting(node, "dim")]
    return bool(math.prod(given[dim] for dim in dims) != made[saved_setting(softmax, "dim")])


def _is_layer(node: Node) -> bool:
    """Return whether the node applies a trainable weight, unlike a product of activations."""
    if builtin_op(node) not in _LAYERS:
        return False
    weight, _ = node.next_functions[2 if builtin_op(node) == "Addmm" else 1]
    return builtin_op(source_of(weight)) == "AccumulateGrad"


def _wrong_axis(loss: Node, is_only_softmax: bool) -> Iterator[Misuse]:
    """Compare the axis that a loss takes for the classes with the one that was normalized."""
    given = result_shape(*loss.next_functions[0]) if operands(loss) else None
    if not given:
        return
    axis = len(given) - 1 if builtin_op(loss) in _CTC_LOSSES else min(1, len(given) - 1)
    softmax = source_of(first_operand(loss), RESHAPING | {"Log"})
    if builtin_op(softmax) not in ("LogSoftmax", "Softmax"):
        return
    if given[axis] == 1:
        yield from _one_class(softmax)
        return
    origin = origin_of(first_operand(loss), given, axis)
    if origin is None or origin.node is not softmax:
        return
    dim = saved_setting(softmax, "dim") % len(origin.shape)
    if origin.axis == dim:
        yield from _scrambled(softmax)
    elif origin.axis is None:
        if origin.shape[dim] == given[axis]:
            yield {"problem": "scrambled", "before": list(origin.shape), "after": list(given)}
    # A contrastive loss normalizes its matrix of similarities along each axis in turn.
    elif is_only_softmax and origin.shape[dim] != given[axis]:
        shape = list(origin.shape)
        yield {"problem": "softmax_dim", "dim": dim, "other": origin.axis, "shape": shape}


def _one_class(softmax: Node) -> Iterator[Misuse]:
    shape = result_shape(softmax)
    # A contrastive loss has a single class in a last batch of one sample.
    if shape and shape[saved_setting(softmax, "dim")] == 1 and math.prod(shape) > 1:
        yield {"problem": "one_class", "shape": list(shape)}


def _scrambled(softmax: Node) -> Iterator[Misuse]:
    """Detect a `view` in place of a `permute` between the last layer and the softmax."""
    if not (shape := result_shape(softmax)):
        return
    dim = saved_setting(softmax, "dim") % len(shape)
    origin = origin_of(first_operand(softmax), shape, dim)
    if origin is None or origin.axis is not None or not _is_layer(origin.node):
        return
    if origin.shape[1:2] == (shape[dim],):  # the layer's features
        yield {"problem": "scrambled", "before": list(origin.shape), "after": list(shape)}


def _not_probabilities(loss: Node) -> Iterator[Misuse]:
    source = _source(loss)
    if builtin_op(source) == "Softmax":
        yield from _one_class(source)
    elif builtin_op(source) == "Sigmoid":
        before = builtin_op(source_of(first_operand(source)))
        if before in ("Sigmoid", "Softmax", "Relu"):
            yield {"problem": "never_negative", "source": before}
    else:
        layer = source_of(source, RESHAPING | {"Clamp", "Relu", "Tanh"})
        if _is_layer(layer) and builtin_op(layer) != "Mm":  # which may mix probabilities
            yield {"problem": "bce_without_sigmoid", "source": builtin_op(layer)}


def _rate_for_log_rate(node: Node) -> Iterator[Misuse]:
    """poisson_nll_loss has no node of its own. It is `exp(x) - target * x`."""
    parts = operands(node)
    if list(map(builtin_op, parts)) == ["Exp", "Mul"] and operands(parts[0]) == operands(parts[1]):
        source = builtin_op(source_of(first_operand(parts[0])))
        if source in ("Exp", "Softplus"):
            yield {"problem": "poisson_rate", "source": source}


def _crossing(node: Node) -> tuple[tuple[int, ...], tuple[int, ...]] | None:
    """Return the shapes before and after, if the node broadcasts samples against each other."""
    if builtin_op(node) in _PAIRED_LOSSES or (
        builtin_op(node) == "Sub" and _is_of_expansions(node)
    ):
        # torch's own losses expand both operands first.
        crossings = (_expansion(child) for child in operands(node) if builtin_op(child) == "Expand")
        return next(filter(None, crossings), None)
    if builtin_op(node) not in ("Sub", "Mul") or len(operands(node)) != 1:
        return None  # with predictions on both sides it is a ranking loss
    if builtin_op(operands(node)[0]) == "Unsqueeze":
        return None  # the new axis is deliberate
    shapes = _expansion(node)
    return shapes if shapes and (builtin_op(node) == "Sub" or len(shapes[1]) == 2) else None


def _is_paired_with_itself(crossing: Node, roots: list[Node]) -> bool:
    """Return whether the loss also crosses these predictions with predictions, as CRPS does."""
    predictions = set(map(source_of, operands(crossing)))
    return any(
        _pairs_predictions(node) and not predictions.isdisjoint(map(source_of, operands(node)))
        for node in walk(roots, NEAR_THE_LOSS, lambda node: builtin_op(node) in _AROUND_PAIRS)
    )


def _pairs_predictions(node: Node) -> bool:
    name = builtin_op(node)
    parts = operands(node)
    if name in ("Cdist", "EuclideanDist", "Pdist"):
        return name == "Pdist" or len(parts) == 2
    # A difference may be of two draws. A product of two outputs may be a second accident.
    if len(parts) != 2 or not (name == "Sub" or (name == "Mul" and _have_one_source(parts))):
        return False
    size = math.prod(result_shape(node) or ())
    shapes = (result_shape(source_of(part, frozenset({"Expand"}))) for part in parts)
    return all(shape and math.prod(shape) < size for shape in shapes)


def _have_one_source(nodes: list[Node]) -> bool:
    return len(set(map(source_of, nodes))) == 1


def _is_of_expansions(node: Node) -> bool:
    return [builtin_op(child) for child in operands(node)] == ["Expand"]


def _expansion(node: Node) -> tuple[tuple[int, ...], tuple[int, ...]] | None:
    child, index = next(edge for edge in node.next_functions if edge[0] is not None)
    if builtin_op(child) == "AccumulateGrad":
        return None  # a parameter has no samples
    before = result_shape(child, index)
    after = result_shape(node)
    if before is None or after is None or len(after) < 2 or not after[0] == after[1] > 1:
        return None
    is_crossed = before in (after[1:], (after[0], 1, *after[2:])) and math.prod(before) > 0
    return (before, after) if is_crossed else None
