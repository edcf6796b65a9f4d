"""Tells from the skipped steps whether the data is bad, has changed, or met damaged weights."""

import math
from collections import deque

from tensorvitals.debugging.recovery.actions import ActionLog
from tensorvitals.debugging.recovery.evidence import Evidence
from tensorvitals.debugging.recovery.history import MARGIN, SavedStep, SnapshotHistory
from tensorvitals.debugging.recovery.outliers import MISSING, RecentRange
from tensorvitals.debugging.recovery.trial import Trial

_TRIAL_AFTER = 3  # skips in a row, after which the latest snapshot is tried
_OLDEST_TRIAL_AFTER = 12
_RECENT_STEPS = 100  # in which earlier skips delay a trial
_OUTLIER_FRACTION = 0.25  # of the steps, at which scattered outliers are a change of the data
# Mild outliers are a part of the data once they come in half of ten periods of `max_skips` steps.
_PERIODS = 10
_BEYOND_WRONG_LABELS = 30  # times an untrained model's loss


class SkippedSteps:
    """Keeps the recent skips, and runs trials in a stretch of them.

    Outliers in a row may come from the data or from damaged weights. A *trial* tells which: one
    skipped step runs on a snapshot's weights. If that step is typical, and the next one, on the
    current weights again, is an outlier, then the weights are at fault.

    Attributes:
        in_a_row: The losses of the steps just skipped.
        has_passed_trial: The snapshot to restore if the stretch goes on.
    """

    def __init__(
        self, max_skips: int, history: SnapshotHistory, trial: Trial, log: ActionLog
    ) -> None:
        self.in_a_row: list[float] = []
        self.has_passed_trial: SavedStep | None = None
        self._max_skips = max_skips
        self._history = history
        self._trial = trial
        self._log = log
        self._last_resort: SavedStep | None = None  # it passed a trial that proves little
        self._outlier_steps: deque[int] = deque(maxlen=math.ceil(2.5 * max_skips))
        self._mild_periods: deque[int] = deque(maxlen=_PERIODS // 2)
        self._bad_batches: deque[int] = deque(maxlen=max_skips // 4)  # of stretches that ended

    def add_outlier(self, step: int, is_mild: bool) -> None:
        self._outlier_steps.append(step)
        period = step // self._max_skips
        if is_mild and not self.in_a_row and period not in self._mild_periods:
            self._mild_periods.append(period)

    def is_in_stretch(self, step: int) -> bool:
        """Return whether outliers were skipped just before `step`."""
        steps = self._outlier_steps
        return bool(self.in_a_row or (steps and step - steps[-1] <= MARGIN))

    def count_beyond_limit(self, step: int) -> int | None:
        """Return how many steps were skipped, if they are too many to be bad batches."""
        if len(self.in_a_row) >= self._max_skips and self.has_passed_trial is None:
            return len(self.in_a_row)
        steps = self._outlier_steps
        is_frequent = len(steps) == steps.maxlen and len(steps) >= _OUTLIER_FRACTION * (
            step - steps[0]
        )
        return len(steps) if is_frequent else None

    def count_recurring(self, step: int) -> int | None:
        """Return how many steps were skipped, if mild outliers keep coming between normal steps."""
        periods = self._mild_periods
        if self.in_a_row or len(periods) != periods.maxlen:
            return None
        return len(self._outlier_steps) if step // self._max_skips - periods[0] < _PERIODS else None

    def add(self, step: int, evidence: Evidence, recent: RecentRange, is_suspect: bool) -> None:
        """Count a skipped step, judge its trial if it was one, and begin the next trial if due.

        Args:
            step: The step's number.
            evidence: What all ranks saw in it.
            recent: The range of the steps that were applied.
            is_suspect: Whether something else already points to the weights.
        """
        tried = self._trial.saved
        self._trial.end()
        if tried is not None and self._is_better(tried, evidence, recent):
            if is_suspect or self._is_conclusive(tried, recent):
                self.has_passed_trial = tried
            self._last_resort = tried
        self.in_a_row.append(evidence.loss)
        if len(self.in_a_row) >= self._max_skips:
            self.has_passed_trial = self._last_resort
        if (saved := self._due_for_trial(step + 1 - len(self.in_a_row), recent)) is not None:
            self._log.trial(step + 1, saved.step)
            self._trial.begin(saved)

    def end_stretch(self, step: int) -> None:
        """Note that `step` was applied, so the skips before it were bad batches."""
        self._bad_batches.extend(range(step - len(self.in_a_row), step))
        self.in_a_row = []
        self.forget_trials()

    def forget_trials(self) -> None:
        self._trial.end()
        self.has_passed_trial = None
        self._last_resort = None

    def clear(self) -> None:
        self.forget_trials()
        self.in_a_row = []
        self._outlier_steps.clear()
        self._mild_periods.clear()

    def _due_for_trial(self, first_skip: int, recent: RecentRange) -> SavedStep | None:
        # Where good and bad batches are mixed, a trial may pass by chance. Damage spares no batch,
        # so a trial waits until the stretch is longer than the recent ones make likely.
        delay = 2 * sum(step >= first_skip - _RECENT_STEPS for step in self._bad_batches)
        latest = self._history.before(first_skip)
        if len(self.in_a_row) == _TRIAL_AFTER + delay:
            return latest
        if len(self.in_a_row) == _OLDEST_TRIAL_AFTER + delay:
            oldest = next((one for one in self._history.saved if recent.is_near(one.recent)), None)
            return oldest if oldest and latest and oldest.step < latest.step else None
        return None

    def _is_better(self, tried: SavedStep, evidence: Evidence, recent: RecentRange) -> bool:
        if evidence.is_nonfinite:
            return False
        if evidence.has_other_goal:
            return True
        skipped = max(self.in_a_row)
        has_fallen = evidence.loss - recent.level < (skipped - recent.level) / 4
        was_the_loss = skipped > recent.loss_limit(2)
        is_typical = tried.recent.is_typical(evidence.loss, evidence.norm)
        return is_typical and (has_fallen or not was_the_loss)

    def _is_conclusive(self, tried: SavedStep, recent: RecentRange) -> bool:
        """An untrained model is as good on wrong labels as on right ones, so it proves less."""
        skipped = max(self.in_a_row)
        is_extreme = skipped == MISSING or skipped > _BEYOND_WRONG_LABELS * abs(tried.recent.level)
        return is_extreme or recent.is_near(tried.recent)
