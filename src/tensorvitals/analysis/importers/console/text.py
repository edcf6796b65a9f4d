"""Turns terminal output into plain lines, one for each thing that was logged."""

import re
from collections.abc import Iterator

from tensorvitals.analysis.importers.tabular import is_axis
from tensorvitals.core.metric_roles import is_loss

MAX_LINE = 20_000  # characters; a longer line is data or a config

# Colours and cursor movements, also with the escape character lost or spelled out.
_ESCAPE = re.compile(
    r"(?:\x1b|\^\[|\\x1b|\\033|#033|␛)\[[\d;?]{0,30}[A-Za-z]|\[\d\d?(?:;\d{1,3}){0,8}m(?![\]s])"
)
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f]+")
_AFTER_BAR = re.compile(r"(?:(?<=it/s\])|(?<=s/it\]))(?=[^\n])")
_INDENTED_PAIR = re.compile(r"[ \t]+[A-Za-z][\w/.@ ()-]{0,80}[=:] ?[-+\w.,]{1,30}")
_TABLE_ROW = re.compile(r"\| ( *)([\w/.-]+(?: [\w/.-]+){0,5}) +\| ([^|]*)\|")
_COLUMN_NAME = re.compile(r"[A-Za-z][\w/@.()-]*")


def clean_lines(text: str) -> Iterator[str]:
    """Yield the lines without colours. A block with one value on each line becomes one line."""
    text = _CONTROL.sub(" ", _ESCAPE.sub("", text)).replace("\xa0", " ").replace("\u2212", "-")
    lines = (line.rstrip() for line in _AFTER_BAR.sub("\n", text).split("\n"))
    return _join_blocks(_name_columns(line for line in lines if 0 < len(line) <= MAX_LINE))


def _name_columns(lines: Iterator[str]) -> Iterator[str]:
    """Write the column names before the numbers of a table's rows, as for Ultralytics."""
    names: list[str] = []
    for line in lines:
        words = line.split()
        if len(words) > 1 and is_axis(words[0]) and any(map(is_loss, words)):
            if all(map(_COLUMN_NAME.fullmatch, words)):
                names = words
                continue
        elif names and len(words) >= len(names):
            cells = [word.rstrip(":") for word in words[: len(names)]]
            if all(cell[:1].isdigit() or cell in ("nan", "inf") for cell in cells):
                yield " | ".join(map("=".join, zip(names, cells, strict=True)))
                continue
        yield line


def _join_blocks(lines: Iterator[str]) -> Iterator[str]:
    """Join indented pairs to the line above, and the rows of a table of names and values."""
    block: list[str] = []
    section = ""
    for line in lines:
        if row := _TABLE_ROW.fullmatch(line):
            indent, name, value = row.groups()
            if name.endswith("/"):
                section = name
            else:
                block.append(f"{section if indent else ''}{name}={value.strip()}")
        elif _INDENTED_PAIR.fullmatch(line) and not is_axis(re.split("[=:]", line)[0]):
            block.append(line)
        else:
            if block:
                yield " | ".join(block)
            block = [line]
    if block:
        yield " | ".join(block)
