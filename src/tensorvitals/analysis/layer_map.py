"""Builds the grid of layers by steps, with few enough columns to draw. One-step events survive."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tensorvitals.analysis.step_bins import MAGNITUDES, STATISTICS, StatsQuery, reduce_run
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


@dataclass(frozen=True)
class LayerMap:
    """Statistics of several series (rows) over buckets of steps (columns)."""

    series: list[SeriesKey]  # the rows, in forward order, a module before its children
    first: Column  # the first step of each column
    last: Column
    values: dict[str, Column]  # by statistic, rows × columns; NaN where there is no finite value
    flags: Column  # rows × columns of `HAS_NAN` and `HAS_INF`
    recorded: list[SeriesKey]  # every series that was read, of any signal and mode
    merged: Column  # the steps in a merged row, where that is wider than the column; else 0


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
    if signal not in SIGNALS:
        _require("signal", signal, reader.signals())
    _require("statistic", statistic, STATISTICS)
    if statistic == "update_ratio" and signal != "update":
        raise UsageError(f"update_ratio is a statistic of the signal 'update', not of {signal!r}.")
    query = StatsQuery((statistic,), mode, signal, None, rank, *_limits(first, last))
    return _map(reader, query, columns)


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


def _map(reader: RunSource, query: StatsQuery, columns: int) -> LayerMap:
    _require("mode", query.mode, MODES)
    first = max(query.first, reader.first_step())
    last = max(min(query.last, reader.last_step() or 0), first)
    grid = reduce_run(reader, query, first, last, columns)
    series = _in_forward_order([one for one, row in grid.seen.items() if row >= 0], grid.seen)
    rows = np.array([grid.seen[one] for one in series], np.int64)
    is_filled = np.logical_or(~np.isnan(grid.high).all((0, 1)), grid.flags.any(0))
    periods = (fact["data"]["period"] for fact in reader.events("fact") if fact["kind"] == CADENCE)
    regular = max(periods, default=1) / grid.width
    shown = _shown_columns(is_filled[: (last - grid.start) // grid.width + 1], regular)
    values = {}
    for place, statistic in enumerate(query.statistics):
        low, high = (ends[:, place][np.ix_(rows, shown)] for ends in (grid.low, grid.high))
        is_band = query.layer is not None and statistic in ("min", "max")
        ends = {"min": low, "max": high}
        values[statistic] = (
            ends[statistic] if is_band else _extreme(low, high, statistic in MAGNITUDES)
        )
    starts = grid.start + shown * grid.width
    firsts = np.maximum(starts, first)
    lasts = np.minimum(starts + grid.width - 1, last)
    merged = np.where(grid.merged[shown] > lasts - firsts + 1, grid.merged[shown], 0)
    flags = grid.flags[np.ix_(rows, shown)]
    return LayerMap(series, firsts, lasts, values, flags, [*grid.seen], merged)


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
def _extreme(low: Column, high: Column, by_factor: bool) -> Column:
    """Return `low` or `high` for each cell, whichever is further from the local median."""
    if not low.size:
        return low
    tiny = np.finfo(np.float64).tiny
    below, above = (np.log(ends + tiny) if by_factor else ends for ends in (low, high))
    padded = np.pad(below / 2 + above / 2, ((0, 0), (_NEIGHBOURS,) * 2), constant_values=np.nan)
    # NaNs sort last, so this is the median of the values that are present.
    around = np.sort(sliding_window_view(padded, 2 * _NEIGHBOURS + 1, axis=1))
    count = (~np.isnan(around)).sum(-1, keepdims=True)
    middles = [np.take_along_axis(around, at, -1)[..., 0] for at in ((count - 1) // 2, count // 2)]
    level = middles[0] / 2 + middles[1] / 2
    # Favour `high`, so that rounding does not decide a tie, as arises with two ranks.
    return np.where(level - below > 1.5 * (above - level), low, high)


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
