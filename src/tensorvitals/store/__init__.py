"""The run folder: the only code that knows its format, which docs/format.md describes."""

from tensorvitals.store.read.history import History, RecordedStep
from tensorvitals.store.read.reader import RunReader
from tensorvitals.store.read.source import RunSource
from tensorvitals.store.write.open_run import open_run
from tensorvitals.store.write.writer import RunWriter

__all__ = ["History", "RecordedStep", "RunReader", "RunSource", "RunWriter", "open_run"]
