"""Holds each step's batches and starting state, in case the step has to be run again."""

import copy
import functools
import time
import weakref
from operator import attrgetter, or_
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from tensorvitals import torch_internals
from tensorvitals.capture.model_index import ModelIndex
from tensorvitals.core.interrupts import reraise_interrupt
from tensorvitals.core.utils.console import warn
from tensorvitals.debugging.tracing import generators, rng_autocast, user_code
from tensorvitals.debugging.tracing.module_state import MAX_COPY_BYTES, ModuleState, PackedTensors
from tensorvitals.debugging.tracing.snapshot import ForwardCall, StepSnapshot
from tensorvitals.stats.nonfinite import nonfinite_flags
from tensorvitals.torch_internals.dynamo import never_compiled
from tensorvitals.torch_internals.pytree import have_equal_tensors, tensor_leaves, tree_map

_MAX_FORWARDS = 1024
_SCAN_PERIOD = 128  # steps between scans for new attributes and other sources of randomness

_is_training = attrgetter("training")
_nbytes = attrgetter("nbytes")


class _HeldStep:
    """The forward calls that are held for one step, and the bytes that are left for it."""

    has_objects = False  # opaque inputs, whose tensors cannot be detached
    gap: str | None = None
    bytes = 0  # of the inputs and the state
    borrowed: tuple[tuple[Tensor, int], ...] = ()  # uncopied, with their versions
    packed: tuple[tuple[ForwardCall, PackedTensors], ...] = ()  # not yet in the calls' `state`

    def __init__(self, room: int, previous: "_HeldStep | None" = None) -> None:
        self.forwards: list[ForwardCall] = []
        self.room = room
        self.previous = previous
        self.began_at = time.monotonic()

    def is_intact(self) -> bool:
        return all(torch_internals.version_of(t) == version for t, version in self.borrowed)

    def unpacked(self) -> list[ForwardCall]:
        for forward, packed in self.packed:
            forward.state |= packed.unpack()
        self.packed = ()
        return self.forwards

    def take(self, size: int) -> bool:
        """Take room for `size` bytes if they fit, and drop the previous step if that needs it."""
        if size > self.room:
            return False
        self.room -= size
        if self.previous is not None and self.previous.bytes > self.room:
            self.previous = None
        return True

    def keep(self, tensor: Tensor) -> Tensor:
        if type(tensor) not in (Tensor, nn.Parameter) or torch_internals.is_func_wrapper(tensor):
            self.has_objects = True
            return tensor
        size = tensor.numel() * tensor.itemsize
        self.bytes += size
        if size <= MAX_COPY_BYTES:
            kept = tensor.clone()
        else:
            kept = tensor.detach()
            self.borrowed += ((kept, torch_internals.version_of(kept)),)
        return kept.requires_grad_() if tensor.requires_grad else kept

    def keep_object(self, value: Any) -> Any:
        if isinstance(value, generators.TYPES):
            return generators.clone(value)
        self.has_objects = True
        return value


