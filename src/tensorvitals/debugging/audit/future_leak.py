"""Changes later positions of a sequence, and checks that earlier predictions stay the same."""

import contextlib
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from tensorvitals.capture.supervision.batch import Argument
from tensorvitals.capture.supervision.targets import IGNORED
from tensorvitals.core.checks import Deviation
from tensorvitals.debugging.audit.compare import (
    Leak,
    Region,
    find_leak,
    first_layer_in,
    repeats,
    returned_logits,
)
from tensorvitals.debugging.audit.leak_map import LeakMap
from tensorvitals.debugging.audit.samples import Samples, other_values
from tensorvitals.debugging.audit.trial import NotApplicableError, Outcome, Trial
from tensorvitals.debugging.audit.variant import Mode, Variant
from tensorvitals.debugging.tracing.sandbox import ModelError

# Where each row is cut, as a fraction of its supervised positions. They differ so that attention
# within blocks cannot hide behind a block's border.
_CUTS = (0.5, 0.3, 0.7, 0.42, 0.61)
_MAX_OFFSET = 4
# These mix positions in many healthy models.
_OFTEN_INTENDED = ("routing", "batch_norm", "scale")
_NORMAL_DRAWS = ("randn", "randn_like", "normal")


class _Prediction(NamedTuple):
    """Each `supervised` position is trained to predict `sequence` at `offset` places later.

    `argument` is None if the model makes the sequence itself, as a decoder does from its labels.
    """

    sequence: Tensor
    argument: Argument | None
    supervised: Tensor
    offset: int
    start: int = 0
    positions: int | None = None


def check_future(
    trial: Trial, batch: Samples, regression_offset: int | None, mode: Mode = "train"
) -> Outcome:
    """Run the experiment. `regression_offset` is set if a regression predicts a later input."""
    samples = trial.samples
    prediction = _find_prediction(samples, batch, regression_offset)
    supervised = prediction.supervised
    places = torch.arange(supervised.size(1))
    is_target = supervised.roll(prediction.offset, 1) & (places >= prediction.offset)
    can_cut = is_target.roll(-prediction.offset, 1)
    cuts = torch.tensor([_cut(row, _CUTS[i % len(_CUTS)]) for i, row in enumerate(can_cut)])

    def split(cuts: Tensor) -> tuple[Tensor, Region]:
        """Return the positions to change, and those to compare, for one cut or one in each row."""
        keep = supervised & (places <= cuts[..., None])
        region = Region(
            keep, prediction.start, prediction.positions, is_sequence_first=samples.row_dim == 1
        )
        # Only targets are changed: other ids may be placeholders, whose count must stay the same.
        return is_target & (places >= cuts[..., None] + prediction.offset), region

    is_changed, region = split(cuts)
    if not is_changed.any():
        raise NotApplicableError("no position of the batch is trained to predict a later one")
    sequence = prediction.sequence

    def with_other(chosen: Tensor) -> Tensor:
        where = chosen.to(sequence.device)
        changed = sequence.clone()
        changed[where] = other_values(sequence[where], sequence[is_target.to(sequence.device)])
        return changed

    def change(chosen: Tensor) -> Variant:
        if prediction.argument is None:
            return Variant(embedded=(sequence, with_other(chosen)), mode=mode)
        return Variant(samples.replacing(prediction.argument, with_other(chosen)), mode=mode)

    leak = _find_in_logits(trial, batch, change(is_changed), region)
    if leak is not None and (cuts != cuts[leak.row]).any():
        # A model that mixes rows, as in mixup, shows one row's change before another's cut.
        in_all_rows, before_cut = split(cuts[leak.row])
        if not repeats(trial, leak, change(in_all_rows), before_cut):
            for cut in cuts[cuts >= 0].unique():
                is_changed, region = split(cut)
                if leak := _find_in_logits(trial, batch, change(is_changed), region):
                    break
    is_text = not sequence.is_floating_point()
    units, outputs = ("tokens", "logits") if is_text else ("time steps", "output")
    if leak is None:
        return Outcome(f"changing later {units} did not move the {outputs} at earlier positions")
    position = (leak.position or 0) - prediction.start
    span = (is_changed[leak.row] if is_changed[leak.row].any() else is_changed.any(0)).nonzero()
    evidence = (
        f"Changing {units} {int(span.min())}-{int(span.max())} moved the {outputs} at position "
        f"{position} by {leak.moved:.2g}."
    )
    mechanism = leak.cause.mechanism if leak.cause else None
    is_certain = mechanism is not None and mechanism not in _OFTEN_INTENDED
    problem = mechanism if mechanism in ("attention", *_OFTEN_INTENDED) else "other"
    if is_certain and _is_autoencoder(trial, sequence, with_other(is_changed), region):
        problem = "encoder"
        is_certain = False
    deviation = Deviation(
        kind="future_leak",
        problem=problem,
        evidence=evidence,
        is_certain=is_certain,
        **(leak.cause.location() if leak.cause else {}),
    )
    row = leak.row

    def earlier(changed: Tensor) -> Tensor:
        return supervised[row] & (places + prediction.offset <= places[changed].min())

    leak_map = LeakMap(trial, leak, region, is_target[row].long() - 1, change, earlier)
    return Outcome(evidence, deviation, leak_map.measure)


