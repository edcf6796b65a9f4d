"""Sources that show recorded values as they are: tensors, metrics, timings and the audit's map."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from tensorvitals.analysis.evidence.result import MAX_SERIES, Evidence, Series, Source, thinned
from tensorvitals.analysis.evidence.rows import (
    FAR,
    NEAR,
    by_step,
    read_rows,
    read_rows_within,
    statistic_series,
    steps_around,
    take,
    values_of,
)
from tensorvitals.analysis.losses import read_points, summarize_losses
from tensorvitals.analysis.progress import measure_of, metric_counts
from tensorvitals.core import metric_roles as roles
from tensorvitals.core import records
from tensorvitals.core.checks import LEAK_MAP
from tensorvitals.core.findings import Finding
from tensorvitals.rules.speed import PHASES
from tensorvitals.store import RunSource
from tensorvitals.store.format import schemas
from tensorvitals.store.read.step_set import ALL_STEPS

_SIGNAL_BY_PHASE = {"input": "input", "backward": "output_grad", "optimizer": "update"}
_TIMING_LABELS = {
    "total": "step time, in seconds",
    "data": "wait for data, in seconds",
    "between": "code between steps, in seconds",
    "tail": "gradient exchange and optimizer, in seconds",
    "memory": "memory, in bytes",
    "device_memory": "device memory, in bytes",
}


def if_cause(cause: str, source: Source) -> Source:
    """Use a source only for a finding with this `cause`."""
    return lambda reader, finding: source(reader, finding) if finding.cause == cause else None


def together(*sources: Source) -> Source:
    """Show the series of several sources in one chart."""

    def source(reader: RunSource, finding: Finding) -> Evidence | None:
        found = filter(None, (one(reader, finding) for one in sources))
        series = [one for evidence in found for one in evidence.series]
        return Evidence(series[:MAX_SERIES]) if series else None

    return source


def leak_map(reader: RunSource, finding: Finding) -> Evidence | None:
    """Show the map that the audit made for this leak."""
    for fact in reversed(reader.events("fact", [finding.rank])):
        data = fact["data"]
        is_map = (fact["kind"], fact["step"]) == (LEAK_MAP, finding.step)
        if is_map and (data["kind"], data["where"]) == (finding.kind, finding.where):
            return Evidence(leak_map=data)
    return None


def tensor(
    signal: str, statistic: str, window: tuple[int, int] = NEAR, slot: int | None = None
) -> Source:
    """Show a signal of the finding's layer, or else of the first tensor inside it."""

    def source(reader: RunSource, finding: Finding) -> Evidence | None:
        rows = read_rows_within(reader, finding, [signal], window)
        if (chosen := finding.slot if slot is None else slot) is not None:
            rows = take(rows, rows["slot"] == chosen)
        if not len(rows["step"]):
            return None
        name = finding.where if finding.where in rows["name"] else rows["name"][0]
        rows = take(rows, rows["name"] == name)
        slots = np.unique(rows["slot"])[:MAX_SERIES]
        has_slots = bool(slots.any())
        return thinned(
            statistic_series(take(rows, rows["slot"] == one), statistic, has_slots) for one in slots
        )

    return source


def own_tensor(reader: RunSource, finding: Finding) -> Evidence | None:
    """Show what a watchpoint or a user's rule names, if that is a tensor."""
    if not finding.where and finding.signal is None:
        return None
    signal = finding.signal or _SIGNAL_BY_PHASE.get(finding.phase or "", "output")
    return tensor(signal, "rms")(reader, finding)


def nonfinite_tensor(reader: RunSource, finding: Finding) -> Evidence | None:
    """Show a tensor of the layer that has NaN or Inf at that step, preferably of that phase."""
    rows = read_rows_within(reader, finding, records.SIGNALS, NEAR)
    is_then = (rows["step"] <= finding.step) & (finding.step <= rows["last_step"])
    bad = take(rows, is_then & (rows["nans"] + rows["infs"] > 0))
    if not len(bad["step"]):
        return None
    signal = _SIGNAL_BY_PHASE.get(finding.phase or "", "output")
    best = np.lexsort([bad["name"] != finding.where, bad["signal"] != signal])[0]
    is_same = [rows[key] == bad[key][best] for key in ("name", "signal", "slot")]
    chosen = take(rows, np.all(is_same, axis=0))
    return thinned([statistic_series(chosen, "rms", bool(bad["slot"][best]))])


def all_weights(signal: str) -> Source:
    """Show the median weight's RMS of a signal, for a finding about the whole model."""

    def source(reader: RunSource, finding: Finding) -> Evidence | None:
        if finding.where:
            return None
        rows = read_rows(reader, finding, [signal], NEAR, lambda name: not name.endswith("bias"))
        steps, values = by_step(rows["step"], values_of(rows, "rms"), np.median)
        label = f"{signal}: rms, median of all weights"
        return thinned([Series(label, "stats", steps, values, signal)])

    return source


def metrics(*picks: Callable[[RunSource], Iterable[str | None]], is_near: bool = False) -> Source:
    """Show metrics over the whole run or, with `is_near`, their values next to the finding.

    Those that the message names come first.
    """

    def source(reader: RunSource, finding: Finding) -> Evidence | None:
        names = list(dict.fromkeys(name for pick in picks for name in pick(reader) if name))
        words = {word.strip(".,:;()`'") for word in finding.message.split()}
        names.sort(key=lambda name: name not in words)
        found = read_points(reader, ALL_STEPS, names.__contains__, list)
        series = []
        for name in filter(found.__contains__, names):
            at = int(np.searchsorted(found[name].steps, finding.step))
            part = slice(max(at - NEAR[0], 0), at + NEAR[1] + 1) if is_near else slice(None)
            steps = found[name].steps[part]
            series.append(Series(name, "metrics", steps, found[name].values()[part]))
        return thinned(series)

    return source


def losses(reader: RunSource) -> list[str]:
    return [loss.name for loss in summarize_losses(reader)]


def progress_measure(reader: RunSource) -> list[str | None]:
    return [measure_of(reader).metric]


def with_roles(*pickers: Callable[[Iterable[str]], Any]) -> Callable[[RunSource], list[str | None]]:
    """Return a function that finds the metrics with these roles."""

    def pick(reader: RunSource) -> list[str | None]:
        names = tuple(metric_counts(reader))
        found = (picker(names) for picker in pickers)
        return [one.name if isinstance(one, roles.Signed) else one for one in found]

    return pick


def timings(*columns: str) -> Source:
    """Show columns of the timings. With none, show the parts of the finding's phase."""

    def source(reader: RunSource, finding: Finding) -> Evidence | None:
        rows = reader.rows("timings", steps_around(finding, FAR), [finding.rank])
        series = []
        for column in columns or [part for part, phase in PHASES.items() if phase == finding.phase]:
            steps, values = (schemas.to_numpy(rows[name]) for name in ("step", column))
            if (values > 0).any():
                is_read = np.isfinite(values)
                label = _TIMING_LABELS.get(column, f"{column} time, in seconds")
                series.append(Series(label, "timings", steps[is_read], values[is_read]))
        return thinned(series)

    return source
