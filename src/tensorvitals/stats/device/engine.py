"""Chooses between the Triton kernels and torch ops."""

import importlib.util
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, TypeVar

import torch
from torch import Tensor

from tensorvitals.core import interrupts
from tensorvitals.core.utils.console import info
from tensorvitals.stats.device import ops
from tensorvitals.stats.device.groups import TRITON_DTYPES, Group
from tensorvitals.stats.device.result_buffer import ResultBuffer
from tensorvitals.stats.updates import SAMPLE_VALUES

if TYPE_CHECKING:
    from tensorvitals.stats.device.launcher import KernelLauncher

T = TypeVar("T")
TRITON_DEVICE = "cuda"


class KernelDispatcher:
    """Runs each measurement with Triton if possible, and with torch ops otherwise.

    It takes tensors of one dtype on the buffer's device, each dense in memory.
    """

    def __init__(self) -> None:
        self._dtypes = set(TRITON_DTYPES if importlib.util.find_spec("triton") else ())
        self._launchers: dict[ResultBuffer, KernelLauncher] = {}

    def uses_triton(self, device: torch.device, dtype: torch.dtype) -> bool:
        return dtype in self._dtypes and device.type == TRITON_DEVICE

    def measure(self, buffer: ResultBuffer, first: int, group: Group) -> None:
        """Measure a group. Its entries in the transfer are its indices plus `first`."""
        self._triton_or_ops(
            buffer,
            group.tensors[0],
            lambda launcher: launcher.measure(first, group),
            lambda: ops.measure(
                buffer, [first + index for index in group.indices], [*map(_flat, group.tensors)]
            ),
        )

    def sample(self, buffer: ResultBuffer, weights: Sequence[Tensor]) -> Tensor:
        """Return a row for each weight. Their samples must be of one size."""
        if weights[0].numel() <= SAMPLE_VALUES:
            return ops.stack([each if each.dim() == 1 else _flat(each) for each in weights])
        return self._triton_or_ops(
            buffer,
            weights[0],
            lambda launcher: launcher.gather(weights),
            lambda: ops.gather(buffer, [*map(_flat, weights)]),
        )

    def histogram(self, buffer: ResultBuffer, values: Tensor, scale: Tensor | float) -> int:
        """Count the values in bins, and return the offset of the counts in the buffer."""
        factor = ops.inverse(scale, values)
        return self._triton_or_ops(
            buffer,
            values,
            lambda launcher: launcher.histogram(values, factor),
            lambda: buffer.write(ops.histogram(_flat(values), factor), torch.int64),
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
        if self.uses_triton(buffer.device, like.dtype) and like.numel():
            try:
                if buffer not in self._launchers:
                    from tensorvitals.stats.device.launcher import KernelLauncher

                    self._launchers[buffer] = KernelLauncher(buffer)
                return by_triton(self._launchers[buffer])
            except torch.OutOfMemoryError:
                raise  # it may be transient, and torch ops need even more memory
            except Exception as error:
                interrupts.reraise_interrupt(error)
                # If Triton has launched anything, it may have failed only for this dtype.
                self._dtypes -= {like.dtype} if buffer in self._launchers else self._dtypes.copy()
                reason = str(error).strip().rpartition("\n")[2]
                info(
                    f"the Triton kernel is not available ({type(error).__name__}: {reason}). "
                    "Statistics come from torch ops, which take many more launches."
                )
        return by_ops()


def _flat(tensor: Tensor) -> Tensor:
    return tensor.detach().as_strided([tensor.numel()], [1])
