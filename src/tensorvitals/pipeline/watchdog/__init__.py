"""Detects that a run makes no progress, and gathers evidence for the `stall` rule. No torch."""

from tensorvitals.pipeline.watchdog.watchdog import Watchdog

__all__ = ["Watchdog"]
