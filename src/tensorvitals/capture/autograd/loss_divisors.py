"""Finds out whether a loss was divided for gradient accumulation, from the top of its graph."""

import math
from collections.abc import Sequence
from itertools import accumulate
from operator import mul
from typing import NamedTuple

from torch import Tensor

from tensorvitals.capture.autograd.loss_terms import is_scalar
from tensorvitals.capture.autograd.walk import RESHAPING, Node, builtin_op, first_operand
from tensorvitals.capture.backends import Backend, Number
from tensorvitals.torch_internals import result_shape, unobserved
from tensorvitals.torch_internals.saved import saved_setting, saved_tensor

_MAX_NODES = 10
_PASSING = RESHAPING | {"Add", "Sub", "Neg", "Mean", "Sum"}
_REDUCTION_SUM = 2


class Scaling(NamedTuple):
    """A division or a multiplication of the loss by a constant."""

    constant: Number
    is_division: bool
    # If a sum is divided: the labels that it adds up, or else the shape of what it adds up.
    labels: Number | None = None
    shape: tuple[int, ...] | None = None

    def weight(self) -> float:
        constant = float(self.constant)
        return 1 / constant if self.is_division and constant else constant

    def may_be_own_count(self) -> bool:
        """Return whether the division may make the mean of this micro-batch alone."""
        divisor = float(self.constant)
        if self.labels is not None:
            return divisor <= float(self.labels)
        if self.shape:  # with a mask, every row may have the same number of terms
            return divisor <= math.prod(self.shape) and not divisor % self.shape[0]
        return True


def find_scalings(node: Node, backend: Backend) -> list[Scaling]:
    """Return the constant factors of the loss's first term, outermost first."""
    scalings = []
    for _ in range(_MAX_NODES):
        if node is None or not is_scalar(node):
            break
        name = builtin_op(node)
        if name in ("Div", "Mul"):
            is_first = first_operand(node) is not None
            operand = node.next_functions[not is_first][0]
            is_constant = sum(child is not None for child, _ in node.next_functions) == 1
            constant = saved_tensor(node, "other" if is_first else "self")
            if constant is None or not is_constant or (name == "Div" and not is_first):
                break
            summed = _summed(operand, backend) if name == "Div" else (None, None)
            scalings.append(Scaling(_number(constant, backend), name == "Div", *summed))
            node = operand
        elif name in _PASSING:
            node = first_operand(node)
        else:
            break
    return scalings


def _number(tensor: Tensor, backend: Backend) -> Number:
    with unobserved():
        return float(tensor.item()) if tensor.is_cpu else backend.number(tensor.float(), keep=False)


def _summed(node: Node, backend: Backend) -> tuple[Number | None, tuple[int, ...] | None]:
    name = builtin_op(node)
    if name == "Sum":
        return None, result_shape(*node.next_functions[0])
    is_summed = name == "NllLoss" and saved_setting(node, "reduction") == _REDUCTION_SUM
    labels = saved_tensor(node, "total_weight") if is_summed else None
    # In 16 bits the count is rounded.
    return None if labels is None or labels.itemsize < 4 else _number(labels, backend), None


class AccumulationScale:
    """Gives the factor that undoes a division for accumulation, the same way in every update."""

    def __init__(self) -> None:
        self.is_known_total = False  # a trainer has said that it divides by the update's labels
        self._is_total: bool | None = None
        self._micro_batches = 0  # of the latest update whose losses were divided by their number
        self._own_weights: list[float] = []  # that the loss had before any accumulation

    def factor(self, backwards: Sequence[Sequence[Scaling]]) -> float:
        """Return the factor for one update's losses, given the scalings of each."""
        count = len(backwards)
        weights = [_candidate_weights(scalings) for scalings in backwards]
        if count == 1 and not self._micro_batches and weights[0]:
            self._own_weights = weights[0]
        for same in zip(*weights, strict=False) if count > 1 else ():
            if math.isclose(sum(same), 1, rel_tol=1e-4) and same[0] not in self._own_weights:
                self._micro_batches = count
                return count
        if self.is_known_total:
            return count
        # The last update of an epoch may have fewer micro-batches, and the same divisor.
        if any(math.isclose(w * self._micro_batches, 1, rel_tol=1e-4) for w in weights[-1]):
            return self._micro_batches
        if count > 1 and self._is_total is not False:
            self._is_total = self._share_a_count(backwards)
        return count if self._is_total else 1

    def _share_a_count(self, backwards: Sequence[Sequence[Scaling]]) -> bool:
        """Return whether every loss is a sum that is divided by a count for the whole update."""
        sums = [
            next((one for one in scalings if one.labels is not None or one.shape), None)
            for scalings in backwards
        ]
        found = [one for one in sums if one is not None]
        if len(found) < len(sums) or len({float(one.constant) for one in found}) > 1:
            return False
        return bool(self._is_total) or not all(one.may_be_own_count() for one in found)


def _candidate_weights(scalings: Sequence[Scaling]) -> list[float]:
    """Return each constant, and the products from the root down, as in `loss * size / total`."""
    weights = [scaling.weight() for scaling in scalings]
    return [one for pair in zip(weights, accumulate(weights, mul), strict=True) for one in pair]
