"""Follows the numbers by which a script multiplies the terms of its loss, as in KL annealing."""

import math
from collections import deque

from tensorvitals.capture.autograd.walk import Node, builtin_op, first_operand, operands, walk
from tensorvitals.capture.protocols import Sink
from tensorvitals.core.records import LOSS_WEIGHT, Fact
from tensorvitals.torch_internals import unobserved
from tensorvitals.torch_internals.saved import saved_tensor

_COMBINING = {
    *("Add", "Div", "Mean", "Mul", "Neg", "Squeeze", "Stack", "Sub", "Sum", "ToCopy", "Unsqueeze"),
    *("UnsafeView", "View"),
}
_MAX_NODES = 48
_CHANGE = 1.25  # the least factor that is reported
_NEARLY_OFF = 0.01
_FIRST_STEPS = 16  # in which a weight that follows the data shows that it does
# A schedule seldom turns. A weight that follows the data, as mixup's does, turns all the time.
_TURNS = 4
_TURN_STEPS = 64
_MAX_FACTS = 2048


class _Weight:
    """The history of one weight. Its steps count only those whose loss has it."""

    def __init__(self, value: float) -> None:
        self.value = value
        self.reported = value
        self._steps = 0
        self._was_rising: bool | None = None
        self._turns: deque[int] = deque(maxlen=_TURNS)

    def update(self, value: float) -> bool:
        """Take the next value, and return whether a schedule has moved it far from `reported`."""
        self._steps += 1
        if value != self.value:
            is_rising = value > self.value
            if self._was_rising not in (None, is_rising):
                self._turns.append(self._steps)
            self._was_rising = is_rising
            self.value = value
        follows_data = len(self._turns) == _TURNS and self._steps - self._turns[0] < _TURN_STEPS
        if follows_data or self._steps < _FIRST_STEPS:
            self.reported = value
        return max(value, self.reported) > _CHANGE * min(value, self.reported)


class LossWeights:
    """Emits `loss_weight` whenever a scheduled weight has changed by a quarter.

    Attributes:
        has_risen: Whether a rise was reported in the latest step.
        is_switched_on: Whether that was one of ten times or more, from nearly 0.
    """

    def __init__(self, sink: Sink) -> None:
        self.has_risen = False
        self.is_switched_on = False
        self._sink = sink
        self._weights: dict[tuple[int, int], _Weight] = {}  # by their number, and their place
        self._step = -1
        self._facts = 0

    def follow(self, step: int, roots: list[Node]) -> None:
        """Read the weights of a step's first loss."""
        if step == self._step:
            return
        self._step = step
        self.has_risen = False
        self.is_switched_on = False
        values = find_weights(roots)
        for place, value in enumerate(values):
            key = len(values), place
            if (weight := self._weights.get(key)) is None:
                weight = self._weights[key] = _Weight(value)
            previous = weight.value
            if weight.update(value):
                self.has_risen |= value > previous
                self.is_switched_on |= previous <= min(_NEARLY_OFF, value / 10)
                if self._facts < _MAX_FACTS:
                    self._facts += 1
                    data = {"term": f"{place + 1}/{len(values)}", "from": weight.reported}
                    self._sink.add_fact(Fact(LOSS_WEIGHT, step, data | {"to": value}))
                weight.reported = value


def find_weights(roots: list[Node]) -> list[float]:
    """Return the sizes of the constant factors at the top of a loss's graph.

    Those on a device are left out, since reading one would wait for it.
    """
    weights = []
    for node in walk(roots, _MAX_NODES, _combines):
        if builtin_op(node) == "Mul" and _combines(node):
            factor = saved_tensor(node, "self" if first_operand(node) is None else "other")
            if factor is not None and factor.numel() == 1 and factor.is_cpu:
                with unobserved():
                    weights.append(float(abs(factor.item())))
    return list(filter(math.isfinite, weights))


def _combines(node: Node) -> bool:
    """Return whether an op only adds up, reshapes or scales terms."""
    name = builtin_op(node)
    return name in _COMBINING and (name != "Mul" or len(operands(node)) == 1)
