"""Detects a sudden rise of the loss. Each value is checked before the optimizer acts on it."""

import dataclasses
import math
from collections import deque
from collections.abc import Iterator

import numpy as np

from tensorvitals.core.findings import Finding
from tensorvitals.core.metric_roles import training_loss, validation_losses
from tensorvitals.core.progress import ADVERSARIAL
from tensorvitals.core.records import OBJECTIVE, RECOVERY, RESTARTING_ACTIONS, Fact
from tensorvitals.core.utils.formatting import module_label
from tensorvitals.rules.engine.adam_ratios import HighAdamRatios
from tensorvitals.rules.engine.block import Block, Floats
from tensorvitals.rules.engine.circumstances import Circumstances
from tensorvitals.rules.engine.layer_rule import pad_columns
from tensorvitals.rules.engine.progress import Progress
from tensorvitals.rules.engine.rule import Names, Rule

_WARM_UP_VALUES = 12  # before the first value is checked
_LAG = 3  # the latest values stay out of the baseline, as they may be the start of a spike
_EPISODE = 100  # steps within which another spike counts as the same one
_EPISODE_VALUES = 10  # the same in values, for a loss that is logged rarely
_ADVERSARIAL_FACTOR = 8  # the losses of a GAN swing widely as each side gains the upper hand
_RL_FACTOR = 1e6  # a first reward, or a new target network, can multiply the loss by thousands
_MAX_EQUAL_SPIKES = 3  # after these, only a spike twice as high is reported
_MAX_LOSSES_A_STEP = 256
_STEPS_BEFORE = 10  # that a layer is compared with
_MIN_EVALUATIONS = 8  # that the next one is compared with
_MAX_EVALUATIONS = 16


class LossBaseline:
    """Running estimates of one loss's level and noise."""

    def __init__(self) -> None:
        self.level = 0.0
        self.variance = 0.0
        self.first = 0.0
        self.jitter = 0.0
        self.count = 0
        self.latest: deque[float] = deque()

    def noise(self) -> float:
        """Return the noise. A steeply falling loss stays under its level, so only jitter counts."""
        return max(math.sqrt(self.variance), self.jitter)

    def update(self, value: float) -> float:
        """Add a value. Return how far the one added `_LAG` calls ago was above the level."""
        self.latest.append(value)
        if len(self.latest) <= _LAG:
            return 0.0
        value = self.latest.popleft()
        self.count += 1
        if self.count == 1:
            self.level = value
            self.first = abs(value)
        excess = value - self.level
        # The mean step from one value to the next is about a standard deviation. What the
        # following step repeats is a trend, and not noise.
        step = self.latest[0] - value
        jitter = min(abs(step), abs(self.latest[1] - self.latest[0] - step))
        self.jitter += (jitter - self.jitter) / min(self.count, 16)
        self.level += excess / min(self.count, 5)
        # Only rises count as noise, so that a steep fall at the start hides nothing.
        self.variance += (2 * max(excess, 0) * excess - self.variance) / min(self.count, 128)
        return excess


