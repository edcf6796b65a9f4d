"""The run folder: the only code that knows its format, which docs/format.md describes."""

from tensorvitals.store.history import History, RecordedStep
from tensorvitals.store.opening import open_run
from tensorvitals.store.reader import RunReader
from tensorvitals.store.writer import RunWriter

__all__ = ["History", "RecordedStep", "RunReader", "RunWriter", "open_run"]
