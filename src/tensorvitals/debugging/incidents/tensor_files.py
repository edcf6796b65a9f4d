"""Writes tensors as a safetensors file, a few megabytes at a time.

The library's writer needs every tensor on the CPU and contiguous at once, which for a model's
weights is a second copy of them.
"""

import math
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
from torch import Tensor

from tensorvitals.core.utils.permissions import private_opener
from tensorvitals.store.format.dumps import safetensors_header

_CHUNK_BYTES = 4 << 20


class OutOfTimeError(Exception):
    """The deadline passed while the file was being written."""


def save_file(tensors: Mapping[str, Tensor], path: Path, deadline: float = math.inf) -> None:
    """Write a new file that only its owner can read. `deadline` is a `time.monotonic()` value."""
    header, offsets = safetensors_header(
        [
            (name, str(t.dtype).removeprefix("torch."), t.shape, t.numel() * t.element_size())
            for name, t in tensors.items()
        ]
    )
    values = list(tensors.values())
    with open(path, "xb", opener=private_opener) as file:
        file.write(header)
        for index in offsets:
            for chunk in _chunks(values[index].detach()):
                if time.monotonic() > deadline:
                    raise OutOfTimeError
                # A copy, because `numpy()` would mark the training's storage as not resizable.
                dense = torch.empty(chunk.shape, dtype=chunk.dtype, device="cpu").copy_(chunk)
                file.write(dense.view(-1).view(torch.uint8).numpy().data)


def _chunks(tensor: Tensor) -> Iterator[Tensor]:
    """Yield views that cover the tensor in row-major order."""
    size = tensor.numel() * tensor.element_size()
    if size <= _CHUNK_BYTES:
        yield from [tensor] if size else []
    elif len(tensor) == 1:
        yield from _chunks(tensor[0])
    else:
        for part in tensor.split(max(len(tensor) * _CHUNK_BYTES // size, 1)):
            yield from _chunks(part)
