"""Replays a step that had NaN or Inf, and adds the op, line and samples to the captured event."""

import dataclasses
import math
import re
from dataclasses import dataclass

from torch import nn

from tensorvitals import torch_internals
from tensorvitals.capture.nonfinite.event import nonfinite_counts
from tensorvitals.core.errors import ReplayError
from tensorvitals.core.nonfinite_event import NonFiniteEvent
from tensorvitals.core.utils.formatting import code_at
from tensorvitals.debugging.incidents import ablations
from tensorvitals.debugging.incidents.gathered_calls import GatheredCall
from tensorvitals.debugging.incidents.nonfinite_tracer import OpOrigin
from tensorvitals.debugging.incidents.operand_capture import CapturedOp, capture_op
from tensorvitals.debugging.incidents.operands import OperandExplanation
from tensorvitals.debugging.incidents.replay_step import (
    ModelWithWeights,
    Replay,
    ReplayOutcome,
    rerun,
)
from tensorvitals.debugging.tracing.library_code import first_custom_module
from tensorvitals.debugging.tracing.limits import ResourceLimitError
from tensorvitals.debugging.tracing.op_tracer import CollectiveError
from tensorvitals.debugging.tracing.sandbox import NotIsolatedError
from tensorvitals.debugging.tracing.snapshot import (
    ForwardCall,
    GatheredWeights,
    SavedOp,
    StepSnapshot,
)
from tensorvitals.stats.nonfinite import nonfinite_flags
from tensorvitals.torch_internals.pytree import tensor_leaves

Recorded = dict[tuple[str, int], float]  # the rms of each finite output, in execution order

# Ops that remove a NaN or Inf as a side effect, and ops that show that the code expected one.
_SWALLOWS = re.compile(
    r"relu|threshold|hardtanh|m(ax|in)imum|f?max|max_pool|amax|[gl][te]$|sigm|tanh"
)
_EXPECTS = re.compile(r"nan_to_num|isnan|isinf|isfinite|is(pos|neg)inf|eq$|ne$")
_NO_GRADIENT = (
    "the gradient of the model's output takes more than hold_bytes, and could not be computed again"
)


@dataclass
class Diagnosis:
    """An event with what the replay found, and the faulty op with its operands."""

    event: NonFiniteEvent
    op: SavedOp | None = None
    module_call: ForwardCall | None = None  # the faulty module's own call
    began_earlier: bool = False  # in the previous step's update
    alone: tuple[StepSnapshot, GatheredWeights] | None = None  # if one module was replayed alone


def investigate(
    target: ModelWithWeights, snapshot: StepSnapshot, event: NonFiniteEvent, recorded: Recorded
) -> Diagnosis:
    """Replay the step, and diagnose the event if the replay reproduces it.

    Otherwise the event keeps what was captured during training, and records why the replay failed
    or cannot be trusted. `recorded` is compared with the replay's outputs to detect divergence.
    """
    if event.phase == "input":
        return Diagnosis(with_nonfinite_samples(event, snapshot))
    try:
        if snapshot.gap is not None:
            raise ReplayError(snapshot.gap)
        if (origin := _origin_in_event_micro_batch(target, snapshot, event)) is not None:
            return diagnose(target, snapshot, event, origin)
        outcome = rerun(target, Replay(snapshot.forwards, needs_backward(event)))
    except ReplayError as error:
        return Diagnosis(
            event.replace(
                not_replayed=str(error),
                postponed=isinstance(error, NotIsolatedError | ResourceLimitError),
                collective_in=error.args[0] if isinstance(error, CollectiveError) else None,
            )
        )
    origin = failure_in(outcome, event)
    mismatch_at = _first_mismatch(outcome, recorded)
    if origin is not None and (mismatch_at is None or origin.site.layer == event.where):
        return diagnose(target, snapshot, event, origin)
    gradients = [g for forward in _calls_of(snapshot, event) for g in forward.gradients.values()]
    if origin is None and event.phase == "backward":
        if event.in_loss and any(g is not None and nonfinite_flags(g) for g in gradients):
            return Diagnosis(event.replace(layers_unrecorded=False))
        if gradients and all(gradient is None for gradient in gradients):
            return Diagnosis(event.replace(not_replayed=_NO_GRADIENT))
    if event.in_loss and origin is None:
        # Without the layers' statistics, nothing shows that the replay ran as the step did.
        return Diagnosis(event.replace(reproduced=False) if event.layers_unrecorded else event)
    if mismatch_at is not None:
        return Diagnosis(event.replace(mismatch_at=mismatch_at))
    # Custom code may read state that a replay cannot restore, such as a global generator.
    is_exact = first_custom_module(target.model) is None and not _has_hooks(target.model)
    return Diagnosis(event.replace(reproduced=False, is_exact=is_exact))


