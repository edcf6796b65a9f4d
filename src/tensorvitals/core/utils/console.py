"""Messages to the person training, with secrets masked. None of them can end the run."""

import sys
import warnings

from tensorvitals.core import interrupts
from tensorvitals.core.secrets.redact import redact_text


class VitalsWarning(UserWarning):
    """Something of ours failed or is missing, and training goes on."""


def info(text: str) -> None:
    # A closed or full stderr is no reason to stop training.
    with interrupts.suppress(OSError, ValueError, AttributeError):
        sys.stderr.write(f"tensorvitals: {redact_text(text)}\n")
        sys.stderr.flush()


def warn(text: str) -> None:
    try:
        warnings.warn(f"tensorvitals: {redact_text(text)}", VitalsWarning, stacklevel=2)
    except VitalsWarning:
        # `-W error` would turn our trouble into the end of the user's run.
        info(text)
