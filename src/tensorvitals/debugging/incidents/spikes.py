"""Explains a loss spike by replaying its batch and the previous one with the same weights."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from tensorvitals.core.errors import ReplayError
from tensorvitals.core.findings import Finding
from tensorvitals.debugging.incidents.io import Incident
from tensorvitals.debugging.incidents.replay_step import (
    ModelWithWeights,
    Replay,
    ReplayOutcome,
    rerun,
)
from tensorvitals.debugging.tracing.snapshot import ForwardCall, StepSnapshot
from tensorvitals.rules.nonfinite_messages import list_samples
from tensorvitals.torch_internals.pytree import tensor_leaves

_JUMP = 3.0  # in a layer's rms, against the previous batch
_OUTLIER = 5.0  # in a sample's rms, against the median sample


class Outliers(NamedTuple):
    """The samples of one call whose input or output gradient is far larger than the median."""

    forward: ForwardCall
    signal: str  # "input" or "gradient from the loss"
    samples: list[int]


def replay_spike(incident: Incident, target: ModelWithWeights) -> Finding:
    """Return a finding that names the first layer and the samples that are unusually large.

    The loss itself cannot be run again, so this explains a spike and cannot show that it is fixed.
    """
    snapshot = incident.snapshot
    if not snapshot.previous:
        raise ReplayError("the batch before it was not saved, so there is nothing to compare with")
    now, before = (
        rerun(target, Replay(part, backward=False))
        for part in (snapshot.forwards, snapshot.previous)
    )
    jump = _first_jump(now, before)
    if jump is None:
        cause = "With the same weights, every layer is as it is on the previous batch, so it lies "
        cause += "in the targets, the loss or the weights."
    else:
        cause = f"It comes from the data: the output of {jump[0] or 'the model'} is {jump[1]:.3g}× "
        cause += "as large as on the previous batch, with the same weights."
    lines = [incident.message.split("\n")[0], cause]
    found = dict[str, Any]()
    if (outliers := find_outliers(snapshot)) is not None:
        forward, signal, samples = outliers
        ids = forward.sample_ids or []
        named = [ids[sample] for sample in samples] if samples[-1] < len(ids) else None
        found = {"samples": samples, "sample_ids": named, "micro_batch": forward.micro_batch}
        listed = list_samples(samples, named, forward.micro_batch)
        lines.append(f"The {signal} is unusually large for {listed}.")
    return Finding(
        kind=incident.kind,
        severity="warning",
        step=incident.step,
        rank=incident.rank,
        where=incident.where,
        message="\n".join(lines),
        advice="look at this batch and its targets; if they are correct, lower the learning rate.",
        **found,
    )


def find_outliers(snapshot: StepSnapshot) -> Outliers | None:
    for forward in snapshot.forwards:
        signals = {"input": forward.inputs, "gradient from the loss": forward.gradients}
        for signal, tensors in signals.items():
            for tensor in tensor_leaves(tensors):
                if samples := _outliers(tensor, snapshot.batch_dim):
                    return Outliers(forward, signal, samples)
    return None


def _first_jump(now: ReplayOutcome, before: ReplayOutcome) -> tuple[str, float] | None:
    for key, size in now.outputs.items():
        usual = before.outputs.get(key)
        if usual is not None and usual.squares and (ratio := size.rms / usual.rms) > _JUMP:
            return key[0], ratio
    return None


def _outliers(tensor: Tensor, dim: int) -> list[int]:
    if not tensor.is_floating_point() or not -tensor.dim() <= dim < tensor.dim():
        return []
    rows = tensor.detach().double().movedim(dim, 0).unsqueeze(-1).flatten(1)
    sizes = torch.linalg.vector_norm(rows.nan_to_num(0, 0, 0), dim=1)
    if not len(sizes) or not sizes.median():
        return []
    found: list[int] = (sizes > _OUTLIER * sizes.median()).nonzero().flatten().tolist()
    return found
