"""Formats counts, names, paths, durations and sizes for findings and commands."""

import linecache
import re
from collections.abc import Sequence
from pathlib import Path

from tensorvitals.core.secrets.redact import redact_text

_WRAPPERS = {"model", "base_model", "base_layer", "module", "_orig_mod", "default"}


def counted(count: int, noun: str) -> str:
    """Return a phrase such as "1 step" or "1,200 steps"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def first_few(names: Sequence[str], most: int) -> str:
    """Join the first `most` names, and say how many more there are."""
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


class StepRanges:
    """Collects rising step numbers. `str` gives "step 3" or "5 steps: 3, 7–10"."""

    _MOST = 12  # ranges that are listed

    def __init__(self) -> None:
        self.count = 0
        self.first = 0
        self.last = 0
        self._ranges: list[list[int]] = []

    def add(self, step: int) -> None:
        if self._ranges and self._ranges[-1][-1] == step - 1:
            self._ranges[-1][1:] = [step]
        elif len(self._ranges) < self._MOST:
            self._ranges.append([step])
        self.count += 1
        self.first = self._ranges[0][0]
        self.last = step

    def __str__(self) -> str:
        if self.count == 1:
            return f"step {self.first}"
        listed = ", ".join("–".join(map(str, ends)) for ends in self._ranges)
        more = f", and others up to {self.last}" if self.last > self._ranges[-1][-1] else ""
        return f"{self.count:,} steps: {listed}{more}"


def printable(text: str) -> str:
    """Escape the control characters that a terminal would interpret."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def module_label(where: str) -> str:
    """Return a module's name for use in a sentence, also for the root or a `Sequential` index."""
    return f"module {where}" if where.isdigit() else where or "the model"


def short_name(name: str, width: int) -> str:
    """Shorten a dotted name to `width`. Its numbers are kept, and as much of its end as fits."""
    parts = name.split(".")
    is_kept = [True] * len(parts)
    is_number = [any(map(str.isdigit, part)) for part in parts]
    droppable = [at for at in range(len(parts) - 1) if not is_number[at]]
    # Wrappers go first. The word before a bare number says what it counts, so it stays longer.
    droppable.sort(
        key=lambda at: (parts[at] not in _WRAPPERS, at == len(parts) - 2, parts[at + 1].isdigit())
    )
    text = name
    for at in droppable:
        if len(text) <= width:
            break
        is_kept[at] = False
        shown = (part if kept else "…" for part, kept in zip(parts, is_kept, strict=True))
        text = re.sub(r"\.?…[.…]*", "…", ".".join(shown))
    head = width // 2
    return text if len(text) <= width else f"{text[:head]}…{text[head + 1 - width :]}"


def short_path(path: Path) -> str:
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def duration(seconds: float) -> str:
    for unit, length, least in (("days", 86400, 2), ("h", 3600, 2), ("min", 60, 5)):
        if seconds >= least * length:
            return f"{seconds / length:,.0f} {unit}"
    if seconds >= 1:
        return f"{seconds:.0f} s" if seconds >= 10 else f"{seconds:.1f} s"
    return f"{1000 * seconds:.0f} ms" if seconds >= 0.01 else f"{1000 * seconds:.2g} ms"


def size(count: float) -> str:
    """Format a number of bytes, as in "1.5 MiB"."""
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
        if abs(count) < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1024
    return f"{count:,.0f} PiB"


def code_at(source: str | None) -> str:
    """Return the redacted line of code at `source`, which is "file:line"."""
    file, _, line = (source or ":0").rpartition(":")
    return redact_text(linecache.getline(file, int(line)).strip())[:200]
