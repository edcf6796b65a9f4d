"""Measures how far an optimizer step moves each weight, from a fixed sample or a full copy."""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from tensorvitals.core import interrupts
from tensorvitals.stats import native, reference
from tensorvitals.stats.dense import UnreadableError, densify
from tensorvitals.stats.measure import measure_dense
from tensorvitals.stats.moments import PACKED_BYTES, MomentsBatch, mix
from tensorvitals.torch_internals import unobserved

# As in csrc/sample.h.
RUNS = 256
RUN_VALUES = 16
SAMPLE_VALUES = RUNS * RUN_VALUES
_JITTER = np.array([mix(run + 1) >> 48 for run in range(RUNS)], np.int64)
_HEADER_BYTES = 24  # of each sample, at the start of the buffer; as in csrc/module.c


class UpdateMeter:
    """Measures the change in a fixed sample of each weight's values.

    Call `before` and then `after` with the same weights. Only the samples are held in between.
    """

    def __init__(self) -> None:
        self._buffer = bytearray()
        self._samples: dict[int, Tensor] = {}

    def before(self, weights: tuple[Tensor | None, ...]) -> None:
        kernel = native.kernel()
        missed = kernel.sample_all(weights, self._buffer) if kernel else range(len(weights))
        self._samples.clear()
        for index in missed:
            try:
                if (weight := weights[index]) is not None:
                    self._samples[index] = _sample(weight)
            except Exception as error:
                interrupts.reraise_interrupt(error)
                continue  # measuring the weight itself reports why it cannot be read

    def after(self, weights: tuple[Tensor | None, ...]) -> MomentsBatch:
        if kernel := native.kernel():
            batch = MomentsBatch(*kernel.measure_changes(weights, self._buffer)[:3])
        else:
            batch = MomentsBatch(bytearray(PACKED_BYTES * len(weights)))
        for index, before in self._samples.items():
            try:
                if (weight := weights[index]) is not None:
                    with unobserved():
                        batch.put(index, measure_dense((_sample(weight) - before).float()))
            except Exception as error:
                interrupts.reraise_interrupt(error)
                batch.failures[index] = error.with_traceback(None)
        return batch

    def measure_samples(self, tensors: tuple[Tensor | None, ...]) -> MomentsBatch:
        """Measure the sample of each tensor, as its change from zero. This replaces `before`."""
        self.before(tensors)
        np.frombuffer(self._buffer, np.uint8)[_HEADER_BYTES * len(tensors) :] = 0
        with unobserved():
            for sample in self._samples.values():
                sample.zero_()
        return self.after(tensors)


class FullUpdateMeter:
    """Measures the change in all the values of some weights, from copies of them."""

    def __init__(self) -> None:
        self._buffer = bytearray()  # kept between steps, since new memory is slow to touch
        self._weights: tuple[Tensor, ...] = ()
        self._copies: dict[int, Tensor | None] = {}  # of the weights that the kernel cannot read

    def before(self, weights: tuple[Tensor, ...]) -> None:
        kernel = native.kernel()
        self._weights = weights
        self._copies = {}
        if missed := kernel.copy_all(weights, self._buffer) if kernel else range(len(weights)):
            with unobserved():
                self._copies = {index: _copy(weights[index]) for index in missed}

    def after(
        self, measure: Callable[[tuple[Tensor | None, ...]], Callable[[], MomentsBatch]]
    ) -> Callable[[], MomentsBatch]:
        """Return the reading. `measure` takes the differences that torch's ops have computed."""
        weights = self._weights
        copies = self._copies
        self._weights = ()
        self._copies = {}
        if kernel := native.kernel():
            batch = MomentsBatch(*kernel.measure_differences(weights, self._buffer)[:3])
        else:
            batch = MomentsBatch(bytearray(PACKED_BYTES * len(weights)))
        if not copies:
            return lambda: batch
        with unobserved():
            differences = tuple([_subtract(weights[at], copy) for at, copy in copies.items()])
        indices = list(copies)
        read_others = measure(differences)

        def read() -> MomentsBatch:
            batch.put_all(indices, read_others())
            return batch

        return read


def sampled_lines(count: int) -> NDArray[np.int64]:
    """Return the rows of `in_lines` that form the sample of a weight of `count` values."""
    bounds = count // RUN_VALUES * np.arange(RUNS + 1, dtype=np.int64) // RUNS
    return bounds[:-1] + (_JITTER * np.diff(bounds) >> 16)


def in_lines(values: Tensor) -> Tensor:
    """View flat values as rows of RUN_VALUES, without the remainder."""
    return values[: len(values) // RUN_VALUES * RUN_VALUES].view(-1, RUN_VALUES)


def _copy(weight: Tensor) -> Tensor | None:
    """Return a copy of all the values, in float32 at least, or None if that fails."""
    try:
        values = _values(weight)
        return values.to(torch.promote_types(values.dtype, torch.float32), copy=True)
    except (UnreadableError, torch.OutOfMemoryError):
        return None


def _subtract(weight: Tensor, copy: Tensor | None) -> Tensor | None:
    """Return `weight - copy`, written over the copy, or None if they no longer match."""
    if copy is None:
        return None
    values = _values(weight)
    if (values.shape, values.device) != (copy.shape, copy.device):
        return None
    return torch.sub(values, copy, out=copy)


def _values(weight: Tensor) -> Tensor:
    """Return an ordinary weight as it is, which is much faster, and any other made dense."""
    is_ordinary = (
        type(weight) is nn.Parameter
        and weight.layout is torch.strided
        and weight.is_floating_point()
        and not (weight.is_nested or weight.is_meta)
        and weight.untyped_storage().nbytes() >= weight.nbytes  # FSDP frees storage
    )
    return weight if is_ordinary else densify(weight).values


def _sample(weight: Tensor) -> Tensor:
    with unobserved():
        values = densify(weight).values
        if len(values) > SAMPLE_VALUES:
            values = in_lines(values)[torch.from_numpy(sampled_lines(len(values)))].flatten()
        return reference.widen(values).clone()
