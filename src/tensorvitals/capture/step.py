"""How far the open step has got, and whether a forward begins the next."""

from collections.abc import Callable

from torch import Tensor

from tensorvitals.capture.backends import Backend, Pending
from tensorvitals.stats.moments import MomentsBatch

_BACKWARDS_BETWEEN_LOOKS = 8


class Step:
    def __init__(self, number: int, every: int) -> None:
        self.number = number
        self.recorded = number % every == 0
        self.begun = False  # its weights have been read
        self.ended = False  # by the last optimizer, stepping or being skipped
        self.called: set[str] = set()  # the layers that were called from outside, to train
        self.held: set[str] = set()  # the layers with a pending call that is held for replay
        self.backwards = 0
        self.read_buffers = False
        self.left_profiler = False
        self._fingerprints: dict[int, int] = {}

    def is_over(self, next_call: str, has_optimizer: bool) -> bool:
        """With no optimizer a step is one call of the model, or one round of calls of its parts."""
        if has_optimizer:
            return self.ended
        if "" in self.called:
            return not next_call
        return bool(self.called) and (
            not next_call or next_call in self.called or self.backwards > 0
        )

    def is_due_a_look(self) -> bool:
        return self.backwards % _BACKWARDS_BETWEEN_LOOKS == 2 and not self.ended

    def look_at(self, weights: list[Tensor], backend: Backend, on_move: Callable[[], None]) -> None:
        """Call `on_move` if they have changed since the last look, with no optimizer's step."""
        smallest = sorted((w for w in weights if w.requires_grad), key=lambda w: w.numel())[:4]
        backend.after_sync(
            self._compare, list(map(id, smallest)), backend.measure(tuple(smallest)), on_move
        )

    def _compare(
        self, ids: list[int], read: Pending[MomentsBatch], on_move: Callable[[], None]
    ) -> None:
        batch = read()
        earlier = self._fingerprints
        now = self._fingerprints = {key: batch[at].fingerprint for at, key in enumerate(ids)}
        if any(earlier.get(key, bits) != bits for key, bits in now.items()):
            on_move()
