"""Reads the step trace and the timeline summary that MindSpore's profiler writes."""

import csv
import math
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from tensorvitals.analysis.importers import cells, csv_logs
from tensorvitals.analysis.importers.text import read_text
from tensorvitals.core.errors import ReadError
from tensorvitals.core.records import TIMING, pack_timing
from tensorvitals.core.utils import strict_json

_TRACE = re.compile(r"step_trace_raw_(\d+).*\.csv", re.IGNORECASE)
_SUMMARY = re.compile(r".*timeline_summary_(\d+).*\.json", re.IGNORECASE)
_TICK = 1e-8  # seconds
_PARTS = ("iteration_interval", "fp_and_bp", "tail")
_COUNTS = ("num_of_streams", "num_of_ops", "op_exe_times")
_HEAD_BYTES = 2**14


@dataclass(frozen=True)
class TimelineSummary:
    """The totals of one device's timeline."""

    rank: int
    total_seconds: float  # of all ops together
    streams: int
    distinct_ops: int
    executions: int


def files_in(path: Path) -> list[Path]:
    """Return the profiler's files in a folder or its `profiler`; or a file, if it is one."""
    try:
        if path.is_dir():
            files = sorted([*path.glob("*"), *path.glob("profiler*/*")])
            return [f for f in files if _TRACE.fullmatch(f.name) or _SUMMARY.fullmatch(f.name)]
        is_named = _TRACE.fullmatch(path.name) or _SUMMARY.fullmatch(path.name)
        if path.is_file() and (is_named or _has_profiler_fields(read_text(path, _HEAD_BYTES))):
            return [path]
    except (OSError, ReadError):
        pass  # the next reader to open the path reports the problem
    return []


def read(path: Path) -> tuple[dict[int, NDArray[np.void]], list[TimelineSummary]]:
    """Return each device's `TIMING` records, whose `forward` includes backward, and summaries."""
    if not (files := files_in(path)):
        raise ReadError(
            f"{path} has no step trace or timeline summary of MindSpore's. Give the profiler's "
            "folder, a step_trace_raw_0_detail_time.csv or a timeline_summary_0.json."
        )
    timings: dict[int, NDArray[np.void]] = {}
    summaries = []
    for file in files:
        try:
            text = read_text(file)
        except OSError as error:
            raise ReadError(f"Cannot read {file}: {error.strerror}.") from error
        named = _TRACE.fullmatch(file.name) or _SUMMARY.fullmatch(file.name)
        rank = int(named[1]) if named else 0
        if _SUMMARY.fullmatch(file.name) or text.lstrip().startswith("{"):
            summaries.append(_summary(file, text, rank))
        elif rank in timings:
            raise ReadError(f"{path} has several step traces of device {rank}. Give one: {file}")
        else:
            timings[rank] = _trace(file, text)
    return timings, sorted(summaries, key=lambda summary: summary.rank)


def _has_profiler_fields(text: str) -> bool:
    return bool(re.search(r"fp.and.bp|op_exe_times", text, re.IGNORECASE))


def _trace(path: Path, text: str) -> NDArray[np.void]:
    header = csv_logs.find_header(text)
    names = [re.sub(r"\W+", "_", name.lower()) for name in header.names] if header else []
    wanted = ("step_num", *_PARTS)
    if header is None or not set(wanted) <= set(names):
        raise ReadError(
            f"{path} is not a step trace with steps: it needs the columns {', '.join(wanted)}, "
            "and numbers under them. Give the file as the profiler wrote it."
        )
    try:
        rows = [row for row in csv_logs.rows_of(text, header.delimiter) if row[0] > header.line]
    except csv.Error as error:
        raise ReadError(f"Cannot read {path}: {error}. Look for a quote left open.") from None
    steps: dict[int, list[float]] = {}
    for line, row in rows:
        named = dict(zip(names, row, strict=False))
        is_truncated = line == rows[-1][0] and len(row) < len(names) and not text.endswith("\n")
        # The last row, "-", has averages; people add totals and remarks.
        if is_truncated or cells.parse_number(named.get("step_num")) is None:
            continue
        step, *ticks = (_parse_integer(path, line, name, named.get(name, "")) for name in wanted)
        if (
            "total" in named
            and abs(_parse_integer(path, line, "total", named["total"]) - sum(ticks)) > 2
        ):
            raise ReadError(
                f"{path}, line {line:,}: total is not the sum of {', '.join(_PARTS)}. The cells "
                "may be rounded or out of place. Give the file as the profiler wrote it."
            )
        data, compute, tail = (_TICK * count for count in ticks)
        spent = [data, 0.0, 0.0, compute, 0.0, tail, 0.0]
        if steps.setdefault(step, spent) != spent:
            raise ReadError(
                f"{path}, line {line:,}: step {step} comes twice. Give one run's trace."
            )
    if not steps:
        raise ReadError(f"{path} has no steps. Profile for at least one whole step.")
    unknown = math.nan, math.nan
    packed = (pack_timing(step, math.nan, steps[step], unknown) for step in sorted(steps))
    return np.frombuffer(b"".join(packed), TIMING)


def _parse_integer(path: Path, line: int, name: str, cell: str) -> int:
    """Parse a cell of the trace. All are integers, so a mark before three digits groups them."""
    (digits,) = cells.strip_thousands_marks([cell, "0"])[:1]
    value = cells.parse_number(digits)
    if value is None or not 0 <= value < 2**62:
        raise ReadError(
            f"{path}, line {line:,}: {name} is {cell[:40]!r}. It takes a number from 0."
        )
    return round(value)


def _summary(path: Path, text: str, rank: int) -> TimelineSummary:
    try:
        fields = strict_json.loads(text)
    except ValueError as error:
        raise ReadError(f"{path} is not JSON ({error}). Give the file as it was written.") from None
    values = []
    for name in ("total_time", *_COUNTS):
        value = cells.parse_number(fields.get(name)) if isinstance(fields, dict) else None
        if value is None or not 0 <= value < 2**62:
            raise ReadError(f"{path} is not a timeline summary: it needs {name}, a number from 0.")
        values.append(value)
    milliseconds, streams, ops, executions = values
    return TimelineSummary(rank, milliseconds / 1000, int(streams), int(ops), int(executions))
