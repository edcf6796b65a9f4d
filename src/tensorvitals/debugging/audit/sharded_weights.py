"""Gathers the weights that FSDP2 has sharded, so that each rank can run the experiments alone."""

import os
import time
from collections import Counter

import psutil
import torch
import torch.distributed as dist
from torch import Tensor, nn

from tensorvitals import torch_internals
from tensorvitals.capture.model_index import join, named_layers
from tensorvitals.core.errors import ReplayError
from tensorvitals.debugging.tracing.model_copy import named_weights
from tensorvitals.torch_internals import distributed

_MEETING_SECONDS = 30.0
_READY = "ready"
_meetings: Counter[str | None] = Counter()


def is_sharded(model: nn.Module) -> bool:
    """Return whether FSDP2 manages any of the model's weights."""
    return bool(distributed.fsdp_parameters(model.modules()))


def gather_weights(model: nn.Module, job: str | None) -> dict[str, Tensor]:
    """Return the whole weights by name, with the device and dtype that they have in a forward.

    No collective starts unless every rank has called this, and has room for the weights.

    Raises:
        ReplayError: The weights cannot be gathered. Every rank raises it.
    """
    known = distributed.fsdp_parameters(model.modules())
    names = {name for name, _ in named_weights(model)}  # a tied weight has only its first
    records = {
        join(name, key): known[id(module), key]
        for name, module in named_layers(model)
        for key in torch_internals.own_parameters(module)
        if (id(module), key) in known and join(name, key) in names
    }
    shards = [
        (distributed.sharded(record), *distributed.forward_type(record))
        for record in records.values()
    ]
    verdict = _READY
    size = sum(shard.numel() * dtype.itemsize for shard, _, dtype in shards)
    if not all(map(distributed.is_only_sharded, records.values())):
        verdict = "they are also split by tensor parallelism, or stored in a tensor subclass"
    elif 2 * size > _free_bytes(shards[0][1]):
        verdict = f"they would take {size / 2**30:.1f} GiB, over half of a rank's free memory"
    if (verdict := _agree(job, verdict)) != _READY:
        raise ReplayError(verdict)
    with torch.no_grad(), torch_internals.no_dispatch_modes():
        whole = [
            shard.detach().to(device, dtype).full_tensor()  # type: ignore[attr-defined]
            for shard, device, dtype in shards
        ]
    return dict(zip(records, whole, strict=True))


def _free_bytes(device: torch.device) -> int:
    if device.type == "cpu":
        return int(psutil.virtual_memory().available) // int(os.getenv("LOCAL_WORLD_SIZE", "1"))
    module = torch.get_device_module(device)
    cached = module.memory_reserved(device) - module.memory_allocated(device)
    return int(module.mem_get_info(device)[0] + cached)


def _agree(job: str | None, verdict: str) -> str:
    """Return `_READY` if that is every rank's verdict, and otherwise one that is not."""
    store = distributed.job_store()
    _meetings[job] += 1
    key = f"tensorvitals/gather/{job}/{_meetings[job]}"
    if verdict == _READY and store.add(f"{key}/ready", 1) < dist.get_world_size():
        seconds = min(_MEETING_SECONDS, (distributed.shortest_timeout() or _MEETING_SECONDS) / 4)
        deadline = time.monotonic() + seconds
        while not store.check([key]) and time.monotonic() < deadline:
            time.sleep(0.01)
        verdict = "not every rank runs the experiments in this step"
    # The first verdict to be stored holds for all.
    return str(store.compare_set(key, "", verdict).decode())
