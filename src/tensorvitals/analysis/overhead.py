"""Works out what watching cost a run, from the totals that each attempt has recorded."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any

_TOTALS = ("steps", "wall_seconds", "hook_seconds", "writer_seconds")
_MIN_LATER_STEPS = 16  # to be representative without the first ones


@dataclass(frozen=True)
class Overhead:
    """The time that tensorvitals itself took: in a step, and for work that does not repeat."""

    share: float  # the fraction of wall time, for hooks and writer together
    hook_ms_per_step: float
    writer_ms_per_step: float
    one_off_seconds: dict[str, float] = field(default_factory=dict)  # by the kind of work


def overhead(attempts: list[dict[str, Any]]) -> Overhead | None:
    """Combine the `cost` events of one rank. Return None if no step was timed."""
    steady: Counter[str] = Counter()
    one_off: defaultdict[str, float] = defaultdict(float)
    for attempt in attempts:
        for kind, seconds in attempt.get("one_off_seconds", {}).items():
            one_off[kind] += seconds
        totals = {key: attempt[key] for key in _TOTALS}
        first = attempt.get("first_steps")
        if first and totals["steps"] - first["steps"] >= _MIN_LATER_STEPS:
            totals = {key: totals[key] - first[key] for key in _TOTALS}
            usual = totals["hook_seconds"] / totals["steps"] * first["steps"]
            one_off["first steps"] += max(first["hook_seconds"] - usual, 0.0)
        steady.update(totals)
    steps, wall, hooks, writer = (steady[key] for key in _TOTALS)
    if not steps or wall <= 0:
        return None
    per_step = 1000 / steps
    return Overhead((hooks + writer) / wall, hooks * per_step, writer * per_step, dict(one_off))
