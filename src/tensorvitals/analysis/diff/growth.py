"""Samples how the gap grows after two runs diverge, at logarithmically spaced steps."""

from collections.abc import Callable, Iterable

import numpy as np

from tensorvitals.analysis.diff.result import GapPoint
from tensorvitals.store.format.schemas import Column

_POINTS_PER_DOUBLING = 4


class GapGrowth:
    """Collects the gap of one rank. Rows must be added in step order."""

    def __init__(self, rank: int | None) -> None:
        self._rank = rank
        self._origin: int | None = None
        self._points: dict[int, GapPoint] = {}
        self._last: list[GapPoint] = []

    @property
    def points(self) -> list[GapPoint]:
        return [*self._points.values(), *self._last]

    def add(self, step: Column, differs: Column, gap: Column, label: Callable[[int], str]) -> None:
        if self._origin is None and differs.any():
            self._origin = int(step[differs.argmax()])
        if self._origin is None or not len(step):
            return

        def point(at: int) -> GapPoint:
            rows = slice(*np.searchsorted(step, [at, at + 1]))
            worst = rows.start + int(np.where(differs[rows], gap[rows], -1).argmax())
            return GapPoint(
                step=at,
                rank=self._rank,
                differing=int(differs[rows].sum()),
                compared=len(gap[rows]),
                median=float(np.quantile(gap[rows], 0.5, method="lower")),
                largest=float(gap[worst] if differs[worst] else gap[rows].max()),
                where=label(worst) if differs[worst] else "",
            )

        steps = np.unique(step[step >= self._origin])
        bins, firsts = np.unique(_bin(steps - self._origin), return_index=True)
        for number, at in zip(bins.tolist(), steps[firsts].tolist(), strict=True):
            if number not in self._points:
                self._points[number] = point(at)
        self._last = [point(int(steps[-1]))]


def over_ranks(growths: Iterable[GapGrowth]) -> list[GapPoint]:
    """Return the point of the rank with the largest gap, for a bounded number of steps."""
    points = [point for growth in growths for point in growth.points]
    points.sort(key=lambda point: (point.step, -point.largest))
    if not points:
        return []
    steps = np.array([point.step for point in points])
    firsts = np.unique(_bin(steps - steps[0]), return_index=True)[1].tolist()
    return [points[index] for index in sorted({*firsts, int(steps.argmax())})]


def _bin(elapsed: Column) -> Column:
    bins: Column = (_POINTS_PER_DOUBLING * np.log2(elapsed + 1.0)).astype(np.int64)
    return bins
