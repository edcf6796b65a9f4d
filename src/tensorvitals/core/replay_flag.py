"""Marks a thread that is replaying a step, so that no run records any of it."""

import contextlib
import threading
from collections.abc import Iterator
from typing import TypeVar

_Class = TypeVar("_Class", bound=type)

_threads: set[int] = set()
_shared_classes: set[type] = set()


def is_replaying() -> bool:
    return bool(_threads) and threading.get_ident() in _threads


@contextlib.contextmanager
def replaying() -> Iterator[None]:
    _threads.add(threading.get_ident())
    try:
        yield
    finally:
        _threads.discard(threading.get_ident())


def shared_with_replays(kind: _Class) -> _Class:
    """Mark a class whose instances a replay's model copy refers to instead of copying them."""
    _shared_classes.add(kind)
    return kind


def is_shared_with_replays(kind: type) -> bool:
    return kind in _shared_classes
