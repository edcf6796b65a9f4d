"""Tells rollouts from validation, by the calls without gradients that come between steps."""

from collections.abc import Callable
from collections.abc import Set as AbstractSet
from typing import Any

from torch import Tensor

from tensorvitals.capture.clocks import BETWEEN, FORWARD, PAUSE, ROLLOUT, Phases
from tensorvitals.capture.model_index import Layer
from tensorvitals.core.module_names import is_within
from tensorvitals.torch_internals.pytree import tensor_leaves

_DESCRIBED_CALLS = 4  # of a wait
_MANY_CALLS = 4
_MAX_TEACHER_CALLS = 2
_MAX_PERIOD = 16  # steps that may train on one rollout, if nothing else shows that it is one
_MAX_KINDS = 64


class WaitCalls:
    """Describes the calls without gradients in one wait, mostly by the first of them."""

    def __init__(self, layer: Layer) -> None:
        self.name = layer.name
        self.in_train_mode = layer.module.training
        self.count = 0
        self.rows = 0
        self.has_tokens = False
        self.generates = False
        self._length = 0

    def add(self, inputs: Any) -> None:
        self.count += 1
        if self.count > _DESCRIBED_CALLS:
            return
        tensor = inputs[1].get("input_ids")
        if not isinstance(tensor, Tensor):
            tensor = next((one for one in tensor_leaves(inputs) if one.ndim), None)
        if tensor is None or tensor.is_nested:
            return
        self.rows = self.rows or (len(tensor) if tensor.ndim > 1 else 1)
        if tensor.ndim == 2 and not tensor.is_floating_point():
            # Generation passes one more token each time or, with a cache, only the new one.
            length = tensor.shape[1]
            follows = length == self._length + 1 or length == 1 < self._length
            if self.count == 2:
                self.generates = self.has_tokens and follows
            else:  # two batches of validation may differ by one token too
                self.generates &= follows or length == 1
            self.has_tokens = True
            self._length = length


class RolloutFinder:
    """Assigns phases to the parts of a wait that has calls without gradients."""

    def __init__(self, batch_sizes: AbstractSet[int], is_rl: Callable[[], bool]) -> None:
        self._is_rl = is_rl
        self._batch_sizes = batch_sizes  # of the training
        self._last_steps: dict[tuple[Any, ...], int] = {}  # in which each kind of wait came

    def phases(
        self, calls: WaitCalls, step: int, trained: AbstractSet[str], has_loader: bool
    ) -> Phases | None:
        """Return None for validation. `trained` has the layers that the step called to train."""
        is_many = calls.count >= _MANY_CALLS
        kind = calls.name, calls.in_train_mode, is_many, calls.generates or calls.rows
        if len(self._last_steps) > _MAX_KINDS:
            self._last_steps.clear()
        period = step - self._last_steps.get(kind, -_MAX_PERIOD - 1)
        self._last_steps[kind] = step
        is_regular = period <= _MAX_PERIOD
        if calls.generates:
            return (BETWEEN, ROLLOUT, ROLLOUT) if calls.in_train_mode or is_regular else None
        # Validation also makes many calls now and then, so only RL tells the two apart.
        is_episode = is_many and not has_loader and self._is_rl()
        # A policy acts on fewer observations than it trains on, and no loader brings them.
        is_small = 0 < calls.rows < min(self._batch_sizes, default=0)
        if is_small and not (has_loader or calls.has_tokens) and (is_episode or period <= 1):
            return ROLLOUT, ROLLOUT, ROLLOUT
        if period <= 1 and calls.count > _MAX_TEACHER_CALLS:
            return (BETWEEN, ROLLOUT, ROLLOUT) if calls.in_train_mode or not has_loader else None
        if is_regular and is_episode and calls.in_train_mode:
            return BETWEEN, ROLLOUT, ROLLOUT
        if period > 1:
            return None
        if not any(is_within(name, calls.name) for name in trained):
            return BETWEEN, FORWARD, BETWEEN  # a teacher or a target network
        if calls.in_train_mode and calls.rows in self._batch_sizes:
            # Pseudo-labels, or actions that are then scored.
            return BETWEEN, FORWARD, BETWEEN if has_loader else ROLLOUT
        return BETWEEN, PAUSE, BETWEEN
