"""Keeps files that hold training data readable by their owner alone."""

import os
from pathlib import Path

from tensorvitals.core import interrupts


def private_opener(path: str | os.PathLike[str], flags: int) -> int:
    """Open a file so that it is owner-only from its creation. Pass this to `open` as `opener`."""
    return os.open(path, flags, 0o600)


def make_folder_private(path: Path) -> None:
    """Make a folder owner-only, to protect files that another library creates there."""
    # The folder may be missing, another user's, or on a file system without modes.
    with interrupts.suppress(OSError):
        path.chmod(0o700)


def permission_message(what: object) -> str:
    """Return the message for a part of a run that this user may not read."""
    return (
        f"No permission to read {what}. Files that hold training data are private to the run's "
        "owner, who can share them with chmod."
    )