def investigate_alone(
    target: ModelWithWeights, snapshot: StepSnapshot, event: NonFiniteEvent, call: GatheredCall
) -> Diagnosis | None:
    """Replay one module's call, and return the diagnosis if that finds an op."""
    if (alone := call.as_snapshot(snapshot)) is None:
        return None
    diagnosis = investigate(dataclasses.replace(target, weights=call.weights), alone, event, {})
    if diagnosis.event.op is None:
        return None
    # The module's rows are the model's samples only if it is called once, on the whole batch.
    calls = [*_calls_of(snapshot, diagnosis.event), *alone.forwards]
    sizes = {ablations.batch_size(forward, snapshot.batch_dim) for forward in calls}
    if len(calls) > 2 or len(sizes) > 1:
        diagnosis.event = diagnosis.event.replace(samples=None, sample_ids=None)
    diagnosis.alone = alone, call.weights
    return diagnosis


def failure_in(outcome: ReplayOutcome, event: NonFiniteEvent) -> OpOrigin | None:
    """Return the origin in a replay that corresponds to the captured event, if there is one."""
    if event.phase == "backward":
        return outcome.in_gradient
    if event.reached is None:
        own = [origin for origin in outcome.in_any_layer if origin.site.layer == event.where]
        return next(iter(own + outcome.in_any_layer), None)
    if event.reached == "buffer":
        return outcome.in_buffer or outcome.in_output
    return outcome.in_output or outcome.in_gradient or outcome.in_buffer


def diagnose(
    target: ModelWithWeights, snapshot: StepSnapshot, event: NonFiniteEvent, origin: OpOrigin
) -> Diagnosis:
    """Add the op and line of `origin` to the event, explain its operands, and run ablations."""
    site = origin.site
    forward = snapshot.forwards[origin.site.forward]
    event = event.replace(in_loss=False, reproduced=True, micro_batch=forward.micro_batch)
    if isinstance(origin.held_by, int):
        return Diagnosis(_in_input(event, snapshot, forward, origin.held_by))
    if event.layers_unrecorded:
        event = event.replace(
            phase="forward" if origin.is_in_output else event.phase,
            flags=origin.last_flags or origin.flags,
            layers_unrecorded=False,
        )
    if origin.held_by is not None:
        return Diagnosis(event.replace(nonfinite_state=origin.held_by))

    event = with_lines(event, site.source or forward.call_site, site.library_source)
    calls = [other for other in snapshot.forwards if other.micro_batch == forward.micro_batch]
    event = event.replace(
        phase="backward" if origin.in_backward else event.phase,
        where=site.layer,
        nonfinite_state=event.nonfinite_state if site.layer == event.where else None,
        op=site.op,
        call=calls.index(forward) if len(calls) > 1 else None,
        resurfaced=event.phase == "backward" and not origin.in_backward,
    )
    if event.reached is None and event.phase == "forward":
        event = event.replace(on_purpose=_was_removed_on_purpose(origin))
    if event.on_purpose:
        return Diagnosis(event)
    try:
        backward = origin.in_backward or event.resurfaced
        captured = capture_op(target, snapshot, origin, backward)
    except ReplayError:
        captured = CapturedOp()  # the op and its line are still known
    if captured.explanation is not None:
        event = with_explanation(event, captured.explanation)
    event = _run_experiments(target, snapshot, forward, captured.call, event)
    return Diagnosis(event, captured.op, captured.call)


def with_suspect_input(event: NonFiniteEvent, snapshot: StepSnapshot) -> NonFiniteEvent:
    """Attribute a loss that was not finite to the model's first input, if that was not either."""
    for forward in _calls_of(snapshot, event) if event.phase == "forward" else ():
        for tensor in tensor_leaves(forward.inputs)[:1]:
            if (counts := nonfinite_counts(tensor)) and not counts.is_mask:
                return _in_input(event, snapshot, forward, 0)
    return event


def fails_on_previous_batch(target: ModelWithWeights, snapshot: StepSnapshot, weight: str) -> bool:
    """Return whether a non-finite weight also reaches the output of the previous step's call."""
    try:
        origin = rerun(target, Replay(snapshot.previous[-1:], backward=False)).in_output
    except ReplayError:
        return False
    return origin is not None and origin.held_by == weight


