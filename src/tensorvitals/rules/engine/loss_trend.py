"""Tracks whether the loss is falling. Many symptoms are faults only if the run is not learning."""

import functools
from collections import deque
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from tensorvitals.core.findings import VALIDATION_WORDS, is_loss, is_validation, words_of
from tensorvitals.core.records import OBJECTIVE

UNKNOWN = "unknown"
STALLED = "stalled"
SLOW = "slow"
FALLING = "falling"
CONVERGED = "converged"

_RECENT_STEPS = 10
_MAX_SETS = 16
_TRAINING_WORDS = {"train", "training", "step", "epoch"}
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


def training_loss(names: Iterable[str], chosen: tuple[str, ...] | None = None) -> str | None:
    """Return the name of the training loss. A short name, like "loss", is likelier the total."""
    if chosen:
        return next((name for name in names if name in chosen), None)
    return min(
        training_losses(names), key=lambda name: (name != OBJECTIVE, len(name), name), default=None
    )


def training_losses(names: Iterable[str]) -> tuple[str, ...]:
    return _training_losses(tuple(names))


@functools.lru_cache(maxsize=256)
def _training_losses(names: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(n for n in names if n == OBJECTIVE or (is_loss(n) and not is_validation(n)))


class ValidationLosses:
    """Picks the validation loss that matches the training loss.

    If none matches, each may belong to a different data set, so all are picked, up to 16.
    """

    def __init__(self, chosen: tuple[str, ...] | None) -> None:
        self._chosen = chosen
        self._seen: set[str] = set()
        self._picked: list[str] = []

    def among(self, names: Sequence[str]) -> list[str]:
        """Return the validation losses among all the names given so far."""
        if self._chosen:
            return list(self._chosen)
        if not self._seen.issuperset(names):
            self._seen.update(names)
            losses = [n for n in self._seen if is_loss(n) and is_validation(n)]
            losses = sorted((n for n in losses if "best" not in n.lower()), key=_by_length)
            totals = {"loss"}, _own_words(training_loss(self._seen - {OBJECTIVE}) or "")
            self._picked = losses[: 1 if losses and _own_words(losses[0]) in totals else _MAX_SETS]
        return self._picked


def _by_length(name: str) -> tuple[int, str]:
    return len(name), name


def _own_words(name: str) -> set[str]:
    """Return the words that distinguish a loss. Digits count, as they may number the data sets."""
    return {*words_of(name), *filter(str.isdigit, name)} - VALIDATION_WORDS - _TRAINING_WORDS
