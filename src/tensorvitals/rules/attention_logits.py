"""Detects attention logits that run away, before the loss shows it."""

import math
from collections import deque
from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np

from tensorvitals.core.findings import Finding
from tensorvitals.core.metric_roles import training_loss
from tensorvitals.core.records import ATTENTION_ENTROPY, ATTENTION_MAX_LOGIT, RATE_FACTOR
from tensorvitals.core.utils.formatting import module_label
from tensorvitals.rules.engine.block import Block
from tensorvitals.rules.engine.layer_rule import also_affected
from tensorvitals.rules.engine.loss_trend import CONVERGED
from tensorvitals.rules.engine.rule import EarlyRule

_FIRST_SAMPLES = 3  # which give a layer's starting level
_LOSS_STEPS = 24
_LOSS_CHANGE = 0.03  # the least fraction that counts as a fall or a rise
_RECENT_GROWTH = 3.0  # the loss is judged over the steps in which the logits grew by this factor
_IF_LOSS_RISES = 0.4  # of the limit
_WHATEVER_THE_LOSS = 20.0  # times the limit
_AFTER_RECOVERY = 2.0  # the same, in a run that has proved unstable


class _Peak(NamedTuple):
    """A layer's largest logit so far, with the step and the loss at which it was reached."""

    step: int
    logit: float
    loss: float


class _LayerHistory:
    """Follows the largest logit over a layer's heads."""

    def __init__(self) -> None:
        self.start = 0.0
        self.previous = 0.0
        self.latest = 0.0
        self._samples = 0
        self._peaks: list[_Peak] = []  # each a tenth above the one before

    def add(self, peak: _Peak) -> None:
        self.previous = self.latest
        self.latest = peak.logit
        self._samples += 1
        if self.start <= 0:
            self.start = peak.logit
        elif self._samples <= _FIRST_SAMPLES:  # batches differ, but a runaway can begin at once
            self.start = min(max(self.start, peak.logit), 2 * self.start)
        # After a load of earlier weights, or one odd batch, the higher peaks no longer apply.
        while self._peaks and self._peaks[-1].logit > _RECENT_GROWTH * max(peak.logit, 1):
            self._peaks.pop()
        if not self._peaks or peak.logit > 1.1 * max(self._peaks[-1].logit, 1):
            self._peaks.append(peak)

    def before_growth(self) -> _Peak:
        """Return the last peak that was at most a third of the latest logit."""
        low = (peak for peak in reversed(self._peaks) if _RECENT_GROWTH * peak.logit <= self.latest)
        return next(low, self._peaks[0])


