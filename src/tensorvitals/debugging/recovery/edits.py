"""Sees the script's own writes to the trained weights, as in pruning or resetting a head."""

import math

from torch import Tensor

from tensorvitals.debugging.recovery.snapshot import is_plain
from tensorvitals.torch_internals import foreach_norm, local_shard, unobserved, version_of

_NORM_CHANGE = 0.02  # more than a decay or a clamp that the loop applies at every step


class WeightEdits:
    """Compares the weights with what the latest update left.

    A version counter shows a write, but not one through `.data`, and not whether it changed
    anything: a loop may swap in an average for validation, and swap back. The norms show both.
    """

    def __init__(self) -> None:
        self._weights: list[Tensor] = []
        self._versions: list[int] = []
        self._norms: list[Tensor] = []  # they stay on the device, unless an edit is in question
        self._written_at = -math.inf
        self._is_new_write = False

    def follow(self, weights: list[Tensor]) -> None:
        self._weights = list(filter(is_plain, weights))
        self.accept()

    def accept(self) -> None:
        """Take the writes so far for ours or the optimizer's."""
        self._versions = list(map(version_of, self._weights))
        self._norms = self._measure()

    def check(self, step: int) -> None:
        """Read the version counters. Call it before each step's update."""
        is_written = self._versions != list(map(version_of, self._weights))
        # Some loops clamp at every step.
        self._is_new_write = is_written and step > self._written_at + 1
        self._written_at = step if is_written else self._written_at

    def was_edited(self) -> bool:
        """Return whether the script has edited a weight since the update. It waits for a device."""
        for weight, *norms in zip(self._weights, self._norms, self._measure(), strict=True):
            with unobserved():
                before, now = map(float, norms)
            # The norm of a bias may be near 0, and so unsteady.
            is_large = weight.dim() > 1 and abs(now - before) > _NORM_CHANGE * before
            if is_large or (self._is_new_write and now != before):
                return True
        return False

    def _measure(self) -> list[Tensor]:
        with unobserved():
            return foreach_norm(list(map(local_shard, self._weights))) if self._weights else []
