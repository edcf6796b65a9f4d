"""Sources that derive a series from the statistics, as a rule does with its default settings."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from tensorvitals.analysis.evidence.result import Evidence, Series, thinned
from tensorvitals.analysis.evidence.rows import (
    FAR,
    NEAR,
    Rows,
    by_step,
    read_model,
    read_rows,
    statistic_series,
    take,
    values_of,
)
from tensorvitals.core import records
from tensorvitals.core.findings import Finding
from tensorvitals.core.module_names import owner
from tensorvitals.core.utils.formatting import module_label
from tensorvitals.rules.engine import layer_predicates
from tensorvitals.rules.engine.block import Trait
from tensorvitals.rules.engine.layer_rule import StreakCounter
from tensorvitals.rules.engine.model_info import ModelInfo
from tensorvitals.rules.expert_collapse import ExpertCollapse
from tensorvitals.rules.growth import SMALL_WEIGHT, UpdateSize
from tensorvitals.rules.saturated import mean_slopes, role_of
from tensorvitals.rules.underflow import Underflow, eps_of_matrix
from tensorvitals.store import RunSource
from tensorvitals.store.format.schemas import Column

# A finding has the step at which a streak began. This window also holds the streak's end.
_WITH_STREAK = (NEAR[0], 200)


def update_ratio(reader: RunSource, finding: Finding) -> Evidence | None:
    """Show a weight's updates over its earlier size, and then that weight.

    For a finding about the whole model, it is the matrix with the largest ratio.
    """
    is_matrix = _selector(read_model(reader, finding), layer_predicates.is_matrix, "update")
    is_wanted = finding.where.__eq__ if finding.where else is_matrix
    rows = read_rows(reader, finding, ["update", "weight"], _WITH_STREAK, is_wanted)
    updates, weights = (_by_name(take(rows, rows["signal"] == one)) for one in ("update", "weight"))
    ratios = {
        name: _ratio_to_earlier_size(update, weights[name], finding.step)
        for name, update in updates.items()
        if name in weights
    }
    if not ratios:
        return None
    excesses = {name: _excess(ratio, finding.step) for name, ratio in ratios.items()}
    worst = max(excesses, key=excesses.__getitem__)
    last = excesses[worst].step + NEAR[1]
    shown = ratios[worst], statistic_series(weights[worst], "rms", has_slots=False)
    return thinned(_until(one, last) for one in shown)


def _ratio_to_earlier_size(update: Rows, weight: Rows, step: int) -> Series:
    is_earlier = weight["step"] <= max(step, weight["step"][0])
    size = np.fmax(np.fmin.reduce(weight["rms"][is_earlier]), SMALL_WEIGHT)
    label = f"{update['name'][0]}: update ÷ the weight's earlier rms ({size:.3g})"
    return Series(label, "stats", update["step"], values_of(update, "rms") / size, "update")


class _Excess(NamedTuple):
    """How far a weight's updates passed the limit. The greatest is the one that the rule names."""

    is_lasting: bool
    ratio: float
    step: int


def _excess(ratio: Series, since: int) -> _Excess:
    """Return the ratio that ends its first streak over the limit, or else its peak."""
    values = np.where((ratio.steps >= since) & ~np.isnan(ratio.values), ratio.values, 0)
    streaks = StreakCounter(UpdateSize.steps)
    hits = streaks.update_one(ratio.steps, values > UpdateSize.ratio, ratio.steps >= since)
    row = hits.rows[0] if hits else values.argmax()
    return _Excess(hits is not None, values[row], max(ratio.steps[row], since))


def least_gradient(reader: RunSource, finding: Finding) -> Evidence | None:
    """Show the gradient that is furthest below the optimizer's eps, of the whole model."""
    if finding.where:
        return None
    model = read_model(reader, finding)
    eps = {
        name: eps_of_matrix(model, records.SeriesKey(name, "weight_grad", 0, "train"))
        for name in model.parameters
    }
    rows = read_rows(reader, finding, ["weight_grad"], NEAR, lambda name: eps.get(name, 0) > 0)
    judged = take(rows, (rows["step"] >= finding.step) & (rows["rms"] > 0))
    if not len(judged["step"]):
        return None
    streak = np.unique(judged["step"])[: Underflow.steps]
    last = take(judged, judged["step"] == streak[-1])
    sizes = last["rms"] / np.sqrt(1 - values_of(last, "zeros"))
    name = last["name"][np.argsort(sizes / [eps[name] for name in last["name"]])[0]]
    return thinned([statistic_series(take(rows, rows["name"] == name), "rms", has_slots=False)])


