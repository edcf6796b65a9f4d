"""Detects slow steps: a slow data loader, and a run that slows down.

Timings are noisy, so these rules check spans of steps, and require a minimum of seconds lost.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tensorvitals.core.findings import Finding
from tensorvitals.core.records import STEP_PHASES, TIMING
from tensorvitals.core.utils.formatting import duration
from tensorvitals.rules.engine.block import Block, Floats
from tensorvitals.rules.engine.rule import Rule

SPAN = 25  # steps
LOADER_ADVICE = (
    "give the DataLoader more num_workers, with persistent_workers=True; and decode, tokenize or "
    "augment ahead of time."
)
BETWEEN_ADVICE = (
    "time the code between optimizer.step() and the next forward. If it builds the batch, do that "
    "ahead of time or in the background. If it logs or saves, do that less often."
)
PHASES = dict(
    zip(STEP_PHASES, ("input", "input", "forward", "forward", "backward", "optimizer"), strict=True)
)
_DATA, _BETWEEN, _ROLLOUT = map(STEP_PHASES.index, ("data", "between", "rollout"))
_MIN_ROLLOUT = 0.02  # of a step; from this on, the code between steps may be an environment's
PART_LABELS = {
    "data": "the wait for data",
    "between": "the code between steps",
    "rollout": "its rollouts",
    "forward": "forward",
    "backward": "backward",
    "tail": "the gradient exchange and the optimizer",
}
_SLOWDOWN_ADVICE = {
    "data": "look for a list or a cache that grows in the loop, and at the disk behind the loader.",
    "between": "look for a list or a cache that grows in the loop, and at what it logs or saves.",
    "tail": "look at the other ranks and the network, and at what the optimizer was given since.",
}
_SLOW_COMPUTE_ADVICE = (
    "see whether batches have grown, a graph is kept from step to step, or the device is throttled "
    "or shared. run.profile() shows which layers take the time."
)


def winsorized_mean(seconds: Floats) -> float:
    """Return the mean, with the highest tenth of the values clipped to the 90th percentile.

    A median would miss a loader with eight workers, which delays only every eighth step.
    """
    return float(np.minimum(seconds, np.quantile(seconds, 0.9, method="higher")).mean())


def has_rollouts(rollout_seconds: float, step_seconds: float) -> bool:
    return rollout_seconds > _MIN_ROLLOUT * step_seconds


class TimingSpan(NamedTuple):
    """The timings of `SPAN` consecutive steps."""

    step: int  # the first step
    parts: Floats  # the winsorized mean seconds of each of `STEP_PHASES`


class SpanSplitter:
    """Splits timings into spans, independently of the blocks in which they arrive."""

    def __init__(self) -> None:
        self._rest = np.empty(0, TIMING)

    def of(self, block: Block) -> list[TimingSpan]:
        timings = np.frombuffer(self._rest.tobytes() + block.timings.tobytes(), TIMING)
        whole = len(timings) - len(timings) % SPAN
        self._rest = timings[whole:]
        if not whole:
            return []
        seconds = np.sort(
            np.stack([timings[part][:whole].reshape(-1, SPAN) for part in STEP_PHASES], 1)
        )
        # As `winsorized_mean`, for all at once.
        parts = np.minimum(seconds, seconds[..., -1 - SPAN // 10, None]).mean(-1)
        parts[:, _ROLLOUT] = seconds[:, _ROLLOUT].mean(-1)  # one rollout may serve many steps
        return list(map(TimingSpan, timings["step"][:whole:SPAN].tolist(), parts))


class SlowStreak:
    """Accumulates the time lost in consecutive slow spans."""

    def __init__(self) -> None:
        self.since = 0
        self.steps = 0
        self.seconds = 0.0
        self._sum: Floats | float = 0.0

    def add(self, step: int, lost: float, values: Floats, steps: int = SPAN) -> None:
        self.since = self.since if self.steps else step
        self.steps += steps
        self.seconds += lost * steps
        self._sum = self._sum + values * steps

    def means(self) -> Floats:
        return np.asarray(self._sum / self.steps)


class DataBound(Rule):
    """Reports steps that spend much of their time waiting for data.

    That is time in a DataLoader or, outside RL, in the code between steps. All four thresholds must
    be reached. The finding is a note with no optimizer watched, and if there is a DataLoader but
    the time goes elsewhere.

    Args:
        share: The minimum wait, as a fraction of the step.
        wait: The minimum wait per step, in seconds.
        steps: The minimum number of consecutive steps. They are checked in spans of 25.
        seconds: The minimum total wait over those steps.
    """

    kind = "data_bound"
    share: float = 0.3
    wait: float = 0.01
    steps: int = 50
    seconds: float = 1.0

    def prepare(self) -> None:
        self._spans = SpanSplitter()
        self._streak = SlowStreak()
        self._is_reported = False
        self._has_rollouts = False

    def check(self, block: Block) -> Iterator[Finding]:
        for step, parts in [] if self._is_reported else self._spans.of(block):
            self._has_rollouts |= has_rollouts(parts[_ROLLOUT], parts.sum())
            is_acting = self._has_rollouts or block.progress.is_rl
            wait = parts[_DATA] + (0 if is_acting else parts[_BETWEEN])
            if wait < max(self.wait, self.share * parts.sum()):
                self._streak = SlowStreak()
                continue
            self._streak.add(step, wait, parts)
            if self._streak.steps >= self.steps and self._streak.seconds >= self.seconds:
                self._is_reported = True
                yield self._describe(self._streak, block.model.optimizers > 0, is_acting)
                return

    def _describe(self, streak: SlowStreak, sees_optimizer: bool, is_acting: bool) -> Finding:
        means = streak.means()
        total = means.sum()
        is_loader = is_acting or means[_DATA] >= min(means[_BETWEEN], self.share * total)
        wait = means[_DATA if is_loader else _BETWEEN]
        what = "waiting for data" if is_loader else "between the update and the next forward"
        if is_loader:
            detail = "went to the DataLoader."
        elif means[_DATA]:
            detail = f"went to the loop's own code, and {duration(means[_DATA])} to the DataLoader."
        else:
            detail = "went to the loop's own code, such as a function that builds the batch."
        if not (sees_optimizer or is_loader):
            detail += " With no optimizer watched, that includes the update."
        is_alarm = sees_optimizer and (is_loader or not means[_DATA])
        return self.finding(
            severity="warning" if is_alarm else "note",
            step=streak.since,
            where="",
            phase="input",
            message=f"{wait / total:.0%} of each step is spent {what}, from step {streak.since}\n"
            f"Over {streak.steps} steps, {duration(wait)} of {duration(total)} {detail}",
            advice=LOADER_ADVICE if is_loader else BETWEEN_ADVICE,
        )


class Slowdown(Rule):
    """Reports steps that take much longer than they did at their best.

    In RL, where episodes grow, it reports only an optimizer that has become slower.
    Rollouts are left out of the step.

    Args:
        factor: The minimum step time, as a multiple of the best.
        wait: The minimum extra time per step, in seconds.
        steps: The minimum number of consecutive steps. They are checked in spans of 25.
        seconds: The total time lost that makes a warning. From a fortieth of this, the finding is a
            note if one phase has 85% of the growth; a busy machine slows all phases alike.
    """

    kind = "slowdown"
    factor: float = 1.5
    wait: float = 0.01
    steps: int = 75
    seconds: float = 60.0

    def prepare(self) -> None:
        self._spans = SpanSplitter()
        self._streak = SlowStreak()
        self._previous: Floats | None = None
        self._best: Floats | None = None  # the fastest pace that lasted two spans
        self._note: Finding | None = None

    def check(self, block: Block) -> Iterator[Finding]:
        for step, parts in self._spans.of(block):
            parts[_ROLLOUT] = 0
            best = np.inf if self._best is None else self._best.sum()
            if parts.sum() >= max(self.factor * best, best + self.wait):
                self._streak.add(step, parts.sum() - best, parts)
                yield from self._evaluate(self._streak, block.progress.is_rl)
            else:
                self._streak = SlowStreak()
                if self._previous is not None:
                    level = max(self._previous, parts, key=np.sum)
                    self._best = level if level.sum() < best else self._best
            self._previous = parts

    def _evaluate(self, streak: SlowStreak, is_rl: bool) -> Iterator[Finding]:
        if streak.steps < self.steps or self._best is None:
            return
        growth = streak.means() - self._best
        # Episodes and answers grow as a policy learns, and so does all work on them.
        if is_rl and PHASES[STEP_PHASES[growth.argmax()]] != "optimizer":
            return
        if streak.seconds >= self.seconds:
            yield self._describe(streak, self._best, "warning")
            # From here on, the new pace is the one to compare with.
            self._best = None
            self._streak = SlowStreak()
            self._note = None
        elif (
            self._note is None
            and streak.seconds >= self.seconds / 40
            and growth.max() >= 0.85 * growth.sum()
        ):
            self._note = self._describe(streak, self._best, "note")
            yield self._note

    def _describe(self, streak: SlowStreak, before: Floats, severity: str) -> Finding:
        now = streak.means()
        at = int(np.argmax(now - before))
        return self.finding(
            severity=severity,
            step=streak.since,
            where="",
            phase=PHASES[STEP_PHASES[at]],
            message=f"Steps take {now.sum() / before.sum():.1f}× as long from step {streak.since}, "
            f"most of all in {PART_LABELS[STEP_PHASES[at]]}\n"
            f"A step went from {duration(before.sum())} to "
            f"{duration(now.sum())}, and that part from {duration(before[at])} to "
            f"{duration(now[at])}. In {streak.steps} steps it has cost {duration(streak.seconds)}.",
            advice=_SLOWDOWN_ADVICE.get(STEP_PHASES[at], _SLOW_COMPUTE_ADVICE),
        )
