"""Detects how the model is parallelized over ranks, and what each strategy hides."""

import sys
import weakref
from collections import Counter
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from tensorvitals.capture.model_index import ModelIndex, ShardedTensorRefs, is_deepspeed
from tensorvitals.core.records import Placement
from tensorvitals.torch_internals import distributed

CoverageEntry = tuple[str, str | None, str]

_DRIVERS = (
    "torch.nn.parallel.distributed",
    "torch.distributed.pipelining.stage",
    "torch.distributed.fsdp.fully_sharded_data_parallel",
    "deepspeed.runtime.engine",
    "deepspeed.runtime.pipe.engine",
)
_PIPELINE = (
    "under pipeline parallelism each rank records its own stage, by the stage's own names; a "
    "name that several stages use has no merged row, and a NaN is not replayed across stages"
)
_FSDP1 = (
    "under FSDP1 there is no replay, and weights, their gradients and updates are recorded by "
    "layer only with use_orig_params=True, and else by wrapped unit"
)
_DEEPSPEED = (
    "DeepSpeed reduces, scales and partitions gradients by itself, so weight gradients and updates "
    "may be missing or this rank's own; with one of its optimizers each forward counts as a step"
)
_JOIN = "under Join each rank counts its own steps, so ranks are not compared and do not vote"
_PARTIAL = "each rank holds a term of its gradient, so it has no merged row"
_CONSTANT = "a constant activation may be copied or split over ranks, so it has no merged row"
_MIXED = "a weight with a sampled update in some shards but not in all has no merged row for it"
_UNREDUCED = (
    "with no DDP or FSDP, gradients and their norm are each rank's own, before any reduction; "
    "where ranks share a weight and not its gradient, that has no merged row"
)
# The functions in which a pipeline stage runs on uninitialised memory, to find its shapes.
_SHAPE_INFERENCE = ("_shape_inference", "_forward_metadata_inference")


def find_drivers(model_index: ModelIndex) -> None:
    """Find the "drivers" that run the model: DDP, FSDP1, pipeline stages and DeepSpeed engines.

    Called in a forward, this also finds on the call stack those that `watch` was not given.
    """
    found = [m for m in model_index.model.modules() if _is_ddp(m) or _is_fsdp1(m) or _is_engine(m)]
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_globals.get("__name__") in _DRIVERS and "self" in frame.f_code.co_varnames:
            found.append(frame.f_locals["self"])
        frame = frame.f_back
    # Weakly, since a DDP that is kept alive keeps reducing gradients.
    model_index.drivers = [weakref.ref(driver) for driver in {id(d): d for d in found}.values()]


def gaps(model_index: ModelIndex) -> Iterator[CoverageEntry]:
    """Yield the name, signal and reason of each thing that is not covered."""
    if not isinstance(model_index.parameters, ShardedTensorRefs):
        return
    yield from (("", None, reason) for reason in limits(model_index))
    if distributed.is_initialized() and dist.get_world_size() > 1:
        is_reduced = any(not _is_engine(driver) for driver in _drivers(model_index))
        if split_layers(model_index):
            yield "", "output", _CONSTANT
        elif model_index.parameters.is_final and not (is_reduced or _records(model_index)):
            yield "", "weight_grad", _UNREDUCED
    if model_index.shards:
        yield "", "update", _MIXED
    yield from ((name, "weight_grad", _PARTIAL) for name in sorted(model_index.partial_gradients))


def find_partial_gradients(model_index: ModelIndex, gradients: tuple[Tensor | None, ...]) -> bool:
    """Note the DTensor gradients that are still partial sums, and return whether there are any."""
    names = [
        ref.name
        for ref, gradient in zip(model_index.parameters.refs, gradients, strict=True)
        if any(how.is_partial() for how in getattr(gradient, "placements", ()))
    ]
    model_index.partial_gradients.update(names)
    return bool(names)


def is_under_deepspeed(model_index: ModelIndex) -> bool:
    return any(map(_is_engine, _drivers(model_index)))


def is_inferring_shapes() -> bool:
    """Return whether a pipeline stage is calling the model only to find its output's shapes."""
    frame: FrameType | None = sys._getframe() if distributed.is_initialized() else None
    while frame is not None:
        if frame.f_code.co_name in _SHAPE_INFERENCE and frame.f_globals["__name__"] in _DRIVERS:
            return True
        frame = frame.f_back
    return False


def limits(model_index: ModelIndex) -> Iterator[str]:
    """Yield the limitations to print when training starts."""
    if stage_of(model_index) is not None:
        yield _PIPELINE
    if any(map(_is_fsdp1, _drivers(model_index))):
        yield _FSDP1
    if is_under_deepspeed(model_index):
        yield _DEEPSPEED
    if has_own_steps(model_index):
        yield _JOIN


def ddps(model_index: ModelIndex) -> list[DistributedDataParallel]:
    return list(filter(_is_ddp, _drivers(model_index)))


def has_own_steps(model_index: ModelIndex) -> bool:
    """Return whether ranks may take different numbers of steps, as under DDP's `Join`."""
    return any(map(distributed.takes_uneven_inputs, ddps(model_index)))


def stage_of(model_index: ModelIndex) -> tuple[int, int] | None:
    """Return the index of this rank's pipeline stage, and the number of stages."""
    for driver in _drivers(model_index):
        for index in ("stage_index", "stage_id"):
            if index in vars(driver) and "num_stages" in vars(driver):
                return vars(driver)[index], driver.num_stages
    return None


