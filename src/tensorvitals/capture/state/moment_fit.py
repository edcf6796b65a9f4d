"""Checks that an optimizer's loaded second moments belong to the weights that they were given to.

A state_dict lists them by position, so weights of one shape exchange theirs without an error if
their order changes. A second moment is large where its own weight's gradient is, which shows that
without any record of the earlier order.
"""

from collections import defaultdict
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.optim import Optimizer

from tensorvitals import torch_internals
from tensorvitals.capture.backends import DeferredResult
from tensorvitals.capture.model_index import TensorRefs
from tensorvitals.capture.recorder import Recorder
from tensorvitals.core.utils.float_errors import ignore_float_errors

_MIN_VALUES = 256
_MAX_VALUES = 2048  # of each tensor, at even distances
_MAX_WEIGHTS = 128
_MIN_STEPS = 3
_MIN_LEAD = 0.25  # of a correlation, over 0 and over that with the weight's own moment


class MomentFit:
    """Excerpts of the moments as they were loaded, and of the gradients of the next few steps."""

    def __init__(self, optimizer: Optimizer, parameters: TensorRefs, recorder: Recorder) -> None:
        self._backend = recorder.backend
        by_shape: dict[object, dict[str, Tensor]] = defaultdict(dict)
        for ref, weight in zip(parameters.refs, parameters.tensors(), strict=True):
            if weight is None or weight.ndim < 2 or weight.grad is None:
                continue
            moment = optimizer.state.get(weight, {}).get("exp_avg_sq")
            if _is_plain(moment, weight) and weight.numel() >= _MIN_VALUES:
                by_shape[weight.shape, weight.device][ref.name] = weight
        self._groups: list[dict[str, Tensor]] = []
        room = _MAX_WEIGHTS
        for group in by_shape.values():
            if len(chosen := list(group.items())[:room]) > 1:
                self._groups.append(dict(chosen))
                room -= len(chosen)
        self._moments = [
            self._excerpts([optimizer.state[weight]["exp_avg_sq"] for weight in group.values()])
            for group in self._groups
        ]
        self._gradients: list[list[DeferredResult[Any]]] = [[] for _ in self._groups]

    def add_gradients(self) -> None:
        for group, reads in zip(self._groups, self._gradients, strict=True):
            if all(_is_plain(weight.grad, weight) for weight in group.values()):
                reads.append(self._excerpts([weight.grad for weight in group.values()]))

    @ignore_float_errors  # a constant or non-finite tensor fits nothing
    def misplaced(self) -> list[dict[str, Any]]:
        """Return the weights that fit another's moments, and whose own moments fit another."""
        found = []
        for group, moments, reads in zip(self._groups, self._moments, self._gradients, strict=True):
            if len(reads) < _MIN_STEPS:
                continue
            names = list(group)
            squares = sum(np.square(read(), dtype=np.float64) for read in reads)
            # The roots keep a few large values from deciding.
            fits = np.corrcoef(squares**0.25, moments() ** 0.25)[: len(names), len(names) :]
            found += [
                {
                    "name": names[at],
                    "holder": names[other],
                    "fit": float(fits[at, other]),
                    "own_fit": float(fits[at, at]),
                }
                for at, other in exchanges(np.nan_to_num(fits)).items()
            ]
        return found

    def _excerpts(self, tensors: list[Any]) -> DeferredResult[Any]:
        with torch_internals.unobserved():
            stride = tensors[0].numel() // _MAX_VALUES | 1
            rows = [tensor.detach().flatten()[::stride].float() for tensor in tensors]
            return self._backend.array(torch.stack(rows))


def exchanges(fits: NDArray[np.float64]) -> dict[int, int]:
    """Return which moment (a column) fits each gradient (a row), for those that changed places."""
    best = fits.argmax(1).tolist()
    moved = {
        at: other
        for at, other in enumerate(best)
        if fits[at, other] - max(fits[at, at], 0) >= _MIN_LEAD
    }
    while unclaimed := moved.keys() - moved.values():
        moved = {at: other for at, other in moved.items() if at not in unclaimed}
    # Among many weights whose moments fit none of them, a few would pair up by chance.
    in_place = sum(at == other for at, other in enumerate(best))
    return moved if len(moved) + in_place > len(best) / 2 else {}


def _is_plain(tensor: object, weight: Tensor) -> bool:
    """Leave out what is sharded, sparse, factored or quantized."""
    if type(tensor) is not Tensor or tensor.layout != torch.strided:
        return False
    return tensor.is_floating_point() and tensor.shape == weight.shape
