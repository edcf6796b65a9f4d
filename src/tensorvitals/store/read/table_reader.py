"""Reads one table of one attempt, while its writer may be sealing and merging."""

from collections.abc import Callable, Sequence
from itertools import compress
from pathlib import Path
from typing import TypeVar

import numpy as np
import pyarrow as pa

from tensorvitals.core import interrupts
from tensorvitals.core.errors import ReadError
from tensorvitals.store.format import arrow_log, layout, parquet_segment, schemas
from tensorvitals.store.format.jsonl import CorruptFileError, Document
from tensorvitals.store.format.layout import Attempt, Segment
from tensorvitals.store.format.schemas import Column
from tensorvitals.store.read.step_set import ALL_STEPS, StepSet

T = TypeVar("T")
_MAX_PASSES = 100


class TableReader:
    """Reads a table's segments, and lists them again if the writer replaces one meanwhile."""

    def __init__(
        self, attempt: Attempt, table: str, status: Document, on_damage: Callable[[Path, str], None]
    ) -> None:
        self._attempt = attempt
        self._table = table
        self._folder = attempt.path / table
        self._status = status
        self._on_damage = on_damage

    def visit(
        self,
        on_rows: Callable[[pa.RecordBatch], T],
        on_sealed: Callable[[Segment], T] | None = None,
        steps: StepSet = ALL_STEPS,
    ) -> list[T]:
        """Return a result for each file that may hold some of `steps`, oldest first.

        Sealed files go to `on_sealed` unread, if it is given. Together the files hold each row
        once, superseded ones included.
        """
        # The open step is read first. It may then repeat a step of the segments, but cannot skip
        # one.
        open_rows = self._read_open_step()
        results: dict[Segment, T | None] = {}
        last_steps: dict[Segment, int] = {}

        def visit_file(segment: Segment) -> T:
            if not segment.is_live:
                return on_sealed(segment) if on_sealed else on_rows(parquet_segment.read(segment))
            rows = self._read_live(segment.path)
            last_steps[segment] = int(schemas.step_bounds(rows)[1].max(initial=-1))
            return on_rows(rows)

        for _ in range(_MAX_PASSES):
            segments = self._list()
            touched = _touched(segments, steps)
            try:
                # The live file is deleted soonest, so it is read first. Results are kept for the
                # next pass.
                for segment in sorted(touched, key=lambda s: not s.is_live):
                    if segment not in results:
                        results[segment] = self._unless_damaged(visit_file, segment)
                break
            except FileNotFoundError:
                continue
        else:
            raise ReadError(f"The files in {self._folder} keep vanishing. Try again.")

        found = [result for s in touched if (result := results.get(s)) is not None]
        if open_rows is not None:
            ends = (last_steps.get(s, -1) if s.is_live else s.last_step for s in segments)
            if schemas.to_numpy(open_rows["step"]).min() > max(ends, default=-1):
                found.append(on_rows(open_rows))
        return found

    def _list(self) -> Sequence[Segment]:
        try:
            segments = layout.list_segments(self._folder)
        except OSError as error:
            interrupts.reraise_interrupt(error)
            self._on_damage(self._folder, error.strerror or str(error))
            return []
        written = self._status.get("segments", {}).get(self._table, 0)
        expected = [0, *(segment.last_number + 1 for segment in segments)]
        found = [*(segment.first_number for segment in segments), written]
        for first, end in zip(expected, found, strict=True):
            if first < end:
                self._on_damage(self._folder / f"{first:06}*", "it is missing")
        return segments

    def _unless_damaged(self, read: Callable[[Segment], T], segment: Segment) -> T | None:
        try:
            return read(segment)
        except (CorruptFileError, OSError, pa.ArrowInvalid) as error:
            interrupts.reraise_interrupt(error)
            if isinstance(error, FileNotFoundError) and not segment.path.is_symlink():
                raise
            self._on_damage(segment.path, getattr(error, "strerror", None) or str(error))
            return None

    def _read_live(self, path: Path, *, is_atomic: bool = False) -> pa.RecordBatch:
        data = path.read_bytes()
        contents = arrow_log.decode(data, self._table)
        if len(data) < self._status.get("live_bytes", {}).get(f"{self._table}/{path.name}", 0):
            self._on_damage(path, "its end is missing")
        if contents.is_damaged or (is_atomic and not contents.rows.num_rows):
            self._on_damage(path, "a record's checksum does not match")
        return contents.rows

    def _read_open_step(self) -> pa.RecordBatch | None:
        if self._table != "stats":
            return None
        path = self._attempt.path / layout.OPEN_STEP
        try:
            rows = self._read_live(path, is_atomic=True)
        except FileNotFoundError:
            return None
        except OSError as error:
            interrupts.reraise_interrupt(error)
            self._on_damage(path, error.strerror or str(error))
            return None
        return rows if rows.num_rows else None


def _touched(segments: Sequence[Segment], steps: StepSet) -> list[Segment]:
    firsts: Column = np.array([segment.first_step for segment in segments], np.int64)
    lasts: Column = np.array([segment.last_step for segment in segments], np.int64)
    return list(compress(segments, steps.touch(firsts, lasts)))
