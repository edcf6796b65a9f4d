"""Hooks an optimizer's `step`, and its closure."""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, Protocol

from torch import Tensor
from torch.compiler import is_compiling
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from tensorvitals.capture.backends import is_capturing
from tensorvitals.capture.hooks.call_stack import is_running
from tensorvitals.capture.model_index import TensorRefs
from tensorvitals.capture.recorder import Recorder
from tensorvitals.capture.settings import as_tuple
from tensorvitals.capture.step import Step
from tensorvitals.core.errors import UsageError
from tensorvitals.core.records import LEARNING_RATE
from tensorvitals.core.utils.console import warn
from tensorvitals.core.utils.weak import WeakKeyDict, WeakSet
from tensorvitals.torch_internals import optimizers
from tensorvitals.torch_internals.dynamo import never_compiled

_MAX_MISSED_ITERATIONS = 16  # well above a GAN's critic steps per generator step


class OptimizerEvents(Protocol):
    """What an optimizer hook reports to the step machine."""

    recorder: Recorder
    step: Step

    def update_begins(self, hook: "OptimizerHook") -> None: ...
    def gradients_ready(self, hook: "OptimizerHook") -> None: ...
    def update_ends(self, hook: "OptimizerHook") -> None: ...


def check_optimizers(optimizer: Any) -> list[Optimizer]:
    found = [unwrap(item) for item in as_tuple(optimizer)]
    for item in found:
        if not isinstance(item, Optimizer):
            raise UsageError(
                "optimizer takes a torch.optim.Optimizer or a list of them, "
                f"but got a {type(item).__name__}."
            )
    return list(dict.fromkeys(found))


def unwrap(optimizer: Any) -> Any:
    """Look through wrappers such as Accelerate's, which have no hooks of their own."""
    while isinstance(inner := getattr(optimizer, "optimizer", None), Optimizer):
        if inner is optimizer or not isinstance(optimizer, Optimizer):
            break
        optimizer = inner
    return optimizer


