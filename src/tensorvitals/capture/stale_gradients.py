"""Detects gradients that are not cleared between one update and the next."""

from torch import Tensor

from tensorvitals.capture.backends import DeferredResult
from tensorvitals.capture.hooks.optimizer import OptimizerHook
from tensorvitals.capture.model_index import TensorRefs
from tensorvitals.capture.recorder import Recorder
from tensorvitals.core.records import Fact
from tensorvitals.stats.moments import MomentsBatch
from tensorvitals.torch_internals import version_of

_SAMPLED_PARAMETERS = 3
_MAX_READINGS = 1024
_CHOOSE_PERIOD = 32  # updates
_EMIT_EACH_UNTIL = 32  # and from there on, each time that the count doubles


class ZeroGradCheck:
    """Detects a missing `zero_grad`, by sampling a few small parameters of one optimizer.

    A gradient is stale if no backward since the last update found it cleared. Looking only at the
    step's first backward would flag every GAN, which clears each network just before its update.
    """

    def __init__(self, hook: OptimizerHook, recorder: Recorder, parameters: TensorRefs) -> None:
        self._parameters = parameters
        self._optimizer = hook
        self._recorder = recorder
        self._sampled: list[Tensor] = []
        self._candidates: list[tuple[Tensor, int, int]] = []  # with the gradient's id and version
        self._readings: list[DeferredResult[MomentsBatch]] = []  # before each backward
        self._updates = 0
        self._stale_updates = 0
        self._first_stale_step = 0

    def backward_begins(self) -> None:
        gradients = tuple([p.grad for p, _, _ in self._candidates])
        if any(gradient is not None for gradient in gradients):
            self._readings.append(self._recorder.backend.measure(gradients))
        else:
            self._candidates = []
        if len(self._readings) >= _MAX_READINGS:  # this optimizer has stopped stepping
            self._candidates = []
            self._readings = []

    def update_begins(self) -> None:
        if self._readings and set(map(id, self._sampled)) - set(map(id, self._optimizer.held())):
            # Sampled from an earlier optimizer or group, whose gradients are no longer applied.
            self._sampled = []
            self._readings = []
        if self._readings and (kept := self._accumulated()):
            self._recorder.backend.after_sync(self._check, kept, self._readings)
        if not self._sampled or self._updates % _CHOOSE_PERIOD == 0:
            self._sampled = self._choose()
        self._updates += 1
        self._candidates = [
            (p, id(grad), version_of(grad)) for p in self._sampled if (grad := p.grad) is not None
        ]
        self._readings = []

    def _accumulated(self) -> list[int]:
        """Return the positions of the candidates whose old gradient backward may have added to."""
        in_model = set(map(id, self._parameters.tensors()))
        return [
            at
            for at, (p, known, version) in enumerate(self._candidates)
            # A gradient that was assigned by hand is a new tensor; autograd adds to the old one.
            if p.grad is not None and id(p.grad) == known
            # A parameter that has left the model keeps its last gradient, untouched.
            if id(p) in in_model or version_of(p.grad) != version
        ]

    def _check(self, kept: list[int], readings: list[DeferredResult[MomentsBatch]]) -> None:
        batches = [read() for read in readings]
        step = self._recorder.step
        if not any(all(batch[at].zeros < batch[at].size for batch in batches) for at in kept):
            return
        if not self._stale_updates:
            self._first_stale_step = step
        self._stale_updates += 1
        count = self._stale_updates
        if count <= _EMIT_EACH_UNTIL or not count & (count - 1):
            optimizer = type(self._optimizer.optimizer).__name__
            stale = {"optimizer": optimizer, "updates": count, "since": self._first_stale_step}
            self._recorder.sink.add_fact(Fact("stale_gradients", step, stale))

    def _choose(self) -> list[Tensor]:
        held = [p for p in self._optimizer.held() if p.is_leaf and p.grad is not None]
        length = -(-len(held) // _SAMPLED_PARAMETERS) or 1
        return [min(held[i : i + length], key=Tensor.numel) for i in range(0, len(held), length)]
