"""How far an optimizer step moves each weight, judged on a fixed sample of it."""

import torch
from torch import Tensor

from tensorvitals.stats import native, reference
from tensorvitals.stats.dense import densify
from tensorvitals.stats.measure import measure_dense
from tensorvitals.stats.moments import SIZE, Batch, mix
from tensorvitals.torch_internals import unobserved

# As in csrc/sample.h.
_RUNS, _RUN_VALUES = 256, 16
_JITTER = [mix(run + 1) >> 48 for run in range(_RUNS)]


class UpdateMeter:
    """Call `before` and then `after`, with the same weights. Holds only the samples between."""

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
            except Exception:
                continue  # measuring the weight itself reports why it cannot be read

    def after(self, weights: tuple[Tensor | None, ...]) -> Batch:
        if kernel := native.kernel():
            batch = Batch(*kernel.measure_changes(weights, self._buffer)[:3])
        else:
            batch = Batch(bytearray(SIZE * len(weights)))
        for index, before in self._samples.items():
            try:
                if (weight := weights[index]) is not None:
                    with unobserved():
                        batch.put(index, measure_dense((_sample(weight) - before).float()))
            except Exception as error:
                batch.failures[index] = error.with_traceback(None)
        return batch


def _sample(weight: Tensor) -> Tensor:
    with unobserved():
        values = densify(weight).values
        if len(values) > _RUNS * _RUN_VALUES:
            lines = len(values) // _RUN_VALUES
            bounds = lines * torch.arange(_RUNS + 1) // _RUNS
            chosen = bounds[:-1] + (torch.tensor(_JITTER) * bounds.diff() >> 16)
            values = values[: lines * _RUN_VALUES].view(lines, -1)[chosen].flatten()
        return reference.widen(values).clone()
