"""Measures any tensor: with the C kernel if possible, and otherwise with reference.py."""

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from tensorvitals.core import interrupts
from tensorvitals.stats import native, reference
from tensorvitals.stats.dense import dense_vector, densify
from tensorvitals.stats.moments import PACKED_BYTES, UINT64_MASK, Moments, MomentsBatch, mix
from tensorvitals.torch_internals import unobserved


def measure_all(tensors: tuple[Tensor | None, ...], scale: float = 1.0) -> MomentsBatch:
    """Measure each tensor, divided by `scale`. One that cannot be read goes in `failures`."""
    if kernel := native.kernel():
        packed, flags, squares, missed = kernel.measure_all(tensors, scale)
        batch = MomentsBatch(packed, flags, squares)
    else:
        batch = MomentsBatch(bytearray(PACKED_BYTES * len(tensors)))
        missed = range(len(tensors))
    for index in missed:
        if (tensor := tensors[index]) is not None:
            try:
                batch.put(index, _measure_irregular(tensor).divided(scale))
            except Exception as error:
                interrupts.reraise_interrupt(error)
                batch.failures[index] = error.with_traceback(None)
    return batch


def measure_elements(vector: Tensor) -> MomentsBatch:
    """Measure each value of a small scalar or vector separately."""
    with unobserved():
        return MomentsBatch.of_elements(reference.widen(dense_vector(vector)).cpu().numpy())


def histogram(tensor: Tensor, scale: float = 1.0) -> NDArray[np.int64]:
    """Count the values of `tensor / scale` in each of the bins that records.py defines."""
    kernel = native.kernel()
    counts = kernel and kernel.histogram(tensor, scale)
    if not counts:
        with unobserved():
            values = densify(tensor).values
            counts = kernel and kernel.histogram(values, scale)
            if not counts:
                return reference.histogram(values, scale)
    return np.frombuffer(counts, np.int64)


def measure_dense(values: Tensor) -> Moments:
    """Measure one-dimensional, contiguous values."""
    if kernel := native.kernel():
        packed, _, _, missed = kernel.measure_all((values,), 1.0)
        if not missed:
            return MomentsBatch(packed)[0]
    return reference.measure(values)


def _measure_irregular(tensor: Tensor) -> Moments:
    """Measure a tensor that the kernel cannot read in place, such as a sparse or nested one."""
    with unobserved():
        values, zeros, indices = densify(tensor)
        moments = measure_dense(values)
        if indices is None:
            return moments
        of_indices = mix(measure_dense(indices).fingerprint)
    moments = moments._replace(fingerprint=(moments.fingerprint + of_indices) & UINT64_MASK)
    return moments.merge_chunk(Moments(size=zeros, zeros=zeros, min=0, max=0)) if zeros else moments
