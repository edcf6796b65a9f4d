"""Copies the training's state to the host, and back into the same tensors."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from tensorvitals.capture.model_index import TensorRefs
from tensorvitals.torch_internals import has_own_dispatch, local_shard, unobserved
from tensorvitals.torch_internals.pytree import tensor_leaves, tree_map

_ALIGNMENT = 64
_SAMPLE_SIZE = 16384  # values of a weight


class TrainingState(NamedTuple):
    """Where the tensors are that training changes. Frozen weights are not among them."""

    weights: list[Tensor]
    buffers: TensorRefs
    optimizers: list[Optimizer]

    def named_buffers(self) -> dict[str, Tensor]:
        pairs = zip(self.buffers.refs, self.buffers.tensors(), strict=True)
        return {
            ref.name: buffer
            for ref, buffer in pairs
            if buffer is not None and not nn.parameter.is_lazy(buffer) and is_plain(buffer)
        }

    def updated(self) -> list[Tensor]:
        """Return this rank's part of the weights and of the optimizers' state."""
        states = [list(optimizer.state.values()) for optimizer in self.optimizers]
        return list(map(local_shard, [*self.weights, *tensor_leaves(states)]))

    def size(self) -> int:
        """Return the bytes that a snapshot needs."""
        tensors = [*self.updated(), *map(local_shard, self.named_buffers().values())]
        return max(sum(map(_aligned_size, tensors)), _ALIGNMENT)


class _Exchange(NamedTuple):
    """The steps of swapping two tensors, in a form that can be repeated after an interrupt."""

    writes: list[tuple[Tensor, Tensor]]  # each target with its value
    swapped_after: set[int]


def is_plain(tensor: Tensor) -> bool:
    """Return whether this rank's part of a tensor is an ordinary array of values."""
    local = local_shard(tensor)
    is_special = local.is_nested or local.is_quantized or local.is_meta or has_own_dispatch(local)
    return local.layout == torch.strided and not is_special


def with_inner(optimizer: Optimizer) -> list[Optimizer]:
    """Return an optimizer and those that hold its state, as in ZeroRedundancyOptimizer."""
    return [optimizer, *(part for part in vars(optimizer).values() if isinstance(part, Optimizer))]