class StepSnapshotBuffer:
    """Holds the inputs, state and output gradients of the last two steps.

    Args:
        model_index: The watched model's modules, parameters and buffers.
        limit: The most bytes to hold, which is `Incidents.hold_bytes`.
        batch_dim: The dimension along which the inputs have their samples.

    Attributes:
        sample_ids: The ids of the next call's samples.
        scale: The loss scale of the latest backward, as a number or a tensor.
    """

    def __init__(self, model_index: ModelIndex, limit: int, batch_dim: int) -> None:
        self.sample_ids: list[Any] | None = None
        self.scale: Tensor | float = 1.0
        self._model_index = model_index
        self._limit = limit
        self._batch_dim = batch_dim
        self._current = _HeldStep(limit)
        self._steps = 0
        self._is_scan_due = True
        self._running: ForwardCall | None = None
        self._uses_other_randomness = False
        self._caller = user_code.FrameCache(user_code.calling_frame)
        self._scan_modules()
        self._initial_attributes = {
            location.name: copy.deepcopy(location.get())
            for location in self._state.locations
            if not tensor_leaves(location.get())
        }

    def settings(self) -> set[str]:
        """Return the plain attributes, and buffers outside `state_dict`, that do not change.

        They are not saved, or a replay would undo a fix that changes one.
        """
        now = {location.name: location.get() for location in self._state.locations}
        states = [now, *(forward.state for forward in self._current.unpacked())]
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
        gap = now.gap if now.is_intact() else "a large input or buffer has been overwritten since"
        if not now.forwards:
            gap = gap or "no call of the model was seen in this step"
        if (scale := float(self.scale)) not in (0, 1):
            for forward in now.forwards:
                forward.gradients = tree_map(forward.gradients, lambda g: g / scale)
            self.scale = 1.0
        before = now.previous.unpacked() if now.previous and now.previous.is_intact() else []
        return StepSnapshot(now.unpacked(), before, self._batch_dim, gap)

    def snapshot_of_validation(self, layer: str, inputs: Any) -> StepSnapshot:
        """Return a snapshot of one call, built from current state.

        Validation is assumed to change no state, so nothing is held for it beforehand.
        """
        held = _HeldStep(self._limit)
        self._add_call(held, layer, inputs, 0).grad_enabled = False
        return StepSnapshot(held.unpacked(), [], self._batch_dim)

    def forward_begins(self, layer: str, inputs: Any, micro_batch: int) -> ForwardCall | None:
        """Hold a call, and return it if it could be held."""
        self._running = None
        now = self._current
        if now.gap is not None:
            return None
        if not self._limit or len(now.forwards) >= _MAX_FORWARDS:
            now.gap = f"over {_MAX_FORWARDS} calls" if self._limit else "hold_bytes is 0"
            return None
        earlier_bytes = now.bytes
        forward = self._add_call(now, layer, inputs, micro_batch)
        if now.take(now.bytes - earlier_bytes):
            self._running = forward
            return forward
        self._current = _HeldStep(0)
        self._current.began_at = now.began_at
        self._current.gap = f"its batches and state take more than hold_bytes={self._limit:,}"
        return None

    def forward_ends(self, output: Any) -> None:
        forward = self._running
        if forward is None:
            return
        self._running = None
        now = self._current
        for slot, tensor in enumerate(tensor_leaves(output)):
            if (node := tensor.grad_fn) is not None:
                # Weak references, since summing losses keeps every step's graph and hooks alive.
                hook = functools.partial(
                    _keep_gradient, weakref.ref(now), weakref.ref(forward), slot
                )
                torch_internals.hook_gradient(tensor, node, {0: hook})
        if not self._is_scan_due:
            return
        if "python" in forward.random and not self._uses_other_randomness:
            other = rng_autocast.other_random_state().items()
            self._uses_other_randomness = any(forward.random[name] != new for name, new in other)
        if len(now.forwards) == 1:
            self._scan_modules()

    def step_ends(self) -> None:
        self._steps += 1
        self._is_scan_due = self._steps < 3 or not self._steps % _SCAN_PERIOD
        ended = self._current
        self._current = _HeldStep(self._limit, None if ended.has_objects or ended.gap else ended)
        ended.previous = None
        ended.room = -1  # for the gradients of a late backward
        for forward in ended.forwards:
            forward.gradients = {}

    def release_memory(self) -> None:
        self._current = _HeldStep(self._limit)
        self._running = None

    def restore_nonfinite_attributes(self) -> None:
        """Reset state that became NaN or Inf in this step.

        State such as a membrane potential would otherwise carry its NaN into every later step.
        """
        forwards = self._current.unpacked()
        at_start = forwards[0].state if forwards else {}
        for name, table, key in self._state.locations:
            flags = _flags(table.get(key)) if name in at_start else 0
            if flags and flags & ~_flags(at_start[name]):
                table[key] = tree_map(at_start[name], lambda tensor: tensor.detach().clone())

    def _scan_modules(self) -> None:
        model_index = self._model_index
        layers = model_index.layers
        self.devices = rng_autocast.accelerators(model_index.parameters.tensors())
        self._names = [layer.name for layer in layers]
        self._modules = [layer.module for layer in layers]
        self._generators = generators.find(
            (layer.name, layer.module) for layer in layers if not layer.is_builtin
        )
        with torch_internals.no_function_modes():
            self._state = ModuleState(model_index)
        self._scanned_version = model_index.version

    def _in_eval_mode(self) -> list[str]:
        pairs = zip(self._names, self._modules, strict=True)
        return [name for name, module in pairs if not module.training]

    def _add_call(self, held: _HeldStep, layer: str, inputs: Any, micro_batch: int) -> ForwardCall:
        if self._scanned_version != self._model_index.version:
            self._scan_modules()
        args, kwargs = inputs
        keep = held.keep
        with torch_internals.unobserved():
            state, packed = self._state.copy(keep) if self._state.locations else ({}, None)
            if len(args) == 1 and type(args[0]) is Tensor:
                args = (keep(args[0]),)
            else:
                args = tree_map(tuple(args), keep, held.keep_object)
            beyond_torch = self._is_scan_due or self._uses_other_randomness
            forward = ForwardCall(
                layer,
                (args, tree_map(kwargs, keep, held.keep_object) if kwargs else {}),
                state,
                [] if all(map(_is_training, self._modules)) else self._in_eval_mode(),
                rng_autocast.random_state(self.devices, beyond_torch),
                rng_autocast.autocast_state(self.devices),
                rng_autocast.source_of(*self._caller.frames()),
                micro_batch,
                sample_ids=self.sample_ids,
                generators=generators.get_states(self._generators) if self._generators else {},
            )
        if packed is not None:
            held.bytes += sum(map(_nbytes, packed.flats))
            held.packed += ((forward, packed),)
        held.forwards.append(forward)
        return forward


@never_compiled
def _keep_gradient(
    step: weakref.ref[_HeldStep], call: weakref.ref[ForwardCall], slot: int, gradient: Tensor | None
) -> None:
    if is_compiling() or type(gradient) is not Tensor:
        return
    held = step()
    forward = call()
    if held is None or forward is None or held.room < 0:
        return
    try:
        if gradient.layout == torch.strided:
            is_held = forward.gradients.get(slot) is not None or held.take(gradient.nbytes)
            if gradient.requires_grad:
                gradient = gradient.detach()
            forward.gradients[slot] = gradient if is_held else None
    except Exception as error:  # autograd calls this hook, outside the watcher's error handling
        reraise_interrupt(error)
        held.gap = "the gradient of its output could not be held"
        warn(f"a step could not be held for replay ({error!r}). Training continues.")


def _flags(value: Any) -> int:
    return functools.reduce(or_, map(nonfinite_flags, tensor_leaves(value)), 0)
