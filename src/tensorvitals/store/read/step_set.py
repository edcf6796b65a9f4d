"""A set of steps, and the test of which buckets of merged steps it overlaps."""

from dataclasses import dataclass

import numpy as np

from tensorvitals.store.format.layout import NO_LIMIT
from tensorvitals.store.format.schemas import Column


@dataclass(frozen=True)
class StepSet:
    """Every `stride`-th step of some spans. Make one with `between` or `of_spans`."""

    firsts: Column
    lasts: Column
    stride: int = 1

    @classmethod
    def between(cls, first: int = -NO_LIMIT, last: int = NO_LIMIT, stride: int = 1) -> "StepSet":
        return cls(np.array([first], np.int64), np.array([last], np.int64), stride)

    @classmethod
    def of_spans(cls, firsts: Column, lasts: Column) -> "StepSet":
        """Build a set from inclusive spans, which may be unsorted and may overlap."""
        if not len(firsts):
            return cls.between(0, -1)
        order = np.argsort(firsts)
        firsts = firsts[order]
        lasts = np.maximum.accumulate(lasts[order])
        is_apart = firsts[1:] > lasts[:-1]
        return cls(firsts[np.append(True, is_apart)], lasts[np.append(is_apart, True)])

    def touch(self, firsts: Column, lasts: Column) -> Column:
        """Return whether each bucket, from its first step to its last, holds a chosen one."""
        span = np.minimum(np.searchsorted(self.lasts, firsts), len(self.lasts) - 1)
        chosen = np.maximum(firsts, self.firsts[span])
        if self.stride > 1:
            chosen += (self.firsts[span] - chosen) % self.stride
        touched: Column = chosen <= np.minimum(lasts, self.lasts[span])
        return touched

    def __contains__(self, step: int) -> bool:
        at = np.array([step])
        return bool(self.touch(at, at)[0])


ALL_STEPS = StepSet.between()
