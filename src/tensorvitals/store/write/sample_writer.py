"""Writes a run's samples on a separate thread, into one store for each attempt and name."""

import threading
import time
from collections.abc import Callable, Sequence

import numpy as np

from tensorvitals.core import interrupts
from tensorvitals.core.utils.worker import Worker
from tensorvitals.samples.batch import Batch
from tensorvitals.samples.writing import LiveWriter
from tensorvitals.store.format import jsonl, layout
from tensorvitals.store.write import queues
from tensorvitals.store.write.attempt_files import AttemptFiles
from tensorvitals.store.write.blob_writer import RETRY_SECONDS
from tensorvitals.store.write.flusher import DISK_FAILURE, Flusher, reason_of

INCIDENTS = "incidents"  # the name of the samples that caused an incident
# Builds the rows that a later call may replace, such as the worst of an unfinished epoch.
ProvisionalRows = Callable[[], Batch] | None

_PAUSE_SECONDS = 0.5
# Provisional rows are rewritten whole at each commit, which must not take a core from training.
_PAUSE_FACTOR = 4
_URGENT_BYTES = 32 * 2**20


def with_step_and_rank(batch: Batch, step: int, rank: int) -> Batch:
    count = len(batch)
    return batch.with_columns(step=np.full(count, step, np.int64), rank=np.full(count, rank))


class _NamedStore:
    """The store of one name. A store has one schema, so rows with another begin a new part."""

    def __init__(self, files: AttemptFiles, name: str) -> None:
        self.files = files
        self._name = name
        self._writer: LiveWriter | None = None
        self._part = 0
        self._first_step = layout.NO_LIMIT
        self._logged_step = layout.NO_LIMIT
        while layout.sample_store(files.attempt, name, self._part).exists():  # in a relocated run
            self._part += 1
        self._uncommitted = 0  # how many of the queued batches the writer already has
        self._provisional: ProvisionalRows = None

    def commit(self, batches: Sequence[Batch], provisional: ProvisionalRows) -> None:
        """Commit the rows. After a failure, the next call must begin with the same batches."""
        for batch in batches[self._uncommitted :]:
            self._writer_for(batch).add_batch(batch)
            self._uncommitted += 1
        if provisional is not self._provisional:
            rows = provisional and provisional()
            if writer := (self._writer_for(rows) if rows else self._writer):
                writer.set_provisional(rows)
            self._provisional = provisional
        self._commit()
        self._uncommitted = 0

    def close(self) -> None:
        if self._writer is not None:
            self._writer.abandon()

    def _writer_for(self, batch: Batch) -> LiveWriter:
        if self._writer is not None and self._writer.schema not in (None, batch.schema):
            self._writer.set_provisional(None)
            self._commit()
            self.close()
            self._writer = None
            self._part += 1
        if self._writer is None:
            folder = layout.sample_store(self.files.attempt, self._name, self._part)
            folder.parent.mkdir(exist_ok=True)  # no parents: the flusher recreates a deleted run
            self._writer = LiveWriter(folder)
            self._first_step = layout.NO_LIMIT
            self._logged_step = layout.NO_LIMIT
        self._first_step = min(self._first_step, int(batch.column("step").min()))
        return self._writer

    def _commit(self) -> None:
        if self._writer is not None:
            self._writer.commit()
        if self._first_step < self._logged_step:
            entry = {"name": self._name, "part": self._part, "step": self._first_step}
            self.files.append_log(layout.SAMPLES, [jsonl.encode(entry)])
            self._logged_step = self._first_step


class _PendingRows:
    """The rows of one name. They stay until committed, so a short disk outage loses nothing."""

    def __init__(self) -> None:
        self.final = queues.SizedQueue(lambda batch: batch.nbytes + 1024)
        self.provisional: ProvisionalRows = None
        self.committed_provisional: ProvisionalRows = None


