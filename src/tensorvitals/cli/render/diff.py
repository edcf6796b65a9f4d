"""Renders the result of `tensorvitals diff` on one screen."""

import math
import textwrap
from collections.abc import Sequence
from typing import Any

from rich.text import Text

from tensorvitals.analysis.diff.result import METRIC, Diff, Difference, span
from tensorvitals.cli.output import columns, indented, new_console, number, plain
from tensorvitals.core.utils.formatting import counted, first_few

_STYLES = {"different": "bold red", "incomparable": "bold yellow"}
_MAX_POINTS = 6
_MAX_SETTINGS = 10
_MAX_NAMES = 4
_MAX_VALUE = 60


def render(diff: Diff) -> list[Text]:
    lines = [plain(f"A  {diff.a}", "dim"), plain(f"B  {diff.b}", "dim"), Text()]
    lines.append(plain(diff.summary, _STYLES.get(diff.verdict, "bold green")))
    lines += indented(_wrapped(diff.explanation) + (_evidence(diff.first) if diff.first else []))
    sections = {
        "How the gap grew": _growth(diff),
        "Metrics that differ": _metrics(diff),
        "Settings that differ": _settings(diff),
        "Compared": _wrapped(_extent(diff)),
    }
    for title, body in sections.items():
        if body:
            lines += [Text(), plain(title, "bold"), *indented(body)]
    return lines


def _evidence(first: Difference) -> list[Text]:
    if first.signal == METRIC:
        return [plain(f"It is {first.a['value']} in A and {first.b['value']} in B.")]
    if found := first.elements:
        call = f" of call {found.call}" if found.call else ""
        a, b = _format_pair(found.a, found.b)
        return _wrapped(
            [
                f"Dumped values that differ: {found.differing:,} of {found.count:,}. The largest "
                f"gap is {number(found.largest)} at {list(found.index)}{call}: {a} and {b}."
            ]
        )
    if first.evidence == "fingerprint":
        return []
    is_sample = any(math.isnan(r["min"]) and not math.isnan(r["mean"]) for r in (first.a, first.b))
    names = ["mean", "std"] if is_sample else ["min", "max", "mean", "std"]
    names += [name for name in ("zeros", "nans", "infs") if first.a[name] != first.b[name]]
    cells = [
        ("", "A", "B"),
        *((name, *_format_pair(first.a[name], first.b[name])) for name in names),
    ]
    rows = [[plain(cell) for cell in row] for row in zip(*cells, strict=True)]
    return columns(rows, right=range(1, len(cells)))


def _growth(diff: Diff) -> list[Text]:
    points = diff.growth
    last = len(diff.growth) - 1
    if len(points) > _MAX_POINTS:
        points = [points[round(n * last / (_MAX_POINTS - 1))] for n in range(_MAX_POINTS)]
    rows = [[plain(title, "dim") for title in ("step", "differ", "median gap", "largest", "in")]]
    for point in points:
        differing = f"{point.differing:,} of {point.compared:,}"
        where = f"{point.where}, rank {point.rank}" if point.rank and point.where else point.where
        cells = point.step, differing, number(point.median, 2), number(point.largest, 2), where
        rows.append([plain(cell) for cell in cells])
    return columns(rows, right=range(4)) if points else []


def _metrics(diff: Diff) -> list[Text]:
    rows = [
        [plain(one.name), plain(f"from step {one.step}"), *map(plain, values)]
        for one in diff.metrics[:_MAX_NAMES]
        for values in [_format_pair(one.a["value"], one.b["value"])]
    ]
    return columns(rows) + _rest(len(diff.metrics) - len(rows))


def _settings(diff: Diff) -> list[Text]:
    shown = diff.settings[:_MAX_SETTINGS]
    rows = [[plain(one.name), *map(plain, _shortened(one.a, one.b))] for one in shown]
    return columns(rows) + _rest(len(diff.settings) - len(rows))


def _extent(diff: Diff) -> list[str]:
    lines = []
    done = diff.compared
    if diff.first and done.first_step is not None and done.last_step is not None:
        amounts = counted(done.tensors, "tensor"), counted(done.metric_values, "metric value")
        lines.append(f"{' and '.join(amounts)} of {span(done.first_step, done.last_step)}.")
    if diff.first is None and diff.metrics:
        lines.append("The metrics above do not decide whether the runs differ.")
    renamed = [f"{from_a} = {from_b}" for from_a, from_b in diff.renamed.items()]
    lists = {"Matched": renamed, "Only in A": diff.only_in_a, "Only in B": diff.only_in_b}
    lines += [f"{title}: {first_few(names, _MAX_NAMES)}" for title, names in lists.items() if names]
    return lines + diff.limits


def _format_pair(a: float, b: float) -> tuple[str, str]:
    """Format two numbers with enough digits to tell them apart."""
    if isinstance(a, int) and isinstance(b, int):
        return str(a), str(b)
    digits = next((n for n in range(4, 18) if number(a, n) != number(b, n)), 4)
    return number(a, digits), number(b, digits)


def _shortened(a: Any, b: Any) -> list[str]:
    """Cut long values down to the part where they begin to differ."""
    texts = ["(none)" if value is None else str(value) for value in (a, b)]
    if texts[0] == texts[1]:
        texts = [repr(a), repr(b)]
    if max(map(len, texts)) <= _MAX_VALUE:
        return texts
    unequal = (n for n, (x, y) in enumerate(zip(*texts, strict=False)) if x != y)
    start = max(next(unequal, min(map(len, texts))) - _MAX_VALUE // 4, 0)
    stop = start + _MAX_VALUE // 2
    return ["…" * (start > 0) + text[start:stop] + "…" * (len(text) > stop) for text in texts]


def _rest(count: int) -> list[Text]:
    return [plain(f"and {count:,} more; --json lists all", "dim")] if count else []


def _wrapped(sentences: Sequence[str]) -> list[Text]:
    wrapper = textwrap.TextWrapper(
        max(new_console().width - 2, 40), break_long_words=False, break_on_hyphens=False
    )
    return [Text(line) for text in sentences for line in wrapper.wrap(plain(text).plain)]
