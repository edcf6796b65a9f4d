"""Saves the inputs of the samples that caused an incident to the run's sample store "incidents"."""

import contextlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from tensorvitals.core.errors import UsageError
from tensorvitals.core.findings import Finding
from tensorvitals.core.nonfinite_event import NonFiniteEvent
from tensorvitals.debugging.incidents.ablations import nonfinite_rows
from tensorvitals.debugging.incidents.spikes import find_outliers
from tensorvitals.debugging.tracing.snapshot import ForwardCall, StepSnapshot
from tensorvitals.samples.batch import Batch
from tensorvitals.store import RunWriter
from tensorvitals.store.write.sample_writer import INCIDENTS, with_step_and_rank
from tensorvitals.torch_internals.pytree import tensor_leaves

_MAX_BYTES = 64 * 2**20  # for one incident, whose own files hold the whole batch
_RESERVED_FIELDS = ("kind", "where", "micro_batch", "sample", "sample_id", "step", "rank")


def keep(
    writer: RunWriter,
    finding: Finding,
    event: NonFiniteEvent | None,
    snapshot: StepSnapshot,
    max_bytes: int,
) -> None:
    """Add a row for each sample that `event` names, or for each outlier of a loss spike."""
    forward, samples = _failing_samples(event, snapshot)
    if forward is None:
        return
    inputs = _batched_inputs(forward, snapshot.batch_dim)
    row_bytes = sum(rows[0].numel() * rows.element_size() for rows in inputs.values())
    if not (samples := samples[: min(max_bytes, _MAX_BYTES) // max(row_bytes, 1)]):
        return
    common = {"kind": finding.kind, "where": finding.where, "micro_batch": forward.micro_batch}
    columns: dict[str, Any] = {name: [value] * len(samples) for name, value in common.items()}
    columns["sample"] = samples
    if samples[-1] < len(ids := forward.sample_ids or []):
        columns["sample_id"] = [str(ids[sample]) for sample in samples]
    batch = Batch.of(columns)
    for name, rows in inputs.items():
        with contextlib.suppress(UsageError):  # a dtype that no field can have, such as complex
            batch = batch.with_columns(**{name: rows[samples]})
    writer.add_samples(
        INCIDENTS, finding.step, [with_step_and_rank(batch, finding.step, finding.rank)]
    )


def _failing_samples(
    event: NonFiniteEvent | None, snapshot: StepSnapshot
) -> tuple[ForwardCall | None, list[int]]:
    if event is None:  # a loss spike
        found = find_outliers(snapshot)
        return (None, []) if found is None else (found.forward, found.samples)
    samples = event.samples or []
    if event.phase != "input":
        calls = [one for one in snapshot.forwards if one.micro_batch == event.micro_batch]
        return calls[event.call or 0], samples
    for forward in snapshot.forwards:
        bad = tensor_leaves(forward.inputs)[int(event.input_slot or 0) :]
        if forward.layer == event.where and bad and nonfinite_rows(bad[0], snapshot.batch_dim):
            return forward, samples
    return None, []


def _batched_inputs(forward: ForwardCall, dim: int) -> dict[str, Tensor]:
    """Return the inputs that have a batch dimension, moved first, by keyword or slot."""
    args, kwargs = forward.inputs
    keywords = {
        id(value): key
        for named in (*args, kwargs)
        if isinstance(named, Mapping)
        for key, value in named.items()
        if isinstance(key, str) and key.isidentifier() and key not in _RESERVED_FIELDS
    }
    found = {
        keywords.get(id(tensor), f"input_{slot}"): tensor.detach().movedim(dim, 0)
        for slot, tensor in enumerate(tensor_leaves(forward.inputs))
        if tensor.layout == torch.strided and -tensor.dim() <= dim < tensor.dim()
    }
    size = next(map(len, found.values()), 0)
    return {name: rows for name, rows in found.items() if size and len(rows) == size}