def with_lines(event: NonFiniteEvent, user: str | None, library: str | None) -> NonFiniteEvent:
    """Add the user's line, and the library's as a detail. That replaces a missing one."""
    source = user or library
    detail = library if user else None
    return event.replace(
        source=source, code=code_at(source), library_source=detail, library_code=code_at(detail)
    )


def with_explanation(event: NonFiniteEvent, explanation: OperandExplanation) -> NonFiniteEvent:
    return event.replace(
        explanation=explanation.text, has_nonfinite_operand=explanation.has_nonfinite_operand
    )


def with_nonfinite_samples(event: NonFiniteEvent, snapshot: StepSnapshot) -> NonFiniteEvent:
    """Add the samples that were already non-finite in the model's input."""
    for forward in snapshot.forwards:
        tensors = tensor_leaves(forward.inputs)[int(event.input_slot or 0) :]
        if forward.layer == event.where and tensors:
            with torch_internals.unobserved():
                if samples := ablations.nonfinite_rows(tensors[0], snapshot.batch_dim):
                    return with_sample_ids(event.replace(samples=samples), forward)
    return event


def _in_input(
    event: NonFiniteEvent, snapshot: StepSnapshot, forward: ForwardCall, slot: int
) -> NonFiniteEvent:
    event = event.replace(phase="input", where=forward.layer, input_slot=slot, in_loss=False)
    if event.layers_unrecorded and (
        counts := nonfinite_counts(tensor_leaves(forward.inputs)[slot])
    ):
        event = event.replace(flags=counts.flags, count=counts.bad, size=counts.size)
    return with_nonfinite_samples(event.replace(layers_unrecorded=False), snapshot)


def _calls_of(snapshot: StepSnapshot, event: NonFiniteEvent) -> list[ForwardCall]:
    return [forward for forward in snapshot.forwards if forward.micro_batch == event.micro_batch]


def _origin_in_event_micro_batch(
    target: ModelWithWeights, snapshot: StepSnapshot, event: NonFiniteEvent
) -> OpOrigin | None:
    """Replay only the event's micro-batch, which usually finds the origin."""
    micro_batches = {forward.micro_batch for forward in snapshot.forwards}
    if len(micro_batches) == 1 or event.micro_batch not in micro_batches:
        return None
    replay = Replay(snapshot.forwards, needs_backward(event), event.micro_batch)
    origin = failure_in(rerun(target, replay), event)
    if origin is not None and (event.layers_unrecorded or origin.site.layer == event.where):
        return origin
    return None


def _has_hooks(model: nn.Module) -> bool:
    """Return whether the user has hooks, which a replay leaves out, on any module or weight."""
    return any(
        not getattr(hook, "__module__", "").startswith("tensorvitals.")
        for hook in torch_internals.hooks_of(model)
    )


def needs_backward(event: NonFiniteEvent) -> bool:
    return bool(event.phase == "backward" or event.reached == "gradient")


def _first_mismatch(outcome: ReplayOutcome, recorded: Recorded) -> str | None:
    """Return the first module whose output in the replay differs from the recorded one.

    It compares the rms and not the bits, since some kernels vary in the last digits.
    """
    for key, rms in recorded.items():
        size = outcome.outputs.get(key)
        if size is None or not size.finite or size.has_nonfinite:
            continue
        if not math.isclose(size.rms, rms, rel_tol=1e-3):
            return key[0] or "the model's output"
    return None


def _was_removed_on_purpose(origin: OpOrigin) -> bool | None:
    if not origin.removed_by:
        return None
    if any(map(_EXPECTS.match, origin.removed_by)):
        return True
    return not any(map(_SWALLOWS.match, origin.removed_by))


def _run_experiments(
    target: ModelWithWeights,
    snapshot: StepSnapshot,
    forward: ForwardCall,
    module_call: ForwardCall | None,
    event: NonFiniteEvent,
) -> NonFiniteEvent:
    def trial(replay: Replay) -> bool:
        return failure_in(rerun(target, replay), event) is not None

    tensors = (*target.model.parameters(), *tensor_leaves(forward.inputs))
    has_16_bits = any(t.is_floating_point() and t.element_size() < 4 for t in tensors)
    trials = ablations.Ablations(target.sandbox, trial, snapshot, forward, needs_backward(event))
    return with_sample_ids(event.replace(**vars(trials.run(module_call, has_16_bits))), forward)


def with_sample_ids(event: NonFiniteEvent, forward: ForwardCall) -> NonFiniteEvent:
    ids = forward.sample_ids or []
    if event.samples and event.samples[-1] < len(ids):
        return event.replace(sample_ids=[ids[sample] for sample in event.samples])
    return event
