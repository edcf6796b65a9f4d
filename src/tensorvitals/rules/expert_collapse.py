"""Detects a router that has stopped using most of its experts."""

import dataclasses
import math
from collections import defaultdict, deque
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tensorvitals.core.findings import Finding
from tensorvitals.core.module_names import is_within, owner
from tensorvitals.core.records import EXPERT_LOAD, ROUTER_ENTROPY, Fact, SeriesKey
from tensorvitals.core.utils.formatting import first_few, module_label
from tensorvitals.rules.engine.block import Block, Floats, StatsGrid
from tensorvitals.rules.engine.cross_rank import (
    CrossRankBlock,
    CrossRankRule,
    RankGrid,
    first_indices,
)
from tensorvitals.rules.engine.layer_rule import also_affected
from tensorvitals.rules.engine.rule import EarlyRule, ignores_losses

_MIN_EVEN_TOKENS = 24  # that an expert would get in each half of the window, under an even load
_MAX_SAMPLES = 256
_NEARLY_ALL = 0.9
_MIN_DECLINE = 0.25  # of the experts that a token leaves out
_RISING_ENTROPY = 0.03  # of the largest possible
_SAME_EPISODE = 200  # steps


class _Sample(NamedTuple):
    """One router in one step."""

    step: int
    tokens: Floats  # of each expert
    even: float  # what each would get under an even load, if padding were left out
    seen: float  # how many tokens the router scored
    entropy: float


class _Grids(NamedTuple):
    """One signal's series, and its sums by step and series over all ranks."""

    series: list[SeriesKey]
    size: Floats
    total: Floats
    zeros: Floats


@dataclasses.dataclass
class _Router:
    """The recent samples of one router, and what has been reported of it."""

    samples: deque[_Sample] = dataclasses.field(default_factory=deque)
    fewest_idle: float = math.inf
    since: int | None = None  # the first of the samples in a row that look collapsed
    is_reported: bool = False
    finding: Finding | None = None


