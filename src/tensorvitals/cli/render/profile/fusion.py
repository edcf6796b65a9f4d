"""Renders the groups that would gain most from fusion, with any measured gains."""

from rich.text import Text

from tensorvitals.analysis.performance.fusion import Fusion, FusionGroup, label, place
from tensorvitals.cli.output import columns, indented, plain
from tensorvitals.core.utils.formatting import module_label, short_name

_SHOWN = 5


def render(fusion: Fusion) -> list[Text]:
    lines = [plain("Fusion", "bold") + plain("  what a step would save")]
    shown = fusion.groups[:_SHOWN]
    if shown:
        measured = "measured" if any(group.trial for group in shown) else ""
        headings = ("ops", "where", "phase", "times", "estimated", measured)
        lines += columns([[plain(text, "dim") for text in headings], *map(_row, shown)], (3, 4, 5))
    else:
        lines.append(plain("No two neighbouring ops could be fused."))
    failures = (group.trial.failure for group in shown if group.trial and group.trial.failure)
    lines += [plain(f"Not measured: {failure}", "yellow") for failure in dict.fromkeys(failures)]
    for fork in fusion.branches[:1]:
        saving = "nothing, as each already fills the machine"
        if fork.saved_seconds:
            saving = _saving(fork.saved_seconds, fork.gain)
        where = place(fork.starts[0], None)
        lines.append(plain(f"{len(fork.starts)} branches from {where}, side by side: {saving}"))
    return [lines[0], *indented(lines[1:])]


def _row(group: FusionGroup) -> list[Text]:
    ops = label(group)
    where = place(group.modules[0], group.source)
    trial = group.trial
    cells = (
        ops if len(ops) <= 24 else f"{ops[:22]}…{')' * ops.endswith(')')}",
        where if len(where) <= 24 else short_name(module_label(group.modules[0]), 24),
        group.phase,
        f"{round(group.count, 1):g}",
        _saving(group.saved_seconds, group.gain),
        _saving(trial.saved_seconds, trial.gain) if trial else "",
    )
    return [plain(cell) for cell in cells]


def _saving(seconds: float | None, gain: float | None) -> str:
    if seconds is None:
        return "–"
    return f"{seconds * 1e3:.2f} ms" + ("" if gain is None else f" {gain:.1%}")
