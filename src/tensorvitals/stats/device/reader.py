"""Measures tensors on any device, without synchronizing."""

import functools
import threading
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tensorvitals.core import interrupts
from tensorvitals.core.records import HISTOGRAM_BINS
from tensorvitals.stats.dense import (
    UnreadableError,
    array_dtype,
    dense_vector,
    densify,
    is_ready,
    plain,
)
from tensorvitals.stats.device import ops
from tensorvitals.stats.device.engine import KernelDispatcher
from tensorvitals.stats.device.groups import Group, locate
from tensorvitals.stats.device.result_buffer import ResultBuffer, stream_key
from tensorvitals.stats.device.transfer import HostResults, PendingTransfer
from tensorvitals.stats.measure import measure_all
from tensorvitals.stats.moments import Moments, MomentsBatch
from tensorvitals.stats.updates import SAMPLE_VALUES
from tensorvitals.torch_internals import foreach_norm, local_shard, storage_id, unobserved

Tensors = tuple[Tensor | None, ...]
_SPARSE = (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc)
_WITHOUT_LAUNCHES = ("cpu",)


class _Samples(NamedTuple):
    """The samples of weights that have the same device, dtype and sample size."""

    sizes: dict[int, int]  # of the weights, by their index
    rows: Tensor


class DeviceReader:
    """Launches measurements on the current stream, and returns without waiting for them.

    Each method returns a function that gives the result, once `send` was called and its transfer
    has arrived. Only two layouts synchronize: a sparse tensor, because torch must count its
    distinct indices, and a jagged one, for its offsets.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._buffers: dict[tuple[torch.device, Hashable], ResultBuffer] = {}
        self._engine = KernelDispatcher()
        self._transfer = PendingTransfer()
        self._samples: list[_Samples] = []

    def moments(self, tensors: Tensors) -> Callable[[], MomentsBatch]:
        """Measure each tensor, like `measure_all`."""
        host_results: HostResults = {}
        with self._lock, unobserved():
            call, first = self._transfer.add_call(len(tensors))
            for group in self._in_groups(tensors, first, host_results):
                self._measure(group, first, host_results)
            return functools.partial(self._transfer.batch, call, host_results)

    def reads_with_ops(self) -> bool:
        """Return whether a device in use lacks Triton, so that each tensor takes many launches."""
        devices = {device for device, _ in list(self._buffers)}
        return any(
            device.type not in _WITHOUT_LAUNCHES
            and not self._engine.uses_triton(device, torch.float32)
            for device in devices
        )

    def norms(self, tensors: Tensors) -> Callable[[], MomentsBatch]:
        """Measure only each tensor's L2 norm, in a few launches. See `MomentsBatch.put_norms`."""
        host_results: HostResults = {}
        readings = []
        with self._lock, unobserved():
            transfer = self._transfer
            call, first = transfer.add_call(len(tensors))
            for group in self._in_groups(tensors, first, host_results):
                values = group.tensors
                if values[0].dtype not in ops.WITH_NORMS:
                    self._measure(group, first, host_results)
                    continue
                buffer = self._buffer(values[0].device)
                norms = ops.stack(foreach_norm(values, ops.widest(values[0])))
                where = buffer, buffer.write(norms, norms.dtype), len(norms), f"f{norms.itemsize}"
                readings.append((group.indices, group.sizes, where))
                transfer.numbers.append(where)

        def read() -> MomentsBatch:
            batch = transfer.batch(call, host_results)
            for indices, sizes, where in readings:
                batch.put_norms(indices, sizes, transfer.array(*where))
            return batch

        return read

    def histogram(
        self, tensor: Tensor, scale: Tensor | float = 1.0
    ) -> Callable[[], NDArray[np.int64]]:
        """Count values in bins. A CPU tensor synchronizes if `scale` is on a device."""
        with self._lock, unobserved():
            values = _dense(tensor)
            buffer = self._buffer(values.device)
            scale = plain(scale) if isinstance(scale, Tensor) else scale
            offset = self._engine.histogram(buffer, values, scale)
            return functools.partial(self._transfer.array, buffer, offset, HISTOGRAM_BINS, np.int64)

    def unit_sums(self, tensor: Tensor, axis: int) -> Callable[[], NDArray[np.float64]]:
        """Sum the activity of each unit, like `units.unit_sums`."""
        with self._lock, unobserved():
            values = plain(tensor)
            buffer = self._buffer(values.device)
            transfer = self._transfer
            sums = ops.unit_sums(values, axis)
            offset = buffer.write(sums, torch.float32)
            count = sums.numel()
        return lambda: (
            transfer.array(buffer, offset, count, np.float32).reshape(2, -1).astype(float)
        )

    def number(self, tensor: Tensor) -> Callable[[], float]:
        """Read the value that a one-element tensor has now."""
        with self._lock, unobserved():
            value = _dense(tensor).view(1)
            buffer = self._buffer(value.device)
            transfer = self._transfer
            dtype = ops.exact_float(value)
            where = buffer, buffer.write(value, dtype), 1, f"f{dtype.itemsize}"
            transfer.numbers.append(where)
        return lambda: float(transfer.array(*where)[0])

    def array(self, tensor: Tensor) -> Callable[[], NDArray[Any]]:
        """Read the values that a small, dense tensor has now, as bool, int64 or float32."""
        with self._lock, unobserved():
            buffer = self._buffer(tensor.device)
            transfer = self._transfer
            dtype = array_dtype(tensor)
            offset = buffer.write(tensor.detach(), dtype)
            shape = tuple(tensor.shape)
            count = tensor.numel()
        name = str(dtype).removeprefix("torch.")
        return lambda: transfer.array(buffer, offset, count, name).reshape(shape)

    def elements(self, vector: Tensor) -> Callable[[], MomentsBatch]:
        """Measure each value of a small vector, like `measure_elements`, with a single copy."""
        with self._lock, unobserved():
            values = dense_vector(vector)
            buffer = self._buffer(values.device)
            dtype = ops.exact_float(values)
            offset = buffer.write(values, dtype)
            read = functools.partial(
                self._transfer.array, buffer, offset, len(values), f"f{dtype.itemsize}"
            )
        return lambda: MomentsBatch.of_elements(read().astype(np.float64))

    def sample(self, weights: Tensors) -> None:
        """Sample the weights. One that cannot be read is reported when it is itself measured."""
        groups: dict[tuple[torch.device, torch.dtype, int], dict[int, Tensor]] = {}
        with self._lock, unobserved():
            self._samples = []
            for index, values in _contiguous(weights, {}).items():
                kind = values.device, values.dtype, min(values.numel(), SAMPLE_VALUES + 1)
                groups.setdefault(kind, {})[index] = values
            for group in groups.values():
                sizes = {index: values.numel() for index, values in group.items()}
                try:
                    self._samples.append(_Samples(sizes, self._take(list(group.values()))))
                except Exception as error:
                    interrupts.reraise_interrupt(error)
                    continue

    def changes(self, weights: Tensors) -> Callable[[], MomentsBatch]:
        """Measure the change since `sample`, unless a weight's size, dtype or device changed."""
        failures: HostResults = {}
        host_results: HostResults = {}
        with self._lock, unobserved():
            call, first = self._transfer.add_call(len(weights))
            readable = _contiguous(weights, failures)
            for samples in self._samples:
                host_results |= {
                    index: failures[index] for index in failures.keys() & samples.sizes
                }
                try:
                    differences = Group.of(self._differences(samples, readable))
                    self._measure(differences, first, host_results)
                except Exception as error:
                    interrupts.reraise_interrupt(error)
                    host_results |= dict.fromkeys(
                        readable.keys() & samples.sizes, error.with_traceback(None)
                    )
            return functools.partial(self._transfer.batch, call, host_results)

    def measure_samples(self, tensors: Tensors) -> Callable[[], MomentsBatch]:
        """Measure the sample of each tensor. This replaces the samples that `sample` took."""
        host_results: HostResults = {}
        with self._lock, unobserved():
            self.sample(tensors)
            call, first = self._transfer.add_call(len(tensors))
            for sizes, rows in self._samples:
                self._measure(Group.of(dict(zip(sizes, rows, strict=True))), first, host_results)
            return functools.partial(self._transfer.batch, call, host_results)

    def send(self) -> PendingTransfer:
        """Start the copy to the host of all that was measured since the last send.

        That is one copy for each device, or for each of its streams that measured something.
        """
        with self._lock, unobserved():
            self._engine.finish()
            transfer = self._transfer
            self._transfer = PendingTransfer()
            transfer.mark_sent(
                {buffer: buffer.copy_to_host() for buffer in self._buffers.values() if buffer.used}
            )
        return transfer

    def _buffer(self, device: torch.device) -> ResultBuffer:
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            # Each replay of the graph would overwrite a part of the buffer that has been reused.
            raise UnreadableError("inside the capture of a CUDA graph")
        key = device, stream_key(device)
        if (buffer := self._buffers.get(key)) is None:
            buffer = self._buffers[key] = ResultBuffer(device)
        return buffer

    def _in_groups(self, tensors: Tensors, first: int, host_results: HostResults) -> list[Group]:
        """Group by device and dtype the tensors that can be read in place, and measure the rest."""
        ready, others = locate(tensors)
        if not others:
            return ready
        groups: dict[Hashable, dict[int, Tensor]] = {}
        for index in others:
            if (tensor := tensors[index]) is None:
                continue
            try:
                values = self._in_place(tensor, index, first, host_results)
            except Exception as error:
                interrupts.reraise_interrupt(error)
                host_results[index] = error.with_traceback(None)
                continue
            if values is not None:
                groups.setdefault((values.device, values.dtype), {})[index] = values
        return [*ready, *map(Group.of, groups.values())]

    def _in_place(
        self, tensor: Tensor, index: int, first: int, host_results: HostResults
    ) -> Tensor | None:
        """Return a contiguous view, or else measure a copy now, so that copies do not pile up."""
        shard = local_shard(tensor)
        if is_ready(shard):
            return shard
        if shard.layout in _SPARSE:
            batch = measure_all((tensor,))
            host_results[index] = batch.failures.get(0) or batch[0]
            self._transfer.has_host_results = True
            return None
        values = densify(tensor).values
        if len(values) and storage_id(values) == storage_id(shard):
            return values
        self._measure(Group.of({index: values}), first, host_results)
        return None

    def _measure(self, group: Group, first: int, host_results: HostResults) -> None:
        """Measure tensors of one device and dtype, which are all empty or none."""
        if not any(group.sizes):
            host_results |= dict.fromkeys(group.indices, Moments(calls=1))
            return
        try:
            self._engine.measure(self._buffer(group.tensors[0].device), first, group)
        except Exception as error:
            interrupts.reraise_interrupt(error)
            host_results |= dict.fromkeys(group.indices, error.with_traceback(None))

    def _take(self, weights: list[Tensor]) -> Tensor:
        return self._engine.sample(self._buffer(weights[0].device), weights)

    def _differences(self, samples: _Samples, readable: dict[int, Tensor]) -> dict[int, Tensor]:
        before = samples.rows
        kind = before.device, before.dtype
        rows = {
            index: row
            for row, (index, size) in enumerate(samples.sizes.items())
            if (now := readable.get(index)) is not None
            and (now.device, now.dtype) == kind
            and now.numel() == size
        }
        if not rows:
            return {}
        if len(rows) < len(before):
            before = ops.stack([before[row] for row in rows.values()])
        after = self._take([readable[index] for index in rows])
        dtype = ops.exact_float(before)
        return dict(zip(rows, (after.to(dtype) - before.to(dtype)).float(), strict=True))


def _dense(tensor: Tensor) -> Tensor:
    """Return the values as one run in memory, in any shape."""
    ready, _ = locate((tensor,))
    return ready[0].tensors[0] if ready else densify(tensor).values


def _contiguous(weights: Tensors, failures: HostResults) -> dict[int, Tensor]:
    ready, others = locate(weights)
    readable: dict[int, Tensor] = {}
    for group in ready:
        readable.update(zip(group.indices, group.tensors, strict=True))
    for index in others:
        try:
            if (weight := weights[index]) is not None:
                readable[index] = _dense(weight)
        except Exception as error:
            interrupts.reraise_interrupt(error)
            failures[index] = error.with_traceback(None)
    return readable
