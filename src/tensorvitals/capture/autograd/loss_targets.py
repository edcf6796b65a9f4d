"""Finds losses whose saved targets show a misuse, such as 0 and 1 where -1 and 1 are expected."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tensorvitals.capture.autograd.saved_values import constant_factor, saved, some_rows
from tensorvitals.capture.autograd.walk import Node, builtin_op, first_operand, operands, source_of
from tensorvitals.torch_internals import result_shape
from tensorvitals.torch_internals.saved import saved_setting

_NOT_LOGARITHMS = frozenset({"Addmm", "Convolution", "Mm", "Sigmoid", "Softmax"})
_SUM_TOLERANCE = 0.05
_MIN_TARGETS = 4
_MAX_DROPOUT_SCALE = 2.6
# The problem, by a loss's op and the op before a dropout.
_SQUASHED_TWICE = {
    ("LogSoftmax", "Softmax"): "softmax_twice",
    ("LogSoftmax", "Sigmoid"): "sigmoid_then_softmax",
    ("BinaryCrossEntropyWithLogits", "Sigmoid"): "sigmoid_twice",
}


class Suspect(NamedTuple):
    """The data of a fact, which holds unless `value`, a scalar on the loss's device, is NaN."""

    data: dict[str, Any]
    value: Tensor


def suspects(nodes: list[Node]) -> Iterator[Suspect]:
    """Test the nodes near a loss. Run this under `unobserved()`."""
    is_only_softmax = sum(builtin_op(node) == "LogSoftmax" for node in nodes) == 1
    for node in nodes:
        if builtin_op(node) in ("LogSoftmax", "BinaryCrossEntropyWithLogits"):
            yield from _dropped_probabilities(node)
        if builtin_op(node) in ("Sum", "Mean"):
            yield from _divergence(first_operand(node))
        elif builtin_op(node) == "Neg" and builtin_op(total := first_operand(node)) == "Sum":
            yield from _soft_targets(first_operand(total), is_only_softmax)
        elif builtin_op(node) == "BinaryCrossEntropyWithLogits":
            yield from _binary_targets(node)
        elif builtin_op(node) == "SoftMarginLoss":
            yield from _signs(saved(node, "target"), "soft_margin_loss")
        elif (
            builtin_op(node) in ("Clamp", "ClampMin", "Relu")
            and builtin_op(gap := first_operand(node)) == "Rsub"
        ):
            if builtin_op(product := first_operand(gap)) == "Mul":
                yield from _signs(constant_factor(product), "a hinge loss")
        elif builtin_op(node) == "Add" and list(map(builtin_op, operands(node))) == [
            "Where",
            "Where",
        ]:
            yield from _embedding_targets(*operands(node))


def _suspect(problem: str, is_wrong: Tensor, value: Tensor, **data: Any) -> Suspect:
    return Suspect({"problem": problem, **data}, value.float().where(is_wrong, torch.nan))


def _sums_to_one(rows: Tensor) -> Tensor:
    """Return whether each row is a distribution or masked out, and not all are masked."""
    sums = rows.sum(1)
    return (
        (((sums - 1).abs() < _SUM_TOLERANCE) | (sums == 0)).all() & (rows >= 0).all() & sums.any()
    )


def _dropped_probabilities(node: Node) -> Iterator[Suspect]:
    """On the CPU dropout has no node of its own. It multiplies by 0 or by 1 / (1 - p)."""
    if builtin_op(product := source_of(first_operand(node))) != "Mul":
        return
    source = builtin_op(source_of(first_operand(product)))
    problem = _SQUASHED_TWICE.get((builtin_op(node), source))
    if problem and (mask := constant_factor(product)) is not None and mask.dim():
        rows = some_rows(mask, -1)
        scale = rows.max()
        is_dropout = ((rows == 0) | (rows == scale)).all() & (rows == 0).any()
        is_wrong = is_dropout & (scale > 1) & (scale < _MAX_DROPOUT_SCALE)
        yield _suspect(problem, is_wrong, scale, source=source)


def _divergence(node: Node) -> Iterator[Suspect]:
    """kl_div has no node of its own. It is `xlogy(t, t) - t * x`, or `exp(t) * (t - x)`."""
    if {builtin_op(node), builtin_op(inner := _subtrahend_or_factor(node))} != {"Sub", "Mul"}:
        return
    product, difference = (node, inner) if builtin_op(node) == "Mul" else (inner, node)
    scores = _subtrahend_or_factor(inner)
    source = builtin_op(source_of(scores))
    target = saved(product, "self")
    is_constant = builtin_op(first_operand(difference)) in ("NoneType", "Xlogy")
    if not is_constant or target is None or target.dim() < 2:
        return
    if builtin_op(scores) == "LogSoftmax" and tuple(target.shape) == result_shape(scores):
        yield from _divergence_targets(target, saved_setting(scores, "dim") % target.dim())
    elif source in _NOT_LOGARITHMS:
        fits = [_sums_to_one(some_rows(target, dim)) for dim in {1, target.dim() - 1}]
        # With one-hot targets it is the absolute error, or the false negatives of a Tversky loss.
        rows = some_rows(target, target.dim() - 1)
        is_wrong = torch.stack(fits).any() & ((rows > 0) & (rows < 1)).any()
        yield _suspect("kl_without_log", is_wrong, is_wrong, source=source)


