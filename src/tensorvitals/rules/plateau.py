"""Detects a loss that does not fall. This needs no model, and accepts sparse steps and gaps."""

from collections.abc import Iterator

import numpy as np

from tensorvitals.core.findings import Finding
from tensorvitals.core.metric_roles import training_loss, training_losses
from tensorvitals.core.records import EMBEDDING_RANK, OBJECTIVE
from tensorvitals.rules.engine.block import Block, Floats
from tensorvitals.rules.engine.circumstances import Circumstances, Explanation
from tensorvitals.rules.engine.loss_trend import CONVERGED, STALLED
from tensorvitals.rules.engine.metric_history import MetricHistory
from tensorvitals.rules.engine.rate_history import RateHistory, rate_names
from tensorvitals.rules.engine.rule import Names, Rule
from tensorvitals.rules.engine.zero_start import ZeroStart

_MIN_POINTS = 40
_STEPS_TO_THE_MEAN = 40
_TINY_RATE = 1e-6


class Plateau(Rule):
    """Reports a training loss that has been flat for the whole run, or for its later half.

    A loss that never fell gives a warning, and one that has stopped falling gives a note. Either
    is withdrawn if the loss falls after all. In RL and for a GAN the loss need not fall, so the
    rule does not apply. During a warm-up from 0, each step counts by its fraction of the full rate.

    Args:
        steps: The minimum length of the flat period.
        fall: The loss is flat if it changed by less than this fraction of itself.
        loss: The name of the training loss, or a list of names. By default it is the value given to
            `backward` or, with no model, the logged total loss.
    """

    kind = "plateau"
    steps: int = 200
    fall: float = 0.02
    loss: Names = None

    def prepare(self) -> None:
        self._curve = MetricHistory()
        self._loss_names: set[str] = set()
        self._first_step: int | None = None
        self._reported: tuple[Finding, Floats] | None = None  # with the flat period's last values
        self._rates = RateHistory()
        self._start = ZeroStart()
        self._circumstances = Circumstances()
        self._compares_samples = False

    def check(self, block: Block) -> Iterator[Finding]:
        if not block.progress.is_supervised:
            yield from self._withdraw()
            return
        self._first_step = block.first if self._first_step is None else self._first_step
        self._loss_names.update(training_losses(block.metric_names))
        for fact in block.facts:
            self._circumstances.notice(fact)
        self._start.update(block)
        if names := [name for own in rate_names(block).values() for name in own]:
            self._rates.add(block, names)
        if EMBEDDING_RANK in block.signals:
            self._compares_samples |= bool(block.stats(EMBEDDING_RANK).names)
        curve = self._curve
        if not curve.update(block, training_loss(block.metric_names, self.loss)):
            return
        if self._reported is not None:
            finding, flat = self._reported
            if self._has_fallen_below(flat) or (
                finding.is_alarm and block.progress.score.has_improved
            ):
                yield from self._withdraw()
            return
        first = curve.steps[0]
        last = curve.steps[-1]
        if last - first + 1 < self.steps or block.progress.state == CONVERGED:
            return
        if self._is_warming_up() and not block.is_last:
            return
        if self._is_flat(curve.values) and self._never_fell(curve.values):
            # A resumed run may have converged already, and one of several losses may stay level.
            is_sole = bool(self.loss) or curve.name == OBJECTIVE or len(self._loss_names) == 1
            is_fresh = self._first_step < self.steps / 2
            is_fault = is_sole and is_fresh and block.progress.state == STALLED
            yield self._describe(first, "warning" if is_fault else "note", never_fell=True)
        elif last - first + 1 >= 2 * self.steps and self._is_flat(
            curve.between((first + last) / 2, last)
        ):
            yield self._describe((first + last) // 2, "note", never_fell=False)

    def _is_warming_up(self) -> bool:
        """Return whether a rate that began at 0 has yet to add up to `steps` steps at full rate."""
        history = self._rates
        if self._start.rose_at is None:
            return self._start.may_rise
        if not self._start.steps or history.latest < history.peak or history.is_full:
            return False
        return bool(history.rates.sum() < self.steps * max(self._start.base_rate, history.peak))

    def _withdraw(self) -> Iterator[Finding]:
        if self._reported is not None:
            yield self.withdraw(self._reported[0])
            self._reported = None

    def _has_fallen_below(self, flat: Floats) -> bool:
        recent = self._curve.values[-len(flat) :]
        error = np.sqrt((flat.var() + recent.var()) / len(flat))
        return bool(flat.mean() - recent.mean() > max(self.fall * flat.mean(), 4 * error))

    def _is_flat(self, values: Floats) -> bool:
        """Return whether the change is small, and the noise could not hide a much larger one."""
        if len(values) < _MIN_POINTS or values.min() <= 0:
            return False
        quarter = len(values) // 4
        early = values[:quarter]
        late = values[-quarter:]
        error = np.sqrt((early.var() + late.var()) / quarter)
        change = abs(early.mean() - late.mean())
        limit = self.fall * early.mean()
        return bool(change < limit and change + 2 * error < 2 * limit)

    def _never_fell(self, values: Floats) -> bool:
        """Compare with the very first value, since an easy task may converge in a few steps."""
        level = values[len(values) // 2 :]
        # Any model soon finds the mean. A log that begins after that shows only what was learnt.
        allowed = 0.1 if self._curve.steps[0] < _STEPS_TO_THE_MEAN else 2 * self.fall
        if self._compares_samples:  # with few classes, its floor is close to its first value
            allowed = self.fall
        return bool(values[0] - level.mean() < 3 * level.std() + allowed * level.mean())

    def _describe(self, since: float, severity: str, never_fell: bool) -> Finding:
        curve = self._curve
        name = "The loss" if curve.name == OBJECTIVE else curve.name
        what = "has not fallen" if never_fell else "has stopped falling"
        flat = curve.between(since, curve.steps[-1])
        level = flat.mean()
        evidence, advice, _ = self._explain(never_fell)
        finding = self.finding(
            severity=severity,
            step=int(since),
            where="",
            message=f"{name} {what}, from step {int(since)}\nUp to step {int(curve.steps[-1])} it "
            f"stayed near {level:.3g}, and changed by less than {self.fall:.0%}."
            + (f"\n{evidence}" if evidence else ""),
            advice=advice,
        )
        self._reported = finding, flat[-(len(flat) // 4) :]
        return finding

    def _explain(self, never_fell: bool) -> Explanation:
        """Return the likeliest reason that the record shows, or else what is left to check."""
        rate = self._rates.latest
        peak = self._rates.peak
        if rate <= peak / 100:
            was = f", down from {peak:.3g}" if peak > 0 else ""
            return Explanation(
                f"The learning rate is {rate:.3g}{was}.",
                "check the schedule, and make it longer if the model should still be learning.",
            )
        if never_fell and 0 < peak < _TINY_RATE:
            return Explanation(
                f"The learning rate has never been above {peak:.3g}.",
                "raise the learning rate, and check that its warm-up advances.",
            )
        if not never_fell:
            return Explanation(
                "", "if that is not good enough, lower the learning rate or use a larger model."
            )
        if (self._first_step or 0) >= self.steps / 2:
            return Explanation(
                f"The run was resumed at step {self._first_step}.",
                "it may have converged before that. If not, try another learning rate.",
            )
        advice = "try other learning rates, and see whether the model can fit a single batch."
        if "label_shift" in self._circumstances.checked:
            return Explanation("The labels were checked against the inputs.", advice)
        return Explanation("", f"check that inputs and targets belong together, {advice}")
