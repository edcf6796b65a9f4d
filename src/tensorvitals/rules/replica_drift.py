"""Replicas that should be identical and are not, and shards that should differ and do not."""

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
    """Steps in a row in which some replica was apart."""

    since: int
    names: list[str]
    is_general: bool
    ranks: list[int]  # the odd ones out
    reference: int
    length: int = 0
    sure_length: int = 0


class ReplicaDrift(CrossRankRule):
    """Copies of a weight that differ for `steps` in a row, or shards that began with equal bits.

    Replicas that no wrapper keeps together, and whose gradients differ, may be averaged now and
    then. They count once they have been apart for `patience` steps, or until the end.
    """

    kind = "replica_drift"
    steps: int = 3
    patience: int = 1000

    def prepare(self) -> None:
        self._first_step: int | None = None
        self._began_alike: set[str] = set()
        self._spell: _DriftStreak | None = None
        self._came_back = False
        self._is_told = False

    def compare(self, window: CrossRankBlock) -> Iterator[Finding]:
        weight = window.signals["weight"]
        if self._is_told or not weight.series:
            return
        names = [series.name for series in weight.series]
        reference, is_declared = _references(window, names)
        is_pair = weight.present & _at_reference(weight.present, reference)
        is_pair &= reference != np.arange(len(window.placements))
        is_pair &= np.array([self.covers(name) for name in names])[:, None]
        is_sound = weight["nans"] == 0  # NaN has a rule of its own
        is_pair &= is_sound & _at_reference(is_sound, reference)
        differs = is_pair & (weight.fingerprint != _at_reference(weight.fingerprint, reference))
        if self._first_step is None:
            self._first_step = window.steps[0]
            yield from self._alike_shards(window, weight)
            if not differs[0].any():
                self._began_alike = {names[column] for column in is_pair[0].nonzero()[0]}

        gradient = window.signals["weight_grad"].under(weight.series)
        same_bits = gradient.fingerprint == _at_reference(gradient.fingerprint, reference)
        is_moved_alike = _has_same_update(window, differs, reference)
        is_fed_alike = (same_bits & (gradient["rms"] > 0)) | is_moved_alike
        is_general = differs.any(2).sum(1) > np.maximum(is_pair.any(2).sum(1) / 2, 1)
        # Ranks that each compute the same gradient may round it differently.
        differs &= same_bits | (_gap(weight, reference) > _ROUNDING * weight["rms"])
        is_loose = np.array([placement.is_local_sgd for placement in window.placements]).any()
        is_sure = differs & (is_fed_alike | (is_declared & ~is_loose))
        began_alike = np.array([name in self._began_alike for name in names])[:, None]
        is_apart = is_sure | (differs & began_alike & ~is_loose)

        for row in np.flatnonzero(is_pair.any((1, 2))).tolist():
            if not is_apart[row].any():
                self._came_back |= self._spell is not None
                self._spell = None
                continue
            spell = self._spell = self._spell or _start_streak(
                window, row, is_apart, is_general, reference
            )
            spell.length += 1
            spell.sure_length = spell.sure_length + 1 if is_sure[row].any() else 0
            step = window.steps[row]
            has_ended = window.is_end and step == window.steps[-1] and spell.length >= self.steps
            is_for_good = not self._came_back and (has_ended or step - spell.since >= self.patience)
            if spell.sure_length >= self.steps or is_for_good:
                self._is_told = True
                is_reduced = not (is_apart & gradient.present & ~same_bits & ~is_moved_alike)[
                    row
                ].any()
                yield self._describe(spell, is_reduced)
                return

    def _describe(self, spell: _DriftStreak, is_reduced: bool) -> Finding:
        where = "" if spell.is_general else spell.names[0]
        is_from_start = spell.since == self._first_step
        when = "the start" if is_from_start else f"step {spell.since}"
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
            f"The weights of {name_ranks(spell.ranks)} are not those of rank {spell.reference}"
            + ("." if is_reduced else ", and nor are the gradients."),
            "" if spell.is_general else also_affected(spell.names, where),
        ]
        message = "\n".join(filter(None, lines))
        return self.finding(
            step=spell.since, rank=spell.ranks[0], where=where, message=message, advice=advice
        )

    def _alike_shards(self, window: CrossRankBlock, weight: RankGrid) -> Iterator[Finding]:
        # Zeros, ones and tiled constants are meant to repeat. A random draw is centred on zero.
        is_random = (np.abs(weight["mean"][0]) < 0.75 * weight["std"][0]) & (
            weight["count"][0] >= np.maximum(_MIN_VALUES, 2 * weight["zeros"][0])
        )
        twins: dict[str, tuple[int, int]] = {}
        for column, series in enumerate(weight.series):
            holders: dict[int, tuple[str, int]] = {}
            for at in np.flatnonzero(is_random[column]).tolist():
                placement = window.placements[at]
                bits = int(weight.fingerprint[0, column, at])
                if (shard := placement.shards.get(series.name)) and self.covers(series.name):
                    first_shard, first = holders.setdefault(bits, (shard, placement.rank))
                    if shard != first_shard:
                        twins.setdefault(series.name, (first, placement.rank))
        for where, (first, rank) in list(twins.items())[:1]:
            yield self.finding(
                step=window.steps[0],
                rank=rank,
                where=where,
                message=f"Shards of {where} were initialised alike on several ranks\n"
                f"Ranks {first} and {rank} hold different parts of it, with the same values. "
                f"{also_affected(twins, where)}".strip(),
                advice="initialise the whole weight and then shard it, or give each rank its own "
                "seed for the shards that it fills.",
            )


