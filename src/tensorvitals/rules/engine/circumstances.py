"""What the record says about the rate, loads and the loss's weights, to explain a symptom."""

import math
from collections import deque
from typing import NamedTuple

from tensorvitals.core.checks import CHECK
from tensorvitals.core.records import LOSS_WEIGHT, Fact

_RECENT_STEPS = 10
_HIGHEST_ANNEALED = 10  # a term is faded in from a weight under 1, and seldom to one above this


class Explanation(NamedTuple):
    """A sentence for the finding's message, the advice, and whether the script means it."""

    evidence: str
    advice: str
    is_intended: bool = False


class WeightRise(NamedTuple):
    """Two values of a weight in the loss."""

    before: float
    after: float

    @property
    def factor(self) -> float:
        return self.after / self.before if self.before else math.inf if self.after else 1.0


class Circumstances:
    """Follows the jumps of the learning rate, the loads, the loss's weights, and the checks."""

    def __init__(self) -> None:
        self.checked: set[str] = set()  # kinds
        self._events: deque[Fact] = deque(maxlen=256)
        self._loss_weights: list[Fact] = []  # capture limits their number

    def notice(self, fact: Fact) -> None:
        if fact.kind == "rate_jump" or (fact.kind == "state_loaded" and fact.data["mid_run"]):
            self._events.append(fact)
        elif fact.kind == LOSS_WEIGHT:
            self._loss_weights.append(fact)
        elif fact.kind == CHECK and fact.data["applies"]:
            self.checked.add(fact.data["kind"])

    def loss_weight_rise(self, first: float, last: float) -> WeightRise:
        """Return the largest rise of a weight in the loss over these steps."""
        rises: dict[str, WeightRise] = {}
        for fact in self._loss_weights:
            if first <= fact.step <= last:
                earlier = rises.get(fact.data["term"])
                before = fact.data["from"] if earlier is None else earlier.before
                rises[fact.data["term"]] = WeightRise(before, fact.data["to"])
        return max([WeightRise(1, 1), *rises.values()], key=lambda rise: rise.factor)

    def before(self, step: int) -> Explanation | None:
        """Return what happened that can explain a change at `step`."""
        # A step's loss comes before its update, but after a load.
        jumps = [fact for fact in self._events if fact.kind == "rate_jump" and fact.step < step]
        loads = [fact for fact in self._events if fact.kind != "rate_jump" and fact.step <= step]
        if jumps and jumps[-1].data["to"] < 0:
            return Explanation(
                f"The learning rate turned negative at step {jumps[-1].step}.",
                "make the schedule as long as the run, or clamp it at 0.",
            )
        if jumps and step - jumps[-1].step <= _RECENT_STEPS:
            jump = jumps[-1]
            return Explanation(
                f"At step {jump.step} the learning rate jumped from {jump.data['from']:.3g} to "
                f"{jump.data['to']:.3g}.",
                "check the schedule at that step. If the jump is meant, make it smaller or warm "
                "up to it.",
            )
        if (rise := self.loss_weight_rise(step - _RECENT_STEPS, step)).factor >= 2:
            return Explanation(
                f"A weight in the loss had just gone from {rise.before:.3g} to {rise.after:.3g}.",
                "check that weight's schedule. If it is meant, raise it more slowly.",
                is_intended=rise.before < 1 and rise.after <= _HIGHEST_ANNEALED,
            )
        # Loads that recur, as into a target network, explain no single step.
        if loads and step - loads[-1].step <= _RECENT_STEPS and len(loads) <= 3:
            what = "Weights were" if loads[-1].data["modules"] else "The optimizer's state was"
            return Explanation(
                f"{what} loaded just before step {loads[-1].step}.",
                "check that the right checkpoint was loaded, with the state of the optimizer and "
                "the scheduler.",
            )
        return None
