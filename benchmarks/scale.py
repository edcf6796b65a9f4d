"""A long run, a run of many ranks and a folder of many runs: what they cost to write and to read.

`python -m benchmarks.scale [FOLDER]` keeps the runs in FOLDER, and uses those that it finds there.
"""

import json
import multiprocessing
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.scale_runs import BUDGET, LAYER, NAN_STEP, SPIKE, SPIKE_STEP, Writing, write_run
from benchmarks.tables import heading, row

STEPS, TENSORS = 100_000, 1000
RANKS, STEPS_OF_RANKS = 64, 256
RUNS, STEPS_OF_RUNS, TENSORS_OF_RUNS = 1000, 20, 50
TIME_LIMIT, MEMORY_LIMIT, GROWTH_LIMIT, CLOSE_LIMIT = 2.0, 1e9, 1.25, 1.0

_ROUNDS = 3
# Not getrusage, whose peak a new process inherits from its parent.
_PRELUDE = """
import atexit, sys
atexit.register(lambda: print(open("/proc/self/status").read(), file=sys.stderr))
"""
_COMMAND = "import runpy; runpy.run_module('tensorvitals', run_name='__main__')"
_REQUEST = """
from pathlib import Path
from urllib.parse import parse_qsl
from tensorvitals.core.utils import strict_json
from tensorvitals.dashboard import api, run_registry, request
route, _, query = sys.argv[1].partition("?")
asked = request.ApiRequest(run_registry.RunRegistry(Path(sys.argv[2])), parse_qsl(query))
print(strict_json.dumps(asked.answer(api.route(route))))
"""
_READINGS = {
    "`report`": (_COMMAND, "report"),
    "the layer map": (_REQUEST, "layers/map?run=run"),
    "one layer's history": (_REQUEST, f"layers/history?run=run&layer={LAYER}"),
    "its histograms and units": (_REQUEST, f"layers/details?run=run&layer={LAYER}&signal=output"),
}
_LISTINGS = {
    "`ls`": (_COMMAND, "ls"),
    "`report`": (_COMMAND, "report"),
    "the dashboard's run list": (_REQUEST, "runs/table"),
}


class Reading(NamedTuple):
    seconds: float  # from the start of a new process to its end
    cpu_seconds: float
    peak_bytes: int

    def __str__(self) -> str:
        cost = f"{self.seconds:.2f} s ({self.cpu_seconds:.2f} s of CPU)"
        return f"{cost}, {self.peak_bytes / 1e6:.0f} MB"


