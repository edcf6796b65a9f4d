"""Observes SIGTERM and SIGINT without changing what the program's own handlers see.

A Python handler runs only when the main thread next runs Python code, which never happens in a hung
collective. So where SIGTERM would kill the process, the handler in `_sigterm.c` wakes a background
thread through a pipe. That thread closes the runs, and then lets the signal kill the process.

`signal.signal` and `signal.getsignal` are wrapped, because nothing reports those calls: Python has
no hook or audit event for them. Without the wrappers, a handler that is installed after `watch`
could exit before the run is flushed, and a library that chains to the handler it finds, as
Lightning does, would call ours and have the process killed before it saves its checkpoint.
"""

import _signal  # type: ignore[import-not-found]
import functools
import os
import select
import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

from tensorvitals import stats, store
from tensorvitals.core import interrupts
from tensorvitals.core.utils.signal_handlers import restore_native_default, swap_python_handler
from tensorvitals.pipeline import dispatcher

try:
    from tensorvitals.session import _sigterm
except ImportError:  # installed without a compiler, so an unhandled SIGTERM kills at once
    _sigterm = None  # type: ignore[assignment]

# `signal.signal` looks these up at each call, so `from signal import signal` is followed too.
_set_handler = _signal.signal
_get_handler = _signal.getsignal
_SIGNALS = (signal.SIGTERM, signal.SIGINT)
_DEFAULT = int(signal.SIG_DFL)
_CAN_LISTEN = os.name == "posix"
# Frames of these modules may hold a lock that the writer thread needs.
_HOLD_LOCKS = (dispatcher.__name__, stats.__name__, store.__name__, f"{__package__}.lifecycle")


class _Relay:
    """Wraps the program's handler, or SIGTERM's default action."""

    def __init__(self, handler: Any) -> None:
        self.handler = handler

    def __call__(self, number: int, frame: FrameType | None) -> None:
        # Waiting while this thread holds one of our locks would block the threads it waits for.
        may_wait = not _may_hold_a_lock(frame)
        listener = _listener
        if callable(self.handler):
            if listener is not None:
                listener.on_handled(signal.Signals(number).name, may_wait)
            self.handler(number, frame)
        elif listener is not None:
            listener.wake()
        else:
            _kill_by_sigterm()
        if may_wait:  # a handler may also have restored the default and sent the signal again
            wait_if_terminating()


class _Listener:
    """The thread that waits for a fatal SIGTERM."""

    def __init__(self, on_fatal: Callable[[], None], on_handled: Callable[[str, bool], None]):
        self.on_handled = on_handled
        self._on_fatal = on_fatal
        # Nothing is ever read, so the pipe also remembers that the signal came.
        self._signalled, self.pipe = os.pipe()
        self._stopped, self._stop = os.pipe()
        os.set_blocking(self.pipe, False)
        self.thread = threading.Thread(target=self._work, name="tensorvitals-sigterm", daemon=True)
        self.thread.start()

    def wake(self) -> None:
        with interrupts.suppress(OSError):
            os.write(self.pipe, b".")

    def is_signalled(self) -> bool:
        return self._signalled in _readable([self._signalled], 0)

    def stop(self) -> None:
        os.write(self._stop, b".")
        self.thread.join()

    def close_pipes(self) -> None:
        for descriptor in (self._signalled, self.pipe, self._stopped, self._stop):
            os.close(descriptor)

    def _work(self) -> None:
        if self._signalled in _readable([self._signalled, self._stopped], None):
            try:
                self._on_fatal()
            finally:
                _kill_by_sigterm()


_listener: _Listener | None = None
_wrapped: list[tuple[str, Any, Any]] = []  # name in `_signal`, original, wrapper
_lock = threading.RLock()


def listen(on_fatal: Callable[[], None], on_handled: Callable[[str, bool], None]) -> None:
    """Start listening, unless that has been done. Any thread may call this.

    `on_fatal` runs on another thread before the kill. `on_handled` runs before a handler of the
    user's, with the signal's name and whether it is safe to wait for other threads.
    """
    global _listener
    with _lock:
        if _listener is None and _CAN_LISTEN:
            _listener = _Listener(on_fatal, on_handled)
            if not _wrapped:
                _wrap("getsignal", _hiding_relays)
                _wrap("signal", _reinstalling)
            for number in _SIGNALS:
                _install(number)


