"""Shows each rank's memory over the run."""

import numpy as np
from rich.text import Text

from tensorvitals.analysis.performance.memory import MemorySummary, Usage, describe_kill
from tensorvitals.cli.output import BARS, columns, plain
from tensorvitals.core.utils.formatting import size

_MAX_RANKS = 8
_MAX_FINDINGS = 3
_WIDTH = 24


def render(summary: MemorySummary) -> list[Text]:
    fullest = sorted(summary.ranks, key=lambda one: -_peak(one.device or one.host))[:_MAX_RANKS]
    rows = [
        _row(one.rank, place, usage)
        for one in sorted(fullest, key=lambda one: one.rank)
        for place, usage in (("host", one.host), ("GPU", one.device))
        if usage is not None
    ]
    titles = [plain(title, "dim") for title in ("rank", "", "first", "peak", "last", "limit", "")]
    lines = columns([titles, *rows], right=(0, 2, 3, 4, 5)) if rows else []
    if (more := len(summary.ranks) - len(fullest)) > 0:
        lines.append(plain(f"and {more} more, with lower peaks", "dim"))
    lines += [plain(describe_kill(k, len(summary.ranks) > 1), "red") for k in summary.kills[:1]]
    for finding in summary.findings[:_MAX_FINDINGS]:
        headline, *details = finding.message.split("\n")
        lines.append(plain(headline, "yellow" if finding.is_alarm else ""))
        lines += [plain(f"  {detail}") for detail in details if finding.is_alarm]
    return lines


def _peak(usage: Usage | None) -> int:
    return 0 if usage is None else usage.peak


def _row(rank: int, place: str, usage: Usage) -> list[Text]:
    sizes = [size(count) for count in (usage.first, usage.peak, usage.last)]
    limit = "" if usage.limit is None else size(usage.limit)
    return [*map(plain, (rank, place, *sizes, limit)), _bars(usage)]


def _bars(usage: Usage) -> Text:
    """Draw a sparkline whose scale starts at zero, so that noise looks flat."""
    at = np.linspace(usage.steps[0], usage.steps[-1], min(_WIDTH, len(usage.steps)))
    heights = np.interp(at, usage.steps, usage.history) / max(usage.peak, 1) * (len(BARS) - 1)
    return plain("".join(BARS[round(height)] for height in heights), "cyan")
