"""Keeps the variables of the code that calls the model and `backward`, until the step's update.

This runs at every step. It keeps no frame, no autograd graph and no large tensor alive.
"""

import collections
import inspect
import sys
import weakref
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any, NamedTuple, SupportsFloat

import numpy as np
import torch
from torch import Tensor, nn

from tensorvitals import torch_internals
from tensorvitals.debugging.tracing import rng_autocast
from tensorvitals.debugging.tracing.snapshot import ForwardCall
from tensorvitals.debugging.tracing.user_code import (
    FrameCache,
    Owner,
    lines_among,
    owner_of,
    running_frames,
)
from tensorvitals.torch_internals.pytree import ATOMS, is_namedtuple

UNKNOWN: Any = type("Unknown", (), {})()  # stands for a value that was not kept, or not computed

_MAX_BYTES = 1 << 20  # of a tensor that is kept alive
_MAX_STEP_BYTES = 16 << 20
_MAX_ITEMS = 32  # in a container that is copied
_MAX_CALLS = 8  # of the model in a micro-batch, whose callers are recorded
_MAX_MICRO_BATCHES = 256
_MAX_SEARCHED = 8  # frames
_MAX_CALLERS = 3
_KEPT_AS_IS = {*ATOMS, range, slice, nn.Parameter, np.float32, np.float64, np.int64}
_COMPREHENSIONS = ("<listcomp>", "<dictcomp>", "<setcomp>", "<genexpr>")
_USES_ITS_LOCALS = frozenset({"locals", "exec"})


class Fields(dict[Any, Any]):
    """Replaces a mapping, such as a tokenizer's output, whose items are also its attributes."""


class _KeptItems(NamedTuple):
    kind: type
    items: Any  # a list or a dict


class _Address(int):
    """The id of an object, such as a long list, that allows no weak reference."""


@dataclass(eq=False, slots=True)
class FrameRecord:
    """Where a frame was, and the variables that it had there."""

    code: CodeType
    instruction: int
    frame_id: int
    globals: dict[str, Any]
    kept: dict[str, Any]
    versions: dict[int, int]  # of the tensors, by their ids
    caller: "FrameRecord | None"

    @property
    def line(self) -> int:
        lines = self.code.co_lines()
        return next(line or 0 for start, stop, line in lines if start <= self.instruction < stop)

    def value(self, name: str) -> Any:
        """Return a variable's value, or `UNKNOWN` if it has been freed or overwritten since."""
        return self._restore(self.kept.get(name, UNKNOWN))

    def with_callers(self) -> list["FrameRecord"]:
        return [self, *self.caller.with_callers()] if self.caller else [self]

    def _restore(self, kept: Any) -> Any:
        if type(kept) is _KeptItems:
            if isinstance(kept.items, dict):
                return kept.kind({key: self._restore(item) for key, item in kept.items.items()})
            items = list(map(self._restore, kept.items))
            return items if kept.kind is list else tuple.__new__(kept.kind, items)
        if type(kept) is _Address:
            return UNKNOWN
        if type(kept) is weakref.ref and (kept := torch_internals.deref(kept)) is None:
            return UNKNOWN
        is_changed = type(kept) is Tensor and (
            torch_internals.version_of(kept) != self.versions.get(id(kept))
        )
        return UNKNOWN if is_changed else kept


@dataclass
class MicroBatch:
    """The frames of each call of the model, and of the `backward` that followed them."""

    calls: list[tuple[ForwardCall, FrameRecord | None]] = field(default_factory=list)
    backward: FrameRecord | None = None
    loss: SupportsFloat | None = None  # without a loss scale
    # The random state at the first of the calls without gradients that came before, as to sample.
    rollout_random: dict[str, Any] | None = None


# The fields of a `FrameRecord` but its caller, for a frame and for each of its callers.
_Stack = list[tuple[CodeType, int, int, dict[str, Any], dict[str, Any], dict[int, int]]]


