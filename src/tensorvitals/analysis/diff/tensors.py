"""Scans the paired rows of two runs for the first tensor that differs."""

from collections import Counter
from dataclasses import dataclass, replace

import numpy as np

from tensorvitals.analysis.diff import metrics
from tensorvitals.analysis.diff.elements import ElementComparison, PairedDumps
from tensorvitals.analysis.diff.gap_map import GapMap
from tensorvitals.analysis.diff.growth import GapGrowth
from tensorvitals.analysis.diff.names import NameMatcher
from tensorvitals.analysis.diff.pairing import STATISTICS, Pairing, Pairs, Readers, ranks_to_compare
from tensorvitals.analysis.diff.result import Compared, Difference, label
from tensorvitals.analysis.diff.tolerance import Tolerance, gaps, holds_integers
from tensorvitals.core.records import PARAMETER_SIGNALS
from tensorvitals.store.format.schemas import Column

ACTIVATION_GRADIENTS = ("output_grad", "input_grad")
_GRADIENTS = (*ACTIVATION_GRADIENTS, "weight_grad")
_PHASES = {"weight": 0, "output_grad": 2, "input_grad": 2, "weight_grad": 3, "buffer": 4}
_FORWARD = 1
_BACKWARD = 2
_UPDATE = 5
_EVAL = 6
KERNEL_GAP = 1e-4  # exceeds the gap between any two kernels' statistics of one tensor

# Remarks on tensors that could not be compared by fingerprint.
_SCALED = "Gradients under different loss scales have different bits, so their statistics decided"
_MERGED = "Old steps were merged, so statistics decided where fingerprints did not match"
_RANKS_MERGED = "The numbers of ranks differ, so ranks were merged and statistics decided"
_NO_BITS = "Another tool left no fingerprint, so statistics decided"
_LAYOUT = "The dumps hold equal values with different fingerprints, as in another memory layout"
_UNEVEN = "Not compared, as merged or unfinished steps hold different numbers of calls"
_PER_RANK = "Not compared, as the gradient of an activation scales with the number of ranks"


@dataclass(frozen=True)
class FirstDivergence:
    """A rank's first difference, and the last step at which the runs still agreed."""

    difference: Difference
    agreed_at: int | None  # the last earlier step that was compared
    order: tuple[int, ...]  # sorts the ranks' first differences by order of execution
    stage: int
    signals: set[str]  # those that were compared in its step


