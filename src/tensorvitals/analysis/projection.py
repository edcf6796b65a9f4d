"""Projects embedding vectors onto a plane."""

import numpy as np

from tensorvitals.store.format.schemas import Column

_SPARE_DIRECTIONS = 16
_ROUNDS = 8


def principal_plane(vectors: Column) -> tuple[Column, Column]:
    """Return the first two principal components, and the fraction of variance each explains.

    The vectors must be finite. This uses subspace iteration, because a full SVD of a language
    model's embeddings takes a minute.
    """
    centred = vectors - vectors.mean(axis=0, dtype=np.float64)
    points = np.zeros((len(vectors), 2))
    total = np.square(centred).sum()
    if not total:
        return points, np.zeros(2)
    basis = np.random.default_rng(0).standard_normal((vectors.shape[1], _SPARE_DIRECTIONS))
    for _ in range(_ROUNDS):
        basis = np.linalg.qr(centred.T @ (centred @ basis))[0]
    axes = basis @ np.linalg.svd(centred @ basis, full_matrices=False)[2][:2].T
    # Either sign is right. A fixed one keeps the picture from flipping between steps.
    axes *= np.sign(axes[np.abs(axes).argmax(axis=0), np.arange(axes.shape[1])])
    points[:, : axes.shape[1]] = centred @ axes
    return points, np.square(points).sum(axis=0) / total
