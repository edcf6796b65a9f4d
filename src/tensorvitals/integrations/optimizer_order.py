"""Learns which of several optimizers ends a step, when their order was not given."""

from torch.optim import Optimizer

from tensorvitals.capture.hooks.optimizer import unwrap
from tensorvitals.integrations.models import held_by
from tensorvitals.session.run import Run

# A critic may step several times for each step of its generator, but seldom this often.
_MAX_REPEATS = 12


class OptimizerOrder:
    """Tells the run which optimizer ends a step, from the order of their first updates."""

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
            # An optimizer without weights of its own, or of an idle model, is for a later phase.
            partners = [
                other
                for other in self._waiting
                if (theirs := held_by(other) - own) and (in_use is None or theirs & in_use)
            ]
            self._end_steps_with(partners[-1] if partners else optimizer)
        elif repeats > _MAX_REPEATS:
            self._end_steps_with(optimizer)

    def _end_steps_with(self, optimizer: Optimizer) -> None:
        if (watcher := self._run._watcher) is not None:
            watcher.end_steps_with(optimizer)
