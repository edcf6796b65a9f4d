"""Watchpoints on how a tensor differs from its value a step earlier."""

import numpy as np

from tensorvitals.rules.engine.block import Floats
from tensorvitals.rules.watchpoints.base import Watchpoint
from tensorvitals.rules.watchpoints.condition import Bounds, TensorStats, Threshold
from tensorvitals.rules.watchpoints.values import Chunks

_ERROR = 2e-4  # twice that of a recorded mean, relative to `abs_mean`


class _OnUpdateRatio(Watchpoint):
    """Base class of the watchpoints on a tensor's relative change."""

    compares = True
    elementwise = "abs_mean_update_ratio"
    epsilon: float = 1e-9

    def bounds(self, quantity: str, now: TensorStats, before: TensorStats) -> Bounds:
        most = (now.abs_mean + before.abs_mean) * (1 + 2 * _ERROR)
        least = np.maximum(_least_mean_change(now, before), _least_change(now, before) / now.size)
        return self._ratio(least * (1 - _ERROR), before.abs_mean), self._ratio(
            most, before.abs_mean
        )

    def bounds_by_update(self, update: TensorStats, before: TensorStats) -> Bounds:
        ratio = self._ratio(update.abs_mean, before.abs_mean)
        return ratio, ratio

    def measure(self, chunks: Chunks) -> float:
        change, level, size = np.sum(
            [
                (np.abs(now - before).sum(), np.abs(before).sum(), now.size)
                for now, before in chunks
            ],
            axis=0,
        )
        return float(self._ratio(change / size, level / size))

    def label(self, quantity: str) -> str:
        return "the update ratio"

    def _ratio(self, change: Floats, level: Floats) -> Floats:
        return np.where(change == 0, 0.0, change / (level + self.epsilon))


class TensorChangeAboveThreshold(_OnUpdateRatio):
    """Reports a tensor that changed too much since the previous step.

    The update ratio is `mean(abs(now - previous)) / (mean(abs(previous)) + epsilon)`. A weight is
    read as its step begins, so the update of step 4 shows at step 5. Where statistics cannot
    decide, the tensor must be dumped in both steps.

    Args:
        abs_mean_update_ratio_gt: A ratio over this is a hit.
        epsilon: Keeps the denominator above zero.
    """

    kind = "tensor_change_above_threshold"
    abs_mean_update_ratio_gt: float | None = None


class TensorChangeBelowThreshold(_OnUpdateRatio):
    """Reports a tensor that changed too little since the previous step.

    The update ratio is the same as in `TensorChangeAboveThreshold`.

    Args:
        abs_mean_update_ratio_lt: A ratio under this is a hit.
        epsilon: Keeps the denominator above zero.
    """

    kind = "tensor_change_below_threshold"
    abs_mean_update_ratio_lt: float | None = None


class TensorUnchanged(Watchpoint):
    """Reports a tensor that has not changed since the previous step.

    Every value must have `abs(now - previous) <= atol + rtol * abs(previous)`.

    A finding's `measured` is the largest `abs(now - previous) - rtol * abs(previous)`, and its
    `threshold` is `atol`.

    Args:
        rtol: The relative tolerance.
        atol: The absolute tolerance.
    """

    kind = "tensor_unchanged"
    compares = True
    elementwise = "excess"
    rtol: float = 1e-5
    atol: float = 1e-8

    def limits(self) -> list[Threshold]:
        return [Threshold("atol", self.elementwise, "le", self.atol)]

    def bounds(self, quantity: str, now: TensorStats, before: TensorStats) -> Bounds:
        widest = np.maximum(now.max - before.min, before.max - now.min)
        least, most = self._excess(_least_change(now, before), widest, before)
        on_average = _least_mean_change(now, before) - self.rtol * before.abs_mean * (1 + _ERROR)
        return np.fmax(least, on_average), most

    def bounds_by_update(self, update: TensorStats, before: TensorStats) -> Bounds:
        # A sample has no extremes. The largest change is then between the RMS and the norm.
        rms = np.hypot(update.mean, update.std)
        is_sample = np.isnan(update.largest)
        least = np.where(is_sample, rms, update.largest)
        most = np.where(is_sample, rms * np.sqrt(before.size), update.largest)
        return self._excess(least, most, before)

    def measure(self, chunks: Chunks) -> float:
        excesses = (np.abs(now - before) - self.rtol * np.abs(before) for now, before in chunks)
        return max(float(excess.max(initial=0)) for excess in excesses)

    def label(self, quantity: str) -> str:
        return f"the largest change beyond rtol={self.rtol:g}"

    def _excess(self, least: Floats, most: Floats, before: TensorStats) -> Bounds:
        """Bound the excess from the bounds of the largest change, which may be at any value."""
        smallest = np.maximum(np.maximum(before.min, -before.max), 0)
        return (
            np.maximum(least - self.rtol * before.largest, 0),
            np.maximum(most - self.rtol * smallest, 0),
        )


def _least_change(now: TensorStats, before: TensorStats) -> Floats:
    """Return a lower bound on the largest change: that of the minimum or the maximum."""
    return np.maximum(np.abs(now.max - before.max), np.abs(now.min - before.min))


def _least_mean_change(now: TensorStats, before: TensorStats) -> Floats:
    """Return a lower bound on the mean absolute change: the change of the mean."""
    moved = np.maximum(np.abs(now.mean - before.mean), np.abs(now.abs_mean - before.abs_mean))
    return moved - _ERROR * (now.abs_mean + before.abs_mean)
