"""Whole tensors, in safetensors files, with a log that says where each one lies.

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


def pack(items: Sequence[TensorDump]) -> tuple[Document, list[atomic_io.Bytes]]:
    """Return the entry for the log, and the parts of the file. The items are of one step."""
    header = {}
    starts = {}
    rows = []
    parts = []
    end = 0
    # The widest first, so that every tensor is aligned for readers that map the file.
    for index in sorted(range(len(items)), key=lambda index: -_width(items[index])):
        if (data := (item := items[index]).data) is not None:
            name, signal, slot, mode = item.series
            starts[index] = end
            end = end + data.nbytes
            header[f"{mode}/{name}/{signal}/{slot}/{item.call}"] = {
                "dtype": DTYPES[item.dtype],
                "shape": item.shape,
                "data_offsets": [starts[index], end],
            }
            parts.append(data)
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    for index, item in enumerate(items):
        place: Any = item.missing
        if item.data is not None:
            place = [8 + len(text) + starts[index], item.data.nbytes, zlib.crc32(item.data)]
        rows.append([*item.series, item.call, item.dtype, item.shape, place])
    step = items[0].step
    file = f"{step}-{os.urandom(4).hex()}.safetensors" if parts else None
    head = struct.pack("<Q", len(text)) + text
    entry = {"step": step, "file": file, "header": [0, len(head), zlib.crc32(head)]}
    return entry | {"tensors": rows}, [head, *parts]


def path_of(entry: Document, folder: Path) -> Path | None:
    file = entry["file"]
    return folder / file if file and _FILE_NAME.fullmatch(file) else None


def check(entry: Document, path: Path) -> None:
    for place in (entry.get("header"), *(row[-1] for row in entry["tensors"])):
        if isinstance(place, list):
            _checked_bytes(path, *place)


def unpack(entry: Document, folder: Path, rank: int) -> Iterator[SavedTensor]:
    path = path_of(entry, folder) or folder
    for name, signal, slot, mode, call, dtype, shape, place in entry["tensors"]:
        is_saved = path != folder and isinstance(place, list) and dtype in DTYPES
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
            missing=None if is_saved else str(place),
            _load=functools.partial(_read, path, dtype, tuple(shape), *place) if is_saved else None,
        )


def bytes_used(run: Path, rank: int) -> int:
    files = run.glob(f"rank-{rank}/attempt-*/{layout.DUMPS_FOLDER}/*.safetensors")
    return sum(file.stat().st_size for file in files)


def _width(item: TensorDump) -> int:
    return 0 if item.data is None else item.data.nbytes // max(math.prod(item.shape), 1)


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
