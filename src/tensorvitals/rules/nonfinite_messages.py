"""Builds the message and the advice of a NaN or Inf finding."""

from pathlib import PurePath
from typing import Any

from tensorvitals.core.nonfinite_event import NonFiniteEvent
from tensorvitals.core.records import NAN, NEGATIVE_INF

_MAX_LISTED = 8
_FIXES = {
    ("softmax", "log_softmax"): "leave every row a key to attend to (itself, say), or mask with "
    "torch.finfo(dtype).min in place of -inf.",
    ("log", "log2", "log10", "log1p"): "add a small epsilon inside the log, or use log_softmax.",
    ("div", "rsqrt", "reciprocal", "remainder", "fmod"): "keep the divisor away from zero with an "
    "epsilon or clamp_min.",
    ("std", "var"): "pass correction=0, or drop a last batch of one sample with drop_last=True.",
    ("sqrt", "pow", "atan2"): "keep its operand above zero, with an epsilon or clamp_min.",
    ("acos", "asin", "atanh", "logit"): "clamp its operand to just inside its domain.",
    ("exp", "expm1"): "clamp its operand, or work with logarithms.",
    ("nll_loss", "nll_loss2d", "mean"): "drop batches with nothing to average over, or divide "
    "the sum by max(count, 1).",
}
_BY_PHASE = {
    "input": "check those samples and their preprocessing; drop or impute the bad values.",
    "forward": "look there for a division by zero, a log or root at or below zero, a softmax row "
    "with every key masked, or a float16 overflow.",
    "backward": "look there for sqrt, pow, acos or norm at the edge of its domain, or for a "
    "torch.where whose unused branch is not finite.",
    "optimizer": "keep the weights in float32 and use autocast, or raise the optimizer's eps; "
    "also check the learning rate and any code that edits gradients or weights.",
    None: "watch with every=1 and all signals, to find its origin.",
}


def message(step: int, event: NonFiniteEvent) -> str:
    what = "NaN" if event.flags & NAN else "-Inf" if event.flags == NEGATIVE_INF else "Inf"
    if event.reached == "scale":
        headline = f"The loss scale collapsed at step {step}, and steps are being skipped"
        lines = [
            f"It fell from {event.peak_scale:g} to {event.scale:g}: no scale gives finite "
            "gradients."
        ]
        if event.count is not None:
            lines += [f"They are {_origin(event)}.", *_at_fault(event)]
        return "\n".join([headline, *lines])
    if event.count is None:
        return f"{what} at step {step}, in the logged {event.metric}"
    if event.claim == "received":
        return f"{what} at step {step} came from another rank, {event.arrival}"
    lines = [f"{what} at step {step}, {_origin(event)}", *_at_fault(event)]
    if event.claim == "unsure":
        lines[1:] = ["Values from other ranks come in there, so it may have begun on one of them."]
    lines += [_consequence(event), _cause(event), _skipped(event), _replay_problem(event)]
    return "\n".join(filter(None, lines))


def names_rank(event: NonFiniteEvent) -> bool:
    """Return whether the headline of `message` names this rank, or blames another."""
    if event.reached == "scale" or event.count is None:
        return False
    return event.claim == "received" or (event.rank is not None and event.phase is not None)


def advice(event: NonFiniteEvent) -> str:
    if event.count is None and event.reached == "metric":
        return "check the data and the learning rate at this step, and how this value is computed."
    if event.claim in ("received", "unsure"):
        return "`tensorvitals report` names the rank that produced it, if every rank is watched."
    if _is_from_no_labels(event):
        return (
            "drop the samples that have no label, as when truncation leaves only the prompt or the "
            "response template is not found; or divide the summed loss by max(count, 1)."
        )
    if event.layers_unrecorded or event.layers_compiled:
        where = "record every step and layer: every=1, and inside_compiled=True."
        if event.postponed:
            return f"to see where, replay the saved step, or {where}"
        return f"to see where, {where}"
    if event.nonfinite_state:
        return "check how it was initialised or loaded, and go back to a finite checkpoint."
    if event.reached == "buffer":
        return "keep normalisation layers in float32, and look for outliers in this batch."
    if event.reproduced is False and event.phase != "backward":
        if event.is_exact:
            return "try torch.use_deterministic_algorithms(True), and another device."
        return "check your hooks, and anything random or global that the forward reads."
    if event.resurfaced:
        return "keep the unused branch finite too: clamp or mask its operand before the op."
    for ops, fix in _FIXES.items():
        if event.op in ops and not event.has_nonfinite_operand:
            return fix
    if event.passes_in == "float32":
        return "run that op in float32 or bfloat16, or scale its operands down before it."
    if event.phase == "forward" and event.in_loss:
        return "check the targets, and the loss for a log, a division or a mean over nothing."
    if event.previous_passes is False:
        return "go back to an earlier checkpoint, and see in the report what grew before this step."
    return "keep that op's operands in range." if event.op is not None else _BY_PHASE[event.phase]


