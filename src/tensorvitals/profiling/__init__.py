"""Profiles a few steps in depth, and computes a model's FLOPs and memory traffic."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tensorvitals.profiling.cost_section import cost

__all__ = ["cost"]


def __getattr__(name: str) -> Any:
    """Import `cost` on first use, so that the command can verify a profile without torch."""
    if name != "cost":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from tensorvitals.profiling.cost_section import cost

    return cost
