"""Renders a report on one screen. Every section has a limit, so no run can overflow it."""

import math
from collections.abc import Sequence

from rich.console import Console
from rich.text import Text

from tensorvitals.analysis.report import CoverageGap, DroppedSteps, Report
from tensorvitals.cli.output import BARS, STATE_STYLES, columns, number, plain
from tensorvitals.cli.render.checklist import checklist_in_brief, checklist_in_full
from tensorvitals.cli.render.page import SEVERITY_STYLES, Page
from tensorvitals.cli.render.profile.steps import in_one_line
from tensorvitals.core.findings import Finding, name_ranks
from tensorvitals.core.utils.formatting import counted, short_name, size
from tensorvitals.core.utils.permissions import permission_message

_SCREEN_LINES = 40
_MIN_FINDING_LINES = 8
_MAX_NAME = 36
_MAX_UNCOVERED = 3
_MAX_PROBLEMS = 2  # of gaps, and of damaged files
_DROPPED = {"stats": "layer statistics", "units": "unit activity"}


def render(report: Report, console: Console) -> list[Text]:
    page = Page(console)
    above = [*_heading(report, page), *page.section("Loss", _losses(report, page))]
    is_of_one = report.ranks > 1 and report.layers_rank is not None
    of_rank = f" (rank {report.layers_rank})" if is_of_one else ""
    below = [
        *_time(report, page),
        *page.section("Not covered", _not_covered(report, page)),
        *page.section("Cost", page.wrap(_cost(report), 2)),
    ]
    checks = page.section("Checked", checklist_in_brief(report.checks, page))
    room = _SCREEN_LINES - len(above) - len(below) - 2
    # On a full screen, the pointers to layers give way to the findings, and then the metrics do.
    spare = room - len(_findings(report.findings, page, _MIN_FINDING_LINES))
    metrics = page.section("Metrics", _headlines(report, page)[: max(spare - 2, 0)])
    pointers = _layers(report, page, spare - len(metrics) - 2)
    layers = page.section(f"Worth a look{of_rank}", pointers)
    above += metrics
    below = layers + below
    room -= len(metrics) + len(layers)
    findings = _findings(report.findings, page, max(room - len(checks), _MIN_FINDING_LINES))
    in_full = page.section("Checked", checklist_in_full(report.checks, page, max_lines=1))
    if len(findings) + len(in_full) <= room:
        checks = in_full
    elif len(findings) + len(checks) > room:
        checks = []
    return [*above, *page.section("Findings", findings), *checks, *below]


def _heading(report: Report, page: Page) -> list[Text]:
    state = f"imported from {report.imported_from}" if report.imported_from else report.state
    facts = [plain(state, STATE_STYLES.get(state, ""))]
    if report.last_step is None:
        facts.append(plain("no steps"))
    elif report.first_step or report.imported_from:
        facts.append(plain(f"steps {report.first_step:,}–{report.last_step:,}"))
    else:
        facts.append(plain(counted(report.last_step + 1, "step")))
    if report.ranks > 1:
        facts.append(plain(f"{report.ranks} ranks"))
    lines = page.wrap(Text(" · ").join([plain(report.name, "bold"), *facts]), 2)
    if report.read_as:
        lines += page.wrap(plain(report.read_as, "dim"), 2)
    for problem in _failed_ranks(report) or filter(None, [report.error]):
        lines += page.wrap(plain(" ".join(problem.split()), "red"), 2)
    if (measure := report.progress) and (measure.metric or measure.reason or measure.missing):
        lines += page.wrap(plain(str(measure), "dim"), 2)
    return lines


def _failed_ranks(report: Report) -> list[str]:
    lines = []
    for state in dict.fromkeys(failure.state for failure in report.casualties):
        alike = [failure for failure in report.casualties if failure.state == state]
        first = alike[0]
        line = f"{name_ranks(failure.rank for failure in alike)}: {state}"
        if len({(failure.last_step, failure.error) for failure in alike}) > 1:
            line += f", first rank {first.rank}"
        line += "" if first.last_step is None else f", recorded up to step {first.last_step:,}"
        lines.append(f"{line}. {first.error}" if first.error else line)
    return lines


def _losses(report: Report, page: Page) -> list[Text]:
    if not report.losses and report.imported_from == "MindSpore":
        return []  # a dump has tensors, and no metrics
    if not report.losses and report.imported_from:
        return page.wrap(plain("No metric has 'loss' in its name, so nothing was checked."), 2)
    if not report.losses:
        return page.wrap(plain("None was logged, and no backward was seen.", "dim"), 2)
    lines = []
    for loss in report.losses:
        facts = [Text.assemble(("first ", "dim"), number(loss.first))]
        if loss.best_step is not None:
            at = ("" if loss.module else f" at step {loss.best_step:,}", "dim")
            facts.append(Text.assemble(("best ", "dim"), number(loss.best), at))
        facts.append(Text.assemble(("last ", "dim"), number(loss.last)))
        if loss.nonfinite:
            facts.append(plain(f"! {loss.nonfinite:,} not finite", "red"))
        name = _name(loss.name)
        if loss.module:
            name.append(" (").append_text(_name(loss.module)).append(")")
        lines += page.wrap(Text("   ").join([name, *facts]), 2)
        if len(loss.curve) > 1:
            lines.append(_sparkline(loss.curve))
    return lines


