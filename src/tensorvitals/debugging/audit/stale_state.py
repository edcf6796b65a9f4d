"""Finds state that one batch leaves for the next, unrelated one."""

from typing import Any

import torch
from torch import Tensor

from tensorvitals.capture.supervision.targets import IGNORED
from tensorvitals.core.checks import Deviation
from tensorvitals.debugging.audit.compare import (
    JUMP,
    Region,
    find_leak,
    first_layer_in,
    largest_change,
    locate,
    relative_change,
    rounding,
)
from tensorvitals.debugging.audit.samples import Samples
from tensorvitals.debugging.audit.trial import NotApplicableError, Outcome, Trial
from tensorvitals.debugging.audit.variant import Variant
from tensorvitals.torch_internals.pytree import have_equal_tensors, tensor_leaves, tree_map

# With the state that the previous batch leaves when it runs on the newer weights.
_LEAST_CORRELATION = 0.4
_LEAST_ROWS = 4  # to tell a continued stream from chance


def check_carried_state(trial: Trial, batch: Samples, previous: Samples | None) -> Outcome:
    """Run the experiment. `previous` is the same module's last call in the step before."""
    if previous is None:
        raise NotApplicableError("the previous batch is not held")
    carried = carried_state(batch, previous)
    if not carried:
        if not rows_continue(batch, previous) and (deviation := _differs_when_repeated(trial)):
            return Outcome(deviation.evidence, deviation)
        return Outcome("no module keeps state for each sample from one batch to the next")
    trial = trial.on(batch)  # the state fits only the whole batch
    cleared = Variant(state=tree_map(carried, torch.zeros_like))
    before = trial.baseline(cleared)
    after = trial.run(cleared)
    pairs = [
        (a, b) for a, b in zip(before.layers, after.layers, strict=False) if a.shape == b.shape
    ]
    if not pairs or relative_change(*pairs[0]) < rounding(before):
        return Outcome("what the modules keep from the previous batch does not affect the output")
    is_continued = rows_continue(batch, previous)
    if is_continued:
        return Outcome("state is carried between batches whose rows continue each other")
    if batch.rows < 2:
        raise NotApplicableError("state is carried, and one row cannot show whether it should be")
    trial.on(previous).run(Variant())
    name = next((name for name in carried if _was_left(trial, name)), None)
    if name is None:
        return Outcome("the script sets the modules' state for each batch")
    if _is_shared_by_rows(trial, name):
        return Outcome(f"{name} is a memory that all samples share")
    if is_continued is None and batch.roles.tokens is not None:
        raise NotApplicableError(f"{name} is carried between batches, which may be intended")
    cause = locate(trial, Variant(), cleared)
    evidence = f"Clearing {name} moved the output by {largest_change(*pairs[0]):.2g}."
    deviation = Deviation(
        kind="stale_state",
        problem="carried",
        evidence=evidence,
        is_certain=is_continued is not None,
        **(cause.location() if cause else {"where": name.rpartition(".")[0]}),
    )
    return Outcome(evidence, deviation)


def carried_state(batch: Samples, previous: Samples) -> dict[str, Any]:
    """Return the modules' state that has a part for each row, and has changed since `previous`."""
    return {
        name: value
        for name, value in batch.call.state.items()
        if any(_dim_of_rows(tensor, batch.rows) is not None for tensor in tensor_leaves(value))
        and not have_equal_tensors(value, previous.call.state.get(name))
    }


def _differs_when_repeated(trial: Trial) -> Deviation | None:
    """Look for state that a trial does not restore, such as that of a helper object."""
    first = trial.baseline(Variant())
    limit = JUMP * rounding(first)
    # Usually the call in eval mode, which other experiments need too, is already a repetition.
    later = trial.baseline(Variant(mode="eval"))
    if (
        not first.layers
        or not later.layers
        or relative_change(first.layers[0], later.layers[0]) < limit
    ):
        return None
    later = trial.run(Variant())
    if relative_change(first.layers[0], later.layers[0]) < limit:
        return None
    cause = locate(trial, Variant(), Variant())
    return Deviation(
        kind="stale_state",
        problem="repeat",
        evidence="The same call, with the same random state, gave another output the second time.",
        is_certain=False,
        **(cause.location() if cause else {}),
    )


def _dim_of_rows(state: Tensor, rows: int) -> int | None:
    """Running statistics and codebooks have none, unless their size equals the batch's."""
    if not state.is_floating_point() or state.ndim < 2 or rows not in state.shape[:2]:
        return None
    return state.shape.index(rows) if state.any() else None


def _was_left(trial: Trial, name: str) -> bool:
    """Return whether the call began with about the state that the latest run left."""
    samples = trial.samples
    given = tensor_leaves(samples.call.state[name])
    for held, left in zip(given, tensor_leaves(trial.state_left(name)), strict=False):
        if (dim := _dim_of_rows(held, samples.rows)) is not None and held.shape == left.shape:
            # What all rows have in common, such as a learned first state, is left out.
            one, other = (t.float().diff(dim=dim).flatten() for t in (held, left))
            if torch.cosine_similarity(one, other, 0) > _LEAST_CORRELATION:
                return True
    return False


def _is_shared_by_rows(trial: Trial, name: str) -> bool:
    """Clear the first row's part of the state, and return whether other rows move."""
    rows = trial.samples.rows

    def without_first(state: Tensor) -> Tensor:
        dim = _dim_of_rows(state, rows)
        first = torch.tensor([0], device=state.device)
        return state if dim is None else state.index_fill(dim, first, 0)

    state = {name: tree_map(trial.samples.call.state[name], without_first)}
    variant = Variant(state=state, mode="fixed_norms")
    others = Region(torch.arange(rows) > 0, has_pooled=True)
    layer = first_layer_in(others, trial.baseline(variant))
    return find_leak(trial, variant, others, layer) is not None


def rows_continue(batch: Samples, previous: Samples) -> bool | None:
    """Return whether each row continues the same row of the previous batch, or None if unknown."""
    if batch.main is None or previous.main is None or batch.rows != previous.rows:
        return None
    now = batch.by_row(batch.main).cpu()
    before = previous.by_row(previous.main).cpu()
    if now.is_floating_point() and _rows_are_close(before, now):
        return True
    if batch.supervision is None or previous.supervision is None or batch.rows < _LEAST_ROWS:
        return None
    targets = previous.supervision.targets
    if targets.shape == batch.supervision.targets.shape == (batch.rows,):
        # The previous target may be this batch's first or latest token.
        ends = () if now.is_floating_point() else now.reshape(batch.rows, -1).T[[0, -1]]
        if any(_in_most_rows(targets == tokens) for tokens in ends):
            return True
        return _in_most_rows(targets == batch.supervision.targets)
    if previous.supervision.offset == 1 and (targets[:, -1] != IGNORED).all():
        # The last target lies beyond the chunk, so it is the next chunk's first token.
        return _in_most_rows(targets[:, -1] == now[:, 0])
    return None


def _in_most_rows(matches: Tensor) -> bool | None:
    fraction = float(matches.float().mean())
    return True if fraction > 0.85 else False if fraction < 0.65 else None


def _rows_are_close(before: Tensor, now: Tensor) -> bool:
    """Return whether rows lie nearer to their predecessors than to other rows, at the border."""
    pairs = [(before, now)] if before.shape == now.shape else []
    if before.ndim > 1 and before.shape[2:] == now.shape[2:]:
        pairs.append((before[:, -1], now[:, 0]))
    return any(
        (new - old).float().norm() < 0.8 * (new - old.roll(1, 0)).float().norm()
        for old, new in pairs
    )
