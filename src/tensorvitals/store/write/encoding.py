"""Encodes the training process's records as Arrow batches of the tables."""

from collections.abc import Sequence
from itertools import chain

import numpy as np
import pyarrow as pa

from tensorvitals.core.records import (
    ROW,
    TIMING,
    HistogramRecord,
    MetricsRecord,
    SeriesKey,
    UnitActivity,
)
from tensorvitals.store.format import schemas
from tensorvitals.store.format.schemas import SCHEMAS, Column


class _Codes(dict[str, int]):
    """Numbers strings in order of first appearance. Looking up a known one runs no Python code."""

    def __missing__(self, text: str) -> int:
        self[text] = len(self)
        return self[text]

    def of(self, texts: Sequence[str]) -> Column:
        return np.fromiter(map(self.__getitem__, texts), np.int32, len(texts))


class BatchEncoder:
    """Encodes one rank's records, with a method for each table. `series` may grow at any time."""

    def __init__(self, rank: int, series: list[SeriesKey]) -> None:
        self._rank = rank
        self._series = series
        self._slots: Column = np.empty(0, np.int32)
        self._labels: dict[str, tuple[Column, pa.Array]] = {}

    def stats(self, steps: Sequence[bytes]) -> pa.RecordBatch:
        rows = np.frombuffer(b"".join(steps), ROW)
        columns = {name: np.ascontiguousarray(rows[name]) for name in ROW.names or ()}
        series = self._series_columns(columns["series"])
        return schemas.make_batch("stats", {**columns, "last_step": columns["step"], **series})

    def metrics(self, records: Sequence[MetricsRecord]) -> pa.RecordBatch:
        steps, times, names, values = zip(*records, strict=True)
        known = _Codes()
        # Most calls log the same names as others.
        codes = {layout: known.of(layout) for layout in dict.fromkeys(names)}
        sizes = np.fromiter(map(len, names), np.intp, len(names))
        count = int(sizes.sum())
        columns = {
            "step": np.array(steps, np.int64).repeat(sizes),
            "name": schemas.to_labels(
                np.concatenate([codes[layout] for layout in names]), schemas.to_strings(list(known))
            ),
            "value": np.fromiter(chain.from_iterable(values), np.float64, count),
            "time": np.array(times, np.float64).repeat(sizes),
            "rank": np.full(count, self._rank, np.int32),
        }
        return schemas.make_batch("metrics", columns)

    def timings(self, steps: Sequence[bytes]) -> pa.RecordBatch:
        rows = np.frombuffer(b"".join(steps), TIMING)
        columns = {name: rows[name] for name in TIMING.names or ()}
        return schemas.make_batch("timings", {**columns, "rank": np.full(len(rows), self._rank)})

    def histograms(self, records: Sequence[HistogramRecord]) -> pa.RecordBatch:
        return self._details("histograms", records)

    def units(self, records: Sequence[UnitActivity]) -> pa.RecordBatch:
        return self._details("units", records)

    def _details(
        self, table: str, records: Sequence[HistogramRecord | UnitActivity]
    ) -> pa.RecordBatch:
        columns = self._series_columns(np.array([record.series for record in records]))
        for field in SCHEMAS[table]:
            if field.name not in columns:
                values = [getattr(record, field.name) for record in records]
                is_list = pa.types.is_list(field.type)
                columns[field.name] = (
                    schemas.to_lists(values, field.type) if is_list else np.array(values)
                )
        return schemas.make_batch(table, columns)

    def _series_columns(self, indices: Column) -> dict[str, Column | pa.Array]:
        if len(self._series) != len(self._slots):
            self._learn_series(self._series.copy())
        indices = indices.astype(np.intp)
        return {
            "rank": np.full(len(indices), self._rank, np.int32),
            "slot": self._slots[indices],
            **{
                label: schemas.to_labels(codes[indices], strings)
                for label, (codes, strings) in self._labels.items()
            },
        }

    def _learn_series(self, series: list[SeriesKey]) -> None:
        names, signals, slots, modes = zip(*series, strict=True)
        for label, texts in (("name", names), ("signal", signals), ("mode", modes)):
            codes = _Codes()
            self._labels[label] = (codes.of(texts), schemas.to_strings(list(codes)))
        self._slots = np.array(slots, np.int32)
