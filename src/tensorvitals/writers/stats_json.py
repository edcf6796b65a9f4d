"""Tensorpack's `stats.json`: an array with one flat object for each step that has values."""

from __future__ import annotations

import itertools
import json
import os
import shutil
from pathlib import Path
from time import monotonic, strftime
from typing import TYPE_CHECKING, Any

from tensorvitals.core.errors import ReadError, UsageError
from tensorvitals.core.records import SYSTEM
from tensorvitals.core.utils.console import info
from tensorvitals.core.validation import whole_number
from tensorvitals.writers.base import RunInfo, Writer
from tensorvitals.writers.common import EpochCounter, rank_suffix
from tensorvitals.writers.growing_array import GrowingArray

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from tensorvitals.writers.base import WriterOptions

Row = dict[str, Any]

FILE_NAME = "stats.json"
PAUSE_SECONDS = 2.0  # between updates
_COPY_BYTES_PER_SECOND = 2**18  # an update that had to copy the file makes the pause longer
_WAITING_BYTES = 2**24


class StatsJson(Writer):
    """Writes metrics to Tensorpack's `stats.json`.

    The file is a JSON array with one flat object for each step that has values, with `epoch_num`
    (from 1) and `global_step`. It is updated every 2 s and at a flush, by a rename, so a reader
    always sees valid JSON. `system/*` is left out unless `include` matches it.

    An existing file is continued if it belongs to the resumed run, if its last epoch is just before
    this run's first, or if it has no epoch. Any other is renamed to `stats.json.MMDD-HHMMSS`. A
    resume removes the rows from its step on, after making a copy under such a name.

    Args:
        path: A `.json` file or a folder. None is the run folder. If several ranks write, rank 1
            writes `stats-rank1.json`.
        starting_epoch: The number of the first epoch. To continue a file that Tensorpack wrote,
            pass `load_existing_epoch_number(dir) + 1`. None takes it from the run.
        **options: The options of `Writer`.

    Raises:
        vitals.Error: An argument is invalid.
    """

    def __init__(
        self,
        path: str | os.PathLike[str] | None = None,
        *,
        starting_epoch: int | None = None,
        **options: Unpack[WriterOptions],
    ) -> None:
        super().__init__(**options)
        self.path = None if path is None else _file_at(path)
        if starting_epoch is not None:
            starting_epoch = whole_number("starting_epoch", starting_epoch, least=1)
        self.starting_epoch = starting_epoch
        self._array: GrowingArray | None = None

    @staticmethod
    def load_existing_json(dir: str | os.PathLike[str]) -> list[Row] | None:
        """Read an existing `stats.json`.

        Args:
            dir: The folder that has the file, or the file itself.

        Returns:
            The rows, or None if there is no file.

        Raises:
            vitals.Error: The file is unreadable, or is not a JSON array of objects.
        """
        return _read(_file_at(dir))

    @staticmethod
    def load_existing_epoch_number(dir: str | os.PathLike[str]) -> int | None:
        """Read the last epoch of an existing `stats.json`.

        Args:
            dir: The folder that has the file, or the file itself.

        Returns:
            The highest `epoch_num`, or None if there is no readable file or no epoch in it.
        """
        try:
            return _last_epoch(_read(_file_at(dir)) or [])
        except ReadError:
            return None

    def takes(self, name: str) -> bool:
        # System metrics are sampled before an epoch begins, and their row would mark it as done.
        return super().takes(name) and (self.include is not None or not name.startswith(SYSTEM))

    def open(self, run: RunInfo) -> None:
        path = self.path or run.path / FILE_NAME
        path = path.with_stem(path.stem + rank_suffix(self, run))
        if self.path is not None:
            path.parent.mkdir(parents=True, exist_ok=True)
        self._epochs = EpochCounter(self.starting_epoch or run.epoch + 1)
        self._row: Row = {}
        self._is_stale = False
        self._due = 0.0
        self._array = GrowingArray(path)
        self._adopt_existing_file(path, run, self._array)

    def write_metrics(self, step: int, values: dict[str, float], time: float) -> None:
        assert self._array is not None
        if self._row and self._row["global_step"] != step:
            self._array.add(_encode(self._row))
            self._row = {}
        self._row.update(values, epoch_num=self._epochs.of(step), global_step=step)
        self._is_stale = True
        if self._array.waiting_bytes > _WAITING_BYTES:
            self.flush()
        self.idle()  # the pool does not call it while there is a backlog

    def end_epoch(self, epoch: int, step: int) -> None:
        self._epochs.end(step)

    def idle(self) -> None:
        if monotonic() >= self._due:
            self.flush()

    def flush(self) -> None:
        if self._array is not None and self._is_stale:
            self._is_stale = False
            recopied = self._array.publish(_encode(self._row) if self._row else None)
            self._due = monotonic() + max(PAUSE_SECONDS, recopied / _COPY_BYTES_PER_SECOND)

    def close(self, state: str) -> None:
        if self._array is not None:
            try:
                self.flush()
            finally:
                self._array.close()
                self._array = None

    def _adopt_existing_file(self, path: Path, run: RunInfo, array: GrowingArray) -> None:
        try:
            rows = _read(path) or []
        except ReadError:
            info(f"{path} cannot be read, so it is now {path.replace(_backup_of(path)).name}.")
            return
        is_continuation = run.is_resumed or run.first_step > 0
        kept = [row for row in rows if not (is_continuation and _is_from(row, run.first_step))]
        last = _last_epoch(kept)
        first = self._epochs.current
        is_own = run.is_resumed and self.path is None
        # Tensorpack's rule; but a run can also resume in the middle of an epoch.
        if not (last is None or last + 1 == first or (is_continuation and last == first) or is_own):
            info(
                f"{path} ends with epoch {last} and this run begins with epoch {first}, "
                f"so the file is now {path.replace(_backup_of(path)).name}."
            )
            return
        for row in kept:
            array.add(_encode(row))
        if len(kept) < len(rows):
            backup = _backup_of(path)
            shutil.copyfile(path, backup)
            array.publish()
            info(f"{path} is cut back to step {run.first_step}. {backup.name} has all of it.")


def _file_at(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise UsageError(f"StatsJson takes the path of a file or folder, but got {path!r}.")
    given = Path(path).expanduser().absolute()
    is_file = given.is_file() or (given.suffix == ".json" and not given.is_dir())
    return given if is_file else given / FILE_NAME


def _read(path: Path) -> list[Row] | None:
    try:
        rows = json.loads(path.read_bytes())
    except FileNotFoundError:
        return None
    except (OSError, ValueError, RecursionError) as error:
        raise ReadError(f"Cannot read {path}: {error}") from error
    if not (isinstance(rows, list) and all(isinstance(row, dict) for row in rows)):
        raise ReadError(f"Cannot read {path}: it is not an array of objects.")
    return rows


def _last_epoch(rows: list[Row]) -> int | None:
    try:
        # Take the maximum, since the last row may hold a late value for an earlier step.
        return max(int(row["epoch_num"]) for row in rows if "epoch_num" in row)
    except (TypeError, ValueError, OverflowError):
        return None


def _is_from(row: Row, step: int) -> bool:
    return isinstance(own := row.get("global_step"), int | float) and own >= step


def _backup_of(path: Path) -> Path:
    name = f"{path.name}.{strftime('%m%d-%H%M%S')}"
    names = itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2)))
    return next(backup for backup in map(path.with_name, names) if not backup.exists())


def _encode(row: Row) -> bytes:
    return json.dumps(row).encode()
