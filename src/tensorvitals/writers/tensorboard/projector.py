"""Embeddings, which TensorBoard's projector reads from files beside the events."""

import hashlib
import io
import re
from pathlib import Path

import numpy as np

from tensorvitals.core.records import Media
from tensorvitals.core.utils import atomic_io
from tensorvitals.core.utils.formatting import printable
from tensorvitals.writers.tensorboard.events import as_text

CONFIG = "projector_config.pbtxt"
FOLDER = "projector"


def add_embedding(folder: Path, media: Media) -> None:
    np.savetxt(vectors := io.BytesIO(), media.data["vectors"], "%.9g", "\t")
    fields = f'tensor_path: "{_save(folder, vectors.getvalue())}"'
    if (labels := media.data["labels"]) is not None:
        lines = "".join(f"{_one_line(label)}\n" for label in labels)
        fields += f' metadata_path: "{_save(folder, lines.encode())}"'
    name = _quoted(f"{media.name}:{media.step:05d}")
    start = f"embeddings {{ tensor_name: {name} ".encode()
    config = folder / CONFIG
    earlier = config.read_bytes().splitlines() if config.exists() else []
    kept = [line for line in earlier if not line.startswith(start)]
    atomic_io.replace(config, b"\n".join([*kept, start + f"{fields} }}\n".encode()]))


def _save(folder: Path, contents: bytes) -> str:
    """Save a file under its hash, so that no logged name becomes a path. Return its path."""
    relative = f"{FOLDER}/{hashlib.sha256(contents).hexdigest()[:32]}.tsv"
    (folder / FOLDER).mkdir(exist_ok=True)
    atomic_io.replace(folder / relative, contents, private=True)
    return relative


def _one_line(label: str) -> str:
    """Escape a label. The projector splits at tabs and newlines, and skips blank lines."""
    shown = printable(label)
    return shown if shown.strip() else f'"{shown}"'


def _quoted(text: str) -> str:
    escaped = re.sub(rb"[^\w /:.-]", lambda byte: b"\\%03o" % byte[0][0], as_text(text).encode())
    return f'"{escaped.decode()}"'
