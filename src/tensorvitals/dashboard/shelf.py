"""Keeps what was read of a run until its files change, so that a page of charts reads it once."""

import threading
from collections import OrderedDict
from collections.abc import Callable
from typing import Generic, TypeVar
from weakref import WeakKeyDictionary

from tensorvitals.dashboard.library import Library
from tensorvitals.dashboard.questions import Question
from tensorvitals.store import RunReader

T = TypeVar("T")


class Shelf(Generic[T]):
    """Past `most` in size, those that were used longest ago go. The latest always stays."""

    def __init__(self, read: Callable[[RunReader], T], size: Callable[[T], int], most: int) -> None:
        self._read, self._size, self._most = read, size, most
        self._kept: WeakKeyDictionary[Library, OrderedDict[str, tuple[str, T]]] = (
            WeakKeyDictionary()
        )
        self._lock = threading.Lock()

    def get(self, question: Question) -> tuple[str, T]:
        """Return a stamp, and what was read.

        A live run changes between one chart and the next. A question that gives the `stamp` of an
        earlier answer is content with what was read then.
        """
        run = question.text("run")
        with self._lock:
            kept = self._kept.setdefault(question.library, OrderedDict())
            last = kept.get(run)
            if last is None or last[0] != question.text("stamp", None):
                stamp = question.library.stamp(run)
                if last is None or last[0] != stamp:
                    last = kept[run] = stamp, self._read(question.reader())
            kept.move_to_end(run)
            while len(kept) > 1 and sum(self._size(one) for _, one in kept.values()) > self._most:
                kept.popitem(last=False)
            return last
