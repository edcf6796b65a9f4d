"""Turns tensors into the open step's rows of statistics, and guards against internal errors."""

import traceback
from collections import defaultdict, deque
from collections.abc import Callable
from pathlib import Path
from time import perf_counter
from typing import Any, TypeVar

from torch import Tensor, nn

from tensorvitals.capture.backends import (
    AsyncBackend,
    Backend,
    Number,
    SyncBackend,
    TensorSummary,
    as_scale,
    for_ops,
    is_capturing,
)
from tensorvitals.capture.guard import reraise_if_users
from tensorvitals.capture.histograms import HistogramCollector
from tensorvitals.capture.protocols import Sink, TensorSaver
from tensorvitals.capture.step_cost import ProbeCost
from tensorvitals.core.records import SeriesKey
from tensorvitals.core.utils.console import warn
from tensorvitals.stats.accumulator import NOT_READ, new_accumulator
from tensorvitals.stats.dense import UnreadableError
from tensorvitals.stats.measure import measure_all
from tensorvitals.stats.moments import MomentsBatch
from tensorvitals.torch_internals import unobserved

T = TypeVar("T")
CheckTensor = Callable[[Tensor | TensorSummary, int], None]


_EARLY_HISTOGRAM_STEPS = {0, 1, 2, 4, 8, 16, 32, 64}
_HISTOGRAM_PERIOD = 128  # recorded steps


