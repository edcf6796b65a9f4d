"""Finds what logged values alone show of NaN, of zero gradients and of a rate of zero.

A watched model shows each of these directly, so its logged values are not checked for them.
"""

import dataclasses
import math
from collections import defaultdict, deque
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from tensorvitals.core import metric_roles as roles
from tensorvitals.core.findings import Finding, Withdrawn
from tensorvitals.core.utils.formatting import counted, first_few
from tensorvitals.rules.engine.block import Block, Floats, Mask

# Values of a finding's `cause`.
ZERO_LOSS = "zero_loss"
NAN_GRADIENTS = "nan_gradients"

_KEPT_LOSSES = 64  # of each end of a stretch
_MIN_VALUES = 5
_MIN_STEPS = 40  # a loss scale that starts too high overflows for up to about 20
_FADED_FRACTION = 0.02  # of the first loss; from there it may be rounded to 0
_MAX_METRICS = 64


class Stretch:
    """The latest consecutive values of a metric for which a condition holds.

    Attributes:
        since: The step of the first, or None if the condition does not hold now.
        before: The few values that came before it.
        has_recurred: Whether an earlier stretch has ended.
    """

    def __init__(self) -> None:
        self.since: int | None = None
        self.count = 0
        self.steps = 0
        self.before: deque[float] = deque(maxlen=_MIN_VALUES)
        self.has_recurred = False
        self._first_losses: list[float] = []
        self._last_losses: deque[float] = deque(maxlen=_KEPT_LOSSES)

    def update(self, block: Block, steps: NDArray[np.int64], values: Floats, holds: Mask) -> None:
        if not holds.all():
            end = int(np.flatnonzero(~holds)[-1]) + 1
            self.has_recurred |= self.since is not None or bool(holds[:end].any())
            self.before.extend(values[~holds][-_MIN_VALUES:].tolist())
            self.since = None
            self.count = 0
            self._first_losses = []
            self._last_losses.clear()
            steps = steps[end:]
        if len(steps):
            self.since = int(steps[0]) if self.since is None else self.since
            self.count += len(steps)
            self.steps = int(steps[-1]) - self.since + 1
        if self.since is not None:
            at, losses = block.curve(block.progress.loss_name)
            own = losses[at >= self.since].tolist()
            self._first_losses = (self._first_losses + own)[:_KEPT_LOSSES]
            self._last_losses.extend(own)

    def has_lasted(self, block: Block, steps: int = _MIN_STEPS) -> bool:
        """Return whether it is long enough to judge. A log's steps may be whole epochs."""
        return self.count >= _MIN_VALUES and (self.steps >= steps or block.is_last)

    @property
    def is_loss_zero(self) -> bool:
        return len(self._last_losses) >= 2 and not (self._last_losses[-1] or self._last_losses[-2])

    @property
    def is_loss_level(self) -> bool:
        """Whether the loss has not fallen during the stretch by more than its noise."""
        if (half := len(self._first_losses) // 2) < 2:
            return False
        early = np.array(self._first_losses[:half])
        late = np.array(self._last_losses)[-half:]
        noise = np.abs(np.diff(late)).mean()
        return bool(early.mean() - late.mean() <= 2 * noise * math.sqrt(2 / half))


class _Check:
    """Base class for a check with at most one standing finding, which is a note once it ends."""

    kind: str

    def __init__(self) -> None:
        self._standing: Finding | None = None

    @property
    def has_alarm(self) -> bool:
        return self._standing is not None

    def check(self, block: Block) -> Iterator[Finding]:
        if block.model.is_watched:
            return
        found = self._find(block)
        earlier = self._standing
        if earlier and not (found and found.step == earlier.step):
            self._standing = None
            if found and found.step < earlier.step:
                yield Withdrawn(**vars(earlier))
            else:
                message = f"{earlier.message}\nBy step {block.last} it no longer held."
                yield dataclasses.replace(earlier, severity="note", message=message, advice="")
        # The last block brings the counts in the message up to date.
        if found and (self._standing is None or block.is_last):
            self._standing = found
            yield found

    def _find(self, block: Block) -> Finding | None:
        raise NotImplementedError

    def _finding(
        self, since: int | None, what: str, evidence: str, advice: str, **fields: str
    ) -> Finding:
        finding = Finding(
            kind=self.kind,
            severity="warning",
            step=since or 0,
            where="",
            message=f"{what}, from step {since}\n{evidence}",
            advice=advice,
        )
        return dataclasses.replace(finding, **fields)  # type: ignore[arg-type]


class LoggedNan(_Check):
    """Finds a NaN that no logged loss shows: in the gradient norm, or in a log that has no loss."""

    kind = "nonfinite"

    def __init__(self) -> None:
        super().__init__()
        self._stretches: dict[str, Stretch] = defaultdict(Stretch)

    def _find(self, block: Block) -> Finding | None:
        names = block.all_metric_names
        norm = roles.gradient_norm(names)
        # In RL a mean is NaN whenever no episode has ended.
        has_no_loss = block.progress.loss_name is None and not block.progress.is_rl
        others = [n for n in names[:_MAX_METRICS] if not roles.is_loss(n)] if has_no_loss else []
        for name in {*others, *([norm] if norm else [])}.intersection(block.metric_names):
            steps, values = block.metric(name)
            self._stretches[name].update(block, steps, values, ~np.isfinite(values))
        if norm and (found := self._in_norm(block, norm)):
            return found
        # One that is NaN from the start, or now and then, is so by design.
        lost = {
            name: stretch.since
            for name in others
            if (stretch := self._stretches[name]).since is not None
            and stretch.before
            and stretch.count >= (2 if block.is_last else _MIN_VALUES)
            and not stretch.has_recurred
        }
        if not lost:
            return None
        first = min(lost, key=lost.__getitem__)
        return self._finding(
            lost[first],
            f"The logged {first} is NaN or Inf",
            f"It was finite until then. The log has no loss, and {first_few(list(lost), 4)} "
            "stayed NaN or Inf.",
            "check the data and the learning rate at this step, and how this value is computed.",
        )

    def _in_norm(self, block: Block, name: str) -> Finding | None:
        stretch = self._stretches[name]
        evidence = f"{name} has been NaN or Inf for {counted(stretch.count, 'value')} in a row"
        if stretch.is_loss_zero and (not block.progress.is_rl or stretch.has_lasted(block)):
            evidence += (
                ", with a loss of exactly 0. That is how transformers' Trainer logs a NaN loss."
            )
        # The norm of a healthy float16 run is NaN in each step that is skipped, and so is a mean.
        elif stretch.has_lasted(block) and stretch.steps >= _MIN_STEPS and stretch.is_loss_level:
            evidence += ", and the loss has not fallen. A loss scaler skips every such update."
        else:
            return None
        return self._finding(
            stretch.since,
            "The gradients are NaN or Inf",
            evidence,
            "use bfloat16 in place of float16, or a lower learning rate, and check the data at "
            "this step. vitals.watch(model, optimizer) finds the op and the line.",
            severity="error",
            cause=NAN_GRADIENTS,
        )


class LoggedZeros(_Check):
    """Finds a logged loss or gradient norm that stays exactly zero."""

    kind = "no_gradient"

    def __init__(self) -> None:
        super().__init__()
        self._loss = Stretch()
        self._norm = Stretch()
        self._norms: deque[float] = deque(maxlen=_MIN_VALUES)

    def _find(self, block: Block) -> Finding | None:
        progress = block.progress
        norm = roles.gradient_norm(block.all_metric_names)
        for stretch, name in (self._loss, progress.loss_name), (self._norm, norm):
            steps, values = block.metric(name or "")
            stretch.update(block, steps, values, values == 0)
        self._norms.extend(values[-_MIN_VALUES:].tolist())
        is_solved = progress.is_rl and progress.score.is_at_best
        if is_solved or self._has_faded(self._loss, progress.loss.first):
            return None
        advice = (
            "look for a factor of zero in the loss: labels that are all ignored, as when "
            "truncation leaves only the prompt, rewards that are all equal, or a loss weight of 0."
        )
        # GRPO's loss is 0 while it has a gradient. DeepSpeed repeats its last norm after a NaN.
        is_norm_idle = all(value == self._norms[0] for value in self._norms)
        is_known = self._norm.count >= _MIN_VALUES or progress.is_supervised
        if self._loss.has_lasted(block) and is_norm_idle and is_known:
            evidence = f"{progress.loss_name} has been 0 for {counted(self._loss.count, 'value')}"
            if self._norm.count:
                evidence += f", and so has {norm}. Nothing is being trained."
            else:
                evidence += ". It may be NaN, which transformers' Trainer logs as 0."
            what = "The loss is exactly zero"
            return self._finding(self._loss.since, what, evidence, advice, cause=ZERO_LOSS)
        # Some trainers log 0 when they do not compute the norm, and a small one is rounded to 0.
        was_large = bool(self._norm.before) and min(self._norm.before) > 0.01
        if self._norm.has_lasted(block) and was_large and self._norm.is_loss_level:
            evidence = f"{norm} has been 0 for {counted(self._norm.count, 'value')}, and the loss "
            what = "Every gradient is exactly zero"
            advice = "look for dead or saturated units, and try a lower learning rate."
            return self._finding(self._norm.since, what, f"{evidence}has not fallen.", advice)
        return None

    def _has_faded(self, loss: Stretch, first: float) -> bool:
        """Return whether the loss converged to 0, as one that is rounded or has a hinge can."""
        return bool(loss.before) and (
            min(map(abs, loss.before)) <= _FADED_FRACTION * first and loss.before[-1] < first
        )


class LoggedZeroRate(_Check):
    """Finds a logged learning rate that is zero throughout, or for over a third of the run."""

    kind = "bad_schedule"

    def __init__(self, steps: int) -> None:
        super().__init__()
        self._steps = steps
        self._rate = Stretch()
        self._first: int | None = None

    def _find(self, block: Block) -> Finding | None:
        name = roles.learning_rate(block.all_metric_names)
        steps, rates = block.curve(name)
        if self._first is None and len(steps):
            self._first = int(steps[0])
        zero = self._rate
        zero.update(block, steps, rates, rates == 0)
        # A rate that is printed with too few digits is 0 too, but then the loss goes on falling.
        if not zero.has_lasted(block, self._steps) or not zero.is_loss_level or zero.is_loss_zero:
            return None
        evidence = f"{name} has been 0 for {counted(zero.steps, 'step')}, and the loss is level."
        if not zero.before:
            return self._finding(
                zero.since,
                "The learning rate is zero",
                evidence,
                "check the rate and that its warm-up advances. Under float16, a scheduler also "
                "waits while every update is skipped.",
                phase="optimizer",
            )
        is_rounded = zero.before[-1] == 10.0 ** round(math.log10(abs(zero.before[-1])))
        if is_rounded or 2 * zero.steps < (zero.since or 0) - (self._first or 0):
            return None
        return self._finding(
            zero.since,
            "The learning rate's schedule ran out",
            evidence,
            "make the schedule as long as the run. Check whether its length is in epochs or steps.",
            phase="optimizer",
        )
