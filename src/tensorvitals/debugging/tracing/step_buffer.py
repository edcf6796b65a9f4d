"""Holds each step's batches and starting state, in case the step has to be run again."""

import copy
import functools
import time
import weakref
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from tensorvitals import torch_internals
from tensorvitals.capture.model_index import ModelIndex, join
from tensorvitals.core.interrupts import reraise_interrupt
from tensorvitals.core.utils.console import warn
from tensorvitals.debugging.tracing import generators, rng_autocast, user_code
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
_SCAN_PERIOD = 128  # steps between scans for new attributes and other sources of randomness


class _HeldStep:
    """The forward calls that are held for one step, and their size."""

    def __init__(self) -> None:
        self.forwards: list[ForwardCall] = []
        self.bytes = 0
        self.borrowed: list[tuple[Tensor, int]] = []  # uncopied, with their versions
        self.has_objects = False  # opaque inputs, whose tensors cannot be detached
        self.gap: str | None = None
        self.began_at = time.monotonic()

    def is_intact(self) -> bool:
        return all(torch_internals.version_of(t) == version for t, version in self.borrowed)


class StepSnapshotBuffer:
    """Holds the inputs, state and output gradients of the last two steps.

    Args:
        model_index: The watched model's modules, parameters and buffers.
        limit: The most bytes to hold, which is `Incidents.hold_bytes`.
        batch_dim: The dimension along which the inputs have their samples.
    """

    def __init__(self, model_index: ModelIndex, limit: int, batch_dim: int) -> None:
        self.sample_ids: list[Any] | None = None
        self._model_index = model_index
        self._limit = limit
        self._batch_dim = batch_dim
        self._current = _HeldStep()
        self._previous = _HeldStep()
        self._steps = 0
        self._scale: Tensor | float = 1.0
        self._running: ForwardCall | None = None
        self._uses_other_randomness = False
        self._scan_modules()
        self._initial_attributes = {
            name: copy.deepcopy(table.get(key))
            for name, table, key in self._state_locations
            if not tensor_leaves(table.get(key))
        }

    @property
    def running_call(self) -> ForwardCall | None:
        """The call that `forward_begins` has just recorded, if it could be held."""
        return self._running

    def settings(self) -> set[str]:
        """Return the plain attributes, and buffers outside `state_dict`, that do not change.

        They are not saved, or a replay would undo a fix that changes one.
        """
        now = {name: table.get(key) for name, table, key in self._state_locations}
        states = [now, *(forward.state for forward in self._current.forwards)]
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
            for name, first in self._initial_attributes.items()
            if all(
                not tensor_leaves(state.get(name)) and state.get(name) == first for state in states
            )
        }

    def step_seconds(self) -> float:
        """Return how long the open step has taken so far."""
        return time.monotonic() - self._current.began_at

    def snapshot(self) -> StepSnapshot:
        """Return the current step's calls, with the loss scale divided out."""
        now = self._current
        before = self._previous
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
        """Return a snapshot of one call, built from current state.

        Validation is assumed to change no state, so nothing is held for it beforehand.
        """
        if self._scanned_version != self._model_index.version:
            self._scan_modules()
        forward = self._record_call(layer, inputs, 0, _HeldStep())
        forward.grad_enabled = False
        forward.sample_ids = self.sample_ids
        return StepSnapshot([forward], [], self._batch_dim)

    def forward_begins(
        self, layer: str, inputs: Any, micro_batch: int, *, caller: FrameType | None
    ) -> None:
        self._running = None
        now = self._current
        if self._scanned_version != self._model_index.version:
            self._scan_modules()
        if now.gap is not None:
            return
        if not self._limit or len(now.forwards) >= _MAX_FORWARDS:
            now.gap = f"over {_MAX_FORWARDS} calls" if self._limit else "hold_bytes is 0"
            return
        forward = self._record_call(layer, inputs, micro_batch, now, caller)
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
        # A weak reference, since summing losses keeps every step's graph, and its hooks, alive.
        held = weakref.ref(forward)
        for slot, tensor in enumerate(tensor_leaves(output)):
            if (node := tensor.grad_fn) is not None:
                hook = functools.partial(_gradient_hook, weakref.ref(self), held, slot)
                torch_internals.hook_gradient(tensor, node, {0: hook})
        if "python" in forward.random and not self._uses_other_randomness:
            other = rng_autocast.other_random_state().items()
            self._uses_other_randomness = any(forward.random[name] != now for name, now in other)
        if self._is_scan_due and len(self._current.forwards) == 1:
            self._scan_modules()

    def backward_begins(self, scale: Tensor | float) -> None:
        self._scale = scale
        self.sample_ids = None

    def step_ends(self) -> None:
        self._steps += 1
        ended = self._current
        self._current = _HeldStep()
        self._previous = _HeldStep() if ended.has_objects or ended.gap else ended
        for forward in self._previous.forwards:
            ended.bytes -= sum(g.nbytes for g in forward.gradients.values() if g is not None)
            forward.gradients = {}

    def release_memory(self) -> None:
        self._current = _HeldStep()
        self._previous = _HeldStep()
        self._running = None

    def restore_nonfinite_attributes(self) -> None:
        """Reset state that became NaN or Inf in this step.

        State such as a membrane potential would otherwise carry its NaN into every later step.
        """
        at_start = self._current.forwards[0].state if self._current.forwards else {}
        for name, table, key in self._state_locations:
            if name in at_start and _flags(table.get(key)) & ~_flags(at_start[name]):
                table[key] = tree_map(at_start[name], lambda tensor: tensor.detach().clone())

    def keep_gradient(self, forward: ForwardCall, slot: int, gradient: Tensor) -> None:
        if gradient.layout != torch.strided or forward not in self._current.forwards:
            return
        if (earlier := forward.gradients.get(slot)) is not None:
            self._current.bytes -= earlier.nbytes
        forward.gradients[slot] = None
        # A gradient that can never fit must not evict the previous batch.
        if self._current.bytes + gradient.nbytes <= self._limit and self._has_room(gradient.nbytes):
            forward.gradients[slot] = gradient.detach() if gradient.requires_grad else gradient
            self._current.bytes += gradient.nbytes

    @property
    def _is_scan_due(self) -> bool:
        return self._steps < 3 or self._steps % _SCAN_PERIOD == 0

    def _has_room(self, wanted: int) -> bool:
        """Return whether `wanted` more bytes fit. May drop the previous step."""
        if self._current.bytes + self._previous.bytes + wanted > self._limit:
            self._previous = _HeldStep()
        return self._current.bytes + wanted <= self._limit

    def _scan_modules(self) -> None:
        """Find where modules keep state: buffers, and plain attributes such as a potential."""
        model_index = self._model_index
        self._scanned_version = model_index.version
        self.devices = rng_autocast.accelerators(model_index.parameters.tensors())
        self._modules = [(layer.name, layer.module) for layer in model_index.layers]
        custom = [
            (layer.name, layer.module) for layer in model_index.layers if not layer.is_builtin
        ]
        self._generators = generators.find(custom)
        self._state_locations = [
            (place.name, place.table, place.key) for place in model_index.buffers.present()
        ]
        for layer in model_index.layers:
            attributes = {} if layer.is_builtin else vars(layer.module)
            self._state_locations += [
                (join(layer.name, key), attributes, key)
                for key, value in attributes.items()
                if not torch_internals.is_module_bookkeeping(key) and _is_state(value)
            ]

    def _record_call(
        self,
        layer: str,
        inputs: Any,
        micro_batch: int,
        held: _HeldStep,
        caller: FrameType | None = None,
    ) -> ForwardCall:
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

        def keep_tree(value: Any) -> Any:
            return keep(value) if type(value) is Tensor else tree_map(value, keep, note_object)

        args, kwargs = inputs
        with torch_internals.unobserved():
            state = {}
            for name, table, key in self._state_locations:
                if type(value := table.get(key)) in ATOMS:
                    state[name] = value
                elif _is_state(value):
                    state[name] = tree_map(value, keep)
            beyond_torch = self._uses_other_randomness or self._is_scan_due
            return ForwardCall(
                layer,
                (tuple([keep_tree(arg) for arg in args]), keep_tree(kwargs) if kwargs else {}),
                state,
                [name for name, module in self._modules if not module.training],
                rng_autocast.random_state(self.devices, beyond_torch),
                rng_autocast.autocast_state(self.devices),
                user_code.calling_line(caller),
                micro_batch,
                generators=generators.get_states(self._generators) if self._generators else {},
            )


@never_compiled
def _gradient_hook(
    step_buffer: weakref.ref[StepSnapshotBuffer],
    forward: weakref.ref[ForwardCall],
    slot: int,
    gradient: Tensor | None,
) -> None:
    if torch.compiler.is_compiling() or type(gradient) is not Tensor:
        return
    buffer = step_buffer()
    held = forward()
    if buffer is not None and held is not None:
        try:
            buffer.keep_gradient(held, slot, gradient)
        except Exception as error:  # autograd calls this hook, outside the watcher's error handling
            reraise_interrupt(error)
            buffer.release_memory()
            warn(f"a step could not be held for replay ({error!r}). Training continues.")


def _flags(value: Any) -> int:
    return measure_all(tuple(tensor_leaves(value))).flags


def _is_state(value: Any, depth: int = 0) -> bool:
    """Return whether `value` is a number, a plain tensor, or a small container of those.

    A parameter is not state: it is saved with the weights.
    """
    if type(value) is Tensor or type(value) in ATOMS:
        return True
    if not isinstance(value, _STATE_CONTAINERS) or len(value) > _MAX_ITEMS or depth > 2:
        return False
    return all(_is_state(item, depth + 1) for _, item in child_items(value))
