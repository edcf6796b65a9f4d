"""Base class and helpers for per-layer rules that fire after a condition holds for N steps."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tensorvitals.core.findings import Finding
from tensorvitals.core.records import PARAMETER_SIGNALS, Fact, SeriesKey
from tensorvitals.core.utils.formatting import first_few, module_label
from tensorvitals.rules.engine.block import Block, Floats, Mask, StatsGrid
from tensorvitals.rules.engine.loss_trend import CONVERGED, FALLING, SLOW, STALLED, UNKNOWN
from tensorvitals.rules.engine.model_info import ModelInfo
from tensorvitals.rules.engine.rule import Rule

# The states of progress under which a candidate is an alarm. Under any other it is a note.
ALWAYS = frozenset({UNKNOWN, STALLED, SLOW, FALLING, CONVERGED})
UNLESS_CONVERGED = ALWAYS - {CONVERGED}
UNLESS_IMPROVING = frozenset({UNKNOWN, STALLED, SLOW})
IF_SLOW = frozenset({STALLED, SLOW})
IF_STALLED = frozenset({STALLED})
NEVER: frozenset[str] = frozenset()

_STEPS_TO_SHOW_PROGRESS = 29
_STEPS_TO_SHOW_A_STALL = 59
_SAME_EPISODE = 200  # steps
_MAX_FINDINGS = 5  # of one rule and severity


class StreakHits(NamedTuple):
    """The columns whose streak has just reached the required length, in column order."""

    columns: NDArray[np.intp]
    rows: NDArray[np.intp]  # the block row in which each streak reached it
    since: NDArray[np.int64]  # the step in which each streak began

    def at(self, values: NDArray[Any]) -> NDArray[Any]:
        picked: NDArray[Any] = values[self.rows, self.columns]
        return picked

    def names(self, grid: StatsGrid) -> list[str]:
        return [grid.series[column].name for column in self.columns.tolist()]


class StreakCounter:
    """Counts the consecutive steps in which a condition holds. Each column hits at most once."""

    def __init__(self, steps: int) -> None:
        self._steps = steps
        self._length = np.zeros(0, np.int64)
        self._since = np.zeros(0, np.int64)
        self._has_hit = np.zeros(0, bool)

    def update(self, steps: NDArray[np.int64], holds: Mask, seen: Mask) -> StreakHits | None:
        """Add a block's steps. A step that is not `seen` neither extends a streak nor ends it."""
        width = holds.shape[1]
        self._length = pad_columns(self._length, width)
        self._since = pad_columns(self._since, width)
        self._has_hit = pad_columns(self._has_hit, width)
        holds = holds & seen
        live = np.flatnonzero((holds.any(0) | (self._length > 0)) & ~self._has_hit)
        if not len(live) or not len(steps):
            return None
        holds = holds[:, live]
        seen = seen[:, live]
        total = holds.cumsum(0) + self._length[live]
        length = total - np.maximum.accumulate(np.where(seen & ~holds, total, 0))
        begins = np.where(holds & (length == 1), steps[:, None], self._since[live])
        since = np.maximum.accumulate(begins)
        self._length[live] = length[-1]
        self._since[live] = since[-1]
        hit = np.flatnonzero(length.max(0) >= self._steps)
        if not len(hit):
            return None
        rows = (length[:, hit] >= self._steps).argmax(0)
        self._has_hit[live[hit]] = True
        return StreakHits(live[hit], rows, since[rows, hit])

    def update_one(self, steps: NDArray[np.int64], holds: Mask, seen: Mask) -> StreakHits | None:
        """Like `update`, for a single column."""
        return self.update(steps, holds[:, None], seen[:, None])


class RecentMinimum:
    """Tracks each column's recent minimum, which drifts upward so that slow growth is ignored."""

    def __init__(self, floor: float, rise_per_step: float = 1.005) -> None:
        self._floor = floor
        self._rise = rise_per_step
        self._level = np.zeros(0)
        self._last: int | None = None  # a step; a block in which no layer was read is not seen

    def update(self, block: Block, values: Floats) -> Floats:
        """Return the level to compare this block with. A new column starts at its first value."""
        level = pad_columns(self._level, values.shape[1], np.nan)
        known = np.isfinite(values)
        first = values[known.argmax(0), np.arange(values.shape[1])]
        level = np.where(np.isnan(level), first, level)
        typical = np.where(known, values, 0).sum(0) / known.sum(0)
        steps = block.last - (block.first - 1 if self._last is None else self._last)
        self._last = block.last
        risen = np.fmax(level, self._floor) * self._rise ** min(steps, 1000)
        self._level = np.where(np.isnan(typical), level, np.fmin(risen, typical))
        return level