class Snapshot:
    """A copy of a `TrainingState` in one flat `buffer` on the host.

    From a GPU, the weights and the optimizers' state are copied on another stream, while the next
    forward and backward run. Call `finish` before the next update.
    """

    def __init__(self, state: TrainingState, buffer: Tensor, streams: dict[Any, Any]) -> None:
        self.buffer = buffer
        self._state = state
        self._streams = streams  # by device
        self._is_pinned = bool(streams) and buffer.is_pinned()
        self._offset = 0
        self._devices: dict[int, torch.device] = {}  # of the originals, by the id of each copy
        self._pending: list[tuple[Tensor, Tensor]] = []  # each copy with its original
        self._swapped: set[int] = set()  # the ids of the copies that hold the model's own values
        self._exchange: _Exchange | None = None
        with unobserved():
            self._buffers = tree_map(state.named_buffers(), self._place)
            self._copy(self._pending)  # on the current stream, since a forward changes them
            self._pending = []
            self._weights = list(map(self._place, state.weights))
            self._optimizer_states = [
                {key: tree_map(value, self._place) for key, value in optimizer.state.items()}
                for optimizer in state.optimizers
            ]
            self._copy([pair for pair in self._pending if pair[1].device not in streams])
            for device, stream in streams.items():
                stream.wait_stream(torch.cuda.current_stream(device))
                with torch.cuda.stream(stream):
                    self._copy([pair for pair in self._pending if pair[1].device == device])
        if not streams:
            self._pending = []

    def finish(self) -> None:
        """Have the device complete the copy before any later work. The host does not wait."""
        if self._pending:
            for device, stream in self._streams.items():
                torch.cuda.current_stream(device).wait_stream(stream)
            self._pending = []

    def gain(self) -> float:
        """Estimate from the gradients by how much these weights would lower the step's loss."""
        self._wait()
        total = 0.0
        with unobserved():
            for weight, copy in zip(self._state.weights, self._weights, strict=True):
                gradient = weight.grad
                if gradient is None or not (is_plain(gradient) and _can_hold(weight, copy)):
                    continue
                stride = copy.numel() // _SAMPLE_SIZE | 1
                parts = (local_shard(t).flatten()[::stride] for t in (gradient, weight, copy))
                slope, now, then = (part.real.cpu().float() for part in parts)
                total += float(slope @ (now - then)) * weight.numel() / max(len(now), 1)
        return total

    def swap_weights(self, to_snapshot: bool) -> None:
        """Give the model these weights, or its own again. It can be repeated."""
        with unobserved():
            self._finish_exchange()
            # Going back in reverse order is right even for tensors that share memory.
            for live, copy in list(self._pairs({}))[:: 1 if to_snapshot else -1]:
                if (id(copy) in self._swapped) != to_snapshot:
                    self._wait()
                    # Through `data`, since a graph of the coming step may already hold the tensor.
                    writes = [(live.data, copy.clone()), (copy, live.to("cpu", copy=True))]
                    self._exchange = _Exchange(writes, self._swapped ^ {id(copy)})
                    self._finish_exchange()

    def restore(self) -> None:
        """Write the copy back, in place wherever a tensor still has its shape."""
        self._wait()
        with unobserved():
            for live, copy in self._pairs(self._state.named_buffers()):
                live.copy_(copy)
            for optimizer, kept in zip(self._state.optimizers, self._optimizer_states, strict=True):
                self._restore_table(optimizer.state, kept)

    def _finish_exchange(self) -> None:
        if (exchange := self._exchange) is not None:
            for target, value in exchange.writes:
                target.copy_(value)
            self._swapped = exchange.swapped_after
            self._exchange = None

    def _place(self, tensor: Tensor) -> Tensor:
        local = local_shard(tensor).detach()
        part = self.buffer[self._offset : self._offset + local.nbytes]
        self._offset += _aligned_size(local)
        copy = part.view(local.dtype).view(local.shape)
        self._devices[id(copy)] = local.device
        self._pending.append((copy, local))
        return copy

    def _copy(self, pairs: Sequence[tuple[Tensor, Tensor]]) -> None:
        for copy, original in pairs:
            copy.copy_(original, non_blocking=self._is_pinned and original.is_cuda)

    def _wait(self) -> None:
        for device in self._streams:
            torch.cuda.synchronize(device)
        self._pending = []

    def _pairs(self, buffers: dict[str, Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield each weight, and each of `buffers`, with its copy."""
        pairs = [*zip(self._state.weights, self._weights, strict=True)]
        pairs += [(buffers[name], copy) for name, copy in self._buffers.items() if name in buffers]
        for live, copy in pairs:
            if _can_hold(live, copy):
                yield local_shard(live).detach(), copy

    def _restore_table(self, table: dict[Any, Any], kept: dict[Any, Any]) -> None:
        for key in [key for key in table if key not in kept]:
            del table[key]
        for key, value in kept.items():
            live = table.get(key)
            if isinstance(live, dict) and isinstance(value, dict):
                self._restore_table(live, value)
            elif isinstance(live, Tensor) and isinstance(value, Tensor) and _can_hold(live, value):
                local_shard(live).detach().copy_(value)
            else:
                table[key] = tree_map(value, lambda t: t.to(self._devices[id(t)], copy=True))


def _can_hold(live: Tensor, copy: Tensor) -> bool:
    local = local_shard(live)
    is_expanded = 0 in local.stride() and local.numel() > 1
    is_writable = not (is_expanded or local.is_inference())
    return is_writable and (local.shape, local.dtype) == (copy.shape, copy.dtype)


def _aligned_size(tensor: Tensor) -> int:
    return -(-tensor.numel() * tensor.element_size() // _ALIGNMENT) * _ALIGNMENT
