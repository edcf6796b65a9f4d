"""Reads the example that the audit recorded, with its tokens if they were stored."""

import contextlib
from typing import Any

from tensorvitals.core.checks import EXAMPLE, EXAMPLE_TEXT
from tensorvitals.core.errors import ReadError
from tensorvitals.store import RunSource


def latest_example(reader: RunSource) -> dict[str, Any] | None:
    """Return the fact's data and its step, and `pieces` and `labels` if this user may read them."""
    facts = [fact for fact in reader.events("fact") if fact["kind"] == EXAMPLE]
    if not facts:
        return None
    fact = max(reversed(facts), key=lambda one: (one["step"], -one["rank"]))
    example: dict[str, Any] = {"step": fact["step"], **fact["data"]}
    for media in reader.media([fact["rank"]]):
        if (media.name, media.step) == (EXAMPLE_TEXT, fact["step"]):
            with contextlib.suppress(ReadError, KeyError):
                example |= {key: media.data[key] for key in ("pieces", "labels")}
    return example
