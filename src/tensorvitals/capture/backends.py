"""Measures tensors either at once, or on their device with one read at the end of the step.

Both backends return readings: functions that give the result. A reading may be called only in a
"stage", which is a function passed to `after_sync`. Stages run in order, so the code that checks
results is the same on a CPU and a GPU.
"""

import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tensorvitals.core.interrupts import is_interrupt
from tensorvitals.stats.dense import array_dtype
from tensorvitals.stats.device import DeviceReader, PendingTransfer
from tensorvitals.stats.device.transfer import NotArrivedError
from tensorvitals.stats.measure import histogram, measure_all, measure_elements
from tensorvitals.stats.moments import MomentsBatch
from tensorvitals.stats.units import unit_sums
from tensorvitals.stats.updates import UpdateMeter
from tensorvitals.torch_internals import unobserved, version_of

T = TypeVar("T")
DeferredResult = Callable[[], T]
Tensors = tuple[Tensor | None, ...]
Stage = Callable[..., object]

# Limits for a step that does not end: a long validation pass, or an optimizer that is not seen.
_MAX_WAITING = 20_000
_MAX_SECONDS = 10.0
_HAS_CUDA = torch.backends.cuda.is_built()


@dataclass(eq=False, slots=True)
class TensorSummary:
    """The statistics of a tensor that may be freed or overwritten before it is checked."""

    read: DeferredResult[MomentsBatch]
    requires_grad: bool
    source: object = field(default_factory=object)  # shared by all summaries of one tensor


@dataclass(slots=True)
class OnDevice:
    """A scalar on a device. `float()` works on it once it has been copied to the host."""

    tensor: Tensor | None  # only if it was kept, for `for_ops`
    read: DeferredResult[float]

    def __float__(self) -> float:
        return self.read()


Number = float | OnDevice


def is_remote(tensor: Tensor) -> bool:
    """Return whether reading the tensor means waiting for a device."""
    return not (tensor.is_cpu or tensor.is_meta)


def is_capturing() -> bool:
    """Return whether the user is capturing a CUDA graph, which must not include statistics."""
    return _HAS_CUDA and torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def for_ops(number: Number) -> Tensor | float:
    if not isinstance(number, OnDevice):
        return number
    assert number.tensor is not None
    return number.tensor


def as_scale(number: Number) -> float:
    """Return a loss scale to divide by: 1 if the scale has collapsed to zero."""
    return float(number) or 1.0


class SyncBackend:
    """Measures tensors at once, and runs stages at once. Used on a CPU."""

    is_deferred = False
    lags = False

    def __init__(self) -> None:
        self._meter = UpdateMeter()

    def after_sync(self, stage: Stage, *args: Any) -> None:
        stage(*args)

    before_update = after_sync

    def measure(self, tensors: Tensors, scale: Number = 1.0) -> DeferredResult[MomentsBatch]:
        return _ready(measure_all(tensors, as_scale(scale)))

    def summarize(self, tensor: Tensor) -> TensorSummary:
        return TensorSummary(self.measure((tensor,)), tensor.requires_grad)

    summarize_again = summarize

    def measure_elements(self, vector: Tensor) -> DeferredResult[MomentsBatch]:
        return _ready(measure_elements(vector))

    def histogram(self, tensor: Tensor, scale: Number) -> DeferredResult[NDArray[np.int64]]:
        return _ready(histogram(tensor, as_scale(scale)))

    def unit_sums(self, tensor: Tensor, axis: int) -> DeferredResult[NDArray[np.float64]]:
        return _ready(unit_sums(tensor, axis))

    def number(self, value: Tensor | float, keep: bool = True) -> Number:
        return float(value.item() if isinstance(value, Tensor) else value)

    def array(self, tensor: Tensor) -> DeferredResult[NDArray[Any]]:
        """Copy a small tensor, as bool, int64 or float32."""
        with unobserved():
            return _ready(tensor.detach().to("cpu", array_dtype(tensor), copy=True).numpy())

    def sample(self, weights: Tensors) -> None:
        self._meter.before(weights)

    def changes(self, weights: Tensors) -> DeferredResult[MomentsBatch]:
        return _ready(self._meter.after(weights))

    def measure_samples(self, tensors: Tensors) -> DeferredResult[MomentsBatch]:
        return _ready(self._meter.measure_samples(tensors))


@dataclass(slots=True)
class _WaitingStages:
    """The readings on their way to the host, and the stages that wait for them."""

    stages: deque[tuple[Stage, tuple[Any, ...]]]
    urgent: list[list[tuple[Stage, tuple[Any, ...]]]]  # each has one of them, until it has run
    is_host_finite: bool  # whatever was measured at once
    pending: PendingTransfer | None = None  # None if the transfer was interrupted

    def has_arrived(self) -> bool:
        return self.pending is None or self.pending.has_arrived()


