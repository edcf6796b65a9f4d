"""The errors that a user can cause."""


class Error(Exception):
    """Base of every error that tensorvitals raises on purpose."""


class UsageError(Error, ValueError):
    """An argument is wrong, or a call came at the wrong time."""


class ReadError(Error):
    """A run, or a file in it, is missing or cannot be read."""
