"""Judges reinforcement learning by the metrics that it logs. This needs no model."""

import dataclasses
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tensorvitals.core import metric_roles
from tensorvitals.core.findings import Finding
from tensorvitals.rules.engine.block import Block
from tensorvitals.rules.engine.metric_history import MetricHistory
from tensorvitals.rules.engine.progress import Progress
from tensorvitals.rules.engine.rule import Rule
from tensorvitals.rules.engine.score_trend import Collapse

_MAX_COLLAPSES = 5
_MIN_HISTORY = 5  # values that show the usual level
_ROUNDING = 1e-3
_SOLVED = 0.9  # of a reward between 0 and 1
_KL_GROWTH = 30  # times the usual level
_REFERENCE_KL = 1.0  # nats; less is a small change, however fast it came
_CLIP_GROWTH = 0.35  # over the usual fraction
_SUDDEN = 0.5  # of a limit, which is enough if the value has also grown that much


class RewardCollapse(Rule):
    """Reports a reward that has lost three quarters of a large gain, or of a good start.

    It is an alarm once that has lasted a quarter as long as the run before it, or 200 values.
    Q-learning and SAC often dip and recover, so there it must last as long as the run before it. At
    the end of the run half of that is enough, and less is a note. So is a fall that a running mean
    might make by chance. If the reward recovers, the finding becomes a note.
    """

    kind = "reward_collapse"

    def prepare(self) -> None:
        self._open: tuple[Finding, Collapse] | None = None
        self._count = 0

    def check(self, block: Block) -> Iterator[Finding]:
        progress = block.progress
        score = progress.score
        if not progress.is_rl or score.metric is None:
            return
        if self._open is not None:
            finding, collapse = self._open
            if score.level > (collapse.peak + collapse.level) / 2:
                self._open = None
                message = f"{finding.message}\nIt had recovered by step {block.last}."
                yield dataclasses.replace(finding, severity="note", message=message, advice="")
        elif score.collapse is not None and self._count < _MAX_COLLAPSES:
            is_alarm = score.is_lasting(progress.patience / (2.0 if block.is_last else 1.0))
            if is_alarm or block.is_last:
                finding = self._describe(*score.metric, score.collapse, is_alarm)
                self._open = finding, score.collapse
                self._count += 1
                yield finding

    def _describe(self, name: str, sign: int, collapse: Collapse, is_alarm: bool) -> Finding:
        return self.finding(
            severity="warning" if is_alarm else "note",
            step=collapse.since,
            where="",
            message=f"The reward has collapsed, from step {collapse.since}\n"
            f"{name} was about {sign * collapse.peak:.3g} at step {collapse.peak_step}, and has "
            f"averaged {sign * collapse.level + 0.0:.3g} over its last {collapse.values:,} values.",
            advice=f"go back to a checkpoint from about step {collapse.peak_step}, and lower the "
            "learning rate or limit the updates more tightly. If it fell at once, check that the "
            "reward function and the environment still work.",
        )