class ExpertCollapse(EarlyRule, CrossRankRule):
    """Reports a mixture of experts in which most experts get almost no tokens.

    With several ranks it judges the tokens of all. It waits while the router's entropy is rising,
    as under a balancing loss that is taking effect, and an alarm becomes a note if the load spreads
    again. A router that is frozen, or was as skewed from the start, gets a note, unless it is
    trained and gives every token the same experts.

    Args:
        steps: The number of steps for which the condition must hold.
        load_share: An expert is idle below this fraction of an even load. Tokens that get no
            gradient, such as padding, do not count towards the even load.
        idle_share: The fraction that must be idle, of the experts that one token leaves out.
    """

    kind = "expert_collapse"
    steps: int = 96
    load_share: float = 0.1
    idle_share: float = 0.7
    _signal = EXPERT_LOAD

    def prepare(self) -> None:
        self._routers: defaultdict[str, _Router] = defaultdict(_Router)
        self._is_trained: dict[str, bool] = {}  # by parameter
        self._is_distributed = False
        self._last_alarm = -math.inf
        self._has_note = False

    @ignores_losses
    def notice(self, fact: Fact) -> list[Finding]:
        self._is_distributed |= fact.kind == "placement"
        if fact.kind == "parameters":
            for name, _, _, trainable, group, *_ in fact.data["parameters"]:
                is_held = group is not None or not fact.data["optimizers"]
                self._is_trained[name] = trainable and is_held
        return []

    def check(self, block: Block) -> Iterator[Finding]:
        if not self._is_distributed:
            signals = EXPERT_LOAD, ROUTER_ENTROPY, "output_grad"
            grids = [_of_one_rank(block.stats(signal)) for signal in signals]
            yield from self._judge(block.steps.tolist(), *grids)

    def compare(self, window: CrossRankBlock) -> Iterator[Finding]:
        for fact in (fact for facts in window.facts.values() for fact in facts):
            self.notice(fact)
        # The ranks of one tensor-parallel group route the same tokens.
        ranks = np.unique(first_indices([(p.batch, p.stage) for p in window.placements]))
        signals = EXPERT_LOAD, ROUTER_ENTROPY, "mixture_grad"
        grids = [_of_ranks(window.signals[signal], ranks) for signal in signals]
        for finding in self._judge(window.steps, *grids):
            if self.covers(finding.where):
                message = f"{finding.message}\nThe tokens of all ranks were counted."
                yield dataclasses.replace(finding, message=message, names_rank=True)

    def _judge(
        self, steps: list[int], load: _Grids, entropy: _Grids, gradient: _Grids
    ) -> Iterator[Finding]:
        found = []
        for name, sample in _samples(steps, load, entropy, gradient):
            router = self._routers[name]
            if self.covers(owner(name)) and (finding := self._add(name, router, sample)):
                found.append((sample.step, finding, router))
        alarms = sorted((one for one in found if one[1].is_alarm), key=lambda one: one[0])
        yield from (finding for _, finding, _ in found if not finding.is_alarm)
        # The layers of a model usually collapse together, for one reason.
        for step, finding, router in alarms:
            if step - self._last_alarm >= _SAME_EPISODE:
                self._last_alarm = step
                others = also_affected((one[1].where for one in alarms), finding.where)
                router.finding = dataclasses.replace(
                    finding, message=f"{finding.message} {others}".strip()
                )
                yield router.finding

    def _add(self, name: str, router: _Router, sample: _Sample) -> Finding | None:
        samples = router.samples
        if samples and len(samples[-1].tokens) != len(sample.tokens):
            samples.clear()
        samples.append(sample)
        experts = len(sample.tokens)
        spare = experts - sample.tokens.sum() / sample.seen
        idle_now = int((sample.tokens < self.load_share * sample.even).sum())
        if idle_now < max(self.idle_share * spare, 1) and sample.even:
            router.since = None
        elif router.since is None:
            router.since = sample.step
        if len(samples) == 1:
            router.fewest_idle = idle_now
        if (halves := self._halves(samples)) is None:
            return None
        early, late = halves
        is_idle = [half.tokens < self.load_share * half.even for half in halves]
        router.fewest_idle = min(router.fewest_idle, int(is_idle[0].sum()))
        idle = np.flatnonzero(is_idle[0] & is_idle[1])
        if router.finding and is_idle[1].sum() < self.idle_share * spare / 2:
            finding = router.finding
            router.finding = None
            router.is_reported = False
            message = f"{finding.message}\nThe load had spread again by step {sample.step}."
            return dataclasses.replace(finding, severity="note", message=message)
        is_improving = late.entropy - early.entropy > _RISING_ENTROPY * math.log(experts)
        if router.is_reported or is_improving or len(idle) < max(self.idle_share * spare, 1):
            return None
        own = [is_so for weight, is_so in self._is_trained.items() if is_within(weight, name)]
        is_trained = any(own) or not own  # flattened weights have other names
        has_declined = len(idle) - router.fewest_idle >= max(_MIN_DECLINE * spare, 1)
        is_fault = is_trained and (has_declined or len(idle) >= _NEARLY_ALL * spare)
        if self._has_note and not is_fault:
            return None
        self._has_note |= not is_fault
        router.is_reported = is_fault
        since = samples[0].step if router.since is None else router.since
        return self._describe(name, min(since, samples[0].step), late, idle, is_fault, is_trained)

    def _halves(self, samples: deque[_Sample]) -> tuple[_Sample, _Sample] | None:
        """Sum the two halves of the shortest window with enough steps and tokens. Drop the rest."""
        latest = samples[-1].step
        total = 0.0
        for length, sample in enumerate(reversed(samples), 1):
            total += sample.even
            if latest - sample.step >= self.steps and total >= 2 * _MIN_EVEN_TOKENS:
                while len(samples) > length:
                    samples.popleft()
                window = list(samples)
                return _sum(window[: length // 2]), _sum(window[length // 2 :])
        if len(samples) > _MAX_SAMPLES:
            samples.popleft()
        return None

    def _describe(
        self,
        router: str,
        since: int,
        late: _Sample,
        idle: NDArray[np.intp],
        is_fault: bool,
        is_trained: bool,
    ) -> Finding:
        load = late.tokens / late.seen
        busy = [int(at) for at in np.argsort(-load, kind="stable") if at not in idle]
        shares = [f"{expert} ({load[expert]:.0%})" for expert in busy]
        where = owner(router)
        lines = [
            f"{len(idle)} of the {len(load)} experts of {module_label(where)} get almost no "
            f"tokens, from step {since}",
            f"Up to step {late.step}, {module_label(router)} sent the tokens to "
            f"expert{'s' * (len(busy) > 1)} {first_few(shares, 4)}. Idle: "
            f"{first_few(list(map(str, idle)), 8)}, with at most {load[idle].max():.1%} each.",
        ]
        if not is_fault:
            state = "was as skewed from the start" if is_trained else "is not trained"
            lines.append(f"The router {state}, as a pretrained one may be on narrow data.")
        return self.finding(
            severity="warning" if is_fault else "note",
            step=since,
            where=where,
            cause=None if is_fault else "steady",
            message="\n".join(lines),
            advice="add a load-balancing loss, or raise its weight (in transformers, "
            "output_router_logits=True and router_aux_loss_coef). A lower learning rate for the "
            "router also helps.",
        )


def _sum(samples: list[_Sample]) -> _Sample:
    return _Sample(
        samples[-1].step,
        np.sum([sample.tokens for sample in samples], 0),
        sum(sample.even for sample in samples),
        sum(sample.seen for sample in samples),
        sum(sample.entropy for sample in samples) / len(samples),
    )


def _of_one_rank(grid: StatsGrid) -> _Grids:
    return _Grids(grid.series, *np.nan_to_num([grid.count, grid.count * grid.mean, grid.zeros]))


def _of_ranks(grid: RankGrid, ranks: NDArray[np.intp]) -> _Grids:
    sums = np.nan_to_num([grid["count"], grid["count"] * grid["mean"], grid["zeros"]])
    return _Grids(grid.series, *sums[..., ranks].sum(-1))


def _samples(
    steps: list[int], load: _Grids, entropy: _Grids, gradient: _Grids
) -> Iterator[tuple[str, _Sample]]:
    """Yield each router's samples in step order."""
    columns = _columns(load)
    entropy_columns = _columns(entropy)
    gradient_columns = _columns(gradient)
    for name, own in columns.items():
        own.sort(key=lambda column: load.series[column].slot)
        for row in np.flatnonzero(load.size[:, own[0]]).tolist():
            tokens = load.total[row, own]
            real = 1.0
            # Padding gets no gradient, and all of it may go to one expert.
            outputs = gradient_columns.get(owner(name), [])
            widest = max(outputs, key=gradient.size[row].__getitem__, default=None)
            if widest is not None and gradient.size[row, widest]:
                real = 1 - gradient.zeros[row, widest] / gradient.size[row, widest]
            at = entropy_columns.get(name, [])
            count = entropy.size[row, at].sum()
            mean = entropy.total[row, at].sum() / count if count else math.nan
            seen = load.size[row, own[0]]
            yield name, _Sample(steps[row], tokens, real * tokens.mean(), seen, mean)


def _columns(grids: _Grids) -> dict[str, list[int]]:
    columns: dict[str, list[int]] = {}
    for column, series in enumerate(grids.series):
        columns.setdefault(series.name, []).append(column)
    return columns
