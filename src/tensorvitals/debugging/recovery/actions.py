"""Reports each action of a recovery as a fact and a finding."""

from typing import Any

from tensorvitals.core.findings import Finding
from tensorvitals.core.records import RECOVERY, Fact
from tensorvitals.core.utils.formatting import StepRanges, counted
from tensorvitals.pipeline.dispatcher import RecordDispatcher

_SAME_EPISODE = 1000  # steps from one skip to the next


class ActionLog:
    """Words the findings. Skips that follow each other closely are one finding."""

    def __init__(self, dispatcher: RecordDispatcher) -> None:
        self.latest: Finding | None = None
        self._dispatcher = dispatcher
        self._skipped = StepRanges()
        self._first_reason = ""
        self._trial = ""

    def skip(self, step: int, reason: str) -> None:
        if not self._skipped.count or step - self._skipped.last > _SAME_EPISODE:
            self._end_skips()
            self._first_reason = f"At step {step} {reason}."
            self._trial = ""
        if not self._skipped.count or step > self._skipped.last + 1:
            self._fact(step, "skip")
        self._skipped.add(step)
        self._announce(
            self._skipped.first,
            "skip",
            f"Recovery skipped {self._skipped}",
            f"{self._first_reason} A skipped step changes no weight, buffer or optimizer state.",
            self._trial,
            advice="look at the batches of these steps.",
        )

    def trial(self, step: int, of_step: int) -> None:
        """Note that the coming `step` runs on a snapshot."""
        self._fact(step, "trial", to_step=of_step)
        self._trial = (
            f"Step {step} ran on the weights of step {of_step}, to tell bad data from damage."
        )

    def leave_alone(self, step: int) -> None:
        """Note that a jump of the loss lasts. Nothing was changed, so there is no finding."""
        self._fact(step, "accept")

    def accept(self, step: int, reason: str, skips: int) -> None:
        self._end_skips()
        self._fact(step, "accept")
        self._announce(
            step,
            "accept",
            f"Recovery trains on the changed data, from step {step}",
            f"After {counted(skips, 'skipped step')}, {reason}. This is now the usual range.",
            advice="if this data is corrupt, stop the run, or raise vitals.Recovery's max_skips.",
        )

    def rewind(
        self, step: int, reason: str, to_step: int | None, factor: float | None, attempt: str
    ) -> None:
        """Report a restore, a lower rate, or both."""
        self._end_skips()
        action = "lower_rate" if to_step is None else "restore"
        self._fact(step, action, to_step=to_step, rate_factor=factor)
        done = [] if to_step is None else [f"restored the state of step {to_step}"]
        done += [] if factor is None else [f"lowered the learning rate to {factor:.3g} of yours"]
        self._announce(
            step,
            action,
            f"Recovery {' and '.join(done)}, at step {step}",
            f"The cause: {reason}. Training continues with the coming data ({attempt}).",
            advice="look for what damaged the weights shortly before."
            if factor is None
            else "fix the cause, or lower the rate yourself, before the next long run.",
        )

    def undo(self, step: int, reason: str, to_step: int) -> None:
        """Report a restore after bad batches that were trained on."""
        self._end_skips()
        self._fact(step, "restore", to_step=to_step, rate_factor=None)
        self._announce(
            step,
            "restore",
            f"Recovery restored the state of step {to_step}, at step {step}",
            f"The cause: {reason}. Training continues with the coming data.",
            advice="look at the batches from the jump on.",
        )

    def inherit(self, step: int, factor: float) -> None:
        self._fact(step, "keep_rate", rate_factor=factor)
        self._announce(
            step,
            "keep_rate",
            f"Recovery keeps the learning rate at {factor:.3g} of yours, from step {step}",
            "It was lowered before this training was resumed.",
            advice="if you have since lowered it yourself, pass vitals.Recovery(rate_factor=1).",
            severity="note",
        )

    def _end_skips(self) -> None:
        self._skipped = StepRanges()

    def _fact(self, step: int, action: str, **data: Any) -> None:
        self._dispatcher.add_fact(Fact(RECOVERY, step, {"action": action, **data}))

    def _announce(
        self, step: int, action: str, *lines: str, advice: str, severity: str = "warning"
    ) -> None:
        self.latest = Finding(
            kind=RECOVERY,
            severity=severity,
            step=step,
            where="",
            message="\n".join(filter(None, lines)),
            advice=advice,
            cause=action,
            names_rank=True,  # all ranks act together
        )
        with self._dispatcher.lock:
            self._dispatcher.announce(self.latest)
