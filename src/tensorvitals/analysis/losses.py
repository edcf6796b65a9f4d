"""Identifies and summarizes a run's training and validation loss."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from tensorvitals.analysis.selection import where_label
from tensorvitals.core.metric_roles import is_loss, is_validation
from tensorvitals.core.records import OBJECTIVE
from tensorvitals.store import RunSource
from tensorvitals.store.format import schemas
from tensorvitals.store.format.schemas import Column
from tensorvitals.store.read.step_set import ALL_STEPS, StepSet

CURVE_POINTS = 40
_CHUNKS_TO_SEARCH = 4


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


def summarize_losses(reader: RunSource) -> list[Loss]:
    """Return the training loss and the validation loss, as means over the ranks that log them."""
    return _losses(reader, ALL_STEPS)


def last_training_loss(reader: RunSource) -> float | None:
    """Return the last training loss. Only the run's end is read, so that listing stays fast."""
    for rank in reader.ranks()[:1]:
        for chunk in reader.step_chunks(rank, of=("metrics",))[::-1][:_CHUNKS_TO_SEARCH]:
            for loss in _losses(reader, StepSet.between(chunk[0], chunk[-1])):
                if not is_validation(loss.name):
                    return loss.last
    return None


class _Points:
    """One rank's values as they were logged, or the mean of several ranks' at each step."""

    def __init__(self, name: str, steps: Column, values: Column) -> None:
        self.name = name
        self.steps = steps
        self._sums = values
        self._counts: Column = np.ones(len(steps))

    def add_rank(self, steps: Column, values: Column) -> None:
        self.steps, at = np.unique(np.concatenate([self.steps, steps]), return_inverse=True)
        self._sums = np.bincount(at, np.concatenate([self._sums, values]))
        self._counts = np.bincount(at, np.concatenate([self._counts, np.ones(len(steps))]))

    def values(self) -> Column:
        return self._sums / self._counts


def _losses(reader: RunSource, steps: StepSet) -> list[Loss]:
    """Summarize the losses in `steps`, with one rank's rows in memory at a time."""
    best: dict[bool, _Points] = {}  # keyed by whether it is a validation loss
    for rank in reader.ranks():
        rows = reader.rows("metrics", steps, [rank], _may_be_loss)
        codes, step, value = (schemas.to_numpy(rows[name]) for name in ("name", "step", "value"))
        names = rows["name"].dictionary.to_pylist()
        for code in np.flatnonzero(np.bincount(codes)):
            name = names[code]
            chosen = codes == code
            so_far = best.get(is_validation(name))
            if so_far is None or _preference(name) < _preference(so_far.name):
                best[is_validation(name)] = _Points(name, step[chosen], value[chosen])
            elif name == so_far.name:
                so_far.add_rank(step[chosen], value[chosen])
    return [_summarize(one.name, one.steps, one.values()) for _, one in sorted(best.items())]


def _preference(name: str) -> tuple[bool, int]:
    # Lower is better: "loss" is more likely to be the total than "aux_loss" is.
    return name == OBJECTIVE, len(name)


def _may_be_loss(rows: pa.RecordBatch) -> Column:
    return where_label(rows["name"], lambda name: is_loss(name) or name == OBJECTIVE)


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