def _headlines(report: Report, page: Page) -> list[Text]:
    def fact(label: str, value: float, step: int | None) -> Text:
        at = "" if step is None else f" at step {step:,}"
        return Text.assemble((label and f"{label} ", "dim"), number(value), (at, "dim"))

    rows = [
        [_name(one.name), Text("   ").join(fact(*parts) for parts in one.facts())]
        for one in report.headlines
    ]
    return [line for row in columns(rows) for line in page.wrap(row, 1)]


def _sparkline(values: Sequence[float]) -> Text:
    finite = [value for value in values if math.isfinite(value)]
    # On a linear scale, a steep start or one spike would flatten everything else.
    is_log = bool(finite) and 0 < 10 * min(finite) < max(finite)
    scale = math.log if is_log else (lambda value: value / 2)
    low = scale(min(finite, default=0))
    high = scale(max(finite, default=0))
    line = Text()
    for value in values:
        if math.isfinite(value):
            height = (scale(value) - low) / (high - low) if high > low else 0
            line.append(BARS[round(height * (len(BARS) - 1))], "cyan")
        else:
            line.append("!", "bold red")
    return line.append("  log scale", "dim") if is_log else line


def _findings(findings: Sequence[Finding], page: Page, room: int) -> list[Text]:
    if not findings:
        return [plain("None.", "green")]
    lines: list[Text] = []
    for index, finding in enumerate(findings):
        left = len(findings) - index
        headline, *details = str(finding).split("\n")
        headline = headline if finding.is_alarm else f"Note: {headline}"
        head = page.wrap(plain(headline, SEVERITY_STYLES.get(finding.severity, "")), 2)
        body = [line for detail in details for line in page.wrap(plain(detail), 4, hang=4)]
        free = room - len(lines) - len(head) - (left > 1)
        if free < 0:
            more = f"and {left:,} more: tensorvitals report --json"
            return [*lines, plain(more, "dim")]
        # The likeliest cause gets all the room it needs. The others show in full or as a headline.
        if len(body) > free:
            body = [] if index else [*body[: free - 1], plain("  … the rest: --json", "dim")]
        lines += head + body
    return lines


def _layers(report: Report, page: Page, room: int) -> list[Text]:
    rows = [[_name(layer.name), plain(layer.reason)] for layer in report.layers]
    hang = min(max((name.cell_len for name, _ in rows), default=0) + 2, page.width // 2)
    lines: list[Text] = []
    for row in columns(rows):
        if len(lines) + len(wrapped := page.wrap(row, 2, hang)) <= room:
            lines += wrapped
    return lines


def _time(report: Report, page: Page) -> list[Text]:
    if (split := report.step_time) is None:
        return []
    title = f"Time (rank {split.rank})" if report.ranks > 1 else "Time"
    rates = page.wrap(plain(report.throughput), 1) if report.throughput else []
    return page.section(title, [*page.wrap(in_one_line(split), 2), *rates])


def _not_covered(report: Report, page: Page) -> list[Text]:
    damage = [plain(f"Damaged ({why}): {file}", "red") for file, why in report.damaged.items()]
    lines = []
    if report.unrecorded_ranks:
        missing = (
            f"No data from {name_ranks(report.unrecorded_ranks)}: not watched, or on another disk."
        )
        lines += page.wrap(plain(missing, "yellow"), 2)
    if report.unreadable:
        lines += page.wrap(plain(permission_message(", ".join(report.unreadable)), "yellow"), 3)
    for entries, limit, noun in [
        (damage, _MAX_PROBLEMS, "damaged file"),
        (list(map(_gap, report.gaps)), _MAX_PROBLEMS, "gap"),
        (list(map(_uncovered, report.uncovered)), _MAX_UNCOVERED, "reason"),
    ]:
        lines += [line for entry in entries[:limit] for line in page.wrap(entry, 2)]
        if len(entries) > limit:
            lines.append(plain(f"and {counted(len(entries) - limit, f'more {noun}')}", "dim"))
    if report.unchecked_files:
        unchecked = counted(report.unchecked_files, "file")
        lines.append(plain(f"{unchecked} not checked for damage, to save time.", "dim"))
    return lines


def _gap(gap: DroppedSteps) -> Text:
    what = _DROPPED.get(gap.what, gap.what)
    return plain(f"Gap in {what}, steps {gap.step:,}–{gap.last_step:,}: {gap.reason}", "yellow")


def _uncovered(group: CoverageGap) -> Text:
    names = Text(", ").join(_name(name) for name in group.names[:2])
    if len(group.names) > 2:
        names.append(f" and {len(group.names) - 2:,} more")
    if group.signals:
        names.append_text(plain(f" ({', '.join(group.signals)})", "dim"))
    return Text.assemble(names, ": ", plain(group.reason))


def _cost(report: Report) -> Text:
    facts = [f"{size(report.disk_bytes)} on disk"]
    if cost := report.cost:
        per_step = cost.hook_ms_per_step + cost.writer_ms_per_step
        facts[:0] = [f"about {cost.share:.1%} of wall time", f"{per_step:,.2f} ms a step"]
        once = [f"{kind} {s:,.2f} s" for kind, s in cost.one_off_seconds.items() if s >= 0.005]
        facts += [f"once: {', '.join(once)}"] if once else []
    return plain(" · ".join(facts))


def _name(name: str) -> Text:
    return plain(short_name(name, _MAX_NAME) or "(model)")
