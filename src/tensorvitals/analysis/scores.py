"""Reduces each metric of a run to the few values by which the runs of a sweep are ranked."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tensorvitals.analysis.losses import Points, losses_named_by_split, read_points
from tensorvitals.analysis.progress import request_of
from tensorvitals.core.metric_roles import Signed, training_losses
from tensorvitals.core.progress import choose_measure
from tensorvitals.core.records import SYSTEM
from tensorvitals.store import RunSource
from tensorvitals.store.read.step_set import ALL_STEPS

_MAX_RECENT = 100  # values


class Extreme(NamedTuple):
    """A metric's value, and its step. The value is NaN if none was finite."""

    value: float
    step: int


class Score(NamedTuple):
    """A metric's last value, and its finite extremes, as means over the ranks that log it.

    `recent` is the mean of the last tenth of its values, with the first step of those.
    """

    last: Extreme
    recent: Extreme
    lowest: Extreme
    highest: Extreme


@dataclass(frozen=True)
class RunScores:
    """The score of each metric, and the metric that measures the run's progress."""

    by_metric: dict[str, Score]
    measure: Signed | None
    is_training_loss: bool  # the measure is, for lack of a validation metric or a reward


def scores_of(reader: RunSource) -> RunScores:
    points = read_points(reader, ALL_STEPS, lambda name: not name.startswith(SYSTEM), list)
    names = tuple(points)
    chosen = choose_measure(request_of(reader), names, ())
    measure = Signed(chosen.metric, chosen.sign) if chosen.metric else None
    losses = [] if chosen.is_given else list(training_losses(names))
    if measure is None and (by_split := losses_named_by_split(reader)):
        measure = Signed(by_split.get("validation_loss", by_split["loss"]), -1)
        losses = [by_split["loss"]]
    by_metric = {name: _score(own) for name, own in points.items()}
    return RunScores(by_metric, measure, measure is not None and measure.name in losses)


def _score(points: Points) -> Score:
    values = points.values()
    last = Extreme(float(values[-1]), int(points.steps[-1]))
    count = min(max(len(values) // 10, 1), _MAX_RECENT)
    recent = Extreme(sum(values[-count:].tolist()) / count, int(points.steps[-count]))
    if not len(finite := np.flatnonzero(np.isfinite(values))):
        missing = Extreme(math.nan, last.step)
        return Score(last, recent, missing, missing)
    ends = finite[values[finite].argmin()], finite[values[finite].argmax()]
    lowest, highest = (Extreme(float(values[at]), int(points.steps[at])) for at in ends)
    return Score(last, recent, lowest, highest)
