"""Counts the targets that are padding."""

from collections import Counter
from typing import Any

import numpy as np

from tensorvitals.capture.supervision.offsets import shifted
from tensorvitals.capture.supervision.row_origins import Array
from tensorvitals.capture.supervision.targets import IGNORED, Supervision
from tensorvitals.capture.supervision.token_grids import (
    SpecialIds,
    commonest,
    padding_id,
    trailing_run,
)

_SAME_TARGET = 0.95  # with varied targets, the mask marks something other than padding


class PaddingCounts:
    """Finds padding by the call's mask or, without one, as an id repeated at the end of a row.

    The first padded token of a row is not counted, since it may serve as the end token.
    """

    def __init__(self) -> None:
        self.labels = 0
        self.padded = 0  # positions that could have been counted
        self._counts: Counter[tuple[int, str]] = Counter()  # by target, and how it was found

    def add(self, supervision: Supervision, special: SpecialIds) -> None:
        targets = supervision.targets.numpy()
        self.labels += int((targets != IGNORED).sum())
        if supervision.real is not None and padding_id(supervision) is not None:
            self._add_masked(supervision, targets, ~supervision.real.numpy())
        elif supervision.offset == 1:
            self._add_repeated(targets, special)

    def evidence(self) -> dict[str, Any] | None:
        if not self._counts.total():
            return None
        (target, known_by), count = self._counts.most_common(1)[0]
        return {"target": target, "count": count, "labels": self.labels, "known_by": known_by}

    def _add_masked(self, supervision: Supervision, targets: Array, padded: Array) -> None:
        length = targets.shape[1]
        neighbour = supervision.offset or -1
        here = shifted(padded, -supervision.start, length, False)
        beside = shifted(padded, neighbour - supervision.start, length, True)
        self.padded += int((here & beside).sum())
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
        count = int((in_run[:, 1:] & in_run[:, :-1]).sum())
        if target == IGNORED:
            self.padded += count
        elif in_run.sum() >= _SAME_TARGET * (targets == target).sum():
            # Filling rows with the end token may be meant, and `padding_idx` is set out of habit.
            is_declared = target in special.pads - special.ends
            is_known = target in special.pads | special.padding_indices
            if is_known or in_run.sum() == (targets == target).sum():
                known_by = "config" if is_declared else "padding_id" if is_known else "repetition"
                self._counts[target, known_by] += count
