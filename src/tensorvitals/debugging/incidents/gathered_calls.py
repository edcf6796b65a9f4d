"""Keeps the call of a module that fails under FSDP2, while its weights are still gathered.

After the step the weights are shards again, and gathering them would take a collective that the
other ranks might not join. This needs each result at once, so it is not done on a device.
"""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_compiling

from tensorvitals import torch_internals
from tensorvitals.capture.coverage import is_callable
from tensorvitals.capture.hooks import hidden
from tensorvitals.capture.listener import StepListener
from tensorvitals.capture.model_index import Layer
from tensorvitals.capture.step import Step
from tensorvitals.capture.watcher import Watcher
from tensorvitals.core.module_names import is_within
from tensorvitals.core.records import NEGATIVE_INF
from tensorvitals.debugging.tracing import rng_autocast
from tensorvitals.debugging.tracing.limits import Limits
from tensorvitals.debugging.tracing.model_copy import named_weights
from tensorvitals.debugging.tracing.snapshot import ForwardCall, GatheredWeights, StepSnapshot
from tensorvitals.stats.measure import measure_all
from tensorvitals.torch_internals.distributed import is_fsdp_unit
from tensorvitals.torch_internals.dynamo import never_compiled
from tensorvitals.torch_internals.pytree import tensor_leaves, total_bytes, tree_map

_MAX_COPIES = 32  # in a run, since a model may make and remove a NaN at every step


@dataclass(eq=False)
class GatheredCall:
    """A call of a module. Its weights are copied only once it has failed."""

    layer: Layer
    inputs: Any
    random: dict[str, Any]
    autocast: dict[str, Any]
    micro_batch: int
    gradients: dict[int, Tensor | None] = field(default_factory=dict)
    weights: GatheredWeights = field(default_factory=GatheredWeights)

    def as_snapshot(self, step: StepSnapshot) -> StepSnapshot | None:
        """Return a snapshot of this call alone, with the state that the model's call began with."""
        name = self.layer.name
        for outer in step.forwards:
            if outer.micro_batch == self.micro_batch and is_within(name, outer.layer):
                call: ForwardCall = dataclasses.replace(
                    outer,
                    layer=name,
                    inputs=self.inputs,
                    state={
                        key: value for key, value in outer.state.items() if is_within(key, name)
                    },
                    random=outer.random | self.random,
                    autocast=self.autocast,
                    gradients=self.gradients or {0: None},
                )
                return StepSnapshot([call], [], step.batch_dim)
        return None


