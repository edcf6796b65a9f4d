"""The device memory that results are written to."""

import contextlib
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tensorvitals.torch_internals import current_cuda_stream

T = TypeVar("T")
# Consecutive PACKED records: their offset in the block, and the entry and size of each.
Records = tuple[int, NDArray[np.int64], NDArray[np.int64]]

_FIRST_WORDS = 1 << 15
_MAX_CONSTANTS = 256
_WITH_STREAMS = ("cuda", "xpu")
_WITH_EVENTS = (*_WITH_STREAMS, "mps")


class HostCopy(NamedTuple):
    """A result buffer's contents, being copied to the host."""

    words: NDArray[np.int64]  # valid only once the event has completed
    descriptors: list[int]
    records: list[Records]
    event: Any  # None if the copy is done


def stream_key(device: torch.device) -> Hashable:
    """Return what identifies the device's current stream, or None if it has no streams."""
    kind = device.type
    if kind == "cuda":
        return current_cuda_stream(device.index)
    return getattr(torch, kind).current_stream(device) if kind in _WITH_STREAMS else None


class ResultBuffer:
    """A block of 64-bit words, and the constants that measuring needs, for one stream of a device.

    All of it is allocated, written and copied on that stream. So the stream's own order lets the
    block be used again as soon as its copy is queued, and no stream ever waits for another.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.kind = device.type
        self.block = self.zeros(_FIRST_WORDS)
        self.used = 0
        self.descriptors: list[int] = []  # as partials.py defines them
        self.records: list[Records] = []
        self.stream_key = stream_key(device)
        self._stream = None
        if self.kind in _WITH_STREAMS:
            self._stream = getattr(torch, self.kind).current_stream(device)
        self._constants: dict[Hashable, Any] = {}
        self._is_cleared = True  # the free words are all zero

    def zeros(self, words: int) -> Tensor:
        # An inference tensor could not be written once that mode has ended.
        with torch.inference_mode(False):
            return torch.zeros(words, dtype=torch.int64, device=self.device)

    def reserve(self, words: int) -> int:
        """Return the offset of that many free words. The block may move."""
        offset = self.used
        end = self.used + words
        if end > self.block.numel():
            larger = self.zeros(2 * end)
            larger[:offset].copy_(self.block[:offset])
            self.block = larger
        self.used = end
        return offset

    def reserve_zeros(self, words: int) -> int:
        """Like `reserve`, for words that are zero. One launch serves all calls until the copy."""
        if not self._is_cleared:
            self.block[self.used :].zero_()
            self._is_cleared = True
        return self.reserve(words)

    def write(self, values: Tensor, dtype: torch.dtype) -> int:
        """Copy the values into the block as `dtype`, and return their offset."""
        offset = self.reserve(-(-values.numel() * dtype.itemsize // 8))
        first = offset * 8 // dtype.itemsize
        room = self.block.view(dtype)[first : first + values.numel()]
        (room.view_as(values) if values.dim() > 1 else room).copy_(values)
        return offset

    def on_stream(self) -> contextlib.AbstractContextManager[Any]:
        """Make the buffer's device and stream the current ones."""
        if self._stream is None:
            return contextlib.nullcontext()
        backend = getattr(torch, self.kind)
        is_current = backend.current_device() == self.device.index
        if is_current and stream_key(self.device) == self.stream_key:
            return contextlib.nullcontext()
        stack = contextlib.ExitStack()
        stack.enter_context(backend.device(self.device))
        stack.enter_context(backend.stream(self._stream))
        return stack

    def upload(self, array: NDArray[Any]) -> Tensor:
        host = torch.from_numpy(array)
        if self._stream is None:
            return host.to(self.device)
        # Torch does not hand out the pinned memory again until the copy is done.
        return host.pin_memory().to(self.device, non_blocking=True)

    def constant(self, key: Hashable, make: Callable[[], NDArray[Any]]) -> Tensor:
        """Return the array on the device, uploading it unless it is cached."""
        return self.cached(key, lambda: self.upload(make()))

    def table(self, words: bytes) -> Tensor:
        """Return these 64-bit words on the device. Most steps repeat those of an earlier one."""
        return self.constant(words, lambda: np.frombuffer(bytearray(words), np.int64))

    def cached(self, key: Hashable, make: Callable[[], T]) -> T:
        """Return what `make` gave for this key, if it is still in the LRU cache."""
        constant: T | None = self._constants.pop(key, None)
        if constant is None:
            constant = make()
            if len(self._constants) >= _MAX_CONSTANTS:
                del self._constants[next(iter(self._constants))]
        self._constants[key] = constant
        return constant

    def copy_to_host(self) -> HostCopy:
        """Start the copy of what was written, and empty the block."""
        written = self.block[: self.used]
        descriptors = self.descriptors
        records = self.records
        self.used = 0
        self.descriptors = []
        self.records = []
        self._is_cleared = False
        has_stream = self._stream is not None
        with self.on_stream():
            words = torch.empty_like(written, device="cpu", pin_memory=has_stream)
            if self.kind not in _WITH_EVENTS:
                return HostCopy(words.copy_(written).numpy(), descriptors, records, None)
            words.copy_(written, non_blocking=True)
            event = getattr(torch, self.kind).Event()
            if has_stream:
                event.record(self._stream)
            else:
                event.record()
        return HostCopy(words.numpy(), descriptors, records, event)