def _references(window: CrossRankBlock, names: list[str]) -> tuple[NDArray[np.intp], Mask]:
    """Return, by series and rank, the first rank with the same part, and if it must be equal."""
    keys = [
        [(p.stage, p.shards.get(name), p.copies(name)) for p in window.placements] for name in names
    ]
    is_declared = np.array([[key[2] is not None for key in row] for row in keys])
    return np.array(list(map(first_indices, keys)), np.intp), is_declared


def _at_reference(values: np.ndarray, reference: NDArray[np.intp]) -> np.ndarray:
    return np.take_along_axis(values, reference[None], 2)


def _gap(sides: RankGrid, reference: NDArray[np.intp]) -> np.ndarray:
    gaps = [
        np.abs(sides[s] - _at_reference(sides[s], reference)) for s in ("min", "max", "mean", "rms")
    ]
    return np.asarray(np.max(gaps, 0))


def _has_same_update(window: CrossRankBlock, differs: Mask, reference: NDArray[np.intp]) -> Mask:
    """Gradients that the loop reduces after backward are read too soon, but show in updates."""
    update = window.signals["update"].under(window.signals["weight"].series)
    has_moved = differs & (update["rms"] > 0) & (update["count"] >= _MIN_VALUES)
    is_alike = has_moved & (_gap(update, reference) < _SAME_UPDATE * update["rms"])
    return np.asarray(is_alike & (is_alike.sum(1) >= _MOST * has_moved.sum(1))[:, None])


def _start_streak(
    window: CrossRankBlock, row: int, is_apart: Mask, is_general: Mask, reference: NDArray[np.intp]
) -> _DriftStreak:
    weight = window.signals["weight"]
    columns = np.flatnonzero(is_apart[row].any(1))
    column = columns[0]
    group = reference[column] == reference[column, is_apart[row, column].argmax()]
    prints = {
        window.placements[at].rank: int(weight.fingerprint[row, column, at])
        for at in np.flatnonzero(group & weight.present[row, column])
    }
    usual = Counter(prints.values()).most_common(1)[0][0]
    return _DriftStreak(
        since=window.steps[row],
        names=[weight.series[one].name for one in columns],
        is_general=bool(is_general[row]),
        ranks=[rank for rank, bits in prints.items() if bits != usual],
        reference=next(rank for rank, bits in prints.items() if bits == usual),
    )
