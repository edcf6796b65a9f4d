"""Checks each weight's local gradient for NaN and Inf, before it is reduced across ranks."""

import functools
import weakref
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.utils.hooks import RemovableHandle, unserializable_hook

from tensorvitals import torch_internals
from tensorvitals.capture.model_index import ShardedTensorRefs, TensorRefs
from tensorvitals.core import interrupts
from tensorvitals.stats.measure import measure_all
from tensorvitals.stats.moments import Moments
from tensorvitals.torch_internals import distributed
from tensorvitals.torch_internals.dynamo import never_compiled

_STEPS_KEPT = 3  # results from an accelerator are read a few steps late


@dataclass
class LocalGradientReport:
    """One step's results. Each dict is keyed by parameter index, in backward order."""

    saw_gradients: bool = False
    bad_gradients: dict[int, Moments] = field(default_factory=dict)
    # For accelerators, where an immediate check would synchronize. A sum shows any NaN or Inf.
    sums: dict[int, Tensor] = field(default_factory=dict)
    bad_gathered: set[int] = field(default_factory=set)  # non-finite weights that FSDP gathered

    def nonfinite_indices(self) -> list[int]:
        """Return the parameters with non-finite gradients. This synchronizes."""
        return [*self.bad_gradients, *(i for i, sum in self.sums.items() if not sum.isfinite())]


class LocalGradientCheck:
    """Hooks every weight's gradient, and keeps a report of the last few steps."""

    def __init__(self, parameters: TensorRefs) -> None:
        self.steps: dict[int, LocalGradientReport] = {}
        self._parameters = parameters
        self._current: LocalGradientReport | None = None
        self._checks_weights = False
        self._hooked: dict[int, tuple[Tensor, RemovableHandle]] = {}

    def backward_begins(self, step: int, is_loss_finite: bool) -> None:
        self._current = self.steps.setdefault(step, LocalGradientReport())
        self._checks_weights = not is_loss_finite
        if len(self.steps) > _STEPS_KEPT:
            del self.steps[min(self.steps)]
        parameters = self._parameters
        records = parameters.records() if isinstance(parameters, ShardedTensorRefs) else {}
        for index, weight in enumerate(parameters.tensors()):
            leaf = distributed.unsharded(records[index]) if index in records else weight
            if index in self._hooked and self._hooked[index][0] is not leaf:
                self._hooked.pop(index)[1].remove()
            if leaf is None or not leaf.requires_grad or not leaf.is_leaf:
                continue
            if index not in self._hooked:
                hook = functools.partial(_gradient_hook, weakref.ref(self), index, index in records)
                self._hooked[index] = leaf, leaf.register_hook(unserializable_hook(hook))

    def step_ends(self) -> None:
        self._current = None

    def remove_hooks(self) -> None:
        for _, handle in self._hooked.values():
            handle.remove()
        self._hooked.clear()

    def check_gradient(self, index: int, is_gathered: bool, gradient: Tensor) -> None:
        if (report := self._current) is None:
            return
        report.saw_gradients = True
        if self._checks_weights and is_gathered and measure_all((self._hooked[index][0],)).flags:
            report.bad_gathered.add(index)
        if gradient.device.type == "cpu":
            if (batch := measure_all((gradient,))).flags:
                report.bad_gradients.setdefault(index, batch[0])
            return
        with torch_internals.unobserved():
            total = torch_internals.local_shard(gradient).sum(dtype=torch.float32)
            report.sums[index] = report.sums[index] + total if index in report.sums else total


@never_compiled
def _gradient_hook(
    check_ref: weakref.ref[LocalGradientCheck], index: int, is_gathered: bool, gradient: Any
) -> None:
    if not is_compiling() and gradient is not None and (check := check_ref()) is not None:
        # Without this one gradient, the attribution is only less certain.
        with interrupts.suppress(Exception):
            check.check_gradient(index, is_gathered, gradient)
