"""Reads one rank's records back, step by step, in the types that the writer was given."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tensorvitals.core.records import OPTIONAL_PHASES, ROW, TIMING, SeriesKey, UnitActivity
from tensorvitals.store.format import schemas
from tensorvitals.store.format.schemas import Column
from tensorvitals.store.read.source import RunSource
from tensorvitals.store.read.step_set import ALL_STEPS, StepSet


@dataclass(frozen=True)
class RecordedStep:
    """Everything that one rank recorded at one step, except media and histograms."""

    step: int
    rows: NDArray[np.void]  # of `ROW`, in execution order; empty if merged or not recorded
    units: list[UnitActivity]
    metrics: list[tuple[str, float, float]]  # name, value and time, as logged
    timing: bytes = b""  # one `TIMING`, or none


def read_timings(reader: RunSource, rank: int, steps: StepSet = ALL_STEPS) -> NDArray[np.void]:
    """Return one rank's `TIMING` records, by step."""
    return timings_by_rank(reader, [rank], steps)[rank]


def timings_by_rank(
    reader: RunSource, ranks: Collection[int], steps: StepSet
) -> dict[int, NDArray[np.void]]:
    batch = reader.rows("timings", steps, set(ranks))
    timings = np.empty(batch.num_rows, TIMING)
    for name in TIMING.names or ():
        timings[name] = schemas.to_numpy(batch[name])
    for name in OPTIONAL_PHASES:
        timings[name] = np.nan_to_num(timings[name])
    rank_of = schemas.to_numpy(batch["rank"])
    return {rank: timings[rank_of == rank] for rank in ranks}


class History:
    """Iterates over the steps that have any record, holding about one file's worth in memory.

    `series` grows during the iteration, and always covers the steps yielded so far.
    """

    def __init__(self, reader: RunSource, rank: int = 0) -> None:
        self.series: list[SeriesKey] = []
        self._indices: dict[SeriesKey, int] = {}
        self._reader = reader
        self._rank = rank

    def __iter__(self) -> Iterator[RecordedStep]:
        no_rows = np.empty(0, ROW)
        of = ("stats", "metrics", "units", "timings")
        for chunk in self._reader.step_chunks(self._rank, of=of):
            steps = StepSet.between(chunk[0], chunk[-1])
            rows = self._rows(steps)
            units = self._units(steps)
            metrics = self._metrics(steps)
            timed = read_timings(self._reader, self._rank, steps)
            timings = dict(zip(timed["step"].tolist(), map(np.void.tobytes, timed), strict=True))
            for step in sorted({*rows, *units, *metrics, *timings}):
                records = rows.get(step, no_rows), units[step], metrics[step]
                yield RecordedStep(step, *records, timings.get(step, b""))

    def _rows(self, steps: StepSet) -> dict[int, NDArray[np.void]]:
        batch = self._reader.rows(
            "stats", steps, [self._rank], keep=lambda rows: np.equal(*schemas.step_bounds(rows))
        )
        rows = np.empty(batch.num_rows, ROW)
        for name in ROW.names or ():
            rows[name] = self._index(batch) if name == "series" else schemas.to_numpy(batch[name])
        found, starts = np.unique(rows["step"], return_index=True)
        return dict(zip(found.tolist(), np.split(rows, starts)[1:], strict=True))

    def _units(self, steps: StepSet) -> dict[int, list[UnitActivity]]:
        batch = self._reader.rows("units", steps, [self._rank])
        units = defaultdict(list)
        for row, series in enumerate(self._index(batch).tolist()):
            step = batch["step"][row].as_py()
            samples = batch["samples"][row].as_py()
            active, abs_mean = (
                schemas.to_numpy(batch[name][row].values) for name in ("active", "abs_mean")
            )
            units[step].append(UnitActivity(step, series, samples, active, abs_mean))
        return units

    def _metrics(self, steps: StepSet) -> dict[int, list[tuple[str, float, float]]]:
        batch = self._reader.rows("metrics", steps, [self._rank])
        names = batch["name"].dictionary.to_pylist()
        columns: list[Any] = [
            schemas.to_numpy(batch[name]).tolist() for name in ("step", "name", "value", "time")
        ]
        metrics = defaultdict(list)
        for step, code, value, time in zip(*columns, strict=True):
            metrics[step].append((names[code], value, time))
        return metrics

    def _index(self, batch: pa.RecordBatch) -> Column:
        """Return each row's index in `series`, adding those that are new."""
        _, firsts, inverse = np.unique(
            schemas.series_keys(batch), return_index=True, return_inverse=True
        )
        found = schemas.series_at(batch, firsts)
        for place in np.argsort(firsts):
            if found[place] not in self._indices:
                self._indices[found[place]] = len(self.series)
                self.series.append(found[place])
        return np.array([self._indices[series] for series in found], np.int32)[inverse]
