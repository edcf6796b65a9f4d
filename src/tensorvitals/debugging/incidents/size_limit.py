"""Cuts an incident down to what the user allows on disk."""

import dataclasses

from tensorvitals.core.module_names import is_within
from tensorvitals.debugging.incidents.io import Incident
from tensorvitals.debugging.incidents.options import Incidents
from tensorvitals.debugging.tracing.snapshot import ForwardCall, StepSnapshot
from tensorvitals.torch_internals.pytree import total_bytes


def _without_settings(forward: ForwardCall, settings: set[str]) -> ForwardCall:
    state = {name: value for name, value in forward.state.items() if name not in settings}
    return dataclasses.replace(forward, state=state)


def within_limits(
    incident: Incident, limits: Incidents, faulty_op: ForwardCall | None, settings: set[str]
) -> Incident:
    """Past the size limit, keep the faulty module's weights and call, then less and less."""
    snapshot = incident.snapshot
    batch_dim = incident.snapshot.batch_dim
    now, before = (
        [_without_settings(forward, settings) for forward in part]
        for part in (snapshot.forwards, snapshot.previous)
    )
    incident = dataclasses.replace(
        incident, snapshot=StepSnapshot(now, before, batch_dim, snapshot.gap)
    )
    faulty_op = faulty_op and _without_settings(faulty_op, settings)
    if not limits.save_batches:
        reason = "its batches were not saved (save_batches=False)"
        snapshot = StepSnapshot([], [], batch_dim, reason)
        faulty_op = None
        incident = dataclasses.replace(incident, snapshot=snapshot, op=None, left_out=reason)
    if _size(incident) <= limits.max_bytes:
        return incident

    where = incident.where
    reason = f"only part of the step fitted in max_bytes={limits.max_bytes:,}"
    weights = {name: w for name, w in incident.weights.items() if is_within(name, where)}
    nothing = StepSnapshot([], [], batch_dim, snapshot.gap or reason)
    own_call = nothing
    if faulty_op is not None:
        state = {name: value for name, value in faulty_op.state.items() if is_within(name, where)}
        own_call = StepSnapshot([dataclasses.replace(faulty_op, state=state)], [], batch_dim)
    share = dataclasses.replace(incident, snapshot=own_call, weights=weights, left_out=reason)
    choices = [
        share,
        dataclasses.replace(share, snapshot=nothing),
        dataclasses.replace(share, snapshot=nothing, weights={}),
    ]
    bare = dataclasses.replace(share, snapshot=nothing, weights={}, op=None)
    return next((choice for choice in choices if _size(choice) <= limits.max_bytes), bare)


def _size(incident: Incident) -> int:
    snapshot = incident.snapshot
    parts = [incident.weights, incident.op, *snapshot.forwards, *snapshot.previous]
    return sum(map(total_bytes, parts))
