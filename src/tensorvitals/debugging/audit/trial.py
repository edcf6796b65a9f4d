"""Runs variants of one call on a copy of the model, until a deadline."""

import contextlib
import dataclasses
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from tensorvitals.core.checks import Deviation
from tensorvitals.core.errors import ReplayError
from tensorvitals.debugging.audit.samples import Samples
from tensorvitals.debugging.audit.variant import Result, Select, Variant
from tensorvitals.debugging.audit.variant_tracer import VariantTracer, biases_widened
from tensorvitals.debugging.tracing import rng_autocast
from tensorvitals.debugging.tracing.model_copy import ModelCopy
from tensorvitals.debugging.tracing.op_tracer import (
    GraphNeededError,
    copied_inputs,
    without_saved_tensors,
)
from tensorvitals.debugging.tracing.sandbox import ModelError
from tensorvitals.torch_internals.pytree import tree_map

_GRACE_SECONDS = 1.0


class NotApplicableError(Exception):
    """The experiment says nothing about this model or batch. The only argument is the reason."""


class OutOfTimeError(ReplayError):
    """The time for experiments was used up."""


@dataclass
class Deadline:
    """When the experiments stop, in this thread's CPU time, which a busy machine does not use up.

    Attributes:
        at: The value of `time.thread_time`.
        has_grace: Whether the running experiment has seen a large movement. It then gets a second
            more to find the cause, since a fault is worth more to the user than that second.
    """

    at: float
    has_grace: bool = False

    def check(self) -> None:
        if time.thread_time() > self.at + _GRACE_SECONDS * self.has_grace:
            raise OutOfTimeError


class Outcome(NamedTuple):
    """What an experiment checked, and what it found. `measure_map` is a `LeakMap.measure`."""

    detail: str
    deviation: Deviation | None = None
    measure_map: Callable[[int], dict[str, Any]] | None = None


class Trial:
    """Runs variants of the call in `samples`, each from the state that the real call began with."""

    def __init__(self, model_copy: ModelCopy, samples: Samples, deadline: Deadline) -> None:
        self.samples = samples
        self.deadline = deadline
        self.modules = model_copy.modules
        self._model_copy = model_copy
        self._devices = rng_autocast.accelerators(model_copy.weights.values())
        self._norms = [
            name
            for name, module in self.modules.items()
            if getattr(module, "track_running_stats", False)
        ]
        self._baselines: dict[str, Result] = {}
        self._keeps_graph = False

    def on(self, samples: Samples) -> "Trial":
        """Return a trial of other samples, on the same copy of the model."""
        return Trial(self._model_copy, samples, self.deadline)

    def baseline(self, variant: Variant) -> Result:
        """Return the unchanged call's result in the mode of `variant`. It is computed once."""
        mode = "train" if variant.mode == "fixed_norms" and not self._norms else variant.mode
        if mode not in self._baselines:
            self._baselines[mode] = self.run(Variant(mode=mode))
        return self._baselines[mode]

    def run(self, variant: Variant, select: Select | None = None) -> Result:
        """Run a variant. `select(result, is_view)` gives the `values` of each event.

        Raises:
            ModelError: The model's code raised.
            OutOfTimeError: The deadline has passed.
        """
        try:
            return self._run(variant, select)
        except GraphNeededError:  # the forward takes gradients, as a physics-informed net does
            self._keeps_graph = True
            return self.run(variant, select)
        except (ReplayError, MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            raise ModelError(f"{type(error).__name__}: {error}") from None

    def state_left(self, name: str) -> Any:
        """Return a buffer or attribute as the latest run left it."""
        owner, _, key = name.rpartition(".")
        return getattr(self.modules.get(owner), key, None)

    def _run(self, variant: Variant, select: Select | None) -> Result:
        call = self.samples.call
        in_eval = {"train": [], "fixed_norms": self._norms, "eval": self.modules}[variant.mode]
        call = dataclasses.replace(
            call,
            inputs=tree_map(call.inputs, lambda tensor: variant.inputs.get(id(tensor), tensor)),
            in_eval_mode=[*call.in_eval_mode, *in_eval],
            state=call.state | dict(variant.state),
        )
        args, kwargs = copied_inputs(self._model_copy, call)
        rng_autocast.set_random_state(call.random)
        tracer = VariantTracer(self._model_copy, self.samples, variant, select, self.deadline.check)
        with contextlib.ExitStack() as stack:
            if variant.in_float32:
                stack.enter_context(biases_widened(self._model_copy))
            stack.enter_context(torch.set_grad_enabled(variant.has_grad))
            stack.enter_context(rng_autocast.autocast(call.autocast, self._devices))
            if not self._keeps_graph:
                stack.enter_context(without_saved_tensors())
            stack.enter_context(tracer.module_hooks(tracer.module_returns))
            stack.enter_context(tracer)
            output = self.modules[call.layer](*args, **kwargs)
        return tracer.finish(output)
