"""Tracks which graph nodes a tensor's values come from, through views and in-place writes."""

import itertools
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tensorvitals import torch_internals
from tensorvitals.core.utils.weak import WeakKeyDict, WeakValueDict

Port = tuple[str, int]  # a node, and the slot of one of its outputs

_MAX_WORK = 10_000  # for `np.shares_memory`. Past it, two regions are assumed to overlap.


class _Region(NamedTuple):
    """The bytes of a storage that a tensor covers."""

    start: int
    end: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


@dataclass(eq=False)
class _Memory:
    """One storage, with the last write to each region, which depends on the earlier ones."""

    origin: Port
    writes: dict[_Region | None, tuple[int, Port]] = field(default_factory=dict)


class _Value(NamedTuple):
    """The node output that produced a tensor, and the storage that the tensor views."""

    port: Port
    memory: _Memory
    since: int  # `port` already depends on the writes before this time


class DataFlow:
    """Maps each tensor of a trace to the node outputs that its values depend on.

    It keeps no tensor alive, so a traced forward takes no more memory than any other.
    """

    def __init__(self) -> None:
        self._values = WeakKeyDict[Tensor, _Value]()
        self._memories = WeakValueDict[int, _Memory]()
        self._clock = itertools.count()

    def knows(self, tensor: Tensor) -> bool:
        return self._value(tensor) is not None

    def sources(self, tensor: Tensor, parts: list[Tensor] | None = None) -> list[Port]:
        """Return the tensor's producer, then later writes to it, or to its views `parts`."""
        value = self._value(tensor)
        assert value is not None
        writes = value.memory.writes.items()
        later = [(region, port) for region, (at, port) in writes if at > value.since]
        read = [_region(part) for part in parts or [tensor]] if later else []
        return [value.port, *(p for region, p in later if any(_overlap(region, r) for r in read))]

    def define(self, tensor: Tensor, port: Port, is_write: bool = False) -> None:
        """Record `port` as the tensor's producer. `is_write` marks an in-place write."""
        known = self._value(tensor)
        memory = known.memory if known else _Memory(port)
        at = next(self._clock)
        if (storage := torch_internals.storage_id(tensor)) is not None:
            self._memories[storage] = memory
        if is_write:
            memory.writes[_region(tensor)] = at, port
        self._values[tensor] = _Value(port, memory, at)

    def _value(self, tensor: Tensor) -> _Value | None:
        if (value := self._values.get(tensor)) is not None:
            return value
        # Some aliases, such as nn.Parameter(x), are made by no op.
        memory = self._memories.get(torch_internals.storage_id(tensor) or 0)
        return _Value(memory.origin, memory, -1) if memory else None


def _region(tensor: Tensor) -> _Region | None:
    if tensor.layout != torch.strided or tensor.is_nested:
        return None
    size = tensor.element_size()
    shape = (*tensor.shape, size)
    strides = (*(size * step for step in tensor.stride()), 1)
    start = size * int(tensor.storage_offset())
    span = 1 + sum((count - 1) * step for count, step in zip(shape, strides, strict=True))
    return _Region(start, start + span if tensor.numel() else start, shape, strides)


def _overlap(first: _Region | None, second: _Region | None) -> bool:
    if first is None or second is None:
        return True
    if max(first.start, second.start) >= min(first.end, second.end):
        return False
    # Two columns interleave without overlapping. NumPy decides from the strides alone.
    blank = np.empty(max(first.end, second.end), np.uint8).data
    one, other = (np.ndarray(r.shape, np.uint8, blank, r.start, r.strides) for r in (first, second))
    try:
        return np.shares_memory(one, other, _MAX_WORK)  # type: ignore[arg-type]
    except RuntimeError:
        return True
