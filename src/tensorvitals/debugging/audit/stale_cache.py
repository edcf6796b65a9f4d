"""Finds a tensor that a module computed once, and has kept while its weights or input changed."""

from collections.abc import Iterator
from typing import Any

import torch

from tensorvitals.core.checks import Deviation
from tensorvitals.debugging.audit.compare import LEAST_MOVEMENT, relative_change
from tensorvitals.debugging.audit.samples import Samples
from tensorvitals.debugging.audit.trial import NotApplicableError, Outcome, Trial
from tensorvitals.debugging.audit.variant import Mode, Result, Variant
from tensorvitals.debugging.tracing.sandbox import ModelError
from tensorvitals.torch_internals.pytree import have_equal_tensors, tensor_leaves

_MAX_CANDIDATES = 3
_MODES: tuple[Mode, ...] = ("train", "eval")


def check_caches(trial: Trial, previous: Samples | None) -> Outcome:
    """Empty each attribute that stays the same, and compare it with what the module puts there."""
    if previous is None:
        raise NotApplicableError("the previous batch is not held")
    # One of each name, since the layers of a model are alike. Those called a cache come first.
    candidates = {name.rpartition(".")[2]: name for name in _unchanged(trial, previous)}
    for key in sorted(candidates, key=lambda key: "cache" not in key)[:_MAX_CANDIDATES]:
        try:
            deviation = _find_stale(trial, previous, candidates[key])
        except ModelError:  # it is a constant, which the model does not compute
            continue
        if deviation:
            return Outcome(deviation.evidence, deviation)
    return Outcome("no module keeps a tensor that it computed from older weights")


def _unchanged(trial: Trial, previous: Samples) -> Iterator[str]:
    """Yield the plain attributes with tensors that the last step did not change."""
    state = trial.samples.call.state
    before = previous.call.state
    # A module that counts its calls may refresh its cache on a schedule.
    counting = {
        name.rpartition(".")[0]
        for name, value in state.items()
        if type(value) is int and value != before.get(name)
    }
    for name, value in reversed(state.items()):
        owner, _, key = name.rpartition(".")
        is_attribute = owner in trial.modules and key in vars(trial.modules[owner])
        tensors = tensor_leaves(value)
        fits = any(t.is_floating_point() or _has_rows(t, trial.samples) for t in tensors)
        is_candidate = is_attribute and fits and owner not in counting
        if is_candidate and have_equal_tensors(value, before.get(name)):
            yield name


def _find_stale(trial: Trial, previous: Samples, name: str) -> Deviation | None:
    held = trial.samples.call.state[name]
    for mode in _MODES:
        emptied = Variant(state={name: {} if isinstance(held, dict) else None}, mode=mode)
        result = trial.run(emptied)
        if tensor_leaves(fresh := trial.state_left(name)):
            break
    change = _change(held, fresh)
    has_rows = any(_has_rows(tensor, trial.samples) for tensor in tensor_leaves(held))
    baseline = trial.baseline(emptied)
    is_same = have_equal_tensors(held, fresh) if has_rows else change < LEAST_MOVEMENT
    if is_same or _random_ops(result) > _random_ops(baseline):
        return None
    if have_equal_tensors(baseline.layers, result.layers):
        return None
    trial.on(previous if has_rows else previous.few()).run(emptied)
    owner, _, key = name.rpartition(".")
    if not have_equal_tensors(fresh, trial.state_left(name)):  # it is computed from the data
        if not has_rows:
            return None
        return Deviation(
            kind="stale_state",
            problem="first_batch",
            evidence=f"Once {name} was emptied, its rows were filled with other values.",
            is_certain=mode == "train" and ("cache" in key.lower() or "mask" in key.lower()),
            where=owner,
        )
    if change < LEAST_MOVEMENT:
        return None
    return Deviation(
        kind="stale_state",
        problem="cached",
        evidence=f"Once {name} was emptied, the module filled it with values that differ by up to "
        f"{100 * change:.2g}%.",
        # A copy of the first weights may be intended, and a script may clear it for validation.
        is_certain=mode == "train" and "cache" in key.lower(),
        where=owner,
    )


def _has_rows(tensor: torch.Tensor, samples: Samples) -> bool:
    """A square matrix is more likely a statistic of the features."""
    return (
        tensor.ndim > 1 and len(tensor) == samples.rows > 1 and tensor.shape != (samples.rows,) * 2
    )


def _change(held: Any, fresh: Any) -> float:
    """Return the largest relative change. Masks and signs are chosen once on purpose."""
    pairs = zip(tensor_leaves(held), tensor_leaves(fresh), strict=False)
    changes = (
        relative_change(old, new.detach())
        for old, new in pairs
        if old.shape == new.shape and old.is_floating_point() and len(torch.unique(old)) > 3
    )
    return max(changes, default=0.0)


def _random_ops(result: Result) -> int:
    return sum(event.randomness == "other" for event in result.events)
