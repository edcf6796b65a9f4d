"""Counts the targets that are padding."""

from collections import Counter
from typing import Any

import numpy as np

from tensorvitals.capture.supervision.offsets import shifted
from tensorvitals.capture.supervision.row_origins import Array
from tensorvitals.capture.supervision.targets import IGNORED, Supervision
from tensorvitals.capture.supervision.token_grids import SpecialIds, commonest, trailing_run

_SAME_TARGET = 0.95  # with varied targets, the mask marks something other than padding


class PaddingCounts:
    """Finds padding by the call's mask or, without one, as an id repeated at the end of a row.

    The first padded token of a row is not counted, since it may serve as the end token.
    """

    def __init__(self) -> None:
        self.labels = 0
        self.has_padding = False
        self._counts: Counter[tuple[int, str]] = Counter()  # by target, and how it was found

    def add(self, supervision: Supervision, special: SpecialIds) -> None:
        targets = supervision.targets.numpy()
        self.labels += int((targets != IGNORED).sum())
        if supervision.real is not None:
            self._add_masked(supervision, targets, ~supervision.real.numpy())
        elif supervision.offset == 1:
            self._add_repeated(targets, special)

    def evidence(self) -> dict[str, Any] | None:
        if not self._counts.total():
            return None
        (target, known_by), count = self._counts.most_common(1)[0]
        return {"target": target, "count": count, "labels": self.labels, "known_by": known_by}

    def _add_masked(self, supervision: Supervision, targets: Array, padded: Array) -> None:
        self.has_padding |= bool(padded.any())
        length = targets.shape[1]
        neighbour = supervision.offset or -1
        here = shifted(padded, -supervision.start, length, False)
        beside = shifted(padded, neighbour - supervision.start, length, True)
        trained = targets[here & beside & (targets != IGNORED)]
        if len(trained):
            target, count = commonest(trained)
            if count >= _SAME_TARGET * len(trained):
                self._counts[target, "mask"] += count

    def _add_repeated(self, targets: Array, special: SpecialIds) -> None:
        columns = np.flatnonzero((targets != IGNORED).any(0))
        if not len(columns) or not (run := trailing_run(targets[:, : columns[-1] + 1])):
            return
        target, in_run = run
        self.has_padding |= target == IGNORED
        count = int((in_run[:, 1:] & in_run[:, :-1]).sum())
        if target in special.pads:
            self._counts[target, "declared_id"] += count
        elif target != IGNORED and (targets == target).sum() == in_run.sum():
            self._counts[target, "repetition"] += count