class EntropyCollapse(Rule):
    """Reports a policy that has become nearly deterministic without having learned the task.

    Entropy also falls as a task is solved, so the finding is withdrawn if the reward improves. If
    no reward is logged, or it is near 1, it is a note. The entropy of continuous actions may be
    negative, and must fall under minus its highest value.

    Args:
        share: The limit for the entropy, as a fraction of its highest value.
        evaluations: The number of consecutive logged values that must be under the limit.
    """

    kind = "entropy_collapse"
    share: float = 0.05
    evaluations: int = 10

    def prepare(self) -> None:
        self._history = MetricHistory()
        self._reported: Finding | None = None

    def check(self, block: Block) -> Iterator[Finding]:
        progress = block.progress
        if not progress.is_rl or not (metric := metric_roles.policy_entropy(progress.names)):
            return
        history = self._history
        history.update(block, metric.name)
        if progress.score.has_improved:
            if self._reported is not None:
                yield self.withdraw(self._reported)
                self._reported = None
            return
        if self._reported is not None or len(history.values) <= self.evaluations:
            return
        values = history.values * metric.sign
        peak = values.max()
        limit = self.share * peak
        # The entropy of continuous actions passes 0 at an ordinary standard deviation.
        is_continuous = values.min() < -_ROUNDING * peak
        if is_continuous:
            limit = min(-peak, peak + math.log(self.share))
        begins = int(np.flatnonzero(values >= min(limit, peak))[-1]) + 1
        # Until it levels off, it may only be on its way to such values.
        approach = begins - int(np.flatnonzero(values[:begins] >= min(3 * limit, peak))[-1]) - 1
        needed = self.evaluations if is_continuous else max(self.evaluations, approach)
        # A reward that had improved before it collapsed has its own finding.
        score = progress.score
        was_solved = score.collapse is not None and score.collapse.has_gained
        if peak <= 0 or len(values) - begins < needed or was_solved:
            return
        since = int(history.steps[begins])
        may_be_solved = _SOLVED <= score.level <= score.peak <= 1
        self._reported = self.finding(
            severity="warning" if score.metric and not may_be_solved else "note",
            step=since,
            where="",
            message=f"The policy's entropy has collapsed, from step {since}\n"
            f"By {history.name} it fell from {peak:.3g} to {values[-1] + 0.0:.3g} (limit "
            f"{limit:.3g}). {_about_reward(progress)}",
            advice="the policy has stopped exploring. Lower the learning rate or add an entropy "
            "bonus, and check the bonus's sign and the scale of the advantages.",
        )
        yield self._reported


class _Limit(NamedTuple):
    """When a measure of the policy's change is too high."""

    lasting: float  # unless the reward improves
    sudden: float  # whatever the reward does, given the usual level


class KlRunaway(Rule):
    """Reports a policy that changes too fast, by its KL divergence or its clip fraction.

    A high level is a fault only if the reward is not improving. A rise far over the run's usual
    level is one unless the reward has risen with it: 30 times for a KL divergence, and by 0.35 for
    the clip fraction. The divergence from a reference policy has only that test, and must pass 1.

    Args:
        kl: The limit for the KL divergence between the policy before an update and after it.
        clip_share: The limit for the fraction of probability ratios that are clipped.
        evaluations: The number of consecutive logged values that are judged together.
    """

    kind = "kl_runaway"
    kl: float = 0.3
    clip_share: float = 0.6
    evaluations: int = 5

    def prepare(self) -> None:
        self._histories = [MetricHistory(), MetricHistory(), MetricHistory()]
        self._reported: Finding | None = None
        self._was_sudden = False

    def check(self, block: Block) -> Iterator[Finding]:
        progress = block.progress
        if not progress.is_rl or self._was_sudden:
            return
        if self._reported is not None and progress.score.has_improved:
            yield self.withdraw(self._reported)
            self._reported = None
        roles = metric_roles.update_kl, metric_roles.clip_fraction, metric_roles.reference_kl
        for index, (role, history) in enumerate(zip(roles, self._histories, strict=True)):
            added = history.update(block, role(progress.names))
            if added and self._reported is None:
                self._reported = self._judge(index, history, added, progress)
                if self._reported is not None:
                    yield self._reported

    def _limit(self, role: int, usual: float) -> _Limit:
        return [
            _Limit(self.kl, max(_KL_GROWTH * usual, _SUDDEN * self.kl)),
            _Limit(self.clip_share, usual + _CLIP_GROWTH),
            _Limit(np.inf, max(_KL_GROWTH * usual, _REFERENCE_KL)),
        ][role]

    def _judge(
        self, role: int, history: MetricHistory, added: int, progress: Progress
    ) -> Finding | None:
        values = history.values
        count = self.evaluations
        is_high = values[-added - count :] > min(self._limit(role, 0.0))
        if not is_high.any():
            return None  # the common case
        if progress.score.has_improved_since(history.steps[-added - count :][is_high][0]):
            return None  # the usual level is that of a policy that had not begun to learn
        for begins in range(max(len(values) - added - count + 1, 0), len(values) - count + 1):
            window = values[begins : begins + count]
            usual = float(np.median(values[:begins])) if begins >= _MIN_HISTORY else np.inf
            limit = self._limit(role, usual)
            median = np.median(window)  # updates that are too large are also erratic
            self._was_sudden = bool(window.min() > limit.sudden)
            if self._was_sudden:
                evidence = (
                    f"was at least {window.min():.3g} for {count} values in a row (limit "
                    f"{limit.sudden:.2g}). Before that it was about {usual:.2g}."
                )
            elif median > limit.lasting and not progress.score.has_improved:
                evidence = (
                    f"had a median of {median:.3g} over {count} values (limit {limit.lasting:g}). "
                    f"{_about_reward(progress)}"
                )
            else:
                continue
            since = int(history.steps[begins])
            headline, advice = _RUNAWAYS[role]
            return self.finding(
                severity="warning" if self._was_sudden or progress.score.metric else "note",
                step=since,
                where="",
                message=f"{headline}, from step {since}\n{history.name} {evidence}",
                advice=advice,
            )
        return None


