"""The input and the base class of the rules that compare ranks."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from tensorvitals.core.findings import Finding
from tensorvitals.core.records import Fact, Placement, SeriesKey
from tensorvitals.rules.engine.block import Floats, Mask
from tensorvitals.rules.engine.rule import Rule


@dataclass(frozen=True)
class RankGrid:
    """One signal's statistics by step, series and rank. They are NaN or 0 where not `present`."""

    series: list[SeriesKey]
    present: Mask
    fingerprint: NDArray[np.uint64]
    statistics: Mapping[str, Floats]

    def __getitem__(self, statistic: str) -> Floats:
        return self.statistics[statistic]

    def aligned_to(self, series: list[SeriesKey]) -> "RankGrid":
        """Return the columns with the names of `series`. A missing name gives an empty column."""
        own = {one.name: column for column, one in enumerate(self.series)}
        columns = np.array([own.get(one.name, -1) for one in series], np.intp)

        def pick(values: np.ndarray, fill: float) -> np.ndarray:
            return np.pad(values, [(0, 0), (0, 1), (0, 0)], constant_values=fill)[:, columns]

        statistics = {name: pick(values, np.nan) for name, values in self.statistics.items()}
        return RankGrid(series, pick(self.present, 0), pick(self.fingerprint, 0), statistics)


@dataclass(frozen=True)
class CrossRankBlock:
    """The statistics of several ranks over a window of steps.

    Windows arrive in order, but in a long run some may be skipped.
    """

    steps: list[int]
    placements: list[Placement]  # one for each rank
    # "input", those of parameters and routers, the model's "output_grad", and under "mixture_grad"
    # that of each mixture of experts.
    signals: Mapping[str, RankGrid]
    is_end: bool  # whether this is the last window of a run that has ended
    timings: Mapping[int, NDArray[np.void]] = field(default_factory=dict)  # `TIMING`, by rank
    facts: Mapping[int, list[Fact]] = field(default_factory=dict)  # by rank


class CrossRankRule(Rule):
    """Base class for rules that compare ranks. They read the run folder, and use no collective."""

    def compare(self, window: CrossRankBlock) -> Iterable[Finding]:
        """Check the next window of steps."""
        raise NotImplementedError


def first_indices(keys: Sequence[Hashable]) -> list[int]:
    """Return, for each key, the index of the first key that equals it."""
    seen: dict[Hashable, int] = {}
    return [seen.setdefault(key, position) for position, key in enumerate(keys)]
