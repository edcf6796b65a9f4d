"""Connects evaluated code to the model's copy, the tracer and the records of the real step."""

import ast
import collections
import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import CodeType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.distributions import Distribution, Transform

from tensorvitals import torch_internals
from tensorvitals.debugging.incidents.ablations import batch_size
from tensorvitals.debugging.incidents.loss_code import access, syntax
from tensorvitals.debugging.incidents.loss_code.frames import UNKNOWN, FrameRecord, MicroBatch
from tensorvitals.debugging.incidents.loss_code.scope import Scope
from tensorvitals.debugging.incidents.loss_code.tracer import (
    BatchLayout,
    LossTracer,
    UnknownValueError,
)
from tensorvitals.debugging.incidents.nonfinite_tracer import OpOrigin
from tensorvitals.debugging.tracing import rng_autocast
from tensorvitals.debugging.tracing.model_copy import ModelCopy, is_method_of_data
from tensorvitals.debugging.tracing.snapshot import ForwardCall
from tensorvitals.torch_internals.pytree import ATOMS, tensor_leaves, tree_map

_COPIED = (
    *(Tensor, nn.Module, Distribution, Transform, np.ndarray),
    *(list, tuple, set, dict, collections.deque, collections.UserDict),
)
_SMALL_BYTES = 1 << 20  # `ModelCopy` clones smaller tensors without checking that they fit
_MAX_COMPARED = 1 << 18  # values of a tensor


@dataclass(frozen=True)
class NonFiniteVariable:
    """A tensor of the real step that was not finite, and was not computed again."""

    name: str
    assigned_at: str | None
    count: int
    size: int
    has_graph: bool


