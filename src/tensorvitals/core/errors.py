"""The exceptions that tensorvitals raises."""

from typing import TYPE_CHECKING

from tensorvitals.core.secrets.redact import redact_text

if TYPE_CHECKING:
    from tensorvitals.core.findings import Finding


class Error(Exception):
    """Base of every error that tensorvitals raises on purpose."""

    def __str__(self) -> str:
        # A message may quote an argument, or another error.
        return redact_text(super().__str__())


class UsageError(Error, ValueError):
    """An argument is wrong, or a call came at the wrong time."""


class ReadError(Error):
    """A run, or a file in it, is missing or cannot be read."""


class ReplayError(Error):
    """The step cannot be run again, so nothing can be said about whether it would pass."""


class WriterError(Error):
    """A writer failed that was created with `on_error="raise"`."""


class FaultError(Error):
    """Training was stopped because `on_fault` asked for it.

    Attributes:
        finding: The finding that stopped it, or None if that was on another rank.
    """

    def __init__(self, message: str, finding: "Finding | None" = None) -> None:
        super().__init__(message)
        self.finding = finding
