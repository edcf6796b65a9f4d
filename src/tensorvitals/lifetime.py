"""Ends each run exactly once: when asked, or at exit, and never from a forked child."""

import atexit
import os
import sys
from collections.abc import Callable
from typing import Protocol

from tensorvitals.console import warn
from tensorvitals.journal import Journal


class Attached(Protocol):
    def close(self) -> None: ...
    def detach(self) -> None: ...


class Lifetime:
    def __init__(self, journal: Journal) -> None:
        self.is_forked = False
        # Held weakly, so that a run that nobody closes does not keep its model in memory.
        self.watcher: Callable[[], Attached | None] = lambda: None
        self._journal = journal
        self._has_warned = False

    @property
    def is_open(self) -> bool:
        return self in _open

    def end(self, error: BaseException | None) -> None:
        if _open.pop(self, None) is None:
            return
        try:
            if (watcher := self.watcher()) is not None:
                watcher.close()
        finally:
            self._journal.close(*_outcome(error))

    def warn_forked_once(self) -> None:
        if not self._has_warned:
            self._has_warned = True
            warn("a forked process cannot log to its parent's run. The parent's log goes on.")


_open: dict[Lifetime, bool] = {}


def begin(journal: Journal) -> Lifetime:
    lifetime = Lifetime(journal)
    _open[lifetime] = True
    return lifetime


def _outcome(error: BaseException | None) -> tuple[str, str | None]:
    if error is None or (isinstance(error, SystemExit) and not error.code):
        return "finished", None
    if isinstance(error, KeyboardInterrupt):
        return "interrupted", None
    return "failed", f"{type(error).__name__}: {error}"


@atexit.register
def _end_all() -> None:
    # At a prompt the last exception is merely the last typo.
    error = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
    for lifetime in list(_open):
        lifetime.end(error)


def _let_go_in_child() -> None:
    """The child has no writer thread, and may have inherited its locks in use."""
    while _open:
        lifetime, _ = _open.popitem()
        lifetime.is_forked = True
        if (watcher := lifetime.watcher()) is not None:
            watcher.detach()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_let_go_in_child)
