"""Compares two readings of the same gradients, to tell what the script did to them in between."""

import math

from tensorvitals.stats.moments import Moments, MomentsBatch


def nonzero_indices(batch: MomentsBatch) -> list[int]:
    """Return the gradients that can be compared: all that are not zero, if all are finite."""
    return [] if batch.flags else [at for at in range(len(batch)) if batch[at].abs_sum > 0]


def were_cleared(before: MomentsBatch, after: MomentsBatch) -> bool:
    indices = nonzero_indices(before)
    is_read = not (after.flags or after.failures)
    return bool(indices) and is_read and not any(after[at].abs_sum for at in indices)


def common_factor(before: MomentsBatch, after: MomentsBatch, tolerance: float) -> float | None:
    """Return the positive number that every gradient was multiplied by, if there is one."""
    indices = nonzero_indices(before)
    if not indices or after.flags:
        return None
    factor = after[indices[0]].abs_sum / before[indices[0]].abs_sum
    fits = (_is_multiple(before[at], after[at], factor, tolerance) for at in indices)
    return factor if factor and all(fits) else None


def largest_growth(before: MomentsBatch, after: MomentsBatch) -> float:
    """Return the largest ratio of a gradient's norms. No kind of clipping makes it exceed 1."""
    indices = [] if after.flags else nonzero_indices(before)
    ratios = (after[at].squares / before[at].squares for at in indices if before[at].squares)
    return math.sqrt(max(ratios, default=0.0))


def were_clamped(before: MomentsBatch, after: MomentsBatch, tolerance: float) -> bool:
    """Return whether every gradient was cut off at the same magnitude."""
    pairs = [(before[at], after[at]) for at in nonzero_indices(before)]
    limit = max((max(-new.min, new.max) for _, new in pairs), default=0.0)
    return any(max(-old.min, old.max) > limit * (1 + tolerance) for old, _ in pairs) and all(
        math.isclose(max(min(was, limit), -limit), now, rel_tol=tolerance)
        for old, new in pairs
        for was, now in ((old.min, new.min), (old.max, new.max))
    )


def _is_multiple(before: Moments, after: Moments, factor: float, tolerance: float) -> bool:
    slack = tolerance * factor * max(-before.min, before.max)
    return (
        math.isclose(after.abs_sum, factor * before.abs_sum, rel_tol=tolerance)
        and abs(after.min - factor * before.min) <= slack
        and abs(after.max - factor * before.max) <= slack
    )
