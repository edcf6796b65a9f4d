"""Selects what is shown beside a finding: the series that its rule judged, or the audit's map."""

import re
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
from tensorvitals.core.module_names import owner
from tensorvitals.core.utils.float_errors import ignore_float_errors
from tensorvitals.core.utils.formatting import module_label
from tensorvitals.rules.engine import layer_predicates
from tensorvitals.rules.engine.block import Trait
from tensorvitals.rules.engine.model_info import ModelInfo
from tensorvitals.rules.expert_collapse import ExpertCollapse
from tensorvitals.rules.growth import SMALL_WEIGHT
from tensorvitals.rules.saturated import mean_slopes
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
    "between": "code between steps, in seconds",
    "tail": "gradient exchange and optimizer, in seconds",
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


@ignore_float_errors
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


def _said(finding: Finding, pattern: str) -> str | None:
    """Return the pattern's group in the message. Only that tells some faults of a kind apart."""
    match = re.search(pattern, finding.message)
    return match[1] if match else None


def _if_said(words: str, source: Source) -> Source:
    """Use a source only for a finding whose headline has these words."""
    return lambda reader, finding: (
        source(reader, finding) if words in finding.message.partition("\n")[0] else None
    )


def _together(*sources: Source) -> Source:
    def source(reader: RunSource, finding: Finding) -> Evidence | None:
        found = filter(None, (one(reader, finding) for one in sources))
        series = [one for evidence in found for one in evidence.series]
        return Evidence(series[:_MAX_SERIES]) if series else None

    return source


def _tensor(
    signal: str, statistic: str, window: tuple[int, int] = _NEAR, slot: int | None = None
) -> Source:
    """Show a signal of the finding's layer, or else of the first tensor inside it."""

    def source(reader: RunSource, finding: Finding) -> Evidence | None:
        rows = _rows_within(reader, finding, [signal], window)
        if (chosen := finding.slot if slot is None else slot) is not None:
            rows = _taken(rows, rows["slot"] == chosen)
        if not len(rows["step"]):
            return None
        name = finding.where if finding.where in rows["name"] else rows["name"][0]
        rows = _taken(rows, rows["name"] == name)
        slots = np.unique(rows["slot"])[:_MAX_SERIES]
        has_slots = bool(slots.any())
        return _evidence(
            _statistic(_taken(rows, rows["slot"] == one), statistic, has_slots) for one in slots
        )

    return source


def _named_input(reader: RunSource, finding: Finding) -> Evidence | None:
    slot = int(_said(finding, r"^Input (\d+)") or 0)  # older findings have no `slot`
    statistics = (_tensor("input", statistic, slot=slot) for statistic in ("rms", "min", "max"))
    return _together(*statistics)(reader, finding)


def _named_gradient(reader: RunSource, finding: Finding) -> Evidence | None:
    name = _said(finding, r"In (\S+) their RMS")
    return _GRADIENT(reader, replace(finding, where=name or finding.where))


def _update_ratio(reader: RunSource, finding: Finding) -> Evidence | None:
    """Show the named weight's update over the size that the rule took, and then that weight."""
    name = _said(finding, r"moved (\S+) by") or finding.where
    peak = int(_said(finding, r"Step (\d+) moved") or finding.step)
    window = _NEAR[0], _NEAR[1] + peak - finding.step
    rows = _rows(reader, finding, ["update", "weight"], window, name.__eq__)
    update, weight = (_taken(rows, rows["signal"] == one) for one in ("update", "weight"))
    if not (len(update["step"]) and len(weight["step"])):
        return None
    # An older message does not give the size.
    least = max(np.fmin.reduce(weight["rms"]), SMALL_WEIGHT)
    size = float(_said(finding, r"an RMS of (\S+)") or least)
    label = f"{name}: update ÷ the weight's earlier rms ({size:.3g})"
    ratio = Series(label, "stats", update["step"], _values(update, "rms") / size, "update")
    return _evidence([ratio, _statistic(weight, "rms", has_slots=False)])


def _total_gradient(reader: RunSource, finding: Finding) -> Evidence | None:
    rows = _gradients(reader, finding, layer_predicates.is_trained)
    steps, norms = _by_step(rows["step"], rows["norm"], np.linalg.norm)
    label = "gradient norm of all weights, before any clipping"
    return _evidence([Series(label, "stats", steps, norms, "weight_grad")])


def _gradient_ratio(reader: RunSource, finding: Finding) -> Evidence | None:
    """Show the layer's least gradient norm, as a fraction of the model's largest."""
    rows = _gradients(reader, finding, layer_predicates.is_matrix)
    rows = _taken(rows, rows["norm"] > 0)
    steps, largest = _by_step(rows["step"], rows["norm"], np.max)
    is_own = [finding.where in (name, owner(name)) for name in rows["name"]]
    own = _taken(rows, np.array(is_own, bool))
    own_steps, norms = _by_step(own["step"], own["norm"], np.min)
    ratios = norms / largest[np.searchsorted(steps, own_steps)]
    label = f"{module_label(finding.where)}: gradient norm ÷ the largest layer's"
    return _evidence([Series(label, "stats", own_steps, ratios, "weight_grad", is_of_layer=True)])