class Candidate(NamedTuple):
    """A finding whose severity depends on the run's progress."""

    finding: Finding
    alarm_when: frozenset[str] = ALWAYS


class LayerRule(Rule):
    """Base class for rules about layers. A subclass overrides `candidates`.

    A candidate that is an alarm only in some states of progress is held for 30 steps, or 60 if it
    needs a slow or stalled run, and becomes a note in any other state. Findings within 200 steps of
    each other count as one fault, and only the first is reported.
    """

    def __init__(self, **settings: Any) -> None:
        self._waiting: list[Candidate] = []
        self._reported: dict[str, list[int]] = {}  # steps, by severity
        super().__init__(**settings)

    def candidates(self, block: Block) -> Iterable[Candidate]:
        """Return the faults seen in a block, each made with `candidate`.

        Args:
            block: The next steps. It has layer statistics for at least one.
        """
        raise NotImplementedError

    def check(self, block: Block) -> Iterator[Finding]:
        candidates = [*self._waiting]
        for fact in block.facts:
            candidates += self._candidates_of_fact(block.model, fact)
        candidates += self.candidates(block) if len(block.steps) else ()
        self._waiting = []
        for candidate in candidates:
            finding, alarm_when = candidate
            wait = _STEPS_TO_SHOW_A_STALL if alarm_when <= IF_SLOW else _STEPS_TO_SHOW_PROGRESS
            if block.last < finding.step + wait and alarm_when not in (ALWAYS, NEVER):
                if not block.is_last:
                    self._waiting.append(candidate)
                    continue
                if alarm_when <= IF_SLOW and block.last < _STEPS_TO_SHOW_PROGRESS:
                    alarm_when = NEVER  # the loss has had no time to fall
            if block.progress.state not in alarm_when:
                finding = dataclasses.replace(finding, severity="note")
            if self._is_new(finding):
                yield finding

    def candidate(
        self, alarm_when: frozenset[str], step: Any, where: str, *lines: str, **fields: Any
    ) -> Candidate:
        """Create a candidate finding.

        Args:
            alarm_when: The states in which it is an alarm, such as `ALWAYS` or `IF_SLOW`.
            step: The step in which the fault began.
            where: The name of the module or parameter, or `""` for the whole model.
            *lines: The lines of the message, followed by the advice. Empty lines are dropped.
            **fields: Further fields of the `Finding`, such as `cause` or `slot`.
        """
        message = "\n".join(line.strip() for line in lines[:-1] if line)
        finding = self.finding(
            step=int(step), where=where, message=message, advice=lines[-1], **fields
        )
        return Candidate(finding, alarm_when)

    def covered(self, block: Block, grid: StatsGrid) -> Mask:
        """Return a mask of the columns to check, which broadcasts over the steps.

        Args:
            block: The current block.
            grid: A result of `block.stats`.
        """
        covered: Mask = block.trait(grid, self._covers_series)
        if block.model.retyped_at > block.first and grid.key[0] not in PARAMETER_SIGNALS:
            # The block's earlier rows belong to modules that have since been replaced.
            return covered & (block.steps >= block.model.retyped_at)[:, None]
        return covered

    def _candidates_of_fact(self, model: ModelInfo, fact: Fact) -> Iterable[Candidate]:
        """Return the faults that a fact shows. Its block may have no layer statistics."""
        return ()

    def _covers_series(self, model: ModelInfo, series: SeriesKey) -> bool:
        return self.covers(series.name)

    def _is_new(self, finding: Finding) -> bool:
        """Drop a finding that closely follows another, since a fault spreads between layers."""
        own = self._reported.setdefault(finding.severity, [])
        earlier = own + self._reported.get("warning", [])
        if len(own) >= _MAX_FINDINGS or any(abs(finding.step - s) < _SAME_EPISODE for s in earlier):
            return False
        own.append(finding.step)
        return True


def pad_columns(values: NDArray[Any], width: int, fill: Any = 0) -> NDArray[Any]:
    """Pad the last axis to `width`, for the columns that a later block adds."""
    if (missing := width - values.shape[-1]) <= 0:
        return values
    return np.concatenate([values, np.full((*values.shape[:-1], missing), fill, values.dtype)], -1)


def also_affected(names: Iterable[str], where: str) -> str:
    """Return a sentence that lists the other names merged into a finding about `where`."""
    rest = [module_label(name) for name in dict.fromkeys(names) if name != where]
    return f"The same holds for {first_few(rest, 3)}." if rest else ""
