"""Writes the queued records to disk in rounds, and turns every failure into a warning."""

import sys
import time
from collections import deque
from collections.abc import Callable, Hashable
from typing import Any

from tensorvitals.core import interrupts
from tensorvitals.core.records import SeriesKey
from tensorvitals.core.utils import console
from tensorvitals.store import control
from tensorvitals.store.format import jsonl, layout, profiles
from tensorvitals.store.format.jsonl import Document
from tensorvitals.store.write import liveness
from tensorvitals.store.write.attempt_files import AttemptFiles
from tensorvitals.store.write.encoding import BatchEncoder
from tensorvitals.store.write.queues import SizedQueue, WriteQueues
from tensorvitals.store.write.run_dir import RunDirectory, copy_history

DISK_FAILURE = "the disk failed or was too slow"
# The most valuable first, since a disk that is nearly full may not take them all.
_TABLES = ("metrics", "timings", "stats", "histograms", "units")


class Flusher:
    """Performs the rounds of the writer thread.

    Other threads fill the public attributes. Only the writer thread calls `write`.
    """

    def __init__(
        self,
        destination: RunDirectory,
        series: list[SeriesKey],
        manifest: Document,
        alarm_steps: set[int],
        on_progress: Callable[[], None],
    ) -> None:
        self.backlog = WriteQueues()
        # These are small and are kept, so they can be written again if the folder is deleted.
        self.manifest = manifest
        self.findings: dict[Hashable, bytes] = {}
        self.latest_events: dict[str, Document] = {}
        self.alarm_steps = alarm_steps
        self.is_failing = False
        self.is_status_stale = False
        self.inbox = control.RequestInbox()
        self.profiles: deque[profiles.PackedProfile] = deque(maxlen=8)
        self._destination = destination
        self._on_progress = on_progress
        self._encoder = BatchEncoder(destination.rank, series)
        self.files: AttemptFiles | None = None
        self._written_manifest: Document | None = None
        self._last_whole_step = -1
        self._last_progress: float | None = None
        self._has_warned = False

    def write(self, peek_open_rows: Callable[[], bytes], ending: Document | None = None) -> None:
        """Write everything that is queued.

        `ending` is the final status, given in the last round.
        """
        self._note_progress()
        try:
            files = self._own_files()
            self.inbox.collect(self._destination.path)
            try:
                self._write_round(files, peek_open_rows)
            finally:
                if ending is not None:
                    self._end(files, ending)
            self.is_failing = False
        except Exception as error:
            interrupts.reraise_interrupt(error)
            self.is_failing = True
            self.warn_once(
                f"Cannot write to {self._destination.path} ({reason_of(error)}). Training "
                "continues, what was written stays readable, and recording resumes if the disk "
                "recovers."
            )
        self._last_progress = None

    def seconds_without_progress(self) -> float:
        """Return how long the current round has been blocked, or 0 between rounds."""
        last_progress = self._last_progress
        return 0.0 if last_progress is None else time.monotonic() - last_progress

    def warn_once(self, text: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            console.warn(text)

    def _note_progress(self) -> None:
        """Record progress.

        This is called often, or a lack of CPU would look like a stalled disk.
        """
        self._last_progress = time.monotonic()
        self._on_progress()

    def _own_files(self) -> AttemptFiles:
        """Return the attempt's files, recreating or relocating the folder if necessary."""
        if self.files is None or not self.files.is_still_owned():
            old_path = self._destination.path if self.files else None
            self.files = self._destination.create_attempt(self.manifest)
            if old_path is not None:
                self.warn_once(
                    f"{old_path} was moved or deleted. Training continues, and from here it is "
                    f"recorded in {self._destination.path}."
                )
                self.backlog.note_gap(
                    "everything",
                    self._destination.first_step,
                    max(self._last_whole_step, self._destination.first_step),
                    "the run's folder was moved or deleted",
                )
        is_asked, is_taken_over = liveness.check_neighbours(self.files.attempt)
        if is_taken_over:
            self.files = self._relocate(self.files)
        elif is_asked or self.is_status_stale:
            self.is_status_stale = False
            self.files.write_heartbeat()
        return self.files

    def _relocate(self, files: AttemptFiles) -> AttemptFiles:
        """Move to a new run, since another process's resume would supersede all further records."""
        old_path = self._destination.path
        self.files = None  # makes the other writer threads wait
        self._destination.claim_new_run(self.manifest)
        attempt = copy_history(files.attempt, self._destination.path, self._note_progress)
        console.info(
            f"Another process has resumed {old_path}, so this run continues in "
            f"{self._destination.path}, with all that it has recorded."
        )
        return files.continue_in(attempt)

    def _write_round(self, files: AttemptFiles, peek_open_rows: Callable[[], bytes]) -> None:
        # Peeking first ensures that every step before the open one is already in the backlog.
        open_rows = self._try_or_warn(peek_open_rows) or b""
        # What arrives from now on is for the next round, or a busy producer would prolong this one
        # for ever.
        waiting = {table: len(getattr(self.backlog, table).items) for table in _TABLES}
        self._write_documents(files)
        self._note_progress()
        while any(count > 0 for count in waiting.values()):
            for table in _TABLES:
                if waiting[table] > 0:
                    waiting[table] -= self._write_oldest(files, table)
                    self._note_progress()
            if any(count > 0 for count in waiting.values()):
                files.compact_and_heartbeat(self.alarm_steps.copy(), self._note_progress)
        if open_rows and step_of(open_rows) <= self._last_whole_step:
            open_rows = b""
        if not files.holds_open_rows(open_rows):
            batch = self._try_or_warn(self._encoder.stats, [open_rows]) if open_rows else None
            files.write_open_rows(open_rows, batch)
        self._write_gaps(files)
        files.compact_and_heartbeat(self.alarm_steps.copy(), self._note_progress)
        while self.profiles:
            self._write_profile(files, self.profiles.popleft())

    def _write_profile(self, files: AttemptFiles, packed: profiles.PackedProfile) -> None:
        """Write a profile.

        One that does not fit on the disk is dropped, so it blocks nothing else.
        """
        try:
            profiles.write(files.attempt, packed)
        except OSError as error:
            interrupts.reraise_interrupt(error)
            self.backlog.note_gap("profiles", packed.steps[0], packed.steps[-1], DISK_FAILURE)
            self.warn_once(
                f"Cannot write the profile of step {packed.steps[0]} ({reason_of(error)}). "
                "Training continues, and so does the recording of all that can be written."
            )

    def _end(self, files: AttemptFiles, ending: Document) -> None:
        # A disk too full for the last records may still have room to record their loss.
        for table in (*_TABLES, "media", "tensors"):
            if items := getattr(self.backlog, table).items.copy():
                self.backlog.note_gap(table, *_steps_of(table, items), DISK_FAILURE)
        for packed in self.profiles.copy():
            self.backlog.note_gap("profiles", packed.steps[0], packed.steps[-1], DISK_FAILURE)
        with interrupts.suppress(OSError):
            self._write_gaps(files)
        files.end(ending, self.alarm_steps.copy())

    def _write_documents(self, files: AttemptFiles) -> None:
        files.write_findings(self.findings.copy())
        if lines := self.backlog.events.items.copy():
            files.append_log(layout.EVENTS, lines)
            self.backlog.events.remove(len(lines))
        for kind, event in self.latest_events.copy().items():
            files.write_document(files.attempt.path / f"{kind}.json", event)
        manifest = self.manifest
        run = self._destination.path
        if manifest is not self._written_manifest:
            # Ranks share the manifest, so only the lowest rank writes it.
            if layout.list_attempts(run)[0].rank == files.attempt.rank:
                files.write_document(run / layout.MANIFEST, {**manifest, "name": run.name})
            self._written_manifest = manifest

    def _write_oldest(self, files: AttemptFiles, table: str) -> int:
        """Write about a segment's worth of a table, and return how many items that was."""
        queue: SizedQueue = getattr(self.backlog, table)
        items = queue.oldest(files.segment_bytes * 4 // 3)
        batch = self._try_or_warn(getattr(self._encoder, table), items)
        self._note_progress()
        if batch is None:
            self.backlog.note_gap(table, *_steps_of(table, items), "they could not be encoded")
        else:
            files.append(table, batch)
            if table == "stats":
                self._last_whole_step = step_of(items[-1])
        queue.remove(len(items))
        return len(items)

    def _write_gaps(self, files: AttemptFiles) -> None:
        # While the disk fails, gaps stay in the backlog, where they are merged and so do not grow.
        if gaps := self.backlog.take_gaps():
            lines = [jsonl.encode({"kind": "gap", "payload": gap}) for gap in gaps]
            try:
                files.append_log(layout.EVENTS, lines)
            except OSError:
                for gap in gaps:
                    self.backlog.note_gap(**gap)
                raise

    def _try_or_warn(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call `function`, or warn and return None.

        A retry would fail too, and block other records.
        """
        try:
            return function(*arguments)
        except Exception as error:
            interrupts.reraise_interrupt(error)
            self.warn_once(
                f"Some records could not be stored ({reason_of(error)}). "
                "Training continues, and so does the recording of all others."
            )
            return None


def step_of(rows: bytes) -> int:
    """Return the step of encoded `ROW` or `TIMING` records, which is their first field."""
    return int.from_bytes(rows[:8], sys.byteorder)


def _steps_of(table: str, items: list[Any]) -> tuple[int, int]:
    if table in ("stats", "timings"):
        return step_of(items[0]), step_of(items[-1])
    steps = [item.step for item in items if isinstance(item.step, int)]
    return min(steps, default=0), max(steps, default=0)


def reason_of(error: Exception) -> str:
    return getattr(error, "strerror", None) or f"{type(error).__name__}: {error}"