def _gradients(reader: RunSource, finding: Finding, is_judged: Trait) -> Rows:
    """Return the rows of the weights' gradients that a rule judges, each with its "norm"."""
    model = ModelInfo()
    for fact in reader.events("fact", [finding.rank]):
        if fact["step"] <= finding.step:
            model.update(records.Fact(fact["kind"], fact["step"], fact["data"]))

    def is_wanted(name: str) -> bool:
        return bool(is_judged(model, records.SeriesKey(name, "weight_grad", 0, "train")))

    rows = _rows(reader, finding, ["weight_grad"], _NEAR, is_wanted)
    return rows | {"norm": _values(rows, "rms") * np.sqrt(rows["count"])}


def _slope(reader: RunSource, finding: Finding) -> Evidence | None:
    if (function := _said(finding, r"^The (sigmoid|tanh) ")) is None:
        return None
    rows = _rows(reader, finding, ["output"], _NEAR, finding.where.__eq__)
    rows = _taken(rows, rows["slot"] == 0)
    is_after = finding.message.startswith(f"The {function} after")
    slopes = mean_slopes(lambda one: _values(rows, one), "feeds " * is_after + function)
    label = f"{module_label(finding.where)}: mean slope of the {function} ÷ its greatest"
    values = np.maximum(slopes, 0)
    return _evidence([Series(label, "stats", rows["step"], values, "output", is_of_layer=True)])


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


def _expert_loads(reader: RunSource, finding: Finding) -> Evidence | None:
    def is_router(name: str) -> bool:
        return finding.where in (name, owner(name))

    def count_idle(loads: Column) -> float:
        limit = ExpertCollapse.load_share * loads.mean()
        return np.nan if np.isnan(limit) else float((loads < limit).sum())

    rows = _rows(reader, finding, [records.EXPERT_LOAD], _FAR, is_router)
    if (router := _said(finding, r", (\S+) sent the tokens")) in rows["name"]:
        rows = _taken(rows, rows["name"] == router)
    picks: dict[str, Callable[[Column], Any]] = {
        f"experts with under {ExpertCollapse.load_share:.0%} of an even load": count_idle,
        "fraction of tokens that chose the busiest expert": np.max,
        "fraction of tokens that chose the idlest expert": np.min,
    }
    return _evidence(
        Series(
            f"{module_label(finding.where)}: {label}",
            "stats",
            *_by_step(rows["step"], rows["mean"], pick),
            records.EXPERT_LOAD,
            is_of_layer=True,
        )
        for label, pick in picks.items()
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


def _by_step(steps: Column, values: Column, pick: Callable[[Column], Any]) -> tuple[Column, Column]:
    unique, starts = np.unique(steps, return_index=True)
    return unique, np.array([pick(part) for part in np.split(values, starts)[1:]], float)


_LOSS = _metrics(_losses)
_LOSS_NEARBY = _metrics(_losses, is_near=True)
_GRADIENT = _tensor("weight_grad", "rms")
_GRADIENT_NORM = _metrics(_named(roles.gradient_norm), is_near=True)
_RATE = _named(roles.learning_rate)
_MEMORY = _timings("device_memory", "memory")
_OUTPUT_GRAD_ZEROS = _tensor("output_grad", "zeros", slot=0)
_WEIGHT = (_all_weights("weight"), _tensor("weight", "rms"))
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
    "input_scale": (_named_input,),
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
    "expert_collapse": (_expert_loads,),
    "embedding_collapse": (
        _together(
            _tensor(records.EMBEDDING_SIMILARITY, "mean", _FAR),
            _tensor(records.EMBEDDING_RANK, "mean", _FAR),
        ),
    ),
    "attention_logits": (_tensor(records.ATTENTION_MAX_LOGIT, "max", _FAR),),
    "dead_units": (
        _if_said("feeds dead", _together(_OUTPUT_GRAD_ZEROS, _tensor("output", "mean", slot=0))),
        _tensor("output", "zeros", slot=0),
    ),
    "saturated": (_slope,),
    "exploding_gradient": (_together(_total_gradient, _GRADIENT), _GRADIENT_NORM),
    "update_size": (_update_ratio, *_UPDATE),
    "activation_growth": (_tensor("output", "rms", _FAR),),
    "vanishing_gradient": (_gradient_ratio, _GRADIENT),
    "underflow": (_if_said("float16", _OUTPUT_GRAD_ZEROS), _named_gradient),
    "kl_runaway": (_metrics(_named(roles.update_kl, roles.reference_kl, roles.clip_fraction)),),
    "entropy_collapse": (_metrics(_named(roles.policy_entropy, roles.reward)),),
    "reward_collapse": (_metrics(_measure),),
    "zero_advantage": (_metrics(_named(roles.zero_advantage_fraction, roles.reward)),),
    "no_gradient": (_GRADIENT, _tensor("weight", "rms"), _GRADIENT_NORM, _LOSS),
    "not_updating": (
        _if_said("rounded away", _tensor("update", "zeros")),
        *(_if_said("is undone", source) for source in _WEIGHT),
        *_UPDATE,
        *_WEIGHT,
    ),
    "loss_spike": (_LOSS_NEARBY,),
    "divergence": (_LOSS,),
    "stall": (_timings("total"),),
    "memory_growth": (_if_said("Memory grows", _timings("memory")), _MEMORY),
    "out_of_memory": (_MEMORY,),
    "overfitting": (_metrics(_losses, _named(roles.validation_metric)),),
    "plateau": (_metrics(_measure, _RATE),),
    "straggler": (_timings(),),
    "data_bound": (_timings("data", "between", "total"),),
    "slowdown": (_together(_timings("total"), _timings()),),
    records.RECOVERY: (_metrics(_losses, lambda _: [records.RATE_FACTOR], is_near=True),),
}
