"""Renders the result of `tensorvitals audit`."""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from rich.console import Console
from rich.text import Text

from tensorvitals.analysis.report import Report
from tensorvitals.cli.output import plain
from tensorvitals.cli.render.checklist import checklist_in_full
from tensorvitals.cli.render.page import SEVERITY_STYLES, Page
from tensorvitals.core.findings import Finding
from tensorvitals.core.secrets.redact import redact_text
from tensorvitals.core.utils.formatting import counted, short_path

if TYPE_CHECKING:
    from tensorvitals.capture.supervision.example import ExampleToken

_MAX_LINES = 8  # of one wrapped entry
_MAX_SPANS = 12
_TOKENS_AT_EACH_END = 24
_STYLES = {"supervised": "green", "masked": "", "padded": "dim", "padded, supervised": "red"}


def render(
    reports: Sequence[Report],
    stopped: str | None,
    example: "list[ExampleToken] | None",
    pieces: list[str] | None,
    console: Console,
) -> list[Text]:
    """Return the lines to print. `pieces` is the text of each token of `example`, if known."""
    page = Page(console)
    lines = page.section("One example, as the loss sees it", _example(example or [], pieces, page))
    for report in reports:
        findings = [line for finding in report.findings for line in _finding(finding, page)]
        checks = checklist_in_full(report.checks, page, _MAX_LINES)
        lines += page.section(f"Audit of {short_path(Path(report.path))}", checks)
        lines += page.section("Findings", findings)
    alarms = sum(finding.is_alarm for report in reports for finding in report.findings)
    verdict = (
        plain(f"{counted(alarms, 'alarm')}.", "red") if alarms else plain("No alarm.", "green")
    )
    ending = f" The script was stopped {stopped}." if stopped else " The script ended by itself."
    return [*lines, Text(), Text.assemble(verdict, plain(ending))]


def _finding(finding: Finding, page: Page) -> list[Text]:
    headline, *details = str(finding).split("\n")
    headline = headline if finding.is_alarm else f"Note: {headline}"
    lines = page.wrap(plain(headline, SEVERITY_STYLES[finding.severity]), _MAX_LINES)
    return lines + [line for text in details for line in page.wrap(plain(text), _MAX_LINES, 4)]


def _example(example: "list[ExampleToken]", pieces: list[str] | None, page: Page) -> list[Text]:
    """Return one entry for each span of tokens that the loss treats alike, and one pairing."""
    texts = pieces or [str(token["id"]) for token in example]
    states = [
        "padded, supervised" if t["is_padding"] and t["state"] == "supervised" else t["state"]
        for t in example
    ]
    spans = [list(span) for _, span in itertools.groupby(range(len(states)), states.__getitem__)]
    width = max(map(len, states), default=0) + 2
    lines = []
    for span in spans[:_MAX_SPANS]:
        state = states[span[0]]
        places = f"{span[0]}-{span[-1]}" if len(span) > 1 else str(span[0])
        label = plain(f"{state:<{width}}{places:>9}  ", _STYLES[state])
        text = _joined([texts[index] for index in span], "" if pieces else " ")
        entry = Text.assemble(label, plain(text))
        lines += page.wrap(entry, _MAX_LINES, label.cell_len)
    if len(spans) > _MAX_SPANS:
        lines.append(plain(f"and {counted(len(spans) - _MAX_SPANS, 'more span')}", "dim"))
    return lines + _pairing(example, texts, page)


def _joined(texts: list[str], separator: str) -> str:
    if len(texts) > 3 and len(set(texts)) == 1:
        return f"{texts[0]} ×{len(texts)}"
    if len(texts) > 2 * _TOKENS_AT_EACH_END:
        texts = [*texts[:_TOKENS_AT_EACH_END], " … ", *texts[-_TOKENS_AT_EACH_END:]]
    return redact_text(separator.join(texts))


def _pairing(example: "list[ExampleToken]", texts: list[str], page: Page) -> list[Text]:
    """Show what the first supervised position is trained to predict."""
    at = next((i for i, token in enumerate(example) if token["target"] is not None), None)
    if at is None:
        return []
    target = example[at]["target"]
    known = (text for token, text in zip(example, texts, strict=True) if token["id"] == target)
    wanted = next(known, f"class {target}")
    line = f"At position {at}, {texts[at]!r} is trained to predict {wanted!r}."
    return page.wrap(plain(line), 2)
