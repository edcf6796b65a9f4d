"""The manifest lists the shards that make up a store. Replacing it commits a change."""

import dataclasses
import json
import re
import zlib
from pathlib import Path
from typing import Any

from tensorvitals.core import interrupts
from tensorvitals.core.errors import ReadError
from tensorvitals.core.utils import strict_json
from tensorvitals.core.utils.permissions import permission_message
from tensorvitals.samples.schema import Schema, checked

FORMAT = 1
NAME = "_manifest.json"
PENDING_NAME = "_manifest.json.hidden"
SHARD_NAME = re.compile(r"\d{12}-[0-9a-f]{8}\.parquet")
HEAD_BYTES = len('{"crc32":"12345678",')


@dataclasses.dataclass(frozen=True)
class Shard:
    """The manifest's entry for one Parquet file."""

    file: str
    rows: int
    weight: int  # the bytes that its rows take in memory
    size: int
    data_size: int  # where the checksums and the footer begin
    crc32: int  # of the bytes from `data_size` on
    counts: dict[str, list[list[Any]]]  # field -> [values, how often each occurs]
    ranges: dict[str, list[int]]  # field -> [least, greatest]
    state: str = "small"  # "small" (may be merged), "full" or "provisional" (may be replaced)


@dataclasses.dataclass(frozen=True)
class Manifest:
    """One commit of a store. `id` is random, and stays the same across its commits."""

    id: str
    schema: Schema
    index: list[str]
    shards: list[Shard]


def hidden(path: Path) -> Path:
    """Return the name that a shard has while it is not committed, which other tools ignore."""
    return path.with_name(f"_{path.name}.hidden")


def encode(manifest: Manifest) -> bytes:
    document = {"format": FORMAT, **vars(manifest), "shards": list(map(vars, manifest.shards))}
    rest = _compact(document)
    return _head(rest) + rest


def _compact(document: dict[str, Any]) -> bytes:
    return json.dumps(document, separators=(",", ":"), allow_nan=False).encode()[1:]


def _head(rest: bytes) -> bytes:
    return b'{"crc32":"%08x",' % zlib.crc32(rest)


def _matches_checksum(data: bytes, document: dict[str, Any]) -> bool:
    if data[:HEAD_BYTES] == _head(data[HEAD_BYTES:]):
        return True
    # An editor or a commit hook may have indented the file, or ended it with a newline.
    rest = _compact({key: value for key, value in document.items() if key != "crc32"})
    return bool(document["crc32"] == f"{zlib.crc32(rest):08x}")


def read(folder: Path) -> Manifest:
    path = folder / NAME
    try:
        data = path.read_bytes()
    except PermissionError as error:
        raise ReadError(permission_message(folder)) from error
    except OSError as error:
        interrupts.reraise_interrupt(error)
        raise ReadError(
            f"{folder} is not a sample store: cannot read {path} ({error.strerror})."
        ) from None
    try:
        document = strict_json.loads(data.decode("utf-8-sig"))
        if document["format"] > FORMAT:
            raise ReadError(
                f"{path} has format {document['format']}, and this version reads up to {FORMAT}. "
                "Upgrade tensorvitals."
            )
        if not _matches_checksum(data, document):
            raise ValueError("its checksum does not match")
        shards = [Shard(**shard) for shard in document["shards"]]
        if not all(SHARD_NAME.fullmatch(shard.file) for shard in shards):
            raise ValueError("it names a file that is not a shard")
        schema = checked(document["schema"]) if document["schema"] else {}
        return Manifest(document["id"], schema, document["index"], shards)
    except (ValueError, KeyError, TypeError) as error:
        interrupts.reraise_interrupt(error)
        raise ReadError(
            f"{path} is damaged ({error}). Restore it from a copy. "
            "The Parquet files beside it still open in other tools."
        ) from None
