"""Puts an outbreak of NaN or Inf into words. `seen` is the data of a `nonfinite` fact."""

from pathlib import PurePath
from typing import Any

from tensorvitals.records import NAN, NEGATIVE_INF

Seen = dict[str, Any]

_MAX_LISTED = 8
_FIXES = {
    ("softmax", "log_softmax"): "leave every row a key to attend to (itself, say), or mask with "
    "torch.finfo(dtype).min in place of -inf.",
    ("log", "log2", "log10", "log1p"): "add a small epsilon inside the log, or use log_softmax.",
    ("div", "rsqrt", "reciprocal", "remainder", "fmod"): "keep the divisor from zero with an "
    "epsilon or clamp_min.",
    ("std", "var"): "pass correction=0, or drop a last batch of one sample with drop_last=True.",
    ("sqrt", "pow", "atan2"): "keep its operand above zero, with an epsilon or clamp_min.",
    ("acos", "asin", "atanh", "logit"): "clamp its operand to just inside its domain.",
    ("exp", "expm1"): "clamp its operand, or work with logarithms.",
    ("nll_loss", "nll_loss2d", "nll_loss_forward", "nll_loss2d_forward", "mean"): "drop batches "
    "with nothing to average over, or divide the sum by max(count, 1).",
}
_BY_PHASE = {
    "input": "check those samples and their preprocessing; drop or impute the bad values.",
    "forward": "look there for a division by zero, a log or root at or below zero, a softmax row "
    "with every key masked, or a float16 overflow.",
    "backward": "look there for sqrt, pow, acos or norm at the edge of its domain, or for a "
    "torch.where whose unused branch is not finite.",
    "optimizer": "keep the weights in float32 and use autocast, or raise the optimizer's eps; "
    "also check the learning rate and any code that edits gradients or weights.",
    None: "watch with every=1 and all signals, to see where it is born.",
}


def message(step: int, seen: Seen) -> str:
    what = "NaN" if seen["flags"] & NAN else "-Inf" if seen["flags"] == NEGATIVE_INF else "Inf"
    if seen["harm"] == "scale":
        headline = f"The loss scale collapsed at step {step}, and steps are being skipped"
        lines = [
            f"It fell from {seen['peak']:g} to {seen['scale']:g}: no scale gives finite gradients."
        ]
        if "bad" in seen:
            lines += [f"They are {_birthplace(seen)}.", *_at_fault(seen)]
        return "\n".join([headline, *lines])
    if "bad" not in seen:
        return f"{what} at step {step}, in the logged {seen['metric']}"
    if seen.get("claim") == "received":
        return f"{what} at step {step} came from another rank, {seen['way']}"
    lines = [f"{what} at step {step}, {_birthplace(seen)}", *_at_fault(seen)]
    if seen.get("claim") == "unsure":
        lines[1:] = ["Values from other ranks come in there, so it may have begun on one of them."]
    lines += [_harm(seen), _cause(seen), _skipped(seen), _replay_trouble(seen)]
    return "\n".join(filter(None, lines))


def advice(seen: Seen) -> str:
    if "bad" not in seen and seen["harm"] == "metric":
        return "check the data and the learning rate at this step, and how this value is computed."
    if seen.get("claim") in ("received", "unsure"):
        return "`tensorvitals report` names the rank that made it, if every rank is watched."
    if seen.get("unseen") or seen.get("opaque"):
        return "to see where, record every step and layer: every=1, and inside_compiled=True."
    if seen.get("bad_state"):
        return "check how it was initialised or loaded, and go back to a finite checkpoint."
    if seen["harm"] == "buffer":
        return "keep normalisation layers in float32, and look for outliers in this batch."
    if seen.get("recurs") is False and seen["phase"] != "backward":
        if seen.get("is_exact"):
            return "try torch.use_deterministic_algorithms(True), and another device."
        return "check your hooks, and anything random or global that the forward reads."
    if seen.get("resurfaced"):
        return "keep the unused branch finite too: clamp or mask its operand before the op."
    for ops, fix in _FIXES.items():
        if seen.get("op") in ops and "not finite" not in seen.get("operands", ""):
            return fix
    if seen.get("passes_in") == "float32":
        return "run that op in float32 or bfloat16, or scale its operands down before it."
    if seen["phase"] == "forward" and seen.get("outside"):
        return "check the targets, and the loss for a log, a division or a mean over nothing."
    if seen.get("previous_passes") is False:
        return "go back to an earlier checkpoint, and see in the report what grew before this step."
    return "keep that op's operands in range." if "op" in seen else _BY_PHASE[seen["phase"]]


def list_samples(seen: Seen) -> str:
    samples, ids = seen["samples"], seen.get("sample_ids")
    text = f"sample{'s' if len(samples) > 1 else ''} {_listed(samples)}"
    text += (
        f" of micro-batch {seen['micro_batch']}" if seen.get("micro_batch") else " of this batch"
    )
    if seen.get("call") is not None:
        text += f", in call {seen['call']} of the model"
    text += f" ({_listed(ids)})" if ids else ""
    return text + (", and perhaps others" if seen.get("may_be_more") else "")


def _listed(items: list[Any]) -> str:
    more = f" and {len(items) - _MAX_LISTED} more" if len(items) > _MAX_LISTED else ""
    return ", ".join(map(str, items[:_MAX_LISTED])) + more


