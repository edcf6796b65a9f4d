"""Decides whether a step's loss or gradient norm is far outside the recent range."""

import math
import statistics
from collections import deque

from tensorvitals.rules.loss_spike import LossBaseline, LossSpike

MISSING = -math.inf  # a value that was not seen, and that loses every maximum over ranks
_WARM_UP_VALUES = 12
_NORM_FACTOR = 20  # over the largest recent norm
_EARLY_FACTOR = 3
_MILD_FACTOR = 5  # over the loss at the start
# A model that does far worse than an untrained one is sure of other targets: they are corrupt.
_OF_FIRST = 2.5
_OF_USUAL = 5  # for a pretrained model, whose first loss was low already
_WINDOW = 25  # losses in a mean
_RISE = 0.05  # the least that counts, as a fraction of the loss
_FADING = 0.998  # of the largest values, at each step


class RecentRange:
    """The range of the losses and gradient norms in the steps that were applied.

    The limit for the loss is that of the `loss_spike` rule, so that a healthy run is left alone.

    Attributes:
        began_at: The step from which it holds. Earlier losses cannot be compared with it.
    """

    def __init__(self, sigmas: float, began_at: int) -> None:
        self.began_at = began_at
        self._sigmas = sigmas
        self._loss = LossBaseline()
        self._window: deque[float] = deque(maxlen=_WINDOW)
        self._early_limit = math.inf  # of the loss, until there are enough values
        self._distrusts_start = False
        self._largest_rise = 0.0
        self._early_norms: list[float] = []
        self._largest_norm = 0.0
        self._least_norm = 0.0  # a converged model may still meet a batch that it gets wrong
        self._earlier_first_loss = 0.0
        self._earlier_least_norm = 0.0

    @property
    def level(self) -> float:
        """The usual loss, or `MISSING`."""
        if self._loss.count < _WARM_UP_VALUES:
            return max(self._loss.latest, default=MISSING)
        return self._loss.level

    @property
    def mean(self) -> float:
        """The mean of the latest losses, which is steadier than `level`. It is infinite if none."""
        return statistics.fmean(self._window) if self._window else math.inf

    @property
    def first_loss(self) -> float:
        """The size of the loss at the start, before anything was learnt."""
        return max(self._loss.first, self._earlier_first_loss)

    @property
    def first_norm(self) -> float:
        """The usual gradient norm at the start."""
        return max(self._least_norm, self._earlier_least_norm)

    def remember_start(self, loss: float, norm: float) -> None:
        """Take in the scale of the first losses and gradients, from before this range began.

        A converged model's own are near zero, and beside them any hard batch would be an outlier.
        """
        self._earlier_first_loss = max(self._earlier_first_loss, loss)
        self._earlier_least_norm = max(self._earlier_least_norm, norm)

    def renewed(self, step: int) -> "RecentRange":
        """Return an empty range that remembers the start."""
        fresh = RecentRange(self._sigmas, step)
        fresh.remember_start(self.first_loss, self.first_norm)
        return fresh

    def add(self, loss: float, norm: float) -> None:
        if loss and abs(loss) < 1e150:  # a loss of 0 is a step without signal
            self._largest_rise = max(self._largest_rise * _FADING, self._loss.update(loss))
            self._window.append(loss)
            if self._distrusts_start and self._early_limit == math.inf:  # it had no level yet
                self.distrust_start()
        if norm > 0:
            self._largest_norm = max(self._largest_norm * _FADING, norm)
            if len(self._early_norms) < _WARM_UP_VALUES:
                self._early_norms.append(norm)
                median = statistics.median(self._early_norms)
                self._least_norm = max(median, self._earlier_least_norm)

    def widen(self, loss: float) -> None:
        """Take in a loss that was an outlier."""
        self._largest_rise = max(self._largest_rise, loss - self.level)

    def distrust_start(self) -> None:
        """Limit the first losses too. In a run known to be unstable, their rise is no overshoot."""
        self._distrusts_start = True
        if self.level > 0:
            self._early_limit = _EARLY_FACTOR * self.level

    def loss_limit(self, strictness: float = 1.0) -> float:
        """Return the highest loss that is no outlier."""
        loss = self._loss
        if loss.count < _WARM_UP_VALUES:
            return self._early_limit
        rise = max(
            self._sigmas * loss.noise() * (1 + 10 / loss.count),
            LossSpike.rise * max(abs(loss.level), self.first_loss),
            2 * self._largest_rise,
        )
        return loss.level + rise / strictness

    def norm_limit(self, strictness: float = 1.0) -> float:
        """Return the highest gradient norm that is no outlier."""
        if len(self._early_norms) < _WARM_UP_VALUES:
            return math.inf
        return _NORM_FACTOR * max(self._largest_norm, self._least_norm) / strictness

    def noise_at(self, loss: float) -> float:
        """Return the noise to expect of a higher loss, if it grows as the root of the loss."""
        return self._loss.noise() * math.sqrt(loss / self.mean if loss > self.mean > 0 else 1)

    def is_moderate(self, loss: float, norm: float) -> bool:
        """Return whether a step is about as bad as an untrained model's, at most."""
        highest = max(_OF_FIRST * self.first_loss, _OF_USUAL * self.mean)
        return loss <= highest and norm <= self.norm_limit()

    def is_mild(self, loss: float, norm: float) -> bool:
        """Return whether a step is not far worse than one on data that was not yet learnt."""
        return loss <= _MILD_FACTOR * self.first_loss and norm <= self.norm_limit()

    def is_rising(self, norm: float) -> bool:
        """Return whether a gradient norm is well above all recent ones, outlier or not."""
        return norm > 1.5 * max(self._largest_norm, self._least_norm) > 0

    def deviation(self, losses: list[float]) -> float:
        """Return how far a few losses are above the usual ones. Beyond 1 or -1 it is no chance."""
        error = self._loss.noise() / math.sqrt(len(losses))
        margin = max(3 * error, _RISE * abs(self.mean), 0.01 * self.first_loss)
        return (statistics.fmean(losses) - self.mean) / margin

    def is_above(self, earlier: "RecentRange") -> bool:
        """Return whether the loss is now above the range of `earlier`."""
        margin = max(3 * earlier._loss.noise(), _RISE * abs(earlier.level))
        return self.level > earlier.level + margin

    def has_mean_above(self, earlier: "RecentRange") -> bool:
        """Return whether the mean loss has risen since `earlier`, even within the noise."""
        error = earlier._loss.jitter * math.sqrt(2 / _WINDOW)  # of a difference of two means
        margin = max(3 * error, _RISE * abs(earlier.mean), 0.02 * self.first_loss)
        return math.inf > self.mean > earlier.mean + margin

    def is_near(self, earlier: "RecentRange") -> bool:
        """Return whether the loss at `earlier` had made most of its fall so far."""
        margin = max((self._loss.first - self.level) / 2, 0.1 * abs(self.level))
        return earlier.level <= self.level + margin

    def is_typical(self, loss: float, norm: float) -> bool:
        """Return whether a step is well within the range, however few values that has."""
        highest = self.loss_limit(2)
        if highest == math.inf and self.level != MISSING:
            highest = self.level + abs(self.level) / 2
        return loss <= highest and norm <= self.norm_limit(2)
