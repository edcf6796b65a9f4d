"""Changes one sample, and checks that the outputs of the others stay the same."""

import re

import torch
from torch import Tensor

from tensorvitals.capture.supervision.batch import Argument
from tensorvitals.core.checks import Deviation
from tensorvitals.debugging.audit.compare import (
    Cause,
    Leak,
    Region,
    find_leak,
    first_layer_in,
    returned_logits,
    watched,
)
from tensorvitals.debugging.audit.future_leak import supervised_tokens
from tensorvitals.debugging.audit.leak_map import LeakMap
from tensorvitals.debugging.audit.samples import Samples, other_values
from tensorvitals.debugging.audit.trial import NotApplicableError, Outcome, Trial
from tensorvitals.debugging.audit.variant import Variant
from tensorvitals.debugging.tracing.sandbox import ModelError

_DOCUMENT_IDS = re.compile(r"doc|seq_id|sequence_id|segment_ids$|attention_mask")
_BOUNDARIES = re.compile(r"cu_seq")
_RESHAPES = ("view", "unsafe_view")


def check_rows(trial: Trial, batch: Samples) -> Outcome:
    """Replace the first row. This runs in eval mode, where batch norm and mixup mix no rows."""
    samples = trial.samples
    if samples.main is None or samples.rows < 2:
        raise NotApplicableError("the batch has only one row")
    main = samples.by_row(samples.main)
    other = next((i for i in range(1, samples.rows) if not torch.equal(main[i], main[0])), None)
    if other is None:
        raise NotApplicableError("all rows of the batch are the same")
    rows = torch.arange(samples.rows)

    def change(chosen: Tensor) -> Variant:
        # A copy of another row is always a valid sample, with its own mask and labels.
        order = rows.clone()
        for row in rows[chosen].tolist():
            order[row] = other if torch.equal(main[row], main[0]) else 0
        inputs = {
            id(argument.tensor): argument.tensor.index_select(dim, order.to(argument.tensor.device))
            for argument in samples.roles.arguments
            if (dim := samples.dim_of_rows(argument.tensor)) is not None
        }
        return Variant(inputs, mode="eval")

    variant = change(rows == 0)
    region = Region(rows > 0)
    baseline = trial.baseline(variant)
    slot = returned_logits(region, baseline, batch)
    layer = first_layer_in(region, baseline) if slot is None else None
    leak = find_leak(trial, variant, region, layer, slot or 0)
    if leak is None:
        return Outcome("replacing one row of the batch did not move the outputs of the others")
    if not _are_rows_samples(trial, batch, leak):
        raise NotApplicableError("the rows affect each other, and may be the parts of one sample")
    evidence = f"In eval mode, replacing one row moved another's output by {leak.moved:.2g}."
    leak_map = LeakMap(trial, leak, region, torch.zeros_like(rows), change, torch.logical_not)
    mechanism = leak.cause.mechanism if leak.cause else None
    if mechanism in ("routing", "batch_norm", "statistic", "scale"):
        problem = "statistic" if mechanism != "routing" else "routing"
        return _outcome(problem, evidence, leak_map, False)
    # Rows of features could also be the elements of a set, or the steps of one sequence.
    has_sequences = main.ndim > 2 or samples.roles.tokens is not None
    is_certain = has_sequences and leak.cause is not None and not _mixes_vectors(trial, leak.cause)
    return _outcome("rows", evidence, leak_map, is_certain)


