"""Selects what is shown beside a finding: the series that its rule judged, or the audit's map."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from tensorvitals.analysis.downsampling import extremes
from tensorvitals.analysis.losses import read_points, summarize_losses
from tensorvitals.analysis.progress import measure_of, metric_counts
from tensorvitals.analysis.selection import LabelFilter, where_label
from tensorvitals.core import metric_roles as roles
from tensorvitals.core import records
from tensorvitals.core.checks import LEAK_MAP
from tensorvitals.core.findings import Finding
from tensorvitals.core.utils.float_errors import ignore_float_errors
from tensorvitals.core.utils.formatting import module_label
from tensorvitals.rules.speed import PHASES
from tensorvitals.store import RunSource
from tensorvitals.store.format import schemas
from tensorvitals.store.format.schemas import Column
from tensorvitals.store.read.step_set import ALL_STEPS, StepSet

# How much is shown before and after a finding: of a sudden fault, and of a slow one.
_NEAR = (60, 20)
_FAR = (2000, 2000)
_BUCKETS = 150
_MAX_SERIES = 3
_SIGNAL_BY_PHASE = {"input": "input", "backward": "output_grad", "optimizer": "update"}
_STATISTIC_LABELS = {"zeros": "fraction of zeros"}
_TIMING_LABELS = {
    "total": "step time, in seconds",
    "data": "wait for data, in seconds",
    "memory": "memory, in bytes",
    "device_memory": "device memory, in bytes",
}


@dataclass(frozen=True)
class Series:
    """Values over steps. Those of a tensor are NaN or Inf at the steps where it was.

    Attributes:
        label: What the values are.
        table: Where they come from: "stats", "metrics" or "timings".
        signal: The signal, for one from "stats".
        is_of_layer: Whether it is of the finding's own layer, and not of all layers.
    """

    label: str
    table: str
    steps: Column
    values: Column
    signal: str | None = None
    is_of_layer: bool = False


@dataclass(frozen=True)
class Evidence:
    """What is shown beside a finding. `leak_map` is the data of that fact."""

    series: list[Series] = field(default_factory=list)
    leak_map: dict[str, Any] | None = None


Source = Callable[[RunSource, Finding], Evidence | None]
Rows = dict[str, Column]


def evidence_for(reader: RunSource, finding: Finding) -> Evidence:
    """Return the evidence from the first of its kind's sources that has any."""
    if finding.where in reader.compared_runs():  # its metrics lie among those of other runs
        return Evidence()
    found = (source(reader, finding) for source in SOURCES.get(finding.kind, (_own_tensor,)))
    return next(filter(None, found), Evidence())


def _leak_map(reader: RunSource, finding: Finding) -> Evidence | None:
    for fact in reversed(reader.events("fact", [finding.rank])):
        data = fact["data"]
        is_map = (fact["kind"], fact["step"]) == (LEAK_MAP, finding.step)
        if is_map and (data["kind"], data["where"]) == (finding.kind, finding.where):
            return Evidence(leak_map=data)
    return None


def _tensor(signal: str, statistic: str, window: tuple[int, int] = _NEAR) -> Source:
    """Show a signal of the finding's layer, or else of the first tensor inside it."""

    def source(reader: RunSource, finding: Finding) -> Evidence | None:
        rows = _rows_within(reader, finding, [signal], window)
        if finding.slot is not None:
            rows = _taken(rows, rows["slot"] == finding.slot)
        if not len(rows["step"]):
            return None
        name = finding.where if finding.where in rows["name"] else rows["name"][0]
        rows = _taken(rows, rows["name"] == name)
        slots = np.unique(rows["slot"])[:_MAX_SERIES]
        has_slots = bool(slots.any())
        return _evidence(
            _statistic(_taken(rows, rows["slot"] == slot), statistic, has_slots) for slot in slots
        )

    return source


def _own_tensor(reader: RunSource, finding: Finding) -> Evidence | None:
    """Show what a watchpoint or a user's rule names, if that is a tensor."""
    if not finding.where and finding.signal is None:
        return None
    signal = finding.signal or _SIGNAL_BY_PHASE.get(finding.phase or "", "output")
    return _tensor(signal, "rms")(reader, finding)


def _nonfinite_tensor(reader: RunSource, finding: Finding) -> Evidence | None:
    """Show a tensor of the layer that has NaN or Inf at that step, preferably of that phase."""
    rows = _rows_within(reader, finding, records.SIGNALS, _NEAR)
    is_then = (rows["step"] <= finding.step) & (finding.step <= rows["last_step"])
    bad = _taken(rows, is_then & (rows["nans"] + rows["infs"] > 0))
    if not len(bad["step"]):
        return None
    signal = _SIGNAL_BY_PHASE.get(finding.phase or "", "output")
    best = np.lexsort([bad["name"] != finding.where, bad["signal"] != signal])[0]
    is_same = [rows[key] == bad[key][best] for key in ("name", "signal", "slot")]
    chosen = _taken(rows, np.all(is_same, axis=0))
    return _evidence([_statistic(chosen, "rms", bool(bad["slot"][best]))])


