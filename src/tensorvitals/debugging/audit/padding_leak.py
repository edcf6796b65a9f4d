"""Changes the padding of a batch, and checks that what the loss reads stays the same."""

import contextlib
import functools
import inspect
import re
from typing import NamedTuple

import torch
from torch import Tensor, nn

from tensorvitals.capture.supervision.batch import LENGTHS, Argument
from tensorvitals.core.checks import Deviation
from tensorvitals.debugging.audit.compare import (
    Cause,
    Region,
    find_leak,
    first_layer_in,
    mask_of,
    relative_change,
    rounding,
    sample_of,
)
from tensorvitals.debugging.audit.future_leak import supervised_tokens
from tensorvitals.debugging.audit.leak_map import LeakMap
from tensorvitals.debugging.audit.samples import Samples, other_values
from tensorvitals.debugging.audit.trial import NotApplicableError, Outcome, Trial
from tensorvitals.debugging.audit.variant import Result, Variant
from tensorvitals.debugging.tracing.sandbox import ModelError

NO_PADDING = "the batch has no padding"
_PADDING_MASK = re.compile("attention|attn|pad")
# Models that read padding through these usually know it, and always pad with the same value.
_ACCEPTED = {
    "convolution": "a convolution or pooling window reads the padding",
    "batch_norm": "batch norm reads the padding",
    "routing": "padding competes with tokens for the experts",
    "scale": "a quantiser's scale covers the padding",
}


class Padding(NamedTuple):
    """A padded input. `is_declared` if the call tells the model where the padding is."""

    content: Argument
    real: Tensor
    is_declared: bool


def find_padding(samples: Samples) -> Padding | None:
    """Find padding from a mask, from lengths, or from the id that the model calls padding."""
    roles = samples.roles
    main = samples.main
    if roles.masked is not None and roles.real is not None:
        padding = Padding(roles.masked, roles.real.cpu(), True)
        # Another mask may mark the prompt, or the frames that are given.
        if not _is_named_padding(samples) and not _is_constant(samples, padding):
            return None
    elif main is None or main.tensor.ndim < 2:
        return None
    elif (real := _within_lengths(samples, main)) is not None:
        padding = Padding(main, real, True)
    elif roles.tokens and (real := _unlike_pad_id(samples, roles.tokens)) is not None:
        padding = Padding(roles.tokens, real, False)
    else:
        return None
    return None if padding.real.all() else padding


def check_padding(trial: Trial, batch: Samples, previous: Samples | None) -> Outcome:
    """Run the experiment. `batch` is the whole real call, with its outputs' gradients."""
    if deviation := _pooled_by_the_loss(batch):
        return Outcome(deviation.evidence, deviation)
    samples = trial.samples
    if (padding := find_padding(samples)) is None:
        raise NotApplicableError(NO_PADDING)
    if _is_predicted(batch):
        raise NotApplicableError("the loss reads the masked positions, so they may not be padding")
    change = functools.partial(_with_other_values, trial, padding)
    variant = change(~padding.real)
    region, layer, slot = _watched(trial, batch, padding, trial.baseline(variant))
    leak = find_leak(trial, variant, region, layer, slot)
    if leak is None:
        if deviation := _divided_by_padded_length(trial, padding, previous, layer, slot):
            return Outcome(deviation.evidence, deviation)
        return Outcome("changing the padding did not move the outputs that the loss reads")
    mechanism = leak.cause.mechanism if leak.cause else None
    if mechanism in _ACCEPTED:
        raise NotApplicableError(f"{_ACCEPTED[mechanism]}, which is usually intended")
    if _is_same_without_padding(trial, padding, leak.row, layer, slot):
        return Outcome("a sample gave the same output with and without its padding")
    # Without a mask the model may have no way to ignore padding, and its author may know that.
    is_forgotten = not padding.is_declared and mechanism == "attention" and _takes_mask(samples)
    is_norm = leak.cause is not None and "norm" in (leak.cause.event.op or "")
    is_certain = mechanism is not None and not is_norm and (padding.is_declared or is_forgotten)
    count = int((~padding.real[leak.row]).sum())
    evidence = f"Changing the {count} padded positions of a sample moved its output by "
    evidence += f"{leak.moved:.2g}."
    problem = "attention" if mechanism == "attention" else "pooling"
    deviation = Deviation(
        kind="padding_leak",
        problem=problem if padding.is_declared else "no_mask",
        evidence=evidence,
        is_certain=is_certain,
        **(leak.cause.location() if leak.cause else {}),
    )
    real = padding.real[leak.row]
    read = region.keep[leak.row]

    def forbidden(changed: Tensor) -> Tensor:
        return read & ~real[changed].any()

    leak_map = LeakMap(trial, leak, region, real.long(), change, forbidden)
    return Outcome(evidence, deviation, leak_map.measure)


