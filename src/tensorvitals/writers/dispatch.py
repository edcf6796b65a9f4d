"""Gives each writer a queue and a thread, so that none can block training or another writer."""

import contextlib
import os
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable

from tensorvitals.core.errors import WriterError
from tensorvitals.core.findings import Finding, finding_key
from tensorvitals.core.records import SYSTEM, Media, MetricsRecord, SeriesKey, size_of_media
from tensorvitals.core.utils.console import warn
from tensorvitals.core.utils.worker import Worker
from tensorvitals.writers.base import RunInfo, Writer
from tensorvitals.writers.record_filter import Record, RecordFilter

# How long a flush and a close wait, for all writers together.
FLUSH_SECONDS = 5.0
CLOSE_SECONDS = 60.0
QUEUE_BYTES = 128 * 2**20  # for each writer
_POLL_SECONDS = 0.1
_RELAY_SECONDS = 5.0
_HOLD_SECONDS = 600.0  # the longest that writers wait for a provisional run to be confirmed


class WriterPool:
    """Sends a run's records to the writers that are active on this rank.

    Args:
        writers: The user's writers, including those of other ranks.
        run: What each writer's `open` receives.
        series: The run's list of series, which grows. Rows of layer statistics index into it.
        from_other_ranks: Returns the other ranks' alarms, which a writer on a single rank would
            otherwise miss.
        is_provisional: Delay opening the writers until `confirm` or `discard` is called.
    """

    def __init__(
        self,
        writers: Iterable[Writer],
        run: RunInfo,
        series: list[SeriesKey],
        from_other_ranks: Callable[[], list[Finding]],
        is_provisional: bool = False,
    ) -> None:
        self._workers = [
            _WriterWorker(writer, run, series, from_other_ranks if _relays(writer, run) else list)
            for writer in writers
            if writer.ranks is None or run.rank in writer.ranks
        ]
        self.are_open = bool(self._workers)
        self._layer_stats_workers = [
            worker for worker in self._workers if worker.writer.layer_stats
        ]
        if not is_provisional:
            self.confirm()

    def confirm(self) -> None:
        """Let the writers open. A flush or the end of the run has the same effect."""
        for worker in self._workers:
            worker.may_open.set()

    def discard(self) -> None:
        """Stop without opening the writers, because the run turned out to be another job's."""
        for worker in self._workers:
            worker.is_discarded = True
        self.confirm()

    def send(self, record: Record) -> None:
        """Queue a record for the writers. Call this from one thread at a time."""
        for worker in self._layer_stats_workers if isinstance(record, bytes) else self._workers:
            worker.put(record)

    def raise_failures(self) -> None:
        """Raise, once, for a writer with on_error="raise" that has failed."""
        for worker in self._workers:
            if (error := worker.failure) is not None:
                worker.failure = None
                raise WriterError(f"{worker.label} failed: {_reason(error)}") from error

    def flush(self) -> None:
        # Do not wait again for a writer that has not finished the previous flush.
        requests = [worker.ask_to_flush() for worker in self._workers if not worker.is_flushing]
        deadline = time.monotonic() + FLUSH_SECONDS
        for done in requests:
            done.wait(max(deadline - time.monotonic(), 0))

    def close(self, state: str) -> None:
        for worker in self._workers:
            worker.ask_to_close(state)
        deadline = time.monotonic() + CLOSE_SECONDS
        for worker in self._workers:
            worker.join(max(deadline - time.monotonic(), 0))


