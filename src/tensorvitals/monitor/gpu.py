"""Polls GPUs in a thread."""

import contextlib
import numbers
import os
import threading
import time
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tensorvitals.core.errors import UsageError
from tensorvitals.core.utils.console import info, warn
from tensorvitals.core.utils.tfrecords import framed
from tensorvitals.pipeline.system_metrics.gpus import Gpus

if TYPE_CHECKING:
    from typing_extensions import Self

# Each tag's sensor, and its unit: nvidia-smi gives percent and MiB.
_TAGS = {"utilization": ("utilization_percent", 1), "memory_used": ("memory_used_bytes", 2**20)}


class _AllGpus(Gpus):
    """All the machine's GPUs, numbered as by nvidia-smi, whatever CUDA_VISIBLE_DEVICES says."""

    def _visible(self, listed: str | None) -> list[Any]:
        return super()._visible(None)

    def _knows_cuda_order(self, listed: str | None) -> bool:
        return True  # it is not needed, so GPUs of different models keep their numbers too


class GPUMonitor(threading.Thread):
    """A daemon thread that records `utilization_{id}` (%) and `memory_used_{id}` (MiB).

    With no GPU, the thread ends silently.

    Args:
        log_dir: TensorBoard files are written to `log_dir/gpu_monitor`. With None, the values are
            printed to stderr.
        gpu_ids: The GPUs to sample, numbered as by `nvidia-smi`.
        interval: The seconds between samples.
        start_now: Whether to start at once. Otherwise, call `start()`.

    Raises:
        UsageError: An argument is invalid.
    """

    def __init__(
        self,
        log_dir: str | os.PathLike[str] | None = None,
        gpu_ids: Iterable[int] = (0,),
        interval: float = 600.0,
        start_now: bool = True,
    ) -> None:
        super().__init__(name="tensorvitals-gpu-monitor", daemon=True)
        if not isinstance(log_dir, str | os.PathLike | None) or "://" in str(log_dir):
            raise UsageError(f"log_dir takes a folder on this machine, but got {log_dir!r}.")
        ids = tuple(gpu_ids) if isinstance(gpu_ids, Iterable) else ()
        if not ids or not all(str(one).isdecimal() for one in ids):
            raise UsageError(f"gpu_ids takes numbers of GPUs, as in (0, 1), but got {gpu_ids!r}.")
        if not (isinstance(interval, numbers.Real | float) and interval > 0):
            raise UsageError(f"interval takes a number of seconds above 0, but got {interval!r}.")
        self.log_dir = log_dir
        self.gpu_ids = ids
        self.interval = interval
        self.step = 0
        self._folder = None if log_dir is None else Path(log_dir).absolute() / "gpu_monitor"
        self._file: Path | None = None
        self._stopping = threading.Event()
        if start_now:
            self.start()

    def stop(self) -> None:
        """End the thread without waiting out the interval. `join()` waits for a running write."""
        self._stopping.set()

    def __enter__(self) -> "Self":
        """Return the monitor, which is stopped and joined at the end of the `with` block."""
        return self

    def __exit__(self, *error: object) -> None:
        self.stop()
        if self.is_alive():
            self.join()

    def run(self) -> None:
        """Sample until stopped. This is the thread's body, which `start()` runs."""
        with contextlib.closing(_AllGpus()) as gpus:
            while not self._stopping.is_set() and (values := self._sample(gpus)):
                try:
                    self._write(values)
                except OSError as error:
                    warn(f"GPUMonitor stopped: {error}. Training continues.")
                    return
                self.step += 1
                self._stopping.wait(min(self.interval, threading.TIMEOUT_MAX))

    def _sample(self, gpus: Gpus) -> dict[str, float]:
        readings = dict(gpus.read())
        present = {name.partition("/")[0] for name in readings}
        missing = [one for one in self.gpu_ids if f"gpu{one}" not in present]
        if present and missing and self.step == 0:
            warn(f"GPUMonitor leaves out gpu_ids {missing}: it finds {sorted(present)} only.")
        return {
            f"{tag}_{one}": readings[f"gpu{one}/{sensor}"] // unit
            for one in self.gpu_ids
            for tag, (sensor, unit) in _TAGS.items()
            if f"gpu{one}/{sensor}" in readings
        }

    def _write(self, values: dict[str, float]) -> None:
        if self._folder is None:
            info(" ".join([time.strftime("%F %T"), *(f"{k}={v}" for k, v in values.items())]))
            return
        from tensorvitals.writers.tensorboard import events, writer

        batch = [events.scalars(self.step, values, time.time())]
        if self._file is None:
            self._folder.mkdir(parents=True, exist_ok=True)
            self._file = self._folder / f"{writer.STEM}{time.time():.6f}.{os.getpid()}"
            batch.insert(0, events.header(time.time()))
        with self._file.open("ab") as file:
            file.write(b"".join(map(framed, batch)))
