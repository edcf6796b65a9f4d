"""Watchpoints on the values of a tensor in one step."""

import numpy as np

from tensorvitals.core.errors import UsageError
from tensorvitals.rules.watchpoints.base import Watchpoint
from tensorvitals.rules.watchpoints.condition import Bounds, TensorStats, Threshold
from tensorvitals.rules.watchpoints.values import Chunks


class _OnStatistic(Watchpoint):
    """Base class of the watchpoints on a recorded statistic."""

    _SIGNED = True

    def bounds(self, quantity: str, now: TensorStats, before: TensorStats) -> Bounds:
        return getattr(now, quantity), getattr(now, quantity)


class TensorTooLarge(_OnStatistic):
    """Reports a tensor with a statistic over its threshold. Give at least one threshold.

    Args:
        abs_mean_gt: The threshold for the mean of the absolute values.
        max_gt: The threshold for the maximum.
        min_gt: The threshold for the minimum.
        mean_gt: The threshold for the mean.

    Example:
        ```python
        large = vitals.rules.TensorTooLarge(max_gt=100, layers="blocks.*.attn", signals="output")
        vitals.watch(model, optimizer, rules=[*vitals.rules.defaults(), large])
        ```
    """

    kind = "tensor_too_large"
    abs_mean_gt: float | None = None
    max_gt: float | None = None
    min_gt: float | None = None
    mean_gt: float | None = None


class TensorTooSmall(_OnStatistic):
    """Reports a tensor with a statistic under its threshold. Give at least one threshold.

    Args:
        abs_mean_lt: The threshold for the mean of the absolute values.
        max_lt: The threshold for the maximum.
        min_lt: The threshold for the minimum.
        mean_lt: The threshold for the mean.
    """

    kind = "tensor_too_small"
    abs_mean_lt: float | None = None
    max_lt: float | None = None
    min_lt: float | None = None
    mean_lt: float | None = None


class TensorAllZero(Watchpoint):
    """Reports a tensor whose values are all, or mostly, exactly zero.

    Args:
        zero_percentage_ge: The minimum percentage of zeros, from 0 to 100.
    """

    kind = "tensor_all_zero"
    zero_percentage_ge: float = 100.0

    def bounds(self, quantity: str, now: TensorStats, before: TensorStats) -> Bounds:
        percentage = 100 * now.zeros / now.size
        return percentage, percentage

    def label(self, quantity: str) -> str:
        return "the percentage of zeros"


class TensorOverflow(Watchpoint):
    """Reports a tensor with any NaN or Inf. A finding's `measured` is their number."""

    kind = "tensor_overflow"
    takes_nonfinite = True

    def limits(self) -> list[Threshold]:
        return [Threshold("overflow", "overflow", "gt", 0.0)]

    def bounds(self, quantity: str, now: TensorStats, before: TensorStats) -> Bounds:
        return now.nans + now.infs, now.nans + now.infs

    def label(self, quantity: str) -> str:
        return "the number of values that are not finite"


class TensorRange(Watchpoint):
    """Reports a tensor by the percentage of its values in a range, or by max - min.

    Give at least one threshold. A percentage runs from 0 to 100, and needs both ends of the range.
    Where statistics cannot decide a percentage, the tensor must be dumped.

    Args:
        range_start_inclusive: The lower end of the range. It may be `-inf`.
        range_end_inclusive: The upper end of the range. It may be `inf`.
        range_percentage_lt: A percentage in the range under this is a hit.
        range_percentage_gt: A percentage in the range over this is a hit.
        max_min_lt: A max - min under this is a hit.
        max_min_gt: A max - min over this is a hit.
    """

    kind = "tensor_range"
    _SIGNED = True
    range_start_inclusive: float | None = None
    range_end_inclusive: float | None = None
    range_percentage_lt: float | None = None
    range_percentage_gt: float | None = None
    max_min_lt: float | None = None
    max_min_gt: float | None = None

    def prepare(self) -> None:
        super().prepare()
        start = self.range_start_inclusive
        end = self.range_end_inclusive
        if self.range_percentage_lt is None and self.range_percentage_gt is None:
            return
        if start is None or end is None:
            raise UsageError(
                "TensorRange needs both range_start_inclusive and range_end_inclusive to check a "
                "percentage. Give -inf or inf for a side that is open."
            )
        if start > end:
            raise self.setting_error(
                "range_end_inclusive", f"a number from its start, {start}", end
            )
        self._start = start
        self._end = end
        self.elementwise = "range_percentage"

    def bounds(self, quantity: str, now: TensorStats, before: TensorStats) -> Bounds:
        if quantity == "max_min":
            return now.max - now.min, now.max - now.min
        start = self._start
        end = self._end
        # Known for certain: the zeros, and one value at each extreme.
        inside = now.zeros * (start <= 0 <= end)
        outside = now.zeros * (not start <= 0 <= end)
        for extreme, is_new in (now.min, True), (now.max, now.max > now.min):
            is_known = is_new & (extreme != 0)
            is_in = (start <= extreme) & (extreme <= end)
            inside = inside + (is_known & is_in)
            outside = outside + (is_known & ~is_in)
        least = inside
        most = now.size - outside
        # Chebyshev's inequality, with room for the error of the statistics.
        offset = np.abs(now.mean - (start + end) / 2) + 2e-4 * now.abs_mean
        beyond = ((1.002 * now.std) ** 2 + offset**2) / np.square((end - start) / 2)
        least = np.fmax(least, np.floor(now.size * (1 - beyond)))

        first = np.maximum(now.min, start)
        last = np.minimum(now.max, end)
        cases = [(first == now.min) & (last == now.max), first > last, (first == 0) & (last == 0)]
        counts = [now.size, 0 * now.size, now.zeros]
        least = np.select(cases, counts, least)
        most = np.select(cases, counts, most)
        return 100 * least / now.size, 100 * most / now.size

    def measure(self, chunks: Chunks) -> float:
        inside = 0
        size = 0
        for (values,) in chunks:
            inside += int(np.count_nonzero((self._start <= values) & (values <= self._end)))
            size += values.size
        return 100 * inside / size

    def label(self, quantity: str) -> str:
        if quantity == "max_min":
            return "max - min"
        return f"the percentage in [{self._start:.10g}, {self._end:.10g}]"
