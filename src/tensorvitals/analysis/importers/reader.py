"""Serves another tool's log from memory, as a `RunSource`."""

from collections.abc import Collection
from pathlib import Path

import numpy as np
import pyarrow as pa

from tensorvitals.analysis.importers import formats, search
from tensorvitals.analysis.importers.log import MIN_UNIX_TIME, Log, Points
from tensorvitals.analysis.importers.mindspore.reader import DumpReader
from tensorvitals.core.errors import ReadError
from tensorvitals.core.metric_roles import is_loss
from tensorvitals.core.records import Epoch, Media
from tensorvitals.core.secrets.redact import redact_config, redact_name
from tensorvitals.core.utils import console
from tensorvitals.store import RunSource
from tensorvitals.store.format import schemas
from tensorvitals.store.format.jsonl import Document
from tensorvitals.store.read.source import Ranks, RowTest
from tensorvitals.store.read.step_set import ALL_STEPS, StepSet

_CHUNK_ROWS = 2**18
_NAMES_SHOWN = 12
_NO_LAYERS = (
    "no layers, gradients or batches in such a log, so only its metrics are judged. "
    "vitals.watch(model, optimizer) finds causes."
)
_GOES_BACK = "steps go back with no restart marked, so two runs may be mixed; all values are kept"


def reader_of(found: search.LogFiles, *, warn: bool = True) -> RunSource:
    """Open a log. A MindSpore dump has tensors instead of metrics, and so a reader of its own."""
    return DumpReader(found) if found.dump else ImportedReader(found, warn=warn)


class ImportedReader(RunSource):
    """A snapshot of a log at the time it was read. It has no attempts and no stored findings."""

    def __init__(self, found: search.LogFiles, *, warn: bool = True) -> None:
        super().__init__(found.path)
        self._warn = warn
        self._found = found
        self._stamps = found.stamps()  # before reading, so that a concurrent append is noticed
        self._root = self.path if self.path.is_dir() else self.path.parent
        files = [file.absolute() for file in found.files]
        try:
            self.imported_from, self._contents = formats.read(
                self._root, files, self._note_damage, found.stored_run
            )
        except OSError as error:
            raise ReadError(f"Cannot read {files[0]}: {error.strerror}.") from error
        self._contents.config = redact_config(self._contents.config)
        self._metrics = _metrics(self._contents)
        self._steps = schemas.to_numpy(self._metrics["step"])
        self._ranks = np.flatnonzero(np.bincount(self._contents.points.rank)).tolist()

    def current(self) -> RunSource:
        found = search.log_at(self.path)
        if found is None or found.stamps() == self._stamps:
            return self
        return reader_of(found, warn=self._warn)

    def manifest(self) -> Document:
        own_name = (self.path.resolve() if self.path.name == ".." else self.path).name
        times = self._contents.points.time
        dates = times[(times > MIN_UNIX_TIME) & (times < 100 * MIN_UNIX_TIME)]
        return {
            "name": redact_name(self._contents.title) if self._contents.title else own_name,
            "config": self._contents.config,
            "created": float(dates.min()) if len(dates) else None,
            "imported_from": self.imported_from,
            "read_as": self._read_as(),
            "files": [str(file.absolute()) for file in self._found.files],
        }

    def ranks(self) -> list[int]:
        return list(self._ranks) or [0]

    def first_step(self) -> int:
        return int(self._steps[0]) if len(self._steps) else 0

    def last_step(self, ranks: Ranks = None) -> int | None:
        steps = schemas.to_numpy(self.rows("metrics", ranks=ranks)["step"])[-1:].tolist()
        return max([*steps, *(item.step for item in self.media(ranks))], default=None)

    def step_chunks(
        self, rank: int, of: Collection[str] = ("stats",), whole_steps: bool = False
    ) -> list[range]:
        if "metrics" not in of or not len(self._steps):
            return []
        edges = np.unique(self._steps[::_CHUNK_ROWS]).tolist()
        return list(map(range, edges, [*edges[1:], int(self._steps[-1]) + 1]))

    def rows(
        self,
        table: str,
        steps: StepSet = ALL_STEPS,
        ranks: Ranks = None,
        keep: RowTest | None = None,
    ) -> pa.RecordBatch:
        if table != "metrics" or not len(self._steps):
            return schemas.join([], table)
        start, stop = np.searchsorted(self._steps, [steps.firsts[0], steps.lasts[-1] + 1])
        rows = self._metrics.slice(start, max(stop - start, 0))
        step = self._steps[start:stop]
        chosen = steps.touch(step, step)
        if ranks is not None:
            chosen &= np.isin(schemas.to_numpy(rows["rank"]), list(ranks))
        if keep is not None:
            chosen &= keep(rows)
        return rows if chosen.all() else schemas.take(rows, np.flatnonzero(chosen))

    def as_written(self) -> tuple[list[str], Points]:
        """Return the names and values in file order, which shows where steps go back."""
        return self._contents.names, self._contents.points

    def events(self, kind: str, ranks: Ranks = None) -> list[Document]:
        if kind != "coverage":
            return []
        unread = {file.name: "not read; give its path to open it" for file in self._found.unread}
        repeated = dict.fromkeys(_going_back(self._contents), _GOES_BACK)
        reasons = [("", _NO_LAYERS), *(repeated | self._contents.remarks | unread).items()]
        gaps = [{"name": name, "signal": None, "reason": reason} for name, reason in reasons]
        return [{"rank": 0, "gaps": gaps}]

    def media(self, ranks: Ranks = None) -> list[Media]:
        items = (item for item in self._contents.media if ranks is None or item.rank in ranks)
        return sorted(items, key=lambda item: (item.step, item.rank))

    def epochs(self) -> list[Epoch]:
        return list(self._contents.epochs)

    def compared_runs(self) -> dict[str, list[str]]:
        return self._contents.runs

    def disk_bytes(self) -> int:
        return sum(size for _, size, _ in self._stamps)

    def _read_as(self) -> str | None:
        """Say what was taken from console output, where names and steps are inferred."""
        if (source := self._contents.step_source) is None:
            return None
        names = sorted(self._contents.names, key=lambda name: not is_loss(name))
        more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
        return f"Read {', '.join(names[:_NAMES_SHOWN])}{more}. The step is {source}."

    def _note_damage(self, path: Path, reason: str) -> None:
        name = path.relative_to(self._root).as_posix()
        if name not in self.damage:
            self.damage[name] = reason
            if self._warn:
                console.warn(f"{path} is damaged: {reason}. The rest of the log is still read.")


def _going_back(log: Log) -> list[str]:
    """Return the names of the metrics whose step decreases at some point."""
    points = log.points.take(np.lexsort((log.points.rank, log.points.code)))
    is_back = (np.diff(points.step) < 0) & (np.diff(points.code) == 0) & (np.diff(points.rank) == 0)
    return [log.names[code] for code in np.unique(points.code[1:][is_back])]


def _metrics(log: Log) -> pa.RecordBatch:
    points = log.points
    if points.rank.any() or (points.step[1:] < points.step[:-1]).any():
        points = points.take(np.lexsort((points.rank, points.step)))
    names = schemas.to_labels(points.code, schemas.to_strings(log.names))
    return schemas.make_batch("metrics", points._asdict() | {"name": names})
