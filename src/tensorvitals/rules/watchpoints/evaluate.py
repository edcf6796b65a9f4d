"""Evaluates a condition on one signal's tensors, using the best evidence available for each."""

from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

from tensorvitals.core.records import SeriesKey
from tensorvitals.rules.engine.block import Block, Mask, StatsGrid
from tensorvitals.rules.watchpoints.condition import Bounds, Condition, TensorStats, Threshold
from tensorvitals.rules.watchpoints.selection import ChosenSteps
from tensorvitals.rules.watchpoints.values import DumpMeasurer, Measured


class Outcome(IntEnum):
    """The result for one tensor and step. Values after HIT say why it could not be evaluated."""

    ABSENT = 0
    MISS = 1
    HIT = 2
    NAN = 3
    INF = 4
    EMPTY = 5
    NO_PREVIOUS = 6
    RESHAPED = 7
    NO_VALUE = 8


class Evaluation:
    """The outcomes of one condition, for one signal and block.

    `state` and `steps` have a row for each step of the block, and a column for each of `series`.
    Each quantity is first bounded from the statistics. Where that does not decide, it is measured
    on the dumped tensor or, for a weight, taken from the optimizer's update.
    """

    def __init__(
        self, block: Block, grid: StatsGrid, columns: list[int], condition: Condition
    ) -> None:
        self.series: list[SeriesKey] = [grid.series[column] for column in columns]
        self.condition = condition
        self.limits = condition.limits()
        self.now = TensorStats.of(grid, columns)
        self._before = self.now
        self.steps: NDArray[np.int64] = np.repeat(grid.steps[:, None], len(columns), axis=1)
        self.state = np.where(grid.present[:, columns], Outcome.MISS, Outcome.ABSENT)
        self.order = grid.order[:, columns]
        self.bounds: dict[str, Bounds] = {}
        self.why: dict[tuple[int, int], str] = {}  # why a requested dump is missing, by cell
        self.update_size = np.zeros(self.state.shape)  # where the update was the evidence
        self._recorded = grid.steps
        self._update: TensorStats | None = None
        if condition.compares and grid.key == ("weight", "train"):
            self._update = TensorStats.of(block.beside(grid, "update"), columns)

    def evaluate(
        self, chosen: ChosenSteps, values: DumpMeasurer, earlier: "Evaluation | None"
    ) -> None:
        """Fill in `state`. `earlier` is the evaluation of this signal in the previous block."""
        is_chosen = chosen.has(self._recorded)[:, None]
        if self.condition.compares:
            self._compare(chosen, is_chosen, values, earlier)
            return
        self.state = np.where(is_chosen, self.state, Outcome.ABSENT)
        if not self.condition.takes_nonfinite:
            self._skip_nonfinite(self.now, True)
            self._skip(Outcome.EMPTY, self.now.size == 0)
        self._bound()
        self._measure(values, self._is_undecided())
        self._conclude()

    def hits(self, limit: Threshold) -> Mask:
        low, high = self.bounds[limit.quantity]
        return limit.holds(low) & limit.holds(high)

    def _compare(
        self,
        chosen: ChosenSteps,
        is_chosen: Mask,
        values: DumpMeasurer,
        earlier: "Evaluation | None",
    ) -> None:
        now = self.now
        before = now.shifted(earlier.now if earlier else None)
        self._before = before
        following = np.append(earlier._recorded[-1] if earlier else -2, self._recorded[:-1]) + 1
        is_next = (following == self._recorded)[:, None]
        is_same = (now.fingerprint == before.fingerprint) & (now.size == before.size)
        is_same &= now.fingerprint != 0  # 0 means that there is no fingerprint
        update = self._update and self._update.shifted(earlier._update if earlier else None)
        by_update = np.zeros_like(is_same)
        if update is None:
            is_same &= is_next
        else:
            # Even if the next step was not recorded, an update gives the change into that step.
            by_update = ~is_next & (update.calls == 1) & chosen.has(following)[:, None]
            self.steps = np.where(by_update, following[:, None], self.steps)
        self.state = np.where(is_chosen | by_update, self.state, Outcome.ABSENT)
        self._skip_nonfinite(now, ~by_update)
        self._skip(Outcome.EMPTY, now.size == 0)
        self._skip(Outcome.NO_PREVIOUS, np.isnan(before.size) | ~(is_next | by_update | is_same))
        self._skip_nonfinite(before, True)
        self._skip(Outcome.RESHAPED, now.size != before.size)

        self._bound()
        ((low, high),) = self.bounds.values()
        low[by_update] = 0
        high[by_update] = np.inf
        low[is_same] = 0
        high[is_same] = 0
        self._measure(values, self._is_undecided() & is_next)
        if update is not None:
            self._skip_nonfinite(update, by_update)
            # If the bits differ and the update shows nothing, it has missed the change.
            is_blind = is_next & (update.zeros == update.size)
            self._use_update(update, (update.calls == 1) & ~is_blind & self._is_undecided())
        self._conclude()

    def _bound(self) -> None:
        for quantity in {limit.quantity for limit in self.limits}:
            low, high = self.condition.bounds(quantity, self.now, self._before)
            self.bounds[quantity] = (
                np.where(np.isnan(low), -np.inf, low),
                np.where(np.isnan(high), np.inf, high),
            )

    def _is_undecided(self) -> Mask:
        """Return where the elementwise quantity is not known, and may be a hit."""
        is_undecided = np.zeros(self.state.shape, bool)
        for limit in self.limits:
            if limit.quantity == self.condition.elementwise:
                low, high = self.bounds[limit.quantity]
                is_undecided |= (low != high) & (limit.holds(low) | limit.holds(high))
        return np.asarray(is_undecided & (self.state == Outcome.MISS))

    def _measure(self, values: DumpMeasurer, wanted: Mask) -> None:
        for row in np.flatnonzero(wanted.any(axis=1)).tolist():
            if not values.has_step(step := int(self._recorded[row])):
                continue
            low, high = self.bounds[self.condition.elementwise]
            for column in np.flatnonzero(wanted[row]).tolist():
                result = values.result(step, self.series[column])
                cell = (row, column)
                if not isinstance(result, Measured):
                    self.why[cell] = result.why
                    if result.is_reshaped:
                        self.state[cell] = Outcome.RESHAPED
                elif result.size != self.now.size[cell]:
                    self.why[cell] = "only some of its calls were saved"
                else:
                    low[cell] = result.value
                    high[cell] = result.value

    def _use_update(self, update: TensorStats, usable: Mask) -> None:
        ((low, high),) = self.bounds.values()
        least, most = self.condition.bounds_by_update(update, self._before)
        # A whole update outside the bounds means that something else moved the weight too.
        is_possible = (update.size < self._before.size) | ((least <= high) & (most >= low))
        usable = usable & is_possible & (update.nans + update.infs == 0)
        least = np.clip(least, low, high)
        most = np.clip(most, low, high)
        low[usable] = least[usable]
        high[usable] = most[usable]
        self.update_size[usable] = update.size[usable]

    def _conclude(self) -> None:
        hit, may_hit = np.zeros((2, *self.state.shape), bool)
        for limit in self.limits:
            low, high = self.bounds[limit.quantity]
            hit |= self.hits(limit)
            may_hit |= limit.holds(low) | limit.holds(high)
        self._skip(Outcome.NO_VALUE, may_hit & ~hit)
        self.state[(self.state == Outcome.MISS) & hit] = Outcome.HIT

    def _skip_nonfinite(self, rows: TensorStats, among: Mask | bool) -> None:
        self._skip(Outcome.NAN, (rows.nans > 0) & among)
        self._skip(Outcome.INF, (rows.infs > 0) & among)

    def _skip(self, state: Outcome, where: Mask) -> None:
        """Mark cells as not evaluated. A cell keeps the first reason that it is given."""
        self.state[(self.state == Outcome.MISS) & where] = state
