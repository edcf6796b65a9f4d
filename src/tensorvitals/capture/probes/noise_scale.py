"""Estimates the gradient noise scale from the norms that gradient accumulation gives."""

import functools
from typing import Any

from torch.optim import Optimizer

from tensorvitals.capture import parallel
from tensorvitals.capture.autograd.walk import op, walk
from tensorvitals.capture.probes.base import BuiltInProbe, ProbeStep
from tensorvitals.core.records import NOISE_SCALE
from tensorvitals.torch_internals import distributed

_MIN_ESTIMATES = 3
_DECAY = 0.8  # of the averages, at each estimate
_FORM_NODES = 6  # nearest to the loss


class NoiseScale(BuiltInProbe):
    """Records the simple noise scale (arXiv 1812.06162), as a multiple of the step's whole batch.

    Above 1, noise dominates the gradient, and a larger batch would make a step more useful. It
    compares the norm after the first micro-batch with the final one. Both have been read already.
    Micro-batches are backwards of one kind of loss, each with a forward of its own.
    """

    signal = NOISE_SCALE
    every = 16

    def __init__(self) -> None:
        self._step = -1
        self._squares: list[float] = []  # of the gradients, after each backward
        self._ranks: list[int] = []  # that each backward averaged over
        self._signal = 0.0
        self._noise = 0.0
        self._estimates = 0
        self._has_forward = False  # since the latest backward
        self._form: tuple[str, ...] = ()  # of the step's first loss
        self._are_micro_batches = False

    def before_forward(self, step: ProbeStep) -> None:
        self._has_forward = True

    def before_backward(self, step: ProbeStep, roots: list[Any]) -> None:
        form = tuple(map(op, walk(roots, _FORM_NODES)))
        if self._step != (number := self.context.recorder.sink.step):
            self._step = number
            self._squares = []
            self._ranks = []
            self._form = form
            self._are_micro_batches = True
        elif form != self._form or not self._has_forward:
            self._are_micro_batches = False
        self._has_forward = False

    def after_backward(self, step: ProbeStep) -> None:
        recorder = self.context.recorder
        ddps = parallel.ddps(self.context.model_index)
        if ddps or not distributed.is_initialized():  # other wrappers reduce in their own ways
            is_reduced = bool(ddps) and ddps[0].require_forward_param_sync
            self._ranks.append(ddps[0].process_group.size() if is_reduced else 1)
            recorder.after_sync(self._read, self._squares)

    def before_update(self, step: ProbeStep, optimizer: Optimizer) -> None:
        ranks = self._ranks
        is_accumulated = self._are_micro_batches and len(ranks) > 1
        if is_accumulated and self._step == self.context.recorder.sink.step:
            growth = len(ranks) * ranks[-1] / ranks[0]
            self.record_later(step, functools.partial(self._estimate, self._squares, growth))
        self._step = -1

    def _read(self, squares: list[float]) -> None:
        batch = self.context.gradients()
        squares.append(0.0 if batch is None or batch.flags else batch.squares)

    def _estimate(self, squares: list[float], growth: float) -> float | None:
        """Add a step whose batch is `growth` times its first micro-batch."""
        if not all(squares) or growth <= 1:
            return None
        # One step's estimates are noisy, so the two are averaged before they are divided. They are
        # relative to the first micro-batch, so that no step with a large gradient dominates.
        whole = squares[-1] / len(squares) ** 2 / squares[0]
        self._signal = _DECAY * self._signal + (growth * whole - 1) / (growth - 1)
        self._noise = _DECAY * self._noise + (1 - whole) / (growth - 1)
        self._estimates += 1
        is_known = self._estimates >= _MIN_ESTIMATES and self._signal > 0 and self._noise >= 0
        return self._noise / self._signal if is_known else None
