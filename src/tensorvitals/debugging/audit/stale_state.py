"""Finds state that one batch leaves for the next, unrelated one."""

from typing import Any

import torch
from torch import Tensor

from tensorvitals import torch_internals
from tensorvitals.capture.supervision.targets import IGNORED
from tensorvitals.core.checks import Deviation
from tensorvitals.debugging.audit.compare import largest_change, locate, relative_change, rounding
from tensorvitals.debugging.audit.samples import Samples
from tensorvitals.debugging.audit.trial import NotApplicableError, Outcome, Trial, Variant
from tensorvitals.torch_internals.pytree import have_equal_tensors, tensor_leaves, tree_map

_LEAST_ROWS = 4  # to tell a continued stream from chance


def check_carried_state(trial: Trial, batch: Samples, previous: Samples | None) -> Outcome:
    """Run the experiment. `previous` is the same module's last call in the step before."""
    if previous is None:
        raise NotApplicableError("the previous batch is not held")
    carried = {
        name: value
        for name, value in batch.call.state.items()
        if _has_a_value_for_each_row(batch, name, value)
        and not have_equal_tensors(value, previous.call.state.get(name))
    }
    if not carried:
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
    is_continued = _is_continued(batch, previous)
    if is_continued:
        return Outcome("state is carried between batches whose rows continue each other")
    cause = locate(trial, Variant(), cleared)
    name = next(iter(carried))
    evidence = f"Clearing {name} moved the output by {largest_change(*pairs[0]):.2g}."
    if is_continued is None:
        raise NotApplicableError(f"{name} is carried between batches, which may be intended")
    deviation = Deviation(
        kind="stale_state",
        problem="carried",
        evidence=evidence,
        is_certain=True,
        **(cause.location() if cause else {"where": name.rpartition(".")[0]}),
    )
    return Outcome(evidence, deviation)


def _has_a_value_for_each_row(batch: Samples, name: str, value: Any) -> bool:
    """Running statistics and codebooks have none, unless their size equals the batch's."""
    tensors = [tensor for tensor in tensor_leaves(value) if tensor.is_floating_point()]
    is_saved = name in _persistent_buffers(batch)
    return not is_saved and any(
        t.ndim > 1 and batch.rows in t.shape[:2] and t.any() for t in tensors
    )


def _persistent_buffers(batch: Samples) -> set[str]:
    prefix = f"{batch.call.layer}." if batch.call.layer else ""
    return {
        f"{prefix}{name}"
        for name, _ in batch.module.named_buffers()
        if torch_internals.is_persistent(
            batch.module.get_submodule(name.rpartition(".")[0]), name.rpartition(".")[2]
        )
    }


def _is_continued(batch: Samples, previous: Samples) -> bool | None:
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
