"""Estimates from counts what a step takes on a GPU, and what reading its tensors adds."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from tensorvitals.capture.flops import count_flops
from tensorvitals.capture.model_index import ModelIndex
from tensorvitals.core.records import SIGNALS, SeriesKey
from tensorvitals.stats.device import ops
from tensorvitals.torch_internals.pytree import tensor_leaves

# Round figures for an H100 and its host. Only their ratios matter. A slower GPU has a longer
# bare step, so reading takes a smaller share of it than is estimated here.
_FLOPS = 3e14
_BYTES_PER_SECOND = 2.7e12
_LAUNCH_SECONDS = 2.5e-6  # of the device
_HOST_SECONDS_PER_CALL = 50e-6  # a module's own launches, forward and backward
_HOST_SECONDS_PER_READ = 40e-6  # of a tensor that has a launch to itself
_HOST_SECONDS_PER_WEIGHT = 5e-6  # of a tensor that shares one
_HOST_SECONDS_PER_OP = 10e-6  # of torch, where there is no Triton kernel
_OPTIMIZER_PASSES = 7  # over a weight's bytes: Adam reads four tensors and writes three

_SHARING_A_LAUNCH = ("weight", "update", "buffer")


@dataclass
class ProbeCost:
    """The ops that a probe runs in one step, and the values that they read."""

    ops: float = 0
    values: float = 0

    def seconds_on_device(self) -> float:
        """Return what it adds to a step on a GPU, with the host's time in full."""
        return _HOST_SECONDS_PER_OP * self.ops + 4 * self.values / _BYTES_PER_SECOND


class StepEstimate(NamedTuple):
    """The time of a bare step, and what watching adds, as fractions of it."""

    bare_seconds: float
    read_share: float  # for reading layers
    steady_share: float  # for reading gradients


class StepCounts:
    """Sums the sizes of the tensors in the steps that are read."""

    def __init__(self, model_index: ModelIndex, series: list[SeriesKey]) -> None:
        self._model_index = model_index
        self._series = series
        self._steps = 0
        self._tokens = 0
        self._is_autocast = False
        self._calls = np.zeros(0)  # by series
        self._values = np.zeros(0)

    def add_call(self, inputs: Any) -> None:
        self._is_autocast = torch.is_autocast_enabled()
        self._tokens += count_tokens(inputs)

    def add_step(self, rows: NDArray[np.void]) -> None:
        self._steps += 1
        size = len(self._series)
        added = (0, size - len(self._calls))
        self._calls = np.pad(self._calls, added) + np.bincount(rows["series"], rows["calls"], size)
        self._values = np.pad(self._values, added)
        self._values += np.bincount(rows["series"], rows["count"], size)

    def take_estimate(self, uses_ops: bool, probes: Iterable[ProbeCost]) -> StepEstimate:
        """Return the estimate for a mean step, and reset the sums. `probes` run in every read."""
        calls: defaultdict[str, float] = defaultdict(float)  # by signal
        values: defaultdict[str, float] = defaultdict(float)
        by_series = {}
        sums = zip(self._series, self._calls.tolist(), self._values.tolist(), strict=False)
        for series, own_calls, own_values in sums:
            if series.mode == "train" and series.signal in SIGNALS and own_calls:
                calls[series.signal] += own_calls
                values[series.signal] += own_values
                by_series[series] = int(own_values)
        flops = count_flops(self._model_index.layers, by_series, self._tokens).total
        steps = self._steps
        self._steps = 0
        self._tokens = 0
        self._calls = np.zeros(0)
        self._values = np.zeros(0)

        weights = [w for w in self._model_index.parameters.tensors() if w is not None]
        trained = [weight for weight in weights if weight.requires_grad] or weights
        weight_size = max((weight.element_size() for weight in trained), default=4)
        floats = (weight.element_size() for weight in weights if weight.is_floating_point())
        activation_size = 2 if self._is_autocast else min(floats, default=4)
        gradient_bytes = weight_size * values.pop("weight_grad", 0)
        gradients = calls.pop("weight_grad", 0)
        shared = sum(calls.pop(signal, 0) for signal in _SHARING_A_LAUNCH)
        for signal in _SHARING_A_LAUNCH:
            values.pop(signal, 0)
        activation_bytes = activation_size * sum(values.values())

        # A bare step writes and reads each activation.
        bare_bytes = 2 * activation_bytes + _OPTIMIZER_PASSES * gradient_bytes
        device = flops / _FLOPS + bare_bytes / _BYTES_PER_SECOND
        host = _HOST_SECONDS_PER_CALL * max(calls["output"], gradients, 1)
        bare = max(device, host)
        # The host's time counts in full: a script that waits for the device cannot hide it. Frozen
        # weights are read too rarely to count, and the others match their gradients.
        read = (activation_bytes + gradient_bytes) / _BYTES_PER_SECOND
        read += (_LAUNCH_SECONDS + _HOST_SECONDS_PER_READ) * sum(calls.values())
        read += _HOST_SECONDS_PER_WEIGHT * shared
        read += steps * sum(map(ProbeCost.seconds_on_device, probes))
        if uses_ops:
            read_bytes = activation_bytes + 2 * gradient_bytes
            chunks = sum(calls.values()) + shared + gradients
            chunks += read_bytes / activation_size / ops.CHUNK
            read += ops.PASSES * read_bytes / _BYTES_PER_SECOND
            read += ops.LAUNCHES * _HOST_SECONDS_PER_OP * chunks
        return StepEstimate(bare / steps, read / bare, gradient_bytes / _BYTES_PER_SECOND / bare)


def count_tokens(inputs: Any) -> int:
    """Return the tokens of a call: the ids in its first input, or else the rows."""
    for tensor in tensor_leaves(inputs)[:1]:
        if tensor.ndim and not tensor.is_nested:
            return len(tensor) if tensor.is_floating_point() else tensor.numel()
    return 0
