"""Wraps the private APIs of torch.distributed. None of these functions starts a collective."""

import os
import socket
import sys
from collections.abc import Iterable
from datetime import timedelta
from typing import Any

import psutil
import torch
import torch.distributed as dist
from torch import Tensor, nn

from tensorvitals.core import interrupts
from tensorvitals.torch_internals.pytree import tree_map

_stores: Any = dist  # whose stubs do not export these classes
_CONNECT = timedelta(seconds=10)


def is_initialized() -> bool:
    return dist.is_available() and dist.is_initialized()


def job_store() -> Any:
    """Return the default group's key-value store, or else torchrun's, or else None.

    Under torchrun both are the same server, so ranks connect whether or not they have a group yet.
    """
    if is_initialized():
        store: Any = dist.distributed_c10d._get_default_store()
        while isinstance(store, _stores.PrefixStore):
            store = store.underlying_store
        return store
    if dist.is_available() and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        host = os.environ["MASTER_ADDR"]
        port = int(os.environ["MASTER_PORT"])
        return _stores.TCPStore(host, port, is_master=False, timeout=_CONNECT)
    return None


def collectives_so_far() -> int:
    """Return how many collectives the default group has started, or 0 if unknown."""
    world: Any = dist.group.WORLD if is_initialized() else None
    try:
        return int(world._get_sequence_number_for_group()) if world else 0
    except RuntimeError as error:
        interrupts.reraise_interrupt(error)
        return 0


def shortest_timeout() -> float | None:
    """Return the shortest collective timeout of any process group, in seconds."""
    groups: Any = list(dist.distributed_c10d._world.pg_map) if is_initialized() else []
    backends = [group._get_backend(device) for group in groups for device in group._device_types]
    options = [getattr(backend, "options", None) for backend in backends]
    return min((option._timeout.total_seconds() for option in options if option), default=None)


def pipeline_stage_type() -> type | None:
    """Return the base class of pipeline stages, if pipelining has been imported."""
    return getattr(
        sys.modules.get("torch.distributed.pipelining.stage"), "_PipelineStageBase", None
    )


def private_group(store: Any, prefix: str, rank: int, size: int, seconds: float) -> Any:
    """Return a gloo group that torch keeps no record of.

    `new_group` numbers its groups, so one call that some rank leaves out would break the user's.
    """
    gloo: Any = dist.ProcessGroupGloo
    store = _stores.PrefixStore(prefix, store)
    timeout = timedelta(seconds=seconds)
    # Gloo binds to what the hostname resolves to, which other hosts often cannot reach.
    if os.environ.get("GLOO_SOCKET_IFNAME") or (interface := _nccl_interface()) is None:
        return gloo(store, rank, size, timeout)
    options = gloo._Options()
    options._timeout = timeout
    options._devices = [gloo.create_device(interface=interface)]
    return gloo(store, rank, size, options)


def _nccl_interface() -> str | None:
    """Return the network interface that NCCL_SOCKET_IFNAME selects, if it names any."""
    setting = os.environ.get("NCCL_SOCKET_IFNAME", "")
    if setting.startswith("^"):  # only says which to avoid
        return None
    names = [
        name
        for name, addresses in psutil.net_if_addrs().items()
        if any(address.family in (socket.AF_INET, socket.AF_INET6) for address in addresses)
    ]
    for wanted in filter(None, setting.removeprefix("=").split(",")):
        for name in names:
            if name == wanted or (name.startswith(wanted) and not setting.startswith("=")):
                return name
    return None


def fsdp_parameters(modules: Iterable[nn.Module]) -> dict[tuple[int, str], Any]:
    """Return FSDP2's record of each parameter, by the id of its module and its name there."""
    found: dict[tuple[int, str], Any] = {}
    if "torch.distributed.fsdp" not in sys.modules:
        return found
    for module in modules:
        if not is_fsdp_unit(module):
            continue
        state = module._get_fsdp_state()  # type: ignore[operator]
        groups = getattr(state, "_fsdp_param_groups", None)
        for group in filter(None, [state._fsdp_param_group] if groups is None else groups):
            for record in group.fsdp_params:
                info = record._module_info
                owners = map(id, [info.module, *info.shared_modules])
                names = [info.param_name, *info.shared_param_names]
                found |= dict.fromkeys(zip(owners, names, strict=True), record)
    return found


def is_fsdp_unit(module: nn.Module) -> bool:
    """Whether `fully_shard` was applied to this module."""
    return hasattr(type(module), "_get_fsdp_state")


def shard_offset(weight: Any) -> list[int] | None:
    """Return where this rank's part of a DTensor begins, or None unless that is one block."""
    if (module := sys.modules.get("torch.distributed.tensor")) is None:
        return None
    if not isinstance(weight, module.DTensor):
        return None
    if not {module.Shard, module.Replicate}.issuperset(map(type, weight.placements)):
        return None
    locate = module._utils.compute_local_shape_and_global_offset
    return list(map(int, locate(weight.shape, weight.device_mesh, weight.placements)[1]))


def sharded(record: Any) -> Tensor:
    """Return the parameter that the optimizer holds, even while the module has the whole one."""
    parameter: Tensor = record.sharded_param
    return parameter


def unsharded(record: Any) -> Tensor | None:
    """Return the parameter that autograd sees. It exists from the first forward on."""
    return getattr(record, "_unsharded_param", None)


def is_only_sharded(record: Any) -> bool:
    """Return whether FSDP2 was given a plain tensor, and not a DTensor or a quantised one."""
    local = record.sharded_param._local_tensor
    return not record.is_dtensor and type(local) in (Tensor, nn.Parameter)


def forward_type(record: Any) -> tuple[torch.device, torch.dtype]:
    """Return the device and dtype that FSDP2 gives the whole parameter in a forward."""
    return record.device, getattr(record, "param_dtype", None) or record.sharded_param.dtype


def copy_fsdp_casts(module: nn.Module, copy: nn.Module) -> None:
    """If FSDP2 manages `module`, cast the inputs and outputs of `copy` as it does."""
    if not is_fsdp_unit(module):
        return
    policy = module._get_fsdp_state()._mp_policy  # type: ignore[operator]
    input_type = policy.param_dtype if policy.cast_forward_inputs else None

    def cast(value: Any, dtype: torch.dtype | None) -> Any:
        if dtype is None:
            return value
        return tree_map(value, lambda t: t.to(dtype) if t.is_floating_point() else t)

    copy.register_forward_pre_hook(lambda _, *inputs: cast(inputs, input_type), with_kwargs=True)
    copy.register_forward_hook(lambda _, args, output: cast(output, policy.output_dtype))


def data_mesh(record: Any) -> Any:
    return record.mesh_info.mesh


def uses_local_sgd(ddp: nn.parallel.DistributedDataParallel) -> bool:
    hooks = getattr(ddp, "_comm_hooks", ())
    return any("localsgd" in getattr(hook, "__name__", "").lower() for hook, _ in hooks)


def takes_uneven_inputs(ddp: nn.parallel.DistributedDataParallel) -> bool:
    """Whether DDP has run under `Join`, where a rank that runs out of batches takes no steps."""
    return bool(ddp._join_config.enable)


def flat_shard(parameter: Tensor | None) -> Tensor | None:
    """Return this rank's part of an FSDP1 or ZeRO-3 parameter, and None for any other."""
    shard: Tensor | None = getattr(parameter, "_local_shard", getattr(parameter, "ds_tensor", None))
    # With use_orig_params a parameter stays a view of the shard, and others stand in for it.
    return parameter if shard is None and hasattr(parameter, "_fsdp_flattened") else shard