def list_samples(
    samples: list[int], ids: list[Any] | None, micro_batch: int | None, call: int | None = None
) -> str:
    text = f"sample{'s' if len(samples) > 1 else ''} {_listed(samples)}"
    text += f" of micro-batch {micro_batch}" if micro_batch else " of this batch"
    if call is not None:
        text += f", in call {call} of the model"
    return text + (f" ({_listed(ids)})" if ids else "")


def _samples(event: NonFiniteEvent) -> str:
    text = list_samples(event.samples or [], event.sample_ids, event.micro_batch, event.call)
    return text + (", and perhaps others" if event.may_be_more else "")


def _listed(items: list[Any]) -> str:
    more = f" and {len(items) - _MAX_LISTED} more" if len(items) > _MAX_LISTED else ""
    return ", ".join(map(str, items[:_MAX_LISTED])) + more


def _origin(event: NonFiniteEvent) -> str:
    where = event.where
    phase = event.phase
    stage = "a forward without gradients" if event.mode == "eval" else str(phase)
    if event.rank is not None:
        stage = f"{stage}, rank {event.rank}"
    if phase is None:
        return f"found in {where}"
    if event.claim == "unsure":
        place = "the loss" if event.in_loss else event.seen_in or "the model"
        return f"first seen in {place} ({stage})"
    if event.nonfinite_state:
        return f"already in {event.nonfinite_state} ({stage})"
    if phase == "input":
        return f"already in the input of {where or 'the model'} ({stage})"
    if event.layers_unrecorded and event.mode == "eval":
        return f"in the output of {where or 'the model'} ({stage})"
    if event.layers_unrecorded:
        return f"somewhere in the model or its loss ({stage})"
    if event.layers_compiled:
        return f"born somewhere inside {where or 'the model'} ({stage})"
    if event.method:
        return f"born in {event.method} ({stage})"
    if event.in_loss:
        return f"born in the loss, outside the model ({stage})"
    if phase == "optimizer":
        return f"born in the update of {where} ({stage})"
    place = where or "the model's own code"
    return f"born in {place} ({stage})"


def _at_fault(event: NonFiniteEvent) -> list[str]:
    """Return the source line and the op if a replay found them, or else the recorded evidence."""
    lines = []
    if event.source:
        lines.append(f"{PurePath(event.source).name}   {event.code}".strip())
    if event.library_source:
        lines.append(f"in {PurePath(event.library_source).name}   {event.library_code}".strip())
    if event.op is not None or event.explanation:
        lines.append(event.explanation or f"The op is {event.op}.")
    if not lines or (event.phase == "input" and event.samples):
        lines.append(_evidence(event))
    if event.backward_source:
        call = PurePath(event.backward_source).name
        lines.append(f"Its line is not known. It comes before the call of backward at {call}.")
    if event.resurfaced:
        lines.append("The forward discarded that value, but backward multiplies it by zero: NaN.")
    return lines


