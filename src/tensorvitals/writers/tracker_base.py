"""The base class and helpers of the writers for experiment trackers."""

from __future__ import annotations

import contextlib
import copy
import importlib
import inspect
import random
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from tensorvitals.core.errors import UsageError
from tensorvitals.core.records import Media
from tensorvitals.core.secrets.redact import redact_command
from tensorvitals.writers.base import RunInfo, Writer
from tensorvitals.writers.common import FailureReporter, rank_suffix


class TrackerWriter(Writer):
    """A writer for a tracker, whose client library may reject a media item."""

    _failures: FailureReporter

    def __deepcopy__(self, memo: object) -> TrackerWriter:
        """Return a shallow copy, since the tracker's connection cannot be copied."""
        return copy.copy(self)

    def write_media(self, media: Media) -> None:
        """Write a media item. If the tracker rejects it, warn and keep writing metrics."""
        try:
            self._write_media(media)
        except Exception as error:
            if self.on_error == "raise":
                raise
            detail = f"{media.name!r}: {type(error).__name__}: {error}"
            self._failures.report(f"a {media.kind} was refused", detail)

    def _write_media(self, media: Media) -> None:
        raise NotImplementedError


class SavedRunId:
    """Stores the id of the tracker's run in the run folder, so that a resume can find it."""

    def __init__(self, writer: Writer, run: RunInfo, service: str) -> None:
        self._run = run
        self._path = Path(run.path, f"{service}{rank_suffix(writer, run)}.id")

    def read(self) -> str | None:
        with contextlib.suppress(OSError, ValueError):
            return (self._path.read_text().strip() or None) if self._run.is_resumed else None
        return None

    def write(self, identifier: str) -> None:
        with contextlib.suppress(OSError):  # the run has already warned of an unwritable folder
            self._path.write_text(f"{identifier}\n")


def command_has_secret() -> bool:
    """Return whether the command line, which trackers upload unmasked, holds a secret."""
    return redact_command(sys.argv) != sys.argv


def require(module: str, extra: str) -> Any:
    """Import a client library on the user's thread, where it can set hooks and race no import."""
    state = random.getstate()  # importing Comet consumes random numbers
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UsageError(
            f'This writer needs {module} ({error}). Install it: pip install "tensorvitals[{extra}]"'
        ) from error
    finally:
        random.setstate(state)


def check_keywords(argument: str, given: Any, function: Callable[..., Any]) -> dict[str, Any]:
    """Return a copy of the keywords, if `function` takes them."""
    if not isinstance(given, Mapping | None):
        raise UsageError(f"{argument} takes a dict, but got a {type(given).__name__}.")
    known = inspect.signature(function).parameters
    if unknown := [key for key in given or {} if key not in known]:
        raise UsageError(f"{argument} has no {unknown[0]!r}. It takes {', '.join(known)}.")
    return dict(given or {})


def check_texts(**given: Any) -> None:
    for argument, value in given.items():
        if not isinstance(value, str | None):
            raise UsageError(f"{argument} takes a string, but got a {type(value).__name__}.")
