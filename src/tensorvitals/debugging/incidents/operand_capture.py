"""Replays a step up to its faulty op, to get that op's operands and its module's own call."""

import contextlib
import functools
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from tensorvitals import torch_internals
from tensorvitals.core.errors import ReplayError
from tensorvitals.debugging.incidents.nonfinite_tracer import OpOrigin, OpSite
from tensorvitals.debugging.incidents.operands import OperandExplanation, explain
from tensorvitals.debugging.incidents.replay_step import (
    ModelWithWeights,
    Replay,
    run_sandboxed,
    trace,
)
from tensorvitals.debugging.tracing.op_tracer import named_operands
from tensorvitals.debugging.tracing.sandbox import Isolation
from tensorvitals.debugging.tracing.serialization import from_json, to_json
from tensorvitals.debugging.tracing.snapshot import ForwardCall, SavedOp, StepSnapshot
from tensorvitals.torch_internals.pytree import tensor_leaves, total_bytes

# The sandbox's copy, the training process's, and room for the experiments that follow.
_COPIES = 3


@dataclass
class CapturedOp:
    """What was wrong with the op's operands. `op` and `call` are None if they could not be kept."""

    explanation: OperandExplanation | None = None
    op: SavedOp | None = None
    call: ForwardCall | None = None


@dataclass
class EncodedOp:
    """A `CapturedOp` as plain data, since the user's objects cannot leave the sandbox."""

    explanation: OperandExplanation | None = None
    parts: dict[str, Any] = field(default_factory=dict)
    tensors: dict[str, Tensor] = field(default_factory=dict)


class _OpReachedError(ReplayError):
    """Ends the replay at the faulty op."""

    pass


class OpCapture:
    """Keeps the operands of the faulty op just before it runs, since it may overwrite them.

    The experiment ends there, unless `wants_gradients` has it go on to the gradients of the
    outputs of the op's module.
    """

    def __init__(
        self, site: OpSite, in_backward: bool, isolation: Isolation, wants_gradients: bool = False
    ) -> None:
        self._wants_gradients = wants_gradients
        self._is_in_faulty_call = False
        self._site = site
        self._in_backward = in_backward
        self._memory = isolation.memory
        self._encoded = EncodedOp()

    def run(self, experiment: Callable[[tuple[int, Callable[..., None]]], object]) -> EncodedOp:
        """Call `experiment` with the `stop` of its tracer, and return what was found there."""
        try:
            experiment((self._site.index, self._at_op))
        except _OpReachedError as error:
            traceback.clear_frames(error.__traceback__)
        return self._encoded

    def call_begins(self, call: ForwardCall) -> None:
        if call.layer == self._site.layer and self._encoded.explanation is None:
            self._keep("call", vars(call))

    def call_ends(self, layer: str, output: Any) -> None:
        if self._is_in_faulty_call and layer == self._site.layer:
            self._is_in_faulty_call = False
            for slot, tensor in enumerate(tensor_leaves(output)):
                if tensor.grad_fn is not None:
                    tensor.register_hook(functools.partial(self._keep_gradient, slot))

    def _keep_gradient(self, slot: int, gradient: Tensor | None) -> None:
        if gradient is not None:
            with torch_internals.unobserved():
                self._keep(f"gradient {slot}", {slot: gradient})

    def _at_op(self, op: Any, args: Any, kwargs: Any, frame: object) -> None:
        with torch_internals.unobserved():
            operands = named_operands(op, args, kwargs)
            # `explain` makes masks and copies of the operands, one at a time.
            sizes = [t.numel() * t.element_size() for t in tensor_leaves(operands)]
            self._memory.require(max(sizes, default=0))
            self._encoded.explanation = explain(self._site.op, operands, self._in_backward)
            self._keep("op", vars(SavedOp(str(op), args, kwargs, self._in_backward)))
        self._is_in_faulty_call = True
        if not (self._wants_gradients and "call" in self._encoded.parts):
            raise _OpReachedError

    def _keep(self, name: str, fields: dict[Any, Any]) -> None:
        encoded = self._encoded

        def store(tensor: Tensor) -> str:
            key = f"{name}/{len(encoded.tensors)}"
            encoded.tensors[key] = tensor.detach().clone()
            return key

        # The module may be called many times, and only its last call is wanted.
        encoded.parts.pop(name, None)
        encoded.tensors = {k: t for k, t in encoded.tensors.items() if not k.startswith(f"{name}/")}
        if self._memory.fits(_COPIES * total_bytes(fields)):
            encoded.parts[name] = to_json(fields, store)


def capture_op(
    target: ModelWithWeights, snapshot: StepSnapshot, origin: OpOrigin, backward: bool
) -> CapturedOp:
    """Replay the step up to the faulty op, and with `backward` on to its module's gradients."""

    def run_to_op(replay: Replay, isolation: Isolation) -> EncodedOp:
        capture = OpCapture(origin.site, origin.in_backward, isolation, backward)
        return capture.run(lambda stop: trace(target, replay, isolation, stop, capture))

    micro_batch = snapshot.forwards[origin.site.forward].micro_batch
    replay = Replay(snapshot.forwards, backward, micro_batch)
    return decode(run_sandboxed(target, replay, run_to_op))


def decode(encoded: EncodedOp) -> CapturedOp:
    captured = CapturedOp(encoded.explanation)
    for name, kind in (("op", SavedOp), ("call", ForwardCall)):
        with contextlib.suppress(KeyError, ReplayError):  # it was too large, or holds an object
            setattr(captured, name, kind(**from_json(encoded.parts[name], encoded.tensors)))
    gradients = [data for name, data in encoded.parts.items() if name.startswith("gradient")]
    if captured.call is not None and gradients:
        captured.call.gradients = {}
        for data in gradients:
            captured.call.gradients |= from_json(data, encoded.tensors)
    return captured