def _busiest_expert(reader: RunSource, finding: Finding) -> Evidence | None:
    rows = _rows_within(reader, finding, [records.EXPERT_LOAD], _FAR)
    if not len(rows["step"]):
        return None
    name = module_label(finding.where)
    return _evidence(
        Series(
            f"{name}: fraction of tokens that chose the {which} expert",
            "stats",
            *_by_step(rows["step"], rows["mean"], pick),
            records.EXPERT_LOAD,
            is_of_layer=True,
        )
        for which, pick in (("busiest", np.max), ("idlest", np.min))
    )


def _all_weights(signal: str) -> Source:
    """Show the median weight's RMS of a signal, for a finding about the whole model."""

    def source(reader: RunSource, finding: Finding) -> Evidence | None:
        if finding.where:
            return None
        rows = _rows(reader, finding, [signal], _NEAR, lambda name: not name.endswith("bias"))
        steps, values = _by_step(rows["step"], _values(rows, "rms"), np.median)
        label = f"{signal}: rms, median of all weights"
        return _evidence([Series(label, "stats", steps, values, signal)])

    return source


def _metrics(*picks: Callable[[RunSource], Iterable[str | None]], is_near: bool = False) -> Source:
    """Show metrics over the whole run or, with `is_near`, their values next to the finding."""

    def source(reader: RunSource, finding: Finding) -> Evidence | None:
        names = list(dict.fromkeys(name for pick in picks for name in pick(reader) if name))
        found = read_points(reader, ALL_STEPS, names.__contains__, list)
        series = []
        for name in filter(found.__contains__, names):
            at = int(np.searchsorted(found[name].steps, finding.step))
            part = slice(max(at - _NEAR[0], 0), at + _NEAR[1] + 1) if is_near else slice(None)
            steps = found[name].steps[part]
            series.append(Series(name, "metrics", steps, found[name].values()[part]))
        return _evidence(series)

    return source


def _losses(reader: RunSource) -> list[str]:
    return [loss.name for loss in summarize_losses(reader)]


def _measure(reader: RunSource) -> list[str | None]:
    return [measure_of(reader).metric]


def _named(*pickers: Callable[[Iterable[str]], Any]) -> Callable[[RunSource], list[str | None]]:
    """Return a function that finds the metrics with these roles."""

    def pick(reader: RunSource) -> list[str | None]:
        names = tuple(metric_counts(reader))
        found = (picker(names) for picker in pickers)
        return [one.name if isinstance(one, roles.Signed) else one for one in found]

    return pick


def _timings(*columns: str) -> Source:
    """Show columns of the timings. With none, show the parts of the finding's phase."""

    def source(reader: RunSource, finding: Finding) -> Evidence | None:
        rows = reader.rows("timings", _around(finding, _FAR), [finding.rank])
        series = []
        for column in columns or [part for part, phase in PHASES.items() if phase == finding.phase]:
            steps, values = (schemas.to_numpy(rows[name]) for name in ("step", column))
            if (values > 0).any():
                is_read = np.isfinite(values)
                label = _TIMING_LABELS.get(column, f"{column} time, in seconds")
                series.append(Series(label, "timings", steps[is_read], values[is_read]))
        return _evidence(series)

    return source


def _evidence(series: Iterable[Series]) -> Evidence | None:
    thinned = [
        replace(one, steps=one.steps[at], values=one.values[at])
        for one in series
        if len(at := extremes(one.steps, one.values, _BUCKETS))
    ]
    return Evidence(thinned[:_MAX_SERIES]) if thinned else None


def _around(finding: Finding, window: tuple[int, int]) -> StepSet:
    return StepSet.between(max(finding.step - window[0], 0), finding.step + window[1])


def _rows_within(
    reader: RunSource, finding: Finding, signals: Sequence[str], window: tuple[int, int]
) -> Rows:
    """Return the rows of the finding's layer and its parts. For "", the model's own."""

    def is_inside(name: str) -> bool:
        return name == finding.where or name.startswith(f"{finding.where}.")

    return _rows(reader, finding, signals, window, is_inside)


def _rows(
    reader: RunSource,
    finding: Finding,
    signals: Sequence[str],
    window: tuple[int, int],
    is_wanted: Callable[[str], bool],
) -> Rows:
    is_training = LabelFilter(None, mode="train").keep
    rows = reader.rows(
        "stats",
        _around(finding, window),
        [finding.rank],
        lambda rows: (
            is_training(rows)
            & where_label(rows["signal"], signals.__contains__)
            & where_label(rows["name"], is_wanted)
        ),
    )
    columns = {name: schemas.to_numpy(rows[name]) for name in rows.schema.names}
    for label in ("name", "signal"):
        columns[label] = np.array(rows[label].dictionary.to_pylist(), object)[columns[label]]
    return columns


