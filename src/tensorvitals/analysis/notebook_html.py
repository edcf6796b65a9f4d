"""Renders a report as the HTML fragment that a notebook shows for a `Recording`.

The fragment has no script and inherits its colours, so it works in a saved notebook and any theme.
"""

import math
from html import escape

from tensorvitals.analysis.headlines import Headline
from tensorvitals.analysis.losses import Loss
from tensorvitals.analysis.report import Report
from tensorvitals.core.findings import Finding
from tensorvitals.core.utils.permissions import permission_message

_MAX_FINDINGS = 5
_WIDTH = 200
_HEIGHT = 30
_NO_MATHS = "tex2jax_ignore mathjax_ignore"  # or a name between dollar signs would be typeset
_COLORS = {"error": "#e2500c", "warning": "#c98500", "note": "#8a93a1"}


def as_html(report: Report) -> str:
    steps = "no steps" if report.last_step is None else f"steps {report.first_step:,}–"
    steps += "" if report.last_step is None else f"{report.last_step:,}"
    parts = [
        f"<div><b>{_text(report.name)}</b> · {_text(report.imported_from or report.state)}"
        f" · {steps}</div>",
        *map(_loss, report.losses),
        *map(_headline, report.headlines),
        f"<div>{_text(str(report.throughput))}</div>" if report.throughput else "",
        *map(_finding, report.findings[:_MAX_FINDINGS]),
    ]
    if (more := len(report.findings) - _MAX_FINDINGS) > 0:
        parts.append(f"<div>{more:,} more in <code>.findings</code></div>")
    if not any(finding.is_alarm for finding in report.findings):
        parts.append("<div>No alarm.</div>")
    parts += (
        f"<div>{_text(f'{file} is damaged: {why}')}</div>" for file, why in report.damaged.items()
    )
    if report.unreadable:
        parts.append(f"<div>{_text(permission_message(', '.join(report.unreadable)))}</div>")
    return f'<div class="{_NO_MATHS}" style="display:grid;gap:6px">{"".join(parts)}</div>'


def _finding(finding: Finding) -> str:
    style = "margin:0;padding:2px 10px;white-space:pre-wrap;border-left:3px solid "
    style += _COLORS[finding.severity]
    return f'<pre style="{style}">{_text(f"{finding.severity}: {finding}")}</pre>'


def _headline(headline: Headline) -> str:
    facts = ", ".join(f"{label} {value:.4g}".strip() for label, value, _ in headline.facts())
    return f"<div>{_text(headline.name)} {facts}</div>"


def _loss(loss: Loss) -> str:
    finite = [value for value in loss.curve if math.isfinite(value)]
    low = min(finite, default=0)
    high = max(finite, default=0)
    path = ""
    pen = "M"
    for index, value in enumerate(loss.curve):
        if math.isfinite(value):
            x = 1 + (_WIDTH - 2) * index / max(len(loss.curve) - 1, 1)
            y = 1 + (_HEIGHT - 2) * (high - value) / (high - low or 1)
            path += f"{pen}{x:.1f} {y:.1f}"
        pen = "L" if math.isfinite(value) else "M"
    faults = f", {loss.nonfinite:,} not finite" if loss.nonfinite else ""
    name = f"{loss.name} ({loss.module})" if loss.module else loss.name
    return (
        f'<div><svg width="{_WIDTH}" height="{_HEIGHT}" style="vertical-align:middle">'
        f'<path d="{path}" fill="none" stroke="#2b8bd0" stroke-width="1.5"/></svg> '
        f"{_text(name)} {loss.first:.4g} → {loss.last:.4g}{faults}</div>"
    )


def _text(text: str) -> str:
    return escape(text.encode(errors="backslashreplace").decode())
