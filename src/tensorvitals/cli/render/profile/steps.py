"""Renders each rank's step time by phase."""

from rich.text import Text

from tensorvitals.analysis.performance.steps import StepBreakdown, StepSummary
from tensorvitals.cli.output import columns, plain
from tensorvitals.core.utils.formatting import counted, duration

_MAX_RANKS = 8


def render(summary: StepSummary) -> list[Text]:
    lines = _table(summary) if summary.ranks else []
    for timeline in summary.timelines[:_MAX_RANKS]:
        facts = [
            f"{duration(timeline.total_seconds)} in ops",
            counted(timeline.streams, "stream"),
            counted(timeline.distinct_ops, "distinct op"),
            counted(timeline.executions, "execution"),
        ]
        lines.append(plain(f"Timeline of rank {timeline.rank}: {' · '.join(facts)}"))
    return lines


def in_one_line(breakdown: StepBreakdown) -> Text:
    phases = (f"{part} {_percentage(breakdown, part)}" for part in breakdown.parts)
    return plain(f"{duration(breakdown.mean)} a step: {' · '.join(phases)}")


def _table(summary: StepSummary) -> list[Text]:
    slow = summary.slow_rank
    # With many ranks, show those that work longest before the tail.
    shown = sorted(summary.ranks, key=lambda breakdown: breakdown.parts["tail"] - breakdown.mean)[
        :_MAX_RANKS
    ]
    parts = (part.replace("_", " ") for part in summary.parts)
    rows = [[plain(title, "dim") for title in ("rank", "steps", "mean", "median", "p95", *parts)]]
    for breakdown in sorted(shown, key=lambda breakdown: breakdown.rank):
        times = map(duration, (breakdown.mean, breakdown.median, breakdown.p95))
        row = [plain(cell) for cell in (breakdown.rank, f"{breakdown.steps:,}", *times)]
        for part, seconds in breakdown.parts.items():
            is_slow_part = slow is not None and (slow.rank, slow.part) == (breakdown.rank, part)
            cell = f"{duration(seconds)} {_percentage(breakdown, part):>4}"
            row.append(plain(cell, "yellow" if is_slow_part else ""))
        rows.append(row)
    lines = columns(rows, right=range(len(rows[0])))
    if len(summary.ranks) > len(shown):
        lines.append(plain(f"and {counted(len(summary.ranks) - len(shown), 'faster rank')}", "dim"))
    if paused := max(breakdown.pause * breakdown.steps for breakdown in summary.ranks):
        pauses = f"Besides, {duration(paused)} went to pauses: validation, saving or profiling."
        lines.append(plain(pauses, "dim"))
    return lines


def _percentage(breakdown: StepBreakdown, part: str) -> str:
    return f"{breakdown.parts[part] / (breakdown.mean or 1):.0%}"