def _taken(rows: Rows, chosen: Column) -> Rows:
    return {name: column[chosen] for name, column in rows.items()}


def _values(rows: Rows, statistic: str) -> Column:
    values = rows[statistic] / (np.maximum(rows["count"], 1) if statistic == "zeros" else 1)
    return np.where(rows["nans"] > 0, np.nan, np.where(rows["infs"] > 0, np.inf, values))


def _statistic(rows: Rows, statistic: str, has_slots: bool) -> Series:
    """Return a statistic of the rows of one series."""
    signal = rows["signal"][0]
    tensor = f"{module_label(rows['name'][0])} {signal}" + f" {rows['slot'][0]}" * has_slots
    label = f"{tensor}: {_STATISTIC_LABELS.get(statistic, statistic)}"
    return Series(label, "stats", rows["step"], _values(rows, statistic), signal, is_of_layer=True)


@ignore_float_errors
def _by_step(steps: Column, values: Column, pick: Callable[[Column], Any]) -> tuple[Column, Column]:
    unique, starts = np.unique(steps, return_index=True)
    return unique, np.array([pick(part) for part in np.split(values, starts)[1:]], float)


_LOSS = _metrics(_losses)
_LOSS_NEARBY = _metrics(_losses, is_near=True)
_GRADIENT = _tensor("weight_grad", "rms")
_GRADIENT_NORM = _metrics(_named(roles.gradient_norm), is_near=True)
_RATE = _named(roles.learning_rate)
_MEMORY = _timings("device_memory", "memory")
_UPDATE = (_all_weights("update"), _tensor("update", "rms"))
# Each kind's sources, in order. A kind with none is judged on something that no series shows, such
# as an experiment or fingerprints, and its message gives that evidence.
SOURCES: dict[str, tuple[Source, ...]] = {
    "nonfinite": (
        _nonfinite_tensor,
        _metrics(_losses, _named(roles.gradient_norm), is_near=True),
    ),
    "replica_drift": (),
    "duplicate_data": (),
    "state_not_loaded": (_tensor("weight", "rms"), _LOSS_NEARBY),
    "bad_schedule": (_metrics(_RATE),),
    "repeated_samples": (),
    "input_scale": (_tensor("input", "rms"),),
    "loss_misuse": (_LOSS,),
    "label_shift": (),  # these two point to the audit's example
    "unlearnable_token": (),
    "future_leak": (_leak_map,),
    "sample_leak": (_leak_map,),
    "padding_leak": (_leak_map,),
    "stale_state": (),
    "precision_loss": (),
    "eval_mismatch": (),
    "stale_gradient": (_GRADIENT_NORM,),
    "gradient_misscaled": (_GRADIENT_NORM,),
    "not_optimized": (_tensor("weight", "rms"),),
    "wrong_mode": (),
    "repeated_batch": (_tensor("input", "mean"),),
    "expert_collapse": (_busiest_expert,),
    "embedding_collapse": (_tensor(records.EMBEDDING_RANK, "mean", _FAR),),
    "attention_logits": (_tensor(records.ATTENTION_MAX_LOGIT, "max", _FAR),),
    "dead_units": (_tensor("output", "zeros"),),
    "saturated": (_tensor("output", "abs_mean"),),
    "exploding_gradient": (_GRADIENT, _GRADIENT_NORM),
    "update_size": _UPDATE,
    "activation_growth": (_tensor("output", "rms", _FAR),),
    "vanishing_gradient": (_GRADIENT,),
    "underflow": (_all_weights("weight_grad"), _tensor("output_grad", "zeros"), _GRADIENT),
    "kl_runaway": (_metrics(_named(roles.update_kl, roles.reference_kl, roles.clip_fraction)),),
    "entropy_collapse": (_metrics(_named(roles.policy_entropy, roles.reward)),),
    "reward_collapse": (_metrics(_measure),),
    "zero_advantage": (_metrics(_named(roles.zero_advantage_fraction, roles.reward)),),
    "no_gradient": (_GRADIENT, _tensor("weight", "rms"), _GRADIENT_NORM, _LOSS),
    "not_updating": (*_UPDATE, _tensor("weight", "rms")),
    "loss_spike": (_LOSS_NEARBY,),
    "divergence": (_LOSS,),
    "stall": (_timings("total"),),
    "memory_growth": (_MEMORY,),
    "out_of_memory": (_MEMORY,),
    "overfitting": (_metrics(_losses, _named(roles.validation_metric)),),
    "plateau": (_metrics(_measure, _RATE),),
    "straggler": (_timings(),),
    "data_bound": (_timings("data", "total"),),
    "slowdown": (_timings("total"),),
    records.RECOVERY: (_metrics(_losses, lambda _: [records.RATE_FACTOR], is_near=True),),
}
