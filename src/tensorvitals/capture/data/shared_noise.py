"""Finds noise that a loader's workers all add to different samples, because they share a seed.

The workers take turns, so the same row of consecutive batches then has the same noise, except
where one round of the workers ends and the next begins.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

Excerpt = NDArray[np.float32]

_MIN_ROWS = 4
_MAX_ROWS = 16
_MAX_VALUES = 256
_MIN_ROUNDS = 3


def excerpt_of(batch: Tensor, batch_dim: int) -> Tensor:
    """Return some values of the first samples, as rows. Call this within `unobserved`."""
    samples = batch.detach().movedim(batch_dim, 0)[:_MAX_ROWS]
    values = samples.reshape(len(samples), -1)
    return values[:, :: values.shape[1] // _MAX_VALUES | 1].float().contiguous()


def correlate_rows(excerpts: Sequence[Excerpt], workers: int) -> dict[str, Any] | None:
    """Return how the same rows of consecutive batches correlate, within and between rounds."""
    same: list[list[NDArray[np.float64]]] = [[] for _ in range(workers)]
    other = []
    for at, (earlier, later) in enumerate(pairwise(map(_standardized, excerpts))):
        if earlier is not None and later is not None and earlier.shape == later.shape:
            products = np.einsum("ik,jk->ij", earlier, later)
            same[at % workers].append(products.diagonal())
            other.append(products[~np.eye(len(products), dtype=bool)])
    if min(map(len, same)) < _MIN_ROUNDS:
        return None
    # The first batch may have been missed, so the place at which a round ends is not known.
    between, *rest = sorted(map(np.concatenate, same), key=lambda values: float(values.mean()))
    within = np.concatenate(rest)
    # By ranks, so that a few samples that happen to be alike count little.
    unrelated = np.sort(np.concatenate(other))
    rank = np.searchsorted(unrelated, within).mean() / len(unrelated)
    return {
        "within": float(within.mean()),
        "between": float(between.mean()),
        "sigmas": float((rank - 0.5) * np.sqrt(12 * len(within))),
        "pairs": len(within),
    }


def _standardized(excerpt: Excerpt) -> NDArray[np.float64] | None:
    if len(excerpt) < _MIN_ROWS or not np.isfinite(excerpt).all():
        return None
    centered = excerpt - excerpt.mean(0, dtype=np.float64)
    norms = np.linalg.norm(centered, axis=1, keepdims=True)
    return centered / norms if norms.all() else None
