"""The result types of `diff`."""

from dataclasses import dataclass, field
from typing import Any

METRIC = "metric"  # the `signal` of a difference in a logged number


@dataclass(frozen=True)
class Elements:
    """An element-by-element comparison of two dumped tensors.

    Attributes:
        differing: The number of elements that differ.
        count: The number of elements compared.
        largest: The largest absolute gap.
        index: The index of that gap.
        call: The call of the module in which that gap occurs.
        a: The value there in run A.
        b: The value there in run B.
    """

    differing: int
    count: int
    largest: float
    index: tuple[int, ...]
    call: int
    a: float
    b: float


@dataclass(frozen=True, kw_only=True)
class Difference:
    """A tensor or a metric that differs between two runs.

    Attributes:
        step: The step of the difference.
        last_step: Equal to `step`, unless old steps were merged.
        rank: The rank, or None if the world sizes differ and the ranks were merged.
        name: The name in run A.
        signal: The tensor's signal, or `"metric"`.
        slot: The position among the module's inputs or outputs.
        mode: `"train"` or `"eval"`.
        gap: The largest change of a statistic, relative to the size of the values.
        evidence: `"elements"`, `"statistics"`, `"value"` for a metric, or `"fingerprint"` if only
            the bits show the difference.
        a: Run A's statistics, or the metric's `value`.
        b: The same for run B.
        dtypes: The dtypes in A and B, if both dumped the tensor.
        elements: The comparison of the dumped values, if they differ.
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
    dtypes: tuple[str, str] | None = None
    elements: Elements | None = None

    @property
    def label(self) -> str:
        """The name and signal as one string, such as `blocks.0 output`."""
        return label(self.name, self.signal, self.slot, self.mode)


@dataclass(frozen=True, kw_only=True)
class GapPoint:
    """How far apart the runs are at one step of one rank.

    Attributes:
        step: The step.
        rank: The rank, or None if the ranks were merged.
        differing: The number of tensors, or metrics, that differ.
        compared: The number that were compared.
        median: The median relative gap.
        largest: The largest relative gap.
        where: The tensor or metric with the largest gap, or `""` if none differs.
    """

    step: int
    rank: int | None
    differing: int
    compared: int
    median: float
    largest: float
    where: str


@dataclass(frozen=True)
class Setting:
    """A setting that differs between the runs.

    Attributes:
        name: A dotted path, such as `config.lr`.
        a: The value in run A, or None if it has none.
        b: The same for run B.
    """

    name: str
    a: Any
    b: Any


@dataclass
class Compared:
    """How much of the two runs was compared.

    Attributes:
        tensors: The number of tensors, counted once per step and rank.
        by_statistics: Those whose fingerprints could not be used.
        by_elements: Those whose dumped values were compared.
        metric_values: The number of metric values that count towards the verdict.
        first_step: The first step compared, or None.
        last_step: The last step compared, or None.
    """

    tensors: int = 0
    by_statistics: int = 0
    by_elements: int = 0
    metric_values: int = 0
    first_step: int | None = None
    last_step: int | None = None

    def extend(self, first: int, last: int) -> None:
        self.first_step = first if self.first_step is None else min(first, self.first_step)
        self.last_step = last if self.last_step is None else max(last, self.last_step)


@dataclass(frozen=True, kw_only=True, repr=False)
class Diff:
    """Where two runs diverge, and why. `str()` gives the summary, explanation and limits.

    Attributes:
        a: The path of run A.
        b: The path of run B.
        rtol: The relative tolerance, if one was given.
        atol: The absolute tolerance, if one was given.
        verdict: `identical`; `close` (within the tolerance, or compared partly by statistics);
            `different`; or `incomparable`.
        summary: The verdict as one sentence.
        first: The first difference. It is None if the runs agree, and also if they are
            incomparable.
        first_in_values: The first tensor whose statistics or dumped values differ, and not only its
            fingerprint.
        cause: Where the divergence began: `weights`, `data`, `forward`, `backward`, `optimizer` or
            `unknown`. None if there is no difference.
        explanation: The cause, in sentences.
        growth: The gap at up to four steps per doubling of the time since the divergence, and at
            the last step.
        metrics: The first difference of each metric.
        settings: What differs in config, optimizer, weights' dtypes, world size, command, commit,
            versions and `watch` options.
        renamed: The names in A that were matched to other names in B.
        only_in_a: The tensors and metrics that only A has.
        only_in_b: The tensors and metrics that only B has.
        compared: How much was compared.
        limits: What could not be compared, in sentences.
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
