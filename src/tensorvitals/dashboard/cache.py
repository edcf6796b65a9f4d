"""Caches responses that are slow to compute, until the files of their runs change."""

import threading
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar
from weakref import WeakKeyDictionary

from cachetools import LRUCache

from tensorvitals.dashboard.request import ApiRequest
from tensorvitals.dashboard.run_registry import RunRegistry

T = TypeVar("T")


class ResponseCache(Generic[T]):
    """An LRU cache for each server, whose entries expire when a run's files change.

    Args:
        max_size: The limit on the total size. A larger response is cached on its own.
        runs: The request parameters that name the runs on which a response depends.
        size: Gives the size of a response.
    """

    def __init__(
        self,
        max_size: int,
        runs: tuple[str, ...] = ("run",),
        size: Callable[[T], int] = lambda _: 1,
    ) -> None:
        self._max_size = max_size
        self._runs = runs
        self._size = size
        self._caches: WeakKeyDictionary[RunRegistry, LRUCache[Hashable, tuple[str, T]]]
        self._caches = WeakKeyDictionary()
        self._lock = threading.Lock()

    def get(self, request: ApiRequest, key: Hashable, compute: Callable[[], T]) -> T:
        return self.stamped(request, key, compute)[1]

    def stamped(
        self, request: ApiRequest, key: Hashable, compute: Callable[[], T]
    ) -> tuple[str, T]:
        """Return the stamp of the runs' files, and the response.

        A live run changes between one chart and the next. A request that passes the `stamp` of an
        earlier response accepts the cached response even so.
        """
        names = [request.text(run) for run in self._runs]
        key = key, *names
        # Concurrent requests wait for one computation, so that its memory is needed only once.
        with self._lock:
            cache = self._caches.setdefault(
                request.registry, LRUCache(self._max_size, self._size_of)
            )
            stamp = cache[key][0] if key in cache else None
            if stamp is None or stamp != request.text("stamp", None):
                current = " ".join(map(request.registry.stamp, names))
                if current != stamp:
                    # Evict first, so that the old and the new response are not in memory together.
                    cache.pop(key, None)
                    if cache.currsize >= cache.maxsize:
                        cache.popitem()
                    cache[key] = current, compute()
            return cache[key]

    def _size_of(self, entry: tuple[str, T]) -> int:
        return min(self._size(entry[1]), self._max_size)
