"""Writes the files of one attempt. Any call may raise OSError."""

import copy
import ctypes
import os
import sys
import time
from collections.abc import Callable, Collection, Hashable, Mapping
from pathlib import Path

import pyarrow as pa

from tensorvitals.core import interrupts
from tensorvitals.core.utils import atomic_io
from tensorvitals.store.format import arrow_log, jsonl, layout, media, parquet_segment, status
from tensorvitals.store.format.jsonl import Document
from tensorvitals.store.format.layout import Attempt
from tensorvitals.store.format.schemas import SCHEMAS
from tensorvitals.store.write.compaction import Compactor, segment_bytes

try:
    from tensorvitals.store.write import _exit_status
except ImportError:  # installed without a compiler
    _exit_status = None  # type: ignore[assignment]

_MERGES_AT_A_TIME = 4  # so that much overdue merging delays neither new data nor `close`
_TRIM_BYTES = 32 * 2**20  # seldom, since it trims the heap that training uses too


class _LiveSegment:
    """The file being appended to. Its batches are kept, so sealing need not read them back."""

    def __init__(self, folder: Path, number: int = 0) -> None:
        self.path = folder / layout.live_name(number)
        self.number = number
        self.batches: list[pa.RecordBatch] = []
        self.size = 0


class AttemptFiles:
    """The tables, logs and status file in the folder of one attempt."""

    def __init__(self, attempt: Attempt, process: Document, disk_budget: int) -> None:
        """Create the attempt's folder atomically. If two processes try, one gets an OSError."""
        self.attempt = attempt
        self.segment_bytes = segment_bytes(disk_budget)
        self._disk_budget = disk_budget
        self._compactor: Compactor | None = None
        self._live = {table: _LiveSegment(attempt.path / table) for table in SCHEMAS}
        self._log_sizes: dict[str, int] = {}
        self._documents: dict[Path, Document] = {}
        self._findings: Mapping[Hashable, bytes] = {}
        self._open_rows = b""
        self._last_shared: Document | None = None
        self._trimmer = HeapTrimmer()
        self._process = process
        self._status = self._encode_status({})
        self._last_heartbeat = time.monotonic()

        with atomic_io.staged(attempt.path) as staging:
            staging.mkdir(parents=True)
            atomic_io.write_file(staging / layout.STATUS, self._status)

    def is_still_owned(self) -> bool:
        """Return false if the folder was deleted, even if another run has since recreated it."""
        try:
            return (self.attempt.path / layout.STATUS).read_bytes() == self._status
        except (FileNotFoundError, NotADirectoryError):
            return False

    def continue_in(self, attempt: Attempt) -> "AttemptFiles":
        """Return the files of a copy of this attempt, in which recording can continue."""
        files = copy.copy(self)
        files.attempt = attempt
        files._compactor = None
        files._documents = {}
        files._live = {}
        for table, segment in self._live.items():
            folder = attempt.path / table
            # The process that resumed the run may have sealed this segment, with only some of its
            # rows.
            for path in folder.glob(f"{segment.number:06}*"):
                path.unlink()
            if segment.batches:
                folder.mkdir(exist_ok=True)
                parquet_segment.write(folder, segment.batches, (segment.number, segment.number))
            files._live[table] = _LiveSegment(folder, segment.number + bool(segment.batches))
        files.write_heartbeat()
        return files

    def write_heartbeat(self) -> None:
        self._write_status({})

    def append(self, table: str, batch: pa.RecordBatch) -> None:
        """Add rows to a table. If this raises, none were added."""
        segment = self._live[table]
        if not segment.size:
            segment.path.parent.mkdir(exist_ok=True)
        # Rows that would fill the segment go straight to Parquet, and are not written twice.
        if segment.size + batch.get_total_buffer_size() < self.segment_bytes:
            record = arrow_log.encode(batch, is_first=not segment.size)
            # Any other size means that the file was deleted or changed; sealing repairs that.
            if atomic_io.append(segment.path, record) == segment.size + len(record):
                segment.size += len(record)
                segment.batches.append(batch)
                return
        self._seal(table, batch)

    def append_log(self, name: str, lines: Collection[bytes], private: bool = False) -> None:
        self._log_sizes[name] = atomic_io.append(
            self.attempt.path / name, b"".join(lines), private=private
        )

    def add_media(self, entry: Document, contents: Mapping[str, bytes]) -> None:
        """Write the files and then the log entry, so that no entry lacks its files."""
        for name, data in contents.items():
            (folder := self.attempt.path / layout.MEDIA_FOLDER).mkdir(exist_ok=True)
            atomic_io.replace(folder / name, data, private=True)
        if entry != self._last_shared:  # a retry must not log it twice
            self.append_log(layout.SHARED_MEDIA, [jsonl.encode(media.shared_entry(entry))])
            self._last_shared = entry
        self.append_log(layout.MEDIA, [jsonl.encode(entry)], private=True)
        self._last_shared = None

    def add_dump(self, entry: Document, parts: list[atomic_io.Bytes]) -> None:
        if entry["file"] is not None:
            (folder := self.attempt.path / layout.DUMPS_FOLDER).mkdir(exist_ok=True)
            atomic_io.replace(folder / entry["file"], *parts, private=True)
        self.append_log(layout.DUMPS, [jsonl.encode(entry)])

    def write_findings(self, findings: Mapping[Hashable, bytes]) -> None:
        """Append the findings that are new or have changed since the last call."""
        if findings != self._findings:
            new = [line for key, line in findings.items() if self._findings.get(key) != line]
            self.append_log(layout.FINDINGS, new)
            self._findings = findings

    def write_document(self, path: Path, document: Document) -> None:
        if self._documents.get(path) is not document:
            atomic_io.replace(path, jsonl.encode(document))
            self._documents[path] = document

    def holds_open_rows(self, rows: bytes) -> bool:
        return rows == self._open_rows

    def write_open_rows(self, rows: bytes, batch: pa.RecordBatch | None) -> None:
        """Replace the file of the unfinished step's rows, or delete it if there are none."""
        path = self.attempt.path / layout.OPEN_STEP
        if batch is None:
            path.unlink(missing_ok=True)
        else:
            atomic_io.replace(path, arrow_log.encode(batch, is_first=True))
        self._open_rows = rows

    def compact_and_heartbeat(
        self, alarm_steps: Collection[int], merged: Callable[[], None] = lambda: None
    ) -> None:
        """Merge segments while over the disk budget, and write a heartbeat if one is due."""
        for _ in range(_MERGES_AT_A_TIME):
            if not self._get_compactor().merge_once(alarm_steps):
                break
            merged()
        if time.monotonic() - self._last_heartbeat > status.HEARTBEAT_SECONDS:
            self.write_heartbeat()

    def end(self, ending: Document, alarm_steps: Collection[int]) -> None:
        """Seal the live segments, and write the final status even if that fails."""
        try:
            for table, segment in self._live.items():
                if segment.batches:
                    self._seal(table)
            self.compact_and_heartbeat(alarm_steps)
        finally:
            self._write_status(ending)

    def fail_on_exit_status(self) -> None:
        """Have a "finished" status become "failed" if the process exits with a failure."""
        path = self.attempt.path.absolute() / layout.STATUS
        final = jsonl.decode(self._status)
        if _exit_status is not None and final["state"] == "finished":
            failed = final | {"state": "failed", "error": "SystemExit: the exit status was not 0"}
            paths = os.fsencode(path), os.fsencode(atomic_io.partial_path(path))
            _exit_status.replace_on_failure(*paths, jsonl.encode(failed))

    def _seal(self, table: str, *new: pa.RecordBatch) -> None:
        compactor = self._get_compactor()
        segment = self._live[table]
        folder = segment.path.parent
        folder.mkdir(exist_ok=True)
        numbers = (segment.number, segment.number)
        file, size = parquet_segment.write(folder, [*segment.batches, *new], numbers)
        compactor.add(file, size)
        self._trimmer.note_sealed(size)
        self._live[table] = _LiveSegment(folder, segment.number + 1)
        # The sealed file hides the live one, so a failure to delete it loses nothing.
        with interrupts.suppress(OSError):
            segment.path.unlink()

    def _get_compactor(self) -> Compactor:
        if self._compactor is None:
            everyone = layout.list_attempts(self.attempt.path.parents[1])
            attempts = [attempt for attempt in everyone if attempt.rank == self.attempt.rank]
            for earlier in attempts[:-1]:
                for table in SCHEMAS:
                    _finish_interrupted_writes(earlier.path / table)
            self._compactor = Compactor(self._disk_budget, attempts)
        return self._compactor

    def _write_status(self, ending: Document) -> None:
        encoded = self._encode_status(ending)
        atomic_io.replace(self.attempt.path / layout.STATUS, encoded)
        self._status = encoded
        self._last_heartbeat = time.monotonic()

    def _encode_status(self, ending: Document) -> bytes:
        # With these a reader can tell that the end of a log, or a table's last file, has gone.
        segments = {table: s.number + bool(s.batches) for table, s in self._live.items()}
        live_bytes = {f"{table}/{s.path.name}": s.size for table, s in self._live.items() if s.size}
        written = {"segments": segments, "log_bytes": self._log_sizes, "live_bytes": live_bytes}
        return jsonl.encode({**self._process, "heartbeat": time.time(), **written, **ending})


