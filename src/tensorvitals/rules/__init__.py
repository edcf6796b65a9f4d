"""Records to findings. A rule imports no torch, and judges the same live and offline."""

from tensorvitals.rules.base import Rule
from tensorvitals.rules.nonfinite import NonFinite

__all__ = ["NonFinite", "Rule", "defaults"]


def defaults() -> list[Rule]:
    """Return the rules that a run has unless it is given others."""
    return [NonFinite()]