def measure(folder: Path | None = None) -> Iterator[str]:
    """Print Markdown tables, and yield a line for each limit that is passed."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = folder or Path(scratch)
        long, short, *_ = _build(folder)
        yield from _writing(folder, short, long)
        yield from _reading(folder)
        yield from _listing(folder)


def unseen_events(run: Path) -> Iterator[str]:
    """Say what is wrong with the planted spike and NaN, whose steps must have been merged."""
    from tensorvitals import load
    from tensorvitals.analysis.layer_map import layer_map
    from tensorvitals.analysis.step_bins import HAS_NAN
    from tensorvitals.store import RunReader

    spike, nan = load(run).stats(LAYER, signal="output", steps=[SPIKE_STEP, NAN_STEP]).to_pylist()
    if spike["step"] == spike["last_step"] or nan["step"] == nan["last_step"]:
        yield "the steps of the spike and the NaN were not merged"
    if spike["max"] < 0.95 * 4 * SPIKE or nan["nans"] != 1:
        yield "recording.stats has lost the spike or the NaN"
    for statistic in ("rms", "abs_max"):
        cells = layer_map(RunReader(run), statistic=statistic)
        row = [one.name for one in cells.series].index(LAYER)
        spike_at, nan_at = np.searchsorted(cells.last, [SPIKE_STEP, NAN_STEP])
        values = cells.values[statistic]
        if not values[row, spike_at] == values.max() > 2 * np.median(values):
            yield f"the layer map of {statistic} does not show the spike"
        if cells.flags[row, nan_at] != HAS_NAN:
            yield f"the layer map of {statistic} does not show the NaN"


def _build(folder: Path) -> list[Writing]:
    """Each is written by a new process. The long run takes as long as the other three."""

    def build(name: str, builder: Callable[[Path], Writing]) -> Writing:
        if not (notes := folder / f"{name}.json").exists():
            shutil.rmtree(runs := folder / name / "vitals", ignore_errors=True)
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                notes.write_text(json.dumps(process.submit(builder, runs).result()))
        return Writing(*json.loads(notes.read_text()))

    builders = {"long": _long, "short": _short, "ranks": _ranks, "runs": _runs}
    with ThreadPoolExecutor(2) as threads:
        return list(threads.map(build, builders, builders.values()))


def _short(folder: Path) -> Writing:
    return write_run(folder, "run", STEPS // 10, TENSORS)


def _long(folder: Path) -> Writing:
    return write_run(folder, "run", STEPS, TENSORS)


def _ranks(folder: Path) -> Writing:
    sizes = STEPS_OF_RANKS, TENSORS
    return [write_run(folder, "run", *sizes, rank=rank, ranks=RANKS) for rank in range(RANKS)][-1]


def _runs(folder: Path) -> Writing:
    sizes = STEPS_OF_RUNS, TENSORS_OF_RUNS
    return [write_run(folder, f"run-{number}", *sizes) for number in range(RUNS)][-1]


def _writing(folder: Path, short: Writing, long: Writing) -> Iterator[str]:
    from tensorvitals.store import RunReader

    heading(f"writing {TENSORS:,} tensors", f"{STEPS // 10:,} steps", f"{STEPS:,} steps")
    both = short, long
    row("most bytes under the budget, MiB", *(f"{w.most_disk_bytes / 2**20:,.0f}" for w in both))
    row("most memory of the process, MB", *(f"{max(w.resident_bytes) / 1e6:.0f}" for w in both))
    row("`close()`, s", *(f"{w.close_seconds:.2f}" for w in both))
    per_step = short.writer_seconds / (STEPS // 10), long.writer_seconds / STEPS
    row("the writer's thread, ms a step", *(f"{seconds * 1e3:.2f}" for seconds in per_step))
    tenths = [max(part) / 1e6 for part in np.array_split(long.resident_bytes, 10)]
    print("\nMemory in each tenth of the long run, MB:", *(f"{size:.0f}" for size in tenths))

    if long.most_disk_bytes > BUDGET:
        yield f"disk: {long.most_disk_bytes:,} bytes > {BUDGET:,}"
    # By the end of the third tenth the budget is reached, and files of every table were merged.
    if max(tenths[3:]) > GROWTH_LIMIT * max(tenths[:3]):
        yield f"the writer's memory grows, to {max(tenths):.0f} MB"
    if long.close_seconds > CLOSE_LIMIT:
        yield f"close(): {long.close_seconds:.2f} s > {CLOSE_LIMIT}"
    for name in ("short", "long", "ranks"):
        if RunReader(folder / name / "vitals/run").events("gap"):
            yield f"the writer dropped records of the run {name!r}"
    unseen = list(unseen_events(folder / "long/vitals/run"))
    print("The spike and the NaN, in merged steps:", "; ".join(unseen) or "both are visible")
    yield from unseen


def _reading(folder: Path) -> Iterator[str]:
    heading("reading", f"{STEPS // 10:,} steps", f"{STEPS:,} steps", "long ÷ short")
    for name, call in _READINGS.items():
        short, long = _quickest(call, folder / "short", folder / "long")
        ratio = long.seconds / short.seconds
        row(name, short, long, f"{ratio:.2f}")
        if ratio > TIME_LIMIT:
            yield f"{name} on the long run: {ratio:.2f}× > {TIME_LIMIT}"
        if max(short.peak_bytes, long.peak_bytes) > MEMORY_LIMIT:
            yield f"{name} takes over {MEMORY_LIMIT / 1e9:.0f} GB"


def _listing(folder: Path) -> Iterator[str]:
    heading("reading", f"{RANKS} ranks", f"{RUNS:,} runs")
    for name, call in _LISTINGS.items():
        readings = [_read(*call, folder / "ranks"), _read(*call, folder / "runs")]
        row(name, *readings)
        if max(reading.peak_bytes for reading in readings) > MEMORY_LIMIT:
            yield f"{name} takes over {MEMORY_LIMIT / 1e9:.0f} GB"
    row("the layer map", _read(*_READINGS["the layer map"], folder / "ranks"), "")


def _quickest(call: tuple[str, str], *folders: Path) -> list[Reading]:
    """The folders take turns, so that a busy moment costs them alike."""
    rounds = [[_read(*call, folder) for folder in folders] for _ in range(_ROUNDS)]
    return [min(readings) for readings in zip(*rounds, strict=True)]


def _read(code: str, argument: str, folder: Path) -> Reading:
    command = [sys.executable, "-c", _PRELUDE + code, argument, str(folder / "vitals")]
    # With compiled bytecode, as pip would have left. A slow start would flatter every ratio.
    caching = {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(folder.parent / "pyc")}
    began, before = time.perf_counter(), os.times()
    done = subprocess.run(command, env=os.environ | caching, capture_output=True, text=True)
    seconds, after = time.perf_counter() - began, os.times()
    if done.returncode:
        raise RuntimeError(f"{argument} failed on {folder}:\n{done.stderr}")
    peak = int(done.stderr.partition("VmHWM:")[2].split()[0]) * 1024
    return Reading(seconds, sum(after[2:4]) - sum(before[2:4]), peak)


if __name__ == "__main__":
    misses = list(measure(*map(Path, sys.argv[1:2])))
    sys.exit("\n".join(misses) or None)
