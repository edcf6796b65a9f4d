"""Detects memory use that rises from step to step and does not level off."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tensorvitals.core.findings import Finding
from tensorvitals.core.records import Fact
from tensorvitals.core.utils.formatting import duration, size
from tensorvitals.rules.engine.block import Block
from tensorvitals.rules.engine.rule import Rule
from tensorvitals.rules.memory_messages import KEPT_GRAPHS_ADVICE, MemoryLimit, tightest_limit

# Values of a finding's `cause`: which memory grows.
HOST_MEMORY = "host_memory"
DEVICE_MEMORY = "device_memory"

_WARM_UP = 10  # steps
_MAX_READINGS = 1024
_WINDOWS = 6
_LEAST_RISE = 0.3  # of each window, as a fraction of the mean rate
_LEAST_LAST_RISE = 0.7  # the same, for the last two windows
_NEAR = 10  # the limit is near if the headroom is under this many times the growth so far
_LONG = 20  # times `steps`
_GRAPHS_LOWER_BAR = 16  # kept graphs are a certain leak, so 1/16 of the growth is enough
_MANY_GRAPHS = 50
_TOO_MANY_GRAPHS = 200  # too many to be intended, so memory need not rise evenly


class MemoryRise(NamedTuple):
    """A steady rise of memory use. Levels and rates are in bytes."""

    since: int
    until: int
    start: float
    now: float
    per_step: float
    per_second: float
    earlier_high: float


class MemoryFloor:
    """Tracks the lowest reading in each range of steps. Peaks vary, but a leak raises the floor."""

    def __init__(self) -> None:
        self._lows = np.empty((0, 3))  # step, time, bytes
        self._first: int | None = None

    def add(self, timings: NDArray[np.void], column: str) -> None:
        if self._first is None:
            self._first = int(timings["step"][0])
        read = timings[np.isfinite(timings[column]) & (timings["step"] >= self._first + _WARM_UP)]
        lows = np.vstack([self._lows, np.column_stack([read["step"], read["time"], read[column]])])
        if len(lows) > _MAX_READINGS:
            lows = _lowest(lows, _MAX_READINGS // 2)
        self._lows = lows

    def growth(self, min_steps: int, allow_uneven: bool = False) -> MemoryRise | None:
        """Return the longest steady rise that lasts until now, as a leak may begin at any step.

        `allow_uneven` accepts a stepwise rise, as of a heap that grows in large chunks.
        """
        lows = self._lows
        while len(lows) >= _WINDOWS and (span := lows[-1, 0] - lows[0, 0]) >= min_steps:
            steps, times, levels = _lowest(lows, _WINDOWS).T
            if len(steps) == _WINDOWS and levels[-1] > levels[0]:
                rate = (levels[-1] - levels[0]) / (steps[-1] - steps[0])
                rises = np.diff(levels) / np.diff(steps) / rate
                is_steady = rises.min() >= _LEAST_RISE and rises[-2:].mean() >= _LEAST_LAST_RISE
                if is_steady or (allow_uneven and (rises <= 0).sum() <= 1):
                    now = min(lows[-1, 2], levels[-1] + rate * (lows[-1, 0] - steps[-1]))
                    speed = (levels[-1] - levels[0]) / max(times[-1] - times[0], 1e-9)
                    high = self._lows[self._lows[:, 0] <= steps[0], 2].max()
                    since = int(steps[0])
                    until = int(lows[-1, 0])
                    return MemoryRise(since, until, levels[0], now, rate, speed, high)
            lows = lows[lows[:, 0] >= lows[0, 0] + span / 3]
        return None

    def has_levelled(self, growth: MemoryRise) -> bool:
        """Return whether memory has stayed level for as long as it had grown, or has dropped."""
        recent = self._lows[self._lows[:, 0] >= self._lows[-1, 0] - (growth.until - growth.since)]
        if recent[0, 0] < growth.until:
            return False
        return bool(_lowest(recent, 4)[-1, 2] - recent[0, 2] < 0.05 * (growth.now - growth.start))


def _lowest(readings: NDArray[np.float64], parts: int) -> NDArray[np.float64]:
    """Split the steps into `parts` equal ranges, and return the lowest reading in each."""
    steps = readings[:, 0]
    part = (steps - steps[0]) * parts // (steps[-1] - steps[0] + 1)
    order = np.lexsort((readings[:, 2], part))
    firsts: NDArray[np.intp] = order[np.diff(part[order], prepend=-1) != 0]
    return readings[firsts]


class MemoryGrowth(Rule):
    """Reports host or GPU memory that rises steadily.

    A cache that is filling looks like a leak. So the rule waits until autograd graphs are seen to
    accumulate, the memory limit is near, or the rise has lasted 20 times `steps` or to the end of
    the run.

    Args:
        steps: The minimum length of the rise.
        megabytes: The minimum growth, in MiB. If graphs are kept, a sixteenth of the minimum is
            enough.
        share: The minimum growth, as a fraction of the memory in use when the rise began.
    """

    kind = "memory_growth"
    steps: int = 50
    megabytes: float = 128.0
    share: float = 0.1

    def prepare(self) -> None:
        self._floors = {"device_memory": MemoryFloor(), "memory": MemoryFloor()}
        self._limits: dict[str, Any] = {}
        self._graphs: list[Fact] = []
        self._reported: tuple[str, MemoryRise, Finding] | None = None
        self._next_level = 0.0  # after a reported rise levels off, the next must pass this

    def check(self, block: Block) -> Iterator[Finding]:
        for fact in block.facts:
            if fact.kind == "memory_limits":
                self._limits = fact.data
            elif fact.kind == "kept_graphs":
                self._graphs.append(fact)
        for column, floor in self._floors.items():
            if len(block.timings):
                floor.add(block.timings, column)
            if self._reported is None:
                yield from self._evaluate(column, block)
        if self._reported is not None:
            column, growth, finding = self._reported
            # While graphs still accumulate, a level period only means the heap has spare room.
            if self._floors[column].has_levelled(growth) and not self._accumulating_graphs(block):
                self._reported = None
                self._next_level = 2 * growth.now
                message = f"{finding.message}\nIt had levelled off by step {block.last}."
                yield self.finding(
                    severity="note",
                    step=finding.step,
                    where="",
                    cause=finding.cause,
                    message=message,
                )
        elif block.is_last and not self._next_level and (graphs := self._leaked_graphs(block)):
            # A heap with room to spare hides the growth for a while.
            yield self.finding(
                severity="note",
                step=block.last,
                where="",
                message=f"Autograd graphs are being kept\n{_about_graphs(graphs)}",
                advice=KEPT_GRAPHS_ADVICE,
            )

    def _evaluate(self, column: str, block: Block) -> Iterator[Finding]:
        leaked = self._leaked_graphs(block)
        growth = self._floors[column].growth(self.steps, allow_uneven=leaked is not None)
        if growth is None or growth.now < self._next_level:
            return
        graphs = leaked or self._kept_graphs(growth.since, growth.until)
        grown = growth.now - growth.start
        span = growth.until - growth.since
        needed = max(self.megabytes * 2**20, self.share * growth.start)
        # Memory that each epoch allocates and frees is not growth.
        beyond = growth.now - growth.earlier_high
        if (grown * _GRAPHS_LOWER_BAR if graphs else beyond) < needed:
            return
        limit = tightest_limit(self._limits, column == "device_memory")
        is_near = limit is not None and limit.bytes - growth.now < _NEAR * grown
        if graphs or is_near or block.is_last or span >= _LONG * self.steps:
            # A replay buffer takes its memory as it fills.
            is_alarm = graphs or is_near or (grown > growth.start and not block.progress.is_rl)
            finding = self.finding(
                severity="warning" if is_alarm else "note",
                step=block.last,  # not its first step, or it would outrank all later findings
                where="",
                cause=DEVICE_MEMORY if column == "device_memory" else HOST_MEMORY,
                message=_message(column, growth, limit, graphs),
                advice=KEPT_GRAPHS_ADVICE
                if graphs
                else "look for a list, dict or cache that gains a tensor at every step.",
            )
            if is_alarm or block.is_last:
                self._reported = column, growth, finding
                yield finding

    def _leaked_graphs(self, block: Block) -> Fact | None:
        """Return the latest count of graphs, if it is rising and high enough to prove a leak."""
        latest = self._accumulating_graphs(block)
        return latest if latest and latest.data["count"] >= _TOO_MANY_GRAPHS else None

    def _accumulating_graphs(self, block: Block) -> Fact | None:
        return self._kept_graphs(self._graphs[0].step, block.last) if self._graphs else None

    def _kept_graphs(self, since: int, until: int) -> Fact | None:
        """Return the latest count of graphs, if the count has risen over these steps."""
        along = {fact.step: fact for fact in self._graphs if fact.step >= since}
        if len(along) < 3:
            return None
        latest = along[max(along)]
        is_recent = latest.step >= (since + until) / 2
        return latest if is_recent and latest.data["count"] >= _MANY_GRAPHS else None


def _message(
    column: str, growth: MemoryRise, limit: MemoryLimit | None, graphs: Fact | None
) -> str:
    what = "GPU memory" if column == "device_memory" else "Memory"
    lines = [
        f"{what} grows by {size(growth.per_step)} a step"
        + ": autograd graphs are being kept" * bool(graphs),
        f"It has gone from {size(growth.start)} at step {growth.since} to {size(growth.now)} at "
        f"step {growth.until}.",
    ]
    if graphs is not None:
        lines.append(_about_graphs(graphs))
    if limit is not None and (room := limit.bytes - growth.now) > 0:
        lines.append(
            f"At this rate it reaches {size(limit.bytes)} ({limit.name}) in about "
            f"{float(f'{room / growth.per_step:.2g}'):,.0f} steps, or "
            f"{duration(room / growth.per_second)}."
        )
    return "\n".join(lines)


def _about_graphs(graphs: Fact) -> str:
    count = graphs.data["count"]
    unused = graphs.data["without_backward"]
    held = f" The last {unused:,} had no backward, so they hold their activations."
    return (
        f"At step {graphs.step} the graphs of {count:,} forwards were still alive, as when a "
        f"list keeps every loss.{held if 1 < unused <= count else ''}"
    )
