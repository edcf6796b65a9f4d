"""Notices gradients that are not cleared between one update and the next."""

from torch import Tensor

from tensorvitals.capture.optimizers import OptimizerTap
from tensorvitals.capture.recorder import Recorder
from tensorvitals.records import Fact
from tensorvitals.stats.measure import measure_all

_PROBES = 3
_CHOOSE_PERIOD = 32  # updates
_TELL_EACH_UNTIL = 32  # and from there on, each time that the count doubles


class ClearingCheck:
    """Follows a few small parameters of one optimizer.

    A gradient is stale if no backward since the last update found it cleared. Looking only at the
    step's first backward would accuse every GAN, which clears each half just before its turn.
    """

    def __init__(self, tap: OptimizerTap, recorder: Recorder) -> None:
        self._tap, self._sink = tap, recorder.sink
        self._probes: list[Tensor] = []
        self._suspects: list[tuple[Tensor, int]] = []  # with the id of the gradient
        self._saw_backward = False
        self._updates = self._stale_updates = self._first_stale_step = 0

    def backward_begins(self) -> None:
        self._saw_backward = True
        if self._suspects:
            self._suspects = [(p, known) for p, known in self._suspects if _is_filled(p.grad)]

    def update_begins(self) -> None:
        step = self._sink.step
        # A gradient that was assigned by hand is a new tensor; autograd adds to the old one.
        is_stale = self._saw_backward and any(id(p.grad) == known for p, known in self._suspects)
        if not self._probes or self._updates % _CHOOSE_PERIOD == 0:
            self._probes = self._choose()
        self._updates += 1
        self._suspects = [(p, id(grad)) for p in self._probes if (grad := p.grad) is not None]
        self._saw_backward = False
        if not is_stale:
            return
        if not self._stale_updates:
            self._first_stale_step = step
        count = self._stale_updates = self._stale_updates + 1
        if count > _TELL_EACH_UNTIL and count & (count - 1):
            return
        optimizer = type(self._tap.optimizer).__name__
        stale = {"optimizer": optimizer, "updates": count, "since": self._first_stale_step}
        self._sink.add_fact(Fact("stale_gradients", step, stale))

    def _choose(self) -> list[Tensor]:
        held = [p for p in self._tap.held() if p.is_leaf and p.grad is not None]
        length = -(-len(held) // _PROBES) or 1
        return [min(held[i : i + length], key=Tensor.numel) for i in range(0, len(held), length)]


def _is_filled(gradient: Tensor | None) -> bool:
    if gradient is None:
        return False
    moments = measure_all((gradient,))[0]
    return moments.zeros < moments.size
