"""The kernel's time ÷ that of `torch.sum` on the same tensor."""

from collections.abc import Callable

import torch

from benchmarks.pairs import Ratio, ratio_of_totals, time_pairs
from tensorvitals.stats.accumulator import new_accumulator

LIMIT = 1.3
SIZES = {"256K": 2**18, "1M": 2**20, "4M": 2**22, "16M": 2**24, "64M": 2**26}
DTYPES = ("float32", "bfloat16", "float16")


def against_sum(size: int, dtype: str) -> Ratio:
    tensor = torch.randn(size).to(getattr(torch, dtype))
    return _compare(tensor.sum, _scan(tensor), size)


def against_float32(size: int, dtype: str) -> Ratio:
    tensor = torch.randn(size)
    return _compare(_scan(tensor), _scan(tensor.to(getattr(torch, dtype))), size)


def _scan(tensor: torch.Tensor) -> Callable[[], object]:
    accumulator = new_accumulator()
    return lambda: accumulator.add(0, tensor, 1.0)


def _compare(base: Callable[[], object], other: Callable[[], object], size: int) -> Ratio:
    def repeated(action: Callable[[], object]) -> Callable[[], object]:
        return lambda: [action() for _ in range(2**26 // size)]

    return ratio_of_totals(time_pairs(repeated(base), repeated(other), 202)[2:])