def _evidence(event: NonFiniteEvent) -> str:
    bound = "at least " if event.count_is_lower_bound else ""
    amount = f"{bound}{event.count:,} of {event.size:,} values"
    name = event.seen_in or "the model"
    signal = event.signal
    if event.layers_unrecorded and event.mode == "eval":
        return f"{amount} are not finite. Its inputs and layers were not read in this step."
    if event.layers_unrecorded:
        seen = "No layer's output was seen in this step."
        if signal == "weight_grad":
            seen += f" The last weight with a non-finite gradient is {name}: {amount}."
        return seen
    if event.layers_compiled:
        return "The layers inside it were not seen, as under torch.compile."
    if event.phase is None:
        return "It originated in a step or signal that was not recorded."
    if event.nonfinite_state:
        return "It was there before this step began."
    if event.phase == "input":
        where = f"in {_samples(event)}" if event.samples else f"({amount})"
        return f"Input {event.input_slot} came with values that are not finite {where}."
    if event.phase == "optimizer":
        return f"Backward gave finite gradients, but {amount} of the weight are no longer finite."
    if event.phase == "backward":
        of = name if signal == "weight_grad" else f"the output of {name}"
        return f"The loss was finite. The first non-finite gradient is that of {of}: {amount}."
    if event.in_loss:
        return "No watched layer gave NaN or Inf."
    if signal == "buffer":
        return f"Its output was finite, but {amount} of {name} are not."
    if signal == "input":
        return f"Its own code produced it, and passed it to {name}: {amount}."
    return f"Its inputs were finite, but {amount} of its output are not finite."


def _consequence(event: NonFiniteEvent) -> str:
    """Say what the value affected, unless that is the loss or the gradients, as readers assume."""
    if event.reached == "buffer":
        return f"Validation will use the non-finite {event.buffer}."
    if event.reached == "metric":
        return f"It reached the logged {event.metric}."
    if event.phase == "optimizer":
        return "It shows only once the weights are written, so on_fault cannot prevent it."
    if event.reached is not None:
        return ""
    if event.overflowed and event.phase == "backward":
        if event.op is None:
            return "GradScaler skipped the step. Only a replay can tell if it was a plain overflow."
        return "GradScaler took it for an overflow and skipped the step, but no scale would help."
    return "No weight was affected: later code removed it, or the step made no use of it."


def _is_from_no_labels(event: NonFiniteEvent) -> bool:
    has_other_cause = event.has_nonfinite_operand or event.nonfinite_state or event.phase == "input"
    is_mean = event.op is None or event.op.startswith(("nll_loss", "div", "mean", "cross_entropy"))
    return event.has_no_labels and is_mean and not has_other_cause


def _cause(event: NonFiniteEvent) -> str:
    if _is_from_no_labels(event):
        return "All labels of this batch are ignored, so the loss is a mean over no labels."
    parts = []
    if event.passes_in == "float32":
        parts.append("Likely a precision problem: it passes in float32.")
    if event.samples and event.phase != "input":
        parts.append(f"It comes from the data: {_samples(event)}.")
    elif event.previous_passes:
        parts.append("It comes from the data, but no sample could be singled out.")
    if event.previous_passes:
        parts.append("The previous batch passes with the same weights.")
    elif event.previous_passes is False:
        parts.append(
            "The previous batch fails too: the cause is in the weights, state or random numbers."
        )
    if event.passes_in == "float64":
        parts.append("It passes in float64.")
    return " ".join(parts)


def _skipped(event: NonFiniteEvent) -> str:
    by_reason: dict[str, list[str]] = {}
    for experiment, reason in (event.skipped or {}).items():
        by_reason.setdefault(reason, []).append(experiment)
    return " ".join(f"Skipped {' and '.join(names)}: {why}." for why, names in by_reason.items())


def _replay_problem(event: NonFiniteEvent) -> str:
    if event.not_replayed is not None:
        return f"The step could not be replayed to find the op: {event.not_replayed}."
    if event.mismatch_at is not None:
        return f"A replay does not match what was recorded, from {event.mismatch_at} on."
    if event.reproduced is not False:
        return ""
    if event.layers_unrecorded:
        return (
            "The model is finite when it is run again, without your hooks. Look at the loss, at "
            "those hooks, and at anything random or global that the model reads."
        )
    if event.phase == "backward":
        return (
            "It does not recur in a backward from the model's outputs. Look at what else the loss "
            "takes from the model, and at hooks on gradients."
        )
    if event.is_exact:
        return (
            "It does not recur when the step is run again, which points to nondeterminism or the "
            "hardware."
        )
    return (
        "It does not recur when the step is run again, without your hooks. It may depend on those, "
        "or on state outside the model, such as a global generator."
    )
