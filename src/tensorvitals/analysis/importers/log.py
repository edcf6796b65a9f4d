"""The in-memory form that every log format is read into."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from tensorvitals.core.records import Epoch, Media
from tensorvitals.store.format.schemas import Column

MIN_UNIX_TIME = 1e8  # a smaller time is in seconds since the start of the run


class Points(NamedTuple):
    """Scalar values, as columns of equal length. `code` is an index into a list of names."""

    step: Column
    code: Column
    value: Column
    time: Column  # NaN where the file has none
    rank: Column

    def take(self, rows: Column) -> "Points":
        return Points(*(column[rows] for column in self))


def join_points(parts: Sequence[Points]) -> Points:
    nothing = Points(*(np.empty(0, kind) for kind in ("i8", "i4", "f8", "f8", "i4")))
    return Points(*map(np.concatenate, zip(nothing, *parts, strict=True)))


@dataclass
class Log:
    """The scalars, epochs, media and config of an imported log."""

    names: list[str]
    points: Points  # in the order written
    epochs: list[Epoch] = field(default_factory=list)
    media: list[Media] = field(default_factory=list)
    config: dict[str, Any] = field(default_factory=dict)
    # Names that were left out or may mislead, each with the reason.
    remarks: dict[str, str] = field(default_factory=dict)
    # If the log compares several runs, the names of each one's metrics.
    runs: dict[str, list[str]] = field(default_factory=dict)
    title: str | None = None  # the run's name in its tracker
    step_source: str | None = None  # for console output, what was taken for the step


def epochs_of(epochs: Column, steps: Column, first: int | None = None) -> list[Epoch]:
    """Return when each epoch ended, given the epoch at some steps.

    Whole numbers count from `first`, by default 0 if that occurs and else 1. Fractions say how
    many epochs are done.
    """
    known = (epochs >= 0) & (epochs < 1e6)
    order = np.argsort(steps[known], kind="stable")
    epochs = epochs[known][order]
    steps = steps[known][order]
    if (epochs % 1).any():
        numbers = np.arange(max(np.ceil(epochs.min()), 1), np.floor(epochs.max()) + 1)
        ends = np.interp(numbers, epochs, steps).round()
        return [Epoch(int(number), int(end)) for number, end in zip(numbers, ends, strict=True)]
    shift = int((epochs == 0).any()) if first is None else 1 - first
    last_steps = dict(zip((epochs.astype(np.int64) + shift).tolist(), steps.tolist(), strict=True))
    return [Epoch(number, step) for number, step in sorted(last_steps.items()) if number > 0]
