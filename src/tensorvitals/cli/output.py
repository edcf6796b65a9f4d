"""Prints for all the commands, and escapes text from a run so that it cannot control a terminal."""

import math
import os
import re
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from tensorvitals.core.secrets.redact import redact_text
from tensorvitals.core.utils import strict_json

# Control characters, line separators, bidirectional overrides and lone surrogates.
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_ASCII = str.maketrans("▁▂▃▄▅▆▇█×–·…", "_.:-=+*#x--~")

BARS = "▁▂▃▄▅▆▇█"  # the heights of a sparkline
STATE_STYLES = {
    "running": "cyan",
    "finished": "green",
    "interrupted": "yellow",
    "failed": "red",
    "killed": "red",
}


def plain(text: object, style: str = "") -> Text:
    """Return one escaped line, in which neither Rich nor the terminal will find markup."""
    return Text(_escape(str(text)), style)


def number(value: float, digits: int = 4) -> str:
    return f"{value:.{digits}g}" if math.isfinite(value) else strict_json.name_of(value)


def new_console() -> Console:
    return Console(highlight=False, markup=False, emoji=False)


def columns(rows: Sequence[Sequence[Text]], right: Iterable[int] = ()) -> list[Text]:
    """Align cells into columns. The columns whose indices are in `right` are right-aligned."""
    widths = [max(cell_len(cell.plain) for cell in column) for column in zip(*rows, strict=True)]
    on_right = set(right)
    lines = []
    for row in rows:
        line = Text()
        for index, (cell, width) in enumerate(zip(row, widths, strict=True)):
            gap = " " * (width - cell_len(cell.plain))
            line += Text.assemble(*((gap, cell) if index in on_right else (cell, gap)), "  ")
        line.rstrip()
        lines.append(line)
    return lines


def indented(lines: Iterable[Text]) -> list[Text]:
    return [Text("  ") + line for line in lines]


def section(title: str, lines: Sequence[Text]) -> list[Text]:
    """Return a bold title with the lines indented under it, or nothing if there are no lines."""
    return [plain(title, "bold"), *indented(lines)] if lines else []


def print_lines(lines: Iterable[Text]) -> None:
    console = new_console()
    with console.capture() as capture:
        console.print(Text("\n").join(lines), soft_wrap=True)
    text = capture.get()
    write(text if console.encoding.startswith("utf") else text.translate(_ASCII))


def print_json(value: Any) -> None:
    write(strict_json.dumps(value, indent=2) + "\n")


def write(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    try:
        sys.stdout.write(text.encode(encoding, "backslashreplace").decode(encoding))
        sys.stdout.flush()
    except BrokenPipeError:
        # The pipe was closed, as by `head`. Redirect stdout, or the flush at exit fails too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(0)


def print_error(text: str) -> None:
    lines = redact_text(text).split("\n")
    sys.stderr.write("".join(f"{_escape(line)}\n" for line in lines))


def _escape(text: str) -> str:
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text)