class AttentionLogits(EarlyRule):
    """Reports a head whose largest attention logit has grown large, while the loss has not fallen.

    The loss is judged over the steps in which the logit tripled. If it fell by 3%, as when a head
    sharpens on purpose, the finding is a note until the logit reaches 20 times the limit, or twice
    once a recovery has lowered the rate. If the loss is rising, 0.4 times the limit is enough.
    After the logits have come down, as after a rewind, a second runaway is a new finding.

    Args:
        limit: The largest logit that is accepted. Training typically suffers from about 1,000.
        factor: The least growth over the layer's first steps. Some pretrained models have large
            logits that stay as they are.
    """

    kind = "attention_logits"
    limit: float = 500.0
    factor: float = 4.0

    def prepare(self) -> None:
        self._layers: dict[str, _LayerHistory] = {}
        self._losses: deque[float] = deque(maxlen=_LOSS_STEPS)
        self._loss = math.nan  # their mean
        self._best_loss = math.inf
        self._reported: Finding | None = None

    def applies_to(self, signals: Collection[str]) -> bool:
        # The losses between two samples count too, or the mean would lag.
        return bool(self._layers) or ATTENTION_MAX_LOGIT in signals

    def check(self, block: Block) -> Iterator[Finding]:
        grid = block.stats(ATTENTION_MAX_LOGIT)
        self._add_losses(block)
        for row, step in enumerate(grid.steps.tolist()):
            logits = grid.max[row].tolist()
            largest: dict[str, int] = {}  # the column of each layer's largest logit
            for column, name in enumerate(grid.names):
                if math.isfinite(logits[column]) and (
                    name not in largest or logits[column] > logits[largest[name]]
                ):
                    largest[name] = column
            for name, column in largest.items():
                if name not in self._layers:
                    self._layers[name] = _LayerHistory()
                self._layers[name].add(_Peak(step, logits[column], self._loss))
            if largest and (finding := self._judge(block, row, largest)):
                if self._reported is not None:  # a note, which this alarm replaces
                    yield self.withdraw(self._reported)
                self._reported = finding
                yield finding

    def _add_losses(self, block: Block) -> None:
        self._losses.extend(block.curve(training_loss(block.metric_names))[1].tolist())
        if self._losses:
            self._loss = sum(self._losses) / len(self._losses)
        if len(self._losses) == _LOSS_STEPS:
            self._best_loss = min(self._best_loss, self._loss)

    def _judge(self, block: Block, row: int, columns: dict[str, int]) -> Finding | None:
        """Return a finding that is new, or that replaces the reported one with a graver one."""
        reported = self._reported
        level = (reported.measured or 0) if reported else 0
        highest = max(max(self._layers[n].latest, self._layers[n].previous) for n in columns)
        if highest < level / _RECENT_GROWTH:
            self._reported = None
            reported = None
        if highest < _IF_LOSS_RISES * self.limit:
            return None
        severities = {name: self._severity(block, name) for name in columns if self.covers(name)}
        names = [name for name, severity in severities.items() if severity == "warning"]
        if not names:
            names = [name for name, severity in severities.items() if severity and not reported]
        if not names or (reported and reported.is_alarm):
            return None
        where = max(names, key=lambda name: self._layers[name].latest)
        return self._describe(block, row, columns[where], severities[where] or "note", names)

    def _severity(self, block: Block, name: str) -> str | None:
        layer = self._layers[name]
        # One batch of odd inputs can give one large logit.
        has_lasted = layer.previous > max(self.factor * layer.start, self.limit / 2) / 3
        if not (has_lasted and layer.latest > self.factor * layer.start):
            return None
        before = layer.before_growth().loss
        has_fallen = before - self._loss > _LOSS_CHANGE * abs(before)
        highest = _AFTER_RECOVERY if RATE_FACTOR in block.all_metric_names else _WHATEVER_THE_LOSS
        is_well = has_fallen and layer.latest < highest * self.limit
        if is_well or block.progress.state == CONVERGED:
            return "note" if layer.latest > self.limit else None
        noise = 4 * float(np.std(self._losses or [0])) / math.sqrt(_LOSS_STEPS)
        is_rising = self._loss - self._best_loss > max(_LOSS_CHANGE * abs(self._best_loss), noise)
        limit = self.limit * (_IF_LOSS_RISES if is_rising else 1)
        return "warning" if layer.latest > limit else None

    def _describe(
        self, block: Block, row: int, column: int, severity: str, names: list[str]
    ) -> Finding:
        grid = block.stats(ATTENTION_MAX_LOGIT)
        where = grid.names[column]
        head = grid.series[column].slot
        layer = self._layers[where]
        before = layer.before_growth()
        entropy = block.beside(grid, ATTENTION_ENTROPY).mean[row, column]
        lines = [
            f"Attention logits are running away in head {head} of {module_label(where)}, from step "
            f"{before.step}",
            f"Its largest logit is {layer.latest:,.0f} at step {grid.steps[row]}. The layer's was "
            f"{before.logit:,.0f} at step {before.step}, and {layer.start:,.1f} at first. The "
            f"head's entropy is {entropy:.2f} nats, where 0 means one key for each query.",
        ]
        if math.isfinite(before.loss):
            lines.append(
                f"The loss went from {before.loss:.3g} to {self._loss:.3g} in those steps. It "
                "typically suffers from logits of 1,000, and diverges past 10,000."
            )
        if others := also_affected(names, where):
            lines.append(others)
        return self.finding(
            severity=severity,
            step=before.step,
            where=where,
            message="\n".join(lines),
            advice="normalise queries and keys (QK-norm), or lower the learning rate. A soft cap, "
            "as in 50 * tanh(logits / 50), or weight decay also bounds them.",
            signal=ATTENTION_MAX_LOGIT,
            slot=head,
            measured=layer.latest,
            threshold=self.limit,
        )
