"""Replays an outbreak of NaN or Inf, and adds what that shows to what capture saw of it."""

import math
import re
from dataclasses import dataclass

from torch import nn

from tensorvitals import torch_internals
from tensorvitals.core.errors import ReplayError
from tensorvitals.core.nonfinite_event import NonFiniteEvent
from tensorvitals.core.utils.formatting import code_at
from tensorvitals.debugging.incidents import ablations
from tensorvitals.debugging.incidents.nonfinite_tracer import Birth, CollectiveError
from tensorvitals.debugging.incidents.operand_capture import CapturedOp, capture_op
from tensorvitals.debugging.incidents.operands import Explanation
from tensorvitals.debugging.incidents.replay_step import Outcome, Replay, Subject, rerun
from tensorvitals.debugging.tracing.library_code import first_custom_module
from tensorvitals.debugging.tracing.limits import LimitError
from tensorvitals.debugging.tracing.sandbox import NotIsolatedError
from tensorvitals.debugging.tracing.snapshot import Forward, SavedOp, Scene
from tensorvitals.torch_internals.pytree import tensors_in

Recorded = dict[tuple[str, int], float]  # the rms of each sound output, in execution order

# Ops that swallow a NaN or Inf by the way, and ops that show that someone expected one.
_SWALLOWS = re.compile(
    r"relu|threshold|hardtanh|m(ax|in)imum|f?max|max_pool|amax|[gl][te]$|sigm|tanh"
)
_EXPECTS = re.compile(r"nan_to_num|isnan|isinf|isfinite|is(pos|neg)inf|eq$|ne$")


@dataclass
class Diagnosis:
    event: NonFiniteEvent
    op: SavedOp | None = None
    culprit_call: Forward | None = None  # the faulty module's own call


def investigate(
    subject: Subject, scene: Scene, event: NonFiniteEvent, recorded: Recorded
) -> Diagnosis:
    """Keep capture's finding, with a word on why, unless the replay is to be trusted."""
    if event.phase == "input":
        return Diagnosis(with_nonfinite_samples(event, scene))
    try:
        if scene.gap is not None:
            raise ReplayError(scene.gap)
        if (birth := _birth_in_blamed_micro_batch(subject, scene, event)) is not None:
            return diagnose(subject, scene, event, birth)
        outcome = rerun(subject, Replay(scene.forwards, _needs_backward(event)))
    except ReplayError as error:
        return Diagnosis(
            event.replace(
                not_replayed=str(error),
                postponed=isinstance(error, NotIsolatedError | LimitError),
                collective_in=error.args[0] if isinstance(error, CollectiveError) else None,
            )
        )
    birth = failure_in(outcome, event)
    mismatch_at = _first_mismatch(outcome, recorded)
    if birth is not None and (mismatch_at is None or birth.site.layer == event.where):
        return diagnose(subject, scene, event, birth)
    if event.in_loss and birth is None:
        return Diagnosis(event)
    if mismatch_at is not None:
        return Diagnosis(event.replace(mismatch_at=mismatch_at))
    # Custom code may read state that a replay cannot restore, such as a global generator.
    is_exact = first_custom_module(subject.model) is None and not _has_hooks(subject.model)
    return Diagnosis(event.replace(reproduced=False, is_exact=is_exact))


def failure_in(outcome: Outcome, event: NonFiniteEvent) -> Birth | None:
    if event.phase == "backward":
        return outcome.in_gradient
    if event.reached is None:
        own = [birth for birth in outcome.in_any_layer if birth.site.layer == event.where]
        return next(iter(own + outcome.in_any_layer), None)
    if event.reached == "buffer":
        return outcome.in_buffer or outcome.in_output
    return outcome.in_output or outcome.in_gradient or outcome.in_buffer


