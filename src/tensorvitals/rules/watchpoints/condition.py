"""The interface through which a watchpoint describes its thresholds and quantities."""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tensorvitals.rules.engine.block import Floats, StatsGrid
from tensorvitals.rules.watchpoints.values import Chunks

# The lower and upper bound of a quantity. They are equal where it is known exactly.
Bounds = tuple[Floats, Floats]

RELATIONS: dict[str, tuple[Callable[[Any, float], Any], str]] = {
    "gt": (operator.gt, "over"),
    "lt": (operator.lt, "under"),
    "ge": (operator.ge, "at or over"),
    "le": (operator.le, "within"),
}


class Threshold(NamedTuple):
    """One comparison, such as max > 100. `parameter` is the name of its setting."""

    parameter: str
    quantity: str
    relation: str
    threshold: float

    def holds(self, values: Floats) -> NDArray[np.bool_]:
        return np.asarray(RELATIONS[self.relation][0](values, self.threshold))


class TensorStats(NamedTuple):
    """Statistics by step and tensor. All but the fingerprint are NaN where there is no row."""

    calls: Floats
    size: Floats
    zeros: Floats
    nans: Floats
    infs: Floats
    min: Floats
    max: Floats
    mean: Floats
    std: Floats
    abs_mean: Floats
    fingerprint: NDArray[Any]

    @classmethod
    def of(cls, grid: StatsGrid, columns: list[int]) -> "TensorStats":
        names = ("count" if name == "size" else name for name in cls._fields)
        return cls(*(getattr(grid, name)[:, columns] for name in names))

    @property
    def largest(self) -> Floats:
        return np.maximum(-self.min, self.max)

    def shifted(self, earlier: "TensorStats | None") -> "TensorStats":
        """Return the previous row for each step. The first gets the last row of `earlier`."""
        arrays = []
        for index, array in enumerate(self):
            moved = np.roll(array, 1, axis=0)
            moved[0] = np.nan if array.dtype.kind == "f" else 0
            if earlier is not None:
                moved[0, : earlier.size.shape[1]] = earlier[index][-1]
            arrays.append(moved)
        return TensorStats(*arrays)


class Condition:
    """The part of a watchpoint that says what to measure. `Evaluation` calls these methods."""

    compares = False  # whether a tensor is compared with its value a step earlier
    takes_nonfinite = False
    elementwise = ""  # the quantity that `measure` gives, if any

    def limits(self) -> list[Threshold]:
        raise NotImplementedError

    def bounds(self, quantity: str, now: TensorStats, before: TensorStats) -> Bounds:
        """Return the bounds of a quantity that follow from the statistics."""
        raise NotImplementedError

    def bounds_by_update(self, update: TensorStats, before: TensorStats) -> Bounds:
        """Return the bounds of the elementwise quantity, if `update` is the whole change."""
        raise NotImplementedError

    def measure(self, chunks: Chunks) -> float:
        """Compute the elementwise quantity from a dumped tensor."""
        raise NotImplementedError

    def label(self, quantity: str) -> str:
        """Return the quantity's name in messages."""
        return quantity
