"""Values that are gathered over some steps or an epoch, and then logged as one."""

import math
import numbers
from dataclasses import dataclass
from typing import Any, SupportsFloat

from tensorvitals.core.media.base import Data
from tensorvitals.core.media.histograms import Floats, HistogramAccumulator

EPOCH = 0  # as the length of an interval


class Average:
    """Logs one mean of all the values given under its name: each "step", "epoch", or so many steps.

    `weight`, such as the size of the batch, is how much this value counts.
    """

    def __init__(self, value: Any, *, over: int | str, weight: Any = 1) -> None:
        self.value = value
        self.over = over
        self.weight = weight


def steps_in(over: Any) -> int:
    if isinstance(over, str) and over in ("step", "epoch"):
        return 1 if over == "step" else EPOCH
    if isinstance(over, numbers.Integral) and not isinstance(over, bool) and int(over) > 0:
        return int(over)
    raise ValueError(f'over={over!r} must be "step", "epoch" or a number of steps')


@dataclass
class AverageTerm:
    """One value's part in an average."""

    value: SupportsFloat
    weight: SupportsFloat


@dataclass
class HistogramTerm:
    """One call's part in a histogram."""

    values: Floats
    bins: int | Floats


class _Mean:
    def __init__(self) -> None:
        self.total = 0.0
        self.weight = 0.0

    def add(self, term: AverageTerm) -> None:
        if weight := float(term.weight):  # the mean over an empty batch is NaN, and has none
            self.total += float(term.value) * weight
            self.weight += weight


@dataclass
class _OpenInterval:
    gathered: _Mean | HistogramAccumulator
    step: int  # the last that added to it
    ends_before: float  # the first step of the next interval


Result = tuple[int, str, float | Data]  # the step, the name, and a mean or a histogram


class Intervals:
    def __init__(self) -> None:
        self._open: dict[tuple[str, int, type], _OpenInterval] = {}
        self._done: list[Result] = []

    def add(self, name: str, step: int, length: int, part: AverageTerm | HistogramTerm) -> None:
        key = name, length, type(part)
        ends_before = math.inf if length == EPOCH else (step // length + 1) * length
        if key in self._open and self._open[key].ends_before != ends_before:
            self._finish(key)  # the user gives the steps, and has moved on
        if key not in self._open:
            gathered = _Mean() if isinstance(part, AverageTerm) else HistogramAccumulator(part.bins)
            self._open[key] = _OpenInterval(gathered, step, ends_before)
        interval = self._open[key]
        interval.step = max(interval.step, step)
        if isinstance(part, HistogramTerm) and isinstance(interval.gathered, HistogramAccumulator):
            interval.gathered.add(part.values)
        elif isinstance(part, AverageTerm) and isinstance(interval.gathered, _Mean):
            interval.gathered.add(part)

    def due(self, next_step: float, ends_epoch: bool = False) -> list[Result]:
        """Take out what is complete before `next_step`."""
        for key, interval in list(self._open.items()):
            if interval.ends_before <= next_step or (ends_epoch and key[1] == EPOCH):
                self._finish(key)
        done = self._done
        self._done = []
        return done

    def _finish(self, key: tuple[str, int, type]) -> None:
        interval = self._open.pop(key)
        if isinstance(gathered := interval.gathered, HistogramAccumulator):
            self._done.append((interval.step, key[0], gathered.to_data()))
        elif gathered.weight:
            self._done.append((interval.step, key[0], gathered.total / gathered.weight))