class _WriterWorker:
    """One writer's bounded queue, and the thread that calls the writer's methods."""

    def __init__(
        self,
        writer: Writer,
        run: RunInfo,
        series: list[SeriesKey],
        relayed: Callable[[], list[Finding]],
    ) -> None:
        self.writer = writer
        self.label = f"the writer {type(writer).__name__}"
        self.failure: Exception | None = None
        self._run = run
        self._relayed = relayed
        self._filter = RecordFilter(writer, series)
        self._queue: deque[tuple[Record | threading.Event, int]] = deque()
        # Byte counts. Each is written by one thread only, so no lock is needed.
        self._added = 0
        self._removed = 0
        self._flushed = threading.Event()
        self._flushed.set()
        self.may_open = threading.Event()
        self.is_discarded = False
        self._state: str | None = None  # the run's final state, once it has ended
        self._is_dropped = False
        self._has_overflowed = False
        self._has_timed_out = False
        self._closed_early = False
        self._known: set[tuple[str, int, int, str]] = set()
        self._worker = Worker("user-writer")
        self._worker.start(self._work)
        self._register_exit_hook()

    @property
    def is_flushing(self) -> bool:
        return self._is_dropped or not self._flushed.is_set()

    def put(self, record: Record) -> None:
        if self._closed_early and _would_be_missed(record, self.writer):
            self._closed_early = False
            warn(
                f"{self.label} had to close when the main thread ended, and misses what came "
                "later. The run folder has it. To avoid this, close the run yourself."
            )
        if self._is_dropped:
            return
        size = _size(record)
        if size and self._added - self._removed > QUEUE_BYTES:
            if not self._has_overflowed:
                self._has_overflowed = True
                warn(
                    f"{self.label} is not keeping up, so it misses some metrics and media. It "
                    "still gets every finding, and the run folder has everything."
                )
            return
        self._added += size
        self._queue.append((record, size))

    def ask_to_flush(self) -> threading.Event:
        done = threading.Event()
        self._flushed = done
        self._queue.append((done, 0))
        self.may_open.set()
        self._worker.wake()
        return done

    def ask_to_close(self, state: str) -> None:
        self._state = self._state or state
        self.may_open.set()
        self._worker.wake()

    def join(self, seconds: float) -> None:
        if self._worker.is_current_thread or self._has_timed_out:
            return
        self._worker.join(seconds)
        if self._worker.is_running and not self._is_dropped:
            self._is_dropped = True
            self._has_timed_out = True
            warn(
                f"{self.label} had not finished {CLOSE_SECONDS:.0f} s after the run's end, and "
                f"misses its last {len(self._queue):,} records. The run folder has them."
            )

    def _register_exit_hook(self) -> None:
        """Close the writer at exit before its client library and thread pools shut down.

        Threading's exit hooks run before those of `atexit`, the last registered first. Thread pools
        are shut down in one of them.
        """
        if not self.writer.closes_with_main_thread:
            return
        import concurrent.futures.thread  # noqa: F401

        reference = weakref.ref(self)
        pid = os.getpid()

        def hook() -> None:
            if os.getpid() == pid and (worker := reference()) is not None:
                worker._close_early()

        with contextlib.suppress(
            AttributeError, RuntimeError
        ):  # the interpreter is already exiting
            threading._register_atexit(hook)  # type: ignore[attr-defined]

    def _close_early(self) -> None:
        if self._state is not None or self._is_dropped:
            return
        error = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
        stopped = "interrupted" if isinstance(error, KeyboardInterrupt) else "failed"
        self.ask_to_close("finished" if error is None else stopped)
        self.join(CLOSE_SECONDS)
        self._closed_early = not self._is_dropped
        self._is_dropped = True

    def _work(self) -> None:
        self.may_open.wait(_HOLD_SECONDS)
        if self.is_discarded:
            return
        try:
            self.writer.open(self._run)
            self._register_exit_hook()  # again, to run before hooks that the client just added
            self._deliver_until_closed()
        except Exception as error:
            self._fail(error)
            with contextlib.suppress(Exception):
                self.writer.close("failed")
            return
        try:
            self.writer.close(self._state or "failed")
        except Exception as error:
            self._fail(error)

    def _deliver_until_closed(self) -> None:
        relayed_at = time.monotonic()
        while not self._is_dropped:
            has_ended = self._state is not None
            while self._queue and not self._is_dropped:
                self._take(*self._queue.popleft())
            if has_ended or time.monotonic() - relayed_at > _RELAY_SECONDS:
                self._relay()
                relayed_at = time.monotonic()
            if has_ended:
                self._filter.release()
                return
            self._filter.idle()
            self._worker.next_round(_POLL_SECONDS)

    def _take(self, record: Record | threading.Event, size: int) -> None:
        self._removed += size
        if isinstance(record, threading.Event):
            self._filter.release()
            self.writer.flush()
            record.set()
        else:
            self._filter.take(record)

    def _relay(self) -> None:
        for finding in self._relayed():
            key = finding_key(finding)
            if key not in self._known:
                self._known.add(key)
                self._filter.take(finding)

    def _fail(self, error: Exception) -> None:
        self._is_dropped = True
        self._queue.clear()
        if self.writer.on_error == "raise":
            self.failure = error
        else:
            warn(
                f"{self.label} failed ({_reason(error)}) and is dropped. Training continues, and "
                "the run folder and the other writers are not affected."
            )
        self._flushed.set()


def _relays(writer: Writer, run: RunInfo) -> bool:
    """Return whether the writer runs on one rank of several, and so needs the others' alarms."""
    return run.world_size > 1 and writer.ranks is not None and len(writer.ranks) == 1


def _would_be_missed(record: Record, writer: Writer) -> bool:
    if isinstance(record, MetricsRecord):
        return any(writer.takes(name) and not name.startswith(SYSTEM) for name in record.names)
    return isinstance(record, Finding) or (isinstance(record, Media) and writer.takes(record.name))


def _size(record: Record) -> int:
    if isinstance(record, MetricsRecord):
        return 256 + 32 * len(record.values)
    if isinstance(record, Media):
        return size_of_media(record)
    return len(record) if isinstance(record, bytes) else 0


def _reason(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"
