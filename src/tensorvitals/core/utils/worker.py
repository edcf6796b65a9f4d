"""The background thread under every writer, and the means to wake it and to wait for it."""

import contextlib
import threading
from collections.abc import Callable
from queue import Empty, SimpleQueue

# A stalled thread notifies nobody, so a waiter asks this often whether it should give up.
_STALL_CHECK_SECONDS = 0.05


class Worker:
    """A daemon thread that works in rounds.

    The thread's function loops over `next_round`. Other threads `wake` it and wait for its
    progress. Both directions use `SimpleQueue` in place of `threading.Condition`, because a signal
    handler may log in the middle of a call here, and only `SimpleQueue` is reentrant. In a forked
    child the thread is not running, so nothing waits for it.
    """

    def __init__(self, name: str) -> None:
        self.rounds_ended = 0
        self._rounds_begun = 0
        self._name = f"tensorvitals-{name}"
        self._thread: threading.Thread | None = None
        self._has_returned = False
        self._stopped = threading.Event()
        self._wakeups: SimpleQueue[None] = SimpleQueue()
        self._waiters: set[SimpleQueue[None]] = set()

    @property
    def is_running(self) -> bool:
        return self._thread is not None and self._thread.is_alive() and not self._has_returned

    @property
    def is_current_thread(self) -> bool:
        return threading.current_thread() is self._thread

    @property
    def is_stopped(self) -> bool:
        """Whether `stop` was called. The thread may still be finishing its round."""
        return self._stopped.is_set()

    def start(self, work: Callable[[], None]) -> None:
        """Run `work` on the thread. Later calls do nothing."""
        if self._thread is None:
            self._thread = threading.Thread(
                target=self._run, args=(work,), name=self._name, daemon=True
            )
            self._thread.start()

    def wake(self) -> None:
        """Make the next round begin without delay."""
        if self._wakeups.empty():
            self._wakeups.put(None)

    def stop(self) -> None:
        """Let no further round begin."""
        self._stopped.set()
        self.wake()

    def join(self, seconds: float) -> None:
        if self._thread is not None and self._thread.is_alive() and not self.is_current_thread:
            self._thread.join(seconds)

    def wait_until(self, is_done: Callable[[], bool], keep_waiting: Callable[[], bool]) -> bool:
        """Block until `is_done()` is true, and return whether it is.

        The wait ends early if `keep_waiting()` is false or the thread is not running.
        """
        notifications: SimpleQueue[None] = SimpleQueue()
        try:
            self._waiters.add(notifications)
            while not is_done():
                if not self.is_running or self.is_current_thread or not keep_waiting():
                    return is_done()
                _receive(notifications, _STALL_CHECK_SECONDS)
            return True
        finally:
            self._waiters.discard(notifications)

    def wait_for_round(self, keep_waiting: Callable[[], bool]) -> bool:
        """Request a new round and wait for its end. Return False if the wait ended early."""
        goal = self._rounds_begun + 1
        self.wake()
        return self.wait_until(lambda: self.rounds_ended >= goal, keep_waiting)

    # Only the worker's own thread calls the methods below.

    def next_round(self, delay: float | None) -> bool:
        """End this round and begin the next after `delay` seconds, or at a `wake`.

        Returns False once the worker is stopped.
        """
        self.rounds_ended = self._rounds_begun
        self.notify()
        if not self.is_stopped:
            _receive(self._wakeups, delay)
        if self.is_stopped:
            return False
        self._rounds_begun += 1
        return True

    def pause(self, seconds: float) -> bool:
        """Sleep in spite of any `wake`. Return False, without delay, once the worker is stopped."""
        return not self._stopped.wait(seconds)

    def notify(self) -> None:
        """Make waiting threads test their conditions again."""
        for notifications in self._waiters.copy():
            notifications.put(None)

    def _run(self, work: Callable[[], None]) -> None:
        try:
            work()
            self.rounds_ended = self._rounds_begun
        finally:
            self._has_returned = True
            self.notify()


def _receive(queue: SimpleQueue[None], timeout: float | None) -> None:
    """Wait for one item, then discard any others."""
    with contextlib.suppress(Empty):
        queue.get(timeout=None if timeout is None else max(timeout, 0))
        while not queue.empty():
            queue.get_nowait()
