"""Counts what fills memory at the moment that an allocation fails. It allocates no tensor."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from tensorvitals import torch_internals
from tensorvitals.capture.model_index import ModelIndex
from tensorvitals.torch_internals.pytree import tensor_leaves
from tensorvitals.torch_internals.saved import held_by

_MAX_NODES = 100_000


def memory_breakdown(
    model_index: ModelIndex,
    optimizers: list[Optimizer],
    live_tensors: list[Tensor],
    device: torch.device | None,
) -> dict[str, int]:
    """Return bytes on `device`, or else on the host. A storage counts in its first category.

    Activations are the tensors `live_tensors` and all that their graphs hold for backward.
    """
    seen: set[int | None] = {None}

    def count(tensors: Iterable[Tensor | None]) -> int:
        total = 0
        for tensor in tensors:
            if tensor is None or (tensor := _local(tensor)).layout != torch.strided:
                continue
            is_here = tensor.is_cpu if device is None else tensor.device == device
            if is_here and (storage := torch_internals.storage_id(tensor)) not in seen:
                seen.add(storage)
                total += torch_internals.storage_bytes(tensor)
        return total

    weights = [weight for weight in model_index.parameters.tensors() if weight is not None]
    states = [state for optimizer in optimizers for state in optimizer.state.values()]
    with torch_internals.unobserved():
        return {
            "weights": count([*weights, *model_index.buffers.tensors()]),
            "gradients": count(weight.grad for weight in weights if weight.is_leaf),
            "optimizer": count(tensor_leaves(states)),
            "activations": count(live_tensors) + count(_held_for_backward(live_tensors)),
            "all_gradients": _trainable_bytes(weights),
            "all_optimizer": sum(map(_expected_state, optimizers)),
        }


def _local(tensor: Tensor) -> Tensor:
    """Return a DTensor's shard. Other subclasses are not unwrapped, which could block on ranks."""
    return torch_internals.local_shard(tensor) if hasattr(tensor, "placements") else tensor


def _held_for_backward(tensors: list[Tensor]) -> Iterator[Tensor]:
    pending: list[Any] = [tensor.grad_fn for tensor in tensors]
    visited = {None}
    while pending and len(visited) < _MAX_NODES:
        if (node := pending.pop()) not in visited:
            visited.add(node)
            pending += [child for child, _ in node.next_functions]
            yield from held_by(node)


def _trainable_bytes(weights: list[Tensor]) -> int:
    shards = (_local(w) for w in weights if w.requires_grad and not torch.nn.parameter.is_lazy(w))
    return sum(shard.numel() * shard.element_size() for shard in shards)


def _expected_state(optimizer: Optimizer) -> int:
    """Estimate the state after the first update, for the optimizers that are most used."""
    total = 0
    for group in optimizer.param_groups:
        copies = 0
        if isinstance(optimizer, torch.optim.Adam | torch.optim.AdamW):
            copies = 2 + bool(group.get("amsgrad"))
        elif isinstance(optimizer, torch.optim.SGD):
            copies = bool(group.get("momentum"))
        total += copies * _trainable_bytes(group["params"])
    return total
