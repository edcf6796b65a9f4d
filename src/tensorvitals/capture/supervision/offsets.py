"""Finds the tokens that a grid of targets follows, and the offset between the two."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tensorvitals.capture.supervision.row_origins import Array
from tensorvitals.capture.supervision.targets import IGNORED

_OFFSETS = (1, 2, 0, -1, 3, 4)  # of those that fit equally well, the first is taken
_MIN_COMPARED = 4
_MAX_MISMATCH = 0.1  # as from word dropout


class Tokens(NamedTuple):
    """Input ids, and which of them are not padding."""

    ids: Array
    real: Array | None


class Fit(NamedTuple):
    """Tokens as (rows, length), and how a grid of targets lines up with them."""

    tokens: Tokens
    is_transposed: bool  # the grid is (positions, rows)
    start: int
    offset: int | None

    def arrange(self, grid: Array) -> Array:
        """Return a grid as (rows, positions)."""
        if grid.ndim == 1:
            shape = self.tokens.ids.shape
            grid = grid.reshape(shape[::-1] if self.is_transposed else shape)
        return grid.T if self.is_transposed else grid


def fit_tokens(
    targets: Array, used: Array, candidates: list[Tokens], given: Tokens | None
) -> Fit | None:
    """Return the fit of the candidate that explains the targets, or else that of `given`.

    `used` marks the positions that reached the loss. Whenever some reading makes the targets the
    next tokens, that reading is returned. The result is None if no tokens have the right shape.
    """
    layouts = [fit for tokens in candidates for fit in _layouts(targets, tokens)]
    # In a batch of identical rows, every offset along the batch would fit.
    layouts = [fit for fit in layouts if np.diff(fit.tokens.ids).any()]
    best = None
    for offset in _OFFSETS:
        for layout in layouts:
            grid = layout.arrange(targets)
            for start in _starts(layout.arrange(used), layout.tokens.ids.shape[1], offset):
                fit = layout._replace(start=start, offset=offset)
                rate = _mismatch(grid, fit.tokens, offset - start)
                if rate == 0:
                    return fit
                # Below offset 1, a few mismatches are the point: they are the corrupted tokens.
                if offset < 1 or rate > _MAX_MISMATCH or (best is not None and rate >= best[0]):
                    continue
                # Tokens that come in long runs nearly fit at every small offset.
                if 3 * rate < _mismatch(grid, fit.tokens, -start):
                    best = rate, fit
    if best is not None:
        return best[1]
    layouts = [] if given is None else list(_layouts(targets, given))
    return next((f for f in layouts if f.arrange(targets).shape == f.tokens.ids.shape), None)


def shifted(grid: Array, by: int, length: int, fill: int) -> Array:
    """Return an array of `length` columns whose column p is the grid's column p + `by`."""
    moved = np.full((len(grid), length), fill, grid.dtype)
    first = max(0, -by)
    end = min(length, grid.shape[1] - by)
    if first < end:
        moved[:, first:end] = grid[:, first + by : end + by]
    return moved


def _layouts(targets: Array, tokens: Tokens) -> Iterator[Fit]:
    """Yield the ways in which both can be batch-first or sequence-first."""
    real = tokens.real
    flipped = tokens._replace(ids=tokens.ids.T, real=None if real is None else real.T)
    for option, is_transposed in (
        (tokens, False),
        (flipped, True),
        (tokens, True),
        (flipped, False),
    ):
        rows, length = option.ids.shape
        if targets.ndim == 1:
            fits = targets.size == rows * length
        else:
            fits = targets.shape[is_transposed] == rows
        if fits and length > 1:
            yield Fit(option, is_transposed, 0, None)


def _starts(used: Array, length: int, offset: int) -> list[int]:
    """Return where the first token may be, if the model adds positions or drops some."""
    extra = used.shape[1] - length
    first_used = int(used.any(0).argmax())
    starts = [extra, first_used, 0] if 0 < first_used < extra else [extra, 0]
    if offset > 1:
        # These have healthy explanations: a window over several tokens, which drops positions at
        # both ends, and positions added at both ends.
        starts = [start for start in starts if start != offset and (extra >= 0 or start == extra)]
    return list(dict.fromkeys(starts))


def _mismatch(targets: Array, tokens: Tokens, by: int) -> float:
    """Return the fraction of the targets that differ from the token `by` columns later."""
    ids = tokens.ids if tokens.real is None else np.where(tokens.real, tokens.ids, IGNORED)
    expected = shifted(ids, by, targets.shape[1], IGNORED)
    compared = (targets != IGNORED) & (expected != IGNORED)
    given = targets[compared]
    differs = given != expected[compared]
    if len(given) < _MIN_COMPARED:
        return 1.0
    # The commonest target may be padding, which fits at any offset.
    values, counts = np.unique(given, return_counts=True)
    informative = len(given) - counts.max()
    if informative < _MIN_COMPARED - 1 or len(values) < 2:
        return 1.0
    return float(differs.sum() / informative)