def sees_future_in_eval(trial: Trial) -> bool:
    with contextlib.suppress(NotApplicableError):
        deviation = check_future(trial, trial.samples, None, "eval").deviation
        return deviation is not None and deviation.is_certain
    return False


def _find_in_logits(trial: Trial, batch: Samples, variant: Variant, region: Region) -> Leak | None:
    """Look in the returned logits where the model's own code makes them, or else in the head's."""
    slot = returned_logits(region, trial.baseline(variant), batch)
    if slot is None:
        return _leak_in_every_call(trial, variant, region)
    if (leak := find_leak(trial, variant, region, None, slot)) is None:
        return None
    with contextlib.suppress(ModelError, NotApplicableError):
        if repeats(trial, leak, replace(variant, mode="eval"), region):
            return leak
    # Training may add a term from the whole batch on purpose, as a sampled softmax does.
    return _leak_in_every_call(trial, variant, region)


def _leak_in_every_call(trial: Trial, variant: Variant, region: Region) -> Leak | None:
    """A head may also be called for another task, such as predicting the previous token."""
    baseline = trial.baseline(variant)
    first = first_layer_in(region, baseline)
    leak = find_leak(trial, variant, region, first)
    for layer in range(first + 1, baseline.head_calls) if leak else ():
        with contextlib.suppress(NotApplicableError):
            has_region = region.arrange(baseline.layers[layer]) is not None
            if has_region and find_leak(trial, variant, region, layer) is None:
                return None
    return leak


def _is_autoencoder(trial: Trial, sequence: Tensor, changed: Tensor, region: Region) -> bool:
    """Return whether the model samples a code for each row, or decodes causally after encoding."""
    baseline = trial.baseline(Variant())
    if any(event.op in _NORMAL_DRAWS and event.is_vectors for event in baseline.events):
        return True
    lookups = [
        (index, length)
        for index, ids in enumerate(baseline.embedded)
        for rows in ((ids, ids.T) if ids.ndim == 2 else ())
        if torch.equal(rows.to(sequence), sequence[:, : (length := rows.size(1))])
    ]
    if len(lookups) < 2:
        return False
    index, length = lookups[-1]
    decoded = Variant(embedded=(sequence[:, :length], changed[:, :length]), first_lookup=index)
    with contextlib.suppress(NotApplicableError):
        return _leak_in_every_call(trial, decoded, region) is None
    return False


def offset_of_targets(samples: Samples, targets: list[Tensor]) -> int | None:
    """Return the k for which a regression's target at each time step is the input k steps later."""
    if samples.main is None or samples.main.tensor.ndim < 2 or samples.row_dim > 1:
        return None
    inputs = samples.by_row(samples.main)
    length = inputs.size(1)
    for target in targets:
        if (target.ndim, target.dtype, target.device) != (inputs.ndim, inputs.dtype, inputs.device):
            continue
        target = target.movedim(samples.row_dim, 0)
        for offset in range(1, min(_MAX_OFFSET, length // 2)):
            is_shifted = torch.equal(target[:, : length - offset], inputs[:, offset:])
            if is_shifted and not torch.equal(inputs[:, :-offset], inputs[:, offset:]):
                return offset
    return None


def _find_prediction(
    samples: Samples, batch: Samples, regression_offset: int | None
) -> _Prediction:
    supervision = samples.supervision
    if supervision and supervision.tokens is not None and (supervision.offset or 0) > 0:
        assert supervision.offset is not None
        argument = samples.roles.tokens if samples.has_token_targets else None
        return _Prediction(
            samples.by_row(argument) if argument else supervision.tokens,
            argument,
            supervised_tokens(samples, supervision.tokens.size(1)),
            supervision.offset,
            supervision.start,
            supervision.targets.size(1),
        )
    if regression_offset and samples.main:
        sequence = samples.by_row(samples.main)
        supervised = torch.ones(sequence.shape[:2], dtype=torch.bool)
        for gradient in batch.call.gradients.values():  # the loss may leave out some time steps
            if gradient is not None and batch.main and gradient.shape == batch.main.tensor.shape:
                steps = gradient.movedim(batch.row_dim, 0).any(0)
                supervised &= steps.reshape(len(steps), -1).any(1).cpu()
        return _Prediction(sequence, samples.main, supervised, regression_offset)
    raise NotApplicableError("the targets are not later positions of the input")


def supervised_tokens(samples: Samples, length: int) -> Tensor:
    """Return which of `length` real input positions have a target, as (rows, length)."""
    supervision = samples.supervision
    assert supervision is not None
    supervised = supervision.targets != IGNORED
    after = length + supervision.start - supervised.size(1)
    supervised = torch.nn.functional.pad(supervised, (-supervision.start, after))
    # Left padding is paired with the first token. With no key to attend to, it sees them all.
    return supervised if supervision.real is None else supervised & supervision.real


def _cut(can_cut: Tensor, fraction: float) -> int:
    places = can_cut.nonzero()[:, 0]
    return int(places[int(fraction * len(places))]) if len(places) else -1
