"""Accumulates values over some steps or an epoch, and then emits one result."""

import math
import numbers
from dataclasses import dataclass
from typing import Any, SupportsFloat

from tensorvitals.core.media.base import Data
from tensorvitals.core.media.histograms import Floats, HistogramAccumulator

EPOCH = 0  # as the length of an interval


class Average:
    """A value for `run.log` that is averaged over an interval, and logged once at its end.

    The mean is logged at the last step that added to it. Closing the run logs an unfinished
    interval.

    Args:
        value: A number, or a tensor or array with one element.
        over: "step", "epoch" or a number of steps: `over=100` averages steps 0 to 99, then 100 to
            199. An epoch ends at `run.end_epoch()`.
        weight: This value's weight in the mean, such as the batch size. A value with weight 0 is
            ignored.

    Example:
        ```python
        run.log(epoch_loss=vitals.Average(loss, over="epoch", weight=len(x)))
        ```
    """

    def __init__(self, value: Any, *, over: int | str, weight: Any = 1) -> None:
        self.value = value
        self.over = over
        self.weight = weight


def steps_in(over: Any) -> int:
    """Return the length in steps of the interval that `over` names, or `EPOCH`."""
    if isinstance(over, str) and over in ("step", "epoch"):
        return 1 if over == "step" else EPOCH
    if isinstance(over, numbers.Integral) and not isinstance(over, bool) and int(over) > 0:
        return int(over)
    raise ValueError(f'over={over!r} must be "step", "epoch" or a number of steps')


@dataclass
class AverageTerm:
    """One call's contribution to an average."""

    value: SupportsFloat
    weight: SupportsFloat


@dataclass
class HistogramTerm:
    """One call's contribution to a histogram."""

    values: Floats
    bins: int | Floats


class _Mean:
    """A running weighted mean."""

    def __init__(self) -> None:
        self.total = 0.0
        self.weight = 0.0

    def add(self, term: AverageTerm) -> None:
        if weight := float(term.weight):  # the mean over an empty batch is NaN, with weight 0
            self.total += float(term.value) * weight
            self.weight += weight


@dataclass
class _OpenInterval:
    """An interval that is still accumulating values."""

    accumulator: _Mean | HistogramAccumulator
    step: int  # the last step that added to it
    ends_before: float  # the first step of the next interval


Result = tuple[int, str, float | Data]  # the step, the name, and a mean or a histogram


class Intervals:
    """The open intervals of all names, and the results that are ready to be emitted."""

    def __init__(self) -> None:
        self._open: dict[tuple[str, int, type], _OpenInterval] = {}
        self._done: list[Result] = []

    def add(self, name: str, step: int, length: int, part: AverageTerm | HistogramTerm) -> None:
        key = name, length, type(part)
        ends_before = math.inf if length == EPOCH else (step // length + 1) * length
        if key in self._open and self._open[key].ends_before != ends_before:
            self._finish(key)  # an explicit `step=` has left the interval
        if key not in self._open:
            accumulator = (
                _Mean() if isinstance(part, AverageTerm) else HistogramAccumulator(part.bins)
            )
            self._open[key] = _OpenInterval(accumulator, step, ends_before)
        interval = self._open[key]
        interval.step = max(interval.step, step)
        if isinstance(part, HistogramTerm) and isinstance(
            interval.accumulator, HistogramAccumulator
        ):
            interval.accumulator.add(part.values)
        elif isinstance(part, AverageTerm) and isinstance(interval.accumulator, _Mean):
            interval.accumulator.add(part)

    def due(self, next_step: float, ends_epoch: bool = False) -> list[Result]:
        """Remove and return the results of the intervals that end before `next_step`."""
        for key, interval in list(self._open.items()):
            if interval.ends_before <= next_step or (ends_epoch and key[1] == EPOCH):
                self._finish(key)
        done = self._done
        self._done = []
        return done

    def _finish(self, key: tuple[str, int, type]) -> None:
        interval = self._open.pop(key)
        if isinstance(accumulator := interval.accumulator, HistogramAccumulator):
            self._done.append((interval.step, key[0], accumulator.to_data()))
        elif accumulator.weight:
            self._done.append((interval.step, key[0], accumulator.total / accumulator.weight))
