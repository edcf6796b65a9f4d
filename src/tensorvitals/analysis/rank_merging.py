"""Merges the ranks' statistics: shards and batches are combined, and replicas count once."""

from collections import Counter, defaultdict
from collections.abc import Hashable

import numpy as np
import pyarrow as pa

from tensorvitals.analysis.selection import LabelFilter, where_label
from tensorvitals.core.records import (
    GRAD_NORM,
    PARAMETER_SIGNALS,
    SHARD_GRAD_NORM,
    UPDATE_SAMPLE_VALUES,
    Placement,
    SeriesKey,
    part_grad_norm,
)
from tensorvitals.core.utils.float_errors import ignore_float_errors
from tensorvitals.distributed.placements import Placements
from tensorvitals.store import RunSource
from tensorvitals.store.format import schemas
from tensorvitals.store.format.merging import merge_rows
from tensorvitals.store.format.schemas import Column
from tensorvitals.store.read.step_set import ALL_STEPS, StepSet


def read_merged(
    reader: RunSource, labels: LabelFilter, steps: StepSet, ranks: set[int] | None
) -> pa.RecordBatch:
    """Read the chosen statistics, and merge the ranks' rows."""

    def read(steps: StepSet) -> pa.RecordBatch:
        return labels.narrow(reader.rows("stats", steps, ranks, labels.keep))

    rows = read(steps)
    # If one rank has merged some steps, read those same steps from all the others.
    while steps is not ALL_STEPS and not np.array_equal(*schemas.step_bounds(rows)):
        count = rows.num_rows
        rows = read(StepSet.of_spans(*schemas.step_bounds(rows)))
        if rows.num_rows <= count:
            break
    placements = Placements(reader)
    rows = schemas.take(rows, np.flatnonzero(~_has_unknown_size(rows, placements)))
    return merge_ranks(rows, placements)


def merge_ranks(rows: pa.RecordBatch, placements: Placements) -> pa.RecordBatch:
    """Return one row per series and step, labelled with the lowest rank that contributed.

    A series gets no row if the ranks' rows do not determine the whole tensor's statistics.
    """
    first, last = schemas.step_bounds(rows)
    buckets = np.searchsorted(StepSet.of_spans(first, last).lasts, first)
    order = np.lexsort((schemas.to_numpy(rows["rank"]), buckets))
    rows = schemas.take(rows, order)
    buckets = buckets[order]
    if placements.change_steps and rows.num_rows:
        counted = _is_counted(rows, buckets, placements)
        kept = np.flatnonzero(counted & ~_unmergeable(rows, buckets, counted, placements))
        rows = schemas.take(rows, kept)
        buckets = buckets[kept]
    return merge_rows(rows, buckets)


@ignore_float_errors
def grad_norms(reader: RunSource) -> pa.RecordBatch:
    """Return GRAD_NORM metric rows, one per rank, for the steps that have every shard's norm."""
    if reader.world_size() == 1:
        return schemas.join([], "metrics")
    rows = reader.rows("metrics", ALL_STEPS, None, LabelFilter(SHARD_GRAD_NORM).keep)
    if not rows.num_rows:
        return rows
    placements = Placements(reader)
    step, rank, value = (schemas.to_numpy(rows[name]) for name in ("step", "rank", "value"))
    norms = np.zeros(rows.num_rows)
    is_known = np.zeros(rows.num_rows, bool)
    for start, stop in zip(
        placements.change_steps, [*placements.change_steps[1:], step.max() + 1], strict=True
    ):
        within = np.flatnonzero((start <= step) & (step < stop))
        steps, at = np.unique(step[within], return_inverse=True)
        present = set(rank[within].tolist())
        placed = placements.at(start)
        holders = _shard_holders([p for p in placed if p.rank in present])
        counts = np.isin(rank[within], [holder.rank for holder in holders])
        squares = np.bincount(at[counts], value[within][counts] ** 2, len(steps))
        repeats, has_repeats = _repeated_squares(reader, holders, steps)
        norms[within] = np.sqrt(np.maximum(squares - repeats, 0))[at]
        is_whole = np.bincount(at[counts], minlength=len(steps)) == len(holders)
        is_known[within] = (is_whole & has_repeats)[at] & _cover_the_model(holders)
        if any(placement.stage is not None for placement in placed):
            has_every_stage = {p.stage for p in holders} == {p.stage for p in placed}
            is_known[within] &= has_every_stage and len(placed) == reader.world_size()
    columns = {name: rows[name] for name in ("step", "time", "rank")}
    name = schemas.to_labels(np.zeros(rows.num_rows, np.int32), schemas.to_strings([GRAD_NORM]))
    whole = schemas.make_batch("metrics", columns | {"name": name, "value": norms})
    return schemas.take(whole, np.flatnonzero(is_known))