class GatheredCalls(StepListener):
    """Checks each of the largest modules whose weights FSDP2 gathers all at once.

    Attributes:
        failed: The call of this step that turned finite values into NaN or Inf, if one did.
    """

    def __init__(self, watcher: Watcher, max_bytes: int) -> None:
        self.failed: GatheredCall | None = None
        self._model_index = watcher.config.model_index
        self._recorder = watcher.recorder
        self._max_bytes = max_bytes
        self._hooks: list[hidden.HiddenHooks] = []
        self._micro_batch: int | None = None  # only during a training forward
        self._running: GatheredCall | None = None
        self._awaiting_backward: set[GatheredCall] = set()
        self._copies = 0
        self._may_be_sharded_later = True

    def install(self) -> None:
        self.on_close()
        if self._recorder.is_deferred or not any(
            map(is_fsdp_unit, self._model_index.model.modules())
        ):
            return
        key = hidden.new_key()
        for layer in _gathered_at_once(self._model_index.layers):
            before, after = (
                functools.partial(self._guarded, hook, layer)
                for hook in (self._before, self._after)
            )
            self._hooks.append(hidden.HiddenHooks(layer.module, key, before, after))
            # Before FSDP's own hook frees the weights.
            torch_internals.hook_tables(layer.module)[1].move_to_end(key, last=False)

    def on_model_change(self) -> None:
        self.install()

    def on_forward_begin(self, step: Step, layer: Layer, inputs: Any) -> None:
        if self._may_be_sharded_later or (self._hooks and self._recorder.is_deferred):
            self._may_be_sharded_later = False
            self.install()
        self._micro_batch = step.backwards

    def on_forward_end(self, step: Step, output: Any) -> None:
        self._micro_batch = None

    def on_backward_end(self, step: Step) -> None:
        self._awaiting_backward.clear()

    def after_step(self, step: Step) -> None:
        self.failed = None
        self._awaiting_backward.clear()

    def on_close(self) -> None:
        while self._hooks:
            self._hooks[-1].remove()
            self._hooks.pop()

    @never_compiled
    def _guarded(self, hook: Callable[..., None], *args: Any) -> None:
        if not is_compiling() and self._hooks:  # torch may call a hook that was just removed
            self._recorder.run_guarded(hook, *args)

    def _before(self, layer: Layer, module: nn.Module, args: Any, kwargs: Any) -> None:
        self._running = None
        if self._micro_batch is not None and self._copies < _MAX_COPIES:
            with torch_internals.unobserved():
                inputs = tree_map((args, kwargs), _detached)
                random = rng_autocast.random_state([], beyond_torch=False)
            autocast = rng_autocast.autocast_state([])
            self._running = GatheredCall(layer, inputs, random, autocast, self._micro_batch)

    def _after(self, layer: Layer, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        call = self._running
        self._running = None
        if call is None or call.layer is not layer:
            return
        outputs = tensor_leaves(output)
        inputs = tensor_leaves((args, kwargs))
        if _is_faulty(outputs):
            if not _is_faulty(inputs[:1]):
                self._keep(call)
            return
        held = weakref.ref(call)
        for tensor in [tensor for tensor in inputs if tensor.grad_fn is not None][:1]:
            self._awaiting_backward.add(call)
            self._hook(tensor, self._saw_input_gradient, held)
            for slot, result in enumerate(outputs):
                self._hook(result, self._saw_output_gradient, held, slot)

    def _hook(self, tensor: Tensor, hook: Callable[..., None], *args: Any) -> None:
        if (node := tensor.grad_fn) is not None:
            guarded = functools.partial(self._guarded, hook, *args)
            torch_internals.hook_gradient(tensor, node, {0: guarded})

    def _saw_output_gradient(
        self, held: weakref.ref[GatheredCall], slot: int, gradient: Tensor | None
    ) -> None:
        if (call := held()) is not None and gradient is not None:
            call.gradients[slot] = gradient

    def _saw_input_gradient(self, held: weakref.ref[GatheredCall], gradient: Tensor | None) -> None:
        if (call := held()) is None:
            return
        self._awaiting_backward.discard(call)
        if self.failed is not None or self._recorder.is_scaled:  # an overflow is routine there
            return
        if measure_all((gradient,)).flags and not _is_faulty(tensor_leaves(call.gradients)):
            self._keep(call)

    def _keep(self, call: GatheredCall) -> None:
        own = set(map(id, call.layer.module.parameters()))
        weights = {n: w for n, w in named_weights(self._model_index.model) if id(w) in own}
        if not all(map(_is_gathered, weights.values())):
            return
        self._copies += 1
        self.failed = None
        size = total_bytes([weights, call.inputs])
        memory = Limits.for_diagnosis([], 0).memory_budget()
        memory.start()
        if size <= self._max_bytes and memory.fits(size):
            with torch_internals.unobserved():
                call.weights.update(tree_map(weights, Tensor.clone))
                call.inputs = tree_map(
                    call.inputs, lambda t: t.clone().requires_grad_(t.requires_grad)
                )
            self.failed = call


def _gathered_at_once(layers: list[Layer]) -> Iterator[Layer]:
    """Yield the outermost layers that have a forward, and no FSDP unit below them."""
    latest = None
    for layer in layers:  # each comes just before its descendants
        if latest is not None and is_within(layer.name, latest):
            continue
        module = layer.module
        has_units = any(is_fsdp_unit(other) for other in module.modules() if other is not module)
        if is_callable(module) and not has_units:
            latest = layer.name
            yield layer


def _detached(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_(tensor.requires_grad)


def _is_faulty(tensors: list[Tensor]) -> bool:
    return bool(measure_all(tuple(tensors)).flags & ~NEGATIVE_INF)  # -inf alone is a mask


def _is_gathered(weight: Tensor) -> bool:
    """Return False for a tensor-parallel weight, and for one whose storage FSDP has freed."""
    if torch_internals.has_own_dispatch(weight):
        return False
    return torch_internals.storage_bytes(weight) >= weight.nbytes
