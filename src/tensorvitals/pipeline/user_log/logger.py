"""Passes what the user logs to the record dispatcher."""

import math
import time
from collections import deque
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Protocol, SupportsFloat

from tensorvitals.core.records import Epoch, Media, MetricsRecord
from tensorvitals.core.secrets.redact import redact_name
from tensorvitals.core.utils.console import warn
from tensorvitals.pipeline.dispatcher import RecordDispatcher
from tensorvitals.pipeline.user_log.entries import (
    LogEntry,
    PlainNumbers,
    classify_values,
    plain_numbers,
)
from tensorvitals.pipeline.user_log.intervals import Intervals
from tensorvitals.store import RunReader
from tensorvitals.store.format import schemas

if TYPE_CHECKING:
    from tensorvitals.pipeline.user_log.samples import SampleLogger


class TensorReader(Protocol):
    """Reads logged tensors for a watched model, which on a GPU happens once a step.

    With a watched model, the steps come from the model's hooks and not from `log` calls.
    """

    is_deferred: bool

    def is_capturing_graph(self) -> bool: ...
    def read_logged(self, tensor: Any) -> SupportsFloat: ...
    def after_sync(self, stage: Callable[..., object], *args: Any) -> None: ...


class UserLogger:
    """Implements a run's `log`, `end_epoch` and `history`."""

    def __init__(self, dispatcher: RecordDispatcher) -> None:
        self._dispatcher = dispatcher
        self._intervals = Intervals()
        self._calls: deque[
            tuple[LogEntry | PlainNumbers, int | None, float, TensorReader | None]
        ] = deque()
        self._is_busy = False
        self._is_closed = False
        self._has_intervals = False
        self._samples: SampleLogger | None = None
        self.epoch = dispatcher.writer.first_epoch
        dispatcher.before_step_ends = self._emit_due

    def log(self, given: Mapping[Any, Any], step: int | None, capture: TensorReader | None) -> None:
        now = time.time()
        is_deferred = capture is not None and capture.is_deferred
        if is_deferred and capture is not None and capture.is_capturing_graph():
            warn(
                "nothing is logged inside the capture of a CUDA graph, where no value is computed. "
                "Call log after each replay."
            )
            return
        read = _item if capture is None else capture.read_logged
        entry = (None if is_deferred else plain_numbers(given, read)) or classify_values(
            given, read
        )
        with self._dispatcher.lock:
            if self._is_closed:
                warn(f"the run was closed while {', '.join(map(repr, given))} was being logged.")
                return
            # A signal handler can log in the middle of a call. Its entry is then queued.
            self._calls.append((entry, step, now, capture))
            if not self._is_busy:
                try:
                    self._is_busy = True
                    while self._calls:
                        self._process_call(*self._calls.popleft())
                    self._is_busy = False
                except BaseException:  # a `finally` could itself be interrupted
                    self._is_busy = False
                    raise

    @property
    def samples(self) -> "SampleLogger":
        from tensorvitals.pipeline.user_log.samples import SampleLogger

        with self._dispatcher.lock:
            self._samples = self._samples or SampleLogger(self._dispatcher)
        return self._samples

    def end_epoch(self, capture: TensorReader | None) -> None:
        with self._dispatcher.lock:
            self.epoch += 1
            epoch = Epoch(self.epoch, self._dispatcher.step)
            if capture is not None and capture.is_deferred:
                capture.after_sync(self._end_epoch, epoch)
            else:
                self._end_epoch(epoch)

    def history(self, name: str) -> list[tuple[int, float]]:
        name = redact_name(name)

        def is_named(rows: Any) -> Any:
            names = rows["name"].dictionary.to_pylist()
            return schemas.to_numpy(rows["name"]) == (names.index(name) if name in names else -1)

        writer = self._dispatcher.writer
        writer.flush()
        rows = RunReader(writer.path).rows("metrics", ranks=[self._dispatcher.rank], keep=is_named)
        steps, values = (schemas.to_numpy(rows[column]).tolist() for column in ("step", "value"))
        return list(zip(steps, values, strict=True))

    def _process_call(
        self,
        entry: LogEntry | PlainNumbers,
        step: int | None,
        now: float,
        capture: TensorReader | None,
    ) -> None:
        dispatcher = self._dispatcher
        if capture is None:
            step = dispatcher.step_for_logging(step)
        elif step is None:
            step = dispatcher.step
        if isinstance(entry, LogEntry):
            self._emit(entry, step, now, capture if capture and capture.is_deferred else None)
        else:
            dispatcher.add_metrics(MetricsRecord(step, now, *entry))
        if capture is None:
            dispatcher.judge_logged_losses()

    def _emit(self, entry: LogEntry, step: int, now: float, waits_for: TensorReader | None) -> None:
        for name, kind, data in entry.media:
            self._dispatcher.add_media(Media(step, now, name, kind, data, self._dispatcher.rank))
        if waits_for is None:
            self._emit_numbers(entry, step, now)
            return
        # A finite float is emitted at once. A NaN waits for the layer statistics, which explain it.
        at_once = LogEntry()
        later = LogEntry(parts=entry.parts)
        for name, number in entry.numbers:
            is_plain = isinstance(number, float) and math.isfinite(number)
            (at_once if is_plain else later).numbers.append((name, number))
        self._emit_numbers(at_once, step, now)
        if later.numbers or later.parts:
            waits_for.after_sync(self._emit_numbers, later, step, now)

    def _emit_numbers(self, entry: LogEntry, step: int, now: float) -> None:
        with self._dispatcher.lock:
            if entry.numbers:
                names, numbers = zip(*entry.numbers, strict=True)
                self._dispatcher.add_metrics(
                    MetricsRecord(step, now, names, tuple(map(float, numbers)))
                )
            for name, length, part in entry.parts:
                self._intervals.add(name, step, length, part)
                self._has_intervals = True

    def _end_epoch(self, epoch: Epoch) -> None:
        with self._dispatcher.lock:
            self._emit_due(epoch.step, ends_epoch=True)
            self._dispatcher.add_epoch(epoch)

    def _emit_due(self, next_step: float, ends_epoch: bool = False) -> None:
        if next_step == math.inf:
            self._is_closed = True
            self._samples = None  # frees the retained rows, which may be large
        if not self._has_intervals:
            return
        dispatcher = self._dispatcher
        now = time.time()
        for step, name, result in self._intervals.due(next_step, ends_epoch):
            if isinstance(result, float):
                dispatcher.add_metrics(MetricsRecord(step, now, (name,), (result,)))
            else:
                dispatcher.add_media(Media(step, now, name, "histogram", result, dispatcher.rank))


def _item(tensor: Any) -> float:
    return float(tensor.item())
