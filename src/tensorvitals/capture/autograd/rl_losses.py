"""Recognizes the losses of reinforcement learning at the top of an autograd graph."""

import math

from torch import Tensor

from tensorvitals.capture.autograd.loss_terms import NEAR_THE_LOSS
from tensorvitals.capture.autograd.saved_values import constant_factor, saved
from tensorvitals.capture.autograd.walk import (
    RESHAPING,
    Node,
    builtin_op,
    operands,
    source_of,
    walk,
)
from tensorvitals.torch_internals import result_shape
from tensorvitals.torch_internals.saved import saved_setting

_LINEAR = RESHAPING | {"Add", "Cat", "Div", "Mean", "Mul", "Neg", "Stack", "Sub", "Sum"}
_ABOVE_A_TERM = _LINEAR | {"MaskedSelect", "Max", "Maximum", "Min", "Minimum", "Where"}
_ABOVE_A_LOG = _LINEAR | {"Exp", "Gather", "Where"}
_LOGS = {"BinaryCrossEntropyWithLogits", "Log", "LogSoftmax", "Logsumexp", "NllLoss"}
_REGRESSIONS = {"HuberLoss", "MseLoss", "SmoothL1Loss"}
_MAX_NODES = 4096  # REINFORCE has a term for each step of an episode
_MAX_PRODUCTS = 16
_NEAR_A_PRODUCT = 16  # nodes


def products(roots: list[Node]) -> list[Node]:
    """Return some of the loss's products with a constant, spread evenly over them."""
    above = walk(roots, _MAX_NODES, lambda node: builtin_op(node) in _ABOVE_A_TERM)
    found = [node for node in above if builtin_op(node) == "Mul" and len(operands(node)) == 1]
    return found[:: math.ceil(len(found) / _MAX_PRODUCTS) or 1]


def is_clipped_ratio(product: Node) -> bool:
    """Detect PPO's `clamp(exp(log_prob - old)) * advantage`."""
    clamp = source_of(operands(product)[0])
    ratio = source_of(operands(clamp)[0]) if builtin_op(clamp) == "Clamp" else None
    is_weighted = (factor := constant_factor(product)) is not None and factor.dim() > 0
    return builtin_op(ratio) == "Exp" and is_weighted


def log_prob_weight(product: Node) -> Tensor | None:
    """Return the constant factor of a product whose other factor is a log-probability."""
    below = walk(operands(product), _NEAR_A_PRODUCT, lambda node: builtin_op(node) in _ABOVE_A_LOG)
    return constant_factor(product) if any(map(_is_log, below)) else None


def _is_log(node: Node) -> bool:
    """A Gaussian's log-probability has a square. Other powers may normalize an embedding."""
    if builtin_op(node) == "Pow":
        return bool(node.name() == "PowBackward0" and saved_setting(node, "exponent") == 2)
    return builtin_op(node) in _LOGS


def regressions(roots: list[Node]) -> list[Node]:
    """Return the loss's terms that fit a prediction to a constant target."""
    found = []
    for node in walk(roots, NEAR_THE_LOSS, lambda node: builtin_op(node) in _ABOVE_A_TERM):
        if builtin_op(node) == "Pow" and builtin_op(operands(node)[0]) == "Sub":
            node = operands(node)[0]
        elif builtin_op(node) not in _REGRESSIONS:
            continue
        if len(operands(node)) == 1:
            found.append(node)
    return found


def fits_chosen_actions(regression: Node) -> bool:
    """Detect `q.gather(1, actions)` or `q[rows, actions]`, which take one value from each row."""
    chosen = source_of(operands(regression)[0], RESHAPING - {"Index"})
    if builtin_op(chosen) not in ("Gather", "Index"):
        return False
    before = result_shape(*chosen.next_functions[0]) or ()
    after = result_shape(chosen) or ()
    return len(before) == 2 and before[1] > 1 and after in ((before[0],), (before[0], 1))


def scalar_targets(regression: Node) -> Tensor | None:
    """Return the targets, if they were saved and are one number for each sample."""
    is_first = regression.next_functions[0][0] is not None
    targets = saved(regression, "target" if is_first else "self")
    is_column = targets is not None and targets.dim() > 0 and targets.numel() == len(targets)
    return targets if is_column else None
