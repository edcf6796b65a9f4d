"""Sees each weight's gradient as this rank made it, before it is reduced with the others'."""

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

_STEPS_KEPT = 3  # what a device saw is read late


@dataclass
class LocalGradientReport:
    """Of one step. Each dict is by the index of the parameter, in the order of backward."""

    saw_gradients: bool = False
    bad_gradients: dict[int, Moments] = field(default_factory=dict)
    # On a device, where to look at once would mean waiting. A sum is finite if every term is.
    sums: dict[int, Tensor] = field(default_factory=dict)
    bad_gathered: set[int] = field(default_factory=set)  # weights that FSDP put together

    def culprits(self) -> list[int]:
        """This waits for the device."""
        return [*self.bad_gradients, *(i for i, sum in self.sums.items() if not sum.isfinite())]


class LocalGradientCheck:
    def __init__(self, parameters: TensorRefs) -> None:
        self.steps: dict[int, LocalGradientReport] = {}
        self._parameters = parameters
        self._now: LocalGradientReport | None = None
        self._checks_weights = False
        self._hooked: dict[int, tuple[Tensor, RemovableHandle]] = {}

    def backward_begins(self, step: int, is_loss_finite: bool) -> None:
        self._now = self.steps.setdefault(step, LocalGradientReport())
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
                hook = functools.partial(_testify, weakref.ref(self), index, index in records)
                self._hooked[index] = leaf, leaf.register_hook(unserializable_hook(hook))

    def step_ends(self) -> None:
        self._now = None

    def close(self) -> None:
        for _, handle in self._hooked.values():
            handle.remove()
        self._hooked.clear()

    def see(self, index: int, is_gathered: bool, gradient: Tensor) -> None:
        if (now := self._now) is None:
            return
        now.saw_gradients = True
        if self._checks_weights and is_gathered and measure_all((self._hooked[index][0],)).flags:
            now.bad_gathered.add(index)
        if gradient.device.type == "cpu":
            if (batch := measure_all((gradient,))).flags:
                now.bad_gradients.setdefault(index, batch[0])
            return
        with torch_internals.unobserved():
            total = torch_internals.local_shard(gradient).sum(dtype=torch.float32)
            now.sums[index] = now.sums[index] + total if index in now.sums else total


@never_compiled
def _testify(
    witness: weakref.ref[LocalGradientCheck], index: int, is_gathered: bool, gradient: Any
) -> None:
    if not is_compiling() and gradient is not None and (alive := witness()) is not None:
        # Without this one gradient, the blame is only less sure.
        with interrupts.suppress(Exception):
            alive.see(index, is_gathered, gradient)
