"""Takes the targets from a call's `labels`, where a compiled or fused loss hides its own."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tensorvitals.capture.backends import Backend
from tensorvitals.capture.supervision.offsets import shifted
from tensorvitals.capture.supervision.row_origins import Array
from tensorvitals.capture.supervision.targets import IGNORED
from tensorvitals.torch_internals import unobserved
from tensorvitals.torch_internals.pytree import tensor_leaves

_CHUNK_VALUES = 1 << 23
_TOLERANCE = 2e-5  # relative, for a float32 sum in another order
_MARGIN = 10  # by which the other pairing must fit worse


class LabelPairing:
    """Finds out whether a model shifted its labels, by computing its loss both ways.

    This needs a call that returns both its loss and its logits.
    """

    def __init__(self, labels: Tensor, output: Any, backend: Backend) -> None:
        self._loss: Callable[[], Array] | None = None
        self._losses: list[Callable[[], Array]] = []  # at each position, for shifts of 0 and 1
        tensors = [t for t in tensor_leaves(output) if type(t) is Tensor and t.is_floating_point()]
        loss = next((t for t in tensors if t.ndim == 0), None)
        logits = next((t for t in tensors if t.ndim == 3 and t.shape[:2] == labels.shape), None)
        if loss is not None and logits is not None and logits.device == labels.device:
            with unobserved():
                self._loss = backend.array(loss)
                self._losses = [backend.array(losses) for losses in _losses(logits, labels)]

    def shift(self, labels: Array, counts: list[int]) -> int | None:
        """Return by how much the loss shifted the labels, or None if that cannot be told.

        `counts` are the numbers, other than that of the labels, by which a sum may be divided.
        """
        if self._loss is None or not np.isfinite(loss := float(self._loss().item())):
            return None
        errors = []
        for shift, read in enumerate(self._losses):
            is_given = shifted(labels, shift, labels.shape[1], IGNORED) >= 0
            total = read()[is_given].sum(dtype=np.float64)
            divisors = [divisor for divisor in (is_given.sum(), 1, *counts) if divisor > 0]
            errors.append(min(abs(total / divisor - loss) for divisor in divisors))
        shift = int(np.argmin(errors))
        limit = _TOLERANCE * abs(loss)
        is_clear = errors[shift] <= limit and errors[1 - shift] > _MARGIN * limit
        return shift if is_clear else None


def _losses(logits: Tensor, labels: Tensor) -> list[Tensor]:
    classes = logits.shape[-1]
    rows = max(1, _CHUNK_VALUES // classes)
    totals = [part.float().logsumexp(-1) for row in logits for part in row.split(rows)]
    total = torch.cat(totals).view(labels.shape)
    index = labels.long().clamp(0, classes - 1)[..., None]
    return [total - logits.gather(-1, index.roll(-shift, 1))[..., 0].float() for shift in (0, 1)]