_SMALLER_UPDATES = (
    "lower the learning rate or the number of epochs for each rollout, or stop them at a target "
    "KL. Check that the old log-probabilities come from the same policy, precision and dropout."
)
_RUNAWAYS = [
    ("Each update changes the policy too much", _SMALLER_UPDATES),
    ("Too many probability ratios are clipped", _SMALLER_UPDATES),
    (
        "The policy is running away from its reference",
        "raise the KL penalty or lower the learning rate, and read some samples: the policy may "
        "be exploiting the reward.",
    ),
]


class ZeroAdvantage(Rule):
    """Reports groups whose samples all get the same reward, which leaves GRPO nothing to learn.

    That is no fault if the reward has improved and is at its best, as every answer may be right.

    Args:
        share: The limit for the mean fraction of such groups.
        evaluations: The number of logged values over which the mean is taken.
    """

    kind = "zero_advantage"
    share: float = 0.98
    evaluations: int = 20

    def prepare(self) -> None:
        self._history = MetricHistory()
        self._reported: Finding | None = None

    def check(self, block: Block) -> Iterator[Finding]:
        progress = block.progress
        history = self._history
        name = metric_roles.zero_advantage_fraction(progress.names) if progress.is_rl else None
        if name is None or not (history.update(block, name) or block.is_last):
            return
        count = self.evaluations
        if block.is_last and len(history.values) >= count / 4:  # a short run, or a sparse log
            count = min(count, len(history.values))
        if len(history.values) < count:
            return
        fraction = history.values[-count:].mean()
        if self._reported is not None:
            if progress.score.has_improved and fraction < self.share:  # a hard task, at first
                yield self.withdraw(self._reported)
                self._reported = None
        elif fraction >= self.share and not self._is_solved(progress):
            informative = np.flatnonzero(history.values[:-count] < self.share)
            since = int(history.steps[informative[-1] + 1 if len(informative) else 0])
            self._reported = self.finding(
                severity="warning" if progress.score.metric else "note",
                step=since,
                where="",
                message=f"Every group has zero advantage, from step {since}\n"
                f"{name} averaged {fraction:.3g} over its last {count} values (limit "
                f"{self.share:g}), so the policy learns nothing. {_about_reward(progress)}",
                advice="print some samples with their rewards. Check that the reward function can "
                "parse them and that they are not cut short; then try easier prompts, larger "
                "groups or a higher temperature.",
            )
            yield self._reported

    def _is_solved(self, progress: Progress) -> bool:
        """A positive reward that has ever been lower, and never higher, may be the full reward."""
        score = progress.score
        rewards = score.history.values
        if not len(rewards):
            return False
        is_highest = rewards.min() < rewards.max() and score.level >= self.share * rewards.max() > 0
        return bool(score.is_at_best or is_highest)


def _about_reward(progress: Progress) -> str:
    score = progress.score
    if score.metric is None:
        return "No reward is logged, so it is unknown whether the task is solved."
    name, sign = score.metric
    return f"{name} is at {sign * score.level + 0.0:.3g}, and is not improving."
