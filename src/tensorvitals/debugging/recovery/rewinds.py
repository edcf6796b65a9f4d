"""Decides which alarms call for a rewind, how far back it goes, and when to give up."""

import math

from tensorvitals.core.errors import FaultError
from tensorvitals.core.findings import OF_DYNAMICS, Finding
from tensorvitals.core.utils.formatting import counted
from tensorvitals.debugging.recovery.actions import ActionLog
from tensorvitals.debugging.recovery.history import MARGIN, SavedStep, SnapshotHistory
from tensorvitals.debugging.recovery.outliers import MISSING, RecentRange
from tensorvitals.pipeline.dispatcher import RecordDispatcher

_CALM_STEPS = 1000  # after which a rewind is no repeat of the one before
_RELAPSE_STEPS = 5
# These have other causes too, so they count only if the loss has risen, or soon does.
_IF_LOSS_ROSE = ("activation_growth", "dead_units")
_WAIT_STEPS = 200


class RewindPolicy:
    """Counts the rewinds so far, and plans the next in their light."""

    def __init__(
        self,
        dispatcher: RecordDispatcher,
        max_attempts: int,
        history: SnapshotHistory,
        log: ActionLog,
    ) -> None:
        self._dispatcher = dispatcher
        self._max_attempts = max_attempts
        self._history = history
        self._log = log
        self._first_step = dispatcher.step
        self._rewound_at = -math.inf
        self._of_data = range(0)  # the latest steps in which changed data explains an alarm
        self._attempts = 0
        self._lowerings = 0
        self._waiting: list[tuple[int, Finding]] = []  # alarms, with the step of their arrival

    def follows_rewind(self, step: int) -> bool:
        return step - self._rewound_at < _CALM_STEPS

    def blame_data(self, first: int, last: int) -> None:
        """Drop the alarms that began with a jump of the loss that came from the data."""
        self._of_data = range(first - MARGIN, last + 1)

    def pop_alarm(self, recent: RecentRange, jumped_at: float) -> tuple[float, float]:
        """Return the kind, as an index, and the first step of the earliest new instability.

        An alarm that began with the open jump at `jumped_at` waits until that is decided.
        """
        step = self._dispatcher.step
        alarms = self._waiting + [(step, one) for one in self._dispatcher.pop_alarms_of_dynamics()]
        self._waiting = []
        signs = []
        for arrival, alarm in alarms:
            may_be_data = alarm.kind != "attention_logits"
            if may_be_data and alarm.step in self._of_data:
                continue
            if may_be_data and alarm.step >= jumped_at - MARGIN:
                self._waiting.append((step, alarm))
            elif (sign := self._first_sign(alarm, recent)) < math.inf:
                signs.append((sign, alarm.kind))
            elif alarm.kind in _IF_LOSS_ROSE and step - arrival < _WAIT_STEPS:
                self._waiting.append((arrival, alarm))
        first_sign, kind = min(signs, default=(math.inf, ""))
        return (MISSING if first_sign == math.inf else OF_DYNAMICS.index(kind)), first_sign

    def snapshot_before(self, first_sign: int) -> SavedStep | None:
        saved = self._history.before(first_sign)
        # A fault that is back at once was already in the snapshot that was restored.
        if saved is not None and first_sign - self._rewound_at <= _RELAPSE_STEPS:
            return self._history.before(saved.step)
        return saved

    def count_attempt(self, step: int, reason: str, lowers_rate: bool) -> int:
        """Return the number of this attempt, or raise `FaultError` if it is one too many."""
        if not self.follows_rewind(step):
            self._attempts = self._lowerings
        if self._attempts >= self._max_attempts:
            raise FaultError(
                f"Recovery gives up at step {step}, after {counted(self._attempts, 'attempt')}. "
                f"The cause: {reason}. See max_attempts in vitals.Recovery.",
                self._log.latest,
            )
        self._attempts += 1
        self._lowerings += lowers_rate
        self._rewound_at = step
        return self._attempts

    def _first_sign(self, alarm: Finding, recent: RecentRange) -> float:
        """Return the step at which a fault began, or infinity if no rewind would repair it."""
        # Gradients that are too large before any update do not come from the rate.
        is_initial = alarm.kind == "exploding_gradient" and alarm.step <= self._first_step
        if is_initial or alarm.step <= self._rewound_at:
            return math.inf
        if alarm.kind not in _IF_LOSS_ROSE:
            return alarm.step
        comparable = (saved for saved in self._history.saved if saved.step >= recent.began_at)
        best = min(comparable, key=lambda saved: saved.recent.mean, default=None)
        is_supervised = self._dispatcher.progress.is_supervised
        if best is None or not is_supervised or not recent.has_mean_above(best.recent):
            return math.inf
        return min(alarm.step, best.step + MARGIN)
