"""Samples the machine, this process and its GPUs, on a thread of its own."""

import contextlib
import numbers
import os
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from tensorvitals.core.errors import UsageError
from tensorvitals.core.records import SYSTEM
from tensorvitals.core.utils.console import warn
from tensorvitals.pipeline.system_metrics.gpus import Gpus

DEFAULT_SECONDS = 5.0
_MAX_CPU_FRACTION = 0.01  # of one core, for measuring the workers' memory

Readings = Iterator[tuple[str, float]]


def check_system(system: Any) -> float | None:
    """Return the seconds between samples, or None for no sampler."""
    if isinstance(system, bool):
        return DEFAULT_SECONDS if system else None
    if not isinstance(system, numbers.Real) or not 0.01 <= float(system) < 1e6:
        raise UsageError(
            f"system takes True, False or the seconds between samples, but got {system!r}."
        )
    return float(system)


class SystemSampler:
    """A thread that passes system metrics to `report` every `seconds`.

    `whole_machine` is true on one rank per host. The others sample their own processes, and
    their GPU if they see only one.
    """

    def __init__(
        self,
        report: Callable[[dict[str, float]], None],
        seconds: float,
        folder: Path,
        whole_machine: bool,
    ) -> None:
        self._report = report
        self._seconds = seconds
        self._folder = folder
        self._whole_machine = whole_machine
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, name="tensorvitals-system", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join(0.5)  # a driver or a disk that hangs is not waited for

    def _run(self) -> None:
        # The first reading is delayed, so that very short runs pay nothing.
        head_start = min(self._seconds / 2, 1.0)
        if self._stopped.wait(head_start):
            return
        try:
            with contextlib.closing(Gpus(self._whole_machine)) as gpus:
                sensors = SystemSensors(self._folder, self._whole_machine, gpus)
                sensors.read()
                wait = self._seconds - head_start
                while not self._stopped.wait(wait):
                    values = sensors.read()
                    wait = self._seconds
                    if values and not self._stopped.is_set():
                        self._report(values)
        except Exception as error:
            warn(f"the system sampler failed ({error!r}) and stops. All else is still recorded.")


class SystemSensors:
    """Reads the system metrics. CPU use and rates cover the time since the previous reading."""

    def __init__(self, folder: Path, whole_machine: bool, gpus: Gpus) -> None:
        import psutil

        self._psutil: Any = psutil
        self._folder = folder
        self._process = psutil.Process()
        self._counters: dict[object, tuple[float, float]] = {}  # value and time
        self._fresh: dict[object, tuple[float, float]] = {}
        self._memory_due_at = 0.0
        self._sensors: list[Callable[[], Readings]] = [self._own, self._workers]
        if whole_machine:
            self._sensors += [self._cpu, self._memory, self._space, self._disk, self._network]
        self._sensors.append(gpus.read)

    def read(self) -> dict[str, float]:
        values = {}
        for sensor in self._sensors:
            # Containers and sandboxes hide some of these, each in a way of its own.
            with contextlib.suppress(OSError, self._psutil.Error, AttributeError, RuntimeError):
                for name, value in sensor():
                    values[SYSTEM + name] = float(value)
        self._counters = self._fresh
        self._fresh = {}
        return values

    def _rate(self, counter: object, value: float) -> float:
        now = time.monotonic()
        earlier, then = self._counters.get(counter, (value, now))
        self._fresh[counter] = value, now
        return max(value - earlier, 0) / (now - then) if now > then else 0.0

    def _cpu_percent(self, process: Any) -> float:
        times = process.cpu_times()
        return 100 * self._rate(process.pid, times.user + times.system)

    def _own(self) -> Readings:
        yield "process/cpu_percent", self._cpu_percent(self._process)
        yield "process/memory_bytes", self._process.memory_info().rss
        yield "process/threads", self._process.num_threads()

    def _workers(self) -> Readings:
        count = 0.0
        cpu = 0.0
        children = self._process.children(recursive=True)
        for child in children:
            with contextlib.suppress(self._psutil.Error):  # it has just ended
                cpu += self._cpu_percent(child)
                count += 1
        yield from (("workers/count", count), ("workers/cpu_percent", cpu))
        if time.monotonic() >= self._memory_due_at:
            yield "workers/memory_bytes", self._proportional_memory(children)

    def _proportional_memory(self, processes: list[Any]) -> int:
        """Sum proportional set sizes, since forked workers share most of their resident pages."""
        started = time.thread_time()
        total = 0
        for process in processes:
            with contextlib.suppress(self._psutil.NoSuchProcess):
                memory = process.memory_full_info()
                total += getattr(memory, "pss", memory.uss)  # only Linux has the former
        # The kernel walks every page for this, so it is done less often for large workers.
        self._memory_due_at = time.monotonic() + (time.thread_time() - started) / _MAX_CPU_FRACTION
        return total

    def _cpu(self) -> Readings:
        yield "cpu/percent", self._psutil.cpu_percent()  # which keeps its last reading by thread

    def _memory(self) -> Readings:
        memory = self._psutil.virtual_memory()
        yield "memory/used_bytes", memory.total - memory.available
        yield "memory/percent", memory.percent

    def _space(self) -> Readings:
        yield "disk/free_bytes", self._psutil.disk_usage(os.fspath(self._folder)).free

    def _disk(self) -> Readings:
        counters = self._psutil.disk_io_counters()
        yield "disk/read_bytes_per_second", self._rate("read", counters.read_bytes)
        yield "disk/write_bytes_per_second", self._rate("write", counters.write_bytes)

    def _network(self) -> Readings:
        cards = self._psutil.net_io_counters(pernic=True)
        outward = [counters for name, counters in cards.items() if name not in ("lo", "lo0")]
        sent = sum(c.bytes_sent for c in outward)
        received = sum(c.bytes_recv for c in outward)
        yield "network/sent_bytes_per_second", self._rate("sent", sent)
        yield "network/received_bytes_per_second", self._rate("received", received)
