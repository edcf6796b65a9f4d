"""Finds the parts of a model that the loss does not use, such as BERT's pooler."""

from collections.abc import Collection

import numpy as np

from tensorvitals.analysis.selection import where_label
from tensorvitals.core.module_names import lineage
from tensorvitals.store import RunSource
from tensorvitals.store.format import schemas
from tensorvitals.store.read.step_set import StepSet

_SIGNALS = "weight", "weight_grad"
_STEPS = 8


def unused_layers(reader: RunSource, layers: Collection[str]) -> set[str]:
    """Return the layers whose nearest weights had no gradient in the run's last steps."""
    ranks = reader.ranks()[:1]
    if not layers or (last := reader.last_step(ranks)) is None:
        return set()
    steps = StepSet.between(max(last - _STEPS, 0), last)
    rows = reader.rows(
        "stats", steps, ranks, lambda rows: where_label(rows["signal"], _SIGNALS.__contains__)
    )
    series = schemas.series_at(rows, np.unique(schemas.series_keys(rows), return_index=True)[1])
    with_weights, trained = (
        {module for one in series if one.signal == signal for module in lineage(one.name)}
        for signal in _SIGNALS
    )
    unused = with_weights - trained if trained else set()
    return {
        layer
        for layer in layers
        if next((module for module in lineage(layer) if module in with_weights), None) in unused
    }
