"""Allocates the memory of snapshots, on the host or in files, within a budget."""

import mmap
import os
import shutil
import tempfile
from pathlib import Path

import psutil
import torch
from torch import Tensor

from tensorvitals import torch_internals
from tensorvitals.capture.memory.limits import in_use, limits
from tensorvitals.debugging.incidents.options import Recovery

_OF_FREE = 0.25  # the most to take of the free memory or disk, for all ranks of a host


class Storage:
    """Hands out flat byte tensors, and takes them back for reuse."""

    def __init__(self, options: Recovery, world_size: int) -> None:
        self.folder = None if options.folder is None else Path(options.folder).expanduser()
        self._max_bytes = options.max_bytes
        self._world_size = world_size
        self._budget: int | None = None
        self._spare: list[Tensor] = []
        self._has_pinned = False

    def budget(self) -> int:
        """Return the bytes that this rank may use. The first call looks at what is free."""
        if self._budget is None:
            on_host = min(self._world_size, max(torch.cuda.device_count(), 1))
            ranks = int(os.environ.get("LOCAL_WORLD_SIZE") or on_host)
            self._budget = min(self._max_bytes, int(self._free() * _OF_FREE / ranks))
        return self._budget

    def footprint(self, size: int, from_gpu: bool) -> int:
        """Return the bytes that a request takes. torch rounds pinned memory up to a power of 2."""
        return 1 << (size - 1).bit_length() if from_gpu and self.folder is None else size

    def take(self, size: int, from_gpu: bool, reserve: int) -> Tensor:
        """Return at least `size` bytes, and keep `reserve` more such buffers ready.

        They are allocated together, since memory that grows by steps would look like a leak.
        """
        self._spare = [buffer for buffer in self._spare if len(buffer) >= size][: reserve + 1]
        while len(self._spare) <= reserve:
            self._spare.append(self._allocate(self.footprint(size, from_gpu), from_gpu))
        return self._spare.pop()

    def give_back(self, buffer: Tensor) -> None:
        self._spare.append(buffer)

    def release(self) -> None:
        self._spare.clear()
        if self._has_pinned:
            self._has_pinned = False
            torch_internals.release_pinned_memory()

    def _free(self) -> int:
        if self.folder is not None:
            self.folder.mkdir(parents=True, exist_ok=True)
            return shutil.disk_usage(self.folder).free
        known = limits(None)
        room = (known[name] - in_use(None) for name in ("cgroup", "address_space") if known[name])
        return int(min([psutil.virtual_memory().available, *room]))

    def _allocate(self, size: int, from_gpu: bool) -> Tensor:
        if self.folder is None:
            self._has_pinned |= from_gpu
            return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=from_gpu).zero_()
        # The file is private and has no name, so not even a killed process leaves it behind.
        with tempfile.TemporaryFile(dir=self.folder) as file:
            # A write to a mapping on a full disk would kill the process, so the space comes first.
            block = bytes(min(size, 1 << 24))
            for start in range(0, size, len(block)):
                file.write(block[: size - start])
            file.flush()
            return torch.frombuffer(mmap.mmap(file.fileno(), size), dtype=torch.uint8).zero_()
