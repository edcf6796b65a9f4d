"""Writes media and dumped tensors on a separate thread, since each can take seconds."""

import time
from itertools import takewhile
from typing import Any

from tensorvitals.core.utils.worker import Worker
from tensorvitals.store.format import dumps, media
from tensorvitals.store.write.attempt_files import AttemptFiles
from tensorvitals.store.write.flusher import DISK_FAILURE, Flusher, reason_of
from tensorvitals.store.write.queues import SizedQueue

RETRY_SECONDS = 0.6  # long enough for the flusher to recreate a deleted folder
_BATCHING_SECONDS = 0.25  # a delay, so that a step's small tensors go into one file
_DUMP_FILE_BYTES = 32 * 2**20


class BlobWriter:
    """Empties the "media" and "tensors" queues. Its thread starts with the first item."""

    def __init__(self, flusher: Flusher) -> None:
        self.worker = Worker("blobs")
        self._flusher = flusher
        self._queues = {"media": flusher.backlog.media, "tensors": flusher.backlog.tensors}
        self._is_idle = True
        self._is_urgent = False
        self._writing_since: float | None = None
        self._has_failed = False

    def add(self, kind: str, item: Any) -> None:
        """Queue an item. Call this from one thread at a time."""
        self._queues[kind].add(item)
        self.worker.start(self._work)
        if self._queues[kind].bytes >= _DUMP_FILE_BYTES:
            self._hurry()
        elif self._is_idle:
            self.worker.wake()

    def wait_for_room(self, kind: str, limit: int, stall_seconds: float) -> bool:
        """Wait until a queue is below `limit` bytes. Return False if the disk fails or stalls."""
        return self.worker.wait_until(
            lambda: self._queues[kind].bytes < limit, lambda: self._is_progressing(stall_seconds)
        )

    def flush(self, stall_seconds: float) -> None:
        """Wait until all items added so far are written, or the disk fails or stalls."""

        def keep_waiting() -> bool:
            self._hurry()
            return self._is_progressing(stall_seconds)

        goals = [(queue, queue.added) for queue in self._queues.values()]
        self.worker.wait_until(lambda: all(q.removed >= goal for q, goal in goals), keep_waiting)

    def _hurry(self) -> None:
        self._is_urgent = True
        self.worker.wake()

    def _is_progressing(self, stall_seconds: float) -> bool:
        # Only time spent in a write counts as a stall. Time spent compressing does not.
        since = self._writing_since
        is_stalled = since is not None and time.monotonic() - since > stall_seconds
        return not (is_stalled or self._flusher.is_failing or self.worker.is_stopped)

    def _work(self) -> None:
        delay: float | None = 0
        due = 0.0
        while self.worker.next_round(delay):
            # Set before looking at the queues, so that an item added meanwhile wakes the thread.
            self._is_idle = True
            if not (pending := [pair for pair in self._queues.items() if pair[1].items]):
                self._is_urgent = False
                due = 0.0
                delay = None
                continue
            self._is_idle = False
            due = due or time.monotonic() + _BATCHING_SECONDS
            delay = 0 if self._is_urgent else max(due - time.monotonic(), 0)
            if delay:
                continue
            if self._flusher.is_failing or (files := self._flusher.files) is None:
                self.worker.pause(RETRY_SECONDS)  # the items are kept for when the disk recovers
            else:
                for kind, queue in pending:
                    self._write_oldest(files, kind, queue)

    def _write_oldest(self, files: AttemptFiles, kind: str, queue: SizedQueue) -> None:
        oldest = queue.items[:1] if kind == "media" else queue.oldest(_DUMP_FILE_BYTES)
        items = list(takewhile(lambda item: item.step == oldest[0].step, oldest))
        try:
            self._write(files, kind, items)
            self._has_failed = False
        except Exception as error:
            if not self._has_failed:
                self._has_failed = True
                self.worker.pause(RETRY_SECONDS)
                return
            if self._flusher.is_failing:
                return
            # An item that does not fit on the disk must not block the smaller ones behind it.
            self._flusher.backlog.note_gap(kind, items[0].step, items[0].step, DISK_FAILURE)
            self._flusher.warn_once(
                f"Cannot write the {kind} of step {items[0].step} ({reason_of(error)}). Training "
                "continues, and so does the recording of all that can be written."
            )
        queue.remove(len(items))

    def _write(self, files: AttemptFiles, kind: str, items: list[Any]) -> None:
        packed: Any = media.pack(items[0]) if kind == "media" else dumps.pack(items)
        self._writing_since = time.monotonic()
        try:
            (files.add_media if kind == "media" else files.add_dump)(*packed)
        finally:
            self._writing_since = None
