"""Finds a counter that each call advances, that nothing resets, and that the output depends on."""

from typing import Any

import torch
from torch import Tensor

from tensorvitals.core.checks import Deviation
from tensorvitals.debugging.audit.compare import Cause, largest_change, relative_change, rounding
from tensorvitals.debugging.audit.samples import Samples
from tensorvitals.debugging.audit.stale_state import carried_state, rows_continue
from tensorvitals.debugging.audit.trial import NotApplicableError, Outcome, Trial
from tensorvitals.debugging.audit.variant import Event, Variant

_LEAST_POSITIONS = 4
_FEATURES = 64  # that are compared at each position
# A position picks a row of a table, or gives an angle. A schedule only scales.
_POSITION_OPS = ("embedding", "index", "index_select", "gather", "slice", "sin", "cos", "polar")


def check_counters(trial: Trial, batch: Samples, previous: Samples | None) -> Outcome:
    """Set the counters back to their values in `previous`, the same module's call a step before.

    A warm-up depends on a counter too. So only one that gives the positions is certainly a fault.
    """
    if previous is None:
        raise NotApplicableError("the previous batch is not held")
    earlier = {
        name: previous.call.state[name]
        for name, value in batch.call.state.items()
        if _count(value) > _count(previous.call.state.get(name)) and _is_custom(trial, name)
    }
    if not earlier:
        return Outcome("no module counts its calls")
    moved, names = _rewind(trial, Variant(state=earlier))
    if not (moved and names):
        return Outcome("the output does not depend on a count of the calls")
    is_continued = rows_continue(batch, previous)
    if is_continued:
        return Outcome(f"{names[0]} counts on, over batches whose rows continue each other")
    name = names[0]
    found = _find_positions(trial, names)
    moved_in_eval, advanced_in_eval = _rewind(trial, Variant(state=earlier, mode="eval"))
    if not (moved_in_eval and (found or advanced_in_eval)):
        return Outcome(f"{name} changes only the training, as a schedule or an augmentation does")
    if found:
        name, event = found
        # Where the rows may be a stream, a model of text would also keep what it has read.
        is_stateless = batch.roles.tokens is not None and not carried_state(batch, previous)
        problem = "positions"
        is_certain = is_continued is False or is_stateless
        location = Cause(event, "other").location()
    else:
        moved = moved_in_eval
        name = advanced_in_eval[0]
        problem = "counter"
        is_certain = False
        location = {"where": name.rpartition(".")[0]}
    evidence = (
        f"Setting {name} back from {_count(batch.call.state[name]):,.0f} to "
        f"{_count(earlier[name]):,.0f}, as in the step before, moved the output by {moved:.2g}."
    )
    deviation = Deviation(
        kind="stale_state", problem=problem, evidence=evidence, is_certain=is_certain, **location
    )
    return Outcome(evidence, deviation)


def _count(value: Any) -> float:
    """Return a whole number as a float, and NaN for anything else."""
    if type(value) is Tensor and value.numel() == 1 and not value.is_meta:
        value = value.item()
    return float(value) if type(value) in (int, float) and value % 1 == 0 else torch.nan


def _is_custom(trial: Trial, name: str) -> bool:
    """Batch norm counts its batches too, and is not worth a run."""
    return not type(trial.modules.get(name.rpartition(".")[0])).__module__.startswith("torch.")


def _rewind(trial: Trial, rewound: Variant) -> tuple[float, list[str]]:
    """Return how far the output moves beyond rounding, and the counters that the call advances."""
    now = trial.baseline(rewound)
    result = trial.run(rewound)
    state = rewound.state
    names = [name for name in state if _count(trial.state_left(name)) > _count(state[name])]
    if not (now.layers and result.layers):
        return 0.0, names
    pair = now.layers[0], result.layers[0]
    is_moved = pair[0].shape == pair[1].shape and relative_change(*pair) > rounding(now)
    return largest_change(*pair) if is_moved else 0.0, names


def _find_positions(trial: Trial, names: list[str]) -> tuple[str, Event] | None:
    """Return a counter of positions, and the first op whose result it moves along the sequence."""
    samples = trial.samples
    if samples.main is None:
        return None
    state = samples.call.state
    trial.run(Variant())
    advances = {name: _count(trial.state_left(name)) - _count(state[name]) for name in names}
    sizes = [size for size in samples.by_row(samples.main).shape[1:] if size >= _LEAST_POSITIONS]
    if not (names := [name for name in names if advances[name] in sizes]):
        return None
    length = int(advances[names[0]])

    def by_position(tensor: Tensor, is_view: bool) -> Tensor | None:
        if length not in tensor.shape:
            return None
        rows = tensor.movedim(tensor.shape.index(length), 0).reshape(length, -1)
        return rows[:, :_FEATURES].to("cpu", copy=True)

    trial.deadline.has_grace = True
    one_less = Variant(state={name: state[name] - 1 for name in names})
    shifted = {event.key: event.values for event in trial.run(one_less, by_position).events}
    moved = []
    for event in trial.run(Variant(), by_position).events:
        now = event.values
        other = shifted.get(event.key)
        if now is None or other is None or now.shape != other.shape or torch.equal(now, other):
            continue
        if relative_change(now[:-1], other[1:]) < relative_change(now, other) / 100:
            moved.append(event)
    if not any(event.key[2] in _POSITION_OPS for event in moved):
        return None
    return next((name for name in names if name.startswith(moved[0].module)), names[0]), moved[0]