def _with_other_values(trial: Trial, padding: Padding, chosen: Tensor) -> Variant:
    samples = trial.samples
    content = samples.by_row(padding.content)
    real = padding.real.to(content.device)
    changed = content.clone()
    chosen = chosen.to(content.device)
    changed[chosen] = other_values(content[chosen], content[real])
    if content.is_floating_point():
        return Variant(samples.replacing(padding.content, changed), mode="fixed_norms")
    # Through the embedding, since the model may find the padding from the ids.
    variant = Variant(embedded=(content, changed), mode="fixed_norms")
    layouts = (content.flatten(), content.T.flatten())
    for ids in trial.baseline(variant).embedded:
        if any(torch.equal(ids.flatten(), layout) for layout in layouts):
            return variant
    raise NotApplicableError("no embedding reads the padded ids as they are")


def _watched(
    trial: Trial, batch: Samples, padding: Padding, baseline: Result
) -> tuple[Region, int | None, int]:
    """Choose the region, and the layer or else the output slot, that the loss reads."""
    samples = trial.samples
    supervision = samples.supervision
    real = padding.real
    if supervision and samples.has_token_targets and padding.content is samples.roles.tokens:
        keep = real & supervised_tokens(samples, real.size(1))
        region = Region(keep, supervision.start, supervision.targets.size(1), has_pooled=True)
        return region, first_layer_in(region, baseline), 0
    region = Region(real, has_pooled=True)
    slots = [
        slot
        for slot, output in enumerate(baseline.outputs)
        if output.is_floating_point() and region.arrange(output) is not None
    ]
    # If the model returns its loss, only that has a gradient, and its logits come next.
    slots = [slot for slot in slots if slot in batch.call.gradients] or slots
    return (region, None, slots[0]) if slots else (region, first_layer_in(region, baseline), 0)


def _without_padding(trial: Trial, padding: Padding, row: int) -> tuple[Trial, list[Variant]]:
    """Return a trial of one sample, and its variants with and without its padding."""
    alone = trial.samples.take(torch.tensor([row]))
    real = padding.real[row]
    places = real.nonzero()[:, 0]
    shapes = {(1, len(real)): 1, (len(real), 1): 0}
    inputs = {
        id(argument.tensor): argument.tensor.index_select(dim, places.to(argument.tensor.device))
        for argument in alone.roles.arguments
        if (dim := shapes.get(argument.tensor.shape[:2])) is not None  # type: ignore[arg-type]
    }
    return trial.on(alone), [Variant(given, mode="fixed_norms") for given in ({}, inputs)]


def _is_same_without_padding(
    trial: Trial, padding: Padding, row: int, layer: int | None, slot: int
) -> bool:
    """Run one sample unpadded. A model may rely on the padding's value, such as a zero vector."""
    one, variants = _without_padding(trial, padding, row)
    with contextlib.suppress(ModelError, IndexError):
        results = [one.run(variant) for variant in variants]
        padded, bare = (r.outputs[slot] if layer is None else r.layers[layer] for r in results)
        region = Region(padding.real[row][None])
        if padded.shape != bare.shape and (arranged := region.arrange(padded)):
            padded = arranged[0][mask_of(*arranged)]
        return relative_change(padded.flatten(), bare.flatten()) < rounding(results[0])
    return False


def _divided_by_padded_length(
    trial: Trial, padding: Padding, previous: Samples | None, layer: int | None, slot: int
) -> Deviation | None:
    """Look for a mean over all positions, after those of the padding were set to zero."""
    rows, length = padding.real.shape
    events = trial.baseline(Variant(mode="fixed_norms")).events
    means = (e.shape for e in events if e.op == "mean" and e.is_vectors)
    if not any(rows in shape and length not in shape and max(shape) > 1 for shape in means):
        return None
    row = int(padding.real.sum(1).argmin())
    one, variants = _without_padding(trial, padding, row)
    try:
        padded, bare = (one.run(variant, sample_of) for variant in variants)
    except ModelError:
        return None
    fraction = float(padding.real[row].float().mean())
    scaled = {
        e.key: fraction * e.values for e in bare.events if e.values is not None and e.values.any()
    }
    shrunk = (
        event
        for event in padded.events
        if event.op == "mean"
        and event.values is not None
        and event.key in scaled
        and relative_change(event.values, scaled[event.key]) < rounding(padded) < 1 - fraction
    )
    mean = next(shrunk, None)
    if mean is None or _is_same_without_padding(trial, padding, row, layer, slot):
        return None
    # If every batch has the same length, this is a sum with a constant factor.
    before = previous.by_row(previous.main).shape[1:2] if previous and previous.main else (length,)
    count = int((~padding.real[row]).sum())
    return Deviation(
        kind="padding_leak",
        problem="pooling",
        evidence=f"Removing the {count} padded positions of a sample changed this mean.",
        is_certain=before != (length,),
        **Cause(mean, "statistic").location(),
    )


