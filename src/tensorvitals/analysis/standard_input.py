"""Copies a piped log to a private temporary file, so that it is read like any other."""

import atexit
import functools
import os
import shutil
import sys
import tempfile
import threading
from pathlib import Path

from tensorvitals.core import read_limits
from tensorvitals.core.errors import UsageError

PATH = Path("-")

_CHUNK_BYTES = 2**16


@functools.cache  # a command may open its path twice
def read_all() -> Path:
    """Return a file with all of the standard input, once that has ended."""
    file = _new_file()
    _copy(file)
    return file


def follow() -> Path:
    """Return a file that grows as the standard input arrives."""
    file = _new_file()
    threading.Thread(target=_copy, args=(file,), name="tensorvitals-stdin", daemon=True).start()
    return file


def _new_file() -> Path:
    if sys.stdin is None or sys.stdin.isatty():
        raise UsageError("- reads a log from a pipe, as in: cat train.log | tensorvitals report -")
    folder = tempfile.mkdtemp(prefix="tensorvitals-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    file = Path(folder, "stdin")
    file.touch()
    return file


def _copy(file: Path) -> None:
    # `sys.stdin.buffer` has a lock, which a blocked thread would still hold at exit.
    with file.open("ab") as copy:
        while chunk := os.read(sys.stdin.fileno(), _CHUNK_BYTES):
            # Reading goes on past the limit, so that the pipe never blocks the training.
            if copy.tell() <= read_limits.TEXT.most:
                copy.write(chunk)
                copy.flush()
