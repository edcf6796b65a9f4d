"""Finds frozen weights that have their initial values, and buffers that were never filled."""

from typing import Any, NamedTuple

from torch import Tensor, nn

from tensorvitals import torch_internals
from tensorvitals.capture.backends import DeferredResult, Stage
from tensorvitals.capture.listener import StepListener
from tensorvitals.capture.model_index import ModelIndex, TensorRef, TensorRefs, join
from tensorvitals.capture.recorder import Recorder
from tensorvitals.capture.state.initial_values import (
    MIN_VALUES,
    Initializer,
    initializer_of,
    looks_uninitialized,
)
from tensorvitals.capture.state.load_calls import call_for, find_load_calls
from tensorvitals.capture.state.loads import LoadTracker
from tensorvitals.capture.step import Step
from tensorvitals.core.checks import checked, not_applicable
from tensorvitals.core.module_names import lineage, owner
from tensorvitals.core.records import Fact
from tensorvitals.core.utils.formatting import counted
from tensorvitals.stats.moments import Moments, MomentsBatch

_KIND = "state_not_loaded"
# The steps, counted from the first, at which suspects are measured again. Caches and moving
# averages have been written by the former, and a gradual unfreezing has begun by the latter.
_SECOND_LOOK = 3
_LAST_LOOK = 100
_MIN_BUFFER_VALUES = 4
_MAX_LISTED = 16


class _Entry(NamedTuple):
    ref: TensorRef
    shape: tuple[int, ...]
    is_float: bool


_Initial = dict[str, tuple[_Entry, Initializer]]  # the matrices that look untrained, by name


class UnfilledTensors(StepListener):
    """Emits `frozen_initial` and `unfilled_buffers`, for tensors that stay as they began."""

    def __init__(self, model_index: ModelIndex, loads: LoadTracker, recorder: Recorder) -> None:
        self._model_index = model_index
        self._loads = loads
        self._recorder = recorder
        self._since = recorder.sink.step
        self._steps = 0
        self._filled: set[str] = set()
        self._first: dict[str, int] = {}  # the fingerprints at the first step
        self._has_frozen_suspects = True

    def on_step_begin(self, step: Step) -> None:
        age = self._steps
        self._steps += 1
        if age > _LAST_LOOK or self._model_index.is_flattened:
            return
        if age == 0:
            self._filled = self._loads.filled([e.ref.name for e, _ in self._frozen()])
            self._measure([*self._frozen(), *self._buffers()], self._remember)
        elif age == _SECOND_LOOK:
            self._measure(self._buffers(), self._emit_buffers)
        if age in (_SECOND_LOOK, _LAST_LOOK) and self._has_frozen_suspects:
            self._measure(self._frozen(), self._emit_frozen, age, self._trained_shapes())

    def before_close(self, step: Step, error: BaseException | None) -> None:
        if self._model_index.is_flattened:
            reason = "the weights are flattened, as by FSDP1 or ZeRO-3"
        elif self._steps <= _SECOND_LOOK:
            reason = "the steps were too few to see which tensors stay as they began"
        else:
            return
        if step.begun:
            self._recorder.sink.add_fact(not_applicable(_KIND, step.number, "values", reason))

    def _frozen(self) -> list[tuple[_Entry, Tensor]]:
        entries = _entries(self._model_index.parameters)
        return [(e, tensor) for e, tensor in entries if e.is_float and not tensor.requires_grad]

    def _buffers(self) -> list[tuple[_Entry, Tensor]]:
        return [
            (entry, tensor)
            for entry, tensor in _entries(self._model_index.buffers)
            if not entry.ref.layer.is_builtin and tensor.numel() >= _MIN_BUFFER_VALUES
        ]

    def _trained_shapes(self) -> dict[str, tuple[int, ...]]:
        entries = _entries(self._model_index.parameters)
        return {entry.ref.name: entry.shape for entry, tensor in entries if tensor.requires_grad}

    def _measure(self, chosen: list[tuple[_Entry, Tensor]], stage: Stage, *args: Any) -> None:
        read: DeferredResult[MomentsBatch] | None = None
        if chosen:
            read = self._recorder.backend.measure(tuple(tensor for _, tensor in chosen))
        entries = [entry for entry, _ in chosen]

        def finish() -> None:
            batch = read() if read else MomentsBatch(bytearray())
            stage([(e, batch[at]) for at, e in enumerate(entries) if batch[at].size], *args)

        self._recorder.after_sync(finish)

    def _remember(self, measured: list[tuple[_Entry, Moments]]) -> None:
        self._first = {entry.ref.name: moments.fingerprint for entry, moments in measured}

    def _is_unchanged(self, entry: _Entry, moments: Moments) -> bool:
        return self._first.get(entry.ref.name) == moments.fingerprint

    def _emit_buffers(self, measured: list[tuple[_Entry, Moments]]) -> None:
        suspects = []
        for entry, moments in measured:
            is_zero = moments.zeros == moments.size
            is_garbage = entry.is_float and looks_uninitialized(moments)
            if (is_zero or is_garbage) and self._is_unchanged(entry, moments):
                ref = entry.ref
                suspects.append(
                    {
                        "name": ref.name,
                        "values": moments.size,
                        "is_float": entry.is_float,
                        "is_persistent": torch_internals.is_persistent(ref.layer.module, ref.key),
                        "peak": max(moments.max, -moments.min),
                    }
                )
        if suspects:
            self._emit("unfilled_buffers", {"buffers": suspects[: 16 * _MAX_LISTED]})
        detail = f"looked for zeros or uninitialized memory in {counted(len(measured), 'buffer')}"
        self._emit_check("buffers", bool(measured), detail)

    def _emit_frozen(
        self, measured: list[tuple[_Entry, Moments]], age: int, trained: dict[str, tuple[int, ...]]
    ) -> None:
        initial: _Initial = {}
        for entry, moments in measured:
            is_new = self._is_unchanged(entry, moments) and entry.ref.name not in self._filled
            if is_new and len(entry.shape) > 1 and (how := initializer_of(moments, entry.shape)):
                initial[entry.ref.name] = entry, how
        learned = [e.ref.name for e, m in measured if _looks_learned(e, m, initial)]
        mixed = {above for name in [*learned, *trained] for above in lineage(name)}
        parts: dict[str, list[str]] = {}
        for name in initial:
            widest = [above for above in lineage(name) if above not in mixed][-1]
            parts.setdefault(widest, []).append(name)
        self._has_frozen_suspects = bool(parts)
        if parts or age > _SECOND_LOOK:
            matrices = [shape for shape in trained.values() if len(shape) > 1]
            largest = sorted(parts.items(), key=lambda part: -len(part[1]))[:_MAX_LISTED]
            described = [_describe(where, names, initial, matrices) for where, names in largest]
            if parts and age == _LAST_LOOK:
                calls = find_load_calls(layer.module for layer in self._model_index.layers)
                for part in described:
                    part["load"] = call_for(part["where"], calls)
            data = {"steps": age, "parts": described, "matrices": len(initial)}
            self._emit("frozen_initial", data | {"learned": len(learned)})
        if age == _SECOND_LOOK:
            count = sum(len(e.shape) > 1 and m.size >= MIN_VALUES for e, m in measured)
            detail = f"looked for random initial values in {counted(count, 'frozen weight')}"
            self._emit_check("values", count > 0, detail)

    def _emit_check(self, method: str, applies: bool, detail: str) -> None:
        step = self._recorder.step
        reason = "the model has no frozen weight matrix, and no buffer of its own"
        self._recorder.sink.add_fact(
            checked(_KIND, step, method, detail)
            if applies
            else not_applicable(_KIND, step, method, reason)
        )

    def _emit(self, kind: str, data: dict[str, Any]) -> None:
        data |= {"since": self._since}
        self._recorder.sink.add_fact(Fact(kind, self._recorder.step, data))


