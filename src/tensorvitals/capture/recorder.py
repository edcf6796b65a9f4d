"""Turns tensors into the open step's rows and details, and keeps what it could not read."""

import traceback
from collections.abc import Callable
from pathlib import Path
from time import perf_counter
from typing import Any

from torch import Tensor

from tensorvitals.capture.details import Details
from tensorvitals.capture.sink import Sink
from tensorvitals.console import warn
from tensorvitals.records import Series
from tensorvitals.stats.dense import UnreadableError
from tensorvitals.stats.ledger import NOT_READ, new_ledger
from tensorvitals.stats.measure import measure_all
from tensorvitals.stats.moments import Batch


class Recorder:
    def __init__(self, sink: Sink) -> None:
        self.sink = sink
        self.ledger = new_ledger()
        self.ledger.turn(sink.step)
        self.details: Details | None = None  # only in a step that takes them
        self.scale = 1.0  # the loss scale that gradients carry just now
        self.is_scaled = False
        self.seconds = 0.0  # spent in our hooks
        self.unread: dict[tuple[str, str | None], str] = {}
        self._indices: dict[Series, int] = {}
        self._warned: set[str] = set()

    def series(self, name: str, signal: str, slot: int = 0, mode: str = "train") -> int:
        series = Series(name, signal, slot, mode)
        if series not in self._indices:
            self._indices[series] = len(self.sink.series)
            self.sink.series.append(series)
        return self._indices[series]

    def add(self, series: int, tensor: Tensor, scale: float = 1.0, training: bool = True) -> int:
        """Merge a tensor into its row, and return the flags of its non-finite values."""
        flags = self.ledger.add(series, tensor, scale, training)
        if flags == NOT_READ:
            batch = measure_all((tensor,), scale)
            self.merge([series], batch)
            if batch.failures:
                return 0
            flags = batch.flags
        if self.details is not None and training:
            self.details.add_histogram(series, tensor, scale)
        return flags

    def merge(self, series: list[int], batch: Batch) -> None:
        self.ledger.merge(series, batch.packed)
        for index, error in batch.failures.items():
            if series[index] >= 0:
                self._note_unread(self.sink.series[series[index]], error)

    def hand_over(self) -> None:
        """Send off the step's rows and details."""
        step = self.sink.step
        if self.details is not None:
            for record in self.details.records(step):
                self.sink.add_detail(record)
            self.details = None
        self.sink.add_rows(self.ledger.turn(step + 1))

    def attempt(self, stage: Callable[..., object], *args: Any) -> None:
        """Run and time one stage of our work. Its failure costs a warning."""
        seconds, started = self.seconds, perf_counter()
        try:
            stage(*args)
        except Exception as error:
            self.survive(error)
        self.seconds = seconds + perf_counter() - started  # stages within it are counted once

    def survive(self, error: Exception) -> None:
        """Report a failure of our own, once, in place of raising it into the training."""
        frame = traceback.extract_tb(error.__traceback__)[-1]
        reason = f"{type(error).__name__}: {error} (at {Path(frame.filename).name}:{frame.lineno})"
        self.unread.setdefault(("", None), f"watching failed in part with {reason}")
        self._warn_once(
            "failure",
            f"watching failed at step {self.sink.step} with {reason}. Training continues, and "
            "so does the rest of the recording.",
        )

    def _note_unread(self, series: Series, error: Exception) -> None:
        reason = str(error) if isinstance(error, UnreadableError) else f"unreadable ({error})"
        self.unread[series.name, series.signal] = f"it is {reason}"
        self._warn_once(
            "unread",
            f"cannot read the {series.signal} of {series.name or 'the model'}: it is {reason}. "
            "Everything else is recorded, and the report lists all that is not.",
        )

    def _warn_once(self, topic: str, text: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            warn(text)
