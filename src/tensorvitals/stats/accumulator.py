"""Accumulates the statistics of the current step, one row for each series."""

import math
import threading
from typing import cast

import numpy as np
from torch import Tensor

from tensorvitals.core.records import ROW
from tensorvitals.stats import native
from tensorvitals.stats.moments import Moments, MomentsBatch

NOT_READ = -1


class StepAccumulator:
    """Merges each tensor's moments into its series' row. Rows are in the order first seen.

    This is the Python version of `Ledger` in csrc/ledger.c, used when the kernel is not built.
    """

    def __init__(self) -> None:
        self._step = 0
        self._moments: dict[int, Moments] = {}
        self._lock = threading.RLock()

    def add(self, series: int, tensor: Tensor, scale: float, /) -> int:
        """Merge `tensor / scale` into the row, and return its flags.

        This version always returns NOT_READ, which asks the caller to measure the tensor and
        `merge` the result.
        """
        return NOT_READ

    def merge(self, series: list[int], packed: bytearray, /) -> None:
        """Merge a batch into these series' rows. A negative series skips its tensor."""
        batch = MomentsBatch(packed)
        with self._lock:
            for position, index in enumerate(series):
                if index >= 0 and (moments := batch[position]).calls:
                    earlier = self._moments.get(index)
                    self._moments[index] = earlier.merge_call(moments) if earlier else moments

    def rows(self) -> bytes:
        """Return the rows so far, as ROW records. This is thread-safe."""
        with self._lock:
            rows = [_row(self._step, *entry) for entry in self._moments.items()]
        return np.array(rows, ROW).tobytes()

    def turn(self, step: int, /) -> bytes:
        """Return the rows, clear them, and move on to `step`."""
        with self._lock:
            rows = self.rows()
            self._step = step
            self._moments = {}
        return rows


def new_accumulator() -> StepAccumulator:
    """Return the C accumulator if the kernel is available, and otherwise the Python one."""
    kernel = native.kernel()
    return cast(StepAccumulator, kernel.Ledger()) if kernel else StepAccumulator()


def _row(step: int, series: int, m: Moments) -> tuple[float, ...]:
    floats = (math.nan,) * 6
    if m.finite:
        std = math.sqrt(m.m2 / m.finite)
        rms = math.sqrt(m.squares / m.finite)
        floats = (m.min, m.max, m.mean, std, rms, m.abs_sum / m.finite)
    return (step, series, m.calls, m.size, m.zeros, m.nans, m.infs, *floats, m.fingerprint)
