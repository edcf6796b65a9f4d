"""Decides which of the rows given to `log_samples` are kept."""

import numbers
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from tensorvitals.core.errors import UsageError
from tensorvitals.core.validation import whole_number
from tensorvitals.samples.batch import Batch
from tensorvitals.samples.schema import NUMBERS, Schema


@dataclass(frozen=True)
class Worst:
    """A `keep` option for `run.log_samples`: keep the `k` worst rows of each epoch or step.

    Each rank chooses its own. NaN is always the worst, and of equal rows the earliest are kept.
    About `2 * k` rows are held in memory.

    Attributes:
        k: The number of rows to keep.
        by: The field to rank by, which must hold one number in each row.
        per: "epoch" or "step". Without `run.end_epoch()`, the whole run is one epoch. A validation
            pass lies within one step, so "step" keeps the worst of each pass.
        lowest: Treat the lowest values as the worst, as for a confidence, in place of the largest.

    Example:
        ```python
        run.log_samples("val", image=x, loss=losses, keep=vitals.samples.Worst(100))
        ```
    """

    k: int
    by: str = "loss"
    per: Literal["epoch", "step"] = "epoch"
    lowest: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "k", whole_number("Worst's k", self.k, 1))
        if not isinstance(self.by, str):
            raise UsageError(f'Worst(by={self.by!r}) must name a field, as in by="loss".')
        if self.per not in ("epoch", "step"):
            raise UsageError(f'Worst(per={self.per!r}) must be "epoch" or "step".')
        if not isinstance(self.lowest, bool):
            raise UsageError(f"Worst(lowest={self.lowest!r}) must be True or False.")


def checked_keep(keep: object, schema: Schema) -> Worst | float:
    """Validate `keep`, and return a `Worst` or the fraction of rows to keep."""
    if isinstance(keep, Worst):
        if schema.get(keep.by) not in NUMBERS:
            fitting = [name for name, kind in schema.items() if kind in NUMBERS]
            raise UsageError(
                f"Worst(by={keep.by!r}) needs a field with one number in each row. "
                f"Those are {fitting}."
            )
        return keep
    if keep is None:
        return 1.0
    if isinstance(keep, numbers.Real) and not isinstance(keep, bool) and 0 < float(keep) <= 1:
        return float(keep)
    raise UsageError(
        f"keep takes None for all, a fraction above 0 and up to 1, or vitals.samples.Worst(k), "
        f"but got {keep!r}."
    )


@dataclass(frozen=True, eq=False)
class TopK:
    """The candidates for the worst `k` rows. It is immutable, so another thread may read it.

    It is pruned only at twice `k` rows, so that a call copies few rows, however large `k` is.
    """

    worst: Worst
    parts: tuple[Batch, ...] = ()
    threshold: float | None = None  # the badness that a row must exceed, once there are `k`

    def with_batch(self, batch: Batch) -> "TopK":
        if self.threshold is not None:
            batch = batch.take(self._badness(batch) > self.threshold)
        if not len(batch):
            return self
        more = TopK(self.worst, (*self.parts, batch), self.threshold)
        if sum(map(len, more.parts)) < self.worst.k * (1 if self.threshold is None else 2):
            return more
        rows = more.chosen()
        return TopK(self.worst, (rows,), float(self._badness(rows).min()))

    def chosen(self) -> Batch:
        """Return the worst `k` rows in their order of arrival, with the latest batch's schema."""
        badness = np.concatenate([self._badness(part) for part in self.parts])
        is_chosen = np.zeros(len(badness), bool)
        is_chosen[np.argsort(-badness, kind="stable")[: self.worst.k]] = True
        masks = np.split(is_chosen, np.cumsum([len(part) for part in self.parts])[:-1])
        pairs = zip(self.parts, masks, strict=True)
        schema = self.parts[-1].schema
        return Batch.joined([part.take(mask).fitted(schema) for part, mask in pairs if mask.any()])

    def _badness(self, batch: Batch) -> NDArray[np.float64]:
        column = batch.column(self.worst.by)
        values = column.astype(np.float64) * (-1 if self.worst.lowest else 1)
        # The infinities are made finite, which leaves room for NaN above and None below.
        badness = np.where(np.isnan(values), np.inf, np.nan_to_num(values))
        if column.dtype == object:
            badness[[value is None for value in column]] = -np.inf
        return badness
