"""The two ways in which files are written. Neither keeps a buffer that a fork could write again."""

import contextlib
import os
from pathlib import Path

Bytes = bytes | bytearray | memoryview

PARTIAL_SUFFIX = ".partial"


def replace(path: Path, *parts: Bytes, durable: bool = False) -> None:
    """Write a whole file, so that a reader finds either all of it or what was there before."""
    partial = partial_path(path)
    try:
        with partial.open("wb", buffering=0) as file:
            for part in parts:
                _write_all(file.fileno(), part)
            if durable:
                os.fsync(file.fileno())
        partial.replace(path)
    except OSError:
        with contextlib.suppress(OSError):
            partial.unlink()
        raise


def append(path: Path, data: Bytes) -> int:
    """Add to a file and return its new size. After a failure the call can safely be repeated."""
    with path.open("ab", buffering=0) as file:
        size = file.tell()
        try:
            _write_all(file.fileno(), data)
        except OSError:
            file.truncate(size)
            raise
        return size + len(data)


def partial_path(path: Path) -> Path:
    return path.with_name(f".{path.name}.{os.urandom(4).hex()}{PARTIAL_SUFFIX}")


def _write_all(descriptor: int, data: Bytes) -> None:
    rest = memoryview(data)
    while rest:
        rest = rest[os.write(descriptor, rest) :]
