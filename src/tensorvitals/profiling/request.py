"""Which steps to profile."""

from typing import Any, NamedTuple

from tensorvitals.analysis.selection import parse_steps
from tensorvitals.core.errors import UsageError

MAX_STEPS = 100  # every event is held in memory until the last step ends


class ProfileRequest(NamedTuple):
    """A request to profile `steps` consecutive steps."""

    steps: int
    first_step: int | None = None  # None: the next to begin
    request_id: str | None = None  # set if it came from the command line


def check_steps(steps: Any) -> ProfileRequest:
    """Parse `steps`. A number is a count, and anything else names steps, as for a dump."""
    if hasattr(steps, "__index__"):
        request = ProfileRequest(int(steps))
    else:
        chosen = parse_steps(steps)
        first = int(chosen.firsts[0])
        last = int(chosen.lasts[-1])
        has_gaps = (chosen.firsts[1:] > chosen.lasts[:-1] + 1).any()
        if has_gaps or (chosen.stride > 1 and last > first):
            raise UsageError(
                f"A profile takes steps in a row, such as '10-12', but got {steps!r}. "
                "Ask once for each range."
            )
        request = ProfileRequest(last - first + 1, first)
    if isinstance(steps, bool) or not 1 <= request.steps <= MAX_STEPS:
        raise UsageError(
            f"A profile takes from 1 to {MAX_STEPS} steps, but got steps={steps!r}. Give how many, "
            "as in steps=3, or which, as in steps='10-12'."
        )
    return request
