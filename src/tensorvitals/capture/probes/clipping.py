"""Records whether the gradients were clipped between backward and the update."""

import functools
import math

from torch import Tensor
from torch.optim import Optimizer

from tensorvitals.capture.backends import DeferredResult
from tensorvitals.capture.gradient_changes import common_factor, were_clamped
from tensorvitals.capture.probes.base import BuiltInProbe, ProbeStep
from tensorvitals.core.records import CLIPPED
from tensorvitals.stats.moments import MomentsBatch
from tensorvitals.torch_internals import version_of


class Clipping(BuiltInProbe):
    """Records 1 for a step that was clipped by norm or by value, and 0 for one that was not.

    The mean over steps is the fraction that are clipped. A script that never writes to its
    gradients gets no rows.
    """

    signal = CLIPPED
    every = 16

    def __init__(self) -> None:
        self._versions: list[int] = []
        self._is_written = False
        self._largest_norms: dict[int, float] = {}  # as applied, by the id of the optimizer

    def after_backward(self, step: ProbeStep) -> None:
        if not self._is_written:
            self._versions = self._gradient_versions()

    def before_update(self, step: ProbeStep, optimizer: Optimizer) -> None:
        self._is_written = self._is_written or self._versions != self._gradient_versions()
        if not self._is_written:
            return
        held = {id(weight) for group in optimizer.param_groups for weight in group["params"]}
        weights = self.context.model_index.parameters.tensors()
        gradients = tuple(w.grad if w is not None and id(w) in held else None for w in weights)
        present = [gradient for gradient in gradients if gradient is not None]
        backend = self.context.recorder.backend
        scale = getattr(optimizer, "grad_scale", None)  # a fused optimizer unscales for itself
        applied = backend.measure(gradients, 1.0 if scale is None else backend.number(scale))
        tolerance = 5e-3 if any(g.element_size() < 4 for g in present) else 1e-5
        step.add_cost(8 + len(present), sum(map(Tensor.numel, present)) // 4)
        self.record_later(step, functools.partial(self._judge, id(optimizer), applied, tolerance))

    def _gradient_versions(self) -> list[int]:
        weights = self.context.model_index.parameters.tensors()
        return [version_of(w.grad) for w in weights if w is not None and w.grad is not None]

    def _judge(
        self, key: int, applied: DeferredResult[MomentsBatch], tolerance: float
    ) -> float | None:
        """Return None for any other change, such as an average over ranks or a projection."""
        after = applied()
        whole = self.context.gradients()
        if whole is None or whole.flags or after.flags or len(whole) != len(after):
            return None
        before = MomentsBatch(bytearray(len(whole.packed)))  # this optimizer's gradients alone
        for index, size in enumerate(after.sizes()):
            if size:
                before.put(index, whole[index])
        if not before.squares:
            return None
        if (factor := common_factor(before, after, tolerance)) is None:
            return 1.0 if were_clamped(before, after, tolerance) else None
        norm = math.sqrt(after.squares)
        largest = max(norm, self._largest_norms.get(key, 0.0))
        self._largest_norms[key] = largest
        if factor >= 1 - tolerance:
            return 0.0 if factor <= 1 + tolerance else None
        # A mean over micro-batches or tokens divides by a whole number. A limit is a round one,
        # which no earlier norm has passed.
        is_mean = math.isclose(1 / factor, round(1 / factor), rel_tol=tolerance)
        is_limit = math.isclose(norm, float(f"{largest:.1g}"), rel_tol=tolerance)
        return float(not is_mean or is_limit)
