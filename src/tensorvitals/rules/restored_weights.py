"""Follows updates that are undone before the next step, for the `not_updating` rule."""

from typing import NamedTuple

import numpy as np

from tensorvitals.rules.engine.block import Block
from tensorvitals.rules.engine.layer_rule import pad_columns

# Meta-learning returns to the same weights for each task of a batch, which may have dozens.
_TIMES_LONGER = 5


class UndoneUpdates(NamedTuple):
    """Recorded steps in a row that all updated the weights, and began with the same ones."""

    since: int
    steps: int
    were_used: bool  # the model was also called without gradients, as to test each update


class RestoredWeights:
    """Compares the weights at the start of each recorded step with those of the one before.

    Args:
        steps: The number of undone updates that count at the end of a run. Before, it takes more.
    """

    def __init__(self, steps: int) -> None:
        self._steps = steps
        self._last = np.zeros(0, np.uint64)  # the weights' fingerprints
        self._last_was_updated = np.zeros(0, bool)
        self._last_step = 0
        self._since = 0
        self._length = 0
        self._evaluated = 0
        self._longest = 0  # of the stretches that have ended

    def update(self, block: Block) -> UndoneUpdates | None:
        """Add a block, and return the stretch that lasts until its end, if that is too long."""
        if len(block.steps) and block.stats("update").series and block.stats("weight").series:
            self._add(block)
        needed = self._steps * (1 if block.is_last else _TIMES_LONGER)
        if self._length < max(needed, 2 * self._longest):
            return None
        return UndoneUpdates(self._since, self._length, self._evaluated > self._length / 2)

    def _add(self, block: Block) -> None:
        weight = block.stats("weight")
        now = weight.fingerprint
        is_updated = block.beside(weight, "update").rms > 0
        width = now.shape[1]
        earlier = np.vstack([pad_columns(self._last, width), now[:-1]])
        was_updated = np.vstack([pad_columns(self._last_was_updated, width), is_updated[:-1]])
        earlier_steps = [self._last_step, *block.steps[:-1].tolist()]
        self._last = now[-1]
        self._last_was_updated = is_updated[-1]
        self._last_step = int(block.steps[-1])
        is_known = (now != 0) & (earlier != 0)
        # Restoring only some weights is a way to freeze them.
        has_moved = (is_known & (now != earlier)).any(1)
        is_undone = (is_known & was_updated).any(1) & ~has_moved
        if not (self._length or is_undone.any()):
            return
        is_evaluated = np.asarray(block.stats("output", "eval").present.any(1))
        for row, step in enumerate(earlier_steps):
            if has_moved[row]:
                self._longest = max(self._longest, self._length)
                self._length = 0
                self._evaluated = 0
            elif is_undone[row]:
                self._since = self._since if self._length else step
                self._length += 1
                self._evaluated += int(is_evaluated[row])
