"""What the record says about the rate and about loads, for advice that fits a symptom."""

from collections import deque
from typing import NamedTuple

from tensorvitals.core.checks import CHECK
from tensorvitals.core.records import Fact

_RECENT_STEPS = 10


class Explanation(NamedTuple):
    """A sentence for the finding's message, and the advice that follows from it."""

    evidence: str
    advice: str


class Circumstances:
    """Follows the jumps of the learning rate, the loads, and the checks that were made."""

    def __init__(self) -> None:
        self.checked: set[str] = set()  # kinds
        self._events: deque[Fact] = deque(maxlen=256)

    def notice(self, fact: Fact) -> None:
        if fact.kind == "rate_jump" or (fact.kind == "state_loaded" and fact.data["mid_run"]):
            self._events.append(fact)
        elif fact.kind == CHECK and fact.data["applies"]:
            self.checked.add(fact.data["kind"])

    def before(self, step: int) -> Explanation | None:
        """Return what happened to the rate or the weights that can explain a change at `step`."""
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
        # Loads that recur, as into a target network, explain no single step.
        if loads and step - loads[-1].step <= _RECENT_STEPS and len(loads) <= 3:
            what = "Weights were" if loads[-1].data["modules"] else "The optimizer's state was"
            return Explanation(
                f"{what} loaded just before step {loads[-1].step}.",
                "check that the right checkpoint was loaded, with the state of the optimizer and "
                "the scheduler.",
            )
        return None
