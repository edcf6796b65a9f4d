"""Collects histograms and per-unit activity, which cost too much to take at every step."""

from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from tensorvitals.capture.backends import Backend, DeferredResult, Number
from tensorvitals.core import interrupts
from tensorvitals.core.records import HISTOGRAM_BINS, HistogramRecord, UnitActivity

_MAX_UNITS = 16384
_CHANNELS_FIRST = ("Conv", "BatchNorm", "InstanceNorm", "GroupNorm")
_FEATURES_LAST = (nn.Linear, nn.Embedding, nn.LayerNorm, nn.RMSNorm, nn.RNNBase)
_MIXED = 0, np.zeros(0)

Counts = DeferredResult[NDArray[np.int64]]
Bins = tuple[NDArray[np.intp], NDArray[np.int64]]  # the occupied bins, and their counts


def _occupied(counts: NDArray[np.int64]) -> Bins:
    bins = (counts > 0).nonzero()[0]
    return bins, counts[bins]


class HistogramCollector:
    """Accumulates one step's histograms and per-unit activity, by series."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self._readable: set[int] = set()
        self._histograms: dict[int, Bins] = {}
        self._units: dict[int, tuple[int, NDArray[np.float64]]] = {}
        self._axis_by_shape: dict[torch.Size, int] = {}

    def add_histogram(self, series: int, tensor: Tensor, scale: Number = 1.0) -> None:
        if (counts := self.take_histogram(tensor, scale)) is not None:
            self._readable.add(series)
            self.backend.after_sync(self.merge_histogram, series, counts)

    def take_histogram(self, tensor: Tensor, scale: Number) -> Counts | None:
        with interrupts.suppress(Exception):  # the tensor's row reports why it is unreadable
            return self.backend.histogram(tensor, scale)
        return None

    def merge_histogram(self, series: int, read: Counts) -> None:
        later = _occupied(read())
        if series in self._histograms:
            counts = np.zeros(HISTOGRAM_BINS, np.int64)
            for bins, added in (self._histograms[series], later):
                counts[bins] += added
            later = _occupied(counts)
        self._histograms[series] = later

    def add_units(self, series: int, module: nn.Module, tensor: Tensor) -> None:
        if not _has_units(tensor) or series not in self._readable:
            return
        axis = self._axis(module, tensor)
        if tensor.size(axis) <= _MAX_UNITS:
            samples = tensor.numel() // tensor.size(axis)
            sums = self.backend.unit_sums(tensor, axis)
            self.backend.after_sync(self._merge_units, series, samples, sums)

    def absorb(self, other: "HistogramCollector") -> None:
        """Add the contents of another collector of the same step."""
        for series, (bins, counts) in other._histograms.items():
            dense = np.zeros(HISTOGRAM_BINS, np.int64)
            dense[bins] = counts
            self.merge_histogram(series, dense.copy)
        for series, (samples, sums) in other._units.items():
            self._merge_units(series, samples, sums.copy)

    def records(self, step: int) -> Iterator[HistogramRecord | UnitActivity]:
        for series, (bins, counts) in self._histograms.items():
            yield HistogramRecord(step, series, bins.astype(np.int16), counts)
        for series, (samples, sums) in self._units.items():
            if samples:
                active, abs_mean = (sums / samples).astype(np.float32)
                yield UnitActivity(step, series, samples, active, abs_mean)

    def _merge_units(
        self, series: int, samples: int, read: DeferredResult[NDArray[np.float64]]
    ) -> None:
        sums = read()
        earlier_samples, earlier = self._units.get(series, (0, np.zeros_like(sums)))
        # A module that is shared between layers of different widths has no units of its own.
        same_units = earlier.shape == sums.shape
        self._units[series] = (earlier_samples + samples, earlier + sums) if same_units else _MIXED

    def _axis(self, module: nn.Module, tensor: Tensor) -> int:
        """Return the unit axis. An activation inherits that of the last layer of its shape."""
        builtin = next(cls for cls in type(module).__mro__ if cls.__module__.startswith("torch."))
        if isinstance(module, _FEATURES_LAST):
            self._axis_by_shape[tensor.shape] = -1
        elif any(word in builtin.__name__ for word in _CHANNELS_FIRST):
            self._axis_by_shape[tensor.shape] = 1
        return self._axis_by_shape.get(tensor.shape, 1 if tensor.dim() > 3 else -1)


def _has_units(tensor: Tensor) -> bool:
    ordinary = tensor.layout == torch.strided and not tensor.is_nested
    return ordinary and tensor.is_floating_point() and tensor.dim() > 1 and tensor.numel() > 0
