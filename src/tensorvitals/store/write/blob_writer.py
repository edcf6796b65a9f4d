"""Writes media and dumped tensors, on a thread of its own, since they can take seconds each."""

import threading
import time
from itertools import takewhile
from typing import Any

from tensorvitals.store.format import dumps, media
from tensorvitals.store.write.attempt_files import AttemptFiles
from tensorvitals.store.write.flusher import DISK_FAILURE, Flusher, reason_of
from tensorvitals.store.write.queues import SizedQueue

LANES = ("media", "tensors")
RETRY_SECONDS = 0.6  # long enough for a deleted folder to have been made again
_LINGER_SECONDS = 0.25  # so that a step's small tensors share a file
_DUMP_FILE_BYTES = 32 * 2**20


class BlobWriter:
    def __init__(self, flusher: Flusher) -> None:
        self._flusher = flusher
        self._backlog = flusher.backlog
        self._thread: threading.Thread | None = None
        self._wake = threading.Event()
        self._stopped = threading.Event()
        self._urged = threading.Event()
        self._writing_since: float | None = None
        self._has_failed = False

    def wake(self, lane: SizedQueue) -> None:
        """Call this from one thread at a time. The first call starts the thread."""
        if self._thread is None:
            self._thread = threading.Thread(
                target=self._work, name="tensorvitals-porter", daemon=True
            )
            self._thread.start()
        self._wake.set()
        if lane.bytes >= _DUMP_FILE_BYTES:
            self._urged.set()

    def gets_on(self, patience: float) -> bool:
        """Whether waiting for it is of any use. Time spent compressing is not the disk's fault."""
        since = self._writing_since
        is_stalled = since is not None and time.monotonic() - since > patience
        is_alive = self._thread is not None and self._thread.is_alive()
        return is_alive and not (is_stalled or self._flusher.is_failing or self._stopped.is_set())

    def catch_up(self, patience: float) -> None:
        """Wait for what has been added so far."""
        goals = [(lane, lane.added) for lane in self._lanes()]
        while any(lane.removed < goal for lane, goal in goals) and self.gets_on(patience):
            self._urged.set()
            time.sleep(0.002)

    def stop(self) -> None:
        self._stopped.set()
        self._wake.set()
        self._urged.set()

    def join(self, seconds: float) -> None:
        if self._thread is not None:
            self._thread.join(seconds)

    def _lanes(self) -> list[SizedQueue]:
        return [getattr(self._backlog, what) for what in LANES]

    def _work(self) -> None:
        self._urged.wait(_LINGER_SECONDS)
        while not self._stopped.is_set():
            self._wake.clear()
            waiting = [pair for pair in zip(LANES, self._lanes(), strict=True) if pair[1].items]
            if not waiting:
                self._urged.clear()
                self._wake.wait()
                if not self._stopped.is_set():
                    self._urged.wait(_LINGER_SECONDS)
            elif self._flusher.is_failing or (files := self._flusher.files) is None:
                self._stopped.wait(RETRY_SECONDS)  # they are kept for when the disk recovers
            else:
                for what, lane in waiting:
                    self._carry(files, what, lane)

    def _carry(self, files: AttemptFiles, what: str, lane: SizedQueue) -> None:
        oldest = lane.items[:1] if what == "media" else lane.oldest(_DUMP_FILE_BYTES)
        items = list(takewhile(lambda item: item.step == oldest[0].step, oldest))
        try:
            self._write(files, what, items)
            self._has_failed = False
        except Exception as error:
            if not self._has_failed:
                self._has_failed = True
                self._stopped.wait(RETRY_SECONDS)
                return
            if self._flusher.is_failing:
                return
            # One that does not fit must not keep out the smaller ones behind it.
            self._backlog.note_gap(what, items[0].step, items[0].step, DISK_FAILURE)
            self._flusher.warn_once(
                f"Cannot write the {what} of step {items[0].step} ({reason_of(error)}). Training "
                "goes on, and so does the recording of all that can be written."
            )
        lane.remove(len(items))

    def _write(self, files: AttemptFiles, what: str, items: list[Any]) -> None:
        packed: Any = media.pack(items[0]) if what == "media" else dumps.pack(items)
        self._writing_since = time.monotonic()
        try:
            (files.add_media if what == "media" else files.add_dump)(*packed)
        finally:
            self._writing_since = None