def _pooled_by_the_loss(batch: Samples) -> Deviation | None:
    """Check the real gradient of an output with positions, which code outside the model pools."""
    padding = find_padding(batch)
    if padding is None or not padding.is_declared:
        return None
    for gradient in _gradients_by_position(batch, padding.real):
        rows = (~padding.real).any(1).nonzero()[:, 0].tolist()[:8]
        averaged = 0
        picked = 0
        for row in rows:
            real = padding.real[row].to(gradient.device)
            at_padding = gradient[row][~real]
            at_tokens = gradient[row][real]
            averaged += bool(at_padding.any() and (gradient[row] == at_tokens[0]).all())
            picked += bool(at_padding.any(1).sum() == 1 < len(at_padding) and not at_tokens.any())
        if averaged == len(rows) or picked:
            is_text = not padding.content.tensor.is_floating_point()
            how = "the same gradient as the real ones" if averaged else "the only gradient"
            evidence = f"In {averaged or picked} of {len(rows)} padded samples, padding got {how}."
            return Deviation(
                kind="padding_leak",
                problem="pooling",
                evidence=evidence,
                # A mask may also mark what is given, and leave the rest to be predicted.
                is_certain=bool(averaged) or (is_text and _is_constant(batch, padding)),
                source=batch.call.call_site,
            )
    return None


def _gradients_by_position(batch: Samples, real: Tensor) -> list[Tensor]:
    gradients = [gradient for gradient in batch.call.gradients.values() if gradient is not None]
    return [g for g in gradients if g.ndim == 3 and g.shape[:2] == real.shape]


def _is_predicted(batch: Samples) -> bool:
    """Return whether a mask with no telling name hides positions that get a gradient."""
    real = batch.roles.real
    if real is None or _is_named_padding(batch):
        return False
    return any(g[~real.to(g.device)].any() for g in _gradients_by_position(batch, real))


def _is_named_padding(samples: Samples) -> bool:
    return samples.roles.mask is not None and bool(_PADDING_MASK.search(samples.roles.mask.name))


def _is_constant(samples: Samples, padding: Padding) -> bool:
    content = padding.content.tensor
    if content.shape[:2] != padding.real.shape:
        content = samples.by_row(padding.content)
    padded = content[~padding.real.to(content.device)]
    return bool((padded == padded[:1]).all())


def _within_lengths(samples: Samples, main: Argument) -> Tensor | None:
    rows, length = samples.by_row(main).shape[:2]
    for argument in samples.roles.arguments:
        lengths = argument.tensor.cpu()
        is_lengths = LENGTHS.search(argument.name) and not lengths.is_floating_point()
        if is_lengths and lengths.shape == (rows,) and 0 < lengths.min() <= lengths.max() <= length:
            real = torch.arange(length) < lengths[:, None]
            # Otherwise these are the lengths of something else, such as a prompt.
            if len(samples.by_row(main).cpu()[~real].unique()) <= 1:
                return real
    return None


def _unlike_pad_id(samples: Samples, tokens: Argument) -> Tensor | None:
    embeddings = (m for m in samples.module.modules() if isinstance(m, nn.Embedding))
    configured = getattr(getattr(samples.module, "config", None), "pad_token_id", None)
    pad_id = next((m.padding_idx for m in embeddings if m.padding_idx is not None), configured)
    if not isinstance(pad_id, int):
        return None
    real = samples.by_row(tokens).cpu() != pad_id
    is_one_block = ((real[:, 1:] != real[:, :-1]).sum(1) <= 1).all() and real.any(1).all()
    # A single id at the end of a row may be an end token that doubles as padding.
    return real if is_one_block and (~real).sum(1).max() > 1 else None


def _takes_mask(samples: Samples) -> bool:
    """Return whether the model has a parameter for a padding mask, and the call passes no mask."""
    parameters = inspect.signature(samples.module.forward).parameters
    is_given = any("mask" in argument.name for argument in samples.roles.arguments)
    return not is_given and any(re.search("(attention|padding)_mask", p) for p in parameters)
