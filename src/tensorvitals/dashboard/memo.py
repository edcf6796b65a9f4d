"""Keeps answers that are slow to find, for as long as their runs' files stay the same."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

from tensorvitals.dashboard.questions import Question

T = TypeVar("T")


class Memo(Generic[T]):
    """Holds the `size` latest answers. `runs` are the parameters that name their runs."""

    def __init__(self, size: int, runs: tuple[str, ...] = ("run",)) -> None:
        self._size, self._runs = size, runs
        self._answers: OrderedDict[Hashable, T] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, question: Question, key: Hashable, find: Callable[[], T]) -> T:
        library, names = question.library, [question.text(run) for run in self._runs]
        key = library.folder, key, *((name, library.stamp(name)) for name in names)
        # Requests that come together wait for one answer, and do not each take its memory.
        with self._lock:
            if key not in self._answers:
                while len(self._answers) >= self._size:
                    self._answers.popitem(last=False)
                self._answers[key] = find()
            self._answers.move_to_end(key)
            return self._answers[key]
