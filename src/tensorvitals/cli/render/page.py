"""Lays out sections of text to the width of the terminal."""

from collections.abc import Sequence

from rich.console import Console
from rich.text import Text

from tensorvitals.cli.output import section

SEVERITY_STYLES = {"error": "red", "warning": "yellow", "note": ""}
_MAX_WIDTH = 100
_MIN_WIDTH = 40
_INDENT = 2


class Page:
    """Wraps and indents text to the width of the terminal."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self.width = min(max(console.width, _MIN_WIDTH), _MAX_WIDTH) - _INDENT

    def section(self, title: str, lines: Sequence[Text]) -> list[Text]:
        return [Text(), *section(title, lines)] if lines else []

    def wrap(self, text: Text, max_lines: int, hang: int = 2) -> list[Text]:
        """Wrap a line with a hanging indent, and truncate it after `max_lines`."""
        if text.cell_len <= self.width:
            return [text]
        text = text[: self.width * (max_lines + 1)]
        first = text.wrap(self._console, self.width, overflow="fold")[0]
        rest = text[len(first) :]
        rest = rest[len(rest.plain) - len(rest.plain.lstrip()) :]
        others = rest.wrap(self._console, self.width - hang, overflow="fold")
        lines = [first, *(Text(" " * hang) + line for line in others)]
        for line in lines:
            line.rstrip()
        if len(lines) > max_lines:
            lines[max_lines - 1].truncate(self.width - 1, overflow="crop")
            lines[max_lines - 1].append("…")
        return lines[:max_lines]
