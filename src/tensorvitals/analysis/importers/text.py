"""A file's text, whichever way it was saved."""

import codecs
import os
from pathlib import Path

from tensorvitals.core import read_limits
from tensorvitals.core.errors import ReadError

# UTF-32's little-endian mark begins with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_NOT_TEXT = {
    b"PK\x03\x04": "is a workbook, a checkpoint or another zip archive. Save the log as CSV",
    b"\xd0\xcf\x11\xe0": "is an Excel workbook. Save it as CSV",
    b"\x1f\x8b": "is compressed. Unpack it with gunzip",
    b"PAR1": "is a Parquet file. Save it as CSV",
    b"version https://git-lfs": "is a Git LFS pointer. Fetch the file with `git lfs pull`",
}
FORMATS = "a run's folder, TensorBoard event files, or a log in CSV, JSON or JSON Lines"
_HEAD_BYTES = 4096


def read_text(path: Path, most_bytes: int | None = None) -> str:
    """Return it with plain line ends, and without a last character that is not all there."""
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
        encoding = _encoding(path, head)
        size = os.fstat(file.fileno()).st_size if most_bytes is None else most_bytes
        if size > read_limits.TEXT.most:
            raise ReadError(f"Cannot read {path}: {read_limits.TEXT.excess}. Give a part of it.")
        data = head + file.read(size)
    try:
        text = codecs.getincrementaldecoder(encoding)().decode(data)
    except UnicodeDecodeError:
        text = data.decode("cp1252" if encoding == "utf-8" else encoding, "replace")
    # Files that were joined have marks inside. A crash leaves zeros, and DOS a last Ctrl-Z.
    text = text.replace("\ufeff", "").rstrip("\0\x1a")
    if "\0" in text[:_HEAD_BYTES]:
        raise ReadError(f"{path} is not text. Give {FORMATS}.")
    return text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")


def _encoding(path: Path, head: bytes) -> str:
    for start, problem in _NOT_TEXT.items():
        if head.startswith(start):
            raise ReadError(f"{path} {problem}.")
    for mark, encoding in _MARKS.items():
        if head.startswith(mark):
            return encoding
    # Without a mark, UTF-16 shows by the zero beside each Latin letter.
    even, odd = (b"\0" in head[first:16:2] for first in (0, 1))
    if even != odd:
        return "utf-16-be" if even else "utf-16-le"
    if b"\0" in head.rstrip(b"\0"):
        raise ReadError(f"{path} is not text. Give {FORMATS}.")
    return "utf-8"
