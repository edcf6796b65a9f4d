"""Detects a validation loss that rises while the training loss falls."""

import dataclasses
from collections.abc import Iterator

import numpy as np

from tensorvitals.core.findings import Finding
from tensorvitals.core.metric_roles import (
    is_total_loss,
    training_loss,
    validation_losses,
    validation_metric,
    validation_terms,
)
from tensorvitals.rules.engine.block import Block, Floats
from tensorvitals.rules.engine.metric_history import MetricHistory, noise_of
from tensorvitals.rules.engine.rule import Names, Rule

_MAX_NAMED = 5
_CLEAR_GAIN = 0.02  # of the task's metric, or of what a score lacks of 100%
_STEADY_DIP = 0.2  # the largest dip in a steady rise, as a fraction of the rise


class Overfitting(Rule):
    """Reports a validation loss that rises while the training loss keeps falling.

    The finding becomes a note if `evaluations` later values in a row beat the earlier best. It is
    also a note while the task's metric goes on improving. A single term of the loss is not reported
    if that metric improves, or if the sum of the terms has not risen. Nor are the losses of
    reinforcement learning and GANs, which do not measure progress.

    Args:
        rise: The minimum rise over the best validation loss, as a fraction of that best or of the
            improvement so far, whichever is larger. The rise must also be four times the noise.
        evaluations: The number of consecutive evaluations that must be that high. At the end of a
            run, one fewer will do if the last is three times as far over the best.
        loss: The name of the training loss, or a list of names. By default it is the value given to
            `backward` or, with no model, the logged total loss.
        validation_loss: The name of the validation loss, or a list of names. By default it is
            chosen among the losses with "val", "eval" or "test" as a word in their name.
    """

    kind = "overfitting"
    rise: float = 0.1
    evaluations: int = 3
    loss: Names = None
    validation_loss: Names = None

    def prepare(self) -> None:
        self._training = MetricHistory()
        self._sets: dict[str, MetricHistory] = {}
        self._metric = MetricHistory()
        self._sign = 1
        self._terms: dict[str, MetricHistory] = {}
        self._shown: Finding | None = None
        self._reported: tuple[Finding, MetricHistory, float] | None = (
            None  # with the best until then
        )

    def check(self, block: Block) -> Iterator[Finding]:
        if not block.progress.is_supervised and self._reported is None:
            return
        self._training.update(block, training_loss(block.metric_names, self.loss))
        names = self.validation_loss or validation_losses(block.all_metric_names)
        self._sets = {name: self._sets.get(name) or MetricHistory() for name in names}
        if (metric := validation_metric(block.all_metric_names)) is not None:
            if metric.name != self._metric.name:
                self._metric = MetricHistory()
                self._sign = metric.sign
            self._metric.update(block, metric.name)
        changed = [curve for name, curve in self._sets.items() if curve.update(block, name)]
        for name in validation_terms(block.all_metric_names) if changed else ():
            self._terms.setdefault(name, MetricHistory()).update(block, name)
        for curve in self._sets.values() if block.is_last else changed:
            if self._reported is None:
                yield from self._evaluate(curve, block.is_last)
            elif self._reported[1] is curve:
                yield from self._revise(*self._reported)

    def _evaluate(self, curve: MetricHistory, is_last: bool) -> Iterator[Finding]:
        steps = curve.steps
        values = curve.values
        # With few evaluations the noise is unknown, so the rise must be steady.
        is_short = len(values) < self.evaluations + 3
        if len(values) <= self.evaluations - is_last or (is_short and not _rises_steadily(values)):
            return
        count = self.evaluations
        if is_last and is_short and values[-1] - values.min() > 3 * self.rise * abs(values.min()):
            count = max(count - 1, 1)
        lowest = values.min()
        if values[-count:].min() - lowest <= self.rise * max(lowest, 0):
            return  # the common case; the tests below are only stricter
        # Of many noisy values the lowest is luck, so the best is that of a running mean.
        width = max(1, len(values) // 10)
        smooth = np.convolve(values, np.ones(width) / width, "valid")
        best = smooth.min()
        at = int(smooth.argmin()) + width // 2
        now = min(values[-count:].min(), values[-max(count, width) :].mean())
        now = values[-count:].mean() if is_short else now
        noise = 0 if is_short else noise_of(values)
        # Near zero, a 10% rise is negligible compared with the total improvement. In a per-epoch
        # log, much of that came before the first evaluation, and shows only in the training loss.
        start = self._training.between(-np.inf, steps[0])[-1:].max(initial=values[0])
        least = max(self.rise * max(abs(best), start - best), 4 * noise)
        reach = max((steps[-1] - steps[at]) / 4, np.diff(steps).min())
        then = self._training.between(steps[at] - reach / 2, steps[at] + reach / 2)
        since = self._training.between(steps[-1] - reach, steps[-1])
        if now - best <= least or not len(then) or not len(since):
            return
        if self._is_outweighed(curve, steps[at]):
            return
        if since.mean() < then.mean() - self.rise / 2 * abs(then.mean()):
            finding = self.finding(
                step=int(steps[at]),
                where="",
                message=f"Overfitting from step {int(steps[at])}\n{curve.name} rose "
                f"from {best:.3g} to {values[-1]:.3g} by step {int(steps[-1])} (limit "
                f"{best + least:.3g}), while the training loss fell from {then.mean():.3g} to "
                f"{since.mean():.3g}.{self._others(curve)}",
                advice=f"keep the checkpoint from about step {int(steps[at])}. More data, "
                "augmentation, dropout or weight decay may let it train for longer.",
            )
            self._reported = finding, curve, best
            self._shown = self._beside_metric(finding)
            yield self._shown

    def _metric_change(self, step: float) -> tuple[float, float]:
        """Return the task's metric at its best until `step` and now, times its sign, or NaN."""
        before = self._sign * self._metric.between(-np.inf, step)
        after = self._sign * self._metric.between(step + 1, np.inf)[-self.evaluations :]
        if not len(before) or not len(after):
            return np.nan, np.nan
        return float(before.max()), float(np.median(after))

    def _is_outweighed(self, curve: MetricHistory, step: float) -> bool:
        """Return whether this is one loss of several, and the model has become no worse."""
        if self.validation_loss or is_total_loss(curve.name or ""):
            return False
        before, now = self._metric_change(step)
        is_term = curve.name in self._terms
        if now > before and (is_term or len(self._sets) > 1):
            return True
        if not is_term:
            return False
        terms = [term for term in self._terms.values() if len(term.values)]
        total = np.sum([np.interp(curve.steps, term.steps, term.values) for term in terms], 0)
        return bool(total[-self.evaluations :].min() <= total.min() * (1 + self.rise / 2))

    def _beside_metric(self, finding: Finding) -> Finding:
        """Return the finding as a note if the task's metric has improved since its step."""
        before, now = self._metric_change(finding.step)
        least = _CLEAR_GAIN * abs(before)
        if 0 < before <= 100 and len(values := self._metric.values) > 2:
            # An accuracy near its limit gains little, so it need only beat its noise.
            lacking = (1 if before <= 1 else 100) - before
            least = min(least, max(_CLEAR_GAIN * lacking, 2 * noise_of(values)))
        if not now - before > least:
            return finding
        return dataclasses.replace(
            finding,
            severity="note",
            message=f"{finding.message}\nBut {self._metric.name} has improved since then, so the "
            "model may only have become too confident.",
            advice=f"choose the checkpoint by {self._metric.name}, and not by the loss.",
        )

    def _others(self, first: MetricHistory) -> str:
        names = [
            name
            for name, curve in self._sets.items()
            if curve is not first
            and len(values := curve.values)
            and values[-self.evaluations :].min() - values.min() > self.rise * abs(values.min())
        ]
        more = f" and {len(names) - _MAX_NAMED} more" * (len(names) > _MAX_NAMED)
        return f"\nAlso over their best: {', '.join(names[:_MAX_NAMED])}{more}." if names else ""

    def _revise(self, finding: Finding, curve: MetricHistory, best: float) -> Iterator[Finding]:
        if self._is_outweighed(curve, finding.step):
            self._reported = None
            yield self.withdraw(finding)
        elif curve.values[-self.evaluations :].max() < best:
            self._reported = None
            yield dataclasses.replace(
                finding,
                severity="note",
                message=f"{curve.name} rose for a time after step {finding.step}\nBy step "
                f"{int(curve.steps[-1])} it was under its earlier best of {best:.3g}, so that was "
                "not overfitting.",
                advice="",
            )
        elif (shown := self._beside_metric(finding)) != self._shown:
            self._shown = shown
            yield shown


def _rises_steadily(values: Floats) -> bool:
    """Return whether the values have risen since their lowest, with no more than small dips."""
    since = values[values.argmin() :]
    return bool((np.diff(since) > -_STEADY_DIP * (since[-1] - since[0])).all())
