"""Builds a `Supervision` from the terms of a loss, or from a call's labels."""

import contextvars

import numpy as np
import torch
from torch import Tensor

from tensorvitals.capture.supervision.call_labels import LabelPairing
from tensorvitals.capture.supervision.calls import InspectedCall
from tensorvitals.capture.supervision.loss_terms import LossTerm, TermValues
from tensorvitals.capture.supervision.offsets import Fit, fit_tokens, shifted
from tensorvitals.capture.supervision.row_origins import Array
from tensorvitals.capture.supervision.targets import IGNORED, Supervision
from tensorvitals.core.utils.float_errors import ignore_float_errors


class _Grid:
    """The values of the terms that cover different positions of one head's logits."""

    def __init__(self, term: LossTerm, shape: tuple[int, ...]) -> None:
        self.term = term
        self.targets = np.full(shape, IGNORED)
        self.weights: Array | None = np.zeros(shape, np.float32)
        self.losses: Array | None = np.zeros(shape, np.float32)
        self.used = np.zeros(shape, bool)
        self.scored = np.zeros(shape, bool)

    def accepts(self, term: LossTerm, rows: Array) -> bool:
        is_same = (term.origins.key, term.head) == (self.term.origins.key, self.term.head)
        return is_same and rows.shape == self.used.shape and not self.used[rows >= 0].any()

    def add(self, term: LossTerm, rows: Array, values: TermValues) -> None:
        at = rows >= 0
        self.targets[at] = values.targets[rows[at]]
        self.weights = _filled(self.weights, at, values.weights, rows)
        self.losses = _filled(self.losses, at, values.losses, rows)
        self.used |= at
        self.scored |= term.origins.scored()


def from_terms(
    terms: list[LossTerm], calls: list[InspectedCall], loss_scale: float
) -> list[Supervision]:
    """Return one for each head, and for each loss on it. The chunks of a loss are joined."""
    grids: list[_Grid] = []
    for term in terms:
        # NumPy keeps its error state in the context, so an interrupt cannot leave it changed.
        values = contextvars.copy_context().run(_values_of, term, loss_scale)
        if values is None:
            continue
        rows = term.origins.rows()
        grid = next((grid for grid in grids if grid.accepts(term, rows)), None)
        if grid is None:
            grids.append(grid := _Grid(term, rows.shape))
        grid.add(term, rows, values)
    return [_from_grid(grid, calls) for grid in sorted(grids, key=lambda g: g.term.origins.key)]


def from_labels(call: InspectedCall, pairing: LabelPairing) -> Supervision | None:
    """Return what the call's labels show, or None if they are not classes."""
    given = call.roles.labels
    if given is None or given.tensor.is_meta or given.tensor.dtype != torch.long:
        return None
    labels = given.tensor.numpy()
    if not labels.ndim:
        return None
    labels = np.where(labels < 0, IGNORED, labels)
    if labels.ndim == 1:
        return Supervision(call.index, None, torch.from_numpy(labels), is_paired=False)
    scalars = [a.tensor for a in call.roles.arguments if not a.tensor.ndim and not a.tensor.is_meta]
    shift = pairing.shift(labels, [int(scalar) for scalar in scalars])
    targets = shifted(labels, shift or 0, labels.shape[1], IGNORED)
    tokens = call.given_tokens
    fit = None
    if tokens is not None and tokens.ids.shape == targets.shape:
        fit = fit_tokens(targets, np.ones_like(targets), [tokens], tokens)
    if fit is None:
        return Supervision(call.index, None, torch.from_numpy(targets), is_paired=shift is not None)
    return Supervision(
        call.index,
        None,
        _tensor(fit.arrange(targets)),
        tokens=_tensor(fit.tokens.ids),
        real=_optional(fit.tokens.real),
        offset=fit.offset,
        is_paired=shift is not None,
    )


@ignore_float_errors  # the gradient may be NaN or Inf
def _values_of(term: LossTerm, loss_scale: float) -> TermValues | None:
    return term.values(loss_scale)


def _from_grid(grid: _Grid, calls: list[InspectedCall]) -> Supervision:
    origins = grid.term.origins
    earlier = [call for call in calls if call.first_node <= origins.key[0]] or calls[:1]
    # A script that calls the model's parts one by one gives the ids to an earlier call.
    source = next((c for c in reversed(earlier) if c.token_candidates(origins.classes)), None)
    fit = None
    if source is not None:
        candidates = source.token_candidates(origins.classes)
        fit = fit_tokens(grid.targets, grid.used, candidates, source.given_tokens)
    part = _scored_part(fit, grid.scored)

    def arranged(values: Array) -> Tensor:
        return _tensor(values if fit is None else fit.arrange(values)[:, part])

    return Supervision(
        call=earlier[-1].index if earlier else 0,
        head=grid.term.head.name,
        targets=arranged(grid.targets),
        weights=None if grid.weights is None else arranged(grid.weights),
        tokens=None if fit is None else _tensor(fit.tokens.ids),
        real=None if fit is None else _optional(fit.tokens.real),
        start=0 if fit is None else fit.start - part.start,
        offset=None if fit is None else fit.offset,
        losses=None if grid.losses is None else arranged(grid.losses),
        classes=origins.classes,
        is_sequence_first=fit is not None and fit.is_transposed,
        is_head_frozen=grid.term.head.is_frozen,
        is_head_summed=origins.is_sum,
    )


def _scored_part(fit: Fit | None, scored: Array) -> slice:
    """Return the range of positions that the head was applied to."""
    columns = np.flatnonzero(fit.arrange(scored).any(0)).tolist() if fit is not None else []
    return slice(columns[0], columns[-1] + 1) if columns else slice(0, None)


def _filled(grid: Array | None, at: Array, values: Array | None, rows: Array) -> Array | None:
    if grid is None or values is None:
        return None
    grid[at] = values[rows[at]]
    return grid


def _tensor(values: Array) -> Tensor:
    return torch.from_numpy(np.ascontiguousarray(values))


def _optional(values: Array | None) -> Tensor | None:
    return None if values is None else _tensor(values)
