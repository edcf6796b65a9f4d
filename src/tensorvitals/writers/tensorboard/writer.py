"""The TensorBoard writer, which buffers events and appends them to event files."""

import numbers
import os
import threading
from pathlib import Path
from time import monotonic, time_ns
from time import time as now
from typing import TYPE_CHECKING, Any

from google.protobuf.message import DecodeError

from tensorvitals.core.errors import UsageError
from tensorvitals.core.findings import Finding
from tensorvitals.core.records import PRIVATE_MEDIA_KINDS, Media
from tensorvitals.core.utils import atomic_io
from tensorvitals.core.utils.console import warn
from tensorvitals.core.utils.tfrecords import framed
from tensorvitals.core.validation import whole_number
from tensorvitals.writers.base import RunInfo, Writer, WriterOptions
from tensorvitals.writers.tensorboard import events, projector
from tensorvitals.writers.tensorboard.schema_pb2 import Event, Summary

if TYPE_CHECKING:
    from typing_extensions import Unpack

STEM = "events.out.tfevents."
_BUFFER_BYTES = 2**20
_MAX_PENDING_BYTES = 64 * 2**20


class TensorBoard(Writer):
    """Writes metrics, media, findings and the config as TensorBoard event files.

    Neither `tensorboard` nor torch is needed. When a run resumes or starts with `step=`,
    TensorBoard is told to hide what the folder has from that step on. The first image, text or
    tensor begins a new event file that only its owner can read, and later scalars go there too.

    Args:
        dir: A local folder, which is never cleared. None is `tensorboard/` in the run folder. If
            several ranks write, each gets a subfolder: `rank0/`, `rank1/` and so on.
        prefix: Text before each event file's name.
        suffix: Text after each event file's name.
        flush_seconds: How long events may stay in memory. None is 2, or 120 with `split_files`.
        split_files: Begin a new file after each flush, as for a folder that is being uploaded.
        **options: The options of `Writer`.

    Raises:
        vitals.Error: An argument is invalid.

    Example:
        ```python
        run = vitals.watch(model, optimizer, writers=[vitals.writers.TensorBoard()])
        ```
    """

    def __init__(
        self,
        dir: str | os.PathLike[str] | None = None,
        *,
        prefix: str = "",
        suffix: str = "",
        flush_seconds: float | None = None,
        split_files: bool = False,
        **options: "Unpack[WriterOptions]",
    ) -> None:
        super().__init__(**options)
        if flush_seconds is None:
            flush_seconds = 120.0 if split_files else 2.0
        self._dir = None if dir is None else _folder(dir)
        self._prefix = _affix("prefix", prefix)
        self._suffix = _affix("suffix", suffix)
        self._flush_seconds = _seconds(flush_seconds)
        self._split_files = split_files
        self._folder: Path | None = None  # set while the writer is open
        self._file: Path | None = None
        self._is_private = False  # of the file that the buffer goes to
        self._buffer = bytearray()
        self._flushed_at = 0.0
        self._last_stamp = 0
        self._has_config = False
        # Other threads use only the fields below, so that they never wait for the disk.
        self._lock = threading.Lock()
        self._pending: list[tuple[bytes, bool]] = []  # ready-made events, and whether private
        self._pending_bytes = 0
        self._is_closed = False
        self._has_warned = False

    def add_summary(self, summary: Any, step: int) -> None:
        """Write a ready-made summary unchanged. Any thread may call this.

        `include`, `exclude` and `every` do not apply, and the run folder does not record it.

        Args:
            summary: A `Summary` of TensorBoard, tensorboardX or torch, or its bytes.
            step: The step to file it under.

        Raises:
            vitals.Error: `summary` is not a summary, or `step` is not a whole number from 0.
        """
        step = whole_number("step", step, 0, 2**63 - 1)
        self._enqueue(Event(step=step, summary=_parsed(Summary, summary)))

    def add_event(self, event: Any) -> None:
        """Write a ready-made event unchanged, like `add_summary`. Any thread may call this.

        Args:
            event: An `Event` of TensorBoard, tensorboardX or torch, or its bytes.

        Raises:
            vitals.Error: `event` is not an event.
        """
        self._enqueue(_parsed(Event, event))

    def open(self, run: RunInfo) -> None:
        folder = self._dir or run.path / "tensorboard"
        # Leave the run folder for the store to create, which takes an existing one for another run.
        folder.mkdir(parents=self._dir is not None, exist_ok=True)
        if run.world_size > 1 and (self.ranks is None or len(self.ranks) > 1):
            folder /= f"rank{run.rank}"
            folder.mkdir(exist_ok=True)
        self._folder = folder
        self._file = None
        self._buffer = bytearray()
        self._is_closed = False
        self._has_config = bool(run.config)
        self._flushed_at = monotonic()
        self._is_private = False
        if run.is_resumed or run.first_step:
            # Twice: TensorBoard treats a folder's first START as the beginning, not a restart.
            self._buffer += 2 * framed(events.purge(run.first_step, now()))
        if run.config:
            self._buffer += framed(events.session_start(run.config, now()))
        self._write_out()

    def write_metrics(self, step: int, values: dict[str, float], time: float) -> None:
        self._add(events.scalars(step, values, time))

    def write_media(self, media: Media) -> None:
        assert self._folder is not None
        if media.kind == "embedding":
            projector.add_embedding(self._folder, media)
        else:
            self._add(events.media(media), is_private=media.kind in PRIVATE_MEDIA_KINDS)

    def write_finding(self, finding: Finding) -> None:
        self._add(events.finding(finding, now()))

    def idle(self) -> None:
        self._buffer_pending()
        if monotonic() - self._flushed_at >= self._flush_seconds:
            self.flush()
        elif len(self._buffer) > _BUFFER_BYTES:
            self._write_out()

    def flush(self) -> None:
        self._buffer_pending()
        if self._buffer:
            self._write_out()
        if self._split_files:
            self._file = None
            self._is_private = False
        self._flushed_at = monotonic()

    def close(self, state: str) -> None:
        with self._lock:
            self._is_closed = True
        if self._folder is None:
            return
        if self._has_config:
            self._buffer += framed(events.session_end(state, now()))
        try:
            self.flush()
        finally:
            self._folder = None

    def _add(self, event: bytes, is_private: bool = False) -> None:
        self._buffer_event(event, is_private)
        self.idle()  # the pool does not call it while there is a backlog

    def _buffer_event(self, event: bytes, is_private: bool) -> None:
        # TensorBoard never returns to an earlier file, so later scalars go to the private one too.
        if is_private and not self._is_private:
            if self._file is not None:
                self._write_out()
            self._file = None
            self._is_private = True
        self._buffer += framed(event)

    def _enqueue(self, event: Any) -> None:
        event.wall_time = event.wall_time or now()
        data = event.SerializeToString()
        with self._lock:
            if not self._is_closed and self._pending_bytes < _MAX_PENDING_BYTES:
                self._pending.append((data, events.may_hold_training_data(event)))
                self._pending_bytes += len(data)
                return
            # On a rank that does not write, the writer is never opened, which is no fault.
            should_warn = not self._has_warned and (self._is_closed or self._folder is not None)
            self._has_warned |= should_warn
        if should_warn:
            reason = "is closed" if self._is_closed else "is not keeping up"
            warn(f"the writer TensorBoard {reason}, so it misses some ready-made events.")

    def _buffer_pending(self) -> None:
        with self._lock:
            pending = self._pending
            self._pending = []
            self._pending_bytes = 0
        for event, is_private in pending:
            self._buffer_event(event, is_private)

    def _write_out(self) -> None:
        assert self._folder is not None
        if self._file is None:
            # TensorBoard reads the files in the order of their names.
            self._last_stamp = stamp = max(time_ns() // 1000, self._last_stamp + 1)
            name = f"{STEM}{stamp // 10**6}.{stamp % 10**6:06d}.{os.getpid()}"
            self._file = self._folder / f"{self._prefix}{name}{self._suffix}"
            self._buffer[:0] = framed(events.header(now()))
        data = self._buffer
        self._buffer = bytearray()
        atomic_io.append(self._file, data, private=self._is_private)


def _folder(dir: Any) -> Path:
    if not isinstance(dir, str | os.PathLike) or "://" in str(dir):
        raise UsageError(f"dir takes the path of a folder on this machine, but got {dir!r}.")
    return Path(dir).expanduser().absolute()


def _seconds(given: Any) -> float:
    if not (isinstance(given, numbers.Real) and float(given) >= 0):
        raise UsageError(f"flush_seconds takes a number from 0, but got {given!r}.")
    return float(given)


def _affix(argument: str, text: Any) -> str:
    if not isinstance(text, str) or any(mark in text for mark in "/\\\0"):
        raise UsageError(
            f"{argument} takes part of a file's name, but got {text!r}. Give a folder as `dir`."
        )
    return text


def _parsed(kind: Any, given: Any) -> Any:
    """Convert any library's version of a message to `kind`, keeping unknown fields."""
    name = kind.DESCRIPTOR.name
    if getattr(getattr(type(given), "DESCRIPTOR", None), "name", None) == name:
        given = given.SerializeToString()
    wanted = f"add_{name.lower()} takes TensorBoard's {name} or its bytes"
    if not isinstance(given, bytes | bytearray | memoryview):
        raise UsageError(f"{wanted}, but got a {type(given).__name__}.")
    try:
        return kind.FromString(bytes(given))
    except DecodeError:
        raise UsageError(f"{wanted}, and these bytes are something else.") from None
