"""The evidence for a finding, and the limits on its size."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from tensorvitals.analysis.downsampling import extremes
from tensorvitals.core.findings import Finding
from tensorvitals.store import RunSource
from tensorvitals.store.format.schemas import Column

MAX_SERIES = 3
_BUCKETS = 150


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


# Returns None if the run has nothing of its sort for the finding.
Source = Callable[[RunSource, Finding], Evidence | None]


def thinned(series: Iterable[Series]) -> Evidence | None:
    """Return the first few series that have values, each reduced to its extremes, or None."""
    thinned = [
        replace(one, steps=one.steps[at], values=one.values[at])
        for one in series
        if len(at := extremes(one.steps, one.values, _BUCKETS))
    ]
    return Evidence(thinned[:MAX_SERIES]) if thinned else None
