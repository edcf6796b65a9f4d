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

_TOLERANCE = 1e-5
_TOLERANCE_16_BIT = 5e-3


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
        # By the id of the optimizer: the largest norm that was applied, and the norm and factor of
        # the latest step that was scaled.
        self._largest: dict[int, float] = {}
        self._latest: dict[int, tuple[float, float]] = {}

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
        is_16_bit = any(g.element_size() < 4 for g in present)
        tolerance = _TOLERANCE_16_BIT if is_16_bit else _TOLERANCE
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
        if factor > 1 + tolerance:
            return None
        return self._was_limited(key, math.sqrt(after.squares), factor, tolerance)

    def _was_limited(self, key: int, norm: float, factor: float, tolerance: float) -> float | None:
        """Tell clipping by norm from a mean over micro-batches or tokens.

        A mean divides by a whole number, but in 16 bits many factors look like one. A limit is a
        norm that no step passes, and that different factors lead to.
        """
        is_close = functools.partial(math.isclose, rel_tol=tolerance)
        is_near = functools.partial(math.isclose, rel_tol=3 * tolerance)  # for a rounded factor
        self._largest[key] = max(norm, self._largest.get(key, 0.0))
        if is_close(factor, 1):
            return 0.0
        earlier_norm, earlier_factor = self._latest.get(key, (math.nan, math.nan))
        self._latest[key] = norm, factor
        if not is_close(1 / factor, round(1 / factor)):
            self._largest[key] = norm  # the limit may have been lowered
            return 1.0
        is_largest = is_near(norm, self._largest[key])
        is_repeated = is_near(norm, earlier_norm)
        if is_largest and is_repeated and not is_close(factor, earlier_factor):
            return 1.0
        if tolerance == _TOLERANCE_16_BIT:
            return None if is_largest or is_repeated else 0.0
        return float(is_largest and is_close(norm, float(f"{norm:.1g}")))  # as most limits are
