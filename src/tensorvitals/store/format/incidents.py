"""Writes and checks the checksums of an incident's folder, without importing torch."""

import json
import zlib
from pathlib import Path

from tensorvitals.core.utils import atomic_io
from tensorvitals.store.format import jsonl, layout
from tensorvitals.store.format.jsonl import CorruptFileError, Document

INDEX = "incident.json"
TENSOR_FILES = ("weights", "step", "operands", "stats")
_CHUNK_BYTES = 2**22


def folders(run: Path) -> list[Path]:
    return sorted(run.glob(f"{layout.INCIDENTS_FOLDER}/[0-9]*"))


def tensor_file_path(folder: Path, part: str) -> Path:
    return folder / f"{part}.safetensors"


def write_index(folder: Path, index: Document) -> None:
    """Write `incident.json`. Call this last, since it holds the checksums of the other files."""
    checksums = {part: _checksum(tensor_file_path(folder, part)) for part in TENSOR_FILES}
    text = json.dumps({**index, "checksums": checksums}, allow_nan=False)
    atomic_io.write_file(folder / INDEX, jsonl.with_checksum(text), private=True)


def read_index(folder: Path) -> Document:
    return jsonl.decode((folder / INDEX).read_bytes())


def check_tensor_file(folder: Path, part: str, index: Document) -> None:
    if _checksum(tensor_file_path(folder, part)) != index.get("checksums", {}).get(part):
        raise CorruptFileError("its checksum does not match")


def _checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb", buffering=0) as file:
        while chunk := file.read(_CHUNK_BYTES):
            checksum = zlib.crc32(chunk, checksum)
    return checksum