def diagnose(subject: Subject, scene: Scene, event: NonFiniteEvent, birth: Birth) -> Diagnosis:
    site, forward = birth.site, scene.forwards[birth.site.forward]
    event = event.replace(in_loss=False, reproduced=True, micro_batch=forward.micro_batch)
    if isinstance(birth.held_by, str):
        return Diagnosis(event.replace(nonfinite_state=birth.held_by))
    if birth.held_by is not None:
        event = event.replace(phase="input", where=forward.layer, input_slot=birth.held_by)
        return Diagnosis(with_nonfinite_samples(event, scene))

    source = site.source or forward.call_site
    calls = [other for other in scene.forwards if other.micro_batch == forward.micro_batch]
    event = event.replace(
        phase="backward" if birth.in_backward else event.phase,
        where=site.layer,
        nonfinite_state=event.nonfinite_state if site.layer == event.where else None,
        op=site.op,
        source=source,
        code=code_at(source),
        call=calls.index(forward) if len(calls) > 1 else None,
        resurfaced=event.phase == "backward" and not birth.in_backward,
    )
    if event.reached is None and event.phase == "forward":
        event = event.replace(on_purpose=_was_removed_on_purpose(birth))
    if event.on_purpose:
        return Diagnosis(event)
    try:
        captured = capture_op(subject, scene, birth)
    except ReplayError:
        captured = CapturedOp()  # the op and its line are known all the same
    if captured.explanation is not None:
        event = with_explanation(event, captured.explanation)
    event = _run_experiments(subject, scene, forward, captured.call, event)
    return Diagnosis(event, captured.op, captured.call)


def with_explanation(event: NonFiniteEvent, explanation: Explanation) -> NonFiniteEvent:
    return event.replace(
        explanation=explanation.text, has_nonfinite_operand=explanation.has_nonfinite_operand
    )


def with_nonfinite_samples(event: NonFiniteEvent, scene: Scene) -> NonFiniteEvent:
    """Add the samples that were already non-finite in the model's input."""
    for forward in scene.forwards:
        tensors = tensors_in(forward.inputs)[int(event.input_slot or 0) :]
        if forward.layer == event.where and tensors:
            with torch_internals.unobserved():
                if samples := ablations.rows_not_finite(tensors[0], scene.batch_dim):
                    return _with_ids(event.replace(samples=samples), forward)
    return event


def _birth_in_blamed_micro_batch(
    subject: Subject, scene: Scene, event: NonFiniteEvent
) -> Birth | None:
    """Try the micro-batch that capture blames, which usually saves running all the others."""
    micro_batches = {forward.micro_batch for forward in scene.forwards}
    if len(micro_batches) == 1 or event.micro_batch not in micro_batches:
        return None
    replay = Replay(scene.forwards, _needs_backward(event), event.micro_batch)
    birth = failure_in(rerun(subject, replay), event)
    return birth if birth is not None and birth.site.layer == event.where else None


def _has_hooks(model: nn.Module) -> bool:
    """Return whether the user has hooks, which a replay leaves out, on any module or weight."""
    return any(
        not getattr(hook, "__module__", "").startswith("tensorvitals.")
        for hook in torch_internals.hooks_of(model)
    )


def _needs_backward(event: NonFiniteEvent) -> bool:
    return bool(event.phase == "backward" or event.reached == "gradient")


def _first_mismatch(outcome: Outcome, recorded: Recorded) -> str | None:
    """By size and not by bits, since some kernels differ from run to run in the last digits."""
    for key, rms in recorded.items():
        size = outcome.outputs.get(key)
        if size is None or not size.finite or size.has_nonfinite:
            continue
        if not math.isclose(size.rms, rms, rel_tol=1e-3):
            return key[0] or "the model's output"
    return None


def _was_removed_on_purpose(birth: Birth) -> bool | None:
    if not birth.removed_by:
        return None
    if any(map(_EXPECTS.match, birth.removed_by)):
        return True
    return not any(map(_SWALLOWS.match, birth.removed_by))


def _run_experiments(
    subject: Subject,
    scene: Scene,
    forward: Forward,
    module_call: Forward | None,
    event: NonFiniteEvent,
) -> NonFiniteEvent:
    def trial(replay: Replay) -> bool:
        return failure_in(rerun(subject, replay), event) is not None

    tensors = (*subject.model.parameters(), *tensors_in(forward.inputs))
    has_16_bits = any(t.is_floating_point() and t.element_size() < 4 for t in tensors)
    trials = ablations.Experiments(subject.sandbox, trial, scene, forward, _needs_backward(event))
    return _with_ids(event.replace(**vars(trials.run(module_call, has_16_bits))), forward)


def _with_ids(event: NonFiniteEvent, forward: Forward) -> NonFiniteEvent:
    ids = forward.sample_ids or []
    if event.samples and event.samples[-1] < len(ids):
        return event.replace(sample_ids=[ids[sample] for sample in event.samples])
    return event