def _is_counted(rows: pa.RecordBatch, buckets: Column, placements: Placements) -> Column:
    """Mark the rows that do not duplicate a lower rank's."""
    series = schemas.series_keys(rows)
    rank = schemas.to_numpy(rows["rank"])
    step, last_step = schemas.step_bounds(rows)
    _, examples, series = np.unique(series, return_index=True, return_inverse=True)
    known = schemas.series_at(rows, examples)
    examples, holder = _unique(rank, np.searchsorted(placements.change_steps, step, "right"))
    ranks = rank[examples].tolist()
    placed = list(map(placements.of, ranks, step[examples].tolist()))
    firsts, inverse = _unique(holder, series)
    numbers: dict[Hashable, int] = defaultdict(lambda: len(numbers))
    parts = []
    copies = []
    for one, at in zip(series[firsts].tolist(), holder[firsts].tolist(), strict=True):
        part, group = _identity(known[one], placed[at], ranks[at])
        parts.append(numbers[part])
        copies.append(group)
    part_of = np.array(parts)[inverse]
    group_of = np.array(copies)[inverse]

    lowest, same = _unique(buckets, series, part_of, group_of)
    counts: Column = rank == rank[lowest][same]
    bits = schemas.to_numpy(rows["fingerprint"]).view(np.int64)
    lowest, same = _unique(step, last_step, series, part_of, bits)
    return np.asarray(counts & (rank == rank[lowest][same]))


def _identity(series: SeriesKey, placement: Placement | None, rank: int) -> tuple[Hashable, int]:
    """Return which shard or batch a rank's row describes, and its replica group.

    Two rows of one shard or batch are duplicates if their group or their fingerprint is the same.
    """
    if placement is None:
        return ("rank", rank), rank
    if series.signal not in (*PARAMETER_SIGNALS, "buffer"):
        return ("batch", placement.batch), rank
    group = placement.copies(series.name)
    part = placement.stage, placement.shards.get(series.name)
    return part, -1 - rank if group is None else group


def _unique(*columns: Column) -> tuple[Column, Column]:
    """Group equal rows. Return the first row of each group, and the group of each row."""
    # `np.unique` over an axis compares rows as bytes, and takes ten times as long.
    order = np.lexsort(columns[::-1])
    opens = np.append(True, np.any([np.diff(column[order]) != 0 for column in columns], 0))
    groups = np.empty_like(order)
    groups[order] = np.cumsum(opens) - 1
    return order[opens], groups


def _shard_holders(placements: list[Placement]) -> list[Placement]:
    """Return one rank for each set of shards."""
    distinct: dict[Hashable, Placement] = {}
    for placement in placements:
        distinct.setdefault((placement.stage, *placement.shards.items()), placement)
    return list(distinct.values())


def _cover_the_model(holders: list[Placement]) -> bool:
    shards = defaultdict(set)
    for holder in holders:
        for name, shard in holder.shards.items():
            shards[holder.stage, name].add(shard)
    return all(
        len(held) >= np.prod([int(cut.partition("/")[2] or 0) for cut in min(held).split(",")])
        for held in shards.values()
    )


