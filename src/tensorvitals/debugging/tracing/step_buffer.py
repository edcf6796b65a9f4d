"""Holds each step's batches and starting state, in case the step has to be run again."""

import copy
import functools
import time
import weakref
from typing import Any

import torch
from torch import Tensor, nn

from tensorvitals import torch_internals
from tensorvitals.capture.model_index import ModelIndex, join
from tensorvitals.core.interrupts import reraise_interrupt
from tensorvitals.core.utils.console import warn
from tensorvitals.debugging.tracing import generators, rng_autocast
from tensorvitals.debugging.tracing.snapshot import ForwardCall, StepSnapshot
from tensorvitals.stats.measure import measure_all
from tensorvitals.torch_internals.dynamo import never_compiled
from tensorvitals.torch_internals.pytree import (
    ATOMS,
    child_items,
    have_equal_tensors,
    tensor_leaves,
    tree_map,
)

# Smaller tensors are copied. Larger ones are only referred to, and checked for changes later.
_COPY_BYTES = 4 << 20
_MAX_FORWARDS = 1024
_STATE_CONTAINERS = (list, tuple, dict)
_MAX_ITEMS = 64  # in a list or dict that still counts as a module's state
_SURVEY_PERIOD = 128  # steps between looks for new attributes and other sources of randomness


class _Held:
    """One step's forwards."""

    def __init__(self) -> None:
        self.forwards: list[ForwardCall] = []
        self.bytes = 0
        self.borrowed: list[tuple[Tensor, int]] = []  # with the version that each had
        self.has_objects = False  # inputs that we cannot look into, and so cannot detach
        self.gap: str | None = None
        self.began_at = time.monotonic()

    def is_intact(self) -> bool:
        return all(torch_internals.version_of(t) == version for t, version in self.borrowed)


