"""Chooses between the Triton kernels and torch ops."""

import importlib.util
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

import torch
from torch import Tensor

from tensorvitals.core import interrupts
from tensorvitals.core.utils.console import info
from tensorvitals.stats.device import ops
from tensorvitals.stats.device.result_buffer import ResultBuffer
from tensorvitals.stats.updates import SAMPLE_VALUES

if TYPE_CHECKING:
    from tensorvitals.stats.device.launcher import KernelLauncher

T = TypeVar("T")
TRITON_DEVICE = "cuda"
_TRITON_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


class KernelDispatcher:
    """Runs each measurement with Triton if possible, and with torch ops otherwise.

    It takes contiguous tensors of one dtype, on the buffer's device.
    """

    def __init__(self) -> None:
        self._has_triton = importlib.util.find_spec("triton") is not None
        self._launchers: dict[ResultBuffer, KernelLauncher] = {}

    def measure(self, buffer: ResultBuffer, entries: list[int], tensors: list[Tensor]) -> None:
        self._triton_or_ops(
            buffer,
            tensors[0],
            lambda launcher: launcher.measure(entries, tensors),
            lambda: ops.measure(buffer, entries, _flat(tensors)),
        )

    def sample(self, buffer: ResultBuffer, weights: list[Tensor]) -> Tensor:
        """Return a row for each weight. Their samples must be of one size."""
        if weights[0].numel() <= SAMPLE_VALUES:
            return ops.stack([each if each.dim() == 1 else each.view(-1) for each in weights])
        return self._triton_or_ops(
            buffer,
            weights[0],
            lambda launcher: launcher.gather(weights),
            lambda: ops.gather(buffer, _flat(weights)),
        )

    def histogram(self, buffer: ResultBuffer, values: Tensor, scale: Tensor | float) -> Tensor:
        factor = ops.inverse(scale, values)
        return self._triton_or_ops(
            buffer,
            values,
            lambda launcher: launcher.histogram(values, factor),
            lambda: ops.histogram(values, factor),
        )

    def finish(self) -> None:
        """Launch the reductions that are still missing from the result buffers."""
        for launcher in self._launchers.values():
            launcher.join()

    def _triton_or_ops(
        self,
        buffer: ResultBuffer,
        like: Tensor,
        by_triton: Callable[["KernelLauncher"], T],
        by_ops: Callable[[], T],
    ) -> T:
        is_supported = (
            buffer.kind == TRITON_DEVICE and like.dtype in _TRITON_DTYPES and like.numel()
        )
        if self._has_triton and is_supported:
            try:
                if buffer not in self._launchers:
                    from tensorvitals.stats.device.launcher import KernelLauncher

                    self._launchers[buffer] = KernelLauncher(buffer)
                return by_triton(self._launchers[buffer])
            except torch.OutOfMemoryError:
                raise  # it may be transient, and torch ops need even more memory
            except Exception as error:
                interrupts.reraise_interrupt(error)
                self._has_triton = False
                reason = str(error).strip().rpartition("\n")[2]
                info(
                    f"the Triton kernel is not available ({type(error).__name__}: {reason}). "
                    "Statistics come from torch ops: the same numbers, more slowly."
                )
        return by_ops()


def _flat(tensors: list[Tensor]) -> list[Tensor]:
    return [tensor.detach().as_strided([tensor.numel()], [1]) for tensor in tensors]
