"""Logging 100 scalars for 5,000 steps and reading them back, beside other loggers."""

import contextlib
import io
import os
import shutil
import struct
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.pairs import Ratio, ratio_of_totals, time_pairs

NAMES = ["loss", "val/loss", *(f"group{index % 7}/metric{index}" for index in range(98))]
STEPS = 5000

Log = Callable[[dict[str, float], int], object]


class Result(NamedTuple):
    """Each for one value."""

    call_microseconds: float
    flushed_microseconds: float
    bytes: float
    read_microseconds: float


class Logger(NamedTuple):
    open: Callable[[Path], contextlib.AbstractContextManager[Log]]  # leaving it writes everything
    read: Callable[[Path], int]  # returns how many values it found


def measure(name: str) -> Result:
    """Call this in a new process. A short run comes first, so that no import is timed."""
    with tempfile.TemporaryDirectory() as folder:
        _once(LOGGERS[name], 10, Path(folder, "logs"))
        return _once(LOGGERS[name], STEPS, Path(folder, "logs"))


def event_loading(pairs: int = 3) -> Ratio:
    """Return TensorBoard's time to load an event file ÷ ours."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with _tensorboard(folder) as log:
            for step, row in enumerate(_rows(STEPS)):
                log(row, step)
        if not _read_ours(folder) == _read_events(folder) == len(NAMES) * STEPS:
            raise RuntimeError("not every value was read back")
        return ratio_of_totals(
            time_pairs(lambda: _read_ours(folder), lambda: _read_events(folder), pairs)
        )


def _rows(steps: int) -> list[dict[str, float]]:
    table = np.random.default_rng(0).random((steps, len(NAMES)))
    table[:, :2] = table[:, :2] / 100 + np.linspace(3, 1, steps)[:, None]  # the losses fall
    return [dict(zip(NAMES, row, strict=True)) for row in table.tolist()]


def _once(logger: Logger, steps: int, folder: Path) -> Result:
    rows, count = _rows(steps), steps * len(NAMES)
    folder.mkdir()
    with logger.open(folder) as log:
        started = time.perf_counter()
        for step, row in enumerate(rows):
            log(row, step)
        called = time.perf_counter()
    flushed = time.perf_counter()
    size = sum(f.stat().st_size for f in folder.rglob("*") if f.is_file() and f.suffix != ".log")
    reading = time.perf_counter()
    found = logger.read(folder)
    seconds = called - started, flushed - started, time.perf_counter() - reading
    shutil.rmtree(folder)
    if found != count:
        raise RuntimeError(f"{found:,} of {count:,} values were read back")
    call, with_flush, read = (1e6 * part / count for part in seconds)
    return Result(call, with_flush, size / count, read)


@contextlib.contextmanager
def _ours(folder: Path) -> Iterator[Log]:
    import tensorvitals as vitals

    with vitals.start(dir=folder) as run:
        yield run.log


def _read_ours(folder: Path) -> int:
    import pyarrow.compute as pc

    import tensorvitals as vitals

    names = vitals.load(folder).metrics()["name"]
    return len(names) - pc.sum(pc.starts_with(names, "system/")).as_py()


@contextlib.contextmanager
def _trackio(folder: Path) -> Iterator[Log]:
    os.environ.update(TRACKIO_DIR=str(folder), HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")
    import trackio

    with contextlib.redirect_stdout(io.StringIO()):
        name = os.urandom(4).hex()
        run = trackio.init(project=name, name="run", embed=False, capture_console=False)
        yield run.log
        trackio.finish()


def _read_trackio(folder: Path) -> int:
    from trackio.sqlite_storage import SQLiteStorage

    [database], names = folder.glob("*.db"), set(NAMES)
    return sum(len(names & row.keys()) for row in SQLiteStorage.get_logs(database.stem, "run"))


@contextlib.contextmanager
def _wandb(folder: Path) -> Iterator[Log]:
    os.environ.update(WANDB_MODE="offline", WANDB_SILENT="true", WANDB_ERROR_REPORTING="false")
    import wandb

    with wandb.init(dir=folder, mode="offline") as run:
        yield lambda row, step: run.log(row, step=step)


def _read_wandb(folder: Path) -> int:
    """wandb has no reader of offline runs, so this is a bare one of its LevelDB-style log."""
    from wandb.proto.wandb_internal_pb2 import Record

    data = next(folder.rglob("*.wandb")).read_bytes()
    at, parts, names, values = 7, [], set(NAMES), []
    while (at := at if -at % 32768 >= 7 else at + -at % 32768) + 7 <= len(data):
        size, kind = struct.unpack_from("<HB", data, at + 4)
        parts.append(data[at + 7 : at + 7 + size])
        at += 7 + size
        if kind in (1, 4):  # a whole record, or the end of one
            items, parts = Record.FromString(b"".join(parts)).history.item, []
            values += [float(i.value_json) for i in items if (i.key or i.nested_key[0]) in names]
    return len(values)


@contextlib.contextmanager
def _tensorboard(folder: Path) -> Iterator[Log]:
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(folder) as writer:
        yield lambda row, step: [writer.add_scalar(name, row[name], step) for name in row]


def _read_events(folder: Path) -> int:
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(folder), size_guidance={"scalars": 0}).Reload()
    return sum(len(events.Scalars(tag)) for tag in events.Tags()["scalars"])


LOGGERS = {
    "tensorvitals": Logger(_ours, _read_ours),
    "trackio": Logger(_trackio, _read_trackio),
    "wandb, offline": Logger(_wandb, _read_wandb),
    "TensorBoard": Logger(_tensorboard, _read_events),
}
