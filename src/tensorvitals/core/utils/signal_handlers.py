"""Replaces a Python signal handler without disturbing native handlers and their flags."""

import _signal  # type: ignore[import-not-found]
import ctypes
import inspect
import os
from typing import Any

# A run wraps this function while it is open, to follow the program's own changes.
_set_handler = inspect.unwrap(_signal.signal)

if os.name == "posix":
    _sigaction = ctypes.PyDLL(None).sigaction


def swap_python_handler(number: int, handler: Any) -> Any:
    """Set Python's handler, leave the kernel's as it is, and return the earlier handler.

    Raises:
        ValueError: This is not the main thread.
    """
    if os.name != "posix":
        return _set_handler(number, handler)
    action = _new_action()
    _sigaction(int(number), None, action)
    earlier = _set_handler(number, handler)
    _sigaction(int(number), action, None)
    return earlier


def restore_native_default(number: int) -> None:
    """Give a signal the kernel's default action. Unlike `signal.signal`, any thread may do this."""
    _sigaction(int(number), _new_action(), None)  # all zeros is the default


def _new_action() -> ctypes.Array[ctypes.c_char]:
    """Return a zeroed buffer with room for any system's `struct sigaction`."""
    return ctypes.create_string_buffer(512)
