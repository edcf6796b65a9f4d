"""What a comparison of two runs returns."""

from dataclasses import dataclass, field
from typing import Any

METRIC = "metric"  # the `signal` of a difference in a logged number


@dataclass(frozen=True)
class Elements:
    """Two dumped tensors, value by value. `index` is where, in `call`, the largest gap is."""

    differing: int
    count: int
    largest: float
    index: tuple[int, ...]
    call: int
    a: float
    b: float


@dataclass(frozen=True, kw_only=True)
class Difference:
    """A tensor or a metric that differs, under its name in A.

    `rank` is None where ranks were merged, and `last_step` is past `step` where steps were.
    `gap` is the largest change of a statistic, relative to the size of the values. `evidence` is
    "elements", "statistics", "value" (of a metric), or "fingerprint" if only the bits show it.
    `a` and `b` hold each run's statistics, or the metric's value.
    """

    step: int
    last_step: int
    rank: int | None
    name: str
    signal: str
    slot: int = 0
    mode: str = "train"
    gap: float
    evidence: str
    a: dict[str, float]
    b: dict[str, float]
    dtypes: tuple[str, str] | None = None  # as dumped
    elements: Elements | None = None

    @property
    def label(self) -> str:
        return label(self.name, self.signal, self.slot, self.mode)


@dataclass(frozen=True, kw_only=True)
class GapPoint:
    """One step of one rank: how many tensors (or metrics) differ, and which does most."""

    step: int
    rank: int | None
    differing: int
    compared: int
    median: float
    largest: float
    where: str


@dataclass(frozen=True)
class Setting:
    """Something that the runs were started with. A value is None where a run has none."""

    name: str
    a: Any
    b: Any


@dataclass
class Compared:
    """How much was compared. A tensor counts once for each step and rank."""

    tensors: int = 0
    by_statistics: int = 0  # of those, the ones whose fingerprints could not be used
    by_elements: int = 0
    metric_values: int = 0
    first_step: int | None = None
    last_step: int | None = None

    def extend(self, first: int, last: int) -> None:
        self.first_step = first if self.first_step is None else min(first, self.first_step)
        self.last_step = last if self.last_step is None else max(last, self.last_step)


@dataclass(frozen=True, kw_only=True, repr=False)
class Diff:
    """Where two runs part, and why. docs/diff.md describes the fields.

    `first` is None also where nothing could be compared; `verdict` tells the two apart.
    """

    a: str
    b: str
    rtol: float | None
    atol: float | None
    verdict: str
    summary: str
    first: Difference | None
    first_in_values: Difference | None = None
    cause: str | None = None
    explanation: list[str] = field(default_factory=list)
    growth: list[GapPoint]
    metrics: list[Difference]
    settings: list[Setting]
    renamed: dict[str, str]
    only_in_a: list[str]
    only_in_b: list[str]
    compared: Compared
    limits: list[str]

    def __repr__(self) -> str:
        return f"<Diff: {self.summary}>"

    def __str__(self) -> str:
        return "\n".join([self.summary, *self.explanation, *self.limits])


def label(name: str, signal: str, slot: int = 0, mode: str = "train") -> str:
    if signal == METRIC:
        return name
    words = [name or "(model)", f"{signal}:{slot}" if slot else signal]
    return " ".join(words if mode == "train" else [*words, f"({mode})"])


def span(first: int, last: int) -> str:
    return f"step {first}" if first == last else f"steps {first}–{last}"
