"""Renders the audit's checklist, for `audit` and `report`."""

from collections.abc import Sequence

from rich.text import Text

from tensorvitals.analysis.checklist import Check
from tensorvitals.cli.output import columns, plain
from tensorvitals.cli.render.page import Page

_STYLES = {"failed": "red", "note": "yellow", "passed": "green", "not applicable": "dim"}
_LABELS = {"not applicable": "n/a"}


def checklist_in_full(checks: Sequence[Check], page: Page, max_lines: int) -> list[Text]:
    """Return each check with its details, in at most `max_lines`."""
    labels = [
        [plain(_LABELS.get(check.status, check.status), _STYLES[check.status]), plain(check.kind)]
        for check in checks
    ]
    rows = [[*label, plain("; ".join(c.details))] for label, c in zip(labels, checks, strict=True)]
    hang = sum(max(cell.cell_len for cell in column) + 2 for column in zip(*labels, strict=True))
    lines = [line for row in columns(rows) for line in page.wrap(row, max_lines, hang)]
    return lines + _hint(checks, page)


def checklist_in_brief(checks: Sequence[Check], page: Page) -> list[Text]:
    """Return the kinds that have each status."""
    lines = []
    for status, style in _STYLES.items():
        if kinds := [check.kind for check in checks if check.status == status]:
            label = plain(f"{status.capitalize()}: ", style)
            lines += page.wrap(Text.assemble(label, ", ".join(kinds)), 3)
    return lines + _hint(checks, page)


def _hint(checks: Sequence[Check], page: Page) -> list[Text]:
    if not any(check.needs_command for check in checks):
        return []
    return page.wrap(plain("Some experiments did not run. Run: tensorvitals audit SCRIPT ARGS"), 2)
