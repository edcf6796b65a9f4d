"""The rows of the open step."""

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
    """One row for each series, in the order first met. The twin of csrc/ledger.c."""

    def __init__(self) -> None:
        self._step = 0
        self._moments: dict[int, Moments] = {}
        self._lock = threading.RLock()

    def add(self, series: int, tensor: Tensor, scale: float, /) -> int:
        """Merge `tensor / scale` into the row, and return its flags.

        NOT_READ asks the caller to measure the tensor and `merge` that.
        """
        return NOT_READ

    def merge(self, series: list[int], packed: bytearray, /) -> None:
        """Merge a batch into these series' rows. A negative series leaves its tensor out."""
        batch = MomentsBatch(packed)
        with self._lock:
            for position, index in enumerate(series):
                if index >= 0 and (moments := batch[position]).calls:
                    earlier = self._moments.get(index)
                    self._moments[index] = earlier.merge_call(moments) if earlier else moments

    def rows(self) -> bytes:
        """Return the rows so far, as ROW records. Any thread may ask."""
        with self._lock:
            rows = [_row(self._step, *entry) for entry in self._moments.items()]
        return np.array(rows, ROW).tobytes()

    def turn(self, step: int, /) -> bytes:
        """Return the rows, and start on `step` with none."""
        with self._lock:
            rows = self.rows()
            self._step = step
            self._moments = {}
        return rows


def new_accumulator() -> StepAccumulator:
    kernel = native.kernel()
    return cast(StepAccumulator, kernel.Ledger()) if kernel else StepAccumulator()


def _row(step: int, series: int, m: Moments) -> tuple[float, ...]:
    floats = (math.nan,) * 6
    if m.finite:
        std = math.sqrt(m.m2 / m.finite)
        rms = math.sqrt(m.squares / m.finite)
        floats = (m.min, m.max, m.mean, std, rms, m.abs_sum / m.finite)
    return (step, series, m.calls, m.size, m.zeros, m.nans, m.infs, *floats, m.fingerprint)
