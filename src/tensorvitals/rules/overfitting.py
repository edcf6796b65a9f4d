"""Detects a validation loss that rises while the training loss falls."""

import dataclasses
from collections.abc import Iterator

import numpy as np

from tensorvitals.core.findings import Finding
from tensorvitals.core.metric_roles import training_loss, validation_losses
from tensorvitals.rules.engine.block import Block
from tensorvitals.rules.engine.metric_history import MetricHistory
from tensorvitals.rules.engine.rule import Names, Rule

_MAX_NAMED = 5


class Overfitting(Rule):
    """Reports a validation loss that rises while the training loss keeps falling.

    The finding becomes a note if `evaluations` later values in a row beat the earlier best.

    Args:
        rise: The minimum rise over the best validation loss, as a fraction of that best or of the
            improvement so far, whichever is larger. The rise must also be four times the noise.
        evaluations: The number of consecutive evaluations that must be that high.
        loss: The name of the training loss, or a list of names. By default it is the value given to
            `backward` or, with no model, the shortest metric name that contains "loss".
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
        self._reported: tuple[Finding, MetricHistory, float] | None = (
            None  # with the best until then
        )

    def check(self, block: Block) -> Iterator[Finding]:
        self._training.update(block, training_loss(block.metric_names, self.loss))
        names = self.validation_loss or validation_losses(block.all_metric_names)
        self._sets = {name: self._sets.get(name) or MetricHistory() for name in names}
        for curve in [curve for name, curve in self._sets.items() if curve.update(block, name)]:
            if self._reported is None:
                yield from self._evaluate(curve)
            elif self._reported[1] is curve:
                yield from self._retract(*self._reported)

    def _evaluate(self, curve: MetricHistory) -> Iterator[Finding]:
        steps = curve.steps
        values = curve.values
        if len(values) < self.evaluations + 3:
            return
        lowest = values.min()
        if values[-self.evaluations :].min() - lowest <= self.rise * max(lowest, 0):
            return  # the common case; the tests below are only stricter
        # Of many noisy values the lowest is luck, so the best is that of a running mean.
        width = max(1, len(values) // 10)
        smooth = np.convolve(values, np.ones(width) / width, "valid")
        best = smooth.min()
        at = int(smooth.argmin()) + width // 2
        latest = values[-max(self.evaluations, width) :]
        now = min(values[-self.evaluations :].min(), latest.mean())
        noise = np.median(np.abs(np.diff(values, 2))) * 0.6  # as a standard deviation
        # Near zero, a 10% rise is negligible compared with the total improvement. In a per-epoch
        # log, much of that came before the first evaluation, and shows only in the training loss.
        start = self._training.between(-np.inf, steps[0])[-1:].max(initial=values[0])
        least = max(self.rise * max(abs(best), start - best), 4 * noise)
        reach = max((steps[-1] - steps[at]) / 4, np.diff(steps).min())
        then = self._training.between(steps[at] - reach / 2, steps[at] + reach / 2)
        since = self._training.between(steps[-1] - reach, steps[-1])
        if now - best <= least or not len(then) or not len(since):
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
            yield finding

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

    def _retract(self, finding: Finding, curve: MetricHistory, best: float) -> Iterator[Finding]:
        if curve.values[-self.evaluations :].max() < best:
            self._reported = None
            yield dataclasses.replace(
                finding,
                severity="note",
                message=f"{curve.name} rose for a time after step {finding.step}\nBy step "
                f"{int(curve.steps[-1])} it was under its earlier best of {best:.3g}, so that was "
                "not overfitting.",
                advice="",
            )
