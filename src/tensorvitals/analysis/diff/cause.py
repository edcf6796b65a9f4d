"""Infers why two runs diverged, from the first difference and from what still agreed before it."""

from dataclasses import dataclass

import numpy as np

from tensorvitals.analysis.diff.metrics import is_learning_rate, is_loss
from tensorvitals.analysis.diff.names import NameMatcher
from tensorvitals.analysis.diff.pairing import Readers
from tensorvitals.analysis.diff.result import METRIC, Difference, span
from tensorvitals.analysis.diff.settings import parameter_dtypes
from tensorvitals.analysis.diff.tensors import KERNEL_GAP, FirstDivergence
from tensorvitals.analysis.diff.tolerance import NOISE
from tensorvitals.core.metric_roles import is_objective
from tensorvitals.core.utils.float_errors import ignore_float_errors
from tensorvitals.store.read.step_set import StepSet

Cause = tuple[str, str]  # the value of `Diff.cause`, and a sentence that explains it

_ROUNDING = 0.05  # the largest gap that is attributed to a lower precision


@dataclass(frozen=True)
class DivergenceContext:
    """What the comparison has learned, as needed to explain its first difference."""

    readers: Readers
    names: NameMatcher
    signals: set[str]  # those that were compared
    metrics: list[Difference]
    is_exact: bool
    tolerated: list[FirstDivergence]  # the first differences that are within the tolerance


def explain(
    context: DivergenceContext, first: Difference, found: FirstDivergence | None
) -> tuple[str, list[str]]:
    """Return the cause of the divergence, and sentences that explain it.

    `found` is the first tensor that differs. It may come later than `first`, if that is a metric.
    """
    recast = None
    if found is None or first.signal == METRIC:
        cause, sentence = _explain_metric(context, first, found)
    else:
        recast = _dtype_note(context, first)
        cause, sentence = _explain_tensor(context, found, recast is not None)
    if earlier := _explain_tolerated(context, first, found, cause):
        cause, sentence = earlier
    lines = [
        sentence,
        recast,
        _learning_rate_note(context, first) if cause in ("optimizer", "unknown") else None,
    ]
    for letter, reader in zip("AB", context.readers, strict=True):
        if first.step and any(first.step == one.first_step for one in reader.attempts()):
            lines.append(
                f"{letter} was resumed at this step. Check that the checkpoint restores weights, "
                "optimizer, schedule, random state and the position in the data."
            )
    if cause in ("forward", "backward") and first.evidence == "statistics" and first.gap < NOISE:
        lines.append("A gap this small may be rounding, as from a sum in another order: try rtol.")
    if not context.is_exact and first.evidence != "fingerprint" and not earlier:
        lines.append("The gap exceeds the tolerance here; a smaller one may have begun earlier.")
    return cause, [line for line in lines if line]


def _explain_tolerated(
    context: DivergenceContext, first: Difference, found: FirstDivergence | None, cause: str
) -> Cause | None:
    """Return another cause, if the runs already differed within the tolerance."""
    is_origin = (first.name, first.signal) == ("", "input") or (
        first.signal == METRIC and is_learning_rate(first.name)
    )
    if cause == "weights" or is_origin:
        return None
    end = (first.step + 1,) if found is None or first.signal == METRIC else found.order
    before = [
        one
        for one in sorted(context.tolerated, key=lambda one: one.order)
        if one.order < end and one.difference.mode in ("train", first.mode)
    ]
    for one in (one.difference for one in before if not one.stage):
        is_input = (one.name, one.signal) == ("", "input")
        if is_input and one.gap > KERNEL_GAP and not _dtype_note(context, one):
            return "data", (
                f"It began in the data: the model was given a different input at step {one.step}, "
                f"though the gap in its statistics, {one.gap:.2g}, is within the tolerance."
            )
    # These causes rest on the agreement of all that came before.
    is_by_elimination = found is None or cause in ("backward", "data", "optimizer")
    if not before or not is_by_elimination or _learning_rate_note(context, first):
        return None
    one = before[0].difference
    how = f"by a gap of {one.gap:.2g}" if one.gap > KERNEL_GAP else "in its order or by rounding"
    return "unknown", (
        f"It may have begun earlier: {one.label} differs at step {one.step}, {how}, which is "
        "within the tolerance. Compare without one to see the first difference."
    )


def _explain_metric(
    context: DivergenceContext, first: Difference, found: FirstDivergence | None
) -> Cause:
    if is_learning_rate(first.name):
        return "optimizer", "It began in the optimizer."
    if found is not None:
        later = found.difference
        return "unknown", f"The first tensor seen to differ is {later.label}, at step {later.step}."
    if context.signals:
        return "unknown", "No tensor that was compared differs: look at how this is computed."
    return "unknown", "Metrics do not show where it began; vitals.watch(model, optimizer) does."


