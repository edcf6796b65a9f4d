"""Stores whole tensors in safetensors files, with a log that says where each one lies.

The log has each tensor's offset and checksum, so that one can be read without any other.
"""

import functools
import json
import math
import os
import re
import struct
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from tensorvitals.core.records import TensorDump
from tensorvitals.core.saved_tensor import SavedTensor, decode
from tensorvitals.core.utils import atomic_io
from tensorvitals.store.format import layout
from tensorvitals.store.format.jsonl import CorruptFileError, Document, as_read_error

# What safetensors calls each dtype that can be saved.
DTYPES = {
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
    "bool": "BOOL",
    "bfloat16": "BF16",
    "complex64": "C64",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "float8_e5m2fnuz": "F8_E5M2FNUZ",
    "float8_e8m0fnu": "F8_E8M0",
}
_FILE_NAME = re.compile(r"\d+-[0-9a-f]+\.safetensors")


def safetensors_header(
    tensors: Sequence[tuple[str, str, Sequence[int], int]],
) -> tuple[bytes, dict[int, int]]:
    """Lay out a safetensors file for a writer that writes the tensors' bytes itself.

    The library's writer copies every tensor into one buffer, and does not report offsets.

    Args:
        tensors: The name, dtype, shape and size in bytes of each tensor.

    Returns:
        The file's header, and each tensor's offset in the file by its index, in file order.
    """
    element_sizes = [size // max(math.prod(shape), 1) for _, _, shape, size in tensors]
    header = {}
    starts = {}
    end = 0
    # The widest dtype first, so that every tensor is aligned for readers that map the file.
    for index in sorted(range(len(tensors)), key=lambda index: -element_sizes[index]):
        name, dtype, shape, size = tensors[index]
        if dtype not in DTYPES:
            raise ValueError(f"safetensors cannot hold {name}, which is {dtype}")
        header[name] = {"dtype": DTYPES[dtype], "shape": shape, "data_offsets": [end, end + size]}
        starts[index] = end
        end += size
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    head = struct.pack("<Q", len(text)) + text
    return head, {index: len(head) + start for index, start in starts.items()}


def pack(items: Sequence[TensorDump]) -> tuple[Document, list[atomic_io.Bytes]]:
    """Return the log entry and the file's chunks for some tensors of one step."""
    saved = [(at, item, item.data) for at, item in enumerate(items) if item.data is not None]
    head, offsets = safetensors_header(
        [(_key(item), item.dtype, item.shape, data.nbytes) for _, item, data in saved]
    )
    # The last field is the tensor's offset, size and checksum, or else why it was not saved.
    rows: list[list[Any]] = [[*i.series, i.call, i.dtype, i.shape, i.missing] for i in items]
    parts = []
    for index, offset in offsets.items():
        at, _, data = saved[index]
        rows[at][-1] = [offset, data.nbytes, zlib.crc32(data)]
        parts.append(data)
    step = items[0].step
    file = f"{step}-{os.urandom(4).hex()}.safetensors" if parts else None
    entry = {"step": step, "file": file, "header": [0, len(head), zlib.crc32(head)]}
    return entry | {"tensors": rows}, [head, *parts]


def path_of(entry: Document, folder: Path) -> Path | None:
    file = entry["file"]
    return folder / file if file and _FILE_NAME.fullmatch(file) else None


def check(entry: Document, path: Path) -> None:
    """Raise CorruptFileError unless the file's header and tensors match their checksums."""
    for location in (entry["header"], *(row[-1] for row in entry["tensors"])):
        if isinstance(location, list):
            _checked_bytes(path, *location)


def unpack(entry: Document, folder: Path, rank: int) -> Iterator[SavedTensor]:
    """Yield the tensors of a log entry. Their values are read only on request."""
    path = path_of(entry, folder) or folder
    for name, signal, slot, mode, call, dtype, shape, location in entry["tensors"]:
        is_saved = path != folder and isinstance(location, list) and dtype in DTYPES
        yield SavedTensor(
            name=name,
            signal=signal,
            step=entry["step"],
            rank=rank,
            slot=slot,
            call=call,
            mode=mode,
            dtype=dtype,
            shape=tuple(shape),
            missing=None if is_saved else str(location),
            _load=functools.partial(_read, path, dtype, tuple(shape), *location)
            if is_saved
            else None,
        )


def bytes_used(run: Path, rank: int) -> int:
    files = run.glob(f"rank-{rank}/attempt-*/{layout.DUMPS_FOLDER}/*.safetensors")
    return sum(file.stat().st_size for file in files)


def _key(item: TensorDump) -> str:
    name, signal, slot, mode = item.series
    return f"{mode}/{name}/{signal}/{slot}/{item.call}"


def _read(
    path: Path, dtype: str, shape: tuple[int, ...], offset: int, size: int, checksum: int
) -> NDArray[Any]:
    with as_read_error(path):
        data = _checked_bytes(path, offset, size, checksum)
    return decode(data, dtype, shape)


def _checked_bytes(path: Path, offset: int, size: int, checksum: int) -> bytearray:
    with path.open("rb", buffering=0) as file:
        if offset + size > os.fstat(file.fileno()).st_size:
            raise CorruptFileError("its end is missing")
        file.seek(offset)
        rest = memoryview(data := bytearray(size))
        while rest and (count := file.readinto(rest)):
            rest = rest[count:]
    if rest or zlib.crc32(data) != checksum:
        raise CorruptFileError("a checksum does not match")
    return data
