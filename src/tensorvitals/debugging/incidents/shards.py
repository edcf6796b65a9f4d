"""Joins the weights that several ranks saved as shards, each in its incident of the same step."""

import math
from pathlib import Path

import torch
from torch import Tensor

from tensorvitals.capture.model_index import ModelIndex, ShardedTensorRefs
from tensorvitals.core.errors import ReadError, ReplayError
from tensorvitals.debugging.incidents import io
from tensorvitals.debugging.incidents.io import Incident, ShardPlacement
from tensorvitals.debugging.tracing.snapshot import GatheredWeights
from tensorvitals.torch_internals import distributed, has_own_dispatch


def shard_placements(model_index: ModelIndex) -> dict[str, ShardPlacement]:
    """Return where this rank's part of each DTensor weight lies, or nothing if one has gaps."""
    parameters = model_index.parameters
    if not isinstance(parameters, ShardedTensorRefs) or not distributed.is_initialized():
        return {}
    records = parameters.records()
    placements = {}
    for index, (ref, weight) in enumerate(zip(parameters.refs, parameters.tensors(), strict=True)):
        if weight is None or not has_own_dispatch(weight):
            continue
        if (offset := distributed.shard_offset(weight)) is None:
            return {}
        dtype = distributed.forward_type(records[index])[1] if index in records else None
        placements[ref.name] = placement_of(weight, offset, dtype)
    return placements


def placement_of(
    weight: Tensor, offset: list[int] | None = None, dtype: torch.dtype | None = None
) -> ShardPlacement:
    name = str(dtype or weight.dtype).removeprefix("torch.")
    return ShardPlacement(list(weight.shape), offset or [0] * weight.dim(), name)


def joined_weights(path: Path, incident: Incident) -> GatheredWeights:
    """Return the incident's whole weights, in the dtypes that the step computed with."""
    weights = GatheredWeights(incident.weights)
    missing = {}  # the count of values, by name
    for name in weights.keys() & incident.placements.keys():
        shape, _, dtype = incident.placements[name]
        weights[name] = torch.empty(shape, dtype=getattr(torch, dtype))
        missing[name] = math.prod(shape)
    filled: set[tuple[object, ...]] = set()  # replicas hold the same shards

    def fill_from(saved: Incident) -> None:
        for name in missing.keys() & saved.weights.keys() & saved.placements.keys():
            shard = saved.weights[name]
            offset = saved.placements[name].offset
            if shard.numel() and (name, *offset) not in filled:
                filled.add((name, *offset))
                box = [slice(at, at + size) for at, size in zip(offset, shard.shape, strict=True)]
                weights[name][tuple(box)] = shard
                missing[name] = max(missing[name] - shard.numel(), 0)

    fill_from(incident)
    for other in sorted(
        [*path.parent.glob(f"{incident.step}-*"), path.with_name(str(incident.step))]
    ):
        if any(missing.values()) and other != path and (saved := _same_step(other, incident)):
            fill_from(saved)
    if names := sorted(name for name, count in missing.items() if count):
        raise ReplayError(
            f"part of {names[0]} is missing. It needs every rank's incident of step "
            f"{incident.step} in {path.parent}, each within max_bytes"
        )
    return weights


def _same_step(path: Path, incident: Incident) -> Incident | None:
    try:
        saved = io.load(path)
    except ReadError:
        return None
    return saved if (saved.step, saved.attempt) == (incident.step, incident.attempt) else None