def _explain_tensor(
    context: DivergenceContext, found: FirstDivergence, dtype_differs: bool
) -> Cause:
    first = found.difference
    signal = found.difference.signal
    is_start = found.agreed_at is None
    if first.last_step > first.step:
        return "unknown", "These steps were merged, so which tensor came first in them is lost."
    if is_start and signal in ("weight", "buffer"):
        if all(reader.first_step() == first.step for reader in context.readers):
            tail = ", or in how forward updates them" if signal == "buffer" else ""
            return "weights", f"It began in the initial {signal}s{tail}."
        return "weights", f"The {signal}s differ already in the first step that both runs recorded."
    if signal == "weight":
        return _explain_weight(context, found)
    if signal == "update":
        return "optimizer", _with_caveat(
            context,
            "It began in the optimizer: its settings or state, or clipping.",
            "weight_grad",
        )
    if signal == "input" and first.name == "":
        if found.stage:
            return "forward", "It came from an earlier stage of the pipeline."
        return "data", "It began in the data: the model was given a different input."
    if found.signals == {"weight_grad"} != context.signals:
        return _explain_unread_step(context, first)
    if signal.endswith("_grad"):
        return _explain_gradient(context, first)
    if dtype_differs:
        return (
            "forward",
            "It began in forward, where the runs first compute in different precisions.",
        )
    if _is_dropout(context, first.name) and signal == "output":
        return "forward", "It began in forward, in a dropout layer: check the seed, rate and mode."
    sentence = "It began in forward, here or in the code just before: different code, settings, "
    return "forward", _with_caveat(
        context, sentence + "kernels or random numbers.", "input", "weight"
    )


def _explain_weight(context: DivergenceContext, found: FirstDivergence) -> Cause:
    step = found.difference.step
    before = found.agreed_at or 0
    if before < step - 1:
        unseen = span(before + 1, step - 1)
        return "unknown", f"It began after step {before}; no tensor was compared in {unseen}."
    at = StepSet.between(before, before)
    signals = [set(one.rows("stats", at)["signal"].to_pylist()) for one in context.readers]
    a, b = ("update" in own for own in signals)
    was_read = {"weight_grad"} not in signals
    if a != b and was_read and "update" in context.signals:
        return "optimizer", f"It began at step {before}, whose update {'B' if a else 'A'} skipped."
    sentence = f"It began in the optimizer at step {before}, or in code that edits weights."
    if not was_read:
        sentence = f"It began in the optimizer or in code that edits weights, by step {before}."
    elif "update" in context.signals:
        sentence += " That step's update looked equal, but only a sample of it is recorded."
    return "optimizer", _with_caveat(context, sentence, "weight_grad")


def _explain_unread_step(context: DivergenceContext, first: Difference) -> Cause:
    """Explain a gradient that differs in a step in which the runs did not both read layers."""
    if any(is_objective(one.name) and one.step <= first.step for one in context.metrics):
        where = "The loss differs too, so it began in the data, the weights, forward or the loss."
    else:
        where = "No difference shows in the loss, which points to backward."
    return "unknown", f"{where} This step's layers were not read; every=1 would name the first."


def _explain_gradient(context: DivergenceContext, first: Difference) -> Cause:
    losses = [one for one in context.metrics if is_loss(one.name) and one.step == first.step]
    # The value that backward was called on is stronger evidence than a logged number.
    is_imported = any(reader.imported_from for reader in context.readers)
    if any(is_objective(one.name) or is_imported for one in losses):
        sentence = (
            "It began in the targets, or in the loss's code: outputs agree, the loss does not."
        )
        return "data", _with_caveat(context, sentence, "output")
    if first.signal == "weight_grad":
        why = "a kernel that is not deterministic, gradients left uncleared, or their reduction"
    else:
        why = "a kernel that is not deterministic, a hook or custom backward, or the targets"
    return "backward", _with_caveat(context, f"It began in backward: {why}.", "output")


def _with_caveat(context: DivergenceContext, sentence: str, *needed: str) -> str:
    if unseen := [signal for signal in needed if signal not in context.signals]:
        return f"{sentence} It may be earlier, as no {' or '.join(unseen)} was compared."
    return sentence


def _learning_rate_note(context: DivergenceContext, first: Difference) -> str | None:
    for one in context.metrics:
        if is_learning_rate(one.name) and one.step <= first.step:
            a = one.a["value"]
            b = one.b["value"]
            return f"The learning rate differs from step {one.step}: {one.name} is {a} and {b}."
    return None


def _is_dropout(context: DivergenceContext, name: str) -> bool:
    return any(
        module["name"] == own and "Drop" in module["type"]
        for reader, own in zip(context.readers, (name, context.names.in_b(name)), strict=True)
        for module in reader.manifest().get("modules", ())
    )


def _dtype_note(context: DivergenceContext, first: Difference) -> str | None:
    a: str | None
    b: str | None
    qualifier = ""
    if first.dtypes:
        a, b = first.dtypes
    elif first.signal == "weight":
        left, right = (parameter_dtypes(reader.manifest()) for reader in context.readers)
        a = left.get(first.name)
        b = right.get(context.names.in_b(first.name) or "")
    elif first.gap < _ROUNDING and first.signal in ("input", "output"):
        a = _shortest_float(first.a)
        b = _shortest_float(first.b)
        qualifier = ", by its extremes"
    else:
        return None
    return f"The dtype differs{qualifier}: {a} in A, {b} in B." if a and b and a != b else None


@ignore_float_errors
def _shortest_float(statistics: dict[str, float]) -> str | None:
    """Guess a tensor's dtype as the narrowest float that represents its min and max exactly.

    Statistics carry no dtype, but a wider float's extremes almost never fit a narrower one.
    """
    extremes = np.array([statistics["min"], statistics["max"]])
    if not np.isfinite(extremes).all() or (extremes % 1 == 0).all():
        return None
    singles = extremes.astype(np.float32)
    if (singles != extremes).any():
        return "float64"
    if not (singles.view(np.uint32) & 0xFFFF).any():
        return "bfloat16"
    return "float16" if (extremes.astype(np.float16) == extremes).all() else "float32"
