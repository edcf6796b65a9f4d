"""Tells a warm-up that begins at a learning rate of 0 from a rate that stays there."""

from typing import Any

from tensorvitals.rules.engine.block import Block
from tensorvitals.rules.engine.rate_history import rate_names

MAX_RUN_EPOCHS = 2000  # a schedule that is longer than this counts steps
_ASSUMED_EPOCH_STEPS = 1000


class ZeroStart:
    """Follows the rates of all optimizers until one of them is not 0.

    A warm-up that is stepped by the epoch spends its whole first epoch at 0, so until that epoch
    has ended a rate of 0 is no fault.

    Attributes:
        since: The first step that has a rate.
        steps: How many steps from there had no rate but 0.
        rose_at: The first step with another rate.
        may_rise: Whether the rate is still 0, and a warm-up has had no turn to raise it.
        base_rate: The rate that the scheduler leads to, or 0 if none is known.
    """

    def __init__(self) -> None:
        self.since: int | None = None
        self.steps = 0
        self.rose_at: int | None = None
        self.may_rise = False
        self.base_rate = 0.0
        self._epoch_steps = _ASSUMED_EPOCH_STEPS
        self._is_due = False

    def update(self, block: Block) -> None:
        for fact in block.facts:
            if fact.kind == "schedule":
                self._notice_schedule(fact.data)
            elif fact.kind == "pass_start":  # a loader's second pass
                self._is_due = True
        if self.rose_at is not None:
            return
        curves = [block.metric(name) for own in rate_names(block).values() for name in own]
        if self.since is None:
            self.since = min((int(steps[0]) for steps, _ in curves), default=None)
        if self.since is None:
            return
        firsts = (int(step) for steps, rates in curves for step in steps[rates != 0][:1])
        self.rose_at = min(firsts, default=None)
        self.steps = (block.last + 1 if self.rose_at is None else self.rose_at) - self.since
        is_first_epoch = self.since <= 1 and self.steps <= self._epoch_steps
        is_due = self._is_due or block.is_last or not is_first_epoch
        self.may_rise = self.rose_at is None and not is_due

    def _notice_schedule(self, schedule: dict[str, Any]) -> None:
        self.base_rate = max(self.base_rate, schedule.get("base_rate") or 0.0)
        self._epoch_steps = schedule.get("epoch_batches") or self._epoch_steps
        counts_steps = (schedule.get("length") or 0) > MAX_RUN_EPOCHS
        self._is_due |= counts_steps or bool(schedule.get("position"))
