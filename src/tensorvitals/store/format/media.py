"""Stores media: PNG for images, safetensors for large arrays, and a line of JSON for the rest.

A file is named by the hash of its bytes, which serves as its checksum and deduplicates repeats.
"""

import dataclasses
import hashlib
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tensorvitals.core.errors import ReadError
from tensorvitals.core.media.images import png_bytes, to_pil
from tensorvitals.core.records import PRIVATE_MEDIA_KINDS, Media
from tensorvitals.core.secrets.redact import redact_strings
from tensorvitals.core.utils import decompress
from tensorvitals.core.utils.permissions import permission_message
from tensorvitals.store.format.jsonl import CorruptFileError, Document, as_read_error

_INLINE_KINDS = ("histogram", "pr_curve")
_TEXT_KEYS = ("text", "caption", "labels")
_FILE_NAME = re.compile(r"[0-9a-f]{32}\.(png|safetensors)")


def redacted(media: Media) -> Media:
    """Return `media` with the secrets in its text, caption or labels masked."""
    texts = {key: media.data[key] for key in _TEXT_KEYS if key in media.data}
    return dataclasses.replace(media, data={**media.data, **redact_strings(texts)})


def shared_entry(entry: Document) -> Document:
    """Return what other users may read of an entry."""
    if entry["kind"] not in PRIVATE_MEDIA_KINDS:
        return entry
    return {key: entry[key] for key in ("step", "time", "name", "kind")}


def pack(media: Media) -> tuple[Document, dict[str, bytes]]:
    """Return the entry for the log, and the files by name."""
    arrays = {key: v for key, v in media.data.items() if isinstance(v, np.ndarray)}
    data = {key: v for key, v in media.data.items() if key not in arrays}
    entry = {"step": media.step, "time": media.time, "name": media.name, "kind": media.kind}
    if media.kind in _INLINE_KINDS:
        return entry | {"data": data, "lists": {k: v.tolist() for k, v in arrays.items()}}, {}
    if media.kind == "image":
        files = [(png_bytes(to_pil(pixels)), "png") for pixels in arrays["pixels"]]
    else:
        files = [(_safetensors(arrays), "safetensors")] if arrays else []
    names = [f"{_digest(contents)}.{suffix}" for contents, suffix in files]
    by_name = {name: contents for name, (contents, _) in zip(names, files, strict=True)}
    return entry | {"data": data, "files": names}, by_name


def unpack(entry: Document, folder: Path, rank: int) -> Media:
    data = _StoredMediaData(entry, folder)
    return Media(entry["step"], entry["time"], entry["name"], entry["kind"], data, rank)


class _StoredMediaData(Mapping[str, Any]):
    """The `data` of a stored `Media`. It reads its files on each access, and caches nothing."""

    def __init__(self, entry: Document, folder: Path) -> None:
        self._entry = entry
        self._folder = folder

    def __getitem__(self, key: str) -> Any:
        if key in (data := self._plain_data()):
            return redact_strings(data[key]) if key in _TEXT_KEYS else data[key]
        return self._arrays()[key]

    def __iter__(self) -> Iterator[str]:
        return iter([*self._arrays(), *self._plain_data()])

    def __len__(self) -> int:
        return len(list(iter(self)))

    def __repr__(self) -> str:
        return f"<data of {len(self._entry.get('files', ()))} files>"

    def _plain_data(self) -> Document:
        if "data" not in self._entry:  # the entry is from the log that other users may read
            what = f"the {self._entry['kind']} {self._entry['name']!r}"
            raise ReadError(permission_message(what)) from PermissionError()
        data: Document = self._entry["data"]
        return data

    def _arrays(self) -> dict[str, Any]:
        contents = [self._read(name) for name in self._entry.get("files", ())]
        if not contents:
            return {key: np.array(items) for key, items in self._entry.get("lists", {}).items()}
        if self._entry["kind"] == "image":
            try:
                return {"pixels": decompress.pixels(contents)}
            except ValueError as error:
                path = self._folder / self._entry["files"][0]
                raise ReadError(f"Cannot read {path}: {error}.") from None
        from safetensors.numpy import load

        return load(contents[0])

    def _read(self, name: str) -> bytes:
        if not _FILE_NAME.fullmatch(name):
            raise ReadError(f"The media log beside {self._folder} names a strange file, {name!r}.")
        with as_read_error(path := self._folder / name):
            return checked_bytes(path)


def paths(entries: Iterable[Document], folder: Path) -> list[Path]:
    names = {name for entry in entries for name in entry.get("files", ())}
    return [folder / name for name in sorted(names) if _FILE_NAME.fullmatch(name)]


def checked_bytes(path: Path) -> bytes:
    contents = path.read_bytes()
    if _digest(contents) != path.stem:
        raise CorruptFileError("its checksum does not match")
    return contents


def _digest(contents: bytes) -> str:
    return hashlib.sha256(contents).hexdigest()[:32]


def _safetensors(arrays: dict[str, Any]) -> bytes:
    from safetensors.numpy import save

    return save(arrays)
