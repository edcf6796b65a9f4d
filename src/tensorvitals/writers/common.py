"""Helpers for several writers: epoch numbers, failure warnings and argument checks."""

import bisect
import math
import numbers
from collections.abc import Iterator, Mapping
from typing import Any

from tensorvitals.core.errors import UsageError, WriterError
from tensorvitals.core.findings import SEVERITIES, Finding
from tensorvitals.core.utils.console import warn
from tensorvitals.writers.base import RunInfo, Writer

_MAX_WARNINGS = 5


class EpochCounter:
    """Maps a step to its epoch, also for values that arrive after that epoch has ended."""

    def __init__(self, first: int) -> None:
        self._first = first
        self._last_steps: list[int] = []

    @property
    def current(self) -> int:
        return self._first + len(self._last_steps)

    def end(self, step: int) -> None:
        self._last_steps.append(step)

    def of(self, step: int) -> int:
        return self._first + bisect.bisect_left(self._last_steps, step)


class FailureReporter:
    """Warns of a writer's recoverable failures: once for each reason, and of the total at close."""

    def __init__(self, writer: Writer) -> None:
        self._label = type(writer).__name__
        self._raises = writer.on_error == "raise"
        self._reported: set[str] = set()
        self._count = 0

    def report(self, reason: str, detail: str = "") -> None:
        text = f"{reason} ({detail})" if detail else reason
        if self._raises:
            raise WriterError(text)
        self._count += 1
        if reason not in self._reported and len(self._reported) < _MAX_WARNINGS:
            self._reported.add(reason)
            warn(
                f"the writer {self._label}: {text}. It keeps running, and warns of this only once."
            )

    def warn_of_total(self) -> None:
        if self._count > len(self._reported):
            warn(f"the writer {self._label} failed {self._count:,} times in total.")


def rank_suffix(writer: Writer, run: RunInfo) -> str:
    """Return the suffix that keeps the ranks' files apart when several ranks write."""
    is_shared = writer.ranks is None or len(writer.ranks) > 1
    return f"-rank{run.rank}" if is_shared and run.rank else ""


def flatten(config: Mapping[str, Any], separator: str = ".") -> Iterator[tuple[str, Any]]:
    """Yield each setting of a nested config, named by the path of its keys."""
    for key, value in config.items():
        if isinstance(value, Mapping) and value:
            for name, setting in flatten(value, separator):
                yield f"{key}{separator}{name}", setting
        else:
            yield str(key), value


def reaches(finding: Finding, severity: str) -> bool:
    """Return whether a finding has at least the given severity."""
    return SEVERITIES.index(finding.severity) >= SEVERITIES.index(severity)


def check_severity(argument: str, value: Any) -> str:
    if value not in SEVERITIES:
        raise UsageError(f'{argument} takes "note", "warning" or "error", but got {value!r}.')
    return str(value)


def check_seconds(argument: str, value: Any) -> float:
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not (is_number and 0 < float(value) < math.inf):
        raise UsageError(f"{argument} takes a positive number of seconds, but got {value!r}.")
    return float(value)
