"""Follows a jump of the loss, to tell a change that lasts from a stretch of corrupt data."""

import math
from itertools import pairwise
from statistics import fmean

from tensorvitals.debugging.recovery.evidence import Evidence
from tensorvitals.debugging.recovery.history import SavedStep
from tensorvitals.debugging.recovery.outliers import MISSING, RecentRange

_FEW = 3  # steps: they show a second change, or are isolated outliers, or are skips in a row
_WINDOW = 16  # steps that show the noise, or that the loss has settled
_UNLEARNT = 2 / 3  # of the first loss
_EXPLAINED = 0.6  # of a rise, by `Evidence.gain`. Where the loss is convex, damage gives 1 or more
_OVERSHOOT = 2.5  # a gain of this many losses comes from momentum. A squared error gives at most 2
_SPANS = (8, 14)  # steps in a mean, for a quick return and for a slow one
_MEMORY_STEPS = 1000  # for which one jump bears on the next
_SAME_SOURCE = 2  # times the highest loss of its earlier block


def may_be_new_data(evidence: Evidence, usual: RecentRange) -> bool:
    """Return whether an outlier is moderate, and its gradient does not point back to a snapshot."""
    is_damage = evidence.gain > _EXPLAINED * (evidence.loss - usual.mean)
    return usual.is_moderate(evidence.loss, evidence.norm) and not is_damage


