"""Reads a run folder. Nothing is cached, so each call sees what a live run has added."""

import dataclasses
import os
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import numpy as np
import pyarrow as pa

from tensorvitals.core import interrupts
from tensorvitals.core.findings import Finding, finding_key
from tensorvitals.core.records import Epoch, Media
from tensorvitals.core.saved_tensor import SavedTensor
from tensorvitals.core.secrets.redact import redact_strings
from tensorvitals.core.utils import console
from tensorvitals.core.utils.permissions import permission_message
from tensorvitals.store.format import (
    dumps,
    jsonl,
    layout,
    media,
    parquet_segment,
    profiles,
    schemas,
    status,
)
from tensorvitals.store.format.jsonl import CorruptFileError, Document
from tensorvitals.store.format.layout import Attempt, Segment
from tensorvitals.store.format.profiles import StoredProfile
from tensorvitals.store.format.schemas import SCHEMAS
from tensorvitals.store.read.source import Ranks, RowTest, RunSource, TableSource, TensorTest
from tensorvitals.store.read.step_set import ALL_STEPS, StepSet
from tensorvitals.store.read.table_reader import TableReader
from tensorvitals.store.write import provenance

if TYPE_CHECKING:
    from tensorvitals.samples import Samples

T = TypeVar("T")

# Where ranks differ, the run is in the first of these states that any is in.
_STATES = ("running", "failed", "killed", "interrupted", "unknown", "finished")
_FINDING_FIELDS = {field.name for field in dataclasses.fields(Finding)}


