"""Draws a recording with Plotly: its metrics, one layer's curves, or a heat map of all layers."""

import difflib
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any

import numpy as np
import plotly.graph_objects as go

from tensorvitals.analysis.diff.result import label
from tensorvitals.analysis.findings import findings_of
from tensorvitals.analysis.layer_map import LayerMap, layer_history, layer_map
from tensorvitals.analysis.losses import summarize_losses
from tensorvitals.analysis.series import ChartView, MetricSeries
from tensorvitals.analysis.step_bins import HAS_INF, HAS_NAN, MAGNITUDES
from tensorvitals.core.errors import UsageError
from tensorvitals.core.utils.float_errors import ignore_float_errors
from tensorvitals.store import RunSource
from tensorvitals.store.read.step_set import StepSet

_BUCKETS = 1000
_MAX_ALARM_MARKS = 20
_ROW_PIXELS = 14
# The same colours as in the dashboard.
_NAN = "#f2560d"
_INF = "#f5c400"
_RAMP = ["#eef6f3", "#b9e0d8", "#6fc0c8", "#3793bd", "#2c62a6", "#2d3379", "#191538"]
_ESCAPES = {ord(letter): f"&#{ord(letter)};" for letter in "&<>%$"}


def plot(
    reader: RunSource,
    names: Sequence[str],
    signal: str | None,
    statistic: str,
    steps: StepSet,
    rank: int | None,
) -> go.Figure:
    first = int(steps.firsts[0])
    last = int(steps.lasts[-1])
    if signal is None:
        figure = _metrics(reader, names, ChartView(_BUCKETS, first, last, rank=rank))
    elif names:
        histories = (layer_history(reader, n, rank=rank, first=first, last=last) for n in names)
        figure = _curves(dict(zip(names, histories, strict=True)), signal, statistic)
    else:
        cells = layer_map(reader, signal, statistic, rank=rank, first=first, last=last)
        figure = _heat_map(cells, signal, statistic)
    alarms = [finding for finding in findings_of(reader) if finding.is_alarm]
    for alarm in alarms[:_MAX_ALARM_MARKS]:
        if first <= alarm.step <= last:
            line = {"color": _NAN, "dash": "dot", "width": 1}
            figure.add_vline(alarm.step, line=line, annotation_text=_escape(alarm.kind))
    title = _escape(reader.manifest()["name"])
    return figure.update_layout(title=title, template="plotly_white", xaxis_title="step")


def _metrics(reader: RunSource, names: Sequence[str], view: ChartView) -> go.Figure:
    metrics = MetricSeries(reader)
    known = list(metrics.by_name)
    chosen = [] if names else [loss.name for loss in summarize_losses(reader)]
    for name in names:
        if not (found := [name] if name in known else [n for n in known if fnmatchcase(n, name)]):
            close = difflib.get_close_matches(name, known, cutoff=0) or ["none"]
            raise UsageError(
                f"{name!r} matches no metric. Closest: {', '.join(close)}. "
                f'For a layer, add a signal: plot({name!r}, signal="output").'
            )
        chosen += found
    if not chosen:
        raise UsageError('This run has no loss. Name a metric, or plot(signal="output").')
    figure = go.Figure(layout={"showlegend": True})
    for name in dict.fromkeys(chosen):
        line = metrics.line(name, view)
        x, y = (np.array(line[axis], float) for axis in "xy")
        is_nonfinite = ~np.isfinite(y) & np.array([value is not None for value in line["y"]], bool)
        inside = (x >= view.first) & (x <= view.last)
        _add_line(figure, name, x[inside], y[inside], is_nonfinite[inside])
    return figure


def _curves(histories: dict[str, LayerMap], signal: str, statistic: str) -> go.Figure:
    figure = go.Figure(layout={"showlegend": True, "yaxis_title": _escape(statistic)})
    for name, history in histories.items():
        if statistic not in history.values:
            raise UsageError(
                f"A layer's curves are {', '.join(history.values)}, not {statistic!r}."
            )
        rows = [(row, one) for row, one in enumerate(history.series) if one.signal == signal]
        if not rows:
            has = ", ".join(dict.fromkeys(one.signal for one in history.series)) or "nothing"
            raise UsageError(f"{name!r} has no {signal!r} in these steps. It has {has}.")
        for row, one in rows:
            values = history.values[statistic][row]
            is_nonfinite = history.flags[row] > 0
            steps = history.steps[statistic][row]
            _add_line(figure, label(one.name, one.signal, one.slot), steps, values, is_nonfinite)
    return figure


def _add_line(figure: go.Figure, name: str, x: Any, y: Any, is_nonfinite: Any) -> None:
    is_finite = np.isfinite(y)
    mode = "lines" if is_finite.sum() > 1 else "markers"
    figure.add_scatter(x=x, y=np.where(is_finite, y, np.nan), name=_escape(name), mode=mode)
    if is_nonfinite.any():
        height = np.full(is_nonfinite.sum(), y[is_finite].max() if is_finite.any() else 0)
        marker = {"color": _NAN, "symbol": "x"}
        name = _escape(f"{name}: NaN or Inf")
        figure.add_scatter(x=x[is_nonfinite], y=height, name=name, mode="markers", marker=marker)


@ignore_float_errors
def _heat_map(cells: LayerMap, signal: str, statistic: str) -> go.Figure:
    if not cells.series:
        has = ", ".join(dict.fromkeys(one.signal for one in cells.recorded)) or "no layers"
        raise UsageError(f"No {signal!r} was recorded in these steps. The run has {has}.")
    names = [_escape(label(one.name, "", one.slot).strip()) for one in cells.series]
    values = cells.values[statistic]
    title = "update ÷ weight" if statistic == "update_ratio" else f"{signal} {statistic}"
    shades = values
    if statistic in MAGNITUDES:
        smallest = values[values > 0].min(initial=np.inf)
        shades = np.log10(np.maximum(values, smallest))
        title = f"log10 of {title}"
    figure = go.Figure(layout={"height": 220 + _ROW_PIXELS * min(max(len(names), 8), 120)})
    figure.add_heatmap(
        x=cells.first,
        y=names,
        z=shades,
        customdata=values,
        colorscale=_RAMP,
        colorbar={"title": {"text": title, "side": "right"}},
        hovertemplate="%{y}, step %{x}: %{customdata:.4g}<extra></extra>",
    )
    # A cell may be thinner than a pixel, so NaN and Inf also get markers.
    for flag, name, color, symbol in (
        (HAS_INF, "Inf", _INF, "diamond"),
        (HAS_NAN, "NaN", _NAN, "square"),
    ):
        rows, columns = np.nonzero(cells.flags & flag)
        if len(rows):
            marker = {"color": color, "symbol": symbol}
            y = [names[row] for row in rows]
            figure.add_scatter(
                x=cells.first[columns], y=y, name=name, mode="markers", marker=marker
            )
    rows_down = {"autorange": "reversed", "type": "category"}
    return figure.update_layout(yaxis=rows_down, legend={"orientation": "h"}, showlegend=True)


def _escape(text: str) -> str:
    """Escape a label, because Plotly interprets tags and entities in it."""
    return text.translate(_ESCAPES)