def _entries(refs: TensorRefs) -> list[tuple[_Entry, Tensor]]:
    return [
        (_Entry(ref, tuple(tensor.shape), tensor.is_floating_point()), tensor)
        for ref, tensor in zip(refs.refs, refs.tensors(), strict=True)
        if tensor is not None
        and ref.selected
        and not (nn.parameter.is_lazy(tensor) or tensor.is_nested)
    ]


def _looks_learned(entry: _Entry, moments: Moments, initial: _Initial) -> bool:
    name = entry.ref.name
    if name in initial or moments.min == moments.max:
        return False
    if len(entry.shape) > 1:
        return moments.size >= MIN_VALUES
    # Beside uniform weights a bias is random too. Other vectors begin constant.
    siblings = torch_internals.own_parameters(entry.ref.layer.module).values()
    if not any(weight is not None and weight.ndim > 1 for weight in siblings):
        return True
    beside = initial.get(join(owner(name), "weight"))
    return beside is not None and not beside[1].is_uniform


def _describe(
    where: str, names: list[str], initial: _Initial, trained: list[tuple[int, ...]]
) -> dict[str, Any]:
    first, how = initial[names[0]]
    width, *rest = initial[names[-1]][0].shape
    return {
        "where": where,
        "matrices": len(names),
        "layers": len(set(map(owner, names))),
        # A trained layer takes what its last layer gives. A convolution's output may be flattened.
        "may_feed": any(
            shape[1] == width or (len(rest) > 1 and shape[1] % width == 0) for shape in trained
        ),
        "first": names[0],
        "initializer": str(how),
        "is_embedding": isinstance(first.ref.layer.module, nn.Embedding),
        # A trained network that takes the same input, as a student or a predictor does.
        "has_peer": len(trained) > 1 and trained[0][1:] == first.shape[1:],
    }
