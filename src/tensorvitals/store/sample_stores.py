"""A run's samples: a store for each attempt and name, written by a thread of their own."""

import functools
import threading
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from tensorvitals.core import interrupts
from tensorvitals.core.errors import ReadError
from tensorvitals.samples import Samples, manifest
from tensorvitals.samples.batch import Batch
from tensorvitals.samples.reading import load_together
from tensorvitals.samples.shards import ShardFile
from tensorvitals.samples.writing import LiveWriter
from tensorvitals.store.format import jsonl, layout
from tensorvitals.store.format.jsonl import CorruptFileError, Document
from tensorvitals.store.format.layout import Attempt
from tensorvitals.store.write import queues
from tensorvitals.store.write.attempt_files import AttemptFiles
from tensorvitals.store.write.blob_writer import RETRY_SECONDS
from tensorvitals.store.write.flusher import DISK_FAILURE, Flusher, reason_of

INCIDENTS = "incidents"  # the name of the guilty samples
ProvisionalRows = Callable[[], Batch] | None  # makes the rows that a later call may replace

_PAUSE_SECONDS = 0.5
# The worst so far are written whole at each commit, which must not take a core from training.
_PAUSE_FACTOR = 4
_URGENT_BYTES = 32 * 2**20


def with_step_and_rank(batch: Batch, step: int, rank: int) -> Batch:
    count = len(batch)
    return batch.with_columns(step=np.full(count, step, np.int64), rank=np.full(count, rank))


def read(
    entries: Iterable[tuple[Attempt, Document]], on_error: Callable[[Path, Exception], None]
) -> Samples:
    """Return the rows of the stores that these lines of the attempts' logs name."""
    ends = {_folder(a, entry["name"], entry["part"]): a.superseded_from for a, entry in entries}
    for folder in list(ends):
        try:
            read_manifest(folder)
        except (
            OSError,
            CorruptFileError,
        ) as error:  # the other ranks' and attempts' are still read
            interrupts.reraise_interrupt(error)
            on_error(folder / manifest.NAME, error)
            if len(ends) > 1:  # or there is no rest, and opening it raises
                del ends[folder]
    return load_together(ends.items())


def manifest_paths(attempt: Attempt, entries: Iterable[Document]) -> list[Path]:
    folders = {_folder(attempt, entry["name"], entry["part"]) for entry in entries}
    return [folder / manifest.NAME for folder in sorted(folders)]


def read_manifest(folder: Path) -> manifest.Manifest:
    try:
        return manifest.read(folder)
    except ReadError as error:
        if isinstance(error.__cause__, PermissionError):
            raise error.__cause__ from None
        (folder / manifest.NAME).stat()
        raise CorruptFileError("its checksum or format does not match") from None


def shard_checks(folder: Path) -> Iterator[tuple[Path, Callable[[], None]]]:
    """Only for a store that nobody writes to, since a commit replaces shards."""
    for shard in read_manifest(folder).shards:
        path = folder / shard.file
        path = manifest.hidden(path) if manifest.hidden(path).exists() else path
        yield path, functools.partial(_check_shard, path, shard)


def _check_shard(path: Path, shard: manifest.Shard) -> None:
    data = path.read_bytes()
    if zlib.crc32(data[shard.data_size :]) != shard.crc32:  # readers remember a footer
        raise CorruptFileError("its checksum does not match")
    try:
        ShardFile(path, shard, data).read()
    except ReadError:
        raise CorruptFileError("its checksum does not match") from None


def _folder(attempt: Attempt, name: str, part: int) -> Path:
    first = layout.sample_store(attempt, name)
    return first.with_name(f"{first.name}.{part}") if part else first


class _NamedStore:
    """The store of one name. A store has one schema, so rows of another begin a further part."""

    def __init__(self, files: AttemptFiles, name: str) -> None:
        self.files = files
        self._name = name
        self._writer: LiveWriter | None = None
        self._part = 0
        self._least_step = layout.NO_LIMIT
        self._logged_step = layout.NO_LIMIT
        while _folder(files.attempt, name, self._part).exists():  # in a run that has moved
            self._part += 1
        self.taken = 0  # of the batches that wait: the writer has them, and has not committed
        self.provisional: ProvisionalRows = None  # what the writer has

    def commit(self, waiting: Sequence[Batch], provisional: ProvisionalRows) -> None:
        """After a failure, call it again with the same batches first."""
        for batch in waiting[self.taken :]:
            self._writer_for(batch).add_batch(batch)
            self.taken += 1
        if provisional is not self.provisional:
            rows = provisional and provisional()
            if writer := (self._writer_for(rows) if rows else self._writer):
                writer.set_provisional(rows)
            self.provisional = provisional
        self._commit()
        self.taken = 0

    def close(self) -> None:
        if self._writer is not None:
            self._writer.abandon()

    def _writer_for(self, batch: Batch) -> LiveWriter:
        if self._writer is not None and self._writer.schema not in (None, batch.schema):
            self._writer.set_provisional(None)
            self._commit()
            self.close()
            self._writer, self._part = None, self._part + 1
        if self._writer is None:
            folder = _folder(self.files.attempt, self._name, self._part)
            folder.parent.mkdir(exist_ok=True)  # and no more: a deleted run is the scribe's to mend
            self._writer = LiveWriter(folder)
            self._least_step = self._logged_step = layout.NO_LIMIT
        self._least_step = min(self._least_step, int(batch.column("step").min()))
        return self._writer

    def _commit(self) -> None:
        if self._writer is not None:
            self._writer.commit()
        if self._least_step < self._logged_step:
            entry = {"name": self._name, "part": self._part, "step": self._least_step}
            self.files.append_log(layout.SAMPLES, [jsonl.encode(entry)])
            self._logged_step = self._least_step