def total_gradient(reader: RunSource, finding: Finding) -> Evidence | None:
    """Show the norm of all trained weights' gradients."""
    rows = _gradients(reader, finding, layer_predicates.is_trained)
    steps, norms = by_step(rows["step"], rows["norm"], np.linalg.norm)
    label = "gradient norm of all weights, before any clipping"
    return thinned([Series(label, "stats", steps, norms, "weight_grad")])


def gradient_ratio(reader: RunSource, finding: Finding) -> Evidence | None:
    """Show the layer's least gradient norm, as a fraction of the model's largest."""
    rows = _gradients(reader, finding, layer_predicates.is_matrix)
    rows = take(rows, rows["norm"] > 0)
    steps, largest = by_step(rows["step"], rows["norm"], np.max)
    is_own = [finding.where in (name, owner(name)) for name in rows["name"]]
    own = take(rows, np.array(is_own, bool))
    own_steps, norms = by_step(own["step"], own["norm"], np.min)
    ratios = norms / largest[np.searchsorted(steps, own_steps)]
    label = f"{module_label(finding.where)}: gradient norm ÷ the largest layer's"
    return thinned([Series(label, "stats", own_steps, ratios, "weight_grad", is_of_layer=True)])


def _gradients(reader: RunSource, finding: Finding, is_judged: Trait) -> Rows:
    """Return the rows of the weights' gradients that a rule judges, each with its "norm"."""
    is_wanted = _selector(read_model(reader, finding), is_judged, "weight_grad")
    rows = read_rows(reader, finding, ["weight_grad"], NEAR, is_wanted)
    return rows | {"norm": values_of(rows, "rms") * np.sqrt(rows["count"])}


def slope(reader: RunSource, finding: Finding) -> Evidence | None:
    """Show the mean slope of the sigmoid or tanh that the layer ends in, or feeds."""
    output = records.SeriesKey(finding.where, "output", 0, "train")
    # What a layer feeds may be traced only after the streak began.
    roles = (role_of(read_model(reader, finding, later), output) for later in (0, _WITH_STREAK[1]))
    if not (role := next(filter(None, roles), "")):
        return None
    rows = read_rows(reader, finding, ["output"], NEAR, finding.where.__eq__)
    rows = take(rows, rows["slot"] == 0)
    slopes = np.maximum(mean_slopes(lambda one: values_of(rows, one), role), 0)
    function = role.removeprefix("feeds ")
    label = f"{module_label(finding.where)}: mean slope of the {function} ÷ its greatest"
    return thinned([Series(label, "stats", rows["step"], slopes, "output", is_of_layer=True)])


def expert_loads(reader: RunSource, finding: Finding) -> Evidence | None:
    """Show how many experts are idle, and the extremes of their loads."""

    def is_router(name: str) -> bool:
        return finding.where in (name, owner(name))

    def suspicion(name: str) -> tuple[bool, float]:
        own = take(rows, (rows["name"] == name) & (rows["step"] >= finding.step))
        _, idle = by_step(own["step"], own["mean"], _count_idle)
        return owner(name) == finding.where, float(np.nansum(idle))

    rows = read_rows(reader, finding, [records.EXPERT_LOAD], FAR, is_router)
    # The finding names the router's owner, which may have several.
    router = max(dict.fromkeys(rows["name"]), key=suspicion, default=None)
    rows = take(rows, rows["name"] == router)
    picks: dict[str, Callable[[Column], Any]] = {
        f"experts with under {ExpertCollapse.load_share:.0%} of an even load": _count_idle,
        "fraction of tokens that chose the busiest expert": np.max,
        "fraction of tokens that chose the idlest expert": np.min,
    }
    return thinned(
        Series(
            f"{module_label(finding.where)}: {label}",
            "stats",
            *by_step(rows["step"], rows["mean"], pick),
            records.EXPERT_LOAD,
            is_of_layer=True,
        )
        for label, pick in picks.items()
    )


def _count_idle(loads: Column) -> float:
    limit = ExpertCollapse.load_share * loads.mean()
    return np.nan if np.isnan(limit) else float((loads < limit).sum())


def _selector(model: ModelInfo, trait: Trait, signal: str) -> Callable[[str], bool]:
    return lambda name: bool(trait(model, records.SeriesKey(name, signal, 0, "train")))


def _by_name(rows: Rows) -> dict[str, Rows]:
    positions = defaultdict(list)
    for position, name in enumerate(rows["name"]):
        positions[name].append(position)
    return {name: take(rows, np.array(own)) for name, own in positions.items()}


def _until(series: Series, last: int) -> Series:
    is_shown = series.steps <= last
    return replace(series, steps=series.steps[is_shown], values=series.values[is_shown])
