"""Launches the Triton kernels for one result buffer. Importing this imports Triton."""

import functools
import math
from array import array
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tensorvitals.core import interrupts
from tensorvitals.core.records import HISTOGRAM_BINS
from tensorvitals.stats.dense import address_of
from tensorvitals.stats.device import kernels
from tensorvitals.stats.device.groups import TRITON_DTYPES, Group
from tensorvitals.stats.device.partials import PART_WORDS, RECORD_WORDS
from tensorvitals.stats.device.result_buffer import ResultBuffer
from tensorvitals.stats.moments import BLOCK_BYTES, fingerprint_keys
from tensorvitals.stats.updates import RUN_VALUES, SAMPLE_VALUES, sampled_lines

# In blocks. A short span does not repay loading the keys, and a long one loses float32's digits.
_MIN_SPAN = 4
_MAX_SPAN = 256
_SUMS_ROWS = 1 << 16
_HISTOGRAM_PROGRAMS = 512
_HISTOGRAM_SPAN = 1 << 14
# Triton warns unless fusion is set explicitly. With 128 registers, four programs fit on one
# multiprocessor. Without the limit, the compiler uses more just for a tensor's last block.
OPTIONS = {"enable_fp_fusion": True} | ({} if torch.version.hip else {"maxnreg": 128})


class _Plan(NamedTuple):
    """How one launch of `kernels.scan` shares out tensors of given sizes."""

    grid: int
    span: int
    table: Tensor
    joins: NDArray[np.int64]  # the rows for `kernels.join`, if the sums began at address 0


