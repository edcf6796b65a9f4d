"""Something to change so that a run goes faster, or fits in memory."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class Advice:
    """`gain` is the share of a step's time that it would save, where that can be told.

    It is "measured" if the change was tried, "estimated" if it comes from this run's timings, and
    "projected" if it is about a machine or a number of ranks that was not run.
    """

    kind: str
    message: str  # what was seen, in one line
    action: str  # what to do about it
    gain: float | None = None
    basis: Literal["measured", "estimated", "projected"] = "estimated"
    is_urgent: bool = False  # the run has died of it, or will

    def __post_init__(self) -> None:
        # A finding's advice follows "Try:", and here it stands alone.
        object.__setattr__(self, "action", self.action[:1].upper() + self.action[1:])


def best_first(advice: Iterable[Advice]) -> list[Advice]:
    return sorted(
        advice, key=lambda one: (not one.is_urgent, one.basis == "projected", -(one.gain or 0))
    )
