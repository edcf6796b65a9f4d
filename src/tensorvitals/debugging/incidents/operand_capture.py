"""Replays a step up to its faulty op, to get that op's operands and its module's own call."""

import contextlib
import traceback
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from tensorvitals import torch_internals
from tensorvitals.core.errors import ReplayError
from tensorvitals.debugging.incidents.nonfinite_tracer import OpOrigin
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
class _Encoded:
    """A `CapturedOp` as plain data, since the user's objects cannot leave the sandbox."""

    explanation: OperandExplanation | None = None
    parts: dict[str, Any] = field(default_factory=dict)
    tensors: dict[str, Tensor] = field(default_factory=dict)


class _OpReachedError(ReplayError):
    """Ends the replay at the faulty op."""

    pass


def capture_op(target: ModelWithWeights, snapshot: StepSnapshot, origin: OpOrigin) -> CapturedOp:
    """Replay the step, and stop just before the faulty op, which may overwrite its operands."""
    micro_batch = snapshot.forwards[origin.site.forward].micro_batch
    replay = Replay(snapshot.forwards, origin.in_backward, micro_batch)
    encoded = run_sandboxed(
        target, replay, lambda replay, isolation: _run_to_op(target, origin, replay, isolation)
    )
    captured = CapturedOp(encoded.explanation)
    for name, kind in (("op", SavedOp), ("call", ForwardCall)):
        with contextlib.suppress(KeyError, ReplayError):  # it was too large, or holds an object
            setattr(captured, name, kind(**from_json(encoded.parts[name], encoded.tensors)))
    return captured


def _run_to_op(
    target: ModelWithWeights, origin: OpOrigin, replay: Replay, isolation: Isolation
) -> _Encoded:
    encoded = _Encoded()

    def keep(name: str, value: SavedOp | ForwardCall) -> None:
        def store(tensor: Tensor) -> str:
            key = f"{name}/{len(encoded.tensors)}"
            encoded.tensors[key] = tensor.detach().clone()
            return key

        # The module may be called many times, and only its last call is wanted.
        encoded.parts.pop(name, None)
        encoded.tensors = {k: t for k, t in encoded.tensors.items() if not k.startswith(name)}
        if isolation.memory.fits(_COPIES * total_bytes(value)):
            encoded.parts[name] = to_json(vars(value), store)

    def at_op(op: Any, args: Any, kwargs: Any, frame: object) -> None:
        with torch_internals.unobserved():
            operands = named_operands(op, args, kwargs)
            # `explain` makes masks and copies of the operands, one at a time.
            sizes = [t.numel() * t.element_size() for t in tensor_leaves(operands)]
            isolation.memory.require(max(sizes, default=0))
            encoded.explanation = explain(origin.site.op, operands, origin.in_backward)
            keep("op", SavedOp(str(op), args, kwargs, origin.in_backward))
        raise _OpReachedError

    def at_call(call: ForwardCall) -> None:
        if call.layer == origin.site.layer and encoded.explanation is None:
            keep("call", call)

    try:
        trace(target, replay, isolation, (origin.site.index, at_op), at_call)
    except _OpReachedError as error:
        traceback.clear_frames(error.__traceback__)
    return encoded
