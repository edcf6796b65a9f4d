"""Converts media to ordinary files, for services that have no native type for them."""

import io
import json
import re
import zlib
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from tensorvitals.core.media.images import png_bytes, to_pil
from tensorvitals.core.records import Media


def as_files(media: Media) -> dict[str, bytes]:
    """Return the contents by file name. Names are safe as paths, and differ from step to step."""
    stem = f"{safe_name(media.name)}_step{media.step}"
    data = media.data
    if media.kind == "image":
        pixels = data["pixels"]
        return {f"{stem}{mark}.png": png_bytes(to_pil(image)) for mark, image in numbered(pixels)}
    if media.kind == "text":
        return {f"{stem}.txt": data["text"].encode(errors="replace")}
    buffer = io.BytesIO()
    if media.kind == "tensor":
        np.save(buffer, data["values"], allow_pickle=False)
        return {f"{stem}.npy": buffer.getvalue()}
    if media.kind == "embedding":  # as the Embedding Projector reads them
        np.savetxt(buffer, data["vectors"], fmt="%.9g", delimiter="\t")
        files = {f"{stem}_vectors.tsv": buffer.getvalue()}
        if data["labels"] is not None:
            lines = "".join(re.sub(r"\s", " ", label) + "\n" for label in data["labels"])
            files[f"{stem}_labels.tsv"] = lines.encode(errors="replace")
        return files
    return {f"{stem}.json": json.dumps(dict(data), default=lambda array: array.tolist()).encode()}


def numbered(pixels: NDArray[np.uint8]) -> Iterable[tuple[str, NDArray[np.uint8]]]:
    """Yield each image of a batch, with a suffix that makes its name unique."""
    return ((f"_{at}" if len(pixels) > 1 else "", image) for at, image in enumerate(pixels))


def safe_name(name: str) -> str:
    """Return a name that is safe in a path. A checksum keeps sanitised names distinct."""
    safe = re.sub(r"[^A-Za-z0-9_/-]", "_", name)[:120]
    is_same = safe == name and not name.startswith("/")
    return (safe if is_same else f"{safe.lstrip('/')}-{checksum(name)}").replace("/", ".")


def checksum(text: str) -> str:
    return f"{zlib.crc32(text.encode(errors='replace')):08x}"