class KernelLauncher:
    """Launches the kernels on non-empty tensors that are dense in memory, of `TRITON_DTYPES`.

    A scan leaves a row of sums for each of its programs. One launch joins the rows of many scans
    into the result buffer, so no program ever waits for another.
    """

    def __init__(self, buffer: ResultBuffer) -> None:
        self._buffer = buffer
        self._keys = buffer.upload(fingerprint_keys())
        self._sums = buffer.zeros(_SUMS_ROWS * PART_WORDS)
        self._rows_used = 0
        self._unjoined = array("q")  # rows of the table of `kernels.join`, each with its entry
        self._compiled: dict[tuple[object, ...], Callable[..., None] | None] = {}
        # Launch `join` once now, so that a failure to compile it loses no measurement.
        self._join(np.array([[self._sums.data_ptr(), 0, 0, 0]], np.int64))

    def measure(self, first: int, group: Group) -> None:
        """Scan in one launch. Only the addresses are uploaded again if the tensors have moved."""
        indices, tensors, addresses, sizes = group
        dtype = tensors[0].dtype
        item = dtype.itemsize
        keys = self._keys.data_ptr()
        constants = TRITON_DTYPES[dtype], item, math.gcd(16, *addresses) == 16
        if len(tensors) == 1:
            # An activation's address changes too often for a table to be worth uploading.
            blocks = -(-sizes[0] * item // BLOCK_BYTES)
            span = _span(blocks, blocks)
            grid = -(-blocks // span)
            sums = self._reserve_sums(grid)
            self._launch("scan", grid, (addresses[0], sizes[0], 0, span, keys, sums), constants)
            self._unjoined.fromlist([sums, grid, sizes[0], sizes[0] * item, first + indices[0]])
            return
        plan = self._buffer.cached((item, *sizes), lambda: self._plan(item, sizes))
        on_device = self._buffer.table(array("q", addresses).tobytes())
        sums = self._reserve_sums(plan.grid)
        where = on_device.data_ptr(), 0, plan.table.data_ptr(), plan.span, keys, sums
        self._launch("scan", plan.grid, where, constants)
        joins = plan.joins + np.array([sums, 0, 0, 0, first])
        joins[:, -1] += indices
        self._unjoined.frombytes(joins.tobytes())

    def join(self) -> None:
        """Write the records of all scans so far. Call this before the buffer is copied."""
        if self._unjoined:
            rows = np.array(self._unjoined).reshape(-1, kernels.JOIN_WORDS + 1)
            with self._buffer.on_stream():
                offset = self._join(rows[:, :-1])
            self._buffer.records.append((offset, rows[:, -1], rows[:, 2]))
            self._unjoined = array("q")
        self._rows_used = 0

    def gather(self, weights: Sequence[Tensor]) -> Tensor:
        """Return each weight's sample, like `ops.gather`."""
        addresses = [*map(address_of, weights)]
        counts = [*map(Tensor.numel, weights)]
        line_bytes = RUN_VALUES * weights[0].itemsize

        def runs() -> NDArray[np.int64]:
            lines = np.stack([sampled_lines(count) for count in counts])
            return np.array(addresses, np.int64)[:, None] + lines * line_bytes

        table = self._buffer.constant(("runs", line_bytes, *addresses, *counts), runs)
        samples = weights[0].new_empty(len(weights), SAMPLE_VALUES)
        where = table.data_ptr(), samples.data_ptr()
        self._launch("gather", len(weights), where, (samples.itemsize,))
        return samples

    def histogram(self, values: Tensor, factor: Tensor | None) -> int:
        """Count the values in bins, like `ops.histogram`, and return the offset of the counts."""
        offset = self._buffer.reserve_zeros(HISTOGRAM_BINS)
        count = values.numel()
        grid = min(_HISTOGRAM_PROGRAMS, -(-count // _HISTOGRAM_SPAN))
        out = self._buffer.block.data_ptr() + 8 * offset
        where = address_of(values), count, 0 if factor is None else factor.data_ptr(), out
        self._launch("count_bins", grid, where, (TRITON_DTYPES[values.dtype], values.itemsize))
        return offset

    def _plan(self, item: int, sizes: list[int]) -> _Plan:
        counts = np.array(sizes, np.int64)
        lengths = -(-counts * item // BLOCK_BYTES)
        span = _span(int(lengths.sum()), int(lengths.max()))
        programs = -(-lengths // span)
        firsts = programs.cumsum() - programs
        table = np.stack([np.arange(len(counts)), counts, -firsts], 1).repeat(programs, axis=0)
        table[:, 2] += np.arange(len(table))
        joins = np.stack([8 * PART_WORDS * firsts, programs, counts, counts * item, 0 * counts], 1)
        return _Plan(len(table), span, self._buffer.upload(table), joins)

    def _join(self, rows: NDArray[np.int64]) -> int:
        """Launch `kernels.join`, and return the offset of its records."""
        table = self._buffer.table(rows.tobytes())
        offset = self._buffer.reserve(RECORD_WORDS * len(rows))
        where = table.data_ptr(), self._buffer.block.data_ptr() + 8 * offset
        self._launch("join", len(rows), where, ())
        return offset

    def _reserve_sums(self, rows: int) -> int:
        """Return the address of that many free rows."""
        if (self._rows_used + rows) * PART_WORDS > self._sums.numel():
            self.join()
            if rows * PART_WORDS > self._sums.numel():
                self._sums = self._buffer.zeros(rows * PART_WORDS)
        self._rows_used += rows
        return self._sums.data_ptr() + 8 * PART_WORDS * (self._rows_used - rows)

    def _launch(
        self, name: str, grid: int, where: tuple[int, ...], constants: tuple[object, ...]
    ) -> None:
        """Launch a kernel. After the first time, skip Triton's search for the compiled version."""
        key = name, constants
        device = self._buffer.device
        launch = self._compiled.get(key)
        if launch is not None and torch.cuda.current_device() == device.index:
            try:
                launch(grid, where)
                return
            except (TypeError, AttributeError) as error:  # this Triton takes other arguments
                interrupts.reraise_interrupt(error)
                self._compiled[key] = None
        kernel: Any = getattr(kernels, name)
        is_interpreted = device.type != "cuda"
        with torch.cuda.device(-1 if is_interpreted else device.index):  # Triton uses the current
            compiled = kernel.run(*where, *constants, grid=(grid,), warmup=False, **OPTIONS)
        if key not in self._compiled and hasattr(compiled, "packed_metadata"):
            defaults = [each.default for each in kernel.params[len(where) + len(constants) :]]
            stream = self._buffer.stream_key
            self._compiled[key] = functools.partial(_run, compiled, stream, (*constants, *defaults))


def _run(
    compiled: Any, stream: object, constants: tuple[object, ...], grid: int, where: tuple[int, ...]
) -> None:
    """Launch as `JITFunction.run` does at its end, with no hooks. No argument is specialized."""
    kernel = compiled.function, compiled.packed_metadata
    compiled.run(grid, 1, 1, stream, *kernel, None, None, None, *where, *constants)


def _span(all_blocks: int, longest: int) -> int:
    """Return the blocks for each program: enough programs to fill a GPU, and few enough to join."""
    limit = kernels.MAX_PROGRAMS
    return max(_MIN_SPAN, min(_MAX_SPAN, all_blocks // limit), -(-longest // limit))
