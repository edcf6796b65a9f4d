"""Some steps of several ranks side by side, for the rules that compare ranks."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from tensorvitals.core.findings import Finding
from tensorvitals.core.records import Placement, SeriesKey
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
        """Return the columns that have those series' names, and empty ones where there is none."""
        own = {one.name: column for column, one in enumerate(self.series)}
        columns = np.array([own.get(one.name, -1) for one in series], np.intp)

        def pick(values: np.ndarray, fill: float) -> np.ndarray:
            return np.pad(values, [(0, 0), (0, 1), (0, 0)], constant_values=fill)[:, columns]

        statistics = {name: pick(values, np.nan) for name, values in self.statistics.items()}
        return RankGrid(series, pick(self.present, 0), pick(self.fingerprint, 0), statistics)


@dataclass(frozen=True)
class CrossRankBlock:
    """Windows come in order, but in a long run there may be steps between them."""

    steps: list[int]
    placements: list[Placement]  # one for each rank
    signals: Mapping[str, RankGrid]  # "input", those of parameters, and the model's "output_grad"
    is_end: bool  # of a run that is over
    timings: Mapping[int, NDArray[np.void]] = field(default_factory=dict)  # `TIMING`, by rank


class CrossRankRule(Rule):
    """Override `compare`. It runs on the run folder, so it needs no collective."""

    def compare(self, window: CrossRankBlock) -> Iterable[Finding]:
        raise NotImplementedError


def first_indices(keys: Sequence[Hashable]) -> list[int]:
    """Return, for each key, the position of the first that equals it."""
    seen: dict[Hashable, int] = {}
    return [seen.setdefault(key, position) for position, key in enumerate(keys)]