class Runtime:
    """The state of one evaluation of a micro-batch's code.

    Args:
        model_copy: The copy that replaces the model.
        micro_batch: The records of the real step.
        batch_dim: The dimension along which the model's inputs have their samples.

    Attributes:
        scopes: The calls that are being evaluated, outermost first.
        variables: The variable that holds each origin from before the evaluation.
        outputs: The model's outputs, with the layout of their samples.
        edges: Where the outputs' gradients enter the graph, by the call's index and the slot.
        on_model_call: Is called with the layer's name and the arguments, before each call.
    """

    def __init__(self, model_copy: ModelCopy, micro_batch: MicroBatch, batch_dim: int) -> None:
        self.scopes: list[Scope] = []
        self.variables: dict[OpOrigin, NonFiniteVariable] = {}
        self.outputs: list[tuple[Tensor, BatchLayout]] = []
        self.edges: dict[tuple[int, int], GradientEdge] = {}
        self.on_model_call: Callable[[str, Any], None] | None = None
        self.is_child = model_copy.isolation.is_child
        scopes = self.scopes  # the tracer must not refer to `self`, which would form a cycle
        self.tracer = LossTracer(
            model_copy, lambda: [(scope.code.co_filename, scope.line) for scope in reversed(scopes)]
        )
        self._model_copy = model_copy
        self._calls = micro_batch.calls
        self._batch_dim = batch_dim
        self._rollout_random = micro_batch.rollout_random
        self._replayed: set[int] = set()  # indices of `_calls`
        self._blocks: list[contextlib.ExitStack] = []
        self._devices = rng_autocast.accelerators(model_copy.weights.values())
        innermost = [*(record for _, record in micro_batch.calls), micro_batch.backward]
        self.records = [one for record in innermost if record for one in record.with_callers()]

    @property
    def innermost_block(self) -> contextlib.ExitStack:
        return self._blocks[-1]

    def restart(self) -> None:
        """Let another evaluation repeat the model's calls."""
        self._replayed.clear()
        self.outputs.clear()
        self.edges.clear()
        self.tracer.knows_random_state = False

    @contextlib.contextmanager
    def entered(self, scope: Scope) -> Iterator[None]:
        self.scopes.append(scope)
        try:
            yield
        finally:
            self.scopes.pop()

    @contextlib.contextmanager
    def block(self) -> Iterator[contextlib.ExitStack]:
        """Open a `with` block. A call of the model in it sets autocast for the rest of it."""
        with contextlib.ExitStack() as stack:
            self._blocks.append(stack)
            stack.callback(self._blocks.pop)
            yield stack

    def copy_of(self, value: Any, name: str | ast.expr, assigned_at: str | None = None) -> Any:
        """Return a copy of a real value, if the evaluated code could change the value."""
        is_mutable = issubclass(type(value), _COPIED) or is_method_of_data(value)
        if not is_mutable or self._model_copy.is_copy(value):
            return value
        with torch_internals.unobserved():
            if (tensors := access.tensors_in(value)) and all(map(self._is_computed, tensors)):
                return value
            is_new = not self._model_copy.was_copied(value)
            shared = set(map(id, filter(self._model_copy.was_copied, tensors)))
            sizes = (t.numel() * t.itemsize for t in tensors if id(t) not in shared)
            if (size := sum(size for size in sizes if size < _SMALL_BYTES)) > _SMALL_BYTES:
                self._model_copy.isolation.memory.require(size)  # such as a replay buffer
            copied = self._model_copy.copy(value)
            pairs = zip(tensors, access.tensors_in(copied), strict=False)
            for real, tensor in pairs if is_new else ():
                if id(real) not in shared:
                    label = name if isinstance(name, str) else ast.unparse(name)
                    self._declare(real, tensor, label, assigned_at)
        return copied

    def agrees(self, computed: Any, real: Any) -> bool:
        """Return whether a computed value is the real one, as far as that was kept."""
        if computed is UNKNOWN or real is UNKNOWN:
            return real is UNKNOWN
        if isinstance(real, Tensor):
            with torch_internals.unobserved():
                return isinstance(computed, Tensor) and _are_close(computed, real)
        if isinstance(real, Distribution):
            return type(computed) is type(real) and all(
                self.agrees(vars(computed).get(name, value), value)
                for name, value in vars(real).items()
                if isinstance(value, Tensor)
            )
        if (items := access.items_of(real)) is not None:
            own = access.items_of(computed) or {}
            return own.keys() == items.keys() and all(
                self.agrees(own[key], item)
                for key, item in items.items()
                if access.tensors_in(item)
            )
        if isinstance(real, list | tuple) and isinstance(computed, list | tuple):
            return len(computed) == len(real) and all(map(self.agrees, computed, real))
        # Any other object has no autograd graph, so the real one can take its place.
        return type(real) in ATOMS and type(computed) is type(real) and computed == real

    def records_of_callee(self, code: CodeType) -> list[FrameRecord]:
        """Return the records of the real call of `code` that is about to be evaluated again."""
        if any(scope.loop for scope in self.scopes):
            return []
        records = [r for r in self.records if r.code is code and self._is_running(r.caller)]
        counts = collections.Counter(record.instruction for record in records)
        return [record for record in records if counts[record.instruction] == 1]

    def is_watched(self, module: nn.Module) -> bool:
        return id(module) in self.tracer.module_names

    def call_model(self, module: nn.Module, args: list[Any], kwargs: dict[str, Any]) -> Any:
        """Call a module of the model's copy, in the state that the real call began with."""
        layer = self.tracer.module_names[id(module)]
        is_known = not _has_unknown((args, kwargs))
        if is_known:
            with torch_internals.unobserved():
                args, kwargs = tree_map((args, kwargs), lambda tensor: tensor, self._copy_argument)
        index = self._matching_call(layer, (tuple(args), kwargs), is_known)
        if index is None:
            if not is_known:
                raise UnknownValueError
            is_first_without_grad = (
                not torch.is_grad_enabled() and not self.tracer.knows_random_state
            )
            if is_first_without_grad and self._rollout_random is not None:
                self._set_random_state(self._rollout_random)
            return module(*args, **kwargs)
        forward = self._calls[index][0]
        with torch_internals.unobserved():
            inputs = self._model_copy.prepare(forward, is_first=not self._replayed)
            for tensor in tensor_leaves(inputs):
                self.tracer.declare_copy(tensor, "the model's input")
            if is_known and self._has_inputs(forward, (tuple(args), kwargs)):
                inputs = args, kwargs  # these have their history
        self._replayed.add(index)
        self._set_random_state(forward.random)
        self.innermost_block.enter_context(rng_autocast.autocast(forward.autocast, self._devices))
        if self.on_model_call is not None:
            self.on_model_call(layer, inputs)
        output = module(*inputs[0], **inputs[1])
        if not forward.gradients:  # an in-place op on a view drops its node, and the hooks on that
            output = tree_map(output, _without_base)
        self._follow_samples(index, output)
        for slot, tensor in enumerate(tensor_leaves(output)):
            if tensor.grad_fn is not None:
                self.edges[index, slot] = get_gradient_edge(tensor)
        return output

    def _copy_argument(self, value: Any) -> Any:
        """Copy an object such as a KV cache, since the model's forward really runs on it."""
        is_safe = self._model_copy.is_copy(value) or isinstance(value, Distribution)
        return value if is_safe else self._model_copy.copy(value)

    def _set_random_state(self, state: dict[str, Any]) -> None:
        with torch_internals.unobserved():
            rng_autocast.set_random_state(state)
        self.tracer.knows_random_state = True

    def _is_computed(self, tensor: Tensor) -> bool:
        storage = torch_internals.storage_id(tensor)
        return storage is not None and storage in self._model_copy.owned

    def _declare(self, real: Tensor, copied: Tensor, name: str, assigned_at: str | None) -> None:
        self.tracer.already_updated.add(torch_internals.storage_id(copied))
        if (origin := self.tracer.declare_copy(copied, name)) is not None:
            count = int(copied.isfinite().logical_not().sum())
            has_graph = real.grad_fn is not None
            self.variables[origin] = NonFiniteVariable(
                name, assigned_at, count, copied.numel(), has_graph
            )

    def _is_running(self, record: FrameRecord | None) -> bool:
        """Return whether the evaluation is in the call that a record's frame was making."""
        calls = [scope.call for scope in self.scopes if record and scope.code is record.code]
        return record is None or not calls or any(c and syntax.is_at(record, c) for c in calls)

    def _matching_call(self, layer: str, inputs: Any, is_known: bool) -> int | None:
        """Return the index of the real call that had these inputs, or was made at this place."""
        if not torch.is_grad_enabled():
            return None
        candidates = [
            index
            for index, (forward, _) in enumerate(self._calls)
            if forward.layer == layer and index not in self._replayed
        ]
        with torch_internals.unobserved():
            for index in candidates if is_known else ():
                if self._has_inputs(self._calls[index][0], inputs):
                    return index
        here = [index for index in candidates if self._was_made_here(self._calls[index][1])]
        return here[0] if len(here) == 1 else None

    def _was_made_here(self, record: FrameRecord | None) -> bool:
        if record is None or all(scope.code is not record.code for scope in self.scopes):
            return False
        return all(map(self._is_running, record.with_callers()))

    def _has_inputs(self, forward: ForwardCall, inputs: Any) -> bool:
        return self.agrees(tensor_leaves(inputs), tensor_leaves(forward.inputs))

    def _follow_samples(self, index: int, output: Any) -> None:
        dim = self._batch_dim
        size = batch_size(self._calls[index][0], dim)
        for tensor in tensor_leaves(output):
            if size and -tensor.dim() <= dim < tensor.dim() and tensor.size(dim) == size:
                layout = BatchLayout(index, size, dim, tensor.shape)
                self.tracer.follow_samples(tensor, layout)
                self.outputs.append((tensor, layout))


def _without_base(tensor: Tensor) -> Tensor:
    is_view = tensor.grad_fn is not None and torch_internals.base_of(tensor) is not None
    return tensor.clone() if is_view else tensor


def _has_unknown(value: Any) -> bool:
    if (items := access.items_of(value)) is not None:
        value = list(items.values())
    return value is UNKNOWN or (isinstance(value, list | tuple) and any(map(_has_unknown, value)))


def _are_close(computed: Tensor, real: Tensor) -> bool:
    if (computed.shape, computed.dtype, computed.device) != (real.shape, real.dtype, real.device):
        return False
    stride = real.numel() // _MAX_COMPARED + 1
    first, second = (tensor.detach().reshape(-1)[::stride] for tensor in (computed, real))
    if not real.is_floating_point():
        return torch.equal(first, second)
    tolerance = 1e-4 if real.element_size() > 2 else 2e-2
    return torch.allclose(first, second, rtol=tolerance, atol=tolerance / 100, equal_nan=True)