class StepSnapshotBuffer:
    def __init__(self, model_index: ModelIndex, limit: int, batch_dim: int) -> None:
        self.sample_ids: list[Any] | None = None
        self._model_index = model_index
        self._limit = limit
        self._batch_dim = batch_dim
        self._now = _Held()
        self._before = _Held()
        self._steps = 0
        self._scale: Tensor | float = 1.0
        self._running: ForwardCall | None = None
        self._uses_other_randomness = False
        self._survey()
        self._at_first = {
            name: copy.deepcopy(table.get(key))
            for name, table, key in self._spots
            if not tensor_leaves(table.get(key))
        }

    def settings(self) -> set[str]:
        """Return the plain attributes, and buffers outside `state_dict`, that do not change.

        They are not saved, or a replay would undo a fix that changes one.
        """
        now = {name: table.get(key) for name, table, key in self._spots}
        states = [now, *(forward.state for forward in self._now.forwards)]
        constants = {
            place.name
            for place in self._model_index.buffers.present()
            if not torch_internals.is_persistent(place.layer.module, place.key)
            and all(
                have_equal_tensors(state.get(place.name), now.get(place.name)) for state in states
            )
        }
        return constants | {
            name
            for name, first in self._at_first.items()
            if all(
                not tensor_leaves(state.get(name)) and state.get(name) == first for state in states
            )
        }

    def step_seconds(self) -> float:
        """Return how long the open step has taken so far."""
        return time.monotonic() - self._now.began_at

    def snapshot(self) -> StepSnapshot:
        now = self._now
        before = self._before
        gap = now.gap if now.is_intact() else "a large input or buffer has been overwritten since"
        if not now.forwards:
            gap = gap or "no call of the model was seen in this step"
        if (scale := float(self._scale)) not in (0, 1):
            for forward in now.forwards:
                forward.gradients = tree_map(forward.gradients, lambda g: g / scale)
            self._scale = 1.0
        return StepSnapshot(
            now.forwards, before.forwards if before.is_intact() else [], self._batch_dim, gap
        )

    def snapshot_of_validation(self, layer: str, inputs: Any) -> StepSnapshot:
        """Validation is taken to change no state, so nothing is held for it beforehand."""
        if self._surveyed_version != self._model_index.version:
            self._survey()
        forward = self._record_call(layer, inputs, 0, _Held())
        forward.grad_enabled = False
        forward.sample_ids = self.sample_ids
        return StepSnapshot([forward], [], self._batch_dim)

    def forward_begins(self, layer: str, inputs: Any, micro_batch: int) -> None:
        self._running, now = None, self._now
        if self._surveyed_version != self._model_index.version:
            self._survey()
        if now.gap is not None:
            return
        if not self._limit or len(now.forwards) >= _MAX_FORWARDS:
            now.gap = f"over {_MAX_FORWARDS} calls" if self._limit else "hold_bytes is 0"
            return
        forward = self._record_call(layer, inputs, micro_batch, now)
        forward.sample_ids = self.sample_ids
        if self._has_room(0):
            now.forwards.append(forward)
            self._running = forward
        else:
            now.gap = f"its batches and state take more than hold_bytes={self._limit:,}"
            now.forwards = []
            now.borrowed = []

    def forward_ends(self, output: Any) -> None:
        forward = self._running
        self._running = None
        if forward is None:
            return
        # Weakly, since a user who sums losses keeps every step's graph, and its hooks, alive.
        held = weakref.ref(forward)
        for slot, tensor in enumerate(tensor_leaves(output)):
            if (node := tensor.grad_fn) is not None:
                hook = functools.partial(_offer_gradient, weakref.ref(self), held, slot)
                torch_internals.hook_gradient(tensor, node, {0: hook})
        if "python" in forward.random and not self._uses_other_randomness:
            other = rng_autocast.other_random_state().items()
            self._uses_other_randomness = any(forward.random[name] != now for name, now in other)
        if self._is_surveying and len(self._now.forwards) == 1:
            self._survey()

    def backward_begins(self, scale: Tensor | float) -> None:
        self._scale = scale
        self.sample_ids = None

    def step_ends(self) -> None:
        self._steps += 1
        ended = self._now
        self._now = _Held()
        self._before = _Held() if ended.has_objects or ended.gap else ended
        for forward in self._before.forwards:
            ended.bytes -= sum(g.nbytes for g in forward.gradients.values() if g is not None)
            forward.gradients = {}

    def release_memory(self) -> None:
        self._now = _Held()
        self._before = _Held()
        self._running = None

    def restore_nonfinite_attributes(self) -> None:
        """State such as a membrane potential would carry its NaN into every later step."""
        at_start = self._now.forwards[0].state if self._now.forwards else {}
        for name, table, key in self._spots:
            if name in at_start and _flags(table.get(key)) & ~_flags(at_start[name]):
                table[key] = tree_map(at_start[name], lambda tensor: tensor.detach().clone())

    def keep_gradient(self, forward: ForwardCall, slot: int, gradient: Tensor) -> None:
        if gradient.layout != torch.strided or forward not in self._now.forwards:
            return
        if (earlier := forward.gradients.get(slot)) is not None:
            self._now.bytes -= earlier.nbytes
        forward.gradients[slot] = None
        # One too large to hold at all must not cost us the previous batch.
        if self._now.bytes + gradient.nbytes <= self._limit and self._has_room(gradient.nbytes):
            forward.gradients[slot] = gradient.detach() if gradient.requires_grad else gradient
            self._now.bytes += gradient.nbytes

    @property
    def _is_surveying(self) -> bool:
        return self._steps < 3 or self._steps % _SURVEY_PERIOD == 0

    def _has_room(self, wanted: int) -> bool:
        if self._now.bytes + self._before.bytes + wanted > self._limit:
            self._before = _Held()
        return self._now.bytes + wanted <= self._limit

    def _survey(self) -> None:
        """Find where modules keep state: buffers, and plain attributes such as a potential."""
        model_index = self._model_index
        self._surveyed_version = model_index.version
        self._devices = rng_autocast.accelerators(model_index.parameters.tensors())
        self._modules = [(layer.name, layer.module) for layer in model_index.layers]
        custom = [
            (layer.name, layer.module) for layer in model_index.layers if not layer.is_builtin
        ]
        self._generators = generators.find(custom)
        self._spots = [
            (place.name, place.table, place.key) for place in model_index.buffers.present()
        ]
        for layer in model_index.layers:
            attributes = {} if layer.is_builtin else vars(layer.module)
            self._spots += [
                (join(layer.name, key), attributes, key)
                for key, value in attributes.items()
                if not torch_internals.is_module_bookkeeping(key) and _is_state(value)
            ]

    def _record_call(self, layer: str, inputs: Any, micro_batch: int, held: _Held) -> ForwardCall:
        def keep(tensor: Tensor) -> Tensor:
            if type(tensor) not in (Tensor, nn.Parameter) or torch_internals.is_func_wrapper(
                tensor
            ):
                return note_object(tensor)  # type: ignore[no-any-return]
            size = tensor.numel() * tensor.element_size()
            held.bytes += size
            kept = tensor.clone() if size <= _COPY_BYTES else tensor.detach()
            if size > _COPY_BYTES:
                held.borrowed.append((kept, torch_internals.version_of(kept)))
            return kept.requires_grad_() if tensor.requires_grad else kept

        def note_object(value: Any) -> Any:
            if isinstance(value, generators.TYPES):
                return generators.clone(value)
            held.has_objects = True
            return value

        def keep_nest(value: Any) -> Any:
            return keep(value) if type(value) is Tensor else tree_map(value, keep, note_object)

        args, kwargs = inputs
        with torch_internals.unobserved():
            state = {}
            for name, table, key in self._spots:
                if type(value := table.get(key)) in ATOMS:
                    state[name] = value
                elif _is_state(value):
                    state[name] = tree_map(value, keep)
            beyond_torch = self._uses_other_randomness or self._is_surveying
            return ForwardCall(
                layer,
                (tuple([keep_nest(arg) for arg in args]), keep_nest(kwargs) if kwargs else {}),
                state,
                [name for name, module in self._modules if not module.training],
                rng_autocast.random_state(self._devices, beyond_torch),
                rng_autocast.autocast_state(self._devices),
                rng_autocast.source_of(rng_autocast.users_frame()),
                micro_batch,
                generators=generators.get_states(self._generators) if self._generators else {},
            )


@never_compiled
def _offer_gradient(
    step_buffer: weakref.ref[StepSnapshotBuffer],
    forward: weakref.ref[ForwardCall],
    slot: int,
    gradient: Tensor | None,
) -> None:
    if torch.compiler.is_compiling() or type(gradient) is not Tensor:
        return
    keeper = step_buffer()
    held = forward()
    if keeper is not None and held is not None:
        try:
            keeper.keep_gradient(held, slot, gradient)
        except Exception as error:  # autograd calls this, so no guard of the watcher's is around it
            reraise_interrupt(error)
            keeper.release_memory()
            warn(f"a step could not be held for replay ({error!r}). Training continues.")


def _flags(value: Any) -> int:
    return measure_all(tuple(tensor_leaves(value))).flags


def _is_state(value: Any, depth: int = 0) -> bool:
    """Numbers and tensors, and small containers of them. Parameters are saved as weights."""
    if type(value) is Tensor or type(value) in ATOMS:
        return True
    if not isinstance(value, _STATE_CONTAINERS) or len(value) > _MAX_ITEMS or depth > 2:
        return False
    return all(_is_state(item, depth + 1) for _, item in child_items(value))
