"""Merges rows of statistics exactly, as if their tensors had been read as one."""

import numpy as np
import pyarrow as pa

from tensorvitals.core.utils.float_errors import ignore_float_errors
from tensorvitals.store.format import schemas
from tensorvitals.store.format.schemas import COUNTS, MOMENTS, Column


def merge_rows(rows: pa.RecordBatch, buckets: Column) -> pa.RecordBatch:
    """Return one row for each series in each bucket, in order of first appearance.

    `buckets` has a number for each row, and never decreases. All rows of a bucket get its first and
    last step, so that none of them can be mistaken for a single step.
    """
    if not rows.num_rows:
        return rows
    opens_bucket = _changes(buckets)
    bucket_of = np.cumsum(opens_bucket) - 1
    series = schemas.series_keys(rows)
    keys = bucket_of * (series.max() + 1) + series
    order = np.argsort(keys, kind="stable")
    starts = np.flatnonzero(_changes(keys[order]))
    groups = _Groups(starts, np.diff(starts, append=len(order)))

    def grouped(name: str) -> Column:
        return schemas.to_numpy(rows[name])[order]

    merged = {name: groups.sum(grouped(name)) for name in ("calls", "count", *COUNTS)}
    finite = grouped("count") - grouped("nans") - grouped("infs")
    merged |= _merge_moments({name: grouped(name) for name in MOMENTS}, finite, groups)
    merged["fingerprint"] = _merge_fingerprints(grouped("fingerprint"), groups)

    first_seen = np.argsort(order[starts])
    firsts = order[starts][first_seen]
    columns = {name: column[first_seen] for name, column in merged.items()}
    for name in ("rank", "slot"):
        columns[name] = schemas.to_numpy(rows[name])[firsts]
    for name in ("mode", "name", "signal"):
        columns[name] = schemas.to_labels(
            schemas.to_numpy(rows[name])[firsts], rows[name].dictionary
        )
    step, last_step = schemas.step_bounds(rows)
    bucket_starts = np.flatnonzero(opens_bucket)
    columns["step"] = np.minimum.reduceat(step, bucket_starts)[bucket_of[firsts]]
    columns["last_step"] = np.maximum.reduceat(last_step, bucket_starts)[bucket_of[firsts]]
    return schemas.make_batch("stats", columns)


class _Groups:
    """Consecutive values that are each reduced to one."""

    def __init__(self, starts: Column, sizes: Column) -> None:
        self.starts = starts
        self.sizes = sizes

    def sum(self, values: Column) -> Column:
        return np.add.reduceat(values, self.starts)

    def spread(self, per_group: Column) -> Column:
        return np.repeat(per_group, self.sizes)

    def keep_singletons(self, merged: Column, values: Column) -> Column:
        """Keep every bit of a value that had nothing to merge with."""
        return np.where(self.sizes == 1, values[self.starts], merged)


def _changes(values: Column) -> Column:
    return np.concatenate([[True], values[1:] != values[:-1]])


@ignore_float_errors
def _merge_moments(parts: dict[str, Column], finite: Column, groups: _Groups) -> dict[str, Column]:
    low = np.fmin.reduceat(parts["min"], groups.starts)
    high = np.fmax.reduceat(parts["max"], groups.starts)
    # In units of the largest value, squares neither overflow nor vanish.
    scale = np.maximum(np.abs(low), np.abs(high))
    scale[scale == 0] = 1
    unit = groups.spread(scale)
    fraction = finite / groups.spread(groups.sum(finite))
    has_values = finite > 0

    def scaled(name: str) -> Column:
        return np.where(has_values, parts[name] / unit, 0)

    means = scaled("mean")
    mean = groups.sum(fraction * means)
    variance = groups.sum(fraction * (scaled("std") ** 2 + (means - groups.spread(mean)) ** 2))
    merged = {
        "min": low,
        "max": high,
        "mean": scale * mean,
        "std": scale * np.sqrt(variance),
        "rms": scale * np.sqrt(groups.sum(fraction * scaled("rms") ** 2)),
        "abs_mean": scale * groups.sum(fraction * scaled("abs_mean")),
    }
    return {name: groups.keep_singletons(merged[name], parts[name]) for name in MOMENTS}


def _merge_fingerprints(parts: Column, groups: _Groups) -> Column:
    # SplitMix64 of each part and its position: equal parts must not cancel, and order must count.
    position = (np.arange(len(parts)) - groups.spread(groups.starts) + 1).astype(np.uint64)
    mixed = parts + position * np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ (mixed >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ (mixed >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return groups.keep_singletons(groups.sum(mixed ^ (mixed >> np.uint64(31))), parts)
