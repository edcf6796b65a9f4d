"""Puts an outbreak of NaN or Inf into words. `seen` is the data of a `nonfinite` fact."""

from typing import Any

from tensorvitals.records import NAN, NEGATIVE_INF

_HARM = {
    "loss": "It reached the loss.",
    "gradient": "It reached the weights' gradients.",
    "output": "It reached the model's output in validation.",
    None: "Later code removed it, so no weight was harmed.",
}


def message(step: int, seen: dict[str, Any]) -> str:
    what = "NaN" if seen["flags"] & NAN else "-Inf" if seen["flags"] == NEGATIVE_INF else "Inf"
    if "bad" not in seen:
        return f"{what} at step {step}, in the logged {seen['metric']}"
    lines = [f"{what} at step {step}, {_birthplace(seen)}", f"{_evidence(seen)} {_harm(seen)}"]
    return "\n".join(line.strip() for line in lines)


def advice(seen: dict[str, Any]) -> str:
    if "bad" not in seen:
        return "check the data and the learning rate at this step, and how this value is computed."
    if seen.get("bad_state"):
        return "check how it was initialised or loaded, and go back to a finite checkpoint."
    if seen.get("signal") == "buffer":
        return "keep normalisation layers in float32, and look for outliers in this batch."
    if seen["phase"] == "forward" and seen.get("outside"):
        return "check the targets, and the loss for a log, a division or a mean over nothing."
    return {
        "input": "check this batch's samples and their preprocessing; drop or impute bad values.",
        "forward": "look there for a division by zero, a log or root at or below zero, a softmax "
        "row with every key masked, or a float16 overflow.",
        "backward": "look there for sqrt, pow, acos or norm at the edge of its domain, or for a "
        "torch.where whose unused branch is not finite.",
        "optimizer": "keep the weights in float32 and use autocast, or raise the optimizer's eps; "
        "also check the learning rate and any code that edits gradients or weights.",
    }[seen["phase"]]


def _birthplace(seen: dict[str, Any]) -> str:
    where, phase = seen["where"], seen["phase"]
    stage = "validation" if seen.get("mode") == "eval" else phase
    if seen.get("bad_state"):
        return f"already in {seen['bad_state']} ({stage})"
    if phase == "input":
        return f"already in the input of {where or 'the model'} ({stage})"
    if seen.get("outside"):
        return f"born in the loss, outside the model ({stage})"
    if phase == "optimizer":
        return f"born in the update of {where} ({stage})"
    kind = f"{seen['type']}, " if "type" in seen else ""
    place = where or "the model's own code"
    return f"born in {place} ({kind}{stage})"


def _evidence(seen: dict[str, Any]) -> str:
    share = f"{seen['bad']:,} of {seen['size']:,} values"
    name, signal = seen.get("seen_in") or "the model", seen.get("signal")
    if seen["phase"] == "input":
        return f"Input {seen['slot']} came with {share} not finite."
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


def _harm(seen: dict[str, Any]) -> str:
    if seen["harm"] == "buffer":
        return f"Validation will use the damaged {seen['victim']}."
    if seen["harm"] == "metric":
        return f"It reached the logged {seen['metric']}."
    return "" if seen.get("outside") and seen["harm"] == "loss" else _HARM.get(seen["harm"], "")
