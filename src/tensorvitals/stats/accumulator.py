"""Accumulates the statistics of the current step, one row for each series."""

import math
import threading
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import numpy as np
from torch import Tensor

from tensorvitals.core.records import ROW
from tensorvitals.stats import native
from tensorvitals.stats.moments import Moments, MomentsBatch

NOT_READ = -1


class OutputShortcut(NamedTuple):
    """What the kernel needs to record a module's output, and to hook its gradient."""

    series: int
    hooks: dict[int, Any] | None  # as `hook_gradient` takes them; None until they are needed
    follow: Callable[[Tensor], None] | None  # hooks a tensor that the kernel cannot, such as a view


class StepAccumulator:
    """Merges each tensor's moments into its series' row. Rows are in the order first seen.

    This is the Python version of `Ledger` in csrc/ledger.c, used when the kernel is not built.
    """

    def __init__(self) -> None:
        self.seconds = 0.0  # spent in `add_output` and `add_gradient`
        self.calls = 0  # of those two that merged their tensor
        # Unless this is set, a large gradient that one node gives to several hooks is read once.
        self.gradients_may_change = False
        self._step = 0
        self._moments: dict[int, Moments] = {}
        self._lock = threading.RLock()

    def add(self, series: int, tensor: Tensor, scale: float, /) -> int:
        """Merge `tensor / scale` into the row, and return its flags.

        This version always returns NOT_READ, which asks the caller to measure the tensor and
        `merge` the result.
        """
        return NOT_READ

    def add_output(self, shortcut: OutputShortcut, output: object, /) -> bool:
        """Merge a finite, dense tensor and hook its gradient, or else return False.

        This is the common path of the forward hooks. This version always returns False.
        """
        return False

    def add_gradient(self, series: int, gradient: Tensor, scale: float, /) -> bool:
        """Like `add_output`, for `gradient / scale` in the hook of an autograd node."""
        return False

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
