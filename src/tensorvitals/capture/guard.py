"""Keeps our failures out of the training, and lets the user's exceptions through."""

import inspect
import traceback
from collections.abc import Callable
from types import CodeType
from typing import Any, TypeVar, cast

from tensorvitals.core.errors import FaultError
from tensorvitals.core.interrupts import reraise_interrupt

T = TypeVar("T")
Function = TypeVar("Function", bound=Callable[..., Any])

_user_code: set[CodeType] = set()


def runs_user_code(function: Function) -> Function:
    """Mark a function that calls a callback of the user's. No guard catches what it raises."""
    _user_code.add(function.__code__)
    return function


def reraise_if_users(error: BaseException) -> None:
    """Raise `error` if it is an interrupt, a FaultError, or came from a callback of the user's."""
    reraise_interrupt(error)
    frames = traceback.walk_tb(error.__traceback__)
    if isinstance(error, FaultError) or any(frame.f_code in _user_code for frame, _ in frames):
        raise error


def guarded(listener: T, on_error: Callable[[BaseException], None]) -> T:
    """Return a proxy whose methods pass what they raise to `on_error`, and then return None."""
    return cast(T, _Guarded(listener, on_error))


class _Guarded:
    def __init__(self, listener: object, on_error: Callable[[BaseException], None]) -> None:
        vars(self).update(_listener=listener, _on_error=on_error)
        for name, _ in inspect.getmembers(type(listener), inspect.isfunction):
            if not name.startswith("_"):
                vars(self)[name] = _guard_method(listener, name, on_error)

    def __getattr__(self, name: str) -> Any:
        try:
            return getattr(self._listener, name)
        except BaseException as error:
            return self._on_error(error)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self):  # the profiler wraps the methods
            vars(self)[name] = value
        else:
            setattr(self._listener, name, value)


def _guard_method(
    listener: object, name: str, on_error: Callable[[BaseException], None]
) -> Callable[..., Any]:
    def method(*args: Any, **kwargs: Any) -> Any:
        try:
            return getattr(listener, name)(*args, **kwargs)
        except BaseException as error:
            return on_error(error)

    return method


def method_names(proxy: object) -> list[str]:
    """Return the names of the methods that a proxy from `guarded` has wrapped."""
    return [name for name in vars(proxy) if not name.startswith("_")]