def check_documents(trial: Trial) -> Outcome:
    """Change the first of the documents that are packed into each row."""
    samples = trial.samples
    tokens = samples.roles.tokens
    documents = None if tokens is None else _documents(trial, samples.by_row(tokens).shape)
    is_marked = True
    if tokens is not None and documents is None:
        documents, is_marked = _documents_within_model(trial, tokens)
    if tokens is None or documents is None:
        raise NotApplicableError("the batch marks no packed documents")
    ids = samples.by_row(tokens)
    first = documents.where(documents >= 0, documents.max()).amin(1, keepdim=True)
    keep = documents > first
    is_changed = (documents == first) & keep.any(1, keepdim=True)
    supervision = samples.supervision
    region = Region(keep)
    if supervision and samples.has_token_targets:
        keep = keep & supervised_tokens(samples, ids.size(1))
        region = Region(keep, supervision.start, supervision.targets.size(1))
    if not keep.any():
        raise NotApplicableError("no row of the batch has a second document with targets")

    def change(chosen: Tensor) -> Variant:
        # Through the embedding, since the model may find the documents' borders from the ids.
        changed = ids.where(~chosen.to(ids.device), other_values(ids, ids))
        return Variant(embedded=(ids, changed), mode="fixed_norms")

    variant = change(is_changed)
    leak = find_leak(trial, variant, region, first_layer_in(region, trial.baseline(variant)))
    if leak is None:
        return Outcome("changing one packed document did not move the outputs of the later ones")
    span = is_changed[leak.row].nonzero()
    evidence = (
        f"Changing the document at tokens {int(span.min())}-{int(span.max())} moved the output "
        f"at position {(leak.position or 0) - region.start}, in a later one, by {leak.moved:.2g}."
    )
    own = documents[leak.row]

    def of_others(changed: Tensor) -> Tensor:
        return (own >= 0) & ~torch.isin(own, own[changed])

    leak_map = LeakMap(trial, leak, region, own, change, of_others)
    if leak.cause and leak.cause.mechanism == "routing":
        return _outcome("routing", evidence, leak_map, False)
    if leak.cause and leak.cause.mechanism == "scale":
        return _outcome("statistic", evidence, leak_map, False)
    return _outcome("documents", evidence, leak_map, leak.cause is not None and is_marked)


def _outcome(problem: str, evidence: str, leak_map: LeakMap, is_certain: bool) -> Outcome:
    cause = leak_map.leak.cause
    location = cause.location() if cause else {}
    deviation = Deviation(
        kind="sample_leak", problem=problem, evidence=evidence, is_certain=is_certain, **location
    )
    return Outcome(evidence, deviation, leak_map.measure)


def _mixes_vectors(trial: Trial, cause: Cause) -> bool:
    """Return whether each row was first reduced to a vector, like a frame of a video."""
    samples = trial.samples
    assert samples.main is not None
    event = cause.event
    if event.op in _RESHAPES:
        return False
    if event.module != samples.call.layer:  # within a module, vectors may be split into heads
        events = trial.baseline(Variant(mode="eval")).events
        event = next((e for e in events if e.key[:3] == (*event.key[:2], None)), event)
    length = samples.by_row(samples.main).size(1)
    return event.is_vectors and (length == 1 or length not in event.shape)


def _marks_rows(real: Tensor | None) -> bool:
    """Return whether a mask cannot also be read as (positions, rows), sorted by length."""
    return real is not None and bool(((real[1:] != real[:-1]).sum(0) > 1).any())


def _are_rows_samples(trial: Trial, batch: Samples, leak: Leak) -> bool:
    """Return whether the run shows that rows are not time steps, or the nodes of a graph."""
    samples = trial.samples
    assert samples.main is not None
    main = samples.by_row(samples.main)
    output = watched(trial.baseline(Variant(mode="eval")), leak.layer, leak.slot)
    supervision = samples.supervision
    is_causal = samples.has_token_targets and bool(supervision and supervision.offset)
    has_sequences = is_causal or (_marks_rows(batch.roles.real) and not samples.row_dim)
    # A model that reduces the other dimension treats that one as the sequence.
    is_pooled = len(output) == samples.rows and (
        output.ndim < main.ndim + (not main.is_floating_point()) or main.ndim == 2 == output.ndim
    )
    is_pooled &= output.ndim <= 2 or output.size(1) != main.size(1)
    if not has_sequences and not is_pooled:
        return False
    described = [a.tensor for a in samples.roles.arguments if a.tensor.numel() > 1]
    if any(tensor.shape[-2:] == (samples.rows,) * 2 for tensor in described):
        return False  # an adjacency matrix, or a mask between rows
    if not has_sequences and any(samples.dim_of_rows(tensor) is None for tensor in described):
        return False  # edges, or the state of a recurrence
    fewer = samples.take(torch.arange(samples.rows - 1))
    try:
        smaller = watched(trial.on(fewer).baseline(Variant(mode="eval")), leak.layer, leak.slot)
    except (ModelError, NotApplicableError):
        return False
    return smaller.numel() * samples.rows == output.numel() * fewer.rows


