"""Reads a log as text, and says what to do with a file that is not text."""

import os
from pathlib import Path

from tensorvitals.core import read_limits
from tensorvitals.core.errors import ReadError
from tensorvitals.core.utils.encoding import decode_text

_NOT_TEXT = {
    b"PK\x03\x04": "is a workbook, a checkpoint or another zip archive. Save the log as CSV",
    b"\xd0\xcf\x11\xe0": "is an Excel workbook. Save it as CSV",
    b"\x1f\x8b": "is compressed. Unpack it with gunzip",
    b"PAR1": "is a Parquet file. Save it as CSV",
    b"version https://git-lfs": "is a Git LFS pointer. Fetch the file with `git lfs pull`",
}
FORMATS = (
    "a run's folder, TensorBoard event files, a log in CSV, JSON or JSON Lines, or console "
    'output with lines such as "step 10 loss 2.31"'
)
_HEAD_BYTES = 4096


def read_text(path: Path, max_bytes: int | None = None) -> str:
    """Return the text of a file, or of about its first `max_bytes`, with `\\n` for line ends."""
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
        for signature, problem in _NOT_TEXT.items():
            if head.startswith(signature):
                raise ReadError(f"{path} {problem}.")
        size = os.fstat(file.fileno()).st_size if max_bytes is None else max_bytes
        if size > read_limits.TEXT.most:
            raise ReadError(f"Cannot read {path}: {read_limits.TEXT.excess}. Give a part of it.")
        text = decode_text(head + file.read(size))
    # Concatenated files have byte order marks inside. A crash leaves zeros, and DOS a last Ctrl-Z.
    text = text.replace("\ufeff", "").rstrip("\0\x1a")
    if "\0" in text[:_HEAD_BYTES]:
        raise ReadError(f"{path} is not text. Give {FORMATS}.")
    return text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