class StepFrames:
    """Records the frames of the open step, by micro-batch. `limit` is `Incidents.hold_bytes`."""

    def __init__(self, limit: int) -> None:
        self._limit = min(limit, _MAX_STEP_BYTES)
        self._room = self._limit
        # Plain tuples, which take less time to make than the records that a fault needs.
        self._calls: list[tuple[int, ForwardCall, _Stack]] = []
        self._backwards: list[tuple[int, SupportsFloat | None, dict[str, Any] | None, _Stack]] = []
        self._weak_types: set[type] = set()
        # The ids of code objects. Frames above the first that is in both stacks are not recorded.
        self._around_forward: set[int] = set()
        self._around_backward: set[int] = set()
        self._has_searched = False  # at a forward, since the last backward
        self._at_forward = FrameCache(self._search_at_forward)
        self._at_backward = FrameCache(self._search_at_backward)
        self._rollout_random: dict[str, Any] | None = None
        self._has_trained = True  # since the last call without gradients

    def rollout_call_begins(self, devices: list[torch.device]) -> None:
        if self._has_trained and self._limit:
            self._has_trained = False
            with torch_internals.unobserved():
                self._rollout_random = rng_autocast.random_state(devices, beyond_torch=False)

    def forward_begins(self, forward: ForwardCall, index: int) -> None:
        if self._limit and index < _MAX_MICRO_BATCHES:
            calls = self._calls
            is_full = len(calls) >= _MAX_CALLS and calls[-_MAX_CALLS][0] == index
            stack = [] if is_full else self._record(self._at_forward.frames())
            calls.append((index, forward, stack))

    def backward_begins(self, index: int, loss: SupportsFloat | None) -> None:
        if self._limit and index < _MAX_MICRO_BATCHES:
            self._backwards.append((index, loss, self._rollout_random, []))
            self._has_trained = True
            if self._has_searched:
                self._note_stack_of_backward()

    def record_backward(self, index: int) -> None:
        """Record the frames of the running `backward`, unless that has been done."""
        if self._backwards and (last := self._backwards[-1])[0] == index and not last[-1]:
            last[-1].extend(self._record(self._at_backward.frames()))

    def micro_batches(self) -> dict[int, MicroBatch]:
        """Return the step's records, by the index of their micro-batch."""
        found: dict[int, MicroBatch] = collections.defaultdict(MicroBatch)
        for index, forward, stack in self._calls:
            found[index].calls.append((forward, _linked(stack)))
        for index, loss, rollout_random, stack in self._backwards:
            found[index] = MicroBatch(found[index].calls, _linked(stack), loss, rollout_random)
        return dict(sorted(found.items()))

    def running(self) -> FrameRecord | None:
        """Record the user's frames that are running now, for the variables of outer functions.

        The step's records get those objects back that they could not refer to, and that these
        frames still have.
        """
        frames = [f for f in running_frames() if owner_of(f.f_code.co_filename) is Owner.USER]
        running = _linked(self._record(_with_users_callers(frames)))
        latest_first = [running, *(_linked(stack) for *_, stack in reversed(self._backwards))]
        records = [one for record in latest_first if record for one in record.with_callers()]
        for frame in frames:
            own = [r for r in records if r.code is frame.f_code and r.frame_id == id(frame)]
            for name, value in _variables(frame).items() if own else ():
                for record in own:
                    kept = record.kept.get(name)
                    if type(kept) is _Address and kept == id(value):
                        record.kept[name] = value
                    elif kept is not value:  # an earlier object may have had the same address
                        break
        return running

    def backward_source(self, index: int | None) -> str | None:
        """Return the "file:line" of the user's call of `backward` in a micro-batch."""
        micro_batch = self.micro_batches().get(index or 0)
        records = (
            micro_batch.backward.with_callers() if micro_batch and micro_batch.backward else []
        )
        return lines_among((record.code.co_filename, record.line) for record in records).user

    def release(self) -> None:
        self._calls = []
        self._backwards = []
        self._room = self._limit

    def _search_at_forward(self) -> list[FrameType]:
        self._has_searched = True
        frames = _frames_up_to(self._around_backward)
        if not self._around_forward.issuperset(codes := [id(frame.f_code) for frame in frames]):
            self._around_forward.update(codes)
            self._at_backward.clear()
        return _with_users_callers(frames)

    def _search_at_backward(self) -> list[FrameType]:
        self._note_stack_of_backward()
        return _with_users_callers(_frames_up_to(self._around_forward))

    def _note_stack_of_backward(self) -> None:
        self._has_searched = False
        codes = {id(frame.f_code) for frame in running_frames()}
        if codes != self._around_backward:
            self._around_backward = codes
            self._at_forward.clear()

    def _record(self, frames: list[FrameType]) -> _Stack:
        stack = []
        with torch_internals.no_function_modes():
            for frame in frames:
                versions: dict[int, int] = {}
                kept = self._keep_all(_variables(frame), versions, 0)
                stack.append(
                    (frame.f_code, frame.f_lasti, id(frame), frame.f_globals, kept, versions)
                )
        return stack

    def _keep_all(
        self, values: dict[Any, Any], versions: dict[int, int], depth: int
    ) -> dict[Any, Any]:
        """Replace all but numbers and small tensors by weak references. This is the hot loop."""
        weak_types = self._weak_types
        for name, value in values.items():
            if (kind := type(value)) in _KEPT_AS_IS:
                continue
            if kind in weak_types:
                values[name] = weakref.ref(value)
            elif kind is Tensor:
                versions[id(value)] = torch_internals.version_of(value)
                if value.requires_grad or not self._fits(_held_bytes(value)):
                    values[name] = weakref.ref(value)
            else:
                values[name] = self._keep_other(value, versions, depth)
        return values

    def _keep_other(self, value: Any, versions: dict[int, int], depth: int) -> Any:
        kind = type(value)
        if kind is np.ndarray:
            base = value if value.base is None else value.base  # a view keeps its base alive
            is_sized = type(base) is np.ndarray and base.base is None and not base.dtype.hasobject
            return value if is_sized and self._fits(base.nbytes) else weakref.ref(value)
        if kind is list or kind is tuple or is_namedtuple(kind):
            if depth < 2 and len(value) <= _MAX_ITEMS:
                items = self._keep_all(dict(enumerate(value)), versions, depth + 1)
                return _KeptItems(kind, list(items.values()))
        elif issubclass(kind, dict) or collections.UserDict in kind.__mro__:
            table = value if issubclass(kind, dict) else value.data
            if depth < 2 and dict.__len__(table) <= _MAX_ITEMS:
                items = self._keep_all(dict(dict.items(table)), versions, depth + 1)
                return _KeptItems(dict if kind is dict else Fields, items)
        elif kind.__weakrefoffset__:
            self._weak_types.add(kind)
        if kind.__weakrefoffset__:
            return weakref.ref(value)
        return _Address(id(value))

    def _fits(self, size: int) -> bool:
        fits = size <= _MAX_BYTES and size <= self._room
        self._room -= size * fits
        return fits


