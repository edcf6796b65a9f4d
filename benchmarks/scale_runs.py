"""Large runs of made-up numbers, written by the real writer as fast as it takes them."""

import dataclasses
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil

from tensorvitals.core import records
from tensorvitals.core.records import (
    ROW,
    HistogramRecord,
    MetricsRecord,
    Placement,
    SeriesKey,
    UnitActivity,
)
from tensorvitals.store import RunWriter, open_run

BUDGET = 2**30
LAYER = "blocks.3.fc7"
SPIKE_STEP, SPIKE, NAN_STEP = 101, 100.0, 203  # with no alarm, which would keep their steps whole

_METRICS = ("loss", records.OBJECTIVE, records.GRAD_NORM, records.LEARNING_RATE)
_DETAIL_PERIOD, _BINS, _UNITS = 128, 64, 256
_SAMPLES = 100
# No training is this fast. With a full backlog, one slow second of the disk would drop records.
_STEPS_AHEAD = 100


class Writing(NamedTuple):
    """What was seen while one rank wrote."""

    most_disk_bytes: int  # of the tables that the budget covers
    resident_bytes: list[int]  # at each hundredth of the run
    close_seconds: float
    writer_seconds: float  # of its thread's CPU time


def series_of(tensors: int) -> list[SeriesKey]:
    """Five to a layer, in the order of a training step."""
    layers = [f"blocks.{index // 10}.fc{index % 10}" for index in range(tensors // 5)]
    weights = [f"{layer}.weight" for layer in layers]
    names = {"output": layers, "output_grad": layers[::-1]}
    names |= dict.fromkeys(records.PARAMETER_SIGNALS, weights)
    return [SeriesKey(name, signal, 0, "train") for signal in names for name in names[signal]]


def write_run(
    folder: Path,
    name: str,
    steps: int,
    tensors: int,
    *,
    rank: int = 0,
    ranks: int = 1,
    budget: int = BUDGET,
) -> Writing:
    """Write one rank. The last has a spike and a NaN in the output of `LAYER`, one step each."""
    options = {"resume": False, "step": None, "disk_budget": budget, "rank": rank}
    job = name if ranks > 1 else None
    writer = open_run(folder, name, config={"lr": 1e-3}, world_size=ranks, job=job, **options)
    writer.series.extend(series_of(tensors))
    if ranks > 1:
        placement = dataclasses.asdict(Placement(rank, batch=rank, data_peers=0, replicas=0))
        writer.add_event("fact", {"kind": "placement", "step": 0, "data": placement})
    source = _Source(writer, rank, has_events=rank == ranks - 1)
    disk, resident = [], []
    for step in range(steps):
        source.add(step)
        if step % _STEPS_AHEAD == 0:
            writer.flush()
        if (step + 1) % max(steps // _SAMPLES, 10) == 0:
            disk.append(budgeted_bytes(writer.path / f"rank-{rank}"))
            resident.append(psutil.Process().memory_info().rss)
    # Training would not have left a backlog, which takes its time whatever the length of the run.
    writer.flush()
    began = time.perf_counter()
    writer.close(last_step=steps - 1)
    closing = time.perf_counter() - began
    disk.append(budgeted_bytes(writer.path / f"rank-{rank}"))
    return Writing(max(disk), resident, closing, writer.cpu_seconds)


def budgeted_bytes(rank_folder: Path) -> int:
    total = 0
    for table in ("stats", "histograms", "units"):
        for file in list(rank_folder.glob(f"*/{table}/*")):
            with suppress(FileNotFoundError):
                total += file.stat().st_size
    return total


class _Source:
    """Every rms is within 5% of 1. Ranks agree on what is of parameters, as replicas do."""

    def __init__(self, writer: RunWriter, rank: int, has_events: bool) -> None:
        self._writer = writer
        self._is_shared = np.array(
            [one.signal in records.PARAMETER_SIGNALS for one in writer.series]
        )
        self._shared, self._own = np.random.default_rng(0), np.random.default_rng([1, rank])
        planted = SeriesKey(LAYER, "output", 0, "train")
        self._planted = [i for i, one in enumerate(writer.series) if one == planted and has_events]
        self._rows = np.zeros(len(writer.series), ROW)
        self._rows["series"] = range(len(self._rows))
        self._rows["calls"], self._rows["count"] = 1, 2**16

    def add(self, step: int) -> None:
        self._writer.add_rows(self._rows_of(step))
        now, loss = time.time(), 1 + 100 / (step + 50) + self._own.random() / 10
        self._writer.add_metrics(MetricsRecord(step, now, _METRICS, (loss, loss, loss / 2, 1e-3)))
        spent = np.array([0.01, 0, 0, 0.3, 0.6, 0.09, 0]) * self._own.uniform(0.99, 1.01, 7)
        self._writer.add_timing(records.pack_timing(step, now, spent.tolist(), [np.nan] * 2))
        if step % _DETAIL_PERIOD == 0:
            self._add_details(step)

    def _rows_of(self, step: int) -> bytes:
        rows = self._rows
        shared, own = (source.random(len(rows)) for source in (self._shared, self._own))
        noise = np.where(self._is_shared, shared, own)
        rms = 0.95 + noise / 10
        rms[self._planted] *= SPIKE if step == SPIKE_STEP else 1
        rows["step"], rows["fingerprint"] = step, noise.view(np.uint64)
        rows["zeros"] = np.where(self._is_shared, 0, noise * 1000)
        rows["nans"][self._planted] = step == NAN_STEP
        shape = {"min": -4, "max": 4, "mean": 0.28, "std": 0.96, "rms": 1, "abs_mean": 0.8}
        for name, factor in shape.items():
            rows[name] = factor * rms
        return rows.tobytes()

    def _add_details(self, step: int) -> None:
        bins = np.arange(460, 460 + _BINS, dtype=np.int16)
        for index, one in enumerate(self._writer.series):
            self._writer.add_detail(
                HistogramRecord(step, index, bins, self._own.integers(1, 2048, _BINS))
            )
            if one.signal == "output":
                active, sizes = self._own.random((2, _UNITS), np.float32)
                self._writer.add_detail(UnitActivity(step, index, 256, active, sizes))
