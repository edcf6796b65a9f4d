"""Finds out whether a loss was divided for gradient accumulation, from the top of its graph."""

import math
from collections.abc import Sequence
from itertools import accumulate
from operator import mul
from typing import NamedTuple

from torch import Tensor

from tensorvitals.capture.autograd.loss_terms import is_scalar
from tensorvitals.capture.autograd.walk import RESHAPING, Node, builtin_op, first_operand, source_of
from tensorvitals.capture.backends import Backend, Number
from tensorvitals.torch_internals import result_shape, unobserved
from tensorvitals.torch_internals.saved import saved_setting, saved_tensor

_MAX_NODES = 10
_PASSING = RESHAPING | {"Add", "Sub", "Neg", "Mean", "Sum"}
_SQUARES = {"MseLoss", "Pow"}
_ELEMENTWISE_LOSSES = {
    *("BinaryCrossEntropy", "BinaryCrossEntropyWithLogits", "HuberLoss", "MseLoss", "SmoothL1Loss")
}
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

    def is_own_mean(self) -> bool:
        """Return whether a sum is divided by its number of terms, or by its batch size."""
        counts = [self.shape[0], math.prod(self.shape)] if self.shape else [self.labels]
        return any(count is not None and float(count) == float(self.constant) for count in counts)

    def may_be_own_count(self) -> bool:
        """Return whether the division may make the mean of this micro-batch alone."""
        divisor = float(self.constant)
        if self.labels is not None:
            return divisor <= float(self.labels)
        if self.shape and divisor:
            # With a mask, every row may have the same number of terms. Rows may be flattened.
            rows = self.shape[0]
            return not rows % divisor or (divisor <= math.prod(self.shape) and not divisor % rows)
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
            number = _number(constant, backend)
            is_half = name == "Mul" and isinstance(number, float) and number == 0.5
            if not (is_half and builtin_op(source_of(operand, _PASSING)) in _SQUARES):
                scalings.append(Scaling(number, name == "Div", *summed))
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
    is_sum = name in _ELEMENTWISE_LOSSES and saved_setting(node, "reduction") == _REDUCTION_SUM
    if name == "Sum" or (is_sum and first_operand(node) is not None):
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
        # The places and values of weights that were seen to be part of the loss itself.
        self._own_weights: set[tuple[int, float]] = set()

    def factor(self, backwards: Sequence[Sequence[Scaling]]) -> float:
        """Return the factor for one update's losses, given the scalings of each."""
        count = len(backwards)
        weights = [_candidate_weights(scalings) for scalings in backwards]
        if count == 1 and not self._micro_batches and weights[0]:
            self._own_weights = set(enumerate(weights[0]))
        is_divided = False
        for place, same in enumerate(zip(*weights, strict=False)) if count > 1 else ():
            if math.isclose(sum(same), 1, rel_tol=1e-4):
                is_divided |= (place, same[0]) not in self._own_weights
            elif sum(same) > 1 and len(set(same)) == 1:  # it could match a shorter update
                self._own_weights.add((place, same[0]))
        if is_divided:
            self._micro_batches = count
            return count
        if self.is_known_total:
            return count
        # The last update of an epoch may have fewer micro-batches, and the same divisor.
        others = set(enumerate(weights[-1])) - self._own_weights
        if any(math.isclose(w * self._micro_batches, 1, rel_tol=1e-4) for _, w in others):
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
        divisor = float(found[0].constant)
        labels = sum(float(one.labels) for one in found if one.labels is not None)
        # A temperature or a unit is no count.
        is_count = divisor >= labels if labels else divisor.is_integer() and divisor > len(found)
        is_shared = is_count and not all(one.may_be_own_count() for one in found)
        return bool(self._is_total) or is_shared


def _candidate_weights(scalings: Sequence[Scaling]) -> list[float]:
    """Return each constant, and the products from the root down, as in `loss * size / total`."""
    weights = [scaling.weight() for scaling in scalings if not scaling.is_own_mean()]
    return [one for pair in zip(weights, accumulate(weights, mul), strict=True) for one in pair]