class TensorScan:
    """Compares the paired tensors, all or those of `steps`, and holds the results."""

    def __init__(
        self,
        readers: Readers,
        names: NameMatcher,
        tolerance: Tolerance,
        compared: Compared,
        gap_map: GapMap | None,
        steps: range | None = None,
    ) -> None:
        self.pairing = Pairing(readers, names)
        self.growths: list[GapGrowth] = []
        self.remarks: Counter[str] = Counter()
        self.signals: set[str] = set()  # those that were compared
        # The first of each kind of difference that is within the tolerance.
        self.tolerated: dict[tuple[int | None, str, str], FirstDivergence] = {}
        self._readers = readers
        self._names = names
        self._tolerance = tolerance
        self._compared = compared
        self._gap_map = gap_map
        self._firsts: dict[int | None, FirstDivergence] = {}
        self._proven: dict[int | None, FirstDivergence] = {}
        self._latest: dict[int | None, int] = {}
        for rank in ranks_to_compare(readers):
            self.growths.append(GapGrowth(rank))
            open_steps = self._open_steps(rank)
            for pairs in self.pairing.pairs(rank, steps):
                if len((pairs := self._comparable(pairs, open_steps)).step):
                    self._compare(pairs)

    @property
    def first(self) -> FirstDivergence | None:
        return min(self._firsts.values(), key=lambda found: found.order, default=None)

    @property
    def first_in_values(self) -> Difference | None:
        found = min(self._proven.values(), key=lambda found: found.order, default=None)
        return found.difference if found else None

    def _open_steps(self, rank: int | None) -> list[int | None]:
        ranks = None if rank is None else [rank]
        cut_short = [one for one in self._readers if one.run_status()["state"] != "finished"]
        return [reader.last_step(ranks) for reader in cut_short]

    def _has(self, pairs: Pairs, signals: tuple[str, ...]) -> Column:
        chosen: Column = np.array([s.signal in signals for s in self.pairing.series], bool)
        return chosen[pairs.series]

    def _remark(self, text: str, rows: Column) -> None:
        if rows.any():
            self.remarks[text] += int(rows.sum())

    def _comparable(self, pairs: Pairs, open_steps: list[int | None]) -> Pairs:
        is_open = np.isin(pairs.step, [step for step in open_steps if step is not None])
        # Merging ranks sums their calls, so compare the number of values there instead.
        amount = "count" if pairs.rank is None else "calls"
        skip = (pairs.a[amount] != pairs.b[amount]) & (is_open | (pairs.last_step > pairs.step))
        if (skip & is_open).any():
            skip |= is_open & self._has(pairs, ("weight_grad",))
        self._remark(_UNEVEN, skip)
        if pairs.rank is None:
            self._remark(_PER_RANK, scaled := self._has(pairs, ACTIVATION_GRADIENTS) & ~skip)
            skip |= scaled
        if not skip.any():
            return pairs
        a, b = ({k: column[~skip] for k, column in one.items()} for one in (pairs.a, pairs.b))
        step = pairs.step[~skip]
        last_step = pairs.last_step[~skip]
        return Pairs(pairs.rank, step, last_step, pairs.series[~skip], a, b)

    def _compare(self, pairs: Pairs) -> None:
        a = pairs.a
        b = pairs.b
        tolerance = self._tolerance
        series = self.pairing.series
        bits_differ = (a["fingerprint"] != b["fingerprint"]) | (
            (a["fingerprint"] == 0) & (a["count"] > 0)
        )
        gap = gaps(a, b)
        # Under a different loss scale, equal bits can stand for different values.
        may_differ = bits_differ | (gap > KERNEL_GAP)
        stats_differ = Tolerance().stats_exceed(a, b) & may_differ
        unreliable_bits = self._unreliable_fingerprints(pairs, bits_differ)
        if tolerance.is_exact:
            differs = stats_differ | (bits_differ & ~unreliable_bits)
        else:
            differs = tolerance.stats_exceed(a, b) & may_differ
            # Large bfloat16 values can pass for integers by chance, but not at every step.
            by_bits = ~np.isin(pairs.series, pairs.series[~(holds_integers(a) & holds_integers(b))])
            by_bits &= ~self._has(pairs, (*PARAMETER_SIGNALS, *_GRADIENTS))
            differs |= by_bits & (
                stats_differ | (bits_differ & ~unreliable_bits & (a["min"] != a["max"]))
            )
        if pairs.rank not in self._proven and (bits_differ.any() or differs.any()):
            self._search(pairs, differs, bits_differ, stats_differ, gap)
        if not tolerance.is_exact:
            self._note_tolerated(pairs, bits_differ & ~unreliable_bits, stats_differ, differs, gap)
        self.growths[-1].add(pairs.step, differs, gap, lambda i: label(*series[pairs.series[i]]))
        if self._gap_map is not None:
            self._gap_map.add(series, pairs, differs, gap)
        self._latest[pairs.rank] = int(pairs.last_step[-1])
        self._compared.tensors += len(differs)
        self._compared.by_statistics += int(unreliable_bits.sum())
        self._compared.extend(int(pairs.step[0]), int(pairs.last_step[-1]))
        self.signals |= {series[number].signal for number in np.unique(pairs.series)}

    def _note_tolerated(
        self, pairs: Pairs, bits_differ: Column, stats_differ: Column, differs: Column, gap: Column
    ) -> None:
        """Keep where the runs first differ within the tolerance. Two batches may well do so."""
        series = self.pairing.series
        is_input = np.array([(s.name, s.signal) == ("", "input") for s in series])[pairs.series]
        moved = stats_differ & (gap > KERNEL_GAP)
        kinds = {"any": moved, "input": is_input & moved, "input's bits": is_input & bits_differ}
        for mode in {one.mode for one in series}:
            is_tolerated = np.array([one.mode == mode for one in series])[pairs.series] & ~differs
            for kind, is_kind in kinds.items():
                rows = np.flatnonzero(is_kind & is_tolerated)
                if len(rows) and (key := (pairs.rank, mode, kind)) not in self.tolerated:
                    row = int(rows[0])
                    is_proven = bool(stats_differ[row])
                    self.tolerated[key] = self._found(pairs, row, float(gap[row]), is_proven, None)

    def _unreliable_fingerprints(self, pairs: Pairs, bits_differ: Column) -> Column:
        """Mark the rows whose fingerprints would differ even if their values were equal."""
        unreliable_bits = np.zeros(len(bits_differ), bool)
        if not bits_differ.any():
            return unreliable_bits
        steps = metrics.steps_with_different_loss_scales(self._readers, pairs)
        for remark, rows in (
            (_NO_BITS, (pairs.a["fingerprint"] == 0) | (pairs.b["fingerprint"] == 0)),
            (_RANKS_MERGED, pairs.rank is None),
            (_MERGED, pairs.last_step > pairs.step),
            (_SCALED, np.isin(pairs.step, steps) & self._has(pairs, _GRADIENTS)),
        ):
            self._remark(remark, new := bits_differ & rows & ~unreliable_bits)
            unreliable_bits |= new
        return unreliable_bits

    def _search(
        self, pairs: Pairs, differs: Column, bits_differ: Column, stats_differ: Column, gap: Column
    ) -> None:
        """Find the first difference, and the first in values. Dumps override `differs`."""
        dumps = PairedDumps(self._readers, self._names, pairs)
        is_dumped = np.isin(pairs.step, dumps.steps) & (pairs.step == pairs.last_step)
        unproven = np.flatnonzero(differs & ~is_dumped)[:1]
        conclusive = np.flatnonzero(
            (differs & stats_differ) | (is_dumped & (differs | bits_differ))
        )
        for row in np.union1d(unproven, conclusive).tolist():
            step = int(pairs.step[row])
            series = self.pairing.series[pairs.series[row]]
            rms = float(np.fmax(pairs.a["rms"][row], pairs.b["rms"][row]))
            outcome = dumps.compare(step, series, self._tolerance, rms) if is_dumped[row] else None
            is_proven = bool(stats_differ[row])
            if outcome is not None:
                self._compared.by_elements += 1
                is_proven = outcome.elements.differing > 0
                dtype_differs = self._tolerance.is_exact and len(set(outcome.dtypes)) > 1
                differs[row] = is_proven or dtype_differs
                if self._tolerance.is_exact and not differs[row]:
                    self.remarks[_LAYOUT] += 1
            if not differs[row]:
                continue
            found = self._found(pairs, row, float(gap[row]), is_proven, outcome)
            self._firsts.setdefault(pairs.rank, found)
            if is_proven:
                self._proven[pairs.rank] = found
                return

    def _found(
        self, pairs: Pairs, row: int, gap: float, is_proven: bool, outcome: ElementComparison | None
    ) -> FirstDivergence:
        step = int(pairs.step[row])
        series = self.pairing.series[pairs.series[row]]
        difference = Difference(
            step=step,
            last_step=int(pairs.last_step[row]),
            rank=pairs.rank,
            **series._asdict(),
            gap=gap,
            evidence="statistics" if is_proven else "fingerprint",
            a={name: pairs.a[name][row].item() for name in STATISTICS},
            b={name: pairs.b[name][row].item() for name in STATISTICS},
            dtypes=outcome.dtypes if outcome else None,
        )
        if outcome and is_proven:
            difference = replace(difference, evidence="elements", elements=outcome.elements)
        start = int(np.searchsorted(pairs.step, step))
        agreed_at = int(pairs.last_step[start - 1]) if start else self._latest.get(pairs.rank)
        phase = _PHASES.get(series.signal, _UPDATE if series.signal == "update" else _FORWARD)
        stage = self.pairing.stage(pairs.rank, step)
        along = -stage if phase == _BACKWARD else stage
        order = step, phase if series.mode == "train" else _EVAL, along, row - start
        in_step = np.unique(pairs.series[pairs.step == step]).tolist()
        signals = {self.pairing.series[number].signal for number in in_step}
        return FirstDivergence(difference, agreed_at, order, stage, signals)