def _held_bytes(tensor: Tensor) -> int:
    """Return the size of a tensor's whole storage, which a view like `x[:, -1]` keeps alive."""
    try:
        return tensor.untyped_storage().nbytes()
    except RuntimeError:  # it has none, as a sparse tensor
        return sys.maxsize


def _linked(stack: _Stack) -> FrameRecord | None:
    return FrameRecord(*stack[0], _linked(stack[1:])) if stack else None


def _with_users_callers(frames: list[FrameType]) -> list[FrameType]:
    """Return the innermost frame, and the first of its callers that are the user's."""
    callers = [frame for frame in frames[1:] if owner_of(frame.f_code.co_filename) is Owner.USER]
    return [*frames[:1], *callers[:_MAX_CALLERS]]


def _frames_up_to(code_ids: set[int]) -> list[FrameType]:
    frames = []
    for frame in running_frames():
        if frame.f_code.co_name not in _COMPREHENSIONS:
            frames.append(frame)
            if id(frame.f_code) in code_ids or len(frames) == _MAX_SEARCHED:
                break
    return frames


def _variables(frame: FrameType) -> dict[str, Any]:
    code = frame.f_code
    if not code.co_flags & inspect.CO_OPTIMIZED:
        namespace = frame.f_locals
        return {name: namespace[name] for name in code.co_names if name in namespace}
    if sys.version_info >= (3, 13):
        return dict(frame.f_locals)
    # Here `f_locals` fills the dict that `locals()` returns, which the frame keeps. It would hold
    # on to tensors that the function has dropped, so it is emptied, unless someone else has it.
    # A debugger keeps its edits in that dict, and writes all of it back to the frame's variables.
    if frame.f_trace is not None or not _USES_ITS_LOCALS.isdisjoint(code.co_names):
        return {}
    namespace = frame.f_locals
    variables = dict(namespace)
    if sys.getrefcount(namespace) <= 3:  # the frame, this function, and the argument
        namespace.clear()
    return variables
