"""The checksums of an incident's folder, which can be checked without torch."""

import json
import zlib
from pathlib import Path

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
    """Call this last, since it holds the checksums of the other files."""
    checksums = {part: _checksum(tensor_file_path(folder, part)) for part in TENSOR_FILES}
    text = json.dumps({**index, "checksums": checksums}, allow_nan=False)
    (folder / INDEX).write_bytes(jsonl.with_checksum(text))


def read_index(folder: Path) -> Document:
    data = (folder / INDEX).read_bytes()
    # The first versions wrote no checksums. One flipped bit cannot hide both signs of them.
    if b'"checksums": {' in data or b', "crc32": "' in data:
        return jsonl.decode(data)
    return jsonl.parse(data)


def check_tensor_file(folder: Path, part: str, index: Document) -> None:
    expected = index.get("checksums", {}).get(part)
    if expected is not None and _checksum(tensor_file_path(folder, part)) != expected:
        raise CorruptFileError("its checksum does not match")


def _checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb", buffering=0) as file:
        while chunk := file.read(_CHUNK_BYTES):
            checksum = zlib.crc32(chunk, checksum)
    return checksum
