"""Runs forwards again on a shadow of the model, and says where NaN or Inf was born in them."""

import contextlib
import dataclasses
import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from tensorvitals import aside, torch_internals
from tensorvitals.capture.trees import tensors_in
from tensorvitals.errors import ReplayError
from tensorvitals.incidents import surroundings
from tensorvitals.incidents.scene import Forward
from tensorvitals.incidents.shadow import Shadow
from tensorvitals.incidents.tracer import Birth, Tracer
from tensorvitals.stats.measure import measure_all
from tensorvitals.stats.moments import Moments

INPUT = "input "  # and the slot, as a birth's `held_by`


@dataclass
class Outcome:
    """The birth of what was not finite in each place, leaving out masks."""

    in_output: Birth | None = None
    in_buffer: Birth | None = None
    in_gradient: Birth | None = None
    in_any_layer: list[Birth] = field(default_factory=list)
    outputs: dict[tuple[str, int], Moments] = field(default_factory=dict)  # by layer and slot


@dataclass(frozen=True)
class Subject:
    """A model, and the saved weights that replace its own."""

    model: nn.Module
    weights: Mapping[str, Tensor] = field(default_factory=dict)


def rerun(
    subject: Subject,
    forwards: list[Forward],
    *,
    backward: bool,
    precision: torch.dtype | None = None,
    stop: tuple[int, Callable[..., None]] | None = None,
    on_call: Callable[[Forward], None] | None = None,
) -> Outcome:
    """`stop` is called before the op of that index; `on_call` before each call of a module."""
    try:
        with apart_from_training(subject.model):
            shadow = Shadow(subject.model, subject.weights, precision)
            tracer = Tracer(shadow, sys._getframe())
            tracer.stop = stop
            if precision is not None:
                forwards = [dataclasses.replace(forward, autocast={}) for forward in forwards]
            return _Rerun(shadow, tracer, on_call).run(forwards, backward)
    except ReplayError:
        raise
    except Exception as error:
        raise ReplayError(f"it raised {type(error).__name__}: {error}") from error


