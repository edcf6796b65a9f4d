"""Reduces an incident to the size and content that `Incidents` allows on disk."""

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
    incident: Incident, limits: Incidents, module_call: ForwardCall | None, settings: set[str]
) -> Incident:
    """Return the part of the incident that may be saved, without the constant `settings`.

    Past `max_bytes`, it keeps the faulty module's weights and call, then only the weights, then
    only the op, whichever fits first.
    """
    snapshot = incident.snapshot
    batch_dim = incident.snapshot.batch_dim
    now, before = (
        [_without_settings(forward, settings) for forward in part]
        for part in (snapshot.forwards, snapshot.previous)
    )
    incident = dataclasses.replace(
        incident, snapshot=StepSnapshot(now, before, batch_dim, snapshot.gap)
    )
    module_call = module_call and _without_settings(module_call, settings)
    if not limits.save_batches:
        reason = "its batches were not saved (save_batches=False)"
        snapshot = StepSnapshot([], [], batch_dim, reason)
        module_call = None
        incident = dataclasses.replace(incident, snapshot=snapshot, op=None, left_out=reason)
    if _size(incident) <= limits.max_bytes:
        return incident

    where = incident.where
    reason = f"only part of the step fitted in max_bytes={limits.max_bytes:,}"
    weights = {name: w for name, w in incident.weights.items() if is_within(name, where)}
    no_calls = StepSnapshot([], [], batch_dim, snapshot.gap or reason)
    own_call = no_calls
    if module_call is not None:
        state = {name: value for name, value in module_call.state.items() if is_within(name, where)}
        own_call = StepSnapshot([dataclasses.replace(module_call, state=state)], [], batch_dim)
    module_only = dataclasses.replace(incident, snapshot=own_call, weights=weights, left_out=reason)
    choices = [
        module_only,
        dataclasses.replace(module_only, snapshot=no_calls),
        dataclasses.replace(module_only, snapshot=no_calls, weights={}),
    ]
    minimal = dataclasses.replace(module_only, snapshot=no_calls, weights={}, op=None)
    return next((choice for choice in choices if _size(choice) <= limits.max_bytes), minimal)


def _size(incident: Incident) -> int:
    snapshot = incident.snapshot
    parts = [incident.weights, incident.op, *snapshot.forwards, *snapshot.previous]
    return sum(map(total_bytes, parts))
