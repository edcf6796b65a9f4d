"""Renders the result of `tensorvitals samples`."""

from typing import Any

from rich.text import Text

from tensorvitals.cli.output import columns, number, plain, section
from tensorvitals.core.utils.formatting import counted

_MAX_CHARACTERS = 40
_BAR = 30
_MAX_LINES = 20
_WIDEST_MATRIX = 16


def render(found: dict[str, Any]) -> list[Text]:
    sections = [_heading(found)]
    if rows := found["rows"]:
        end = "Lowest" if found["lowest"] else "Worst"
        sections.append(
            section(f"{end} by {found['worst']}" if found["worst"] else "First", _rows(rows))
        )
    if found["count"] and (categories := found["categories"]):
        sections.append(section(f"By {categories['field']}", _bars(categories["counts"])))
    if found["count"] and (confusion := found["confusion"]):
        down, across = confusion["fields"]
        sections.append(_confusion(down, across, confusion["counts"]))
    return [line for lines in sections for line in (*lines, Text())][:-1]


def _heading(found: dict[str, Any]) -> list[Text]:
    text = f": {counted(found['count'], 'sample')}"
    steps = found["steps"]
    hints = []
    if steps:
        text += f" of step {steps[0]}" if len(steps) == 1 else f" of steps {steps[0]}–{steps[-1]}"
    if len(steps) < found["steps_logged"]:
        hints.append(f"--steps all shows all {found['steps_logged']:,} steps that have some.")
    if others := [name for name in found["names"] if name != found["name"]]:
        hints.append(f"--name picks another set: {', '.join(others)}.")
    return [plain(found["name"], "bold") + plain(text), *(plain(hint, "dim") for hint in hints)]


def _rows(rows: list[dict[str, Any]]) -> list[Text]:
    right = [at for at, value in enumerate(rows[0].values()) if isinstance(value, int | float)]
    heading = [plain(field, "dim") for field in rows[0]]
    return columns([heading, *([_cell(value) for value in row.values()] for row in rows)], right)


def _bars(counts: list[tuple[Any, int]]) -> list[Text]:
    shown = counts if len(counts) <= _MAX_LINES else _most_common(counts)
    most = max(count for _, count in shown)
    rows = [
        [_cell(value), plain(f"{count:,}"), plain("█" * round(_BAR * count / most), "cyan")]
        for value, count in shown
    ]
    return columns(rows, [1]) + _rest(len(counts) - len(shown))


def _confusion(down: str, across: str, counts: list[tuple[Any, Any, int]]) -> list[Text]:
    values = {value for *pair, _ in counts for value in pair}
    if len(values) > _WIDEST_MATRIX:
        wrong = [cell for cell in counts if cell[0] != cell[1]]
        rows = [[_cell(a), _cell(b), plain(f"{count:,}")] for a, b, count in _most_common(wrong)]
        table = columns([[plain(one, "dim") for one in (down, across, "count")], *rows], [2])
        return section("Most often confused", table + _rest(len(wrong) - len(rows)))
    count_of = {(a, b): count for a, b, count in counts}
    firsts, seconds = (sorted({cell[at] for cell in counts}, key=_order) for at in (0, 1))
    rows = [[Text(), *(_cell(b, "dim") for b in seconds)]]
    for a in firsts:
        cells = ((count_of.get((a, b)), "green" if a == b else "red") for b in seconds)
        rows.append([_cell(a, "dim"), *(plain(f"{n:,}", s) if n else plain("·") for n, s in cells)])
    return section(f"{down} (down) against {across}", columns(rows, range(1, len(seconds) + 1)))


def _order(value: Any) -> tuple[bool, Any]:
    return value is None, value


def _most_common(counts: list[Any]) -> list[Any]:
    return sorted(counts, key=lambda cell: -cell[-1])[:_MAX_LINES]


def _rest(count: int) -> list[Text]:
    return [plain(f"and {count:,} more, in --json", "dim")] if count else []


def _cell(value: Any, style: str = "") -> Text:
    text = "–" if value is None else number(value) if isinstance(value, float) else str(value)
    return plain(text if len(text) <= _MAX_CHARACTERS else f"{text[:_MAX_CHARACTERS]}…", style)
