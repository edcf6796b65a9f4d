"""Records the gap of every tensor at every step, for the dashboard's comparison map."""

import math

import numpy as np

from tensorvitals.analysis.diff.pairing import Pairs, Readers
from tensorvitals.core.records import SeriesKey
from tensorvitals.core.utils.float_errors import ignore_float_errors
from tensorvitals.store.format.schemas import Column

# Any other cell value is the largest gap in the cell, or 0 if only the bits differ.
NOT_COMPARED = -2.0
AGREES = -1.0


class GapMap:
    """A grid of series by steps. Column `n` covers `width` steps from `first_step + n * width`."""

    def __init__(
        self, readers: Readers, max_columns: int, first: int | None = None, last: int | None = None
    ) -> None:
        """Cover the steps that both runs have, or those of them from `first` to `last`."""
        start = max(reader.first_step() for reader in readers)
        end = max(min(reader.last_step() or 0 for reader in readers), start)
        self.first_step = start if first is None else max(start, first)
        self._end = end if last is None else min(end, last)
        self.last_step = max(self._end, self.first_step)
        steps = self.last_step - self.first_step + 1
        self.width = math.ceil(steps / max_columns)
        self.series: list[SeriesKey] = []
        self.cells = np.full((0, math.ceil(steps / self.width)), NOT_COMPARED, np.float32)

    @ignore_float_errors
    def add(self, series: list[SeriesKey], pairs: Pairs, differs: Column, gap: Column) -> None:
        self.series = series
        if more := len(series) - len(self.cells):
            self.cells = np.pad(self.cells, ((0, more), (0, 0)), constant_values=NOT_COMPARED)
        first, last = (
            np.clip((step - self.first_step) // self.width, 0, self.cells.shape[1] - 1)
            for step in (pairs.step, pairs.last_step)
        )
        values = np.where(differs, gap, AGREES).astype(np.float32)
        is_shown = np.maximum(pairs.step, self.first_step) <= np.minimum(pairs.last_step, self._end)
        # A row of merged steps may reach over several columns.
        for offset in range(int((last - first).max()) + 1):
            rows = is_shown & (first + offset <= last)
            np.maximum.at(self.cells, (pairs.series[rows], first[rows] + offset), values[rows])