class Jump:
    """The steps since a moderate outlier. They are applied, and a snapshot can undo them.

    New data and corrupt data look alike until the corrupt data ends. Only a trial proves that it
    has ended, and a trial costs a step. So one is asked for only if the loss is still too high, and
    the data has changed a second time, the model is on its way back to the snapshot, or it has
    learnt only to guess.

    Attributes:
        step: The step of the first outlier.
        saved: The snapshot from before it.
        is_repeat: Whether data like this has come before, and could be learnt.
        steps: What each applied step showed.
    """

    def __init__(self, step: int, saved: SavedStep, usual: RecentRange, is_repeat: bool) -> None:
        self.step = step
        self.saved = saved
        self.is_repeat = is_repeat
        self.steps: list[Evidence] = []
        self._usual = usual
        self._skips_in_a_row = 0
        self._tried_after = 0  # steps
        self._has_guessed = False
        self._has_returned = False

    def is_bearable(self, evidence: Evidence) -> bool:
        """Return whether to apply a step. The limits are wide, since new data varies too."""
        return self._usual.is_moderate(evidence.loss / 2, evidence.norm / 2)

    def add(self, evidence: Evidence) -> None:
        self._skips_in_a_row = 0
        if MISSING not in (evidence.loss, evidence.gain):
            self.steps.append(evidence)

    def was_harmless(self) -> bool:
        """Return whether there were only a few outliers, and the loss is as it was before them."""
        later = [one.loss for one in self.steps[_FEW:]]
        return len(later) == _WINDOW // 2 and abs(self._usual.deviation(later)) < 1

    def is_back(self) -> bool:
        """Return whether the latest losses are no higher than those before the jump."""
        return self._usual.deviation([one.loss for one in self.steps[-_FEW:]]) < 1

    def was_learnable(self) -> bool:
        """Return whether the data that has just ended may be one of several sources."""
        losses = [one.loss for one in self.steps]
        if len(losses) < 3 * _FEW or self._has_returned:
            return False
        usual = self._usual
        on_it = fmean(losses[-_WINDOW : -2 * _FEW])
        after_it = fmean(losses[-_FEW:])
        # On wrong targets a model does better only by doing worse on the right ones.
        beats_guessing = (on_it + after_it) / 2 < _UNLEARNT * usual.first_loss
        knows_one = min(on_it, after_it) - usual.mean < (fmean(losses[:_FEW]) - usual.mean) / 3
        is_trivial = on_it < usual.mean / 2  # as one repeated token is
        return beats_guessing and knows_one and not is_trivial

    def highest_loss(self) -> float:
        return max(one.loss for one in self.steps)

    def wants_trial(self, is_last: bool) -> bool:
        """Return whether the coming step should run on the snapshot. Call it once a step.

        Args:
            is_last: Whether the jump is otherwise taken for a lasting change now.
        """
        losses = [one.loss for one in self.steps]
        self._has_guessed = self._has_guessed or self._is_guessing(losses)
        if len(losses) <= self._tried_after + _FEW or self.is_back():
            return False
        is_due = self._has_changed_again(losses)
        is_rested = not self._tried_after or len(losses) >= self._tried_after + _WINDOW
        if is_rested and not is_due:
            self._has_returned = any(self._is_returning(losses, span) for span in _SPANS)
            is_due = self._has_returned
        if self._has_guessed and not is_due:
            is_due = is_last or (is_rested and self._points_back(losses, _EXPLAINED / 2))
        if is_due:
            self._tried_after = len(losses)
        return is_due

    def reason_to_undo(self, evidence: Evidence, was_trial: bool) -> str | None:
        """Judge a skipped step."""
        if not was_trial:
            self._skips_in_a_row += 1
            return "then got far worse" if self._skips_in_a_row >= _FEW else None
        is_better = MISSING < evidence.loss < max(one.loss for one in self.steps[-_FEW:])
        if is_better and self._usual.is_typical(evidence.loss, evidence.norm):
            return "that data has ended and has left the weights damaged"
        return None

    def _is_guessing(self, losses: list[float]) -> bool:
        """Return whether the model did worse than an untrained one, and then settled near that.

        Random targets do this, and so does much harder data. The end of random targets is hard to
        see, since a model that guesses has the same loss on any data.
        """
        if len(losses) < 1.5 * _WINDOW:
            return False
        untrained = self._usual.first_loss
        level = self._usual.mean
        window = losses[-_WINDOW:]
        before = fmean(window[: _WINDOW // 2]) - level
        now = fmean(window[_WINDOW // 2 :]) - level
        has_settled = 0.9 * before < now < 0.75 * (losses[0] - level)
        return has_settled and losses[0] > untrained and level < _UNLEARNT * untrained < min(window)

    def _is_returning(self, losses: list[float], span: int) -> bool:
        """Return whether the loss falls faster again, as the model moves towards the snapshot.

        On new data it falls ever more slowly. This shows the end of targets that the model could
        only guess, where the loss itself does not jump. It compares three means of `span` steps.
        """
        if len(losses) < _FEW + 3 * span:
            return False
        level = self._usual.mean
        window = losses[-3 * span :]
        first, second, now = (fmean(window[at : at + span]) - level for at in (0, span, 2 * span))
        is_faster = second - now > max(first - second, 0) + 4.5 * _noise(window) / math.sqrt(span)
        is_high = now > 0.2 * (fmean(losses[:_FEW]) - level)
        return is_faster and is_high and fmean(one.gain for one in self.steps[-span:]) > 0.4 * now

    def _points_back(self, losses: list[float], fraction: float) -> bool:
        """Return whether the gradient says that the snapshot would undo that much of the rise."""
        gain = fmean(one.gain for one in self.steps[-_FEW:])
        return gain > fraction * (fmean(losses[-_FEW:]) - self._usual.mean)

    def _has_changed_again(self, losses: list[float]) -> bool:
        """When the old data is back, the loss jumps again, or the gradient turns back at once."""
        size = losses[0] - self._usual.mean
        # A few steps do not show their own noise, which is no less than the usual one.
        noise = self._usual.noise_at(losses[0]) if len(losses) < _WINDOW else 0.0
        if _steps_up(losses, max(0.1 * size, 2 * noise), 4):
            return True
        if sum(one.gain - _OVERSHOOT * abs(one.loss) for one in self.steps[-_FEW:]) > 0:
            return False
        # The estimated loss of the snapshot, negated.
        merits = [one.gain - one.loss for one in self.steps]
        return self._points_back(losses, _EXPLAINED) and _steps_up(merits, 0.05 * size, 2.5)


class EarlierJumps:
    """Remembers how the latest jump ended, since corrupt data and hard sources both come back."""

    def __init__(self) -> None:
        self._undone_at = -math.inf
        self._source_at = -math.inf
        self._source_loss = MISSING

    def add(self, step: int, jump: Jump, was_undone: bool) -> None:
        if was_undone:
            self._undone_at = step
        self._source_at = step
        is_source = jump.was_learnable() and (was_undone or jump.is_repeat or jump.is_back())
        self._source_loss = jump.highest_loss() if is_source else MISSING

    def follows_undo(self, step: int) -> bool:
        return step - self._undone_at < _MEMORY_STEPS

    def may_be_source(self, step: int, loss: float) -> bool:
        """Return whether an outlier is like recent data that could be learnt."""
        return step - self._source_at < _MEMORY_STEPS and loss <= _SAME_SOURCE * self._source_loss


def _steps_up(values: list[float], least: float, sigmas: float) -> bool:
    """Return whether the last few values lie above the others by one sudden rise."""
    before = values[-_WINDOW:-_FEW]
    after = values[-_FEW:]
    rise = min(
        min(after) - before[-1], fmean(after) - fmean(before[-_FEW:]), 2 * (after[0] - before[-1])
    )
    return rise > max(least, sigmas * _noise(before))


def _noise(values: list[float]) -> float:
    return fmean([abs(b - a) for a, b in pairwise(values)] or [0.0])
