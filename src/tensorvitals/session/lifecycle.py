"""Ends each run exactly once: when asked, at exit or at SIGTERM, and never from a forked child."""

import atexit
import functools
import os
import sys
import threading
import time
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from tensorvitals.capture.guard import reraise_if_users
from tensorvitals.core import interrupts
from tensorvitals.core.utils.console import warn
from tensorvitals.distributed.rendezvous import is_first_on_host
from tensorvitals.pipeline.dispatcher import RecordDispatcher
from tensorvitals.pipeline.system_metrics.sampler import SystemSampler
from tensorvitals.pipeline.user_log.logger import UserLogger
from tensorvitals.pipeline.watchdog import Watchdog
from tensorvitals.rules.stall import Stall
from tensorvitals.session import posix_signals
from tensorvitals.session.current import open_runs as _open

if TYPE_CHECKING:
    from tensorvitals.session.run import Run

# How long each stage may delay a signal.
_RULES_SECONDS = 1.0
_WRITING_SECONDS = 3.0
_WRITERS_SECONDS = 2.0
_FLUSH_SECONDS = 1.0
_MEDIA_SECONDS = 0.5


class RunLifecycle:
    """Owns a run's background threads, and closes all its parts in order."""

    def __init__(self, dispatcher: RecordDispatcher, system_seconds: float | None) -> None:
        self.user_logger = UserLogger(dispatcher)
        self.is_forked = False
        # Held weakly, so that a run that nobody closes does not keep its model in memory.
        self.watcher: Callable[[], Any] = lambda: None
        self.model: Callable[[], Any] = lambda: None
        self.is_scoped = False  # a `with` block ends it, so a later `watch` does not
        self.is_replaced = False  # a later `watch` closed it
        # Opens the run again for a given model, if it was resumed without a name or a model.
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
            is_first_here = is_first_on_host(dispatcher.rank)
            report = dispatcher.add_system_metrics
            folder = dispatcher.writer.path
            self._sampler = SystemSampler(report, system_seconds, folder, is_first_here)

    @property
    def is_open(self) -> bool:
        return self in _open

    def end(self, error: BaseException | None) -> None:
        posix_signals.wait_if_terminating()
        if not self.is_open:
            return
        if error is None and not self._began_in_except:
            error = sys.exc_info()[1]  # `close()` in a `finally` is not passed the error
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
            warn("a forked process cannot log to its parent's run. The parent keeps recording.")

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
            # A handler that only sets a flag lets the current step finish.
            if is_exit or self.dispatcher.step <= step + 1:
                return "interrupted", name if is_exit or is_clean else f"{name}, then {text}"
        if is_clean or (isinstance(error, SystemExit) and not error.code):
            return "finished", None
        is_interrupt = error is not None and not is_exit and interrupts.is_interrupt(error)
        return "interrupted" if is_interrupt else "failed", text

    def _record_sigterm(self) -> None:
        """Mark the run as interrupted. The hooks stay, as the training thread may be inside one."""
        dispatcher = self.dispatcher
        _run_with_timeout([dispatcher.writer.flush], _MEDIA_SECONDS)
        dispatcher.writer.abort_background_writes()
        _run_with_timeout([lambda: dispatcher.close("interrupted", "SIGTERM")], _RULES_SECONDS)
        # If the rules are still running, the records are written without their last findings.
        dispatcher.writer.close("interrupted", last_step=dispatcher.step, error="SIGTERM")
        dispatcher.writer.flush()  # `close` does not wait when it is called a second time
        _run_with_timeout([lambda: dispatcher.writer_pool.close("interrupted")], _WRITERS_SECONDS)


_closing: dict[RunLifecycle, object] = {}  # each with a token of the call that closes it
_lock = threading.RLock()  # so that one run's end does not stop the listening for another's start


def all_open() -> list[RunLifecycle]:
    return list(_open)


def begin(
    dispatcher: RecordDispatcher,
    system_seconds: float | None,
    handle: Callable[[RunLifecycle], "Run"],
) -> RunLifecycle:
    """Open a run. `handle` makes the `Run` that `current` returns for it."""
    run_lifecycle = RunLifecycle(dispatcher, system_seconds)
    with _lock:
        _open[run_lifecycle] = functools.partial(handle, run_lifecycle)
        posix_signals.listen(_before_fatal_signal, _before_handler)
    return run_lifecycle


def _stop_listening_if_idle() -> None:
    with _lock:
        if not _open:
            posix_signals.stop_listening()


def _before_fatal_signal() -> None:
    jobs = [_await_closing, *(run_lifecycle._record_sigterm for run_lifecycle in list(_open))]
    _run_with_timeout(jobs, _RULES_SECONDS + _WRITING_SECONDS)


def _await_closing() -> None:
    """Wait for runs that are closing: a launcher sends SIGTERM as ranks record a failure."""
    while _closing:
        time.sleep(0.01)


def _before_handler(name: str, may_wait: bool) -> None:
    """Flush the runs, since the handler may call `os._exit`. They stay open otherwise."""
    lifecycles = list(_open)
    for run_lifecycle in lifecycles:
        run_lifecycle._signal = name, run_lifecycle.dispatcher.step
    if may_wait:
        with interrupts.suppress(RuntimeError):  # no thread can be started
            _run_with_timeout(
                [run_lifecycle.dispatcher.writer.flush for run_lifecycle in lifecycles],
                _FLUSH_SECONDS,
            )


def _run_with_timeout(jobs: Iterable[Callable[[], None]], seconds: float) -> None:
    """Run the jobs on threads, and wait at most `seconds` for them."""
    deadline = time.monotonic() + seconds
    threads = [threading.Thread(target=job, name="tensorvitals-end", daemon=True) for job in jobs]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(max(deadline - time.monotonic(), 0))


@atexit.register
def _end_at_exit() -> None:
    """End the open runs. `sys.exit` leaves no trace here, so its status is applied afterwards."""
    lifecycles = list(_open)
    _end_all()
    for run_lifecycle in lifecycles:
        run_lifecycle._close_part(run_lifecycle.dispatcher.writer.fail_on_exit_status)


def _end_all() -> None:
    # At a prompt the last exception is merely the last typo.
    error = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
    for run_lifecycle in list(_open):
        run_lifecycle.end(error)


def _detach_in_child() -> None:
    """Detach every run in a forked child, which has no writer thread and may hold stale locks."""
    global _lock
    _lock = threading.RLock()
    _closing.clear()
    while _open:
        run_lifecycle, _ = _open.popitem()
        run_lifecycle.is_forked = True
        if (watcher := run_lifecycle.watcher()) is not None:
            watcher.detach()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_detach_in_child)