def _birthplace(seen: Seen) -> str:
    where, phase = seen["where"], seen["phase"]
    stage = "a forward without gradients" if seen.get("mode") == "eval" else phase
    if "rank" in seen:
        stage = f"{stage}, rank {seen['rank']}"
    if phase is None:
        return f"found in {where}"
    if seen.get("claim") == "unsure":
        place = "the loss" if seen.get("outside") else seen.get("seen_in") or "the model"
        return f"first seen in {place} ({stage})"
    if seen.get("bad_state"):
        return f"already in {seen['bad_state']} ({stage})"
    if phase == "input":
        return f"already in the input of {where or 'the model'} ({stage})"
    if seen.get("unseen"):
        return f"somewhere in the model or its loss ({stage})"
    if seen.get("opaque"):
        return f"born somewhere inside {where or 'the model'} ({stage})"
    if seen.get("outside"):
        return f"born in the loss, outside the model ({stage})"
    if phase == "optimizer":
        return f"born in the update of {where} ({stage})"
    place = where or "the model's own code"
    return f"born in {place} ({stage})"


def _at_fault(seen: Seen) -> list[str]:
    """The line and the op where a replay found them, and else what capture saw."""
    if "op" not in seen:
        return [_evidence(seen)]
    lines = [seen.get("operands") or f"The op is {seen['op']}."]
    if source := seen.get("source"):
        lines.insert(0, f"{PurePath(source).name}   {seen.get('code', '')}".strip())
    if seen.get("resurfaced"):
        lines.append("The forward threw that away, but backward multiplies it by zero: NaN.")
    return lines


def _evidence(seen: Seen) -> str:
    share = f"{seen['bad']:,} of {seen['size']:,} values"
    name, signal = seen.get("seen_in") or "the model", seen.get("signal")
    if seen.get("unseen"):
        return "No layer's output was seen in this step."
    if seen.get("opaque"):
        return "The layers inside it were not seen, as under torch.compile."
    if seen["phase"] is None:
        return "It came about in a step or signal that was not recorded."
    if seen.get("bad_state"):
        return "It was there before this step began."
    if seen["phase"] == "input":
        where = f"in {list_samples(seen)}" if seen.get("samples") else f"({share})"
        return f"Input {seen['slot']} came with values that are not finite {where}."
    if seen["phase"] == "optimizer":
        return f"Backward gave finite gradients, but {share} of the weight are no longer finite."
    if seen["phase"] == "backward":
        of = name if signal == "weight_grad" else f"the output of {name}"
        return f"The loss was finite. The first bad gradient is that of {of}: {share}."
    if seen.get("outside"):
        return "No watched layer gave NaN or Inf."
    if signal == "buffer":
        return f"Its output was finite, but {share} of {name} are not."
    if signal == "input":
        return f"Its own code made it, and passed it to {name}: {share}."
    return f"Its inputs were sound, but {share} of its output are not finite."


def _harm(seen: Seen) -> str:
    """Reaching the loss or the gradients is what a reader assumes, and goes without saying."""
    if seen["harm"] == "buffer":
        return f"Validation will use the damaged {seen['victim']}."
    if seen["harm"] == "metric":
        return f"It reached the logged {seen['metric']}."
    if seen["phase"] == "optimizer":
        return "It shows only once the weights are written, so on_fault cannot prevent it."
    if seen["harm"] is not None:
        return ""
    if seen.get("overflowed") and seen["phase"] == "backward":
        if "op" not in seen:
            return "GradScaler skipped the step. Only a replay can tell if it was a plain overflow."
        return "GradScaler took it for an overflow and skipped the step, but no scale would help."
    return "No weight was harmed: later code removed it, or the step made no use of it."


def _cause(seen: Seen) -> str:
    parts = []
    if seen.get("passes_in") == "float32":
        parts.append("It is a matter of precision: it passes in float32.")
    if seen.get("samples") and seen["phase"] != "input":
        parts.append(f"It comes from the data: {list_samples(seen)}.")
    elif seen.get("previous_passes"):
        parts.append("It comes from the data, but no sample could be singled out.")
    if seen.get("previous_passes"):
        parts.append("The previous batch passes with the same weights.")
    elif seen.get("previous_passes") is False:
        parts.append(
            "The previous batch fails too: it is in the weights, the state or the random numbers."
        )
    if seen.get("passes_in") == "float64":
        parts.append("It passes in float64.")
    return " ".join(parts)


def _skipped(seen: Seen) -> str:
    by_reason: dict[str, list[str]] = {}
    for experiment, reason in seen.get("skipped", {}).items():
        by_reason.setdefault(reason, []).append(experiment)
    return " ".join(f"Skipped {' and '.join(names)}: {why}." for why, names in by_reason.items())


def _replay_trouble(seen: Seen) -> str:
    if "not_replayed" in seen:
        return f"The step could not be replayed to find the op: {seen['not_replayed']}."
    if "parted_at" in seen:
        return f"A replay does not match what was recorded, from {seen['parted_at']} on."
    if seen.get("recurs") is not False:
        return ""
    if seen["phase"] == "backward":
        return (
            "It does not recur in a backward from the model's outputs. Look at what else the loss "
            "takes from the model, and at hooks on gradients."
        )
    if seen.get("is_exact"):
        return (
            "It does not recur when the step is run again, which points to nondeterminism or the "
            "hardware."
        )
    return (
        "It does not recur when the step is run again, without your hooks. It may depend on those, "
        "or on state outside the model, such as a global generator."
    )
