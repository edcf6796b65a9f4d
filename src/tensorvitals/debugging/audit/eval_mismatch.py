"""Compares the training call with the same call in eval mode, and without gradients."""

import math
import re

from torch import Tensor

from tensorvitals.core.checks import Deviation
from tensorvitals.debugging.audit.compare import (
    JUMP,
    Cause,
    call_of_module,
    largest_change,
    locate,
    relative_change,
    rounding,
)
from tensorvitals.debugging.audit.future_leak import sees_future_in_eval
from tensorvitals.debugging.audit.trial import NotApplicableError, Outcome, Trial
from tensorvitals.debugging.audit.variant import Event, Result, Variant

_ALWAYS_ON = re.compile(r"\btrain(ing)?\s*=\s*True\b|dropout\w*\([^()]*,[^(),]*,\s*True\b")
_THRESHOLDS = ("gt", "ge", "lt", "le")
_NEARBY_OPS = 6


def check_dropout(trial: Trial) -> Outcome:
    """Look for dropout that stays on in eval mode."""
    in_eval = trial.baseline(Variant(mode="eval")).events
    dropouts = _dropouts(in_eval)
    if not dropouts and (masks := _random_masks(in_eval)):
        evidence = "With every module in eval mode, a mask is still drawn with a fixed rate."
        deviation = Deviation(
            kind="eval_mismatch",
            problem="random_mask",
            evidence=evidence,
            is_certain=False,
            **Cause(masks[0][0], "other").location(),
        )
        return Outcome(evidence, deviation)
    if not dropouts:
        is_random = any(event.randomness for event in in_eval)
        return Outcome("dropout is off in eval mode" if is_random else "eval mode is not random")
    location = Cause(dropouts[0], "other").location()
    takes_several_samples = len(dropouts) > len(_dropouts(trial.baseline(Variant()).events))
    if takes_several_samples or _ALWAYS_ON.search(location["code"]):
        raise NotApplicableError("the model keeps dropout on in eval mode on purpose")
    evidence = f"With every module in eval mode, {len(dropouts)} of its ops still drop values."
    # Only the script's validation can show that this is not Monte Carlo dropout.
    deviation = Deviation(
        kind="eval_mismatch", problem="dropout", evidence=evidence, is_certain=False, **location
    )
    return Outcome(evidence, deviation)


def check_eval_mode(trial: Trial) -> Outcome:
    """Compare the two modes, with batch norm fixed and dropout at its expected value in both."""
    training = Variant(mode="fixed_norms")
    events = trial.baseline(training).events
    if any(event.randomness == "other" for event in events):
        raise NotApplicableError("the training call draws random numbers besides dropout's")
    if (difference := _difference(trial, training, Variant(mode="eval"))) is None:
        return Outcome("eval mode gave the same outputs as training mode without dropout")
    moved, cause = difference
    evidence = f"With dropout off, the outputs in eval and training mode differ by {moved:.2g}."
    # Margins, quantisers and routers often depend on the mode. So may attention, if it has settings
    # or a cache, but it must stay causal.
    is_attention = cause.mechanism == "attention"
    is_certain = is_attention and (not trial.samples.call.state or sees_future_in_eval(trial))
    if not is_attention and not _drops_without_scaling(events, cause):
        raise NotApplicableError(f"{cause.event.module or 'the model'} depends on its mode")
    deviation = Deviation(
        kind="eval_mismatch",
        problem="mode",
        evidence=evidence,
        is_certain=is_certain,
        **cause.location(),
    )
    return Outcome(evidence, deviation)


def check_no_grad(trial: Trial) -> Outcome:
    """Compare eval mode with and without gradients, where a module may take a faster path."""
    variants = Variant(mode="eval"), Variant(mode="eval", has_grad=False)
    if (difference := _difference(trial, *variants)) is None:
        return Outcome("a call without gradients gave the same outputs")
    moved, cause = difference
    if any("nested_tensor" in (event.op or "") for event in trial.run(variants[1]).events):
        raise NotApplicableError("torch's fast path returns zeros at padded positions")
    evidence = f"In eval mode, the outputs with and without gradients differ by {moved:.2g}."
    deviation = Deviation(
        kind="eval_mismatch",
        problem="no_grad",
        evidence=evidence,
        # A faster path may skip padded positions.
        is_certain=trial.samples.roles.real is None or bool(trial.samples.roles.real.all()),
        **cause.location(),
    )
    return Outcome(evidence, deviation)


