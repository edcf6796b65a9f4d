"""The device memory that results are written to."""

import contextlib
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from numpy.typing import NDArray
from torch import Tensor

_FIRST_WORDS = 1 << 15
_MAX_CONSTANTS = 256
_WITH_STREAMS = ("cuda", "xpu")


class HostCopy(NamedTuple):
    """A result buffer's contents, being copied to the host."""

    words: Tensor  # on the host; valid only once the event has completed
    descriptors: list[int]
    event: Any  # None if the copy is done


def current_stream(device: torch.device) -> Any:
    if device.type in _WITH_STREAMS:
        return getattr(torch, device.type).current_stream(device)
    return None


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
        self._stream = current_stream(device)
        self._constants: dict[Hashable, Tensor] = {}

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

    def write(self, values: Tensor, dtype: torch.dtype) -> int:
        """Copy the values into the block as `dtype`, and return their offset."""
        offset = self.reserve(-(-values.numel() * dtype.itemsize // 8))
        self.block[offset : self.used].view(dtype)[: values.numel()].view_as(values).copy_(values)
        return offset

    def on_stream(self) -> contextlib.AbstractContextManager[Any]:
        """Make the buffer's device and stream the current ones."""
        stack = contextlib.ExitStack()
        if self._stream is not None:
            backend = getattr(torch, self.kind)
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
        """Return the array on the device, uploading it unless it is in the LRU cache."""
        constant = self._constants.pop(key, None)
        if constant is None:
            constant = self.upload(make())
            if len(self._constants) >= _MAX_CONSTANTS:
                del self._constants[next(iter(self._constants))]
        self._constants[key] = constant
        return constant

    def copy_to_host(self) -> HostCopy:
        """Start the copy of what was written, and empty the block."""
        written = self.block[: self.used]
        descriptors = self.descriptors
        self.used = 0
        self.descriptors = []
        has_stream = self._stream is not None
        with self.on_stream():
            words = torch.empty_like(written, device="cpu", pin_memory=has_stream)
            if not has_stream and self.kind != "mps":
                return HostCopy(words.copy_(written), descriptors, None)
            words.copy_(written, non_blocking=True)
            event = getattr(torch, self.kind).Event()
            event.record()
        return HostCopy(words, descriptors, event)