def _repeated_squares(
    reader: RunSource, holders: list[Placement], steps: Column
) -> tuple[Column, Column]:
    """Return, per step, the squared norm that several holders have counted, and if it is known.

    Under tensor parallelism, for example, every rank holds a whole copy of a norm layer.
    """
    squares = np.zeros(len(steps))
    is_known = np.ones(len(steps), bool)
    for at, holder in enumerate(holders if len(steps) else ()):
        earlier = [other for other in holders[:at] if other.stage == holder.stage]
        facts = reader.events("fact", [holder.rank])
        names = {
            row[0] for f in facts if f["kind"] == "parameters" for row in f["data"]["parameters"]
        }
        repeats = {
            n for n in names if any(o.shards.get(n) == holder.shards.get(n) for o in earlier)
        }
        repeated_shards = {holder.shards.get(name, "") for name in repeats}
        if any(shard in repeated_shards for n, shard in holder.shards.items() if n not in repeats):
            is_known[:] = False  # one part holds both kinds
        span = StepSet.between(int(steps[0]), int(steps[-1]))
        for shard in repeated_shards:
            part = LabelFilter(part_grad_norm(shard))
            rows = reader.rows("metrics", span, [holder.rank], part.keep)
            step, value = (schemas.to_numpy(rows[name]) for name in ("step", "value"))
            _, of_steps, of_rows = np.intersect1d(steps, step, return_indices=True)
            squares[of_steps] += np.where(np.isfinite(value), value**2, 0)[of_rows]
            is_known &= np.isin(steps, step)
    return squares, is_known


def _unmergeable(
    rows: pa.RecordBatch, buckets: Column, counted: Column, placements: Placements
) -> Column:
    """Mark the rows from which the whole tensor's statistics cannot be derived.

    `counted` marks the rows that do not duplicate another rank's.
    """
    is_gradient = where_label(rows["signal"], "weight_grad".__eq__)
    is_weight = where_label(rows["signal"], "weight".__eq__)
    name = schemas.to_numpy(rows["name"]).astype(np.int64)
    _, tensor = np.unique(buckets.astype(np.int64) << 32 | name, return_inverse=True)

    def number_of(mask: Column) -> Column:
        return np.bincount(tensor, mask)[tensor]

    # If ranks replicate a weight but differ in its gradient, it was read before the reduction.
    is_replicated = number_of(is_weight & counted) < number_of(is_weight)
    is_unreduced = number_of(is_gradient & counted) > number_of(is_weight & counted)
    is_partial = where_label(rows["name"], placements.partial_gradients().__contains__)
    is_term = is_gradient & (is_partial | (is_replicated & is_unreduced))
    # Each shard's update must have a row, and a sample cannot be weighed against a whole shard.
    is_update = where_label(rows["signal"], "update".__eq__)
    values, calls = (schemas.to_numpy(rows[column]) for column in ("count", "calls"))
    is_sample = is_update & counted & (values == UPDATE_SAMPLE_VALUES * calls)
    is_larger = is_update & counted & (values > UPDATE_SAMPLE_VALUES * calls)
    is_mixed = (number_of(is_sample) > 0) & (number_of(is_larger) > 0)
    is_uneven = is_update & (is_mixed | (number_of(is_update) < number_of(is_weight)))
    is_uneven |= _lacks_parts(rows, placements)
    return np.asarray(is_term | is_uneven | _in_several_stages(rows, name, placements))


def _lacks_parts(rows: pa.RecordBatch, placements: Placements) -> Column:
    """Mark the parts of split tensors, in the steps in which only some ranks read layers."""
    is_split = where_label(rows["name"], placements.sharded().__contains__)
    if placements.tensor_parallel_ranks():
        is_split |= where_label(rows["signal"], lambda s: s not in (*PARAMETER_SIGNALS, "buffer"))
    is_split &= ~where_label(rows["signal"], "weight_grad".__eq__)
    return np.asarray(is_split & np.isin(schemas.to_numpy(rows["step"]), placements.uneven_steps))


def _has_unknown_size(rows: pa.RecordBatch, placements: Placements) -> Column:
    """Mark constant activations of tensor-parallel ranks: they may be replicas or equal shards."""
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
    """Mark the rows whose name occurs in several pipeline stages, for different tensors."""
    rank, step = (schemas.to_numpy(rows[column]) for column in ("rank", "step"))
    turn = np.searchsorted(placements.change_steps, step, "right")
    _, examples, holder = np.unique(turn << 32 | rank, return_index=True, return_inverse=True)
    placed = map(placements.of, rank[examples].tolist(), step[examples].tolist())
    stage = np.array([-1 if p is None or p.stage is None else p.stage for p in placed])[holder]
    staged = stage >= 0
    pairs = np.unique(name[staged] << 32 | stage[staged])
    names, stages = np.unique(pairs >> 32, return_counts=True)
    return np.isin(name, names[stages > 1]) & staged