class AsyncBackend:
    """Queues measurements on the device, and runs the waiting stages after one copy to the host.

    With `lags`, a step is read when the next one ends, so the host never waits for the device.
    Tensors that fail `is_remote`, such as offloaded weights, are measured at once.
    """

    is_deferred = True

    def __init__(
        self,
        run_guarded: Stage,
        record_gap: Callable[[], None],
        is_remote: Callable[[Tensor], bool],
        lags: bool,
    ) -> None:
        self.lags = lags
        self._is_remote = is_remote
        self._host = SyncBackend()
        self._sampler: SyncBackend | DeviceReader = self._host  # the one that holds the samples
        self._run_guarded = run_guarded
        self._record_gap = record_gap
        self._device = DeviceReader()
        self._stages: deque[tuple[Stage, tuple[Any, ...]]] = deque()
        self._urgent: list[list[tuple[Stage, tuple[Any, ...]]]] = []
        self._is_host_finite = True
        self._sent: deque[_WaitingStages] = deque()
        self._sent_at = time.monotonic()
        self._summaries: dict[int, tuple[weakref.ref[Tensor], int, TensorSummary]] = {}
        self._lock = threading.RLock()  # any thread may flush

    def after_sync(self, stage: Stage, *args: Any) -> None:
        self._stages.append((stage, args))

    def before_update(self, stage: Stage, *args: Any) -> None:
        """Like `after_sync`, for a stage that `check_finite` must run ahead of the others."""
        once = [(stage, args)]
        self._stages.append((_run_once, (once,)))
        self._urgent.append(once)

    def measure(self, tensors: Tensors, scale: Number = 1.0) -> DeferredResult[MomentsBatch]:
        measure = self._device.moments if self._has_remote(tensors) else self._measure_on_host
        return _divided(measure(tensors), scale)

    def reads_with_ops(self) -> bool:
        return self._device.reads_with_ops()

    def norms(self, tensors: Tensors, scale: Number) -> DeferredResult[MomentsBatch]:
        return _divided(self._device.norms(tensors), scale)

    def summarize(self, tensor: Tensor) -> TensorSummary:
        """Summarize a tensor, with a cache: one module's output is the next one's input."""
        return self._cached_summary(tensor) or self.summarize_again(tensor)

    def summarize_again(self, tensor: Tensor) -> TensorSummary:
        """Bypass the cache, as a row must: a write through `.data` does not change the version."""
        measure = self._device.moments if self._is_remote(tensor) else self._measure_on_host
        summary = TensorSummary(measure((tensor,)), tensor.requires_grad)
        if (known := self._cached_summary(tensor)) is not None:
            summary.source = known.source
        if not tensor.is_inference():  # an inference tensor has no version counter
            self._summaries[id(tensor)] = weakref.ref(tensor), version_of(tensor), summary
        return summary

    def clear_summaries(self) -> None:
        """Clear the cache: between calls, a loader may refill a tensor without torch knowing."""
        self._summaries.clear()

    def measure_elements(self, vector: Tensor) -> DeferredResult[MomentsBatch]:
        return self._device.elements(vector)

    def histogram(self, tensor: Tensor, scale: Number) -> DeferredResult[NDArray[np.int64]]:
        if self._is_remote(tensor) or isinstance(scale, OnDevice):
            return self._device.histogram(tensor, for_ops(scale))
        return self._host.histogram(tensor, scale)

    def unit_sums(self, tensor: Tensor, axis: int) -> DeferredResult[NDArray[np.float64]]:
        return (self._device if self._is_remote(tensor) else self._host).unit_sums(tensor, axis)

    def number(self, value: Tensor | float, keep: bool = True) -> Number:
        if not isinstance(value, Tensor):
            return float(value)
        if not keep:
            return OnDevice(None, self._device.number(value))
        with unobserved():
            kept = value.detach().clone()  # a scaler changes its scale in place
        return OnDevice(kept, self._device.number(kept))

    def array(self, tensor: Tensor) -> DeferredResult[NDArray[Any]]:
        return self._device.array(tensor)

    def sample(self, weights: Tensors) -> None:
        self._sampler = self._device if self._has_remote(weights) else self._host
        self._sampler.sample(weights)

    def changes(self, weights: Tensors) -> DeferredResult[MomentsBatch]:
        return self._sampler.changes(weights)

    def measure_samples(self, tensors: Tensors) -> DeferredResult[MomentsBatch]:
        return (self._device if self._has_remote(tensors) else self._host).measure_samples(tensors)

    def sync(self, everything: bool = False) -> None:
        """Start the copy to the host, and wait for it or, with `lags`, for the previous one.

        The stages of earlier copies run before the wait, while the device still has work.
        """
        with self._lock:
            self.start_sync()
            self.finish_sync(everything)

    def start_sync(self) -> None:
        with self._lock:
            self._send()
            self.receive_earlier()

    def receive_earlier(self) -> None:
        """Run the stages of the copies that have arrived, except for the latest."""
        with self._lock:
            while len(self._sent) > 1 and self._sent[0].has_arrived():
                self._receive()

    def check_finite(self) -> bool:
        """Wait for the latest copy. If all is finite, run only its urgent stages, and return True.

        It returns False at once if that cannot be told. Either way, `finish_sync` runs the rest.
        """
        with self._lock:
            if len(self._sent) != 1:
                return False
            transfer = self._sent[0]
            if not (transfer.is_host_finite and transfer.pending and transfer.pending.is_finite()):
                return False
            for once in transfer.urgent:
                _run_once(once)
            return True

    def finish_sync(self, everything: bool = False) -> None:
        with self._lock:
            last = self._sent[-1].pending if self._sent else None
            if (everything or not self.lags) and last is not None and not last.was_waited_for:
                last.wait()  # and so for the older copies on its streams
            while len(self._sent) > (self.lags and not everything):
                self._receive()

    def send_ended_step(self) -> None:
        """Start the copy of a step's last readings, so that `sync` can judge it before it waits."""
        if not (self.lags or self._sent):
            with self._lock:
                self._send()

    def sync_if_overdue(self) -> None:
        """If no sync has happened for long, start one, without waiting for the device."""
        is_old = time.monotonic() - self._sent_at > _MAX_SECONDS
        # Querying an event would invalidate the user's capture.
        if (is_old or len(self._stages) > _MAX_WAITING) and not is_capturing():
            self.sync_without_waiting()

    def sync_without_waiting(self) -> None:
        """Start the copy to the host, and run the stages of the copies that have arrived."""
        with self._lock:
            self._send()
            while self._sent and self._sent[0].has_arrived():
                self._receive()

    def is_lost_reading(self, error: BaseException) -> bool:
        """Return whether a stage raised `error` because its copy to the host was cut short."""
        is_cut_short = bool(self._sent) and self._sent[0].pending is None
        return is_cut_short and isinstance(error, NotArrivedError)

    def _measure_on_host(self, tensors: Tensors) -> DeferredResult[MomentsBatch]:
        read = self._host.measure(tensors)
        self._is_host_finite &= not read().flags
        return read

    def _has_remote(self, tensors: Tensors) -> bool:
        return any(self._is_remote(tensor) for tensor in tensors if tensor is not None)

    def _cached_summary(self, tensor: Tensor) -> TensorSummary | None:
        known = self._summaries.get(id(tensor))
        if known and known[0]() is tensor and known[1] == version_of(tensor):
            return known[2]
        return None

    def _send(self) -> None:
        # The stages are taken first, so that one added by another thread never misses its data.
        transfer = _WaitingStages(self._stages, self._urgent, self._is_host_finite)
        self._sent.append(transfer)
        self._stages = deque()
        self._urgent = []
        self._is_host_finite = True
        self._sent_at = time.monotonic()
        self._summaries.clear()
        try:
            transfer.pending = self._device.send()
        except BaseException:
            self._device = DeviceReader()  # stale buffers would corrupt later readings
            raise

    def _receive(self) -> None:
        """Run the stages of the oldest transfer. After an interrupt, the next call resumes."""
        transfer = self._sent[0]
        if transfer.pending is not None and not transfer.has_arrived():
            transfer.pending.wait()
        try:
            while transfer.stages:
                stage, args = transfer.stages.popleft()
                self._run_guarded(stage, *args)
        except BaseException as error:
            if is_interrupt(error):  # the stage is not run again, since it might count twice
                self._record_gap()
            raise
        if self._sent and self._sent[0] is transfer:  # a signal handler may have flushed
            self._sent.popleft()


Backend = SyncBackend | AsyncBackend


def _run_once(once: list[tuple[Stage, tuple[Any, ...]]]) -> None:
    while once:
        stage, args = once.pop()
        stage(*args)


def _divided(read: DeferredResult[MomentsBatch], scale: Number) -> DeferredResult[MomentsBatch]:
    return read if scale == 1.0 else lambda: read().divided(as_scale(scale))


def _ready(value: T) -> DeferredResult[T]:
    return lambda: value