def _finish_interrupted_writes(folder: Path) -> None:
    """Finish the sealing and merging that a killed process left undone."""
    if not folder.is_dir():
        return
    current = set(layout.list_segments(folder))
    for path in list(folder.iterdir()):
        segment = layout.parse_segment(path)
        if path.suffix == atomic_io.PARTIAL_SUFFIX or (segment and segment not in current):
            path.unlink(missing_ok=True)
    for segment in current:
        if segment.is_live:
            contents = arrow_log.decode(segment.path.read_bytes(), folder.name)
            if contents.rows.num_rows and not contents.is_damaged:
                parquet_segment.write(
                    folder, [contents.rows], (segment.first_number, segment.last_number)
                )
                segment.path.unlink()


class HeapTrimmer:
    """Returns freed memory to the system after enough segments have been sealed.

    Sealing leaves holes in glibc's heap between the small batches of the live segments, which can
    add up to hundreds of megabytes. Arrow's `release_unused` does not return them.
    """

    def __init__(self) -> None:
        self._bytes = 0

    def note_sealed(self, size: int) -> None:
        self._bytes += size
        if self._bytes >= _TRIM_BYTES:
            self._bytes = 0
            if sys.platform == "linux" and hasattr(library := ctypes.CDLL(None), "malloc_trim"):
                library.malloc_trim(ctypes.c_size_t(0))
