"""Learns which of several optimizers ends a step, where nobody listed them in their order."""

from torch.optim import Optimizer

from tensorvitals.capture.hooks.optimizer import unwrap
from tensorvitals.integrations.models import held_by
from tensorvitals.session.run import Run

# A critic may step several times for each step of its generator, but seldom this often.
_PATIENCE = 12


class OptimizerOrder:
    def __init__(self, run: Run, optimizers: list[Optimizer]) -> None:
        self._run = run
        self._waiting = [unwrap(optimizer) for optimizer in optimizers]
        self._is_needed = len(optimizers) > 1
        self._step = -1
        self._repeats: dict[int, int] = {}

    def update_begins(self, optimizer: Optimizer, in_use: set[int] | None = None) -> None:
        """`in_use` has the ids of the weights whose modules have run, if that is known."""
        if not self._is_needed:
            return
        optimizer = unwrap(optimizer)
        if self._run.step != self._step:
            self._step = self._run.step
            self._repeats = {}
        repeats = self._repeats[id(optimizer)] = self._repeats.get(id(optimizer), 0) + 1
        if optimizer in self._waiting:
            self._waiting.remove(optimizer)
            own = held_by(optimizer)
            # One with no weights of its own is for a later phase, and an idle model's for later.
            partners = [
                other
                for other in self._waiting
                if (theirs := held_by(other) - own) and (in_use is None or theirs & in_use)
            ]
            self._end_steps_with(partners[-1] if partners else optimizer)
        elif repeats > _PATIENCE:
            self._end_steps_with(optimizer)

    def _end_steps_with(self, optimizer: Optimizer) -> None:
        if (watcher := self._run._watcher) is not None:
            watcher.end_steps_with(optimizer)
