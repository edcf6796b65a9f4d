"""The interface through which a run folder, or another tool's log, is read."""

import dataclasses
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from pathlib import Path
from typing import TYPE_CHECKING

import pyarrow as pa

from tensorvitals.core import interrupts
from tensorvitals.core.errors import UsageError
from tensorvitals.core.findings import Finding
from tensorvitals.core.records import PROBES, SIGNALS, Epoch, Media
from tensorvitals.core.saved_tensor import SavedTensor
from tensorvitals.store.format.jsonl import Document
from tensorvitals.store.format.layout import NO_LIMIT, Attempt
from tensorvitals.store.format.profiles import StoredProfile
from tensorvitals.store.format.schemas import Column
from tensorvitals.store.read.step_set import ALL_STEPS, StepSet

if TYPE_CHECKING:
    from tensorvitals.samples import Samples

Ranks = Collection[int] | None
RowTest = Callable[[pa.RecordBatch], Column]
TensorTest = Callable[[SavedTensor], bool]


@dataclasses.dataclass(frozen=True)
class TableSource:
    """One attempt's part of a table, for an engine that reads Parquet by itself."""

    files: list[Path]  # sealed, and found intact
    live_rows: list[pa.RecordBatch]
    superseded_from: int


class RunSource(ABC):
    """Serves the records of one run. `RunReader` and the importers' readers implement it.

    The defaults are those of an imported log that has no records of that kind.
    """

    imported_from: str | None = None  # the format, if it is another tool's log
    unreadable: frozenset[str] = frozenset()  # the files met so far that this user may not read

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self.damage: dict[str, str] = {}  # why each file, of those read so far, cannot be used

    @abstractmethod
    def manifest(self) -> Document:
        """Return the run's description, which has at least its "name" and "config"."""

    @abstractmethod
    def ranks(self) -> list[int]:
        """Return the ranks that have records, in order."""

    @abstractmethod
    def first_step(self) -> int:
        """Return the step at which the run began."""

    @abstractmethod
    def last_step(self, ranks: Ranks = None) -> int | None:
        """Return the last step that any of the ranks reached, or None if there is none."""

    @abstractmethod
    def step_chunks(
        self, rank: int, of: Collection[str] = ("stats",), whole_steps: bool = False
    ) -> list[range]:
        """Split a rank's steps, in order, into chunks that each take little memory to read.

        `whole_steps` leaves out the last step of a process that has not ended it.
        """

    @abstractmethod
    def rows(
        self,
        table: str,
        steps: StepSet = ALL_STEPS,
        ranks: Ranks = None,
        keep: RowTest | None = None,
    ) -> pa.RecordBatch:
        """Return a table's rows by step, then rank, then as they were written."""

    @abstractmethod
    def events(self, kind: str, ranks: Ranks = None) -> list[Document]:
        """Return the payloads of one kind, each with its "rank", by rank and then as written.

        Of "cost" and "coverage" there is the latest of each attempt.
        """

    def current(self) -> "RunSource":
        """Return a source that sees everything recorded so far."""
        return self

    def world_size(self) -> int:
        """Return the most ranks that the run has had, recorded here or not."""
        return self.ranks()[-1] + 1

    def attempts(self, ranks: Ranks = None) -> list[Attempt]:
        return []

    def status(self, attempt: Attempt) -> Document:
        return self.run_status()

    def run_status(self) -> Document:
        """Return the status of the process whose state is that of the run."""
        return {"state": "imported"}

    def signals(self) -> tuple[str, ...]:
        """Return the built-in signals, followed by those of the probes of any attempt."""
        declared = (e["data"]["signals"] for e in self.events("fact") if e["kind"] == PROBES)
        return (*SIGNALS, *dict.fromkeys(signal for names in declared for signal in names))

    def sources(self, table: str) -> list[TableSource]:
        return [TableSource([], [self.rows(table)], NO_LIMIT)]

    def findings(self) -> list[Finding]:
        """Return the findings that were stored while the run trained."""
        return []

    def compared_runs(self) -> dict[str, list[str]]:
        """Return the names of each run's metrics, if this is a table that compares several runs."""
        return {}

    def epochs(self) -> list[Epoch]:
        """Return the epochs of the lowest rank that has any."""
        return []

    def media(self, ranks: Ranks = None) -> list[Media]:
        """Return the media by step, then rank, then as written. Their files are read lazily."""
        return []

    def tensors(
        self, steps: StepSet = ALL_STEPS, ranks: Ranks = None, keep: TensorTest | None = None
    ) -> list[SavedTensor]:
        """Return the dumped tensors by step, then rank, then execution order. No value is read."""
        return []

    def dumped_steps(self) -> list[int]:
        return sorted({tensor.step for tensor in self.tensors()})

    def graph_ops(self, rank: int) -> list[Document]:
        """Return the ops of a rank's latest graph."""
        return []

    def profiles(self) -> list[StoredProfile]:
        """Return the profiles oldest first, including those of steps that a resume superseded."""
        return []

    def sample_names(self) -> list[str]:
        """Return the names of the samples, in the order in which they were first logged."""
        return []

    def samples(self, name: str) -> "Samples":
        """Return the rows by rank, then by attempt, then as they were kept."""
        names = ", ".join(map(repr, self.sample_names()))
        remedy = f"It has {names}." if names else "Keep some with run.log_samples."
        raise UsageError(f"{self.path} has no samples named {name!r}. {remedy}")

    def check_files(self, byte_limit: int) -> int:
        """Check the tables for damage, reading about `byte_limit` at most.

        Returns the number of files left unread.
        """
        return 0

    def disk_bytes(self) -> int:
        total = 0
        for folder, _, names in os.walk(self.path):
            for name in names:
                with interrupts.suppress(OSError):
                    total += os.stat(f"{folder}/{name}").st_size  # noqa: PTH116 (far cheaper)
        return total
