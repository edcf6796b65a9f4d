"""Replays forward calls on a copy of the model, and finds where NaN or Inf originated."""

import contextlib
import dataclasses
import functools
import itertools
import math
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from tensorvitals import torch_internals
from tensorvitals.capture.autograd.walk import walk
from tensorvitals.core.errors import ReplayError
from tensorvitals.core.module_names import is_within
from tensorvitals.debugging.incidents.nonfinite_tracer import NonFiniteTracer, OpOrigin
from tensorvitals.debugging.tracing import rng_autocast
from tensorvitals.debugging.tracing.model_copy import ModelCopy
from tensorvitals.debugging.tracing.op_tracer import without_saved_tensors
from tensorvitals.debugging.tracing.sandbox import Isolation, ModelError, Sandbox
from tensorvitals.debugging.tracing.snapshot import ForwardCall
from tensorvitals.stats.measure import measure_all
from tensorvitals.stats.nonfinite import is_plain_on_device, nonfinite_flags
from tensorvitals.torch_internals.pytree import tensor_leaves


class OutputSize(NamedTuple):
    """The sum of squares and the count of the finite values that a module has returned."""

    squares: float = 0.0
    finite: int = 0
    has_nonfinite: bool = False

    @property
    def rms(self) -> float:
        return math.sqrt(self.squares / self.finite) if self.finite else 0.0

    def including(self, tensor: Tensor) -> "OutputSize":
        if is_plain_on_device(tensor):
            dtype = torch.promote_types(tensor.dtype, torch.float32)
            norm = float(torch.linalg.vector_norm(tensor, dtype=dtype))
            if not math.isfinite(norm):
                return self._replace(has_nonfinite=True)
            squares = norm * norm
            finite = tensor.numel()
            flags = 0
        else:
            moments = measure_all((tensor,))[0]
            squares = moments.squares
            finite = moments.finite
            flags = moments.flags
        return OutputSize(
            self.squares + squares, self.finite + finite, self.has_nonfinite or bool(flags)
        )


@dataclass
class ReplayOutcome:
    """The origins of a replay's non-finite values, by where they ended up, without masks."""

    in_output: OpOrigin | None = None
    in_buffer: OpOrigin | None = None
    in_gradient: OpOrigin | None = None
    in_any_layer: list[OpOrigin] = field(default_factory=list)
    outputs: dict[tuple[str, int], OutputSize] = field(default_factory=dict)  # by layer and slot


@dataclass(frozen=True)
class ModelWithWeights:
    """A model, the sandbox that runs it, and the saved weights that replace its own."""

    model: nn.Module
    sandbox: Sandbox
    weights: Mapping[str, Tensor] = field(default_factory=dict)


@dataclass(frozen=True)
class Replay:
    """What to run again.

    Attributes:
        forwards: The calls of one step, in their order.
        backward: Whether to run backward too.
        micro_batch: Run only the calls of this micro-batch.
        precision: Widen narrower floats to this dtype, and switch autocast off.
        within: The module whose weights are widened. `forwards` must call only that module.
        keeps_graph: Without `backward`, whether autograd still saves tensors.
    """

    forwards: list[ForwardCall]
    backward: bool
    micro_batch: int | None = None
    precision: torch.dtype | None = None
    within: str = ""
    keeps_graph: bool = False


class CallObserver(Protocol):
    """Is told of each call of a module in a replay."""

    def call_begins(self, call: ForwardCall) -> None: ...

    def call_ends(self, layer: str, output: Any) -> None: ...


def rerun(target: ModelWithWeights, replay: Replay) -> ReplayOutcome:
    """Run the replay in the sandbox, one micro-batch at a time."""
    return run_sandboxed(target, replay, functools.partial(trace, target))  # type: ignore[no-any-return]


def run_sandboxed(
    target: ModelWithWeights, replay: Replay, experiment: Callable[[Replay, Isolation], Any]
) -> Any:
    """Run an experiment that calls `trace`. If it raises, try again with activations kept."""
    if not replay.backward:
        # A forward that takes gradients itself, as a physics-informed net does, needs them.
        with contextlib.suppress(ModelError):
            return target.sandbox.run(functools.partial(experiment, replay))
    replay = dataclasses.replace(replay, keeps_graph=True)
    return target.sandbox.run(functools.partial(experiment, replay))


