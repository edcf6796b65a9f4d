"""Runs code when another module is first imported, without importing it."""

import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Around = Callable[[], AbstractContextManager[Any]]


def around_import(name: str, around: Around) -> Callable[[], None]:
    """Have the first import of `name` run inside `around()`. If already done, enter it now.

    Return a function that stops waiting for the import.
    """
    finder = _Finder(name, around)
    if sys.modules.get(name) is not None:
        with around():
            pass
    else:
        sys.meta_path.insert(0, finder)
    return finder.remove


class _Finder:
    """An import finder that only wraps the loader of one module."""

    def __init__(self, name: str, around: Around) -> None:
        self._name = name
        self._around = around
        self._is_asking = False

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != self._name or self._is_asking:
            return None
        self._is_asking = True
        try:
            specs = (finder.find_spec(name, path, target) for finder in list(sys.meta_path))
            spec = next(filter(None, specs), None)
        finally:
            self._is_asking = False
        if spec is not None and spec.loader is not None:
            self._wrap(spec.loader)
        return spec

    def remove(self) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def _wrap(self, loader: Any) -> None:
        """Wrap the loader. The finder stays until a load, since libraries also probe for specs."""
        original = loader.exec_module

        def exec_module(module: ModuleType) -> None:
            if module.__name__ != self._name:  # a loader may serve several modules
                original(module)
                return
            vars(loader).pop("exec_module", None)
            with self._around():
                original(module)
            self.remove()

        loader.exec_module = exec_module
