"""Tells the user's exceptions, which must propagate, from internal errors, which must not."""

import traceback
from collections.abc import Callable
from types import CodeType
from typing import Any, TypeVar

from tensorvitals.core.errors import FaultError
from tensorvitals.core.interrupts import reraise_interrupt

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
