"""Ends each run exactly once: when asked, at exit or at SIGTERM, and never from a forked child."""

import atexit
import os
import sys
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any

from tensorvitals.capture.guard import reraise_if_users
from tensorvitals.core import interrupts
from tensorvitals.core.utils.console import warn
from tensorvitals.pipeline.dispatcher import RecordDispatcher
from tensorvitals.pipeline.system_metrics.sampler import SystemSampler
from tensorvitals.pipeline.user_log.logger import UserLogger
from tensorvitals.pipeline.watchdog import Watchdog
from tensorvitals.rules.stall import Stall
from tensorvitals.session import posix_signals

# The longest that each of these may hold up a signal.
_JUDGING_SECONDS = 1.0
_WRITING_SECONDS = 3.0
_WRITERS_SECONDS = 2.0
_FLUSH_SECONDS = 1.0
_MEDIA_SECONDS = 0.5


class RunLifecycle:
    def __init__(self, dispatcher: RecordDispatcher, system_seconds: float | None) -> None:
        self.user_logger = UserLogger(dispatcher)
        self.is_forked = False
        # Held weakly, so that a run that nobody closes does not keep its model in memory.
        self.watcher: Callable[[], Any] = lambda: None
        self.model: Callable[[], Any] = lambda: None
        self.is_scoped = False  # a `with` block ends it, so a later `watch` does not
        self.is_replaced = False  # it was closed by us, and not by the user
        # Begins the run anew for a given model, if it was resumed without a name or a model.
        self.reopen: Callable[[dict[str, Any]], RunLifecycle] | None = None
        self.dispatcher = dispatcher
        self._has_warned = False
        self._has_waited_for_writers = False
        self._signal: tuple[str, int] | None = None  # the last that a handler took, and its step
        self._began_in_except = sys.exc_info()[1] is not None
        rule = next((rule for rule in dispatcher.rules if isinstance(rule, Stall)), None)
        self._watchdog = None if rule is None else Watchdog(dispatcher, rule)
        self._sampler = None
        if system_seconds is not None:
            is_first_here = os.environ.get("LOCAL_RANK", "0") == "0"
            report = dispatcher.add_system_metrics
            folder = dispatcher.writer.path
            self._sampler = SystemSampler(report, system_seconds, folder, is_first_here)

    @property
    def is_open(self) -> bool:
        return self in _open

    def end(self, error: BaseException | None) -> None:
        posix_signals.wait_if_dying()
        if not self.is_open:
            return
        if error is None and not self._began_in_except:
            error = sys.exc_info()[1]  # `close()` in a `finally` is not told of it
        interrupts.run_to_completion(self._close, error, self._outcome(error), object())

    def _close(
        self, error: BaseException | None, outcome: tuple[str, str | None], caller: object
    ) -> None:
        """Close every part, if `caller` is the first to ask. This runs again if interrupted."""
        with _lock:
            if self in _open:
                _closing[self] = caller
                del _open[self]
        if _closing.get(self) is caller:
            self._close_parts(error, *outcome)
            del _closing[self]
        if self not in _closing:
            _stop_listening_if_idle()

    def _close_parts(self, error: BaseException | None, state: str, reason: str | None) -> None:
        if self._sampler is not None:
            self._close_part(self._sampler.stop)
        if self._watchdog is not None:
            self._close_part(self._watchdog.stop, state == "finished")
        if (watcher := self.watcher()) is not None:
            self._close_part(watcher.close, error)
        self._close_part(self.dispatcher.close, state, reason)
        if not self._has_waited_for_writers:  # which can take long, and Ctrl-C must end that
            self._has_waited_for_writers = True
            self._close_part(self.dispatcher.writer_pool.close, state)

    def _close_part(self, close: Callable[..., None], *args: object) -> None:
        try:
            close(*args)
        except Exception as error:
            reraise_if_users(error)
            warn(
                f"closing the run failed in part ({type(error).__name__}: {error}). "
                "What was written stays readable."
            )

    def warn_forked_once(self) -> None:
        if not self._has_warned:
            self._has_warned = True
            warn("a forked process cannot log to its parent's run. The parent's log goes on.")

    def warn_replaced_once(self) -> None:
        if not self._has_warned:
            self._has_warned = True
            warn(
                f"a later watch() closed the run {self.dispatcher.writer.path.name}, so what is "
                "logged to it is not recorded. Log to the run that the later call returned."
            )

    def _outcome(self, error: BaseException | None) -> tuple[str, str | None]:
        is_exit = isinstance(error, SystemExit)
        is_clean = error is None or isinstance(error, GeneratorExit)
        text = f"{type(error).__name__}: {error}".removesuffix(": ")
        if self._signal is not None:
            name, step = self._signal
            # A handler that only sets a flag lets the step in hand finish.
            if is_exit or self.dispatcher.step <= step + 1:
                return "interrupted", name if is_exit or is_clean else f"{name}, then {text}"
        if is_clean or (isinstance(error, SystemExit) and not error.code):
            return "finished", None
        is_interrupt = error is not None and not is_exit and interrupts.is_interrupt(error)
        return "interrupted" if is_interrupt else "failed", text

    def _record_death(self) -> None:
        """The hooks stay on, since the training thread may be anywhere."""
        dispatcher = self.dispatcher
        _aside([dispatcher.writer.flush], _MEDIA_SECONDS)
        dispatcher.writer.abort_background_writes()
        _aside([lambda: dispatcher.close("interrupted", "SIGTERM")], _JUDGING_SECONDS)
        # If the rules are held up, the records are written without their last word.
        dispatcher.writer.close("interrupted", last_step=dispatcher.step, error="SIGTERM")
        dispatcher.writer.flush()  # `close` does not wait if it is the second
        _aside([lambda: dispatcher.writer_pool.close("interrupted")], _WRITERS_SECONDS)


