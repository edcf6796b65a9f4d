"""Replays an outbreak of NaN or Inf, and adds what that shows to what capture saw of it."""

import math
import re
from dataclasses import dataclass
from typing import Any

from torch import nn

from tensorvitals import torch_internals
from tensorvitals.capture.trees import tensors_in
from tensorvitals.debugging.tracing.library_code import first_custom_module
from tensorvitals.debugging.tracing.limits import LimitError
from tensorvitals.debugging.tracing.sandbox import NotIsolatedError
from tensorvitals.errors import ReplayError
from tensorvitals.incidents import experiments
from tensorvitals.incidents.operand_capture import CapturedOp, capture_op
from tensorvitals.incidents.rerun import INPUT, Outcome, Replay, Subject, rerun
from tensorvitals.incidents.scene import Forward, SavedOp, Scene
from tensorvitals.incidents.tracer import Birth
from tensorvitals.wording import code_at

Seen = dict[str, Any]  # the data of a `nonfinite` fact
Recorded = dict[tuple[str, int], float]  # the rms of each sound output, in execution order

# Ops that swallow a NaN or Inf by the way, and ops that show that someone expected one.
_SWALLOWS = re.compile(
    r"relu|threshold|hardtanh|m(ax|in)imum|f?max|max_pool|amax|[gl][te]$|sigm|tanh"
)
_EXPECTS = re.compile(r"nan_to_num|isnan|isinf|isfinite|is(pos|neg)inf|eq$|ne$")


@dataclass
class Diagnosis:
    seen: Seen
    op: SavedOp | None = None
    culprit_call: Forward | None = None  # the faulty module's own call


def investigate(subject: Subject, scene: Scene, seen: Seen, recorded: Recorded) -> Diagnosis:
    """Keep capture's finding, with a word on why, unless the replay is to be trusted."""
    if seen["phase"] == "input":
        return Diagnosis(seen | bad_samples(scene, seen))
    try:
        if scene.gap is not None:
            raise ReplayError(scene.gap)
        if (birth := _birth_in_blamed_micro_batch(subject, scene, seen)) is not None:
            return diagnose(subject, scene, seen, birth)
        outcome = rerun(subject, Replay(scene.forwards, _needs_backward(seen)))
    except ReplayError as error:
        # These can be replayed in another process.
        is_postponed = isinstance(error, NotIsolatedError | LimitError)
        return Diagnosis(seen | {"not_replayed": str(error), "postponed": is_postponed})
    birth = failure_in(outcome, seen)
    parted_at = _first_mismatch(outcome, recorded)
    if birth is not None and (parted_at is None or birth.site.layer == seen["where"]):
        return diagnose(subject, scene, seen, birth)
    if seen.get("outside") and birth is None:
        return Diagnosis(seen)
    if parted_at is not None:
        return Diagnosis(seen | {"parted_at": parted_at})
    # Custom code may read state that a replay cannot restore, such as a global generator.
    is_exact = first_custom_module(subject.model) is None and not _has_hooks(subject.model)
    return Diagnosis(seen | {"recurs": False, "is_exact": is_exact})


def failure_in(outcome: Outcome, seen: Seen) -> Birth | None:
    if seen["phase"] == "backward":
        return outcome.in_gradient
    if seen["harm"] is None:
        own = [birth for birth in outcome.in_any_layer if birth.site.layer == seen["where"]]
        return next(iter(own + outcome.in_any_layer), None)
    if seen["harm"] == "buffer":
        return outcome.in_buffer or outcome.in_output
    return outcome.in_output or outcome.in_gradient or outcome.in_buffer


def diagnose(subject: Subject, scene: Scene, seen: Seen, birth: Birth) -> Diagnosis:
    site, forward = birth.site, scene.forwards[birth.site.forward]
    seen = seen | {"outside": False, "recurs": True, "micro_batch": forward.micro_batch}
    if birth.held_by is not None:
        if not birth.held_by.startswith(INPUT):
            return Diagnosis(seen | {"bad_state": birth.held_by})
        found = {"phase": "input", "where": forward.layer, "slot": int(birth.held_by[len(INPUT) :])}
        return Diagnosis(seen | found | bad_samples(scene, seen | found))

    source = site.source or forward.call_site
    calls = [other for other in scene.forwards if other.micro_batch == forward.micro_batch]
    seen["call"] = calls.index(forward) if len(calls) > 1 else None
    if site.layer != seen["where"]:
        seen = {key: value for key, value in seen.items() if key != "bad_state"}
    if birth.in_backward:
        seen["phase"] = "backward"
    seen |= {"where": site.layer, "op": site.op, "source": source, "code": code_at(source)}
    seen["resurfaced"] = seen["phase"] == "backward" and not birth.in_backward
    if seen["harm"] is None and seen["phase"] == "forward":
        seen["on_purpose"] = _was_removed_on_purpose(birth)
    if seen.get("on_purpose"):
        return Diagnosis(seen)
    try:
        captured = capture_op(subject, scene, birth)
    except ReplayError:
        captured = CapturedOp()  # the op and its line are known all the same
    if captured.explanation is not None:
        seen["operands"] = captured.explanation
    seen |= _run_experiments(subject, scene, forward, captured.call, seen)
    return Diagnosis(seen, captured.op, captured.call)


def bad_samples(scene: Scene, seen: Seen) -> Seen:
    for forward in scene.forwards:
        tensors = tensors_in(forward.inputs)[seen["slot"] :]
        if forward.layer == seen["where"] and tensors:
            with torch_internals.unobserved():
                if samples := experiments.rows_not_finite(tensors[0], scene.batch_dim):
                    return _with_ids(forward, {"samples": samples})
    return {}


def _birth_in_blamed_micro_batch(subject: Subject, scene: Scene, seen: Seen) -> Birth | None:
    """Try the micro-batch that capture blames, which usually saves running all the others."""
    micro_batches = {forward.micro_batch for forward in scene.forwards}
    if len(micro_batches) == 1 or seen["micro_batch"] not in micro_batches:
        return None
    replay = Replay(scene.forwards, _needs_backward(seen), seen["micro_batch"])
    birth = failure_in(rerun(subject, replay), seen)
    return birth if birth is not None and birth.site.layer == seen["where"] else None


def _has_hooks(model: nn.Module) -> bool:
    """Return whether the user has hooks, which a replay leaves out, on any module or weight."""
    return any(
        not getattr(hook, "__module__", "").startswith("tensorvitals.")
        for hook in torch_internals.hooks_of(model)
    )


def _needs_backward(seen: Seen) -> bool:
    return bool(seen["phase"] == "backward" or seen["harm"] == "gradient")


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
    subject: Subject, scene: Scene, forward: Forward, module_call: Forward | None, seen: Seen
) -> Seen:
    def trial(replay: Replay) -> bool:
        return failure_in(rerun(subject, replay), seen) is not None

    tensors = (*subject.model.parameters(), *tensors_in(forward.inputs))
    has_16_bits = any(t.is_floating_point() and t.element_size() < 4 for t in tensors)
    trials = experiments.Experiments(subject.sandbox, trial, scene, forward, _needs_backward(seen))
    return _with_ids(forward, trials.run(module_call, has_16_bits))


def _with_ids(forward: Forward, found: Seen) -> Seen:
    ids, samples = forward.sample_ids or [], found.get("samples", [])
    if samples and samples[-1] < len(ids):
        return found | {"sample_ids": [ids[sample] for sample in samples]}
    return found