class OptimizerHook:
    """Reports the steps of one optimizer, or of another that replaces it, to the step machine."""

    def __init__(
        self, optimizer: Optimizer, label: str, parameters: TensorRefs, listener: OptimizerEvents
    ) -> None:
        self.optimizer = optimizer
        self.has_closure = False
        self.in_closure = False
        self.stepped = False  # since the last `GradScaler.step`
        self.label = label
        self._parameters = parameters
        self._listener = listener
        # The frame of the outermost `step`, since a subclass's super().step() fires the hooks too.
        self._caller: FrameType | None = None
        self._has_stepped_since_forward = False
        self._handles = WeakKeyDict[Optimizer, list[RemovableHandle]]()
        self._first = optimizer
        self._auxiliary = WeakSet[Optimizer]()  # those that step in addition to the first
        self._seen = WeakSet[Optimizer]()  # the others that have stepped
        self._later = WeakSet[Optimizer]()  # those made after training had begun
        self._has_stepped = False
        self._paused: Optimizer | None = None  # gave way to an optimizer of other parameters
        self._has_waited = False  # before it gave way
        self._known_ids = set(map(id, parameters.tensors()))  # as of the last switch
        self._missed_iterations = 0  # in which only an optimizer of other parameters stepped
        self._has_missed_since_forward = False

    def attach(self) -> None:
        self.register_on(self.optimizer)

    def register_on(self, optimizer: Optimizer) -> None:
        """Hook an optimizer. One that steps in place of the watched one takes over from it."""
        if optimizer not in self._handles:
            handles: list[RemovableHandle] = []
            self._handles[optimizer] = handles
            if self._has_stepped:
                self._later.add(optimizer)
            handles.append(optimizer.register_step_pre_hook(self._before))
            handles.append(optimizer.register_step_post_hook(self._after))

    def is_registered_on(self, optimizer: Optimizer) -> bool:
        return optimizer in self._handles

    def remove(self) -> None:
        for handles in self._handles.values():
            for handle in handles:
                handle.remove()

    def recover(self) -> None:
        """Reset at a forward. A `step` that has not reached its post-hook by now has raised."""
        if not self.in_closure:
            self._caller = None
            self.stepped = False
            self._has_stepped_since_forward = False
            self._has_missed_since_forward = False

    def is_stepping(self) -> bool:
        return self._caller is not None

    def groups_before_changes(self) -> bool:
        """Return whether only torch's own code runs from this hook until it groups tensors."""
        is_known = type(self.optimizer) in optimizers.GROUPING_TYPES
        return is_known and optimizers.last_pre_hook(self.optimizer) == self._before

    def held(self) -> list[Tensor]:
        """Return the parameters of all groups."""
        weights: list[Tensor] = []
        for group in self.optimizer.param_groups:
            weights += group["params"]
        return weights

    def param_indices(self) -> list[int]:
        """Return the indices of the model's parameters that this optimizer holds."""
        held = set(map(id, self.held()))
        return [i for i, p in enumerate(self._parameters.tensors()) if id(p) in held]

    def learning_rates(self) -> list[tuple[str, Tensor | float]]:
        return [
            (f"{LEARNING_RATE}/{self.label}{index}", group["lr"])
            for index, group in enumerate(self.optimizer.param_groups)
            if group.get("lr") is not None
        ]

    def was_skipped(self) -> Tensor | float:
        """Return nonzero if a fused optimizer was told to skip this step, after an overflow."""
        found = getattr(self.optimizer, "found_inf", None)
        return found if isinstance(found, Tensor) else float(bool(found))

    def gradient_scale(self) -> Tensor | float:
        """Return the loss scale still on the gradients, which a fused optimizer removes itself."""
        scale = getattr(self.optimizer, "grad_scale", None)
        return scale if isinstance(scale, Tensor) else 1.0

    @never_compiled
    def _before(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        if is_compiling():
            return None
        recorder = self._listener.recorder
        return recorder.run_guarded(self._step_begins, sys._getframe(1), optimizer, args, kwargs)

    @never_compiled
    def _after(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if not is_compiling() and sys._getframe(1) is self._caller:
            self._listener.recorder.run_guarded(self._step_ends)

    def _step_begins(self, caller: FrameType, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        """Return new arguments for the step, if it has a closure to observe."""
        # An earlier `step` that is no longer running has raised, and this call repeats it.
        if is_capturing() or (self._caller is not None and is_running(self._caller, caller)):
            return None
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        if optimizer is not self.optimizer and not self._switch_to(optimizer, callable(closure)):
            return None
        self._caller = caller
        self.in_closure = False
        self.has_closure = callable(closure)
        self._listener.update_begins(self)
        if not self.has_closure:
            return None
        if "closure" in kwargs:
            return args, kwargs | {"closure": self._observed(closure)}
        return (args[0], self._observed(closure), *args[2:]), kwargs

    def _switch_to(self, other: Optimizer, has_closure: bool) -> bool:
        """Watch `other` from this step on, if it replaces the watched optimizer."""
        if other in self._auxiliary:
            return False
        is_first_step = other not in self._seen
        self._seen.add(other)
        is_same_iteration = self._has_stepped_since_forward and not has_closure
        if other is self._paused or (is_same_iteration and other is self._first):
            if other is self._paused:
                self._report_return()
            if other is not self._paused or self._has_waited:
                self._auxiliary.add(self.optimizer)  # `other` was not replaced after all
            self.optimizer = other
            self._paused = None
            return not is_same_iteration
        if is_same_iteration:
            return False
        trainable = {id(p) for p in self._parameters.tensors() if p is not None and p.requires_grad}
        watched = trainable.intersection(map(id, self.held()))
        others = trainable & {id(p) for group in other.param_groups for p in group["params"]}
        if not others:
            return False
        if watched and watched.isdisjoint(others):
            # A new phase of training has a new optimizer or new layers, or calls the model as a
            # whole. Optimizers that take turns, as in a GAN, train parts that are called alone.
            is_new_phase = (
                other in self._later
                or not others <= self._known_ids
                or "" in self._listener.step.called
            )
            must_wait = not (is_first_step and is_new_phase)
            if must_wait:
                self._missed_iterations += not self._has_missed_since_forward
                self._has_missed_since_forward = True
                if self._missed_iterations < _MAX_MISSED_ITERATIONS:
                    return False
                self._listener.step.iterations = self._missed_iterations
                self._report_late_switch(other)
            self._paused = self.optimizer
            self._has_waited = must_wait
        self.optimizer = other
        self._known_ids = set(map(id, self._parameters.tensors()))
        return True

    def _report_return(self) -> None:
        recorder = self._listener.recorder
        recorder.gap_reasons["", "update"] = (
            f"a second optimizer ({type(self.optimizer).__name__}) was watched instead until step "
            f"{recorder.sink.step}, and its updates are left out since; pass both to watch()"
        )

    def _report_late_switch(self, other: Optimizer) -> None:
        recorder = self._listener.recorder
        reason = (
            f"the watched optimizer stopped stepping, so the new {type(other).__name__} is watched "
            f"instead; step {recorder.step} merges the {self._missed_iterations} iterations before "
            "this was noticed"
        )
        recorder.gap_reasons["", "update"] = reason
        warn(f"{reason}.")

    def _step_ends(self) -> None:
        self._caller = None
        self.stepped = True
        self._has_stepped = True
        self._has_stepped_since_forward = True
        self._missed_iterations = 0
        self._listener.update_ends(self)

    def _observed(self, closure: Callable[..., Any]) -> Callable[..., Any]:
        def observed(*args: Any, **kwargs: Any) -> Any:
            self.in_closure = True
            try:
                loss = closure(*args, **kwargs)
            finally:
                self.in_closure = False
            self._listener.recorder.run_guarded(self._listener.gradients_ready, self)
            return loss

        return observed