class _Waiting:
    """Rows stay until they are committed, so an outage loses nothing until there are too many."""

    def __init__(self) -> None:
        self.final = queues.SizedQueue(lambda batch: batch.nbytes + 1024)
        self.provisional: ProvisionalRows = None
        self.committed_provisional: ProvisionalRows = None


class SampleWriter:
    def __init__(self, flusher: Flusher) -> None:
        self.last_step = 0
        self._flusher = flusher
        self._waiting: dict[str, _Waiting] = {}
        self._shelves: dict[str, _NamedStore] = {}
        # So that no commit has rows both as final and as the worst so far, or as neither.
        self._lock = threading.RLock()
        self._urged = threading.Event()
        self._stopped = threading.Event()
        self._rounds_begun = 0
        self._rounds_ended = 0
        self._is_failing = False
        self._cpu_clock: int | None = None
        self._progress: tuple[object, float] = None, 0.0
        self._thread = threading.Thread(target=self._work, name="tensorvitals-samples", daemon=True)
        self._thread.start()

    def add(
        self,
        name: str,
        step: int,
        final: Sequence[Batch],
        provisional: ProvisionalRows,
        patience: float,
    ) -> None:
        self.last_step = max(self.last_step, step)
        while final and self._bytes() >= queues.MEDIA_LIMIT:
            if self._is_failing or not self._gets_on(patience):
                self._note_lost(final)
                final = ()
            else:
                self._urged.set()
                time.sleep(0.002)
        with self._lock:
            waiting = self._waiting.get(name) or self._waiting.setdefault(name, _Waiting())
            for batch in final:
                waiting.final.add(batch)
            waiting.provisional = provisional
        if waiting.final.bytes >= _URGENT_BYTES and not self._is_failing:
            self._urged.set()

    def catch_up(self, patience: float) -> None:
        """Wait until what has been added is committed, or that has failed or stalled."""
        goal = self._rounds_begun + 1
        self._urged.set()
        while self._rounds_ended < goal and self._gets_on(patience):
            time.sleep(0.002)

    def stop(self) -> None:
        """What is not committed by now becomes a gap."""
        if self._stopped.is_set():
            return
        left = list(self._waiting.values())
        self._stopped.set()
        self._urged.set()
        for waiting in left:
            self._note_lost(waiting.final.items.copy())
            if (
                waiting.provisional is not None
                and waiting.provisional is not waiting.committed_provisional
            ):
                self._note_lost([waiting.provisional()])

    def join(self, seconds: float) -> None:
        self._thread.join(seconds)

    def _bytes(self) -> int:
        return sum(waiting.final.bytes for waiting in list(self._waiting.values()))

    def _gets_on(self, patience: float) -> bool:
        """Whether waiting is of any use. Time spent compressing is not the disk's fault."""
        cpu_seconds = None
        if self._cpu_clock is not None:
            with interrupts.suppress(OSError):  # the thread has ended
                cpu_seconds = time.clock_gettime(self._cpu_clock)
        if (sign := (self._rounds_ended, cpu_seconds)) != self._progress[0]:
            self._progress = sign, time.monotonic()
        is_stalled = time.monotonic() - self._progress[1] > patience
        return self._thread.is_alive() and not (is_stalled or self._stopped.is_set())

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
        pause = _PAUSE_SECONDS
        while not self._stopped.is_set():
            self._urged.wait(pause)
            self._urged.clear()
            self._rounds_begun += 1
            began = time.thread_time()
            error = self._round()
            if error is not None and not self._is_failing and not self._stopped.wait(RETRY_SECONDS):
                error = self._round()
            if error is not None:
                self._flusher.warn_once(
                    f"Cannot write samples ({reason_of(error)}). Training goes on, what was "
                    "written stays readable, and the rest is written if the disk recovers."
                )
            self._is_failing = error is not None
            self._rounds_ended += 1
            pause = max(_PAUSE_SECONDS, _PAUSE_FACTOR * (time.thread_time() - began))
        for shelf in self._shelves.values():
            shelf.close()
        self._shelves.clear()
        self._waiting.clear()

    def _round(self) -> Exception | None:
        failure = None
        for name, waiting in list(self._waiting.items()):
            with self._lock:
                final = waiting.final.items.copy()
                provisional = waiting.provisional
            if (
                final or provisional is not waiting.committed_provisional
            ) and not self._stopped.is_set():
                try:
                    self._shelf(name).commit(final, provisional)
                except Exception as error:  # one name must not keep out the others
                    interrupts.reraise_interrupt(error)
                    failure = error
                else:
                    waiting.final.remove(len(final))
                    waiting.committed_provisional = provisional
        return failure

    def _shelf(self, name: str) -> _NamedStore:
        if (files := self._flusher.files) is None:
            raise OSError("the run has no folder")
        shelf = self._shelves.get(name)
        if shelf is None or shelf.files is not files:  # the run's folder has been made again
            if shelf is not None:
                shelf.close()
            shelf = self._shelves[name] = _NamedStore(files, name)
        return shelf
