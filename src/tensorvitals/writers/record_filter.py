"""Applies one writer's options to a run's records, and calls the writer's methods."""

import functools
import math
from time import monotonic, time

import numpy as np

from tensorvitals.core.findings import Finding
from tensorvitals.core.records import ROW, Epoch, Media, MetricsRecord, SeriesKey
from tensorvitals.writers.base import Writer

Record = MetricsRecord | Media | Finding | Epoch | bytes  # bytes are a step's layer statistics

_LINGER_SECONDS = 1.0  # how long to wait for more values of the same step
_NOT_FROM_A_SAMPLE = ("min", "max", "zeros")


class RecordFilter:
    """Selects records by name, and buffers metrics until their interval of `every` steps ends."""

    def __init__(self, writer: Writer, series: list[SeriesKey]) -> None:
        self._writer = writer
        self._series = series
        self._takes = functools.lru_cache(maxsize=1 << 16)(writer.takes)
        self._every = None if writer.every == "epoch" else int(writer.every)
        self._held: dict[str, tuple[int, float, float]] = {}  # step, value and time
        self._interval: int | None = None
        self._held_at = 0.0
        self._rows = np.empty(0, ROW)  # each series' latest

    def take(self, record: Record) -> None:
        if isinstance(record, MetricsRecord):
            self._hold(record)
        elif isinstance(record, bytes):
            rows = np.frombuffer(record, ROW)
            self._enter_interval(int(rows["step"][0]))
            if len(self._rows):  # the interval's last step may have read only the gradients
                rows = np.append(self._rows[~np.isin(self._rows["series"], rows["series"])], rows)
            self._rows = rows
            self._held_at = monotonic()
        elif isinstance(record, Media):
            if self._takes(record.name):
                self._release_before(record.step)
                self._writer.write_media(record)
        elif isinstance(record, Epoch):
            self.release()
            self._writer.end_epoch(record.number, record.step)
        else:
            self._release_before(record.step)
            self._writer.write_finding(record)

    def idle(self) -> None:
        if self._every == 1 and monotonic() - self._held_at > _LINGER_SECONDS:
            self.release()
        self._writer.idle()

    def release(self) -> None:
        """Write the buffered values, each with its own step."""
        held = self._held | self._layer_statistics()
        self._held = {}
        by_step: dict[int, dict[str, float]] = {}
        times: dict[int, float] = {}
        for name, (step, value, at) in held.items():
            by_step.setdefault(step, {})[name] = value
            times.setdefault(step, at)
        for step in sorted(by_step):
            self._writer.write_metrics(step, by_step[step], times[step])

    def _hold(self, record: MetricsRecord) -> None:
        chosen = [
            pair for pair in zip(record.names, record.values, strict=True) if self._takes(pair[0])
        ]
        if not chosen:
            return
        self._enter_interval(record.step)
        for name, value in chosen:
            # With every=1, write both values of a metric logged twice. Never overwrite a NaN.
            if (earlier := self._held.get(name)) and (
                self._every == 1 or (math.isfinite(value) and not math.isfinite(earlier[1]))
            ):
                self.release()
            self._held[name] = record.step, value, record.time
        self._held_at = monotonic()

    def _release_before(self, step: int) -> None:
        """Write the metrics of earlier steps, so that media and findings do not overtake them."""
        if self._every == 1 and self._interval is not None and self._interval < step:
            self._enter_interval(step)

    def _enter_interval(self, step: int) -> None:
        interval = 0 if self._every is None else step // self._every
        if interval != self._interval:
            self.release()
            self._interval = interval

    def _layer_statistics(self) -> dict[str, tuple[int, float, float]]:
        rows = self._rows
        self._rows = np.empty(0, ROW)
        now = time()
        prefixes = [_prefix(self._series[index]) for index in rows["series"].tolist()]
        are_samples = (np.isnan(rows["min"]) & ~np.isnan(rows["rms"])).tolist()
        return {
            name: (step, float(value), now)
            for statistic in self._writer.layer_stats
            for step, prefix, value, is_sample in zip(
                rows["step"].tolist(), prefixes, rows[statistic].tolist(), are_samples, strict=True
            )
            if not (is_sample and statistic in _NOT_FROM_A_SAMPLE)
            and self._takes(name := prefix + statistic)
        }


def _prefix(series: SeriesKey) -> str:
    signal = series.signal if series.mode == "train" else f"eval_{series.signal}"
    slot = f":{series.slot}" if series.slot else ""
    return f"layers/{signal}/{series.name or 'model'}{slot}/"
