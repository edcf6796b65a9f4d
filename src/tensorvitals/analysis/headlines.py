"""Summarizes the metrics that the report shows beside the loss."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tensorvitals.analysis.losses import Points, read_points
from tensorvitals.analysis.rank_merging import grad_norms
from tensorvitals.core import metric_roles
from tensorvitals.core.records import GRAD_NORM, LEARNING_RATE
from tensorvitals.store import RunSource
from tensorvitals.store.format import schemas
from tensorvitals.store.read.step_set import ALL_STEPS

_MAX_RATES = 2


@dataclass(frozen=True)
class Headline:
    """The summary of one metric, as a mean over the ranks that log it."""

    role: str  # "reward", "validation", "learning_rate" or "grad_norm"
    name: str
    first: float
    last: float
    median: float  # this and the next are of the finite values, and NaN if there are none
    peak: float  # the highest value or, of a validation metric such as an error, the lowest
    peak_step: int | None

    def facts(self) -> list[tuple[str, float, int | None]]:
        """Return what to show: labels, each with a value and perhaps its step."""
        first = "first", self.first, None
        last = "last", self.last, None
        if self.first == self.last == self.median == self.peak:
            return [("", self.last, None)]
        if self.role == "grad_norm":
            return [("median", self.median, None), ("peak", self.peak, self.peak_step), last]
        label = "peak" if self.role == "learning_rate" else "best"
        return [first, (label, self.peak, self.peak_step), last]


def summarize_headlines(reader: RunSource) -> list[Headline]:
    """Return the reward, the validation metric, the learning rates and the gradient norm."""
    points = read_points(reader, ALL_STEPS, _may_be_headline, lambda names: list(_roles(names)))
    if (whole := grad_norms(reader)).num_rows:  # of sharded weights
        steps, at = np.unique(schemas.to_numpy(whole["step"]), return_index=True)
        points[GRAD_NORM] = Points(steps, schemas.to_numpy(whole["value"])[at])
    return [_summarize(role, name, points[name]) for name, role in _roles(list(points)).items()]


def _may_be_headline(name: str) -> bool:
    return (
        metric_roles.is_learning_rate(name)
        or metric_roles.direction(name) is not None
        or metric_roles.gradient_norm([name]) is not None
        or metric_roles.is_of_pairs(name)  # then a "reward" is a reward model's output
    )


def _roles(names: Sequence[str]) -> dict[str, str]:
    """Return the role of each chosen name, in the order in which they are shown."""
    validation = metric_roles.validation_metric(names)
    # Of several optimizers, the first group of each.
    rates = sorted(n for n in names if n.startswith(f"{LEARNING_RATE}/") and n.endswith(".0"))
    logged_rate = None if rates else metric_roles.learning_rate(names)
    chosen = [
        (metric_roles.reward(names), "reward"),
        (validation.name if validation else None, "validation"),
        *((name, "learning_rate") for name in (*rates[:_MAX_RATES], logged_rate)),
        (metric_roles.gradient_norm(names), "grad_norm"),
    ]
    return {name: role for name, role in chosen if name is not None}


def _summarize(role: str, name: str, points: Points) -> Headline:
    values = points.values()
    finite = np.flatnonzero(np.isfinite(values))
    ends = float(values[0]), float(values[-1])
    if not len(finite):
        return Headline(role, name, *ends, math.nan, math.nan, None)
    sign = (metric_roles.direction(name) or 1) if role == "validation" else 1
    peak = finite[np.argmax(sign * values[finite])]
    median = float(np.median(values[finite]))
    return Headline(role, name, *ends, median, float(values[peak]), int(points.steps[peak]))
