"""Tracks whether the loss is falling. Many symptoms are faults only if the run is not learning."""

from collections import deque

import numpy as np
from numpy.typing import NDArray

UNKNOWN = "unknown"
STALLED = "stalled"
SLOW = "slow"
FALLING = "falling"
CONVERGED = "converged"

_RECENT_STEPS = 10
# Fractions of the first loss.
_SLOW_FRACTION = 0.9
_FALLING_FRACTION = 0.6
_CONVERGED_FRACTION = 0.1
_RELAPSE_FRACTION = 0.25


class LossTrend:
    """Classifies the training loss by comparing its recent median with its first value."""

    def __init__(self) -> None:
        self.state = UNKNOWN
        self.first = np.nan
        self.level = np.nan
        self._early = np.nan
        self._best = np.nan
        self._recent: deque[float] = deque(maxlen=_RECENT_STEPS)
        self._can_be_negative = False

    def update(self, losses: NDArray[np.float64], is_adversarial: bool) -> None:
        """Add a block's losses.

        The trend is unknown for a loss that can be negative, which has no scale, and for an
        adversarial loss that is not falling, since a GAN's losses need not fall.
        """
        if not len(losses):
            return
        self._can_be_negative |= bool((losses < 0).any())
        if np.isnan(self.first):
            self.first = float(losses[0])
            # Even a model that learns nothing soon finds the mean, and one batch is noisy.
            self._early = min(self.first, float(np.median(losses[:_RECENT_STEPS])))
        self._recent.extend(losses[-_RECENT_STEPS:].tolist())
        self.level = sorted(self._recent)[len(self._recent) // 2]
        self._best = float(np.fmin(self._best, self.level))
        has_relapsed = self.level - self._best > _RELAPSE_FRACTION * self.first
        if self._can_be_negative:
            self.state = UNKNOWN
        elif self.level <= _CONVERGED_FRACTION * self.first:
            self.state = CONVERGED
        elif self.level <= _FALLING_FRACTION * self.first and not has_relapsed:
            self.state = FALLING
        elif is_adversarial:
            self.state = UNKNOWN
        elif self.level <= _SLOW_FRACTION * self._early and not has_relapsed:
            self.state = SLOW
        else:
            self.state = STALLED