class RunReader(RunSource):
    """Reads the tables, logs and files of one run, one file at a time.

    Records that a resume has superseded are always left out. A damaged or unreadable file is noted
    in `damage` or `unreadable`, and the rest of the run is still read.
    """

    def __init__(self, path: Path, *, warn: bool = True) -> None:
        super().__init__(path)
        self._warn = warn
        self.manifest()

    def manifest(self) -> Document:
        path = self.path / layout.MANIFEST
        try:
            data = path.read_bytes()
            jsonl.refuse_newer_format(path, data, layout.FORMAT_VERSION)
            return provenance.redacted(jsonl.decode(data))
        except (OSError, CorruptFileError) as error:
            interrupts.reraise_interrupt(error)
            self.note_error(path, error)
            return {"name": self.path.name, "config": {}}

    def attempts(self, ranks: Ranks = None) -> list[Attempt]:
        return [a for a in layout.list_attempts(self.path) if ranks is None or a.rank in ranks]

    def ranks(self) -> list[int]:
        return sorted({attempt.rank for attempt in self.attempts()})

    def world_size(self) -> int:
        return max([self.manifest().get("world_size", 1), *(rank + 1 for rank in self.ranks())])

    def status(self, attempt: Attempt) -> Document:
        try:
            return provenance.redacted(status.read(attempt))
        except (OSError, CorruptFileError) as error:
            interrupts.reraise_interrupt(error)
            self.note_error(attempt.path / layout.STATUS, error)
            return {"state": "unknown"}

    def run_status(self) -> Document:
        statuses = map(self.status, layout.latest_attempts(self.attempts()))
        return min(statuses, key=lambda s: _STATES.index(s["state"]), default={"state": "unknown"})

    def first_step(self) -> int:
        return min((attempt.first_step for attempt in self.attempts()), default=0)

    def last_step(self, ranks: Ranks = None) -> int | None:
        last = -1
        for attempt in self.attempts(ranks):
            closed_at = self.status(attempt).get("last_step")
            ends = [-1 if closed_at is None else closed_at]
            for table in ("stats", "metrics"):
                ends += self._table(attempt, table).visit(
                    lambda rows: int(schemas.step_bounds(rows)[1].max(initial=-1)),
                    lambda segment: segment.last_step,
                )
            last = max(last, min(max(ends), attempt.superseded_from - 1))
        return last if last >= 0 else None

    def step_chunks(
        self, rank: int, of: Collection[str] = ("stats",), whole_steps: bool = False
    ) -> list[range]:
        starts = set()
        end = 0
        is_open = False
        for attempt in self.attempts([rank]):
            is_open = whole_steps and self.status(attempt)["state"] != "finished"
            for table in of:
                for first, last in self._table(attempt, table).visit(
                    _span, lambda segment: (segment.first_step, segment.last_step)
                ):
                    if first <= last and first < attempt.superseded_from:
                        starts.add(first)
                        end = max(end, min(last + 1, attempt.superseded_from))
        end -= is_open
        edges = sorted(start for start in starts if start < end)
        return list(map(range, edges, [*edges[1:], end]))

    def rows(
        self,
        table: str,
        steps: StepSet = ALL_STEPS,
        ranks: Ranks = None,
        keep: RowTest | None = None,
    ) -> pa.RecordBatch:
        parts = []
        for attempt in self.attempts(ranks):

            def select(rows: pa.RecordBatch, end: int = attempt.superseded_from) -> pa.RecordBatch:
                first, last = schemas.step_bounds(rows)
                chosen = (first < end) & steps.touch(first, last)
                if keep is not None and chosen.any():
                    chosen &= keep(rows)
                return rows if chosen.all() else schemas.take(rows, np.flatnonzero(chosen))

            parts += self._table(attempt, table).visit(select, steps=steps)
        rows = schemas.join(parts, table)
        del parts
        step = schemas.to_numpy(rows["step"])
        is_sorted = (step[1:] >= step[:-1]).all()
        return rows if is_sorted else schemas.take(rows, np.argsort(step, kind="stable"))

    def visit(
        self,
        attempt: Attempt,
        table: str,
        on_rows: Callable[[pa.RecordBatch], T],
        on_sealed: Callable[[Segment], T],
        steps: StepSet,
    ) -> list[T]:
        """Call `TableReader.visit`, for a caller that caches the contents of sealed files."""
        return self._table(attempt, table).visit(on_rows, on_sealed, steps)

    def sources(self, table: str) -> list[TableSource]:
        sources = []
        for attempt in self.attempts():
            found = self._table(attempt, table).visit(lambda rows: rows, self._checked_path)
            files = [part for part in found if isinstance(part, Path)]
            live_rows = [part for part in found if not isinstance(part, Path)]
            sources.append(TableSource(files, live_rows, attempt.superseded_from))
        return sources

    def findings(self) -> list[Finding]:
        latest: dict[object, Finding] = {}
        for attempt in self.attempts():
            for fields in self.log(attempt, layout.FINDINGS):
                if fields.get("incident") is not None:
                    fields["incident"] = str(self.path / fields["incident"])
                finding = Finding(**{k: v for k, v in fields.items() if k in _FINDING_FIELDS})
                key = finding_key(finding)
                if fields.get("withdrawn"):
                    latest.pop(key, None)
                elif finding.step < attempt.superseded_from:
                    latest[key] = finding
        return list(latest.values())

    def events(self, kind: str, ranks: Ranks = None) -> list[Document]:
        payloads = []
        for attempt in self.attempts(ranks):
            for event in self._events(attempt, kind):
                step = event["payload"].get("step")
                if not isinstance(step, int) or step < attempt.superseded_from:
                    payloads.append({**event["payload"], "rank": attempt.rank})
        return payloads

    def media(self, ranks: Ranks = None) -> list[Media]:
        found = [
            media.unpack(entry, attempt.path / layout.MEDIA_FOLDER, attempt.rank)
            for attempt in self.attempts(ranks)
            for entry in self.log(attempt, _media_log(attempt))
            if entry["step"] < attempt.superseded_from
        ]
        return sorted(found, key=lambda item: item.step)

    def tensors(
        self, steps: StepSet = ALL_STEPS, ranks: Ranks = None, keep: TensorTest | None = None
    ) -> list[SavedTensor]:
        found: list[SavedTensor] = []
        for attempt in self.attempts(ranks):
            for entry in self.log(attempt, layout.DUMPS):
                if entry["step"] < attempt.superseded_from and entry["step"] in steps:
                    found += dumps.unpack(entry, attempt.path / layout.DUMPS_FOLDER, attempt.rank)
        return sorted(filter(keep, found), key=lambda tensor: tensor.step)

    def sample_names(self) -> list[str]:
        return list(dict.fromkeys(entry["name"] for _, entry in self._sample_stores()))

    def samples(self, name: str) -> "Samples":
        from tensorvitals.store.read import sample_stores

        if stores := [pair for pair in self._sample_stores() if pair[1]["name"] == name]:
            return sample_stores.read(stores, self.note_error)
        return super().samples(name)

    def profiles(self) -> list[StoredProfile]:
        found = []
        for attempt in self.attempts():
            for path in profiles.paths(attempt):
                try:
                    found.append(profiles.read(attempt, path))
                except (OSError, CorruptFileError) as error:
                    interrupts.reraise_interrupt(error)
                    self.note_error(path, error)
        return sorted(found, key=lambda one: (one.attempt, one.first_step, one.rank))

    def graph_ops(self, rank: int) -> list[Document]:
        graphs = [item for item in self.media([rank]) if item.kind == "graph"]
        graphs.sort(key=lambda item: item.name == "graph")  # prefer that of a dump
        return list(graphs[-1].data["nodes"]) if graphs else []

    def epochs(self) -> list[Epoch]:
        events = self.events("epoch")
        return [Epoch(e["number"], e["step"]) for e in events if e["rank"] == events[0]["rank"]]

    def check_files(self, byte_limit: int) -> int:
        unread = 0

        def check(segment: Segment) -> None:
            nonlocal byte_limit, unread
            if byte_limit <= 0:
                unread += 1
            else:
                byte_limit -= segment.path.stat().st_size
                self._checked_path(segment)

        for table in reversed(SCHEMAS):
            for attempt in self.attempts():
                self._table(attempt, table).visit(lambda rows: None, check)
        return unread

    def _table(self, attempt: Attempt, table: str) -> TableReader:
        return TableReader(attempt, table, self.status(attempt), self._note_damage)

    def _sample_stores(self) -> list[tuple[Attempt, Document]]:
        return [
            (attempt, entry)
            for attempt in self.attempts()
            for entry in self.log(attempt, layout.SAMPLES)
            if entry["step"] < attempt.superseded_from
        ]

    def _checked_path(self, segment: Segment) -> Path:
        parquet_segment.checked_bytes(segment)
        return segment.path

    def _events(self, attempt: Attempt, kind: str) -> Iterator[Document]:
        if kind not in layout.LATEST_ONLY:
            yield from (e for e in self.log(attempt, layout.EVENTS) if e["kind"] == kind)
            return
        path = attempt.path / f"{kind}.json"
        try:
            yield redact_strings(jsonl.decode(path.read_bytes()))
        except FileNotFoundError:
            pass
        except (OSError, CorruptFileError) as error:
            interrupts.reraise_interrupt(error)
            self.note_error(path, error)

    def log(self, attempt: Attempt, name: str) -> Iterator[Document]:
        """Yield the intact lines of one of an attempt's JSON Lines files."""
        path = attempt.path / name
        written = self.status(attempt).get("log_bytes", {}).get(name, 0)
        size = 0
        try:
            with path.open("rb") as file:
                for line in filter(jsonl.is_complete, file):
                    size += len(line)
                    try:
                        yield jsonl.decode(line)
                    except CorruptFileError:
                        self._note_damage(path, "a line's checksum does not match")
        except OSError as error:
            interrupts.reraise_interrupt(error)
            if written or not isinstance(error, FileNotFoundError):
                self.note_error(path, error)
            return
        if size < written:
            self._note_damage(path, "its end is missing")

    def note_error(self, path: Path, error: Exception) -> None:
        if isinstance(error, PermissionError):
            self._note_unreadable(path)
            return
        is_missing = isinstance(error, FileNotFoundError)
        reason = getattr(error, "strerror", None) or str(error)
        self._note_damage(path, "it is missing" if is_missing else reason)

    def _note_unreadable(self, path: Path) -> None:
        if self._warn and not self.unreadable:
            console.warn(f"{permission_message(path)} The rest of the run is still read.")
        self.unreadable |= {path.relative_to(self.path).as_posix()}

    def _note_damage(self, path: Path, reason: str) -> None:
        name = path.relative_to(self.path).as_posix()
        if name not in self.damage:
            self.damage[name] = reason
            if self._warn:
                console.warn(f"{path} is damaged: {reason}. The rest of the run is still read.")


def _media_log(attempt: Attempt) -> str:
    """Return the log with all media, or else the one that other users may read."""
    try:
        (attempt.path / layout.MEDIA).open("rb").close()
    except OSError as error:
        interrupts.reraise_interrupt(error)
        shared = attempt.path / layout.SHARED_MEDIA
        if isinstance(error, PermissionError) and os.path.exists(shared):  # noqa: PTH110 (never raises)
            return layout.SHARED_MEDIA
    return layout.MEDIA


def _span(rows: pa.RecordBatch) -> tuple[int, int]:
    first, last = schemas.step_bounds(rows)
    return int(first.min(initial=layout.NO_LIMIT)), int(last.max(initial=-1))
