"""Picks the few layers most worth a look, by comparing the start of a run with its end.

These are pointers, not diagnoses: a healthy run has a fastest-growing layer too.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from tensorvitals.analysis.probe_summary import summarize_probes
from tensorvitals.analysis.rank_merging import merge_ranks
from tensorvitals.analysis.selection import LabelFilter, where_label
from tensorvitals.core.findings import Finding
from tensorvitals.core.records import SIGNALS, SeriesKey
from tensorvitals.core.utils.float_errors import ignore_float_errors
from tensorvitals.distributed.placements import Placements
from tensorvitals.store import RunSource
from tensorvitals.store.format import schemas
from tensorvitals.store.format.schemas import Column
from tensorvitals.store.read.step_set import StepSet

_MAX_LAYERS = 6
_MAX_PROBES = 6
_PROBE_STEPS = 2048  # the last ones, of which a built-in probe samples a few
_WINDOW = 5  # steps averaged at each end, against the noise of single batches
_WINDOW_ROWS = 400_000  # with many ranks, average fewer steps to stay under this many rows
_GROWTH = 3.0
_SHRINKAGE = 100.0
_MIN_ZERO_FRACTION = 0.9
_NOUNS = {
    "output_grad": "output gradient",
    "input_grad": "input gradient",
    "weight_grad": "gradient",
}
_TRAINING = LabelFilter(None, mode="train")


@dataclass(frozen=True)
class NotableLayer:
    """A layer that the report points to, with the reason in words."""

    name: str
    signal: str
    reason: str


class _Level(NamedTuple):
    """The statistics of one series, averaged over a few steps."""

    rms: float
    zero_fraction: float


_Levels = dict[SeriesKey, _Level]


class _TrainingRows:
    """Reads the training rows of some ranks, holding only a few steps in memory at a time."""

    def __init__(self, reader: RunSource, ranks: Sequence[int]) -> None:
        self._reader = reader
        self._ranks = ranks
        self._placements = Placements(reader)

    def at(self, steps: Sequence[int]) -> pa.RecordBatch:
        chosen = np.array(steps, np.int64)
        rows = self._reader.rows(
            "stats", StepSet.of_spans(chosen, chosen), self._ranks, _TRAINING.keep
        )
        return merge_ranks(rows, self._placements) if len(self._ranks) > 1 else rows

    def of_probes(self, first: int, last: int) -> pa.RecordBatch:
        """Return the probes' rows of the last of these steps, with each rank's on its own."""

        def keep(rows: pa.RecordBatch) -> Column:
            is_probe = where_label(rows["signal"], lambda signal: signal not in SIGNALS)
            return np.asarray(is_probe & _TRAINING.keep(rows))

        steps = StepSet.between(max(first, last - _PROBE_STEPS // len(self._ranks)), last)
        return self._reader.rows("stats", steps, self._ranks, keep)

    def steps(self, rank: int, first: int, last: int) -> tuple[list[int], int]:
        """Return the steps in which a rank read layers, and about how many rows all have in one."""
        rows = self._reader.rows("stats", StepSet.between(first, last), [rank], _TRAINING.keep)
        steps, sizes = np.unique(schemas.to_numpy(rows["step"]), return_counts=True)
        is_of_a_layer = ~where_label(rows["signal"], "weight_grad".__eq__)
        if is_of_a_layer.any():
            steps = np.unique(schemas.to_numpy(rows["step"])[is_of_a_layer])
        return steps.tolist(), int(sizes.max(initial=1)) * len(self._ranks)

    def survey(
        self, first: int, last: int, counts: Callable[[str], bool]
    ) -> tuple[set[int], set[int]]:
        """Return the recorded steps, and those with a NaN in a signal that `counts` accepts."""

        def has_nan(rows: pa.RecordBatch) -> Column:
            return (schemas.to_numpy(rows["nans"]) > 0) & where_label(rows["signal"], counts)

        def one_of_each(rows: pa.RecordBatch) -> Column:
            training = np.flatnonzero(_TRAINING.keep(rows))
            kinds = (2 * schemas.to_numpy(rows["step"]) + has_nan(rows))[training]
            kept = np.zeros(rows.num_rows, bool)
            kept[training[np.unique(kinds, return_index=True)[1]]] = True
            return kept

        rows = self._reader.rows("stats", StepSet.between(first, last), self._ranks, one_of_each)
        # If one rank has merged some steps, treat them as one step on all ranks.
        firsts, lasts = schemas.step_bounds(rows)
        spans = StepSet.of_spans(firsts, lasts)
        steps = spans.firsts[np.searchsorted(spans.lasts, firsts)]
        return set(steps.tolist()), set(steps[has_nan(rows)].tolist())


def notable_layers(
    reader: RunSource, ranks: Sequence[int], findings: Sequence[Finding]
) -> list[NotableLayer]:
    """Return at most one layer for each reason. Only a few files are read, however long the run."""
    lead = next((rank for rank in ranks if reader.step_chunks(rank)), None)
    if lead is None:
        return []
    training = _TrainingRows(reader, ranks)
    step_chunks = reader.step_chunks(lead)
    start = step_chunks[0][0]
    opening_end = step_chunks[:2][-1][-1]
    end = step_chunks[-1][-1]
    last_steps, rows_per_step = training.steps(lead, step_chunks[-2:][0][0], end)

    ends_in_nan = bool(last_steps) and _ends_in_nan(training, last_steps[-2:][0], end)
    nan_from = _first_persistent_nan_step(training, step_chunks) if ends_in_nan else None
    notable = list(_first_nonfinite(training, nan_from, [f for f in findings if f.rank in ranks]))
    if nan_from is not None:
        # After that step every layer looks broken, so look just before it. The lead-up may be a
        # single step.
        before = [chunk[0] for chunk in step_chunks if chunk[0] < nan_from]
        opening_end = min(nan_from - 1, opening_end)
        last_steps, _ = training.steps(lead, before[-2:][0] if before else nan_from, nan_from - 1)
    probe_peaks: list[NotableLayer] = []
    if last_steps:
        first_steps, _ = training.steps(lead, start, opening_end)
        half = len({*first_steps, *last_steps}) // 2
        window = max(min(_WINDOW, half, _WINDOW_ROWS // rows_per_step), 1)
        early = _levels(training.at(first_steps[:window]))
        last_rows = training.at(last_steps[-window:])
        late = _levels(last_rows if nan_from is None else training.at(last_steps[-1:]))
        late = _without_side_outputs(late)
        notable += _changes(early, late, "" if nan_from is None else f" by step {last_steps[-1]}")
        notable += _mostly_zeros(late)
        notable += _updates(late)
        of_probes = training.of_probes(step_chunks[-2:][0][0], last_steps[-1])
        probe_peaks = [
            NotableLayer(s.name, s.signal, say) for s, say in summarize_probes(of_probes)
        ]
    return notable[:_MAX_LAYERS] + probe_peaks[:_MAX_PROBES]


def _is_computed(signal: str) -> bool:
    """Return whether the training computed a signal's tensors, unlike its data or a probe's."""
    return signal != "input" and signal in SIGNALS


def _ends_in_nan(training: _TrainingRows, first: int, last: int) -> bool:
    # NaN is normal in labels and scaled gradients. The very last step may be incomplete.
    _, with_nan = training.survey(first, last, {"output", "weight"}.__contains__)
    return bool(with_nan)


def _first_persistent_nan_step(training: _TrainingRows, step_chunks: list[range]) -> int | None:
    """Return the step from which every step has NaNs, found by bisection."""

    def survey(chunk: range) -> tuple[int | None, list[int]]:
        """Return the last step without a NaN, and the steps with one."""
        steps, with_nan = training.survey(chunk[0], chunk[-1], _is_computed)
        return max(steps - with_nan - {step_chunks[-1][-1]}, default=None), sorted(with_nan)

    first_bad = bisect_left(step_chunks, True, key=lambda s: survey(s)[0] is None)
    for chunk in step_chunks[max(first_bad - 1, 0) :]:
        clean, with_nan = survey(chunk)
        if later := [step for step in with_nan if clean is None or step > clean]:
            return later[0]
    return None


def _first_nonfinite(
    training: _TrainingRows, nan_from: int | None, findings: list[Finding]
) -> Iterator[NotableLayer]:
    # Prefer the finding: it identifies the NaN's origin better than the order of the rows does.
    finding = next((f for f in findings if f.kind == "nonfinite"), None)
    step = finding.step if finding else nan_from
    if step is None:
        return
    rows = training.at([step])
    nans = schemas.to_numpy(rows["nans"])
    infs = schemas.to_numpy(rows["infs"])
    if finding:
        is_bad = (nans + infs > 0) & where_label(rows["name"], finding.where.__eq__)
    else:
        is_bad = (nans > 0) & where_label(rows["signal"], _is_computed)
    for row in np.flatnonzero(is_bad)[:1]:
        (series,) = schemas.series_at(rows, np.array([row]))
        count, kind = (nans[row], "NaN") if nans[row] else (infs[row], "Inf")
        last = rows["last_step"][row].as_py()
        when = f"at step {step}" if finding or last == step else f"in steps {step}–{last}"
        values = f"{count:,} of {rows['count'][row].as_py():,} values"
        reason = f"first to go non-finite: {kind} in {values} of its {_noun(series)} {when}"
        yield NotableLayer(series.name, series.signal, reason)


@ignore_float_errors
def _levels(rows: pa.RecordBatch) -> _Levels:
    rms, count, zeros, infs = (
        schemas.to_numpy(rows[name]) for name in ("rms", "count", "zeros", "infs")
    )
    # The finite values of an overflowed gradient are meaningless; those of a masked output are not.
    overflowed = (infs > 0) & where_label(rows["signal"], lambda signal: signal.endswith("grad"))
    used = np.flatnonzero(np.isfinite(rms) & ~overflowed)
    keys = schemas.series_keys(rows)[used]
    _, firsts, group = np.unique(keys, return_index=True, return_inverse=True)
    mean_rms = np.bincount(group, rms[used]) / np.bincount(group)
    zero_fraction = np.bincount(group, zeros[used]) / np.bincount(group, count[used])
    # In execution order, so that a tie goes to the layer and not to the container around it.
    order = np.argsort(firsts)
    levels = map(_Level, mean_rms[order].tolist(), zero_fraction[order].tolist())
    return dict(zip(schemas.series_at(rows, used[firsts[order]]), levels, strict=True))


def _without_side_outputs(levels: _Levels) -> _Levels:
    """Of a module with several outputs, keep those that the loss uses, unlike ids or a cache."""
    several = {series.name for series in levels if series.signal == "output" and series.slot}
    return {
        series: level
        for series, level in levels.items()
        if series.signal != "output"
        or series.name not in several
        or series._replace(signal="output_grad") in levels
    }


def _changes(early: _Levels, late: _Levels, when: str) -> Iterator[NotableLayer]:
    def factors(*signals: str) -> dict[SeriesKey, float]:
        return {
            series: level.rms / early[series].rms
            for series, level in late.items()
            if series.signal in signals and series in early and early[series].rms > 0
        }

    def describe(series: SeriesKey, change: str) -> NotableLayer:
        levels = f"rms {early[series].rms:.2g} to {late[series].rms:.2g}"
        reason = f"{_noun(series)} {change}{when} ({levels})"
        return NotableLayer(series.name, series.signal, reason)

    gradients = factors("weight_grad") or factors("output_grad")
    for growth in (factors("output"), gradients):
        if growth and growth[top := max(growth, key=growth.__getitem__)] >= _GROWTH:
            yield describe(top, f"grew most, {_times(growth[top])}")
    if gradients and gradients[low := min(gradients, key=gradients.__getitem__)] <= 1 / _SHRINKAGE:
        shrinkage = f"shrank most, {_times(1 / gradients[low])}" if gradients[low] else "vanished"
        yield describe(low, shrinkage)


def _mostly_zeros(late: _Levels) -> Iterator[NotableLayer]:
    fractions = {s: level.zero_fraction for s, level in late.items() if s.signal == "output"}
    # An output without a gradient may be a mask, or ids.
    if with_gradient := {s._replace(signal="output") for s in late if s.signal == "output_grad"}:
        fractions = {s: fraction for s, fraction in fractions.items() if s in with_gradient}
    if (
        fractions
        and fractions[top := max(fractions, key=fractions.__getitem__)] >= _MIN_ZERO_FRACTION
    ):
        amount = "all" if fractions[top] == 1 else f"{min(fractions[top], 0.99):.0%}"
        slot = f"[{top.slot}]" if top.slot else ""
        yield NotableLayer(top.name, top.signal, f"output{slot} is {amount} zeros")


def _updates(late: _Levels) -> Iterator[NotableLayer]:
    ratios = {}
    trained = {series.name for series in late if series.signal == "weight_grad"}
    for series, level in late.items():
        weight = late.get(series._replace(signal="weight"))
        # A part that the loss does not use cannot change. If it should, `no_gradient` says so.
        is_unused = bool(trained) and series.name not in trained and not level.rms
        if series.signal == "update" and weight and weight.rms > 0 and not is_unused:
            ratios[series.name] = level.rms / weight.rms
    # A bias starts at or near zero, so it would always seem to move most.
    ratios = {name: ratio for name, ratio in ratios.items() if "bias" not in name} or ratios
    if not ratios:
        return
    high = max(ratios, key=ratios.__getitem__)
    low = min(ratios, key=ratios.__getitem__)
    if ratios[high]:
        yield NotableLayer(
            high, "update", f"largest update, {ratios[high]:.1e} of its weight a step"
        )
    if not ratios[low]:
        yield NotableLayer(low, "update", "the optimizer does not change it")
    elif low != high:
        yield NotableLayer(
            low, "update", f"smallest update, {ratios[low]:.1e} of its weight a step"
        )


def _noun(series: SeriesKey) -> str:
    return _NOUNS.get(series.signal, series.signal)


def _times(factor: float) -> str:
    if factor < 10:
        return f"{factor:.1f}×"
    return f"{factor:,.0f}×" if factor < 1e6 else f"{factor:.0e}×"