def stop_listening() -> None:
    global _listener
    with _lock:
        if (listener := _listener) is not None:
            _uninstall_all()
            _listener = None
            listener.stop()
            listener.close_pipes()


def wait_if_terminating() -> None:
    """Block for good if a fatal SIGTERM has arrived."""
    if (listener := _listener) is not None and listener.is_signalled():
        listener.thread.join()


def _install(number: int) -> None:
    handler = _users_handler(_get_handler(number))
    if _listener is None or handler is signal.default_int_handler:
        return
    if callable(handler):
        _swap(number, _Relay(handler))
    # SIGTERM does not kill a container's first process.
    elif number == signal.SIGTERM and _sigterm and _sigterm.would_kill() and os.getpid() != 1:
        _sigterm.let_go()
        # The relay stops the main thread where it is, as the signal would have.
        with interrupts.suppress(ValueError):
            _set_handler(number, _Relay(_DEFAULT))
        _sigterm.take(_listener.pipe)


def _uninstall(number: int) -> None:
    if number == signal.SIGTERM and _sigterm:
        _sigterm.let_go()
    if isinstance(relay := _get_handler(number), _Relay):
        _swap(number, relay.handler)


def _uninstall_all() -> None:
    for number in _SIGNALS:
        _uninstall(number)
    # Only the main thread can remove a relay. Until then it passes signals on, and stays hidden.
    if not any(isinstance(_get_handler(number), _Relay) for number in _SIGNALS):
        while _wrapped:
            name, original, wrapper = _wrapped.pop()
            if getattr(_signal, name) is wrapper:
                setattr(_signal, name, original)


def _swap(number: int, handler: Any) -> None:
    """Change Python's handler, if this is the main thread, and leave the kernel's as it is."""
    with interrupts.suppress(ValueError):
        swap_python_handler(number, handler)


def _wrap(name: str, wrapping: Callable[[Any], Any]) -> None:
    original = getattr(_signal, name)
    wrapper = functools.wraps(original)(wrapping(original))
    _wrapped.append((name, original, wrapper))
    setattr(_signal, name, wrapper)


def _hiding_relays(original: Callable[[int], Any]) -> Callable[[int], Any]:
    return lambda number: _users_handler(original(number))


def _reinstalling(original: Callable[..., Any]) -> Callable[..., Any]:
    def call(signum: int, *args: Any, **kwargs: Any) -> Any:
        if signum in signal.valid_signals():
            interrupts.remember_handler(_users_handler(_get_handler(signum)))
        if signum not in _SIGNALS:
            return original(signum, *args, **kwargs)
        with _lock:
            _uninstall(signum)
            try:
                return original(signum, *args, **kwargs)
            finally:
                _install(signum)

    return call


def _users_handler(handler: Any) -> Any:
    return handler.handler if isinstance(handler, _Relay) else handler


def _may_hold_a_lock(frame: FrameType | None) -> bool:
    while frame is not None:
        if str(frame.f_globals.get("__name__")).startswith(_HOLD_LOCKS):
            return True
        frame = frame.f_back
    return False


def _readable(descriptors: list[int], milliseconds: int | None) -> list[int]:
    poll = select.poll()  # `select` refuses the high descriptors of a process with many files
    for descriptor in descriptors:
        poll.register(descriptor, select.POLLIN)
    return [descriptor for descriptor, events in poll.poll(milliseconds) if events & select.POLLIN]


def _kill_by_sigterm() -> None:
    restore_native_default(signal.SIGTERM)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
    signal.raise_signal(signal.SIGTERM)


def _detach_in_child() -> None:
    global _listener, _lock
    listener = _listener
    _listener = None
    _lock = threading.RLock()
    _uninstall_all()
    if listener is not None:
        listener.close_pipes()


if _CAN_LISTEN:
    os.register_at_fork(after_in_child=_detach_in_child)
