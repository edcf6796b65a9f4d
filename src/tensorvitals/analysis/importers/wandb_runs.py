"""Reads the `.wandb` file in a W&B run's folder.

wandb has no reader in Python, only a service that it would start. So the LevelDB framing is read
here, and the records in it with wandb's own classes.
"""

import struct
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from tensorvitals.analysis.importers.json_logs import flatten
from tensorvitals.analysis.importers.log import Log
from tensorvitals.analysis.importers.tabular import TabularLog
from tensorvitals.core import read_limits
from tensorvitals.core.errors import ReadError
from tensorvitals.core.utils import strict_json

SUFFIX = ".wandb"

_SIGNATURE = b":W&B\xe1\xbe\x00"
_BLOCK_BYTES = 2**15
_HEADER = struct.Struct("<IHB")  # a fragment's checksum, length and kind
_WHOLE, _FIRST, _MIDDLE, _LAST = range(1, 5)
# `_step` counts the calls of `wandb.log`, so a trainer's own step is better.
_STEPS = ("global_step", "trainer/global_step", "train/global_step", "_step")


def read(path: Path, on_damage: Callable[[str], None]) -> Log:
    from google.protobuf.message import DecodeError

    record_type = _record_type(path)
    rows = []
    config: dict[str, Any] = {}
    title = None
    for payload in _payloads(path, on_damage):
        try:
            record = record_type.FromString(payload)
        except DecodeError:
            on_damage("a record cannot be decoded")
            continue
        if record.HasField("history"):
            step = {"_step": record.history.step.num} if record.history.HasField("step") else {}
            rows.append(step | _numbers(_items(record.history.item)))
        elif record.HasField("run") or record.HasField("config"):
            config |= _items([*record.run.config.update, *record.config.update])
            title = record.run.display_name or title
    names = set().union(*rows)
    axis = next((name for name in _STEPS if name in names), "_step")
    table = TabularLog(path, on_damage, unit="row")
    for number, row in enumerate(rows, 1):
        axes = {"global_step": row.pop(axis, None), "wall_time": row.get("_timestamp")}
        metrics = {name: value for name, value in row.items() if not name.startswith("_")}
        table.add(number, (axes | metrics).items())
    log = table.to_log()
    log.config = {name: value for name, value in config.items() if not name.startswith("_wandb")}
    log.title = title
    return log


def _record_type(path: Path) -> Any:
    try:
        from wandb.proto.wandb_internal_pb2 import Record
    except ImportError as error:
        raise ReadError(
            f'Reading {path} needs wandb ({error}). Install it: pip install "tensorvitals[wandb]"'
        ) from error
    return Record


def _payloads(path: Path, on_damage: Callable[[str], None]) -> Iterator[bytes]:
    """Yield the complete records. Damage costs the rest of its block."""
    parts: list[bytes] = []
    for kind, fragment in _fragments(path, on_damage):
        if kind in (_WHOLE, _FIRST):
            parts = [fragment]
        elif kind in (_MIDDLE, _LAST) and parts:
            parts.append(fragment)
        else:
            parts = []
        if len(parts) * _BLOCK_BYTES > read_limits.RECORD.most:
            on_damage(read_limits.RECORD.excess)
            parts = []
        if kind in (_WHOLE, _LAST) and parts:
            yield b"".join(parts)
            parts = []


def _fragments(path: Path, on_damage: Callable[[str], None]) -> Iterator[tuple[int, bytes]]:
    """Yield each fragment's kind and bytes, and the kind 0 where some are lost."""
    with path.open("rb") as file:
        block = file.read(_BLOCK_BYTES)
        if not _SIGNATURE.startswith(block[: len(_SIGNATURE)]):
            raise ReadError(
                f"{path} is not a W&B run's file. If it was copied as text, or is a Git LFS "
                "pointer, fetch the file itself."
            )
        at = len(_SIGNATURE)
        while block:
            while at + _HEADER.size <= len(block):
                checksum, length, kind = _HEADER.unpack_from(block, at)
                at += _HEADER.size + length
                if at > len(block) and len(block) < _BLOCK_BYTES:
                    return  # cut off, or still being written
                fragment = block[at - length : at]
                if zlib.crc32(bytes([kind]) + fragment) != checksum:
                    if checksum or length or kind:  # zeros are padding
                        on_damage("a record has a wrong checksum")
                    yield 0, b""
                    break
                yield kind, fragment
            block = file.read(_BLOCK_BYTES) if len(block) == _BLOCK_BYTES else b""
            at = 0


def _items(items: Iterable[Any]) -> dict[str, Any]:
    values = {}
    for item in items:
        with suppress(ValueError):
            values[item.key or ".".join(item.nested_key)] = strict_json.loads(item.value_json)
    return values


def _numbers(row: dict[str, Any]) -> dict[str, Any]:
    """Return a row's scalars. Images and histograms have a `_type`, and numbers such as a width."""
    flat = dict(flatten(row, "."))
    media = tuple(name.removesuffix("_type") for name in flat if name.endswith("._type"))
    return {
        name: value
        for name, value in flat.items()
        if (type(value) in (int, float) or value in ("NaN", "Infinity", "-Infinity"))
        and not name.startswith(media)
    }