_open: dict[RunLifecycle, bool] = {}
_closing: dict[RunLifecycle, object] = {}  # each with a token of the call that closes it
_lock = threading.RLock()  # so that one run's end does not stop the listening for another's start


def all_open() -> list[RunLifecycle]:
    return list(_open)


def newest() -> RunLifecycle | None:
    return next(reversed(list(_open)), None)


def begin(dispatcher: RecordDispatcher, system_seconds: float | None = None) -> RunLifecycle:
    lifetime = RunLifecycle(dispatcher, system_seconds)
    with _lock:
        _open[lifetime] = True
        posix_signals.listen(_before_death, _before_handler)
    return lifetime


def _stop_listening_if_idle() -> None:
    with _lock:
        if not _open:
            posix_signals.stop_listening()


def _before_death() -> None:
    jobs = [_await_closing, *(life._record_death for life in list(_open))]
    _aside(jobs, _JUDGING_SECONDS + _WRITING_SECONDS)


def _await_closing() -> None:
    """A launcher sends SIGTERM when one rank fails, just as the others record their own end."""
    while _closing:
        time.sleep(0.01)


def _before_handler(name: str, may_wait: bool) -> None:
    """The run stays open, as the handler may go on. It may also leave by `os._exit`."""
    lifetimes = list(_open)
    for lifetime in lifetimes:
        lifetime._signal = name, lifetime.dispatcher.step
    if may_wait:
        with interrupts.suppress(RuntimeError):  # no thread can be started
            _aside([lifetime.dispatcher.writer.flush for lifetime in lifetimes], _FLUSH_SECONDS)


def _aside(jobs: Iterable[Callable[[], None]], seconds: float) -> None:
    """Wait for the jobs, but no longer than `seconds`."""
    deadline = time.monotonic() + seconds
    threads = [threading.Thread(target=job, name="tensorvitals-end", daemon=True) for job in jobs]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(max(deadline - time.monotonic(), 0))


@atexit.register
def _end_all() -> None:
    # At a prompt the last exception is merely the last typo.
    error = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
    for lifetime in list(_open):
        lifetime.end(error)


def _let_go_in_child() -> None:
    """The child has none of our threads, and may have inherited their locks in use."""
    global _lock
    _lock = threading.RLock()
    _closing.clear()
    while _open:
        lifetime, _ = _open.popitem()
        lifetime.is_forked = True
        if (watcher := lifetime.watcher()) is not None:
            watcher.detach()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_let_go_in_child)
