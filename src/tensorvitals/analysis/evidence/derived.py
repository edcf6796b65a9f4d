"""Sources that derive a series from the statistics, to show the quantity that a rule judged."""

from collections.abc import Callable
from typing import Any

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
from tensorvitals.rules.engine.model_info import ModelInfo
from tensorvitals.rules.expert_collapse import ExpertCollapse
from tensorvitals.rules.growth import SMALL_WEIGHT
from tensorvitals.rules.saturated import mean_slopes, role_of
from tensorvitals.store import RunSource
from tensorvitals.store.format.schemas import Column

_STREAK_STEPS = 200  # a finding has the step at which a streak began, and this reaches its end


def update_ratio(reader: RunSource, finding: Finding) -> Evidence | None:
    """Show the quoted weight's updates over its earlier size, and then that weight."""
    rows = _rows_of_weight(reader, finding, ["update", "weight"])
    update, weight = (take(rows, rows["signal"] == one) for one in ("update", "weight"))
    if not len(update["step"]) or not len(weight["step"]):
        return None
    is_earlier = weight["step"] <= max(finding.step, weight["step"][0])
    size = np.fmax(np.fmin.reduce(weight["rms"][is_earlier]), SMALL_WEIGHT)
    label = f"{update['name'][0]}: update ÷ the weight's earlier rms ({size:.3g})"
    ratio = Series(label, "stats", update["step"], values_of(update, "rms") / size, "update")
    return thinned([ratio, statistic_series(weight, "rms", has_slots=False)])


def quoted_gradient(reader: RunSource, finding: Finding) -> Evidence | None:
    """Show the gradient of the weight that the message quotes."""
    rows = _rows_of_weight(reader, finding, ["weight_grad"])
    return thinned([statistic_series(rows, "rms", has_slots=False)]) if len(rows["step"]) else None


def _rows_of_weight(reader: RunSource, finding: Finding, signals: list[str]) -> Rows:
    """Return the quoted weight's rows, up to a little after the quoted step.

    A finding that an earlier release stored has neither, so its own place and step stand in.
    """
    name = finding.weight or finding.where
    later = (finding.weight_step or finding.step) - finding.step
    return read_rows(reader, finding, signals, (NEAR[0], later + NEAR[1]), name.__eq__)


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
    roles = (role_of(read_model(reader, finding, later), output) for later in (0, _STREAK_STEPS))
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
