"""Finds long periods in which every gradient is exactly zero, for the `no_gradient` rule."""

import math
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tensorvitals.core.records import GRAD_NORM, OBJECTIVE
from tensorvitals.rules.engine.block import Block

_RECENT_STEPS = 5
_LASTING = 5  # times the required length, and the longest earlier period
_CONVERGED_FRACTION = 0.1  # of the first loss
_FADED_FRACTION = 0.5  # of the largest share of nonzero gradients


class ZeroPeriod(NamedTuple):
    """A period without any gradient, and what came before it."""

    since: int
    length: int
    loss: float  # in its latest step
    is_from_start: bool
    has_faded: bool  # the loss had converged, or ever fewer samples had a gradient
    has_ended: bool
    is_lasting: bool  # too long to be a wait for a rare reward, or still on at the end of the run


class ZeroGradients:
    """Counts the consecutive steps in which backward ran and left only zeros."""

    def __init__(self, steps: int) -> None:
        self._steps = steps
        self._length = 0
        self._longest = 0  # of the periods that have ended
        self._since = 0
        self._loss = np.nan
        self._first_loss = np.nan
        self._has_negative_loss = False
        self._density = 1.0  # in the latest step that read the layers
        self._peak_density = 0.0
        self._recent: deque[tuple[float, float]] = deque(maxlen=_RECENT_STEPS)  # loss and density

    def update(self, block: Block) -> Iterator[ZeroPeriod]:
        """Add a block. Yield a period of the required length when it is reached, lasts or ends."""
        if len(block.steps):
            yield from self._add(block)
        if block.is_last and self._length >= self._steps:
            yield self._period(is_lasting=self._length >= _LASTING * self._longest)

    def _add(self, block: Block) -> Iterator[ZeroPeriod]:
        norms = block.at_steps(GRAD_NORM)
        flowing = block.stats("output_grad")
        densities = np.nansum(1 - flowing.zero_fraction, 1) / flowing.present.sum(1)
        seen = np.isfinite(norms) & block.stats("weight_grad").present.any(1)
        if block.model.sharded:  # this rank's shards may be empty or unused
            seen &= (norms > 0) | (densities == 0)
        losses = block.at_steps(OBJECTIVE)
        self._has_negative_loss |= bool((losses < 0).any())
        columns = block.steps, norms, losses, densities
        for step, norm, loss, density in zip(*(c[seen].tolist() for c in columns), strict=True):
            if norm:
                if self._length >= self._steps:
                    yield self._period(has_ended=True)
                self._density = self._density if math.isnan(density) else density
                self._saw_gradient(loss, self._density)
                continue
            self._since = self._since if self._length else step
            self._length += 1
            self._loss = loss
            if self._length in (self._steps, _LASTING * max(self._steps, self._longest)):
                yield self._period(is_lasting=self._length > self._steps)

    def _period(self, has_ended: bool = False, is_lasting: bool = False) -> ZeroPeriod:
        before = not self._recent, self._has_faded()
        return ZeroPeriod(self._since, self._length, self._loss, *before, has_ended, is_lasting)

    def _saw_gradient(self, loss: float, density: float) -> None:
        if not self._recent:
            self._first_loss = loss
        if self._length:
            self._recent.extend([(np.nan, 0.0)] * min(self._length, _RECENT_STEPS))
            self._longest = max(self._longest, self._length)
            self._length = 0
        self._recent.append((loss, density))
        self._peak_density = max(self._peak_density, density)

    def _has_faded(self) -> bool:
        if not self._recent:
            return False
        losses, densities = np.array(self._recent).T
        has_converged = (losses <= _CONVERGED_FRACTION * self._first_loss).any()
        is_sparse = densities.mean() < _FADED_FRACTION * self._peak_density
        return bool(is_sparse or (has_converged and not self._has_negative_loss))
