"""Keeps answers that are slow to find, for as long as their runs' files stay the same."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar
from weakref import WeakKeyDictionary

from tensorvitals.dashboard.request import ApiRequest
from tensorvitals.dashboard.run_registry import RunRegistry

T = TypeVar("T")


class Kept(OrderedDict[Hashable, tuple[str, T]]):
    size = 0  # of all its answers


class ResponseCache(Generic[T]):
    """Past `most` in size, the answers used longest ago go. `runs` are the parameters of runs."""

    def __init__(
        self, most: int, runs: tuple[str, ...] = ("run",), size: Callable[[T], int] = lambda _: 1
    ) -> None:
        self._most = most
        self._runs = runs
        self._size = size
        self._kept: WeakKeyDictionary[RunRegistry, Kept[T]] = WeakKeyDictionary()
        self._lock = threading.Lock()

    def get(self, question: ApiRequest, key: Hashable, find: Callable[[], T]) -> T:
        return self.stamped(question, key, find)[1]

    def stamped(self, question: ApiRequest, key: Hashable, find: Callable[[], T]) -> tuple[str, T]:
        """Return a stamp, and the answer.

        A live run changes between one chart and the next. A question that gives the `stamp` of an
        earlier answer is content with what was found then.
        """
        names = [question.text(run) for run in self._runs]
        key = key, *names
        # Requests that come together wait for one answer, and do not each take its memory.
        with self._lock:
            kept = self._kept.setdefault(question.library, Kept())
            stamp = kept[key][0] if key in kept else None
            if stamp is None or stamp != question.text("stamp", None):
                current = " ".join(map(question.library.stamp, names))
                if current != stamp:
                    if key in kept:
                        self._drop(kept, key)
                    self._make_room(kept, 1)  # so that old and new are not in memory together
                    answer = find()
                    self._make_room(kept, self._size(answer))
                    kept[key] = current, answer
                    kept.size += self._size(answer)
            kept.move_to_end(key)
            return kept[key]

    def _make_room(self, kept: Kept[T], needed: int) -> None:
        while kept and kept.size + needed > self._most:
            self._drop(kept, next(iter(kept)))

    def _drop(self, kept: Kept[T], key: Hashable) -> None:
        kept.size -= self._size(kept.pop(key)[1])
