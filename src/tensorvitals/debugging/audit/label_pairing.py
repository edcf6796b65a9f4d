"""Finds out whether a loss shifts its labels and a model can copy them, where no graph shows it."""

import dataclasses
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tensorvitals.capture.supervision.targets import IGNORED, Supervision
from tensorvitals.core.checks import checked
from tensorvitals.core.label_facts import LABEL_OFFSET
from tensorvitals.core.records import Fact
from tensorvitals.debugging.audit.samples import Samples, other_values
from tensorvitals.debugging.audit.trial import Trial
from tensorvitals.debugging.audit.variant import Variant
from tensorvitals.debugging.tracing.sandbox import ModelError

_CAUSAL = 100  # times more than earlier logits move, which is by rounding at most


def find_shift(trial: Trial) -> int | None:
    """Return 1 if the loss shifts its labels, 0 if it does not, and None if known or unknowable.

    A loss that shifts never reads the first label. So the first label is changed, and the second.
    """
    samples = trial.samples
    labels = samples.roles.labels
    supervision = samples.supervision
    if supervision is None or supervision.is_paired or supervision.offset is None:
        return None
    if labels is None or samples.roles.tokens is None or not samples.has_token_targets:
        return None
    given = samples.by_row(labels)
    tokens = samples.by_row(samples.roles.tokens)
    try:
        loss = _loss_of(trial.baseline(Variant()).outputs)
        for position in range(min(2, given.size(1))):
            changed = given.clone()
            changed[:, position] = torch.where(given[:, position] < 0, tokens[:, -1], IGNORED)
            outputs = trial.run(Variant(samples.replacing(labels, changed))).outputs
            if not torch.allclose(_loss_of(outputs), loss, rtol=1e-6, atol=0):
                # A loss that is not repeatable, as on some GPUs, would seem to read every label.
                again = _loss_of(trial.run(Variant()).outputs)
                return position if torch.allclose(again, loss, rtol=1e-7, atol=0) else None
    except ModelError:
        pass
    return None


def paired(samples: Samples, shift: int) -> Samples:
    """Return the samples with the targets that their loss pairs with each position."""
    supervision = samples.supervision
    assert supervision is not None
    assert supervision.offset is not None
    supervision = dataclasses.replace(
        supervision,
        targets=F.pad(supervision.targets, (-shift, shift), value=IGNORED),
        offset=supervision.offset + shift,
        is_paired=True,
    )
    return dataclasses.replace(samples, supervision=supervision)


def offset_facts(supervision: Supervision | None, step: int) -> list[Fact]:
    """Return the evidence for `label_shift`, once the pairing is known."""
    if supervision is None or supervision.tokens is None or not supervision.offset:
        return []
    if supervision.offset == 1:
        return [checked("label_shift", step, "offset", "the targets are the next tokens")]
    return [Fact(LABEL_OFFSET, step, _counts(supervision))]


def copy_facts(trial: Trial, batch: Samples, step: int) -> list[Fact]:
    """Return the evidence for `label_shift`, if a causal model reads the label that it predicts.

    One token of each row is changed. That must move its own and later logits, and no earlier one.
    """
    samples = trial.samples
    supervision = samples.supervision
    tokens = samples.roles.tokens
    if supervision is None or supervision.offset != 0 or not supervision.is_paired:
        return []
    if tokens is None or not samples.has_token_targets or supervision.start:
        return []
    ids = samples.by_row(tokens)
    is_given = (supervision.targets != IGNORED).to(ids.device)
    baseline = trial.baseline(Variant())
    is_read = any(torch.equal(one.flatten(), tokens.tensor.flatten()) for one in baseline.embedded)
    if not is_read or is_given.shape != ids.shape or not baseline.layers:
        return []
    middle = (is_given.cumsum(1) > is_given.sum(1, keepdim=True) // 2).int().argmax(1, keepdim=True)
    after_middle = torch.arange(ids.size(1), device=ids.device) - middle
    is_changed = is_given & (after_middle == 0)
    changed = ids.clone()
    changed[is_changed] = other_values(ids[is_changed], ids[is_given])
    try:
        logits = trial.run(Variant(samples.replacing(tokens, changed))).layers[0]
    except ModelError:
        return []
    if logits.ndim != 3 or logits.shape[:2] != tokens.tensor.shape:
        return []
    moved = (logits - baseline.layers[0]).abs().amax(2).movedim(samples.row_dim, 0).to(ids.device)
    earlier, later = ((moved * part).max() for part in (after_middle < 0, after_middle > 0))
    if not (later > _CAUSAL * earlier and (moved[is_changed] > _CAUSAL * earlier).all()):
        return []
    assert batch.supervision is not None
    return [Fact(LABEL_OFFSET, step, _counts(batch.supervision) | {"copies": True})]


def _counts(supervision: Supervision) -> dict[str, Any]:
    assert supervision.tokens is not None
    targets = supervision.targets
    return {
        "offset": supervision.offset,
        "count": int((targets != IGNORED).sum()),
        "next_by_chance": int((targets[:, :-1] == supervision.tokens[:, 1:]).sum()),
    }


def _loss_of(outputs: list[Tensor]) -> Tensor:
    scalars = (output for output in outputs if not output.ndim and output.is_floating_point())
    return next(scalars, torch.zeros(())).double().cpu()
