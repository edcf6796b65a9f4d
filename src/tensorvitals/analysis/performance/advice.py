"""The type of performance advice, and its ranking."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class Advice:
    """A change that would make a run faster, or fit in memory.

    `gain` is the fraction of the step time that it would save, if known. `basis` is "measured" if
    the change was tried, "estimated" if the gain comes from this run's timings, and "projected" if
    it concerns a machine or world size that was not run.
    """

    kind: str
    message: str  # what was seen, in one line
    action: str  # what to do about it
    gain: float | None = None
    basis: Literal["measured", "estimated", "projected"] = "estimated"
    is_urgent: bool = False  # the problem has ended the run, or will

    def __post_init__(self) -> None:
        # A finding's advice is lowercase because it follows "Try:". Here it stands alone.
        object.__setattr__(self, "action", self.action[:1].upper() + self.action[1:])


def best_first(advice: Iterable[Advice]) -> list[Advice]:
    return sorted(
        advice, key=lambda one: (not one.is_urgent, one.basis == "projected", -(one.gain or 0))
    )
