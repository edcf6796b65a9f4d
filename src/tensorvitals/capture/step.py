"""The state of the open step, which the step machine and the listeners share."""

from tensorvitals.capture.backends import Number
from tensorvitals.capture.supervision.targets import Supervision


class Step:
    """One training step: from its first forward until the first forward of the next."""

    def __init__(self, number: int, every: int, checks_every_step: bool) -> None:
        self.number = number
        self.recorded = number % every == 0  # layers, weights and updates are read
        self.records_gradients = self.recorded  # the budget leaves this on in every step
        self.is_checked = self.recorded or checks_every_step  # gradients and buffers are read
        self.next_is_recorded = (number + 1) % every == 0
        self.is_extra = False  # recorded outside the budget's period, perhaps on this rank alone
        self.reads_validation = False  # the running call's layers, although `recorded` is false
        self.begun = False  # `on_step_begin` has been emitted
        self.ended = False  # the last optimizer has stepped, or was skipped
        self.is_complete = False  # set when it closes, unless it was cut off before its update
        self.is_last = False  # the run is closing
        self.is_skipped = False  # by the fault policy
        self.is_profiled = False
        self.may_be_stopped = False  # by the fault policy, which needs all readings for that
        self.called: set[str] = set()  # the layers that the script called, to train
        self.held: set[str] = set()  # the layers with a pending call that is held for replay
        self.backwards = 0
        self.iterations = 1  # more if it proves to merge several, and empty steps then follow it
        self.loss: Number | None = None  # of the latest backward; from its update on, as recorded
        self.inspects_loss = False  # a listener may set it in `before_step`
        # If `inspects_loss`, each backward adds to it through `Recorder.after_sync`. It is
        # complete by `on_gradients_checked`, unless reads lag.
        self.supervision: list[Supervision] = []

    def record(self) -> None:
        """Have the step recorded, whatever `every` says."""
        self.recorded = True
        self.records_gradients = True
        self.is_checked = True

    def begins_next_step(self, next_call: str, has_optimizer: bool) -> bool:
        """Return whether a training call of the layer `next_call` begins the next step.

        With no optimizer, a step is one call of the model, or one round of calls of its children.
        """
        if has_optimizer:
            return self.ended
        if "" in self.called:
            return not next_call
        return bool(self.called) and (
            not next_call or next_call in self.called or self.backwards > 0
        )
