"""Launches the Triton kernels for one result buffer. Importing this imports Triton."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tensorvitals.core.records import HISTOGRAM_BINS
from tensorvitals.stats.dense import address_of
from tensorvitals.stats.device import kernels
from tensorvitals.stats.device.partials import PART_WORDS, PLAIN
from tensorvitals.stats.device.result_buffer import ResultBuffer
from tensorvitals.stats.moments import BLOCK_BYTES, fingerprint_keys
from tensorvitals.stats.updates import RUN_VALUES, SAMPLE_VALUES, sampled_lines

_NAMES = {torch.float32: "float32", torch.bfloat16: "bfloat16", torch.float16: "float16"}
# In blocks. A short span does not repay loading the keys, and a long one loses float32's digits.
_MIN_SPAN = 4
_MAX_SPAN = 256
_SUMS_ROWS = 1 << 16
_HISTOGRAM_PROGRAMS = 512
_HISTOGRAM_SPAN = 1 << 14
# Triton warns unless fusion is set explicitly. With 128 registers, four programs fit on one
# multiprocessor. Without the limit, the compiler uses more just for a tensor's last block.
OPTIONS = {"enable_fp_fusion": True} | ({} if torch.version.hip else {"maxnreg": 128})


class KernelLauncher:
    """Launches the kernels on non-empty, contiguous float32, bfloat16 or float16 tensors.

    A scan leaves a row of sums for each of its programs. One launch joins the rows of many scans
    into the result buffer, so no program ever waits for another.
    """

    def __init__(self, buffer: ResultBuffer) -> None:
        self._buffer = buffer
        self._index = buffer.device.index if buffer.kind == "cuda" else -1  # for the interpreter
        self._keys = buffer.upload(fingerprint_keys())
        self._sums = buffer.zeros(_SUMS_ROWS * PART_WORDS)
        self._rows_used = 0
        self._unjoined: list[int] = []  # the table of `kernels.join`
        # Launch `join` once now, so that a failure to compile it loses no measurement.
        self._unjoined += (self._sums.data_ptr(), 0, 0, buffer.reserve(PART_WORDS))
        self.join()

    def measure(self, entries: list[int], tensors: list[Tensor]) -> None:
        first = tensors[0]
        buffer = self._buffer
        address = address_of(first)
        count = first.numel()
        item = first.itemsize
        if len(tensors) == 1:
            # An activation's address changes too often for a table to be worth uploading.
            blocks = -(-count * item // BLOCK_BYTES)
            span = _span(blocks, blocks)
            counts = [count]
            programs = [-(-blocks // span)]
            table = 0
            aligned = address % 16 == 0
        else:
            addresses = [*map(address_of, tensors)]
            counts = [*map(Tensor.numel, tensors)]
            lengths = [-(-each * item // BLOCK_BYTES) for each in counts]
            span = _span(sum(lengths), max(lengths))
            programs = [-(-length // span) for length in lengths]
            key = (item, *addresses, *counts)
            table = buffer.constant(key, lambda: _spans(addresses, counts, programs)).data_ptr()
            aligned = not any(each % 16 for each in addresses)
        grid = sum(programs)
        sums = self._reserve_sums(grid)
        where = address, count, table, span, self._keys.data_ptr(), sums
        self._launch(kernels.scan, grid, *where, _NAMES[first.dtype], aligned)

        offset = buffer.reserve(PART_WORDS * len(tensors))
        for entry, count, rows in zip(entries, counts, programs, strict=True):
            self._unjoined += (sums, rows, count, offset)
            buffer.descriptors += (entry, offset, count, count * item, PLAIN)
            sums += 8 * PART_WORDS * rows
            offset += PART_WORDS

    def join(self) -> None:
        """Write the parts of all scans so far. Call this before the buffer is copied."""
        if self._unjoined:
            with self._buffer.on_stream():
                table = self._buffer.upload(np.array(self._unjoined, np.int64))
                block = self._buffer.block.data_ptr()
                self._launch(kernels.join, len(table) // 4, table.data_ptr(), block)
        self._unjoined = []
        self._rows_used = 0

    def gather(self, weights: list[Tensor]) -> Tensor:
        """Return each weight's sample, like `ops.gather`."""
        addresses = [*map(address_of, weights)]
        counts = [*map(Tensor.numel, weights)]
        line_bytes = RUN_VALUES * weights[0].itemsize

        def runs() -> NDArray[np.int64]:
            lines = np.stack([sampled_lines(count) for count in counts])
            return np.array(addresses, np.int64)[:, None] + lines * line_bytes

        table = self._buffer.constant(("runs", line_bytes, *addresses, *counts), runs)
        samples = weights[0].new_empty(len(weights), SAMPLE_VALUES)
        dtype = _NAMES[samples.dtype]
        self._launch(kernels.gather, len(weights), table.data_ptr(), samples.data_ptr(), dtype)
        return samples

    def histogram(self, values: Tensor, factor: Tensor | None) -> Tensor:
        """Count the values in bins, like `ops.histogram`."""
        counts = values.new_zeros(HISTOGRAM_BINS, dtype=torch.int64)
        grid = min(_HISTOGRAM_PROGRAMS, -(-len(values) // _HISTOGRAM_SPAN))
        where = address_of(values), len(values), 0 if factor is None else factor.data_ptr()
        self._launch(kernels.count_bins, grid, *where, counts.data_ptr(), _NAMES[values.dtype])
        return counts

    def _reserve_sums(self, rows: int) -> int:
        """Return the address of that many free rows."""
        if (self._rows_used + rows) * PART_WORDS > self._sums.numel():
            self.join()
            if rows * PART_WORDS > self._sums.numel():
                self._sums = self._buffer.zeros(rows * PART_WORDS)
        self._rows_used += rows
        return self._sums.data_ptr() + 8 * PART_WORDS * (self._rows_used - rows)

    def _launch(self, kernel: Any, grid: int, *arguments: object) -> None:
        # Triton launches on the current device.
        with torch.cuda.device(self._index):
            kernel.run(*arguments, grid=(grid,), warmup=False, **OPTIONS)


def _span(all_blocks: int, longest: int) -> int:
    """Return the blocks for each program: enough programs to fill a GPU, and few enough to join."""
    limit = kernels.MAX_PROGRAMS
    return max(_MIN_SPAN, min(_MAX_SPAN, all_blocks // limit), -(-longest // limit))


def _spans(addresses: list[int], counts: list[int], programs: list[int]) -> NDArray[np.int64]:
    """Return the table of `kernels.scan`."""
    firsts = np.cumsum(programs) - programs
    table = np.repeat(np.array([addresses, counts, -firsts], np.int64).T, programs, axis=0)
    table[:, 2] += np.arange(len(table))
    return np.ascontiguousarray(table)