class Recorder:
    """Accumulates one row of statistics per series and step, and emits them when the step ends.

    On a CPU a tensor is measured at once. On a device reads are deferred (`is_deferred`): code that
    needs a result goes through `after_sync`, and runs after the step's one copy to the host.
    "Details" are histograms and per-unit activity, which only some steps take.
    """

    def __init__(self, sink: Sink) -> None:
        self.sink = sink
        self.backend: Backend = SyncBackend()
        self.is_deferred = False
        self.weights_are_offloaded = False  # on the host, with activations on a device
        # Whether a finite tensor needs only its row, so that the hooks may call the accumulator.
        self.adds_directly = False
        # The step whose rows are being accumulated. With deferred reads it lags `sink.step`.
        self.step = sink.step
        self.recorded_steps = 0
        self._unsent: bytes | None = None  # an ended step's rows, until the sink has them
        self.accumulator = new_accumulator()
        self.accumulator.turn(sink.step)
        self.details: HistogramCollector | None = None  # only in a step that takes them
        self.dumper: TensorSaver | None = None  # only in a step that is dumped
        self.scale: Number = 1.0  # the loss scale that gradients currently carry
        self.is_scaled = False
        self.seconds = 0.0  # spent in the hooks, besides `accumulator.seconds`
        self.hook_calls = 0  # of modules' and gradients' hooks, besides `accumulator.calls`
        self.freeing_seconds = 0.0  # of `seconds`, for memory that the training would have freed
        self.one_off_seconds: defaultdict[str, float] = defaultdict(float)  # of `seconds`, by kind
        self.probe_costs: dict[object, ProbeCost] = {}  # of the latest step of users' probes
        self.device_step_seconds = 0.0  # the budget's estimate of a bare step
        self.backward_trail: deque[str] = deque(maxlen=8)  # the layers last entered
        self.gap_reasons: dict[tuple[str, str | None], str] = {}  # by name and signal
        self._indices: dict[SeriesKey, int] = {}
        self._warned: set[str] = set()

    def defer(self, is_remote: Callable[[Tensor], bool], lags: bool) -> None:
        """Switch to deferred reads. With `lags`, each step is read while the next one runs."""
        self.backend = AsyncBackend(
            self.run_guarded, self._record_interrupted_read, is_remote, lags
        )
        self.is_deferred = True
        self.adds_directly = False
        if self.details is not None:
            self.details.backend = self.backend

    def after_sync(self, stage: Callable[..., object], *args: Any) -> None:
        """Run `stage`, guarded, once everything measured so far has been read."""
        if self.is_deferred:
            self.backend.after_sync(stage, *args)
            return
        try:  # as in `run_guarded`, without the timing: the calling hook is timed
            stage(*args)
        except BaseException as error:
            self.report_internal_error(error)

    def sync(self, everything: bool = False) -> None:
        """Read from the device, and run the stages that were waiting for that."""
        if isinstance(self.backend, AsyncBackend):
            self.run_guarded(self.backend.sync, everything)

    def histograms_are_due(self) -> bool:
        """Return whether the next recorded step to begin takes details."""
        steps = self.recorded_steps
        return steps in _EARLY_HISTOGRAM_STEPS or steps % _HISTOGRAM_PERIOD == 0

    def log(self, name: str, number: Number, is_urgent: bool = False) -> None:
        """Add a metric. The rules see an urgent one before the optimizer's update."""
        step = self.sink.step
        if self.is_deferred:
            schedule = self.backend.before_update if is_urgent else self.backend.after_sync
            schedule(lambda: self.sink.add_metric(step, name, float(number)))
        else:
            self.sink.add_metric(step, name, float(number))

    def is_capturing_graph(self) -> bool:
        return is_capturing()

    def read_logged(self, tensor: Tensor) -> Number:
        """Read a tensor of one value for `run.log`: on a device, with the rest of the step."""
        if isinstance(self.backend, AsyncBackend):  # no forward may follow
            self.run_guarded(self.backend.sync_if_overdue)
        is_plain = type(tensor) in (Tensor, nn.Parameter) and not tensor.is_meta
        try:
            return self.backend.number(tensor, keep=False) if is_plain else float(tensor.item())
        except BaseException as error:
            unobserved.restore_after(error)
            raise

    def series(self, name: str, signal: str, slot: int = 0, mode: str = "train") -> int:
        """Return the index of a series in `sink.series`, and add the series if it is new."""
        series = SeriesKey(name, signal, slot, mode)
        if series not in self._indices:
            self._indices[series] = len(self.sink.series)
            self.sink.series.append(series)
        return self._indices[series]

    def add(self, series: int, tensor: Tensor, scale: float = 1.0, training: bool = True) -> int:
        """Merge a tensor into its row at once, and return the flags of its non-finite values."""
        flags = self.accumulator.add(series, tensor, scale)
        if flags == NOT_READ:
            batch = measure_all((tensor,), scale)
            self.merge([series], batch)
            flags = batch.flags
        if self.details is not None and training:
            self.details.add_histogram(series, tensor, scale)
        if self.dumper is not None:
            self.run_guarded(self.dumper.save, series, tensor, scale)
        return flags

    def observe(
        self, series: int, tensor: Tensor, scale: Number, training: bool, check: CheckTensor | None
    ) -> None:
        """Like `add`, with either backend. `check` gets the tensor or its summary, and flags."""
        if not self.is_deferred:
            flags = self.add(series, tensor, as_scale(scale), training)
            if check is not None:
                check(tensor, flags)
            return
        self.backend.after_sync(
            self._merge_summary, series, self.backend.summarize_again(tensor), scale, check
        )
        if self.details is not None and training:
            self.details.add_histogram(series, tensor, scale)
        if self.dumper is not None:
            self.run_guarded(self.dumper.save, series, tensor, for_ops(scale))

    def merge(self, series: list[int], batch: MomentsBatch) -> None:
        self.accumulator.merge(series, batch.packed)
        for index, error in batch.failures.items():
            if series[index] >= 0:
                self._report_unreadable(self.sink.series[series[index]], error)

    def end_step(self, step: int) -> None:
        """Emit the step's records, once they have been read. This may be called twice."""
        self.dumper = None
        self.after_sync(self._emit_step, step, self.details)
        self.details = None
        if isinstance(self.backend, AsyncBackend):
            self.after_sync(self._emit_step, step, None)  # in case an interrupt drops the first
            self.run_guarded(self.backend.send_ended_step)

    def run_guarded(self, stage: Callable[..., T], *args: Any) -> T | None:
        """Run and time `stage`. On an internal error, warn and return None."""
        seconds = self.seconds
        started = perf_counter()
        try:
            return stage(*args)
        except BaseException as error:
            self.report_internal_error(error)
            return None
        finally:
            self.seconds = seconds + perf_counter() - started  # stages within it are counted once

    def report_internal_error(self, error: BaseException) -> None:
        """Warn once about an internal error. An exception of the user's is raised again."""
        unobserved.restore_after(error)
        reraise_if_users(error)
        if isinstance(self.backend, AsyncBackend) and self.backend.is_lost_reading(error):
            self._record_interrupted_read()
            return
        frame = traceback.extract_tb(error.__traceback__)[-1]
        reason = f"{type(error).__name__}: {error} (at {Path(frame.filename).name}:{frame.lineno})"
        self.gap_reasons.setdefault(("", None), f"watching failed in part with {reason}")
        self._warn_once(
            "failure",
            f"watching failed at step {self.sink.step} with {reason}. Training continues, and "
            "so does the rest of the recording.",
        )

    def _record_interrupted_read(self) -> None:
        self.sink.add_gap("stats", self.step, "reading them from the device was interrupted")

    def _emit_step(self, step: int, details: HistogramCollector | None) -> None:
        """Emit the step's rows and details. If that is interrupted, a second call finishes."""
        if self.step == step:
            self._unsent = self._unsent or self.accumulator.rows()
            self.accumulator.turn(step + 1)
            self.step = step + 1
            for record in details.records(step) if details is not None else ():
                self.run_guarded(self.sink.add_detail, record)
        if self._unsent is not None:
            self.run_guarded(self.sink.add_rows, self._unsent)
            self.run_guarded(self.sink.step_is_complete, step)
            self._unsent = None

    def _merge_summary(
        self, series: int, summary: TensorSummary, scale: Number, check: CheckTensor | None
    ) -> None:
        batch = summary.read()
        self.merge([series], batch if scale == 1.0 else batch.divided(as_scale(scale)))
        if check is not None:
            check(summary, batch.flags)

    def _report_unreadable(self, series: SeriesKey, error: Exception) -> None:
        reason = str(error) if isinstance(error, UnreadableError) else f"unreadable ({error})"
        self.gap_reasons[series.name, series.signal] = f"it is {reason}"
        self._warn_once(
            "unread",
            f"cannot read the {series.signal} of {series.name or 'the model'}: it is {reason}. "
            "Everything else is recorded, and the report lists all that is not.",
        )

    def _warn_once(self, topic: str, text: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            warn(text)
