"""Reads how a resumed run began, and where its earlier attempts left off."""

from typing import Any

from tensorvitals.core.metric_roles import is_objective
from tensorvitals.core.records import FIRST_STEPS
from tensorvitals.store import RunReader, RunWriter
from tensorvitals.store.read.step_set import StepSet

_STEPS = 8


def read_earlier_attempts(
    writer: RunWriter, rank: int, rate_name: str | None
) -> tuple[dict[str, Any] | None, dict[str, Any]]:
    """Return the `first_steps` fact's data, and how far the training had come at the resume."""
    reader = RunReader(writer.path, warn=False)
    step = writer.first_step
    facts = reader.events("fact", [rank])
    first = next((fact["data"] for fact in facts if fact["kind"] == FIRST_STEPS), None)
    rows = reader.rows("metrics", StepSet.between(max(step - _STEPS, 0), max(step - 1, 0)), [rank])
    latest = dict(zip(rows["name"].to_pylist(), rows["value"].to_pylist(), strict=True))
    earlier = [a for a in reader.attempts([rank]) if a.number < writer.attempt_number]
    return first, {
        "step": step,
        "rate": latest.get(rate_name),
        "loss": next((v for name, v in reversed(latest.items()) if is_objective(name)), None),
        "was_cut_short": any(reader.status(a)["state"] != "finished" for a in earlier[-1:]),
    }
