"""The time and the memory that the experiments of one diagnosis may take."""

import contextlib
import ctypes
import math
import re
import sys
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import Tensor

from tensorvitals.capture.memory import limits
from tensorvitals.core.errors import ReplayError
from tensorvitals.torch_internals.distributed import shortest_timeout

CPU = torch.device("cpu")

_MIN_SECONDS = 20.0
_MAX_SECONDS = 60.0
_MAX_STEPS = 100
_MIN_IDLE_SECONDS = 2.0
_IDLE_CPU_FRACTION = 0.05
# Below the promised 25%, since an op's own temporaries are not known beforehand.
_PEAK_FACTOR = 1.2
# The smallest block that the CUDA allocator reserves.
_MIN_DEVICE_BYTES = 2 << 20

_SAME_SIZE = re.compile(r"softmax|(layer|batch|group)_norm|clone|to_copy|_like$")

# For each device: the peak that our last experiment left, and the job's own peak before it.
_raised_peaks: dict[torch.device, tuple[int, int]] = {}


class ResourceLimitError(ReplayError):
    """An experiment was skipped or stopped for lack of time or memory."""


class Limits:
    """A deadline and a memory ceiling. The defaults limit nothing.

    Args:
        seconds: The time from now until the deadline.
        idle_seconds: How long an experiment may wait without computing.
        ceilings: The most bytes that may be in use on each device.
    """

    def __init__(
        self,
        seconds: float = math.inf,
        idle_seconds: float = math.inf,
        ceilings: dict[torch.device, int] | None = None,
    ) -> None:
        self.seconds = seconds
        self.deadline = time.monotonic() + seconds
        self.idle_seconds = idle_seconds
        self._ceilings = ceilings or {}
        self._job_peaks = {device: _job_peak(device) for device in self._ceilings}

    @classmethod
    def for_diagnosis(cls, devices: Iterable[torch.device], step_seconds: float) -> "Limits":
        """Return the limits for work that interrupts a training without being asked for."""
        seconds = min(_MIN_SECONDS + _MAX_STEPS * step_seconds, _seconds_for_ranks())
        ceilings = {device: _ceiling(device) for device in devices or [CPU] if _has_stats(device)}
        return cls(seconds, _MIN_IDLE_SECONDS + 2 * step_seconds, ceilings)

    @classmethod
    def for_request(cls) -> "Limits":
        """Return the limits for one pass that the user asked for, perhaps during a training."""
        return cls(_seconds_for_ranks() if shortest_timeout() else 10 * _MAX_SECONDS)

    def check_time(self, grace: float = 0.0) -> None:
        """Raise `ResourceLimitError` if the deadline passed over `grace` seconds ago."""
        if time.monotonic() > self.deadline + grace:
            raise ResourceLimitError(f"the time limit of {self.seconds:.3g} s was reached")

    def memory_budget(self) -> "MemoryBudget":
        """Return what an experiment that starts now may allocate."""
        if CPU in self._ceilings:
            _release_free_heap()
        free = {device: ceiling - _in_use(device) for device, ceiling in self._ceilings.items()}
        return MemoryBudget(free)

    def experiment_ended(self) -> None:
        """Record the experiment's peak memory, so it does not count as the job's.

        Otherwise each diagnosis would raise the memory ceiling of the next one.
        """
        for device, job_peak in self._job_peaks.items():
            _raised_peaks[device] = _peak(device), job_peak


class MemoryBudget:
    """The bytes that one experiment may allocate on each device, counted from `start`."""

    def __init__(self, free: dict[torch.device, int]) -> None:
        self.free = free
        self._ceilings: dict[torch.device, int] = {}

    def start(self) -> None:
        self._ceilings = {device: _allocated(device) + free for device, free in self.free.items()}

    def fits(self, size: int) -> bool:
        """Return whether `size` more bytes fit on every device."""
        return all(
            _allocated(device) + size <= ceiling for device, ceiling in self._ceilings.items()
        )

    def require(self, size: int = 0) -> None:
        """Raise `ResourceLimitError` unless `size` more bytes fit on every device."""
        if not self.fits(size):
            raise out_of_memory()


class IdleTimer:
    """Detects that a process has used almost no CPU time for `seconds`."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._busy_at = time.monotonic()
        self._cpu_seconds = 0.0

    def has_expired(self, cpu_seconds: float, is_runnable: bool = False) -> bool:
        now = time.monotonic()
        elapsed = now - self._busy_at
        if is_runnable or cpu_seconds - self._cpu_seconds > _IDLE_CPU_FRACTION * elapsed:
            self._busy_at = now
            self._cpu_seconds = cpu_seconds
        return now - self._busy_at > self._seconds


def result_bytes(op: Any, inputs: list[Tensor]) -> int:
    """Estimate the size of an op's result, for the kinds of op whose result can be large."""
    name = op.overloadpacket.__name__
    dense = [tensor for tensor in inputs if tensor.layout == torch.strided and not tensor.is_nested]
    if not dense or name.endswith("_"):
        return 0
    if name in ("mm", "addmm", "bmm", "baddbmm") and len(dense) > 1:
        left, right = dense[-2:]
        return math.prod(left.shape[:-1]) * right.size(-1) * left.element_size()
    if torch.Tag.pointwise in op.tags or _SAME_SIZE.search(name):
        return max(tensor.numel() * tensor.element_size() for tensor in dense)
    return 0


def out_of_memory() -> ResourceLimitError:
    return ResourceLimitError(
        "it would add more than 25% to the job's peak memory, or not fit at all"
    )


def waits_outside() -> ResourceLimitError:
    return ResourceLimitError("it waits for something outside the model, such as a queue")


def _seconds_for_ranks() -> float:
    # The other ranks wait in their next collective, also while the incident is saved.
    return min(_MAX_SECONDS, (shortest_timeout() or math.inf) / 4)


def _has_stats(device: torch.device) -> bool:
    return device == CPU or hasattr(torch.get_device_module(device), "max_memory_allocated")


def _ceiling(device: torch.device) -> int:
    peak = _job_peak(device)
    if device != CPU:  # running out of device memory raises, and does not kill the process
        return max(int(peak * _PEAK_FACTOR), peak + _MIN_DEVICE_BYTES)
    available = _in_use(CPU) + psutil.virtual_memory().available
    hard_limit = min(available, limits.limits(None)["cgroup"] or math.inf)
    return int(min(peak * _PEAK_FACTOR, max(peak, 0.9 * hard_limit)))


def _job_peak(device: torch.device) -> int:
    peak = _peak(device)
    raised, before = _raised_peaks.get(device, (0, 0))
    return before if peak == raised else peak


def _peak(device: torch.device) -> int:
    if device != CPU:
        return int(torch.get_device_module(device).max_memory_allocated(device))
    # On Linux `ru_maxrss` also counts the program that ran before `exec`.
    with contextlib.suppress(OSError):
        if found := re.search(rb"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_bytes()):
            return int(found[1]) << 10
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    import resource

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak << 10


def _in_use(device: torch.device) -> int:
    return int(psutil.Process().memory_info().rss) if device == CPU else _allocated(device)


def _allocated(device: torch.device) -> int:
    if device != CPU:
        return int(torch.get_device_module(device).memory_allocated(device))
    # A child maps library pages again as it runs, which takes no new memory.
    memory = psutil.Process().memory_info()
    return int(memory.rss - getattr(memory, "shared", 0))


def _release_free_heap() -> None:
    """Return the step's freed activations to the system, so that a replay can use that memory."""
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(ctypes.c_size_t(0))
