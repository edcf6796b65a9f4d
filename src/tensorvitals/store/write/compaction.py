"""Keeps one rank's layer statistics within its disk budget, by coarsening old steps."""

import math
from collections.abc import Collection, Iterable, Sequence
from itertools import pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa

from tensorvitals.store.format import layout, parquet_segment, schemas
from tensorvitals.store.format.jsonl import CorruptFileError
from tensorvitals.store.format.layout import Attempt, Segment
from tensorvitals.store.format.merging import merge_rows
from tensorvitals.store.format.schemas import Column

STEPS_AROUND_ALARM = 16
# The table furthest over its fraction is merged first. An unused fraction is free for the others.
_BUDGET_FRACTIONS = {"stats": 0.75, "histograms": 0.125, "units": 0.125}
_RECENT_FRACTION = 0.25  # of a table's budget, for the newest steps, which are never merged
_FAN_IN = 8  # files merged into one, and so the factor by which steps get coarser


def segment_bytes(budget: int) -> int:
    """Return the size at which a live segment is sealed: small enough to hold and to merge."""
    return min(max(budget // 64, 2**14), 3 * 2**19)


class Compactor:
    """Merges the sealed segments of one rank.

    It covers all the rank's attempts: only the latest is alive, so no other process writes them.
    """

    def __init__(self, limit: int, attempts: Sequence[Attempt]) -> None:
        # The live segments need room too.
        self._limit = limit - 4 * segment_bytes(limit)
        self._attempts = attempts
        self._files: dict[Path, dict[Segment, int]] = {}
        self._used = dict.fromkeys(_BUDGET_FRACTIONS, 0)
        self._damaged: set[Segment] = set()
        for table in _BUDGET_FRACTIONS:
            for attempt in attempts:
                self._recount(attempt.path / table)

    def add(self, segment: Segment, size: int) -> None:
        folder = segment.path.parent
        if folder.name in _BUDGET_FRACTIONS:
            self._files[folder][segment] = size
            self._used[folder.name] += size

    def merge_once(self, alarm_steps: Collection[int]) -> bool:
        """Merge some files if the budget is exceeded, and return whether there were any."""
        if sum(self._used.values()) <= self._limit:
            return False
        for table in sorted(_BUDGET_FRACTIONS, key=lambda t: -self._used[t] / _BUDGET_FRACTIONS[t]):
            if group := self._finest_group(table):
                self._merge(group, _protected_steps(alarm_steps))
                return True
        return False

    def _finest_group(self, table: str) -> list[Segment]:
        """Return the oldest neighbours among the finest, so that the past coarsens evenly."""
        recent_bytes = self._limit * _BUDGET_FRACTIONS[table] * _RECENT_FRACTION
        newer_bytes = 0
        groups: list[list[Segment]] = []
        for attempt in reversed(self._attempts):
            step_chunks: list[list[Segment]] = [[]]
            for segment, size in reversed(self._files[attempt.path / table].items()):
                # Files that are damaged or missing stay as they are, so readers notice them.
                chunk = step_chunks[-1]
                if chunk and chunk[-1].first_number != segment.last_number + 1:
                    step_chunks.append([])
                if newer_bytes > max(recent_bytes, 0) and segment not in self._damaged:
                    step_chunks[-1].append(segment)
                newer_bytes += size
            for chunk in filter(_can_shrink, step_chunks):
                ends = range(max(len(chunk) - _FAN_IN, 0) + 1)
                groups += [chunk[end : end + _FAN_IN] for end in ends]
        return min(reversed(groups), key=_widest, default=[])[::-1]

    def _merge(self, group: list[Segment], protected: Column) -> None:
        folder = group[0].path.parent
        # No bucket may span the step that a later attempt resumed from.
        resumes = np.array([attempt.first_step for attempt in self._attempts], np.int64)
        edges = np.sort(np.concatenate([protected, protected + 1, resumes]))
        width = 0
        done: list[pa.RecordBatch] = []
        for segment in group:
            try:
                rows = parquet_segment.read(segment)
            except (CorruptFileError, FileNotFoundError):
                self._damaged.add(segment)
                self._recount(folder)
                return
            width = width or _new_width(group, rows)
            # The last bucket so far may continue in this file.
            rows = _coarsen(folder.name, [*done[-1:], rows], width, edges)
            buckets = _buckets(rows, width, edges)
            last_bucket = int(np.searchsorted(buckets, buckets[-1]))
            done[-1:] = [rows.slice(0, last_bucket), rows.slice(last_bucket)]
        numbers = (group[0].first_number, group[-1].last_number)
        merged = parquet_segment.write(
            folder, [rows for rows in done if rows.num_rows], numbers, width
        )
        files = self._files[folder]
        for segment in group:
            self._used[folder.name] -= files.pop(segment)
        self.add(*merged)
        self._files[folder] = dict(sorted(files.items(), key=lambda file: file[0].first_number))
        for segment in group:
            segment.path.unlink(missing_ok=True)

    def _recount(self, folder: Path) -> None:
        files = {s: s.path.stat().st_size for s in layout.list_segments(folder) if not s.is_live}
        self._used[folder.name] += sum(files.values()) - sum(self._files.get(folder, {}).values())
        self._files[folder] = files


def _protected_steps(alarm_steps: Iterable[int]) -> Column:
    around = np.arange(-STEPS_AROUND_ALARM, STEPS_AROUND_ALARM + 1)
    return np.add.outer(np.fromiter(alarm_steps, np.int64), around).ravel()


def _widest(group: Sequence[Segment]) -> int:
    return max(segment.width for segment in group)


def _can_shrink(chunk: Sequence[Segment]) -> bool:
    return len(chunk) > 1 or any(s.width <= s.last_step for s in chunk)


def _new_width(group: Sequence[Segment], first_rows: pa.RecordBatch) -> int:
    """Return the merged bucket width: a power of two, so buckets of all ranks and ages nest."""
    # Steps are far apart where only every n-th is recorded, also if each fills a file.
    between_files = [later.first_step - one.last_step for one, later in pairwise(group)]
    jumps = np.append(np.diff(schemas.to_numpy(first_rows["step"])), between_files)
    jumps = np.sort(jumps[jumps > 0])
    spacing = int(jumps[(len(jumps) - 1) // 2]) if len(jumps) else 1
    wanted = _FAN_IN * max(spacing, min(segment.width for segment in group))
    return min(max(1 << round(math.log2(wanted)), _widest(group)), layout.NO_LIMIT)


def _buckets(rows: pa.RecordBatch, width: int, edges: Column) -> Column:
    steps = schemas.to_numpy(rows["step"])
    buckets: Column = steps // width + np.searchsorted(edges, steps, side="right")
    return buckets


def _coarsen(table: str, parts: list[pa.RecordBatch], width: int, edges: Column) -> pa.RecordBatch:
    rows = schemas.join(parts, table)
    buckets = _buckets(rows, width, edges)
    if table == "stats":
        return merge_rows(rows, buckets)
    # Histograms and unit activity are samples already: each bucket keeps its first.
    steps = schemas.to_numpy(rows["step"])
    starts = np.flatnonzero(np.diff(buckets, prepend=buckets[0] - 1))
    ends = np.searchsorted(steps, steps[starts], side="right")
    return schemas.join([rows[start:end] for start, end in zip(starts, ends, strict=True)], table)