class _Rerun:
    def __init__(
        self, shadow: Shadow, tracer: Tracer, on_call: Callable[[Forward], None] | None
    ) -> None:
        self._shadow, self._tracer, self._on_call = shadow, tracer, on_call
        self._names = {id(module): name for name, module in shadow.modules.items()}
        self._devices = surroundings.accelerators(shadow.weights.values())
        self._thread = threading.current_thread()
        self._outcome = Outcome()

    def run(self, forwards: list[Forward], backward: bool) -> Outcome:
        for name, weight in self._shadow.weights.items():
            self._tracer.declare(weight, name, may_be_mask=True)
        for module in self._shadow.modules.values() if self._on_call else ():
            module.register_forward_pre_hook(self._offer_call, with_kwargs=True)
        with torch_internals.global_module_hooks(self._before, self._after):
            seeds = [self._forward(index, forward) for index, forward in enumerate(forwards)]
            if backward:
                self._backward([seed for own in seeds for seed in own])
        return self._outcome

    def _forward(self, index: int, forward: Forward) -> list[tuple[Tensor, Tensor | None]]:
        shadow, tracer, outcome = self._shadow, self._tracer, self._outcome
        if forward.layer not in shadow.modules:
            raise ReplayError(f"this model has no module named {forward.layer!r}")
        tracer.forward, self._running = index, forward
        args, kwargs = shadow.prepare(forward, is_first=index == 0)
        for name, buffer in shadow.buffers().items():
            tracer.declare(buffer, name, may_be_mask=True)
        for slot, tensor in enumerate(tensors_in((args, kwargs))):
            tracer.declare(tensor, f"{INPUT}{slot}", may_be_mask=slot > 0)
        surroundings.set_random_state(forward.random)
        autocast = surroundings.autocast(forward.autocast, self._devices)
        with torch.set_grad_enabled(forward.grad_enabled), autocast, tracer:
            outputs = tensors_in(shadow.modules[forward.layer](*args, **kwargs))
        outcome.in_output = outcome.in_output or self._accident(outputs)
        written = [b for b in shadow.buffers().values() if _is_new(tracer.birth_of(b))]
        outcome.in_buffer = outcome.in_buffer or self._accident(written)
        slots = (slot for slot in forward.gradients if slot < len(outputs))
        return [(outputs[s], forward.gradients[s]) for s in slots if outputs[s].requires_grad]

    def _backward(self, seeds: list[tuple[Tensor, Tensor | None]]) -> None:
        leaves = [
            t for t in (*self._shadow.weights.values(), *self._shadow.leaves) if t.requires_grad
        ]
        if not seeds or not leaves:
            return
        outputs = [output for output, _ in seeds]
        gradients = [self._seed(output, saved) for output, saved in seeds]
        # Naming the leaves keeps gradients out of any tensor that is not the shadow's.
        # Reentrant checkpointing does not allow that, and the tracer's checks stand in.
        inputs = None if _has_reentrant_checkpoint(outputs) else leaves
        with self._tracer:
            torch.autograd.backward(outputs, gradients, retain_graph=True, inputs=inputs)
        reached = [leaf.grad for leaf in reversed(leaves) if leaf.grad is not None]
        self._outcome.in_gradient = self._accident(reached)

    def _seed(self, output: Tensor, saved: Tensor | None) -> Tensor:
        if saved is None or saved.shape != output.shape:
            seed = torch.full_like(output, 1e-3)
        else:
            seed = saved.to(output).nan_to_num(0, 0, 0)
            # What was saved is a total, which may include what another output sends back to this.
            if not measure_all((saved,)).flags:
                output.register_hook(lambda _: seed.clone())
        self._tracer.declare(seed, "a gradient", may_be_mask=False)
        return seed

    def _accident(self, tensors: list[Tensor]) -> Birth | None:
        births = map(self._tracer.birth_of, tensors)
        return next((birth for birth in births if birth and not birth.is_mask), None)

    def _before(self, module: nn.Module, args: Any) -> None:
        if id(module) in self._names:
            # A parametrization is part of the module whose weight it computes.
            self._tracer.layers.append(self._names[id(module)].partition(".parametrizations.")[0])
        elif threading.current_thread() is self._thread and id(module) in self._shadow.originals:
            raise ReplayError("it calls a module in training through a closure or a global")

    def _after(self, module: nn.Module, args: Any, output: Any) -> None:
        if id(module) not in self._names:
            return
        self._tracer.layers.pop()
        name, outcome = self._names[id(module)], self._outcome
        if torch_internals.backward_id() != -1:
            return
        with torch_internals.unobserved():
            tensors = tensors_in(output)
            batch = measure_all(tuple(tensors))
            for slot in range(len(tensors)):
                earlier = outcome.outputs.get((name, slot))
                outcome.outputs[name, slot] = (
                    earlier.join_call(batch[slot]) if earlier else batch[slot]
                )
            birth = self._accident(tensors) if batch.flags else None
            if birth is not None and birth not in outcome.in_any_layer:
                outcome.in_any_layer.append(birth)

    def _offer_call(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        assert self._on_call is not None
        with torch_internals.unobserved():
            call = dataclasses.replace(
                self._running,
                layer=self._names[id(module)],
                inputs=(args, kwargs),
                random=self._running.random | surroundings.random_state(self._devices, False),
                autocast=surroundings.autocast_state(self._devices),
                gradients={0: None},
            )
            self._on_call(call)


@contextlib.contextmanager
def apart_from_training(model: nn.Module) -> Iterator[None]:
    devices = surroundings.accelerators(model.parameters())
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch_internals.no_dispatch_modes())
        stack.callback(surroundings.set_random_state, surroundings.random_state(devices, True))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.autograd.set_detect_anomaly(False))
        stack.enter_context(surroundings.autocast({}, devices))
        stack.enter_context(warnings.catch_warnings())
        # The user has had the model's once. Filters bind all threads, so ours must get through.
        warnings.filterwarnings("ignore", message="(?!tensorvitals: )")
        stack.enter_context(aside.stepping_aside())
        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield


def _is_new(birth: Birth | None) -> bool:
    return birth is not None and birth.held_by is None


def _has_reentrant_checkpoint(outputs: list[Tensor]) -> bool:
    pending, seen = [output.grad_fn for output in outputs], set()
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            if node.name().startswith("CheckpointFunction"):
                return True
            seen.add(node)
            pending += [child for child, _ in node.next_functions]
    return False