class SampleWriter:
    """Queues the rows of `log_samples`, and commits them about twice a second."""

    def __init__(self, flusher: Flusher) -> None:
        self.last_step = 0
        self.worker = Worker("samples")
        self._flusher = flusher
        self._pending: dict[str, _PendingRows] = {}
        self._stores: dict[str, _NamedStore] = {}
        # Ensures that no commit has a row both as final and as provisional, or as neither.
        self._lock = threading.RLock()
        self._is_failing = False
        self._cpu_clock: int | None = None
        self._progress: object = None
        self._progress_time = 0.0
        self.worker.start(self._work)

    def add(
        self,
        name: str,
        step: int,
        final: Sequence[Batch],
        provisional: ProvisionalRows,
        stall_seconds: float,
    ) -> None:
        """Queue rows. If the queue is full, wait for room unless the disk fails or stalls."""

        def keep_waiting() -> bool:
            if self._is_failing:
                return False
            self.worker.wake()
            return self._is_progressing(stall_seconds)

        self.last_step = max(self.last_step, step)
        if final and not self.worker.wait_until(self._has_room, keep_waiting):
            self._note_lost(final)
            final = ()
        with self._lock:
            pending = self._pending.get(name) or self._pending.setdefault(name, _PendingRows())
            for batch in final:
                pending.final.add(batch)
            pending.provisional = provisional
        if pending.final.bytes >= _URGENT_BYTES and not self._is_failing:
            self.worker.wake()

    def flush(self, stall_seconds: float) -> None:
        """Wait until all rows added so far are committed, or the disk fails or stalls."""
        self.worker.wait_for_round(lambda: self._is_progressing(stall_seconds))

    def stop(self) -> None:
        """Stop the thread, and record the uncommitted rows as a gap."""
        if self.worker.is_stopped:
            return
        remaining = list(self._pending.values())
        self.worker.stop()
        for pending in remaining:
            self._note_lost(pending.final.items.copy())
            provisional = pending.provisional
            if provisional is not None and provisional is not pending.committed_provisional:
                self._note_lost([provisional()])

    def _has_room(self) -> bool:
        return sum(rows.final.bytes for rows in list(self._pending.values())) < queues.MEDIA_LIMIT

    def _is_progressing(self, stall_seconds: float) -> bool:
        # A thread that uses CPU time is compressing, and is not waiting for a stalled disk.
        cpu_seconds = None
        if self._cpu_clock is not None:
            with interrupts.suppress(OSError):  # the thread has ended
                cpu_seconds = time.clock_gettime(self._cpu_clock)
        if (progress := (self.worker.rounds_ended, cpu_seconds)) != self._progress:
            self._progress_time = time.monotonic()
            self._progress = progress
        is_stalled = time.monotonic() - self._progress_time > stall_seconds
        return not (is_stalled or self.worker.is_stopped)

    def _note_lost(self, batches: Sequence[Batch]) -> None:
        for batch in batches:
            first = int(batch.column("step").min())
            last = int(batch.column("step").max())
            self._flusher.backlog.note_gap("samples", first, last, DISK_FAILURE)
            self._flusher.warn_once(
                f"Samples of step {first} could not be written in time, and are dropped. What was "
                "written stays readable, and the report will show the gap."
            )

    def _work(self) -> None:
        if hasattr(time, "pthread_getcpuclockid"):
            self._cpu_clock = time.pthread_getcpuclockid(threading.get_ident())
        delay = _PAUSE_SECONDS
        while self.worker.next_round(delay):
            began = time.thread_time()
            error = self._commit_all()
            if error is not None and not self._is_failing and self.worker.pause(RETRY_SECONDS):
                error = self._commit_all()
            if error is not None:
                self._flusher.warn_once(
                    f"Cannot write samples ({reason_of(error)}). Training continues, what was "
                    "written stays readable, and the rest is written if the disk recovers."
                )
            self._is_failing = error is not None
            delay = max(_PAUSE_SECONDS, _PAUSE_FACTOR * (time.thread_time() - began))
        for store in self._stores.values():
            store.close()
        self._stores.clear()
        self._pending.clear()

    def _commit_all(self) -> Exception | None:
        failure = None
        for name, pending in list(self._pending.items()):
            with self._lock:
                final = pending.final.items.copy()
                provisional = pending.provisional
            has_changed = final or provisional is not pending.committed_provisional
            if has_changed and not self.worker.is_stopped:
                try:
                    self._store(name).commit(final, provisional)
                except Exception as error:  # one name's failure must not block the others
                    interrupts.reraise_interrupt(error)
                    failure = error
                else:
                    pending.final.remove(len(final))
                    pending.committed_provisional = provisional
                    self.worker.notify()
        return failure

    def _store(self, name: str) -> _NamedStore:
        if (files := self._flusher.files) is None:
            raise OSError("the run has no folder")
        store = self._stores.get(name)
        if store is None or store.files is not files:  # the run's folder has been recreated
            if store is not None:
                store.close()
            store = _NamedStore(files, name)
            self._stores[name] = store
        return store
