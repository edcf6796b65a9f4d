"""Finds where two runs diverge, and why."""

from tensorvitals.analysis.diff.comparing import diff
from tensorvitals.analysis.diff.result import Diff, Difference

__all__ = ["Diff", "Difference", "diff"]
