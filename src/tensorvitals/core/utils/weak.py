"""Weak containers that run no Python code when an object in them dies.

Python drops an exception that is raised in a weakref callback, and a signal handler can run in any
Python function. So the containers of `weakref`, whose callbacks are Python functions, can lose a
Ctrl-C. The callback here is `dict.pop`, which takes the dead reference as its default.
"""

import functools
import weakref
from collections.abc import Iterator
from typing import Any, Generic, TypeVar

K = TypeVar("K")
V = TypeVar("V")


class WeakValueDict(Generic[K, V]):
    """Maps keys to objects, for as long as those live."""

    def __init__(self) -> None:
        self._refs: dict[K, weakref.ref[V]] = {}

    def __setitem__(self, key: K, value: V) -> None:
        self._refs[key] = _removing_ref(value, self._refs, key)

    def __contains__(self, key: K) -> bool:
        return key in self._refs

    def __len__(self) -> int:
        return len(self._refs)

    def get(self, key: K) -> V | None:
        ref = self._refs.get(key)
        return None if ref is None else ref()

    def pop(self, key: K) -> V | None:
        """Remove a key, and return its value, or None if it has none."""
        ref = self._refs.pop(key, None)
        return None if ref is None else ref()

    def values(self) -> list[V]:
        return [value for ref in self._refs.copy().values() if (value := ref()) is not None]

    def clear(self) -> None:
        self._refs.clear()


class WeakKeyDict(Generic[K, V]):
    """Maps objects, by identity, to values, for as long as the objects live."""

    def __init__(self) -> None:
        self._entries: dict[int, tuple[weakref.ref[K], V]] = {}

    def __setitem__(self, key: K, value: V) -> None:
        self._entries[id(key)] = _removing_ref(key, self._entries, id(key)), value

    def __getitem__(self, key: K) -> V:
        return self._entries[id(key)][1]

    def __contains__(self, key: K) -> bool:
        return id(key) in self._entries

    def get(self, key: K) -> V | None:
        entry = self._entries.get(id(key))
        return None if entry is None else entry[1]

    def values(self) -> list[V]:
        return [value for _, value in self._entries.copy().values()]

    def clear(self) -> None:
        self._entries.clear()


class WeakSet(Generic[V]):
    """A set of objects, by identity, that holds each for as long as it lives."""

    def __init__(self) -> None:
        self._items = WeakValueDict[int, V]()

    def __contains__(self, item: V) -> bool:
        return id(item) in self._items

    def __iter__(self) -> Iterator[V]:
        return iter(self._items.values())

    def add(self, item: V) -> None:
        self._items[id(item)] = item

    def clear(self) -> None:
        self._items.clear()


def _removing_ref(target: V, table: dict[K, Any], key: K) -> weakref.ref[V]:
    return weakref.ref(target, functools.partial(table.pop, key))
