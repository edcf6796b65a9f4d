"""The step's split on each rank."""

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


def in_one_line(split: StepBreakdown) -> Text:
    shares = (f"{part} {_percentage(split, part)}" for part in split.parts)
    return plain(f"{duration(split.mean)} a step: {' · '.join(shares)}")


def _table(summary: StepSummary) -> list[Text]:
    slow = summary.slow_rank
    # Of many ranks, those that work longest say most.
    shown = sorted(summary.ranks, key=lambda split: split.parts["tail"] - split.mean)[:_MAX_RANKS]
    parts = (part.replace("_", " ") for part in summary.parts)
    rows = [[plain(title, "dim") for title in ("rank", "steps", "mean", "median", "p95", *parts)]]
    for split in sorted(shown, key=lambda split: split.rank):
        times = map(duration, (split.mean, split.median, split.p95))
        row = [plain(cell) for cell in (split.rank, f"{split.steps:,}", *times)]
        for part, seconds in split.parts.items():
            is_to_blame = slow is not None and (slow.rank, slow.part) == (split.rank, part)
            cell = f"{duration(seconds)} {_percentage(split, part):>4}"
            row.append(plain(cell, "yellow" if is_to_blame else ""))
        rows.append(row)
    lines = columns(rows, right=range(len(rows[0])))
    if len(summary.ranks) > len(shown):
        lines.append(plain(f"and {counted(len(summary.ranks) - len(shown), 'faster rank')}", "dim"))
    if paused := max(split.pause * split.steps for split in summary.ranks):
        pauses = f"Besides, {duration(paused)} went to pauses: validation, saving or profiling."
        lines.append(plain(pauses, "dim"))
    return lines


def _percentage(split: StepBreakdown, part: str) -> str:
    return f"{split.parts[part] / (split.mean or 1):.0%}"
