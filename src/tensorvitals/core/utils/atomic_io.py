"""Atomic file writes and safe appends. None keeps a buffer that a fork could write again."""

import contextlib
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

from tensorvitals.core import interrupts
from tensorvitals.core.utils.permissions import private_opener

Bytes = bytes | bytearray | memoryview

PARTIAL_SUFFIX = ".partial"


@contextlib.contextmanager
def staged(
    path: Path, staging: Path | None = None, publish: Callable[[Path, Path], object] | None = None
) -> Iterator[Path]:
    """Yield a temporary path, and rename the file or folder that is created there to `path`.

    Readers find either the complete result or what was there before. If the block or the rename
    raises, the temporary file or folder is removed.

    Args:
        path: The final path.
        staging: The temporary path. By default, a hidden sibling of `path` with a random name.
        publish: Called with the temporary and the final path, in place of the rename.
    """
    staging = staging or partial_path(path)
    try:
        yield staging
        (publish or Path.replace)(staging, path)
    except BaseException:
        shutil.rmtree(staging, ignore_errors=True)
        with interrupts.suppress(OSError):
            staging.unlink()
        raise


def replace(path: Path, *parts: Bytes, durable: bool = False, private: bool = False) -> None:
    """Write a whole file atomically. The options are those of `write_file`."""
    with staged(path) as staging:
        write_file(staging, *parts, durable=durable, private=private)


def write_file(path: Path, *parts: Bytes, durable: bool = False, private: bool = False) -> None:
    """Write a file that readers do not look at yet, and remove it if the write fails.

    A `durable` file is synced to the disk. A `private` file is owner-only from its creation.
    """
    try:
        with open(path, "wb", buffering=0, opener=private_opener if private else None) as file:
            for part in parts:
                _write_all(file.fileno(), part)
            if durable:
                os.fsync(file.fileno())
    except OSError:
        with interrupts.suppress(OSError):
            path.unlink()
        raise


def append(path: Path, data: Bytes, *, private: bool = False) -> int:
    """Append to a file and return its new size. After a failure the call can safely be repeated."""
    with open(path, "ab", buffering=0, opener=private_opener if private else None) as file:
        size = file.tell()
        try:
            _write_all(file.fileno(), data)
        except OSError:
            file.truncate(size)
            raise
        return size + len(data)


def partial_path(path: Path) -> Path:
    """Return an unused hidden name beside `path`, which readers of a run ignore."""
    return path.with_name(f".{path.name}.{os.urandom(4).hex()}{PARTIAL_SUFFIX}")


def _write_all(descriptor: int, data: Bytes) -> None:
    rest = memoryview(data)
    while rest:
        rest = rest[os.write(descriptor, rest) :]
