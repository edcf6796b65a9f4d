"""Builds the grid of layers by steps, with few enough columns to draw, and finds its extremes."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tensorvitals.analysis.step_bins import (
    HAS_INF,
    MAGNITUDES,
    STATISTICS,
    BinnedStats,
    StatsQuery,
    reduce_run,
)
from tensorvitals.core.errors import UsageError
from tensorvitals.core.records import CADENCE, MODES, SIGNALS, SeriesKey
from tensorvitals.core.utils.float_errors import ignore_float_errors
from tensorvitals.store import RunSource
from tensorvitals.store.format.layout import NO_LIMIT
from tensorvitals.store.format.schemas import Column

COLUMNS = 512
# Columns on each side that set the level which a bucket's extremes are compared with.
_NEIGHBOURS = 2
_GAP = 4  # times the usual distance between recorded columns
_CURVES = ("min", "max", "mean", "rms")

Span = tuple[int, int]  # a first and a last step


@dataclass(frozen=True)
class LayerMap:
    """Statistics of several series (rows) over buckets of steps (columns)."""

    series: list[SeriesKey]  # the rows, in forward order, a module before its children
    first: Column  # each column's first step, of those that were read
    last: Column
    values: dict[str, Column]  # by statistic, rows × columns; NaN where there is no finite value
    steps: dict[str, Column]  # the step of each value, or of its cell's NaN or Inf
    flags: Column  # rows × columns of `HAS_NAN` and `HAS_INF`
    recorded: list[SeriesKey]  # every series that was read, of any signal and mode
    merged: list[Span | None]  # for a column with merged rows, all the steps that its rows cover
    span: Span  # the steps that were asked for, within the run
    read: Column  # those of them that have rows, after the last merged one
    read_from: int  # the step after the last merged one


@dataclass(frozen=True)
class Extremes:
    """The least and greatest finite value of one series, each with the steps of its stored row."""

    series: SeriesKey
    least: float  # NaN if there is none
    least_at: Span | None
    greatest: float
    greatest_at: Span | None
    flags: int


def layer_map(
    reader: RunSource,
    signal: str = "output",
    statistic: str = "rms",
    *,
    mode: str = "train",
    rank: int | None = None,
    first: int | None = None,
    last: int | None = None,
    columns: int = COLUMNS,
) -> LayerMap:
    """Return one statistic of every layer. Without `rank`, a cell covers all ranks.

    A cell holds its minimum or its maximum, whichever is further from the neighbouring cells.
    `zeros` is a fraction, and `update_ratio` is the update's rms divided by the weight's.
    """
    return _map(reader, _query(reader, signal, statistic, mode, rank, first, last), columns)


def layer_extremes(
    reader: RunSource,
    signal: str,
    statistic: str,
    *,
    mode: str = "train",
    rank: int | None = None,
    first: int | None = None,
    last: int | None = None,
    near: int | None = None,
) -> list[Extremes]:
    """Return the extremes of every layer over the stored rows of these steps and ranks.

    With `near`, only one step counts: the nearest to it that has rows, the earlier of two.
    """
    query = _query(reader, signal, statistic, mode, rank, first, last)
    grid, _ = _reduce(reader, query, COLUMNS)  # the map's own, so it is usually cached
    firsts, lasts = grid.spans()
    if near is not None and len(firsts):
        nearest = np.clip(near, firsts, lasts)
        step = int(nearest[np.abs(nearest - near).argmin()])
        grid, _ = _reduce(reader, replace(query, first=step, last=step), 1)
        firsts, lasts = grid.spans()

    def extreme(better: np.ufunc, values: Column, steps: Column) -> tuple[float, Span | None]:
        value = float(better.reduce(values, axis=None))
        if np.isnan(value):
            return value, None
        step = int(steps[values == value].min())
        return value, (step, int(lasts[np.searchsorted(firsts, step)]))

    series, rows = _rows(grid)
    return [
        Extremes(
            one,
            *extreme(np.fmin, grid.low[row], grid.low_step[row]),
            *extreme(np.fmax, grid.high[row], grid.high_step[row]),
            int(np.bitwise_or.reduce(grid.flags[row])),
        )
        for one, row in zip(series, rows, strict=True)
        if grid.flags[row].any() or not np.isnan(grid.low[row]).all()
    ]


def layer_history(
    reader: RunSource,
    layer: str,
    *,
    mode: str = "train",
    rank: int | None = None,
    first: int | None = None,
    last: int | None = None,
    columns: int = COLUMNS,
) -> LayerMap:
    """Return min, max, mean and rms of every signal of one layer and of its own tensors."""
    return _map(
        reader, StatsQuery(_CURVES, mode, None, layer, rank, *_limits(first, last)), columns
    )


def _require(argument: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise UsageError(f"There is no {argument} {value!r}. Choose from: {', '.join(choices)}.")


def _limits(first: int | None, last: int | None) -> tuple[int, int]:
    return max(first or 0, 0), NO_LIMIT if last is None else last


def _query(
    reader: RunSource,
    signal: str,
    statistic: str,
    mode: str,
    rank: int | None,
    first: int | None,
    last: int | None,
) -> StatsQuery:
    if signal not in SIGNALS:
        _require("signal", signal, reader.signals())
    _require("statistic", statistic, STATISTICS)
    if statistic == "update_ratio" and signal != "update":
        raise UsageError(f"update_ratio is a statistic of the signal 'update', not of {signal!r}.")
    return StatsQuery((statistic,), mode, signal, None, rank, *_limits(first, last))


def _reduce(reader: RunSource, query: StatsQuery, columns: int) -> tuple[BinnedStats, Span]:
    _require("mode", query.mode, MODES)
    first = max(query.first, reader.first_step())
    last = max(min(query.last, reader.last_step() or 0), first)
    return reduce_run(reader, query, first, last, columns), (first, last)


def _rows(grid: BinnedStats) -> tuple[list[SeriesKey], Column]:
    """Return the series that the query has, in forward order, and their rows of the grid."""
    series = _in_forward_order([one for one, row in grid.seen.items() if row >= 0], grid.seen)
    return series, np.array([grid.seen[one] for one in series], np.int64)


def _map(reader: RunSource, query: StatsQuery, columns: int) -> LayerMap:
    grid, (first, last) = _reduce(reader, query, columns)
    series, rows = _rows(grid)
    is_filled = np.logical_or(~np.isnan(grid.high).all((0, 1)), grid.flags.any(0))
    periods = (fact["data"]["period"] for fact in reader.events("fact") if fact["kind"] == CADENCE)
    regular = max(periods, default=1) / grid.width
    shown = _shown_columns(is_filled[: (last - grid.start) // grid.width + 1], regular)
    cells = np.ix_(rows, shown)

    # Narrow each column to the steps that were read in it.
    firsts = np.maximum(grid.start + shown * grid.width, first)
    lasts = np.minimum(grid.start + (shown + 1) * grid.width - 1, last)
    begins, ends = grid.spans()
    reach = np.maximum.accumulate(ends)
    covered = np.stack([firsts, lasts], 1)
    filled = is_filled[shown]
    covered[filled, 0] = begins[np.searchsorted(reach, firsts[filled]).clip(max=len(reach) - 1)]
    covered[filled, 1] = reach[np.searchsorted(begins, lasts[filled], "right") - 1]
    firsts, lasts = covered.T.clip(firsts, lasts)
    is_merged = grid.is_merged[shown]
    merged = [(a, b) if is_merged[at] else None for at, (a, b) in enumerate(covered.tolist())]
    read_from = max(int(ends[ends > begins].max(initial=-1)) + 1, first)

    flags = grid.flags[cells]
    # A mask puts Inf in every step, and then it is the value's step that matters.
    is_masked = ((flags[:, filled] & HAS_INF) > 0).all(1, keepdims=True) & (flags == HAS_INF)
    has_fault = (flags > 0) & ~is_masked
    fault_steps = grid.fault_steps()[cells]
    values = {}
    steps = {}
    for place, statistic in enumerate(query.statistics):
        low = grid.low[:, place][cells]
        high = grid.high[:, place][cells]
        if query.layer is not None and statistic in ("min", "max"):
            takes_low = np.full(low.shape, statistic == "min")
        else:
            takes_low = _is_low_further(low, high, statistic in MAGNITUDES)
        values[statistic] = np.where(takes_low, low, high)
        at = np.where(takes_low, grid.low_step[:, place][cells], grid.high_step[:, place][cells])
        is_blank = np.isnan(low) & (flags == 0)
        at = np.where(has_fault | np.isnan(low), fault_steps, at)
        steps[statistic] = np.where(is_blank | is_merged, firsts, at).clip(firsts, lasts)
    return LayerMap(
        series=series,
        first=firsts,
        last=lasts,
        values=values,
        steps=steps,
        flags=flags,
        recorded=[*grid.seen],
        merged=merged,
        span=(first, last),
        read=begins[(begins >= read_from) & (begins <= last)],
        read_from=read_from,
    )


def _shown_columns(is_filled: Column, regular: float) -> Column:
    """Drop the regular gaps that `every` and evaluation leave. Longer gaps stay, as blanks.

    A gap of up to `regular` columns is dropped even if most columns have none, as early in a run.
    """
    filled = np.flatnonzero(is_filled)
    if len(filled) < 2:
        return filled
    jumps = np.diff(filled)
    is_shown = is_filled.copy()
    for place in np.flatnonzero(jumps > max(_GAP * np.median(jumps), regular)):
        is_shown[filled[place] : filled[place + 1]] = True
    return np.flatnonzero(is_shown)


@ignore_float_errors
def _is_low_further(low: Column, high: Column, by_factor: bool) -> Column:
    """Return, for each cell, whether `low` is further than `high` from the local median."""
    if not low.size:
        return low < high
    tiny = np.finfo(np.float64).tiny
    below, above = (np.log(ends + tiny) if by_factor else ends for ends in (low, high))
    padded = np.pad(below / 2 + above / 2, ((0, 0), (_NEIGHBOURS,) * 2), constant_values=np.nan)
    # NaNs sort last, so this is the median of the values that are present.
    around = np.sort(sliding_window_view(padded, 2 * _NEIGHBOURS + 1, axis=1))
    count = (~np.isnan(around)).sum(-1, keepdims=True)
    middles = [np.take_along_axis(around, at, -1)[..., 0] for at in ((count - 1) // 2, count // 2)]
    level = middles[0] / 2 + middles[1] / 2
    # Favour `high`, so that rounding does not decide a tie, as arises with two ranks.
    return np.greater(level - below, 1.5 * (above - level))


def _in_forward_order(series: list[SeriesKey], recorded: Iterable[SeriesKey]) -> list[SeriesKey]:
    """Sort series by when a module or its first child ran, the same way for every signal."""

    def path(name: str) -> list[str]:
        parts = name.split(".")
        return [".".join(parts[:end]) for end in range(1, len(parts) + 1)]

    positions: dict[str, int] = {}
    for one in sorted(recorded, key=lambda one: one.signal not in ("input", "output")):
        # The model itself is not numbered: its input sorts first and its output last.
        for name in path(one.name) if one.name else ():
            positions.setdefault(name, len(positions))

    def sort_key(one: SeriesKey) -> tuple[list[int], int]:
        if one.name:
            return [positions[name] for name in path(one.name)], one.slot
        return [-1 if one.signal.startswith("input") else len(positions)], one.slot

    return sorted(series, key=sort_key)