def _difference(trial: Trial, first: Variant, second: Variant) -> tuple[float, Cause] | None:
    """Return how far the last layer's output differs and why, if beyond rounding."""
    one = trial.baseline(first)
    other = trial.baseline(second) if second.has_grad else trial.run(second)
    before = _last_layer(one)
    after = _last_layer(other)
    if before.shape != after.shape:
        raise NotApplicableError("the model returns something else when it is evaluated")
    if (change := relative_change(before, after)) < rounding(one):
        return None
    if change < JUMP * relative_change(before, _last_layer(trial.run(first))):
        raise NotApplicableError("two identical calls give different outputs")
    if (cause := locate(trial, first, second)) is None:
        raise NotApplicableError("evaluation runs other ops, whose results cannot be compared")
    return largest_change(before, after), cause


def _last_layer(result: Result) -> Tensor:
    if not result.layers:
        raise NotApplicableError("no layer with weights returned a tensor")
    return result.layers[0]


def _dropouts(events: list[Event]) -> list[Event]:
    """Return torch's dropout ops, and the draws of masks that are rescaled like dropout's."""
    by_hand = [draw for draw, is_rescaled in _random_masks(events) if is_rescaled]
    return [event for event in events if event.randomness == "dropout"] + by_hand


def _random_masks(events: list[Event]) -> list[tuple[Event, bool]]:
    """Return each draw of a mask that multiplies values, and whether they are then rescaled."""
    ops = [event for event in events if not event.is_view and event.op != "to_copy"]
    masks = []
    for index, draw in enumerate(ops):
        if draw.randomness != "other":
            continue
        before = [e for e in ops[max(0, index - _NEARBY_OPS) : index] if e.key[:2] == draw.key[:2]]
        after = [e for e in ops[index + 1 : index + 1 + _NEARBY_OPS] if e.key[:2] == draw.key[:2]]
        rate = _rate_of_mask(draw, before, after)
        is_applied = any(
            event.is_float and (event.op in ("where", "masked_fill") or _is_product(event))
            for event in after
        )
        # `2 * mask - 1` makes random signs.
        is_signs = any(e.op in ("sub", "rsub") and e.number == 1 for e in after) and rate == 0.5
        if rate is not None and 0 < rate < 1 and is_applied and not is_signs:
            masks.append((draw, any(_rescales(event, rate) for event in before + after)))
    return masks


def _rate_of_mask(draw: Event, before: list[Event], after: list[Event]) -> float | None:
    """Return the p of `rand() > p`, `floor(rand() + p)` or `bernoulli(p)`."""
    if draw.op == "bernoulli":
        filled = (
            before[-1] if before and before[-1].op in ("full", "full_like", "fill", "mul") else None
        )
        return draw.number or (filled.number if filled else None)
    if draw.op not in ("rand", "rand_like", "uniform") or not after:
        return None
    is_floored = [event.op for event in after[:2]] == ["add", "floor"]
    return after[0].number if is_floored or after[0].op in _THRESHOLDS else None


def _is_product(event: Event) -> bool:
    return event.op == "mul" and event.number is None


def _rescales(event: Event, rate: float) -> bool:
    if event.op not in ("mul", "div") or not event.number:
        return False
    kept = event.number if event.op == "div" else 1 / event.number
    return any(math.isclose(kept, fraction, rel_tol=1e-3) for fraction in (rate, 1 - rate))


def _drops_without_scaling(events: list[Event], cause: Cause) -> bool:
    index = next(i for i, event in enumerate(events) if event.key == cause.event.key)
    return bool(_dropouts(call_of_module(events, index)))
