"""Prints messages and warnings with secrets masked. Neither can end the run."""

import sys
import warnings

from tensorvitals.core import interrupts
from tensorvitals.core.secrets.redact import redact_text


class VitalsWarning(UserWarning):
    """A part of tensorvitals failed or is unavailable, and training continues."""


def info(text: str) -> None:
    # A closed or full stderr is no reason to stop training.
    with interrupts.suppress(OSError, ValueError, AttributeError):
        sys.stderr.write(f"tensorvitals: {redact_text(text)}\n")
        sys.stderr.flush()


def warn(text: str) -> None:
    try:
        warnings.warn(f"tensorvitals: {redact_text(text)}", VitalsWarning, stacklevel=2)
    except VitalsWarning:
        # `-W error` must not let a monitoring failure end the user's run.
        info(text)
