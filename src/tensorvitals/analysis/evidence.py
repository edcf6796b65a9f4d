"""Selects the recorded series that best illustrates a finding."""

from dataclasses import dataclass

import numpy as np

from tensorvitals.analysis.selection import LabelFilter, where_label
from tensorvitals.core.findings import Finding
from tensorvitals.store import RunSource
from tensorvitals.store.format import schemas
from tensorvitals.store.format.schemas import Column
from tensorvitals.store.read.step_set import StepSet

_STEPS_BEFORE = 60
_STEPS_AFTER = 20
_SIGNAL_BY_PHASE = {"input": "input", "backward": "output_grad", "optimizer": "update"}
_SERIES_BY_KIND = {
    "attention_logits": ("attention_max_logit", "max"),
    "dead_units": ("output", "zeros"),
    "embedding_collapse": ("embedding_rank", "mean"),
    "expert_collapse": ("router_entropy", "mean"),
    "exploding_gradient": ("weight_grad", "rms"),
    "input_scale": ("input", "rms"),
    "no_gradient": ("weight_grad", "rms"),
    "not_optimized": ("weight", "rms"),
    "not_updating": ("update", "rms"),
    "repeated_batch": ("input", "mean"),
    "replica_drift": ("weight", "rms"),
    "saturated": ("output", "abs_mean"),
    "state_not_loaded": ("weight", "rms"),
    "stale_gradient": ("weight_grad", "rms"),
    "underflow": ("weight_grad", "rms"),
    "update_size": ("update", "rms"),
    "vanishing_gradient": ("weight_grad", "rms"),
}
# These findings concern the loss or the job. They have a tensor only if they name a layer.
_KINDS_WITHOUT_TENSOR = (
    "loss_spike",
    "divergence",
    "overfitting",
    "plateau",
    "reward_collapse",
    "entropy_collapse",
    "kl_runaway",
    "zero_advantage",
    "stall",
    "loss_misuse",
    "gradient_misscaled",
    "wrong_mode",
    "bad_schedule",
    "repeated_samples",
    "state_not_loaded",
)


@dataclass(frozen=True)
class Evidence:
    """One statistic of one tensor over time. It is NaN or Inf at steps where the tensor was."""

    name: str
    signal: str
    statistic: str  # "zeros" is the fraction of zeros
    steps: Column
    values: Column


def evidence_for(reader: RunSource, finding: Finding) -> Evidence | None:
    """Return the series around the finding's step, for its layer or the first tensor inside it."""
    where = finding.where
    if not where and finding.kind in _KINDS_WITHOUT_TENSOR:
        return None
    steps = StepSet.between(max(finding.step - _STEPS_BEFORE, 0), finding.step + _STEPS_AFTER)
    is_training = LabelFilter(None, mode="train").keep

    def is_inside(name: str) -> bool:
        return name == where or name.startswith(f"{where}.")

    rows = reader.rows(
        "stats",
        steps,
        [finding.rank],
        lambda rows: is_training(rows) & where_label(rows["name"], is_inside),
    )
    if not rows.num_rows:
        return None
    column = {name: schemas.to_numpy(rows[name]) for name in rows.schema.names}
    signal, statistic = _SERIES_BY_KIND.get(finding.kind) or (
        _SIGNAL_BY_PHASE.get(finding.phase or ""),
        "rms",
    )
    is_bad = (column["nans"] + column["infs"] > 0) & (column["last_step"] >= finding.step)
    preferences = [
        where_label(rows["name"], where.__eq__),
        where_label(rows["signal"], (finding.signal or signal or "output").__eq__),
        is_bad & (column["step"] <= finding.step) & (finding.kind == "nonfinite"),
    ]
    if finding.kind == "attention_logits":
        preferences.append(column["slot"] == finding.slot)
    best = np.lexsort([~preference for preference in preferences])[:1]
    (series,) = schemas.series_at(rows, best)
    values = column[statistic] / (np.maximum(column["count"], 1) if statistic == "zeros" else 1)
    values = np.where(column["nans"] > 0, np.nan, np.where(column["infs"] > 0, np.inf, values))
    keys = schemas.series_keys(rows)
    chosen = keys == keys[best]
    return Evidence(series.name, series.signal, statistic, column["step"][chosen], values[chosen])
