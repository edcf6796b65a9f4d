"""The training process's interface to the store. No call raises for a disk or waits long for it."""

import dataclasses
import hashlib
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tensorvitals.core import interrupts
from tensorvitals.core.errors import UsageError
from tensorvitals.core.findings import Finding, finding_key
from tensorvitals.core.records import (
    HistogramRecord,
    Media,
    MetricsRecord,
    SeriesKey,
    TensorDump,
    UnitActivity,
)
from tensorvitals.core.secrets.redact import redact_config, redact_strings
from tensorvitals.core.utils import console
from tensorvitals.core.utils.worker import Worker
from tensorvitals.store.format import jsonl, layout, profiles, status
from tensorvitals.store.format.jsonl import Document
from tensorvitals.store.read.reader import RunReader
from tensorvitals.store.write import job_identity, queues
from tensorvitals.store.write.blob_writer import BlobWriter
from tensorvitals.store.write.flusher import DISK_FAILURE, Flusher, step_of
from tensorvitals.store.write.run_dir import RunDirectory

if TYPE_CHECKING:
    from tensorvitals.samples.batch import Batch
    from tensorvitals.store.write.sample_writer import ProvisionalRows, SampleWriter

ROUND_SECONDS = 0.5
STALL_SECONDS = 10.0  # without progress, after which `flush` and `close` give up
ROOM_SECONDS = 1.0  # the same for a call that finds the backlog full