def trace(
    target: ModelWithWeights,
    replay: Replay,
    isolation: Isolation,
    stop: tuple[int, Callable[..., None]] | None = None,
    observer: CallObserver | None = None,
) -> ReplayOutcome:
    """Run the replay inside an experiment. `stop` is called before the op of that index."""
    outcome = ReplayOutcome()
    calls = enumerate(replay.forwards)
    for micro_batch, group in itertools.groupby(calls, key=lambda call: call[1].micro_batch):
        if replay.micro_batch in (None, micro_batch):
            weights = target.weights
            with ModelCopy(
                target.model, isolation, weights, replay.precision, replay.within
            ) as copy:
                _MicroBatch(copy, replay, outcome, stop, observer).run(list(group))
    return outcome


class _MicroBatch:
    """Replays the forwards and the backward of one micro-batch, and fills in `outcome`."""

    def __init__(
        self,
        model_copy: ModelCopy,
        replay: Replay,
        outcome: ReplayOutcome,
        stop: tuple[int, Callable[..., None]] | None,
        observer: CallObserver | None,
    ) -> None:
        self._model_copy = model_copy
        self._replay = replay
        self._outcome = outcome
        self._observer = observer
        self._tracer = NonFiniteTracer(model_copy)
        self._tracer.stop = stop
        self._devices = rng_autocast.accelerators(model_copy.weights.values())

    def run(self, calls: list[tuple[int, ForwardCall]]) -> None:
        for name, weight in self._model_copy.weights.items():
            if is_within(name, self._replay.within):
                self._tracer.declare(weight, name, may_be_mask=True)
        for module in self._model_copy.modules.values() if self._observer else ():
            module.register_forward_pre_hook(self._report_call, with_kwargs=True)
        with self._tracer.module_hooks(self._measure_output):
            seeds = []
            for index, forward in calls:
                seeds += self._forward(index, forward, is_first=index == calls[0][0])
            if seeds:
                self._backward(seeds)

    def _forward(
        self, index: int, forward: ForwardCall, is_first: bool
    ) -> list[tuple[Tensor, Tensor | None]]:
        """Run one call, and return the outputs that backward starts from, with their gradients."""
        model_copy = self._model_copy
        tracer = self._tracer
        outcome = self._outcome
        if forward.layer not in model_copy.modules:
            raise ReplayError(f"this model has no module named {forward.layer!r}")
        tracer.forward = index
        self._running = forward
        args, kwargs = model_copy.prepare(forward, is_first)
        for name, buffer in model_copy.buffers().items():
            tracer.declare(buffer, name, may_be_mask=True)
        for slot, tensor in enumerate(tensor_leaves((args, kwargs))):
            tracer.declare(tensor, slot, may_be_mask=slot > 0)
        rng_autocast.set_random_state(forward.random)
        autocast = {} if self._replay.precision else forward.autocast
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(forward.grad_enabled))
            stack.enter_context(rng_autocast.autocast(autocast, self._devices))
            if not self._replay.keeps_graph:
                stack.enter_context(without_saved_tensors())
            stack.enter_context(tracer)
            outputs = tensor_leaves(model_copy.modules[forward.layer](*args, **kwargs))
        outcome.in_output = outcome.in_output or self._tracer.first_fault(outputs)
        written = [b for b in model_copy.buffers().values() if _is_new(tracer.origin_of(b))]
        outcome.in_buffer = outcome.in_buffer or self._tracer.first_fault(written)
        slots = [s for s in forward.gradients if self._replay.backward and s < len(outputs)]
        return [(outputs[s], forward.gradients[s]) for s in slots if outputs[s].requires_grad]

    def _backward(self, seeds: list[tuple[Tensor, Tensor | None]]) -> None:
        if any(saved is None for _, saved in seeds):
            # The logits that a model returns beside its loss get their true gradient from that.
            roots = [out.grad_fn for out, saved in seeds if saved is not None and out.grad_fn]
            reached = set(walk(roots, sys.maxsize)).difference(roots)
            seeds = [
                seed for seed in seeds if seed[1] is not None or seed[0].grad_fn not in reached
            ]
        outputs = [output for output, _ in seeds]
        gradients = [self._seed(output, saved) for output, saved in seeds]
        origin = fault_in_backward(self._model_copy, self._tracer, outputs, gradients)
        self._outcome.in_gradient = self._outcome.in_gradient or origin

    def _seed(self, output: Tensor, saved: Tensor | None) -> Tensor:
        """Return the gradient to start backward from: the saved one, or a constant."""
        self._model_copy.isolation.memory.require(2 * output.numel() * output.element_size())
        if saved is None or saved.shape != output.shape:
            seed = torch.full_like(output, 1e-3)
        elif nonfinite_flags(saved):
            seed = saved.to(output).nan_to_num(0, 0, 0)
        else:
            seed = saved.to(output, copy=True)
            # What was saved is a total, which may include what another output sends back to this.
            output.register_hook(lambda _: seed.clone())
        self._tracer.declare(seed, "a gradient", may_be_mask=False)
        return seed

    def _measure_output(self, name: str, output: Any) -> None:
        outcome = self._outcome
        if self._observer is not None:
            self._observer.call_ends(name, output)
        if torch_internals.backward_id() != -1:
            return
        with torch_internals.unobserved():
            tensors = tensor_leaves(output)
            for slot, tensor in enumerate(tensors):
                size = outcome.outputs.get((name, slot), OutputSize()).including(tensor)
                outcome.outputs[name, slot] = size
            is_suspect = any(outcome.outputs[name, s].has_nonfinite for s in range(len(tensors)))
            origin = self._tracer.first_fault(tensors) if is_suspect else None
            if origin is not None and not origin.is_in_output:
                origin.is_in_output = True
                outcome.in_any_layer.append(origin)

    def _report_call(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        assert self._observer is not None
        with torch_internals.unobserved():
            call = dataclasses.replace(
                self._running,
                layer=self._tracer.module_names[id(module)],
                inputs=(args, kwargs),
                random=self._running.random | rng_autocast.random_state(self._devices, False),
                autocast=rng_autocast.autocast_state(self._devices),
                gradients={0: None},
            )
            self._observer.call_begins(call)


def fault_in_backward(
    model_copy: ModelCopy, tracer: NonFiniteTracer, outputs: list[Tensor], gradients: list[Tensor]
) -> OpOrigin | None:
    """Run backward from `outputs`, and return the origin of a leaf's non-finite gradient."""
    candidates = (*model_copy.weights.values(), *model_copy.leaves)
    leaves = [tensor for tensor in candidates if tensor.requires_grad]
    if not leaves:
        return None
    origins: dict[int, OpOrigin | None] = {}

    def check_and_free(leaf: Tensor) -> None:
        """Free each gradient at once: together they are as large as the weights."""
        with torch_internals.unobserved():
            origins[id(leaf)] = origins.get(id(leaf)) or tracer.first_fault(
                tensor_leaves(leaf.grad)
            )
        leaf.grad = None

    # Naming the leaves keeps gradients out of any tensor that is not the copy's. Reentrant
    # checkpointing does not allow that, so the graph, which may be shared, is retained.
    inputs = None if _has_reentrant_checkpoint(outputs) else leaves
    retain_graph = inputs is None and not model_copy.isolation.is_child
    with contextlib.ExitStack() as stack:
        for leaf in leaves:
            stack.enter_context(leaf.register_post_accumulate_grad_hook(check_and_free))
        stack.enter_context(tracer)
        torch.autograd.backward(outputs, gradients, retain_graph=retain_graph, inputs=inputs)
    return next(filter(None, (origins.get(id(leaf)) for leaf in reversed(leaves))), None)


def _is_new(origin: OpOrigin | None) -> bool:
    return origin is not None and origin.held_by is None


def _has_reentrant_checkpoint(outputs: list[Tensor]) -> bool:
    roots = [output.grad_fn for output in outputs if output.grad_fn is not None]
    return any(node.name().startswith("CheckpointFunction") for node in walk(roots, sys.maxsize))
