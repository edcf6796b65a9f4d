"""Detects one slow rank that keeps the others waiting."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tensorvitals.core.findings import Finding
from tensorvitals.core.records import STEP_PHASES, TIMING
from tensorvitals.core.utils.formatting import duration
from tensorvitals.rules.engine.block import Floats
from tensorvitals.rules.engine.cross_rank import CrossRankBlock, CrossRankRule
from tensorvitals.rules.speed import (
    BETWEEN_ADVICE,
    LOADER_ADVICE,
    PART_LABELS,
    PHASES,
    SPAN,
    SlowStreak,
)

_SLOW_DEVICE_ADVICE = (
    "balance the batches between ranks, by length or size; and see whether its device is "
    "throttled, or shared with another job."
)


def advice_for_straggler(part: str) -> str:
    advice = {"data": LOADER_ADVICE, "between": BETWEEN_ADVICE}.get(part)
    return f"on that rank, {advice}" if advice else _SLOW_DEVICE_ADVICE


class RankLag(NamedTuple):
    """How far the slowest of some ranks is behind the others."""

    at: int  # its index among them
    seconds: float  # per step
    step_seconds: float
    excess: Floats  # in each phase before the tail
    as_slow: list[int]  # the indices of all ranks that are at least half as far behind


def slowest_rank_lag(timings: NDArray[np.void]) -> RankLag | None:
    """Return the lag in timings by rank and step, or None unless the others wait for one rank."""
    parts = np.stack([timings[part] for part in STEP_PHASES], -1)
    work = np.median(parts[..., :-1].sum(-1), 1)
    by_pace = np.argsort(work)
    # Compare with the faster half, so that several slow ranks on a host do not hide one another.
    at = int(by_pace[-1])
    faster = by_pace[: len(by_pace) // 2]
    excess = parts[at] - np.median(parts[faster], 0)
    behind = excess[:, :-1].sum(-1)
    low, middle = np.quantile(behind, [0.25, 0.5]).tolist()
    if not 0 < middle <= 2 * low or -np.median(excess[:, -1]) < middle / 2:
        return None
    as_slow = np.flatnonzero(work >= work[at] - middle / 2).tolist()
    step_seconds = float(np.median(timings["total"][at]))
    return RankLag(at, middle, step_seconds, np.median(excess[:, :-1], 0), as_slow)


class Straggler(CrossRankRule):
    """Reports a rank whose gradients are ready late, so that the other ranks wait for it.

    All four thresholds must be reached. Pipeline stages are checked separately.

    Args:
        share: The minimum delay, as a fraction of the step.
        wait: The minimum delay per step, in seconds.
        steps: The minimum number of consecutive steps. They are checked in spans of 25.
        seconds: The minimum total delay over those steps.
    """

    kind = "straggler"
    share: float = 0.2
    wait: float = 0.01
    steps: int = 50
    seconds: float = 1.0

    def prepare(self) -> None:
        self._rest: dict[int, NDArray[np.void]] = {}
        self._streaks: dict[int | None, tuple[int, SlowStreak]] = {}  # by stage, with its rank
        self._reported: set[int | None] = set()

    def compare(self, window: CrossRankBlock) -> Iterator[Finding]:
        stages: dict[int | None, list[int]] = {}  # ranks by stage, since stages do different work
        for placement in window.placements:
            if len(window.timings.get(placement.rank, ())):
                stages.setdefault(placement.stage, []).append(placement.rank)
        for stage, ranks in stages.items():
            if len(ranks) > 1 and stage not in self._reported:
                yield from self._evaluate(stage, ranks, self._whole_spans(window, ranks))

    def _whole_spans(self, window: CrossRankBlock, ranks: list[int]) -> list[NDArray[np.void]]:
        """Return the complete spans. They start at multiples of `SPAN`, whatever the windows."""
        timings = [
            np.concatenate([self._rest.get(rank, np.empty(0, TIMING)), window.timings[rank]])
            for rank in ranks
        ]
        end = (max(own["step"][-1] for own in timings) + 1) // SPAN * SPAN
        self._rest |= {r: own[own["step"] >= end] for r, own in zip(ranks, timings, strict=True)}
        side_by_side = timings_of_common_steps([own[own["step"] < end] for own in timings])
        edges = np.flatnonzero(np.diff(side_by_side["step"][0] // SPAN)) + 1
        return [span for span in np.split(side_by_side, edges, 1) if span.shape[1] > SPAN // 2]

    def _evaluate(
        self, stage: int | None, ranks: list[int], spans: list[NDArray[np.void]]
    ) -> Iterator[Finding]:
        for span in spans:
            lag = slowest_rank_lag(span)
            if lag is None or lag.seconds < max(self.wait, self.share * lag.step_seconds):
                self._streaks.pop(stage, None)
                continue
            rank, streak = self._streaks.get(stage, (ranks[lag.at], SlowStreak()))
            # Ranks that are slow together take turns at being the slowest.
            if rank not in (ranks[at] for at in lag.as_slow):
                rank = ranks[lag.at]
                streak = SlowStreak()
            values = np.append(lag.excess, lag.step_seconds)
            streak.add(int(span["step"][0, 0]), lag.seconds, values, span.shape[1])
            self._streaks[stage] = rank, streak
            if streak.steps >= self.steps and streak.seconds >= self.seconds:
                self._reported.add(stage)
                yield self._describe(rank, streak)
                return

    def _describe(self, rank: int, streak: SlowStreak) -> Finding:
        *excess, step_seconds = streak.means().tolist()
        part = STEP_PHASES[int(np.argmax(excess))]
        return self.finding(
            step=streak.since,
            rank=rank,
            where="",
            phase=PHASES[part],
            message=f"The others wait for rank {rank}, which is slow in {PART_LABELS[part]}, from "
            f"step {streak.since}\nOver {streak.steps} steps of {duration(step_seconds)}, its "
            f"gradients were ready {duration(streak.seconds / streak.steps)} after those of "
            "the faster ranks.",
            advice=advice_for_straggler(part),
            names_rank=True,
        )


def timings_of_common_steps(timings: list[NDArray[np.void]]) -> NDArray[np.void]:
    """Return the timings of the steps that all these ranks have, by rank and step."""
    steps = timings[0]["step"]
    for own in timings[1:]:
        steps = np.intersect1d(steps, own["step"])
    return np.stack([own[np.searchsorted(own["step"], steps)] for own in timings])
