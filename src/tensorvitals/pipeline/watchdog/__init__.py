"""Notices that no step ends any more, and gathers what the `stall` rule needs. Imports no torch."""

from tensorvitals.pipeline.watchdog.watchdog import Watchdog

__all__ = ["Watchdog"]
