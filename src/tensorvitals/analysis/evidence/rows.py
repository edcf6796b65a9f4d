"""Reads the statistics and the model's facts that were recorded around a finding."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tensorvitals.analysis.evidence.result import Series
from tensorvitals.analysis.selection import LabelFilter, where_label
from tensorvitals.core import records
from tensorvitals.core.findings import Finding
from tensorvitals.core.utils.formatting import module_label
from tensorvitals.rules.engine.model_info import ModelInfo
from tensorvitals.store import RunSource
from tensorvitals.store.format import schemas
from tensorvitals.store.format.schemas import Column
from tensorvitals.store.read.step_set import StepSet

# How much is shown before and after a finding: of a sudden fault, and of a slow one.
NEAR = (60, 20)
FAR = (2000, 2000)
_STATISTIC_LABELS = {"zeros": "fraction of zeros"}

Rows = dict[str, Column]


def steps_around(finding: Finding, window: tuple[int, int]) -> StepSet:
    return StepSet.between(max(finding.step - window[0], 0), finding.step + window[1])


def read_rows(
    reader: RunSource,
    finding: Finding,
    signals: Sequence[str],
    window: tuple[int, int],
    is_wanted: Callable[[str], bool],
) -> Rows:
    """Return the training rows of the finding's rank, in a window of steps around it."""
    is_training = LabelFilter(None, mode="train").keep
    rows = reader.rows(
        "stats",
        steps_around(finding, window),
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


def read_rows_within(
    reader: RunSource, finding: Finding, signals: Sequence[str], window: tuple[int, int]
) -> Rows:
    """Return the rows of the finding's layer and its parts. For "", the model's own."""

    def is_inside(name: str) -> bool:
        return name == finding.where or name.startswith(f"{finding.where}.")

    return read_rows(reader, finding, signals, window, is_inside)


def read_model(reader: RunSource, finding: Finding, steps_later: int = 0) -> ModelInfo:
    """Return the model as it was known at the finding's step, or that many steps later."""
    model = ModelInfo()
    for fact in reader.events("fact", [finding.rank]):
        if fact["step"] <= finding.step + steps_later:
            model.update(records.Fact(fact["kind"], fact["step"], fact["data"]))
    return model


def take(rows: Rows, chosen: Column) -> Rows:
    return {name: column[chosen] for name, column in rows.items()}


def values_of(rows: Rows, statistic: str) -> Column:
    """Return a statistic, with NaN or Inf where the tensor had any. "zeros" is a fraction."""
    values = rows[statistic] / (np.maximum(rows["count"], 1) if statistic == "zeros" else 1)
    return np.where(rows["nans"] > 0, np.nan, np.where(rows["infs"] > 0, np.inf, values))


def statistic_series(rows: Rows, statistic: str, has_slots: bool) -> Series:
    """Return a statistic of the rows of one series."""
    signal = rows["signal"][0]
    tensor = f"{module_label(rows['name'][0])} {signal}" + f" {rows['slot'][0]}" * has_slots
    label = f"{tensor}: {_STATISTIC_LABELS.get(statistic, statistic)}"
    return Series(
        label, "stats", rows["step"], values_of(rows, statistic), signal, is_of_layer=True
    )


def by_step(steps: Column, values: Column, pick: Callable[[Column], Any]) -> tuple[Column, Column]:
    """Return each step, and its values reduced by `pick`. The steps must be in order."""
    unique, starts = np.unique(steps, return_index=True)
    return unique, np.array([pick(part) for part in np.split(values, starts)[1:]], float)
