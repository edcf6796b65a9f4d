"""Runs a 16-bit model in float32, and finds the op whose result is lost to rounding."""

from dataclasses import replace

import torch
from torch import Tensor

from tensorvitals.core.checks import Deviation
from tensorvitals.core.module_names import owner
from tensorvitals.debugging.audit.compare import (
    JUMP,
    Cause,
    call_of_module,
    mechanism_of,
    sample_of,
)
from tensorvitals.debugging.audit.rounded_tables import unrounded_tables
from tensorvitals.debugging.audit.trial import NotApplicableError, Outcome, Trial
from tensorvitals.debugging.audit.variant import Event, Key, Variant
from tensorvitals.torch_internals import is_persistent

# Relative RMS errors. Ordinary bfloat16 rounding reaches a few percent in a deep model.
_LARGE_ERROR = 0.1
_ROUNDING_ERROR = 0.04
_LEAST_VALUES = 16
_PERIODIC_OPS = ("sin", "cos", "polar")
# Sharp attention, and batch norm over similar rows, amplify rounding in models that train well.
_AMPLIFYING = ("attention", "batch_norm")
# After a step function that rounding has flipped, the two runs cannot be compared.
_DISCRETE_OPS = (
    "round",
    "floor",
    "ceil",
    "trunc",
    "sign",
    "bucketize",
    "searchsorted",
    "heaviside",
)


def check_precision(trial: Trial) -> Outcome:
    half_type = trial.baseline(Variant()).half_type
    if half_type is None:
        raise NotApplicableError("the model computes in float32")
    dtype = str(half_type).removeprefix("torch.")
    rounded = trial.run(Variant(), sample_of)
    events = rounded.events
    # With the same choices, or rounding would send some tokens to other experts.
    widened = Variant(in_float32=True, choices=rounded.choices)
    exact = {event.key: event.values for event in trial.run(widened, sample_of).events}

    def error_of(event: Event) -> float:
        return _error(event.values, exact.get(event.key))

    largest = 0.0
    for index, event in enumerate(events):
        # An op within a module may cancel values and do no harm, but a wrong angle always does.
        if event.op is not None and event.op not in _PERIODIC_OPS:
            continue
        if (error := error_of(event)) < max(_LARGE_ERROR, JUMP * largest):
            largest = max(largest, error)
            if largest > _ROUNDING_ERROR:
                break
            continue
        within = call_of_module(events, index)
        if event.op is None and any(map(_is_discrete, within)):
            break
        own = (e for e in within if e.op and e.module == event.module)
        first = next((e for e in own if error_of(e) > _LARGE_ERROR), event)
        evidence = (
            f"In {dtype} its result differs from the float32 one by {error:.0%}. The layers before "
            f"it differ by at most {largest:.1%}."
        )
        deviation = Deviation(
            kind="precision_loss",
            problem="angles" if first.op in _PERIODIC_OPS else "other",
            evidence=evidence,
            is_certain=bool(event.op) or not any(mechanism_of(e) in _AMPLIFYING for e in within),
            **Cause(first, "other").location(),
        )
        return Outcome(evidence, deviation)
    if table := _find_rounded_table(trial, widened, exact, half_type):
        return Outcome(table.evidence, table)
    return Outcome(f"no layer's error in {dtype} jumps beyond rounding")


def _find_rounded_table(
    trial: Trial, widened: Variant, values: dict[Key, Tensor | None], half_type: torch.dtype
) -> Deviation | None:
    """Look for angles from a buffer that was rounded before the call, and so in `widened` too."""
    angles = {key: seen for key, seen in values.items() if key[2] in _PERIODIC_OPS}
    if not (angles and (tables := unrounded_tables(trial.samples.call.state, half_type))):
        return None
    for event in trial.run(replace(widened, state=tables), sample_of).events:
        if (error := _error(angles.get(event.key), event.values)) >= _LARGE_ERROR:
            name = min(tables, key=lambda name: owner(name) != event.module)
            return Deviation(
                kind="precision_loss",
                problem="table",
                evidence=f"{name} is a regular sequence that was rounded to 16 bits. With its "
                f"values restored, this result changes by {error:.0%}.",
                is_certain=_does_harm(trial, name),
                **Cause(event, "other").location(),
            )
    return None


def _does_harm(trial: Trial, name: str) -> bool:
    """Return whether a rounded table merges neighbours, or is rebuilt exactly when it is loaded.

    Otherwise the model learns with the rounded values, and keeps them in its checkpoints.
    """
    module = trial.modules[owner(name)]
    key = name.rpartition(".")[2]
    is_saved = key in dict(module.named_buffers(recurse=False)) and is_persistent(module, key)
    table = trial.samples.call.state[name].squeeze()
    return not is_saved or bool((table[1:] == table[:-1]).any())


def _error(rounded: Tensor | None, exact: Tensor | None) -> float:
    if rounded is None or exact is None or rounded.shape != exact.shape:
        return 0.0
    # A mask's filler is the type's lowest value, which differs between the runs.
    usable = rounded.isfinite() & exact.isfinite() & (rounded > torch.finfo(rounded.dtype).min / 2)
    exact = exact[usable].double()
    size = float(exact.norm())
    is_measurable = size > 0 and len(exact) >= _LEAST_VALUES
    return float((rounded[usable].double() - exact).norm()) / size if is_measurable else 0.0


def _is_discrete(event: Event) -> bool:
    is_quantiser = "quantize" in (event.op or "") or (event.op == "to_copy" and not event.is_float)
    return is_quantiser or event.op in _DISCRETE_OPS
