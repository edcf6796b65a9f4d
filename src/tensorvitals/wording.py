"""Phrases that findings, advice and the commands have in common."""

from collections.abc import Sequence
from pathlib import Path


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def first_few(names: Sequence[str], most: int) -> str:
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def named(where: str) -> str:
    """A layer of a bare Sequential has only a number for a name."""
    return f"module {where}" if where.isdigit() else where or "the model"


def short_path(path: Path) -> str:
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)