class LossSpike(Rule):
    """Reports a sudden rise of the training loss, or of a validation loss.

    The training loss is checked from its 16th value on. A rise must pass both thresholds below, and
    be twice any recent rise. A validation loss is checked from its 9th value on. It must also
    triple, and is reported only if the training loss had no spike. A GAN's losses must rise 8 times
    as far relative to their level, and a loss in RL a million times its level. A rise just after
    the weights are copied to a target network is no spike, and one that follows the fading in of a
    term of the loss is a note.

    Args:
        sigmas: The minimum rise, in standard deviations of the loss's noise.
        rise: The minimum rise, as a fraction of the loss's level or of the first loss, whichever is
            larger.
        loss: The name of the training loss, or a list of names. By default it is the value given to
            `backward` or, with no model, the logged total loss.
        validation_loss: The name of the validation loss, or a list of names. By default it is
            chosen among the losses with "val", "eval" or "test" as a word in their name.
    """

    kind = "loss_spike"
    sigmas: float = 15.0  # losses have heavy tails: healthy runs reach 12
    rise: float = 0.25
    loss: Names = None
    validation_loss: Names = None

    def prepare(self) -> None:
        # By index within the step: a GAN has two losses.
        self._baselines: dict[int, LossBaseline] = {}
        self._earlier_first = 0.0  # the run's first loss, if the baselines began later
        self._name: str | None = None
        self._loss_names: list[str] = []
        self._step = -1
        self._index_in_step = 0
        self._has_several_optimizers = False
        self._is_gan = False
        self._progress: Progress | None = None  # known from the first block on
        self._largest_rise = 0.0
        self._highest_spike = 0.0
        self._spikes = 0
        self._last_spike = -math.inf
        self._values_since_spike = math.inf
        self._evaluations: dict[str, deque[tuple[int, float]]] = {}
        self._validation_spikes: list[tuple[int, float]] = []
        self._circumstances = Circumstances()
        self._adam_ratios = HighAdamRatios()
        self._unexplained: list[Finding] = []
        self._earlier: dict[str, Floats] = {}  # the last rows of RMS, by signal

    def notice(self, fact: Fact) -> list[Finding]:
        if fact.kind != "loss":
            self._circumstances.notice(fact)
            if fact.kind == "parameters":
                self._has_several_optimizers = fact.data["optimizers"] > 1
            elif fact.kind == RECOVERY and fact.data["action"] in RESTARTING_ACTIONS:
                self._earlier_first = self._first(self._baselines.get(0))
                self._baselines = {}  # earlier weights have a higher loss
            elif fact.kind == "resume" and fact.data["first"] and self._name == OBJECTIVE:
                losses = filter(math.isfinite, map(float, fact.data["first"]["losses"]))
                self._earlier_first = abs(next(losses, 0.0))
            elif fact.kind == RECOVERY and fact.data["action"] == "trial":
                self._last_spike = fact.step  # it runs on earlier weights too
            return []
        if not self._is_tracked(fact.data["name"]):
            return []
        self._index_in_step = self._index_in_step + 1 if fact.step == self._step else 0
        self._step = fact.step
        value = fact.data["value"]
        if (
            not abs(value) < 1e150 or self._index_in_step >= _MAX_LOSSES_A_STEP
        ):  # NaN has its own rule
            return []
        if not value:  # a step without signal, as when all rewards are equal, sets no level
            return []
        baseline = self._baselines.get(self._index_in_step) or self._baselines.setdefault(
            self._index_in_step, LossBaseline()
        )
        self._values_since_spike += self._index_in_step == 0
        rise = value - baseline.level
        found = []
        # The first test is the cheap one, and nearly every value stops there.
        if rise > 2 * self._largest_rise and rise > (threshold := self._spike_threshold(baseline)):
            found = self._report(fact.step, value, baseline)
            value = baseline.level + threshold / 2  # one spike must not hide the next
        fading = 1 - 0.002 / len(self._baselines)
        self._largest_rise = max(self._largest_rise * fading, baseline.update(value))
        return found

    def check(self, block: Block) -> Iterator[Finding]:
        self._progress = block.progress
        self._is_gan = block.progress.measure.kind == ADVERSARIAL
        evaluated = self.validation_loss or validation_losses(block.all_metric_names)
        for name in () if block.progress.is_rl else evaluated:
            before = self._evaluations.setdefault(name, deque(maxlen=_MAX_EVALUATIONS))
            for step, value in zip(*(part.tolist() for part in block.curve(name)), strict=True):
                # Nearly every value fails to double.
                if len(before) >= _MIN_EVALUATIONS and value - before[-1][1] > abs(before[-1][1]):
                    yield from self._check_evaluation(name, step, value, before)
                before.append((step, value))
        findings = self._unexplained
        self._unexplained = []
        sizes = {}
        for signal in ("input", "output"):
            rms = block.stats(signal).rms
            earlier = pad_columns(self._earlier.get(signal, rms[:0]), rms.shape[1], np.nan)
            sizes[signal] = np.vstack([earlier, rms])
            self._earlier[signal] = sizes[signal][-_STEPS_BEFORE:]
        self._adam_ratios.update(block)
        for finding in findings:
            # Asked again, since a step's facts may be read after its loss.
            if (explained := self._explained(finding)) is not finding:
                yield explained
            elif finding.step in block.steps and block.stats("output").series:
                signal, change = self._first_change(block, sizes, finding.step)
                located = dataclasses.replace(finding, message=f"{finding.message}\n{change}")
                yield located if signal == "input" else self._adam_ratios.explain(located)

    def _check_evaluation(
        self, name: str, step: int, value: float, before: deque[tuple[int, float]]
    ) -> Iterator[Finding]:
        values = np.array([earlier for _, earlier in before])
        level = np.median(values)
        noise = np.sqrt(np.square(np.diff(values)).mean() / 2)
        first = self._first(self._baselines.get(0))
        threshold = max(self.sigmas * noise, 2 * abs(level), self.rise * first)
        if value - level <= threshold * (_ADVERSARIAL_FACTOR if self._is_gan else 1):
            return
        spikes = self._validation_spikes
        # The weights are the same for every set, and one spike may be seen in several evaluations.
        last_reported = max([self._last_spike, *(at for at, _ in spikes)])
        is_repeat = len(spikes) >= _MAX_EQUAL_SPIKES and value < 2 * max(v for _, v in spikes)
        if last_reported < before[-1][0] and not is_repeat:
            spikes.append((step, value))
            yield self.finding(
                step=step,
                where="",
                message=f"Validation loss spike at step {step}\n{name} rose from about {level:.3g} "
                f"to {value:.3g}. Its usual noise is {noise:.2g} (limit {self.sigmas:g} times "
                "that). No spike was found in the training loss.",
                advice="do not keep this checkpoint. Look at what differs in evaluation, such as "
                "the running statistics of batch norm, and try a lower learning rate.",
            )

    def _first(self, baseline: LossBaseline | None) -> float:
        """Return the first loss. Beside a converged model's own, any hard batch is a spike."""
        return max(self._earlier_first, 0.0 if baseline is None else baseline.first)

    def _spike_threshold(self, baseline: LossBaseline) -> float:
        if baseline.count < _WARM_UP_VALUES:
            return math.inf
        if self._progress is not None and self._progress.is_rl:
            return _RL_FACTOR * max(abs(baseline.level), baseline.first, 1)
        is_adversarial = self._is_gan or (self._has_several_optimizers and len(self._baselines) > 1)
        return max(
            # A small sample can underestimate the noise.
            self.sigmas * baseline.noise() * (1 + 10 / baseline.count),
            self.rise
            * max(abs(baseline.level), self._first(baseline))
            * (_ADVERSARIAL_FACTOR if is_adversarial else 1),
        )

    def _is_tracked(self, name: str) -> bool:
        """Return whether `name` is the one loss that is tracked, so that a spike is one finding."""
        if name not in self._loss_names:
            self._loss_names.append(name)
            if (best := training_loss(self._loss_names, self.loss)) != self._name:
                self._name = best
                self._baselines = {}
                self._earlier_first = 0.0
                self._step = -1
                self._largest_rise = 0.0
        return name == self._name

    def _report(self, step: int, value: float, baseline: LossBaseline) -> list[Finding]:
        is_same_episode = (
            step - self._last_spike <= _EPISODE or self._values_since_spike <= _EPISODE_VALUES
        )
        self._last_spike = step
        self._values_since_spike = 0
        is_repeat = self._spikes >= _MAX_EQUAL_SPIKES and value < 2 * self._highest_spike
        has_new_targets = self._progress is not None and self._progress.follows_copy(step)
        if is_same_episode or is_repeat or has_new_targets:
            return []
        self._spikes += 1
        self._highest_spike = max(self._highest_spike, value)
        is_objective = self._name == OBJECTIVE
        noise = baseline.noise()
        finding = self.finding(
            step=step,
            where="",
            micro_batch=self._index_in_step if is_objective else None,
            message=f"Loss spike at step {step}\n"
            f"{'The loss' if is_objective else self._name} rose from about {baseline.level:.3g} "
            f"to {value:.3g}. Its usual noise is {noise:.2g} (limit {self.sigmas:g} times that).",
            advice="look at this step's batch and its targets. If the loss stays high or spikes "
            "again, lower the learning rate or clip the gradients.",
        )
        self._unexplained.append(finding)
        return [self._explained(finding)]

    def _explained(self, finding: Finding) -> Finding:
        """Replace the advice to look at the batch, if something else explains the spike."""
        if (cause := self._circumstances.before(finding.step)) is None:
            return finding
        message = f"{finding.message}\n{cause.evidence}"
        severity = "note" if cause.is_intended else finding.severity
        return dataclasses.replace(finding, severity=severity, message=message, advice=cause.advice)

    def _first_change(self, block: Block, sizes: dict[str, Floats], step: int) -> tuple[str, str]:
        """Return the signal that moved first, or "", and a sentence on it."""
        for signal, rms in sizes.items():
            row = len(rms) - int((block.steps >= step).sum())
            before = rms[max(row - _STEPS_BEFORE, 0) : row]
            low, high = (f.reduce(before, 0, initial=np.nan) for f in (np.fmin, np.fmax))
            margin = np.maximum(2 * (high - low), high / 4)
            for column in np.flatnonzero((rms[row] > high + margin) | (rms[row] < low - margin)):
                if self.covers(name := block.stats(signal).series[column].name):
                    return signal, (
                        f"The first to move was the {signal} of {module_label(name)}: "
                        f"its RMS went from {(low[column] + high[column]) / 2:.3g} "
                        f"to {rms[row, column]:.3g}."
                    )
        return "", "No input or layer changed much in size, which points to the targets."
