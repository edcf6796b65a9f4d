"""Keeps the user's signal handlers out of a replay in the training process.

A handler that ran in the middle of one would find the tracer active and the random state changed,
so it could not save a checkpoint. Instead the replay stops, and the handler runs right after it.
"""

import contextlib
import signal
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Any

from tensorvitals.core.errors import ReplayError
from tensorvitals.core.utils.signal_handlers import swap_python_handler
from tensorvitals.debugging.tracing.limits import IdleTimer, Limits, waits_outside

# These are routine, so their handlers can wait until the experiment ends.
_ROUTINE = {getattr(signal, name, None) for name in ("SIGCHLD", "SIGPROF", "SIGVTALRM", "SIGWINCH")}
# Ignored by default, and hardly ever used. Windows has no such signal.
_WAKE_UP = getattr(signal, "SIGURG", None)
_TICK_SECONDS = 0.25


class SignalledError(ReplayError):
    """The experiment was stopped so that a signal handler could run."""


class SignalDeferral:
    """A context that holds back signal handlers, and calls them when it ends.

    It also stops a replay that is blocked in Python code, where the tracer never calls `check`.
    """

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._handlers: dict[int, Any] = {}
        self._pending: dict[int, FrameType | None] = {}
        self._must_stop = False
        self._last_check = time.monotonic()
        self._is_running = False
        self._is_idle = False
        self._stack = contextlib.ExitStack()

    def __enter__(self) -> "SignalDeferral":
        if threading.current_thread() is not threading.main_thread():
            return self
        with contextlib.ExitStack() as stack:
            stack.callback(self._call_handlers)
            for number in signal.valid_signals():
                if callable(signal.getsignal(number)):
                    self._handlers[number] = swap_python_handler(number, self._defer)
                    stack.callback(swap_python_handler, number, self._handlers[number])
            if _WAKE_UP is not None and signal.getsignal(_WAKE_UP) == signal.SIG_DFL:
                signal.signal(_WAKE_UP, self._stop_if_blocked)
                stack.callback(signal.signal, _WAKE_UP, signal.SIG_DFL)
                stack.callback(self._start_ticker(_WAKE_UP))
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *error: object) -> None:
        self._stack.close()

    def run(self, function: Callable[[], Any]) -> Any:
        """Call `function`, which may be stopped anywhere if it blocks."""
        self._last_check = time.monotonic()
        self._is_running = True
        try:
            return function()
        finally:
            self._is_running = False

    def check(self) -> None:
        """Raise if the experiment must stop."""
        self._last_check = time.monotonic()
        if self._must_stop:
            raise SignalledError("signals kept interrupting it")
        self._limits.check_time()

    def _defer(self, number: int, frame: FrameType | None) -> None:
        self._pending[number] = frame
        self._must_stop |= number not in _ROUTINE

    def _call_handlers(self) -> None:
        with contextlib.ExitStack() as stack:  # each runs, even if an earlier one raises
            while self._pending:
                number, frame = self._pending.popitem()
                stack.callback(self._handlers[number], number, frame)

    def _start_ticker(self, number: int) -> Callable[[], None]:
        """Start a thread that wakes the main thread when it is blocked. Return what ends it."""
        main_thread = threading.get_ident()
        stopped = threading.Event()

        def tick() -> None:
            idle = IdleTimer(self._limits.idle_seconds)
            while not stopped.wait(_TICK_SECONDS):
                self._is_idle = idle.has_expired(time.process_time())
                if self._is_blocked():
                    signal.pthread_kill(main_thread, number)

        thread = threading.Thread(target=tick, name="tensorvitals-sandbox", daemon=True)
        thread.start()

        def stop() -> None:
            stopped.set()
            thread.join()

        return stop

    def _is_blocked(self) -> bool:
        now = time.monotonic()
        is_overdue = self._must_stop or now > self._limits.deadline
        is_silent = now - self._last_check > _TICK_SECONDS
        return self._is_running and is_silent and (is_overdue or self._is_idle)

    def _stop_if_blocked(self, number: int, frame: FrameType | None) -> None:
        if self._is_blocked():
            self.check()
            raise waits_outside()
