"""Wraps a method of another library's class for a time."""

import functools
from collections.abc import Callable
from typing import Any


class Patch:
    """A wrapper around a method of a class, which can be installed and removed repeatedly."""

    def __init__(
        self, owner: type, name: str, wrap: Callable[[Callable[..., Any]], Callable[..., Any]]
    ) -> None:
        self._owner = owner
        self._name = name
        self._wrap = wrap
        self._original: Any = None
        self._wrapper: Any = None

    def install(self) -> None:
        if self._wrapper is None:
            self._original = getattr(self._owner, self._name)
            self._wrapper = functools.wraps(self._original)(self._wrap(self._original))
            setattr(self._owner, self._name, self._wrapper)

    def remove(self) -> None:
        # If other code has wrapped this wrapper, it must stay, and only forwards calls.
        if getattr(self._owner, self._name) is self._wrapper:
            setattr(self._owner, self._name, self._original)
            self._wrapper = None