class RunWriter:
    """Queues records for a thread that writes them. Get one from `open_run`.

    Call `add_rows` and `add_detail` from one thread at a time, with steps that never decrease.
    Any thread may call the other methods.
    """

    def __init__(
        self, destination: RunDirectory, manifest: Document, alarm_steps: set[int]
    ) -> None:
        self.first_step = destination.first_step
        self.first_epoch = 0  # the epochs that ended before that step
        self.resumed_manifest: Document | None = None  # as it was before this attempt
        self.is_provisional = False  # it was resumed before the model was known
        self.config: Document = manifest["config"]
        self.attempt_number = destination.attempt_number
        self.world_size = destination.world_size
        self.job = destination.job
        self.series: list[SeriesKey] = []
        self.peek_open_rows: Callable[[], bytes] = bytes
        self.cpu_seconds = 0.0
        self._destination = destination
        self._worker = Worker("writer")
        self._flusher = Flusher(
            destination, self.series, manifest, alarm_steps, self._worker.notify
        )
        self._blob_writer = BlobWriter(self._flusher)
        self._samples: SampleWriter | None = None
        self._backlog = self._flusher.backlog
        self.requests = self._flusher.inbox.waiting  # from the command line, by kind
        self._queues_lock = threading.RLock()
        self._full_since = 0.0  # when a call first had to wait for room in this round
        self._ending: Document | None = None
        self._flusher.write(self.peek_open_rows)
        self._worker.start(self._work)

    @property
    def path(self) -> Path:
        return self._destination.path

    @property
    def attempt(self) -> layout.Attempt:
        rank = self._destination.rank
        return layout.new_attempt(self.path, rank, self.attempt_number, self.first_step)

    def is_run_of(self, model: Document) -> bool:
        """Whether the earlier attempts of a resumed run trained this model."""
        process = self._destination.process | {"model": model}
        run = RunReader(self.path, warn=False)
        return job_identity.is_same_model(run, process, self._destination.rank, self.attempt_number)

    def set_model(self, model: Document) -> None:
        """Store the description by which a restart recognizes this job's model."""
        self._destination.process["model"] = model
        self._flusher.is_status_stale = True

    def add_rows(self, rows: bytes) -> None:
        """Add the `ROW` records of one finished step, in execution order."""
        if not rows or rows in self._backlog.stats.items[-1:]:  # given again after an interrupt
            return
        if self._backlog.bytes < queues.WAKE_BYTES or self._has_room_for_layers():
            self._backlog.stats.add(rows)
        else:
            self._drop("stats", step_of(rows))

    def add_metrics(self, record: MetricsRecord) -> None:
        queue = self._backlog.metrics
        # Below 75% of the limit they wait for the regular round, which costs less than many small
        # ones.
        if queue.added - queue.removed < queues.METRIC_LIMIT * 0.75 or self._has_room_for_metrics():
            with self._queues_lock:
                queue.add(record)
        else:
            self._drop("metrics", record.step)

    def add_timing(self, timing: bytes) -> None:
        """Add one step's `TIMING`."""
        if self._backlog.timings.bytes < queues.TIMING_LIMIT:
            self._backlog.timings.add(timing)
        else:
            self._drop("timings", step_of(timing))

    def add_media(self, media: Media) -> None:
        self._add_blob("media", media)

    def add_tensor(self, tensor: TensorDump) -> None:
        self._add_blob("tensors", tensor)

    def add_samples(
        self, name: str, step: int, final: "Sequence[Batch]", provisional: "ProvisionalRows" = None
    ) -> None:
        """Add final rows, and in the same commit replace the provisional ones."""
        from tensorvitals.store.write.sample_writer import SampleWriter

        with self._queues_lock:
            if self._ending is not None:
                console.warn(f"the run was closed while the samples {name!r} were being logged.")
                return
            self._samples = self._samples or SampleWriter(self._flusher)
        self._samples.add(name, step, final, provisional, STALL_SECONDS)

    def add_profile(self, profile: profiles.PackedProfile) -> None:
        self._flusher.profiles.append(profile)
        self._wake()

    def add_detail(self, record: HistogramRecord | UnitActivity) -> None:
        table = "histograms" if isinstance(record, HistogramRecord) else "units"
        if self._backlog.bytes < queues.WAKE_BYTES or self._has_room_for_layers():
            getattr(self._backlog, table).add(record)
        else:
            self._drop(table, record.step)

    def add_finding(self, finding: Finding) -> None:
        """Add a finding, in place of an earlier one of the same kind, step, rank and `where`."""
        fields = dataclasses.asdict(finding)
        if finding.incident is not None:
            fields["incident"] = self._relative_if_inside(Path(finding.incident))
        self._flusher.findings[finding_key(finding)] = jsonl.encode(fields)
        if finding.is_alarm:
            self._flusher.alarm_steps.add(finding.step)
        self._wake()

    def withdraw_finding(self, finding: Finding) -> None:
        """Retract a finding, unless `add_finding` adds it again."""
        fields = dataclasses.asdict(finding) | {"withdrawn": True}
        self._flusher.findings[finding_key(finding)] = jsonl.encode(fields)

    def add_event(self, kind: str, payload: Document) -> None:
        event = {"kind": kind, "payload": redact_strings(jsonl.plain(payload, tag_floats=True))}
        if kind in layout.LATEST_ONLY:
            self._flusher.latest_events[kind] = event
            return
        queue = self._backlog.events
        if queue.bytes < queues.EVENT_LIMIT:
            with self._queues_lock:
                queue.add(jsonl.encode(event))
        else:
            self._drop("events", payload.get("step", self.first_step))

    def update_manifest(self, **fields: Any) -> None:
        masked = redact_strings(jsonl.plain(fields))
        # Unlike the names of layers, the keys of these say what their values are.
        for key in masked.keys() & {"config", "optimizers"}:
            masked[key] = redact_config(masked[key])
        self._flusher.manifest = {**self._flusher.manifest, **masked}

    def is_first_to_announce(self, key: str) -> bool:
        """Return True on exactly one of the ranks on this disk that give the same key."""
        mark = self._mark(key)
        try:
            if self.is_disk_healthy:
                mark.parent.mkdir(exist_ok=True)
                mark.touch(exist_ok=False)
        except OSError as error:
            interrupts.reraise_interrupt(error)
            return not isinstance(error, FileExistsError)
        return True

    def was_announced(self, key: str) -> bool:
        """Return whether a rank on this disk has passed the key to `is_first_to_announce`."""
        return self.is_disk_healthy and self._mark(key).exists()

    def _mark(self, key: str) -> Path:
        digest = hashlib.sha256(f"{self.attempt_number} {key}".encode(errors="replace"))
        return self.path / layout.ANNOUNCED / digest.hexdigest()[:16]

    def flush(self) -> None:
        """Return once all that was added is readable, or the disk has failed or stalled."""
        self._flush_blobs_and_samples()
        self._write_now()

    def sync(self) -> bool:
        """Wait for a round, and return whether the disk responded. A stall is warned of here.

        Call this before using the disk from the training thread.
        """
        return self._write_now()

    @property
    def is_disk_healthy(self) -> bool:
        """Whether the disk works, as far as is known without waiting."""
        return not self._flusher.is_failing and self._flusher.seconds_without_progress() < 1

    def warn_disk_error(self, text: str) -> None:
        """Warn of a disk failure, unless this run has already done so."""
        self._flusher.warn_once(text)

    def abort_background_writes(self) -> None:
        """Stop writing and waiting for media, tensors and samples, as when the process is dying."""
        self._blob_writer.worker.stop()
        if self._samples is not None:
            self._samples.stop()

    def close(
        self, state: str = "finished", *, last_step: int | None, error: str | None = None
    ) -> None:
        """Write what is queued and the final status, and end the threads."""
        if state not in status.END_STATES:
            raise UsageError(f"state must be one of {', '.join(status.END_STATES)}, not {state!r}.")
        if self._ending is not None:
            return
        self._flush_blobs_and_samples()
        self.abort_background_writes()
        if self._samples is not None:  # or a resume would supersede them
            last_step = max(last_step or 0, self._samples.last_step)
        error = redact_strings(error)
        self._ending = self._ending or {"state": state, "last_step": last_step, "error": error}
        if self._write_now() or not self._worker.is_running:
            self._blob_writer.worker.join(ROOM_SECONDS)
            if self._samples is not None:
                self._samples.worker.join(ROOM_SECONDS)
            self._worker.join(STALL_SECONDS)

    def fail_on_exit_status(self) -> None:
        """After `close`, let the process's exit status decide whether the run has failed."""
        if (files := self._flusher.files) is not None:
            files.fail_on_exit_status()

    def _flush_blobs_and_samples(self) -> None:
        if self._samples is not None:
            self._samples.flush(STALL_SECONDS)
        self._blob_writer.flush(STALL_SECONDS)

    def _work(self) -> None:
        due = time.monotonic() + ROUND_SECONDS
        ending = None
        while ending is None and self._worker.next_round(due - time.monotonic()):
            due = time.monotonic() + ROUND_SECONDS
            ending = self._ending
            self._flusher.write(self.peek_open_rows, ending)
            self.cpu_seconds = time.thread_time()
            self._full_since = 0.0

    def _wake(self) -> None:
        if not self._flusher.is_failing:
            self._worker.wake()

    def _write_now(self) -> bool:
        """Wait for a new round. Return False if the disk stalls or the thread has ended."""
        return self._worker.wait_for_round(self._is_progressing)

    def _is_progressing(self) -> bool:
        if self._flusher.seconds_without_progress() <= STALL_SECONDS:
            return True
        self._flusher.warn_once(
            f"The disk under {self.path} has not answered for {STALL_SECONDS:.0f} s. "
            "Training continues, and what was written before stays readable."
        )
        return False

    def _add_blob(self, kind: str, item: Media | TensorDump) -> None:
        if not self._blob_writer.wait_for_room(kind, queues.MEDIA_LIMIT, STALL_SECONDS):
            self._drop(kind, item.step)
            return
        with self._queues_lock:
            if self._ending is None:
                self._blob_writer.add(kind, item)

    def _has_room_for_layers(self) -> bool:
        return self._has_room(lambda: self._backlog.bytes < queues.LAYER_LIMIT)

    def _has_room_for_metrics(self) -> bool:
        return self._has_room(lambda: self._backlog.metrics.bytes < queues.METRIC_LIMIT)

    def _has_room(self, fits: Callable[[], bool]) -> bool:
        self._wake()
        return fits() or self._worker.wait_until(fits, self._keep_waiting_for_room)

    def _keep_waiting_for_room(self) -> bool:
        # A burst on a healthy disk is worth a short wait; a disk that fails or stalls is not.
        # Time before the wait proves no stall: a busy loop may have kept the GIL from the thread.
        self._full_since = self._full_since or time.monotonic()
        waited = time.monotonic() - self._full_since
        is_stalled = min(waited, self._flusher.seconds_without_progress()) > ROOM_SECONDS
        self._wake()
        return not (is_stalled or self._flusher.is_failing or self._ending is not None)

    def _drop(self, what: str, step: int) -> None:
        if self._ending is not None:
            return
        self._backlog.note_gap(what, step, step, DISK_FAILURE)
        self._flusher.warn_once(
            f"The disk under {self.path} is not keeping up, so from step {step} some records are "
            "dropped: layer statistics first, metrics last. Training continues, findings are kept, "
            "and the report will show the gap."
        )

    def _relative_if_inside(self, path: Path) -> str:
        path = path.absolute()
        return (
            path.relative_to(self.path).as_posix() if path.is_relative_to(self.path) else str(path)
        )
