"""Marks a thread that is replaying a step, so that no run records any of it."""

import contextlib
import threading
from collections.abc import Iterator

_threads: set[int] = set()


def is_replaying() -> bool:
    return bool(_threads) and threading.get_ident() in _threads


@contextlib.contextmanager
def replaying() -> Iterator[None]:
    _threads.add(threading.get_ident())
    try:
        yield
    finally:
        _threads.discard(threading.get_ident())