def split_layers(model_index: ModelIndex) -> dict[str, Any]:
    """Return the tensor-parallel modules, each with its first such parameter."""
    records = _records(model_index)
    found: dict[str, Any] = {}
    for index, weight in enumerate(model_index.parameters.tensors()):
        if _is_dtensor(weight) and len(_tensor_peers(weight, records.get(index))) > 1:
            found.setdefault(model_index.parameters.refs[index].layer.name, weight)
    return found


def placement(model_index: ModelIndex, is_local_sgd: bool) -> Placement:
    """Describe which tensors this rank shards, and which ranks hold copies of the others."""
    rank = dist.get_rank()
    records = _records(model_index)
    weights = model_index.parameters.tensors()
    batch = rank
    data_peers = None
    for index, weight in enumerate(weights):
        if _is_dtensor(weight):
            batch = min(batch, *_tensor_peers(weight, records.get(index)))
        if index in records:
            data_peers = min(_ranks_along(distributed.data_mesh(records[index])))
    if any(_is_fsdp1(d) or (_is_engine(d) and d.mpu is None) for d in _drivers(model_index)):
        data_peers = 0
    is_split = bool(split_layers(model_index))

    in_ddp: dict[int, int | None] = {}
    for ddp in ddps(model_index):
        data_peers = min(dist.get_process_group_ranks(ddp.process_group))
        is_local_sgd |= distributed.uses_local_sgd(ddp)
        for name, weight in ddp.module.named_parameters():
            # A parameter that DDP ignores, such as an expert's, differs between ranks.
            in_ddp[id(weight)] = rank if name in ddp.parameters_to_ignore else data_peers

    shards: dict[str, str] = {}
    copies: dict[str, int | None] = {}
    flat = (
        model_index.parameters.flat if isinstance(model_index.parameters, ShardedTensorRefs) else {}
    )
    flat_shard = _flat_shard(model_index)
    for index, (ref, weight) in enumerate(zip(model_index.parameters.refs, weights, strict=True)):
        if _is_dtensor(weight):
            shard, copies[ref.name] = _shard_of(weight)
        elif index in flat:
            shard = flat_shard
            copies[ref.name] = None
        else:
            # Tensor parallelism assumes that unsharded weights are equal on every rank.
            shard = ""
            copies[ref.name] = in_ddp.get(id(weight), batch if is_split else None)
        if shard:
            shards[ref.name] = shard
    model_index.shards = shards
    # DDP and checkpoints keep the first rank's running statistics.
    copies |= dict.fromkeys((ref.name for ref in model_index.buffers.present()), data_peers)
    usual = Counter(copies.values()).most_common(1)[0][0] if copies else None
    others = {name: group for name, group in copies.items() if group != usual}
    stage = stage_of(model_index)
    index_of_stage = None if stage is None else stage[0]
    sync_flags = is_local_sgd, has_own_steps(model_index)
    partial = sorted(model_index.partial_gradients)
    return Placement(
        rank, batch, data_peers, index_of_stage, shards, usual, others, *sync_flags, partial
    )


def _shard_of(weight: Any) -> tuple[str, int]:
    """Return which shard of a DTensor this is, and the lowest rank that holds that shard."""
    mesh = weight.device_mesh
    if (coordinate := mesh.get_coordinate()) is None:
        return "none", dist.get_rank()
    whole = [d for d, how in enumerate(weight.placements) if how.is_replicate()]
    cut = [d for d in range(mesh.ndim) if d not in whole and mesh.size(d) > 1]
    return ",".join(f"{coordinate[d]}/{mesh.size(d)}" for d in cut), min(_ranks_along(mesh, whole))


def _flat_shard(model_index: ModelIndex) -> str:
    fsdp = next(filter(_is_fsdp1, _drivers(model_index)), None)
    if fsdp is not None and fsdp.sharding_strategy.name == "NO_SHARD":
        return ""
    group = None if fsdp is None else fsdp.process_group
    return f"{dist.get_rank(group)}/{dist.get_world_size(group)}"


def _tensor_peers(weight: Any, record: Any) -> list[int]:
    """Return the ranks along those dimensions of its mesh that FSDP does not use."""
    mesh = weight.device_mesh
    for_data = set() if record is None else set(_ranks_along(distributed.data_mesh(record)))
    own = [d for d in range(mesh.ndim) if not for_data.issuperset(_ranks_along(mesh, [d]))]
    return _ranks_along(mesh, own)


def _ranks_along(mesh: Any, dimensions: list[int] | None = None) -> list[int]:
    """Return the ranks whose mesh coordinate differs from this rank's only in `dimensions`."""
    if (coordinate := mesh.get_coordinate()) is None:
        return [dist.get_rank()]
    index = [
        slice(None) if dimensions is None or d in dimensions else at
        for d, at in enumerate(coordinate)
    ]
    ranks: list[int] = mesh.mesh[tuple(index)].flatten().tolist()
    return ranks


def _drivers(model_index: ModelIndex) -> list[Any]:
    return [driver for ref in model_index.drivers if (driver := ref()) is not None]


def _records(model_index: ModelIndex) -> dict[int, Any]:
    parameters = model_index.parameters
    return parameters.records() if isinstance(parameters, ShardedTensorRefs) else {}


def _is_dtensor(weight: Tensor | None) -> bool:
    return hasattr(weight, "device_mesh")


def _is_ddp(driver: object) -> bool:
    return isinstance(driver, DistributedDataParallel)


def _is_engine(driver: object) -> bool:
    return is_deepspeed(driver, "DeepSpeedEngine")


def _is_fsdp1(module: object) -> bool:
    return type(module).__name__ == "FullyShardedDataParallel"
