"""Lowers the learning rate by a factor that no scheduler sees."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch.optim import Optimizer

from tensorvitals.pipeline.dispatcher import RecordDispatcher
from tensorvitals.store import RunReader
from tensorvitals.torch_internals.optimizer_step import run_body_in

# The factor's key in each parameter group, by which it gets into the user's checkpoints.
GROUP_KEY = "tensorvitals_rate_factor"
_EVENT = "rate_factor"


class RateFactor:
    """Multiplies the rates only while `optimizer.step` runs.

    Schedulers and the script see their own rates, so none can overwrite the factor or compound it.
    """

    def __init__(self, dispatcher: RecordDispatcher) -> None:
        self.value = 1.0
        self._writer = dispatcher.writer
        self._replaced: list[tuple[dict[str, Any], Any, Any]] = []  # a group, its rate, and ours
        self._of_earlier_attempts = 1.0
        self._unwrap: Callable[[], None] | None = None  # of a step whose body has not begun

    def read_earlier_attempts(self) -> None:
        events = RunReader(self._writer.path, warn=False).events(_EVENT)
        self._of_earlier_attempts = min((event["factor"] for event in events), default=1.0)

    def inherited(self, optimizers: Iterable[Optimizer]) -> float:
        """Return the factor that a checkpoint or this run's folder holds, if that is lower."""
        held = (group.get(GROUP_KEY, 1.0) for one in optimizers for group in one.param_groups[:1])
        return float(min([self.value, self._of_earlier_attempts, *held]))

    def set(self, value: float, optimizers: Iterable[Optimizer]) -> None:
        self.value = value
        # It has no step, so it also holds after a resume from an earlier one.
        self._writer.add_event(_EVENT, {"factor": value})
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                group[GROUP_KEY] = value

    def before_update(self, optimizer: Optimizer, has_closure: bool) -> None:
        """Have the rates put back even if the step raises."""

        @contextlib.contextmanager
        def lowered() -> Iterator[None]:
            self._unwrap = None
            try:
                if not has_closure:  # which is the user's code
                    self.apply(optimizer)
                yield
            finally:
                self.undo()

        self.undo()
        if self.inherited([optimizer]) < 1:
            self._unwrap = run_body_in(optimizer, lowered)

    def apply(self, optimizer: Optimizer) -> None:
        """Lower the rates now, unless the step's body is still to do so."""
        if self._unwrap is not None:
            return
        self.undo()
        for group in optimizer.param_groups if self.value != 1 else ():
            group[GROUP_KEY] = self.value  # again, since a load replaces the groups
            if (rate := group.get("lr")) is not None:
                lowered = rate * self.value
                self._replaced.append((group, rate, lowered))
                group["lr"] = lowered

    def undo(self) -> None:
        if self._unwrap is not None:
            self._unwrap()
            self._unwrap = None
        while self._replaced:
            group, rate, lowered = self._replaced.pop()
            if group.get("lr") is lowered:  # some optimizers set their own
                group["lr"] = rate