def _divergence_targets(target: Tensor, dim: int) -> Iterator[Suspect]:
    """`target` is the factor of the loss: what kl_div takes for the target's probabilities."""
    rows = some_rows(target, dim)
    is_wrong = ~_sums_to_one(rows)
    is_exponentiated = is_wrong & _sums_to_one(rows.log())
    yield _suspect("kl_log_target", is_exponentiated, is_wrong)
    is_wrong_sum = is_wrong & ~is_exponentiated & (rows >= 0).all()
    if dim != (last := target.dim() - 1):
        across = some_rows(target, last)
        is_other = is_wrong & _sums_to_one(across) & across.sum(1).all()
        yield _suspect("kl_dim", is_other, is_other, dim=dim, other=last)
        is_wrong_sum = is_wrong_sum & ~is_other
    is_wrong_sum = is_wrong_sum & (rows.count_nonzero(1) > 1).any()
    yield _suspect("kl_targets_sum", is_wrong_sum, _worst_sum(rows))


def _worst_sum(rows: Tensor) -> Tensor:
    """Return the sum that is furthest from 1, among the rows that are not masked out."""
    sums = rows.sum(1)
    return sums.gather(0, ((sums - 1).abs() * (sums != 0)).argmax()[None])[0]


def _subtrahend_or_factor(node: Node) -> Node:
    is_binary = builtin_op(node) in ("Sub", "Mul") and len(node.next_functions) == 2
    return node.next_functions[1][0] if is_binary else None


def _soft_targets(product: Node, is_only_softmax: bool) -> Iterator[Suspect]:
    """cross_entropy with probabilities for targets is `-(log_softmax(x) * t).sum()`."""
    if (
        builtin_op(product) != "Mul"
        or builtin_op(softmax := first_operand(product)) != "LogSoftmax"
    ):
        return
    target = constant_factor(product)
    if target is None or not target.dim() or tuple(target.shape) != result_shape(softmax):
        return
    dim = saved_setting(softmax, "dim") % target.dim()
    if target.shape[dim] == 1:
        return
    rows = some_rows(target, dim)
    sums = rows.sum(1)
    worst = _worst_sum(rows)
    is_wrong = ~_sums_to_one(rows) & sums.any()
    last = target.dim() - 1
    if is_only_softmax and last:
        other = last if dim != last else 1 if last > 1 else 0
        across = some_rows(target, other)
        is_other = is_wrong & _sums_to_one(across) & across.sum(1).all()
        yield _suspect("soft_targets_dim", is_other, worst, dim=dim, other=other)
        is_wrong = is_wrong & ~is_other
    # One value in a row is a weighted label, as in a policy gradient.
    is_wrong = is_wrong & (rows.count_nonzero(1) > 1).any()
    are_scores = (rows != 0).all() & (rows < 0).any() & bool(last)
    # Advantages that are weighted by the policy sum to 0, in a gradient over all actions.
    are_scores = are_scores & (sums.abs() > 0.01 * rows.abs().sum(1)).any()
    yield _suspect("soft_targets_negative", is_wrong & are_scores, rows.min())
    yield _suspect("soft_targets_sum", is_wrong & (rows >= 0).all(), worst)


def _binary_targets(node: Node) -> Iterator[Suspect]:
    # Targets such as -1 may mark what a weight, or a mask after the loss, leaves out.
    target = saved(node, "target")
    if target is not None and saved_setting(node, "reduction") and saved(node, "weight") is None:
        low, high = target.aminmax()
        is_low = low < -0.5
        yield _suspect("binary_targets", is_low | (high > 1.5), low.where(is_low, high))


def _signs(target: Tensor | None, loss: str) -> Iterator[Suspect]:
    if target is not None and target.numel() >= _MIN_TARGETS and target.dtype != torch.bool:
        is_zero = target == 0
        is_wrong = (is_zero | (target == 1)).all() & is_zero.any() & ~is_zero.all()
        yield _suspect("zero_for_minus_one", is_wrong, is_zero.float().mean(), loss=loss)


def _embedding_targets(first: Node, second: Node) -> Iterator[Suspect]:
    """These losses add two `where`s, of which a target of -1 or 1 selects exactly one."""
    one = saved(first, "condition")
    other = saved(second, "condition")
    if one is None or other is None or one.shape != other.shape or one.numel() < _MIN_TARGETS:
        return
    branches = builtin_op(first_operand(first)), builtin_op(first_operand(second))
    if branches[0] == "ClampMin":  # on `target != 1`, and on `target != -1`
        is_wrong = other.all() & one.any() & ~one.all()
        share = one.float().mean()
        yield _suspect("zero_for_minus_one", is_wrong, share, loss="hinge_embedding_loss")
    elif branches == ("Sub", "ClampMin"):  # on `target == 1`, and on `target == -1`
        is_wrong = ~other.any() & one.any() & ~one.all()
        share = 1 - one.float().mean()
        yield _suspect("zero_for_minus_one", is_wrong, share, loss="cosine_embedding_loss")
