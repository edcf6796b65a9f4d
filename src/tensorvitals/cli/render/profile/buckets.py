"""Shows the step time predicted for each size of all-reduce bucket."""

from rich.text import Text

from tensorvitals.analysis.performance.buckets import BucketPlan, BucketSummary, Prediction
from tensorvitals.cli.output import columns, new_console, plain
from tensorvitals.core.utils.formatting import counted

_WIDTH = 98
_MAX_SIZES = 6


def render(summary: BucketSummary) -> list[Text]:
    where = f"{summary.ranks} ranks on {summary.backend}" if summary.ranks > 1 else "One process"
    lines = [
        plain(
            f"{where}: {counted(summary.gradients, 'gradient')}, {sum(summary.sizes_mb):,.1f} MiB, "
            f"in {counted(len(summary.sizes_mb), 'bucket')}."
        )
    ]
    plan = summary.plan
    if plan is None:
        return [*lines, *plain(summary.why_unknown).wrap(new_console(), _WIDTH)]
    source = "with your figures" if summary.is_link_given else "fitted"
    link = f"Latency {summary.latency_ms:.3g} ms, bandwidth {summary.bandwidth_gb_s:.3g} GB/s"
    cores = " It shares cores with backward." if summary.shares_cores else ""
    lines.append(plain(f"{link} ({source}).{cores}"))
    if summary.profiled_ranks < summary.ranks and not summary.is_link_given:
        lines.append(plain("Not every rank profiled, so these may include waiting for the others."))
    if plan.is_projection:
        lines.append(plain(f"A projection to {plan.ranks} ranks, not a measurement:"))
    lines += _table(plan)
    if plan.recommended is None:
        lines.append(plain("No cap gains more than the error."))
    return lines + [_projection(one) for one in summary.projections]


def _table(plan: BucketPlan) -> list[Text]:
    titles = ("bucket_cap_mb", "buckets", "step ms", "exchange ms", "gain", "")
    now = "now" if plan.present.cap_mb is None else f"now ({plan.present.cap_mb:g})"
    rows = [[plain(title, "dim") for title in titles], _row(now, plan.present, "", has_gain=False)]
    shown = None
    for one in plan.candidates:
        if one is plan.recommended or one.sizes_mb != shown:
            rows.append(_row(f"{one.cap_mb:g}", one, "best" if one is plan.recommended else ""))
        shown = one.sizes_mb
    if plan.split:
        sizes = [f"{size:.3g}" for size in plan.split.sizes_mb]
        listed = ", ".join(sizes[:_MAX_SIZES] + ["…"] * (len(sizes) > _MAX_SIZES))
        rows.append(_row("your split", plan.split, f"{listed} MiB"))
    return columns(rows, right=range(1, 5))


def _row(label: str, one: Prediction, note: str, has_gain: bool = True) -> list[Text]:
    times = (f"{seconds * 1e3:,.1f}" for seconds in (one.step_seconds, one.exposed_seconds))
    gain = f"{round(one.gain, 3) + 0:+.1%} ± {one.error:.0%}" if has_gain else ""
    return [plain(cell) for cell in (label, len(one.sizes_mb), *times, gain, note)]


def _projection(plan: BucketPlan) -> Text:
    parts = [f"Projected to {plan.ranks} ranks: {plan.present.step_seconds * 1e3:,.1f} ms a step"]
    if best := plan.recommended:
        parts.append(f"{best.step_seconds * 1e3:,.1f} with bucket_cap_mb={best.cap_mb:g}")
    if plan.split:
        parts.append(f"{plan.split.step_seconds * 1e3:,.1f} with your split")
    return plain(", ".join(parts) + ".")
