"""Detects replicas that have diverged, and shards that were initialised identically."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tensorvitals.core.findings import Finding, name_ranks
from tensorvitals.core.utils.formatting import module_label
from tensorvitals.rules.engine.block import Mask
from tensorvitals.rules.engine.cross_rank import (
    CrossRankBlock,
    CrossRankRule,
    RankGrid,
    first_indices,
)
from tensorvitals.rules.engine.layer_rule import also_affected

_ROUNDING = 1e-5  # of a weight's size
_SAME_UPDATE = 1e-3  # of its size; it is a difference of weights, and has their rounding
_MOST = 0.9
_MIN_VALUES = 16


@dataclass
class _DriftStreak:
    """Consecutive steps in which some replica differed."""

    since: int
    names: list[str]
    is_widespread: bool
    ranks: list[int]  # those that differ from the majority
    reference: int
    length: int = 0
    certain_length: int = 0


class ReplicaDrift(CrossRankRule):
    """Reports copies of a weight that differ between ranks, or shards initialised identically.

    Args:
        steps: The number of consecutive recorded steps in which the copies must differ.
        patience: Replicas that no wrapper synchronises, and whose gradients differ, may be averaged
            periodically. They are reported only after differing for this many steps, or until the
            end of the run.
    """

    kind = "replica_drift"
    steps: int = 3
    patience: int = 1000

    def prepare(self) -> None:
        self._first_step: int | None = None
        self._equal_at_start: set[str] = set()
        self._streak: _DriftStreak | None = None
        self._has_resynced = False
        self._is_reported = False

    def compare(self, window: CrossRankBlock) -> Iterator[Finding]:
        weight = window.signals["weight"]
        if self._is_reported or not weight.series:
            return
        names = [series.name for series in weight.series]
        reference, is_declared = _references(window, names)
        is_pair = weight.present & _at_reference(weight.present, reference)
        is_pair &= reference != np.arange(len(window.placements))
        is_pair &= np.array([self.covers(name) for name in names])[:, None]
        is_finite = weight["nans"] == 0  # NaN has a rule of its own
        is_pair &= is_finite & _at_reference(is_finite, reference)
        differs = is_pair & (weight.fingerprint != _at_reference(weight.fingerprint, reference))
        if self._first_step is None:
            self._first_step = window.steps[0]
            yield from self._identical_shards(window, weight)
            if not differs[0].any():
                self._equal_at_start = {names[column] for column in is_pair[0].nonzero()[0]}

        gradient = window.signals["weight_grad"].aligned_to(weight.series)
        same_bits = gradient.fingerprint == _at_reference(gradient.fingerprint, reference)
        has_same_update = _has_same_update(window, differs, reference)
        has_same_gradient = (same_bits & (gradient["rms"] > 0)) | has_same_update
        is_widespread = differs.any(2).sum(1) > np.maximum(is_pair.any(2).sum(1) / 2, 1)
        # Ranks that each compute the same gradient may round it differently.
        differs &= same_bits | (_gap(weight, reference) > _ROUNDING * weight["rms"])
        is_local_sgd = np.array([placement.is_local_sgd for placement in window.placements]).any()
        is_certain = differs & (has_same_gradient | (is_declared & ~is_local_sgd))
        equal_at_start = np.array([name in self._equal_at_start for name in names])[:, None]
        has_drifted = is_certain | (differs & equal_at_start & ~is_local_sgd)

        rows = np.flatnonzero(is_pair.any((1, 2))).tolist()
        for row in rows:
            if not has_drifted[row].any():
                self._has_resynced |= self._streak is not None
                self._streak = None
                continue
            streak = self._streak or _start_streak(
                window, row, has_drifted, is_widespread, reference
            )
            self._streak = streak
            streak.length += 1
            streak.certain_length = streak.certain_length + 1 if is_certain[row].any() else 0
            step = window.steps[row]
            has_ended = window.is_end and row == rows[-1] and streak.length >= self.steps
            is_permanent = not self._has_resynced and (
                has_ended or step - streak.since >= self.patience
            )
            if streak.certain_length >= self.steps or is_permanent:
                self._is_reported = True
                is_reduced = not (has_drifted & gradient.present & ~same_bits & ~has_same_update)[
                    row
                ].any()
                yield self._describe(streak, is_reduced)
                return

    def _describe(self, streak: _DriftStreak, is_reduced: bool) -> Finding:
        where = "" if streak.is_widespread else streak.names[0]
        is_from_start = streak.since == self._first_step
        when = "the start" if is_from_start else f"step {streak.since}"
        if is_from_start:
            advice = "give every rank the same seed before the model is built, or broadcast the "
            advice += "weights; initialise and load them before wrapping the model, on every rank."
        elif is_reduced:
            advice = "look for what differs by rank: the learning rate, clipping, a skipped step, "
            advice += "a last step under no_sync, or code that edits weights on one rank."
        else:
            advice = "call the DDP wrapper and not its .module, and create every parameter before "
            advice += "wrapping. Without a wrapper, all-reduce the gradients."
        lines = [
            f"Replicas of {module_label(where)} differ between ranks, from {when}",
            f"The weights of {name_ranks(streak.ranks)} differ from those of "
            f"rank {streak.reference}" + ("." if is_reduced else ", and so do the gradients."),
            "" if streak.is_widespread else also_affected(streak.names, where),
        ]
        message = "\n".join(filter(None, lines))
        return self.finding(
            step=streak.since,
            rank=streak.ranks[0],
            where=where,
            message=message,
            advice=advice,
            names_rank=True,
        )

    def _identical_shards(self, window: CrossRankBlock, weight: RankGrid) -> Iterator[Finding]:
        # Zeros, ones and tiled constants are meant to repeat. A random draw is centred on zero.
        is_random = (np.abs(weight["mean"][0]) < 0.75 * weight["std"][0]) & (
            weight["count"][0] >= np.maximum(_MIN_VALUES, 2 * weight["zeros"][0])
        )
        identical: dict[str, tuple[int, int]] = {}
        for column, series in enumerate(weight.series):
            holders: dict[int, tuple[str, int]] = {}
            for at in np.flatnonzero(is_random[column]).tolist():
                placement = window.placements[at]
                bits = int(weight.fingerprint[0, column, at])
                if (shard := placement.shards.get(series.name)) and self.covers(series.name):
                    first_shard, first = holders.setdefault(bits, (shard, placement.rank))
                    if shard != first_shard:
                        identical.setdefault(series.name, (first, placement.rank))
        for where, (first, rank) in list(identical.items())[:1]:
            yield self.finding(
                step=window.steps[0],
                rank=rank,
                where=where,
                message=f"Shards of {where} were initialised alike on several ranks\n"
                f"Ranks {first} and {rank} hold different parts of it, with the same values. "
                f"{also_affected(identical, where)}".strip(),
                advice="initialise the whole weight and then shard it, or give each rank its own "
                "seed for the shards that it fills.",
                cause="identical_shards",
                names_rank=True,
            )


def _references(window: CrossRankBlock, names: list[str]) -> tuple[NDArray[np.intp], Mask]:
    """Return, by series and rank, the first rank with the same shard, and if they must match."""
    keys = [
        [(p.stage, p.shards.get(name), p.copies(name)) for p in window.placements] for name in names
    ]
    is_declared = np.array([[key[2] is not None for key in row] for row in keys])
    return np.array(list(map(first_indices, keys)), np.intp), is_declared


def _at_reference(values: np.ndarray, reference: NDArray[np.intp]) -> np.ndarray:
    return np.take_along_axis(values, reference[None], 2)


def _gap(grid: RankGrid, reference: NDArray[np.intp]) -> np.ndarray:
    gaps = [
        np.abs(grid[s] - _at_reference(grid[s], reference)) for s in ("min", "max", "mean", "rms")
    ]
    return np.asarray(np.fmax.reduce(gaps))  # a sampled update has no min and max


def _has_same_update(window: CrossRankBlock, differs: Mask, reference: NDArray[np.intp]) -> Mask:
    """Compare the updates, since a manual all-reduce happens after the gradients are recorded."""
    update = window.signals["update"].aligned_to(window.signals["weight"].series)
    has_moved = differs & (update["rms"] > 0) & (update["count"] >= _MIN_VALUES)
    is_alike = has_moved & (_gap(update, reference) < _SAME_UPDATE * update["rms"])
    return np.asarray(is_alike & (is_alike.sum(1) >= _MOST * has_moved.sum(1))[:, None])


def _start_streak(
    window: CrossRankBlock,
    row: int,
    has_drifted: Mask,
    is_widespread: Mask,
    reference: NDArray[np.intp],
) -> _DriftStreak:
    weight = window.signals["weight"]
    columns = np.flatnonzero(has_drifted[row].any(1))
    column = columns[0]
    group = reference[column] == reference[column, has_drifted[row, column].argmax()]
    fingerprints = {
        window.placements[at].rank: int(weight.fingerprint[row, column, at])
        for at in np.flatnonzero(group & weight.present[row, column])
    }
    usual = Counter(fingerprints.values()).most_common(1)[0][0]
    return _DriftStreak(
        since=window.steps[row],
        names=[weight.series[one].name for one in columns],
        is_widespread=bool(is_widespread[row]),
        ranks=[rank for rank, bits in fingerprints.items() if bits != usual],
        reference=next(rank for rank, bits in fingerprints.items() if bits == usual),
    )
