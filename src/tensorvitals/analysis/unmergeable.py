"""Finds the rows of several ranks from which those of the whole tensor cannot be worked out."""

from collections import Counter

import numpy as np
import pyarrow as pa

from tensorvitals.analysis.selection import where_label
from tensorvitals.core.records import PARAMETER_SIGNALS
from tensorvitals.distributed.placements import Placements
from tensorvitals.store.format import schemas
from tensorvitals.store.format.schemas import Column


def unmergeable(
    rows: pa.RecordBatch, buckets: Column, counted: Column, placements: Placements
) -> Column:
    """Mark the rows to leave out. `counted` marks those that are no copy of another rank's."""
    is_gradient = where_label(rows["signal"], "weight_grad".__eq__)
    is_weight = where_label(rows["signal"], "weight".__eq__)
    name = schemas.to_numpy(rows["name"]).astype(np.int64)
    _, tensor = np.unique(buckets.astype(np.int64) << 32 | name, return_inverse=True)

    def number_of(mask: Column) -> Column:
        return np.bincount(tensor, mask)[tensor]

    # Ranks that share a weight and not its gradient reduce that after we have read it.
    is_replicated = number_of(is_weight & counted) < number_of(is_weight)
    is_unreduced = number_of(is_gradient & counted) > number_of(is_weight & counted)
    is_partial = where_label(rows["name"], placements.partial_gradients().__contains__)
    is_term = is_gradient & (is_partial | (is_replicated & is_unreduced))
    return np.asarray(is_term | _in_several_stages(rows, name, placements))


def of_unknown_size(rows: pa.RecordBatch, placements: Placements) -> Column:
    """Mark constant activations of tensor-parallel ranks, which may be copies or equal parts."""
    peers = placements.tensor_parallel_ranks()
    is_activation = where_label(rows["signal"], lambda s: s not in (*PARAMETER_SIGNALS, "buffer"))
    low, high, rank, step = (schemas.to_numpy(rows[c]) for c in ("min", "max", "rank", "step"))
    suspects = np.flatnonzero(is_activation & (low == high) & np.isin(rank, list(peers)))
    # The model's own inputs and outputs, and a single value, are never split.
    is_whole = where_label(rows["name"], "".__eq__)
    is_whole |= schemas.to_numpy(rows["count"]) <= schemas.to_numpy(rows["calls"])
    suspects = suspects[~is_whole[suspects]]
    series = schemas.series_keys(rows)
    bits = schemas.to_numpy(rows["fingerprint"])
    keys = Counter((step[i], series[i], peers[rank[i]], bits[i]) for i in suspects.tolist())
    unknown = {key[:2] for key, ranks in keys.items() if ranks > 1}
    if not unknown:
        return np.zeros(rows.num_rows, bool)
    return np.array([key in unknown for key in zip(step.tolist(), series.tolist(), strict=True)])


def _in_several_stages(rows: pa.RecordBatch, name: Column, placements: Placements) -> Column:
    """Pipeline stages that use one name hold different tensors under it."""
    rank, step = (schemas.to_numpy(rows[column]) for column in ("rank", "step"))
    turn = np.searchsorted(placements.change_steps, step, "right")
    _, examples, holder = np.unique(turn << 32 | rank, return_index=True, return_inverse=True)
    placed = map(placements.of, rank[examples].tolist(), step[examples].tolist())
    stage = np.array([-1 if p is None or p.stage is None else p.stage for p in placed])[holder]
    staged = stage >= 0
    pairs = np.unique(name[staged] << 32 | stage[staged])
    names, stages = np.unique(pairs >> 32, return_counts=True)
    return np.isin(name, names[stages > 1]) & staged
