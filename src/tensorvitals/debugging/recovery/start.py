"""Keeps the scale of a run's first losses and gradients for a resume."""

import math

from tensorvitals.debugging.recovery.outliers import RecentRange
from tensorvitals.store import RunReader
from tensorvitals.store.write.writer import RunWriter

_EVENT = "recovery_start"


class RunStart:
    """The first loss and gradient norm of the earlier attempts. They are 0 if unknown."""

    def __init__(self, writer: RunWriter) -> None:
        self.loss = 0.0
        self.norm = 0.0
        self._writer = writer
        self._is_stored = False

    def read_earlier_attempts(self) -> None:
        for event in RunReader(self._writer.path, warn=False).events(_EVENT)[:1]:
            self.loss = event["loss"]
            self.norm = event["norm"]
            self._is_stored = True

    def store_once(self, recent: RecentRange) -> None:
        if not self._is_stored and recent.norm_limit() < math.inf:
            self._is_stored = True
            self._writer.add_event(_EVENT, {"loss": recent.first_loss, "norm": recent.first_norm})
