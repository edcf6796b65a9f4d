"""Places a step's one wait for the device, so that the device is idle as briefly as possible."""

import threading

import torch
from torch import Tensor

from tensorvitals.capture.backends import AsyncBackend
from tensorvitals.capture.hooks.optimizer import OptimizerHook
from tensorvitals.capture.nonfinite.detector import NonFiniteDetector
from tensorvitals.capture.recorder import Recorder


class UpdateWait:
    """Waits for a routine step's readings before the weights change, and judges them after.

    A replay needs the weights from before the update, so the wait cannot follow it. But the device
    has nothing to do from the wait until the update's first launch. So the wait comes after the
    optimizer's own preparation, where that can be seen, and a healthy step has only its loss judged
    there. With NaN, Inf or an alarm, everything is judged before the update.
    """

    def __init__(self, recorder: Recorder, detector: NonFiniteDetector) -> None:
        self._recorder = recorder
        self._detector = detector
        self._updating: tuple[OptimizerHook, int] | None = None  # with its thread
        self._is_due = False  # the wait is left to `update_launches`
        self._has_grad = True  # the mode outside the optimizer
        self._seen_launching: set[OptimizerHook] = set()  # in their latest update

    def gradients_ready(self, backend: AsyncBackend, optimizer: OptimizerHook) -> None:
        """Start the copy to the host. Wait for it now, unless the launch will be seen."""
        self._has_grad = torch.is_grad_enabled()
        self._is_due = False
        self._recorder.run_guarded(backend.start_sync)
        can_be_seen = optimizer.groups_before_changes()
        self._updating = (optimizer, threading.get_ident()) if can_be_seen else None
        if can_be_seen and optimizer in self._seen_launching:
            self._is_due = True
        else:
            self._wait(backend)
        self._seen_launching.discard(optimizer)

    def update_launches(self, weights: list[Tensor]) -> None:
        """An optimizer has prepared the update of `weights`, and is about to launch it."""
        if self._updating is None or self._updating[1] != threading.get_ident():
            return
        optimizer = self._updating[0]
        self._updating = None
        if not weights or weights[0] is not _first_to_update(optimizer):
            return  # an earlier group was updated weight by weight, which is not seen
        self._seen_launching.add(optimizer)
        if self._is_due and isinstance(backend := self._recorder.backend, AsyncBackend):
            self._is_due = False
            self._wait(backend)

    def update_ends(self, backend: AsyncBackend) -> None:
        """Judge what was left, while the device runs the update."""
        self._updating = None
        try:
            # Still due if the optimizer has taken another path than in its previous step.
            self._detector.has_missed_update = self._is_due
            self._is_due = False
            self._recorder.run_guarded(backend.finish_sync)
        finally:
            self._detector.has_missed_update = False

    def _wait(self, backend: AsyncBackend) -> None:
        recorder = self._recorder
        sink = recorder.sink
        backend.receive_earlier()
        is_healthy = recorder.step == sink.step and not self._detector.step_is_suspect
        if not (is_healthy and recorder.run_guarded(backend.check_finite)) or sink.has_alarms:
            with torch.set_grad_enabled(self._has_grad):
                recorder.run_guarded(backend.finish_sync)


def _first_to_update(optimizer: OptimizerHook) -> Tensor | None:
    for group in optimizer.optimizer.param_groups:
        weights: list[Tensor] = group["params"]
        for weight in weights:
            if weight.grad is not None:
                return weight
    return None
