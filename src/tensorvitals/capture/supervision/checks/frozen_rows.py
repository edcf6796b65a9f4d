"""Follows the frequent labels of a frozen head: their rows of its weight, and their losses."""

import math
from collections import Counter
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tensorvitals.capture.recorder import Recorder
from tensorvitals.capture.supervision.row_origins import Array
from tensorvitals.capture.supervision.targets import IGNORED, Supervision
from tensorvitals.torch_internals import unobserved

_MIN_COUNT = 4
_LABELS_A_STEP = 32
_MAX_LABELS = 256
_COLUMNS = 32  # of the weight. A sample of them shows an untrained row as well as all do.
_MIN_COLUMNS = 8  # with fewer, rows are close by chance
_CLOSE = 0.3  # of the usual distance from the mean row
_MAX_LISTED = 8
_STEPS_TO_LEARN = 30


@dataclass
class _Label:
    """The distances are fractions of the usual distance from the mean row."""

    token: int
    count: int = 0
    to_mean: float | None = None
    to_zero: float | None = None
    to_nearest: float | None = None
    loss: float | None = None  # the mean in the latest step that had it
    earlier_loss: float | None = None  # in the one before
    late_count: int = 0  # once there was time to learn it
    least_late_loss: float | None = None

    def add_losses(self, losses: Array, is_late: bool) -> None:
        self.earlier_loss = self.loss
        self.loss = float(losses.mean())
        if is_late:
            least = math.inf if self.least_late_loss is None else self.least_late_loss
            self.least_late_loss = min(least, float(losses.min()))
            self.late_count += len(losses)

    @property
    def is_untrained(self) -> bool:
        distances = (self.to_mean, self.to_zero, self.to_nearest)
        return any(distance is not None and distance < _CLOSE for distance in distances)


class FrozenRows:
    """Looks for a label whose row was never trained, or whose loss stays far above the others'."""

    def __init__(self, recorder: Recorder) -> None:
        self.head = ""
        self.total = 0
        self._recorder = recorder
        self._labels: dict[int, _Label] = {}
        self._measured: set[int] = set()
        self._first_step: int | None = None
        self._median_losses: list[float] = []  # of each step

    @property
    def measured(self) -> int:
        """The number of labels whose rows were measured."""
        return sum(label.to_mean is not None for label in self._labels.values())

    def add(self, step: int, seen: list[Supervision], head: tuple[str, Tensor] | None) -> None:
        """Add a step's targets. `head` is the head's name and weight, if that is whole."""
        self._first_step = step if self._first_step is None else self._first_step
        targets = np.concatenate([one.targets.numpy().ravel() for one in seen])
        is_given = targets != IGNORED
        targets = targets[is_given]
        self.total += len(targets)
        parts = [one.losses.numpy().ravel() for one in seen if one.losses is not None]
        losses = np.concatenate(parts)[is_given] if len(parts) == len(seen) else np.zeros(0)
        has_losses = len(losses) > 0 and np.isfinite(losses).all()
        if has_losses:
            self._median_losses.append(float(np.median(losses)))
        for token, count in Counter(targets.tolist()).most_common(_MAX_LABELS):
            label = self._labels.setdefault(token, _Label(token))
            label.count += count
            if has_losses:
                is_late = step - self._first_step >= _STEPS_TO_LEARN
                label.add_losses(losses[targets == token], is_late)
        self.head = head[0] if head else seen[0].head or ""
        if head is not None and head[1].shape[1] >= _MIN_COLUMNS:
            self._measure(head[1])

    def evidence(self) -> dict[str, Any] | None:
        suspects = [
            label
            for label in self._labels.values()
            if label.count >= _MIN_COUNT and (label.is_untrained or self._is_underrated(label))
        ]
        if not suspects:
            return None
        suspects.sort(key=lambda label: -label.count)
        medians: list[float] | list[None] = self._median_losses or [None]
        return {
            "head": self.head,
            "labels": self.total,
            "first_median_loss": medians[0],
            "median_loss": medians[-1],
            "suspects": [asdict(label) for label in suspects[:_MAX_LISTED]],
        }

    def _is_underrated(self, label: _Label) -> bool:
        """Return whether predicting the label by its frequency alone would always do better."""
        least = label.least_late_loss or 0.0
        return label.late_count >= _MIN_COUNT and least > math.log(self.total / label.count)

    def _measure(self, weight: Tensor) -> None:
        frequent = [token for token, label in self._labels.items() if label.count >= _MIN_COUNT]
        due = [token for token in frequent if token not in self._measured]
        due = sorted(due, key=lambda token: -(self._labels[token].loss or 0))[:_LABELS_A_STEP]
        if not due or len(self._measured) >= _MAX_LABELS:
            return
        self._measured.update(due)
        with unobserved():
            read = self._recorder.backend.array(_distances(weight, due))
        self._recorder.after_sync(lambda: self._store(due, read().tolist()))

    def _store(self, tokens: list[int], distances: list[list[float]]) -> None:
        for token, row in zip(tokens, distances, strict=True):
            if all(map(math.isfinite, row)):
                label = self._labels[token]
                label.to_mean, label.to_zero, label.to_nearest = row


def _distances(weight: Tensor, tokens: list[int]) -> Tensor:
    """Return each token's distances to the mean row, to zero and to the nearest other row."""
    rows = weight[:, :: max(1, weight.shape[1] // _COLUMNS)][:, :_COLUMNS].float()
    chosen = torch.stack([rows[token] for token in tokens])  # an index would wait for its upload
    mean = rows.mean(0)
    between = torch.cdist(chosen, rows, compute_mode="donot_use_mm_for_euclid_dist")
    nearest = between.topk(min(2, len(rows)), largest=False).values[:, -1]
    distances = [(chosen - mean).norm(dim=1), chosen.norm(dim=1), nearest]
    usual = (rows - mean).norm(dim=1).sort().values[len(rows) // 2]
    scaled: Tensor = torch.stack(distances, 1) / usual
    return scaled