def _documents(trial: Trial, shape: torch.Size) -> Tensor | None:
    """Return each token's document number, or -1 for padding, if some row has two documents."""
    samples = trial.samples
    roles = samples.roles
    starts = None
    is_real = torch.ones(shape, dtype=torch.bool)
    for argument in roles.arguments:
        values = argument.tensor.cpu()
        if values.is_floating_point() or values.dtype == torch.bool:
            continue
        if _BOUNDARIES.search(argument.name) and values.ndim == 1 and values[-1] == shape.numel():
            starts = torch.isin(torch.arange(shape.numel()), values).view(shape)
        elif values.shape == shape and _numbers_documents(trial, argument):
            starts = values != values.roll(1, 1)
            is_real = values > 0 if "mask" in argument.name else values >= 0
    if starts is None and roles.positions is not None:
        positions = roles.positions.tensor.cpu()
        positions = positions.T if positions.ndim == 2 and samples.row_dim else positions
        starts, is_real = _restarts(positions.expand(shape))
    return None if starts is None else _numbered(samples, starts, is_real)


def _documents_within_model(trial: Trial, tokens: Argument) -> tuple[Tensor | None, bool]:
    """Find documents from position ids that the model computes, and whether it has no others.

    With other positions as well, those that restart may only count within a line or a sentence.
    """
    samples = trial.samples
    ids = samples.by_row(tokens).cpu()
    baseline = trial.baseline(Variant())
    for computed in baseline.integers:
        positions = computed.movedim(samples.row_dim, 0).cpu()
        starts, is_real = _restarts(positions)
        if (documents := _numbered(samples, starts, is_real)) is None:
            continue
        if not _are_borders(ids, positions, starts) or is_real.float().mean() < 0.5:
            continue
        lookups = [looked_up.cpu() for looked_up in baseline.embedded]
        others = [t for t in lookups if not torch.equal(t, tokens.tensor.cpu())]
        has_angles = any(event.op in ("sin", "cos", "polar") for event in baseline.events)
        is_embedded = any(torch.equal(t, computed.cpu()) for t in others)
        return documents, len(others) + has_angles <= 1 and (is_embedded or not others)
    return None, False


def _are_borders(ids: Tensor, positions: Tensor, starts: Tensor) -> bool:
    """Return whether positions restart where the data says, and not after a fixed number."""
    pairs = torch.stack([ids.flatten(), positions.flatten()]).unique(dim=1)
    if positions[:, 0].max() > 2 or pairs.size(1) == len(ids.unique()):
        return False  # these are the tokens themselves, in data that counts
    inner = starts[:, 1:]
    is_separated = any(len(side[inner].unique()) == 1 for side in (ids[:, :-1], ids[:, 1:]))
    return (is_separated and int(inner.sum()) > 2) or bool((inner != inner[:1]).any())


def _numbered(samples: Samples, starts: Tensor, is_real: Tensor) -> Tensor | None:
    real = samples.roles.real
    if real is not None and real.shape == starts.shape:
        is_real = is_real & real.cpu()
    documents = starts.cumsum(1).where(is_real, -1)
    return documents if any(len(row[row >= 0].unique()) > 1 for row in documents) else None


def _numbers_documents(trial: Trial, argument: Argument) -> bool:
    values = argument.tensor
    # Two values could be a padding mask.
    if not _DOCUMENT_IDS.search(argument.name) or values.max() <= 1:
        return False
    before = values[:, :-1]
    after = values[:, 1:]
    if "mask" in argument.name:  # or else its 2 marks global attention
        return not ((after < before) & (after > 0)).any()
    # Segments that the model embeds are parts of one sample, and tokens come in no runs.
    is_embedded = any(torch.equal(ids, values) for ids in trial.baseline(Variant()).embedded)
    return not is_embedded and bool((after == before)[after > 0].float().mean() > 0.5)


def _restarts(positions: Tensor) -> tuple[Tensor, Tensor]:
    """Return where documents begin, and which positions are in one: they count up from there."""
    follows = positions == positions.roll(1, 1) + 1
    follows[:, 0] = False
    starts = ~follows & follows.roll(-1, 1)
    # Positions that jump elsewhere, such as those of image patches, mark no document.
    first = positions[:, 1:][starts[:, 1:]]
    if len(first.unique()) > 1 or (len(first) and first[0] > 2):
        starts = torch.zeros_like(starts)
    return starts, follows | starts
