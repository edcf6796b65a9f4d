"""Identifies and summarizes a run's training and validation loss."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tensorvitals.analysis.progress import metric_counts
from tensorvitals.analysis.selection import where_label
from tensorvitals.core.metric_roles import (
    is_loss,
    is_objective,
    is_total_loss,
    is_validation,
    training_losses,
    validation_losses,
    words_of,
)
from tensorvitals.core.records import OBJECTIVE_PART
from tensorvitals.store import RunSource
from tensorvitals.store.format import schemas
from tensorvitals.store.format.schemas import Column
from tensorvitals.store.read.step_set import ALL_STEPS, StepSet

CURVE_POINTS = 40
_CHUNKS_TO_SEARCH = 4
_MAX_OBJECTIVES = 3


@dataclass(frozen=True)
class Loss:
    """The summary of one loss metric."""

    name: str
    first: float
    best: float  # the lowest finite value; NaN if there is none
    best_step: int | None
    last: float
    nonfinite: int  # how many values are NaN or Inf
    curve: list[float]  # means over equal chunks of the run; NaN if a chunk has a NaN or Inf
    module: str | None = None  # that it trains, if several optimizers each have their own loss


def summarize_losses(reader: RunSource) -> list[Loss]:
    """Return the training losses and the validation loss, as means over the ranks that log them."""
    losses = _losses(reader, ALL_STEPS)
    if sum(is_objective(loss.name) for loss in losses) < 2:
        return losses
    facts = reader.events("fact", reader.ranks()[:1])
    parts = {f["data"]["name"]: f["data"]["module"] for f in facts if f["kind"] == OBJECTIVE_PART}
    return [replace(loss, module=parts.get(loss.name) or None) for loss in losses]


def last_training_loss(reader: RunSource) -> float | None:
    """Return the last training loss. Only the run's end is read, so that listing stays fast."""
    for rank in reader.ranks()[:1]:
        for chunk in reader.step_chunks(rank, of=("metrics",))[::-1][:_CHUNKS_TO_SEARCH]:
            for loss in _losses(reader, StepSet.between(chunk[0], chunk[-1])):
                if not is_validation(loss.name):
                    return loss.last
    return None


class Points:
    """One rank's values as they were logged, or the mean of several ranks' at each step."""

    def __init__(self, steps: Column, values: Column) -> None:
        self.steps = steps
        self._sums = values
        self._counts: Column = np.ones(len(steps))

    def add_rank(self, steps: Column, values: Column) -> None:
        self.steps, at = np.unique(np.concatenate([self.steps, steps]), return_inverse=True)
        self._sums = np.bincount(at, np.concatenate([self._sums, values]))
        self._counts = np.bincount(at, np.concatenate([self._counts, np.ones(len(steps))]))

    def values(self) -> Column:
        return self._sums / self._counts


def read_points(
    reader: RunSource,
    steps: StepSet,
    is_candidate: Callable[[str], bool],
    choose: Callable[[Sequence[str]], list[str]],
) -> dict[str, Points]:
    """Return the metrics that `choose` picks on any rank, reading one rank's rows at a time."""
    found: dict[str, Points] = {}
    for rank in reader.ranks():
        rows = reader.rows(
            "metrics", steps, [rank], lambda rows: where_label(rows["name"], is_candidate)
        )
        codes, step, value = (schemas.to_numpy(rows[name]) for name in ("name", "step", "value"))
        names = rows["name"].dictionary.to_pylist()
        code_of = {names[code]: code for code in np.flatnonzero(np.bincount(codes))}
        for name in choose(list(code_of)):
            own = step[codes == code_of[name]], value[codes == code_of[name]]
            if is_objective(name):  # a step's loss is the mean of its micro-batches'
                unique, at = np.unique(own[0], return_inverse=True)
                own = unique, np.bincount(at, own[1]) / np.bincount(at)
            if name in found:
                found[name].add_rank(*own)
            else:
                found[name] = Points(*own)
    return found


def losses_named_by_split(reader: RunSource) -> dict[str, str]:
    """Return the losses of a log that calls them only "train" and "val", by the rules' settings.

    They might be accuracies, so they count only if the training's value falls.
    """
    names = list(metric_counts(reader)) if reader.imported_from else []
    training = next((name for name in names if name.lower() in ("train", "training")), None)
    if training is None or any(map(is_loss, names)):
        return {}
    values = read_points(reader, ALL_STEPS, lambda name: name == training, list)[training].values()
    values = values[np.isfinite(values)]
    spans = values, values[: len(values) // 4 + 3]  # it may diverge later
    if not len(values) or min(map(np.median, spans)) >= 0.9 * values[0]:
        return {}
    validation = [name for name in names if is_validation(name) and len(words_of(name)) == 1]
    return {"loss": training} | ({"validation_loss": validation[0]} if validation else {})


def _losses(reader: RunSource, steps: StepSet) -> list[Loss]:
    if names := losses_named_by_split(reader).values():
        found = read_points(reader, steps, lambda name: name in names, list)
        return [_summarize(n, found[n].steps, found[n].values()) for n in names if n in found]
    found = read_points(reader, steps, lambda name: is_loss(name) or is_objective(name), _choose)
    return [_summarize(n, found[n].steps, found[n].values()) for n in _choose(list(found))]


def _choose(names: Sequence[str]) -> list[str]:
    """Prefer the logged loss to the recorded one, unless it is one of several terms."""
    objectives = sorted(filter(is_objective, names))[:_MAX_OBJECTIVES]
    logged = training_losses(name for name in names if not is_objective(name))
    is_one_term = len(logged) > 1 and not is_total_loss(logged[0])
    if logged and not (is_one_term and objectives):
        objectives = [logged[0], *objectives] if len(objectives) > 1 else [logged[0]]
    return [*objectives, *validation_losses(names)[:1]]


def _summarize(name: str, steps: Column, values: Column) -> Loss:
    is_finite = np.isfinite(values)
    best = int(np.argmin(np.where(is_finite, values, np.inf)))
    points = min(CURVE_POINTS, len(values))
    parts = np.split(
        np.where(is_finite, values, np.nan), np.arange(1, points) * len(values) // points
    )
    return Loss(
        name=name,
        first=float(values[0]),
        best=float(values[best]) if is_finite.any() else np.nan,
        best_step=int(steps[best]) if is_finite.any() else None,
        last=float(values[-1]),
        nonfinite=int(np.count_nonzero(~is_finite)),
        curve=[float((part / len(part)).sum()) for part in parts],
    )
