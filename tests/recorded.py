"""Runs with known contents, made without torch, and the answers to check them against."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tensorvitals.core.findings import Finding
from tensorvitals.core.records import ROW, HistogramRecord, MetricsRecord, SeriesKey, UnitActivity
from tensorvitals.store import open_run

# Neither sorted nor grouped by name, so that only execution order gives this order.
SERIES = [
    SeriesKey("", "input", 0, "train"),
    SeriesKey("stem", "output", 0, "train"),
    SeriesKey("head", "output", 1, "train"),
    SeriesKey("head", "output", 0, "train"),
    SeriesKey("stem.weight", "weight", 0, "train"),
    SeriesKey("head", "output", 0, "eval"),
]
MOMENTS = ("min", "max", "mean", "std", "rms", "abs_mean")


def start(folder, name="run", *, series=SERIES, **options):
    defaults = {"config": None, "resume": False, "step": None, "rank": 0, "world_size": 4}
    writer = open_run(folder, name, **{**defaults, **options})
    writer.series.extend(series)
    return writer


def tensor(step, index, rank=0):
    generator = np.random.default_rng([step, index, rank])
    values = generator.normal(index + step % 7, 1 + rank, size=8 + index)
    values[: step % 3] = 0
    return values


def describe(values):
    """The statistics of some values, straight from their definitions."""
    values = np.asarray(values, np.float64)
    finite = values[np.isfinite(values)]
    moments = [np.nan] * len(MOMENTS)
    if len(finite):
        rms = np.sqrt(np.mean(finite**2))
        moments = [finite.min(), finite.max(), finite.mean(), finite.std(), rms, abs(finite).mean()]
    return {
        "count": len(values),
        "zeros": int((values == 0).sum()),
        "nans": int(np.isnan(values).sum()),
        "infs": int(np.isinf(values).sum()),
        **dict(zip(MOMENTS, moments, strict=True)),
    }


def assert_describes(row, values):
    expected = describe(values)
    assert {key: row[key] for key in expected} == pytest.approx(expected, rel=1e-9, nan_ok=True)


def rows_of(step, tensors):
    rows = np.zeros(len(tensors), ROW)
    for index, values in enumerate(tensors):
        fingerprint = 2**63 + 1000 * step + index
        fields = {"step": step, "series": index, "calls": 1, "fingerprint": fingerprint}
        for name, value in {**fields, **describe(values)}.items():
            rows[name][index] = value
    return rows.tobytes()


def step_rows(step, rank=0):
    return rows_of(step, [tensor(step, index, rank) for index in range(len(SERIES))])


def quick_rows(step):
    """Rows that are cheap to make, and whose mean is their step."""
    rows = np.zeros(len(SERIES), ROW)
    rows["step"] = rows["mean"] = rows["min"] = rows["max"] = step
    rows["series"] = range(len(SERIES))
    rows["calls"] = rows["count"] = 1
    return rows.tobytes()


def record(writer, steps, rank=0):
    for step in steps:
        writer.add_rows(step_rows(step, rank))
        writer.add_metrics(MetricsRecord(step, 1000.0 + step, ("loss",), (1 / (step + 1),)))


def add_details(writer, step, units=3):
    bins = np.array([508, 512, 1532], np.int16)  # of 1.0, 2.0 and -1.0
    writer.add_detail(HistogramRecord(step, 1, bins, np.array([5, 6, 7 + step], np.int64)))
    active = np.linspace(0, 1, units, dtype=np.float32)
    writer.add_detail(UnitActivity(step, 1, 32, active, active + step))


def finding(**fields):
    defaults = {"kind": "nonfinite", "severity": "error", "step": 3, "where": "stem"}
    return Finding(**{**defaults, "message": "NaN in stem", "advice": "Look.", **fields})


def python(code, *arguments, **options):
    """Start a Python process that can import this module."""
    prelude = f"import sys; sys.path.insert(0, {str(Path(__file__).parent)!r})\n"
    command = [sys.executable, "-c", prelude + code, *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **options)


def output_of(code, *arguments, **options):
    with python(code, *arguments, **options) as process:
        output = process.stdout.read()
    assert process.returncode == 0
    return output
