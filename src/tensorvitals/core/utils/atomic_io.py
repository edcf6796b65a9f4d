"""The two ways in which files are written. Neither keeps a buffer that a fork could write again."""

import os
from pathlib import Path

from tensorvitals.core import interrupts
from tensorvitals.core.utils.permissions import private_opener

Bytes = bytes | bytearray | memoryview

PARTIAL_SUFFIX = ".partial"


def replace(path: Path, *parts: Bytes, durable: bool = False, private: bool = False) -> None:
    """Write a whole file, so that a reader finds either all of it or what was there before.

    A `private` file is readable by its owner alone.
    """
    partial = partial_path(path)
    try:
        with open(partial, "wb", buffering=0, opener=private_opener if private else None) as file:
            for part in parts:
                _write_all(file.fileno(), part)
            if durable:
                os.fsync(file.fileno())
        partial.replace(path)
    except OSError:
        with interrupts.suppress(OSError):
            partial.unlink()
        raise


def append(path: Path, data: Bytes, *, private: bool = False) -> int:
    """Add to a file and return its new size. After a failure the call can safely be repeated."""
    with open(path, "ab", buffering=0, opener=private_opener if private else None) as file:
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
