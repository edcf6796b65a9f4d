"""Reads TensorBoard's event files from one folder, or from the subfolders that make up one run."""

import dataclasses
import functools
import re
from array import array
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from tensorvitals.analysis.importers import summaries
from tensorvitals.analysis.importers.log import Log, Points, epochs_of, join_points
from tensorvitals.core.errors import ReadError
from tensorvitals.core.records import Media
from tensorvitals.core.utils import tfrecords
from tensorvitals.store.format.layout import NO_LIMIT
from tensorvitals.store.format.schemas import Column
from tensorvitals.writers.tensorboard.schema_pb2 import Event, SessionLog

_TEXT_SUFFIX = "/text_summary"
# These plugins describe the layout or the graph, so skipping them needs no remark.
_SILENT_PLUGINS = ("hparams", "custom_scalars", "graph_")


def read(root: Path, files: Sequence[Path], on_damage: Callable[[Path, str], None]) -> Log:
    """Read `files`, which are in the order written. `on_damage` gets each file's first problem."""
    folders: dict[Path, _FolderReader] = defaultdict(_FolderReader)
    broken: dict[Path, str] = {}
    for file in files:
        try:
            folders[file.parent].read(file, functools.partial(_note, broken, file))
        except OSError as error:
            _note(broken, file, error.strerror or str(error))
    if broken and not any(folder.records for folder in folders.values()):
        file, reason = next(iter(broken.items()))
        raise ReadError(
            f"No event can be read from {file}: {reason}. If it was copied as text, or is a "
            "Git LFS pointer, fetch the file itself."
        )
    for file, reason in broken.items():
        on_damage(file, reason)
    return _merge_folders(root, {path: folder.finish() for path, folder in folders.items()})


def _note(broken: dict[Path, str], file: Path, reason: str) -> None:
    broken.setdefault(file, reason)


class _FolderReader:
    """Collects the events of one folder's files into a `Log`.

    A restart supersedes everything that was written before it, from its step on.
    """

    def __init__(self) -> None:
        self.records = 0
        self._codes: dict[str, int] = {}
        self._plugins: dict[str, str] = {}  # by tag; only a tag's first value has to name it
        # The scalars, as columns.
        self._steps = array("q")
        self._tags = array("i")
        self._values = array("d")
        self._times = array("d")
        # For each restart: the number of scalars before it, the number of media, and its step.
        self._restarts: list[tuple[int, int, int]] = []
        self._log = Log([], join_points([]))

    def read(self, file: Path, on_damage: Callable[[str], None]) -> None:
        for offset, payload in tfrecords.scan(file, on_damage):
            self.records += 1
            try:
                self._add_event(Event.FromString(payload), file, offset, len(payload))
            except (DecodeError, ValueError) as error:
                at = offset - tfrecords.HEADER
                on_damage(f"the record at byte {at:,} is not an event ({error})")

    def finish(self) -> Log:
        columns = (self._steps, self._tags, self._values, self._times)
        step, code, value, time = map(np.asarray, columns)
        points = Points(step, code, value, time, rank=np.zeros(len(step), np.int32))
        media = self._log.media
        if self._restarts:
            after_scalars, after_media, steps = np.array(self._restarts).T
            points = points.take(_survive(points.step, after_scalars, steps))
            media_steps = np.array([item.step for item in media], np.int64)
            media = list(compress(media, _survive(media_steps, after_media, steps)))
        return dataclasses.replace(self._log, names=list(self._codes), points=points, media=media)

    def _add_event(self, event: Any, file: Path, offset: int, length: int) -> None:
        step = event.step
        if abs(step) >= NO_LIMIT:
            raise ValueError(f"{step} is no step")
        if event.HasField("session_log") and event.session_log.status == SessionLog.START:
            self._restarts.append((len(self._steps), len(self._log.media), step))
        for index, value in enumerate(event.summary.value):
            name = value.tag or value.node_name
            if value.HasField("metadata"):
                self._plugins[name] = value.metadata.plugin_data.plugin_name
            plugin = self._plugins.get(name, "")
            if (kind := summaries.kind_of(value, plugin)) == "scalar":
                self._values.append(summaries.number_of(value))  # first, since it may raise
                self._steps.append(step)
                self._tags.append(self._codes.setdefault(name, len(self._codes)))
                self._times.append(event.wall_time)
            elif kind is not None:
                # torch's writer appends this suffix to the name that it was given.
                name = name.removesuffix(_TEXT_SUFFIX) if kind == "text" else name
                data = summaries.LazyMediaData(file, offset, length, index, kind)
                self._log.media.append(Media(step, event.wall_time, name, kind, data))
            elif plugin == "hparams":
                self._log.config |= summaries.hparams_of(value)
            elif not plugin.startswith(_SILENT_PLUGINS):
                self._log.remarks[name] = "this kind of summary is not read"


def _survive(steps: Column, restart_places: Column, restart_steps: Column) -> Column:
    """Return a mask of the items whose step is below that of every later restart."""
    ends = np.full(len(steps) + 1, NO_LIMIT)
    np.minimum.at(ends, restart_places, restart_steps)
    return np.asarray(steps < np.minimum.accumulate(ends[::-1])[::-1][1:])


def _merge_folders(root: Path, logs: dict[Path, Log]) -> Log:
    """Merge the folders' logs. A tag that is in several gets its subfolder's name as a prefix."""
    places = {folder: _prefix_and_rank(folder.relative_to(root)) for folder in logs}
    holders = defaultdict(set)
    for folder, log in logs.items():
        for tag in {*log.names, *(item.name for item in log.media)}:
            holders[tag].add(places[folder][0])
    whole = Log([], join_points([]))
    codes: dict[str, int] = {}
    parts = []
    for folder, log in logs.items():
        prefix, rank = places[folder]
        names = {tag: prefix + tag if len(held) > 1 else tag for tag, held in holders.items()}
        own = np.array([codes.setdefault(names[tag], len(codes)) for tag in log.names], np.int32)
        parts.append(log.points._replace(code=own[log.points.code], rank=log.points.rank + rank))
        whole.media += [dataclasses.replace(m, name=names[m.name], rank=rank) for m in log.media]
        whole.config |= log.config
        whole.remarks |= log.remarks
    whole.names = list(codes)
    whole.points = join_points(parts)
    for name in ("train/epoch", "epoch"):  # those of transformers and of Lightning
        if name in codes:
            epochs = whole.points.take(whole.points.code == codes[name])
            whole.epochs = epochs_of(epochs.value, epochs.step)
    return whole


def _prefix_and_rank(subfolder: Path) -> tuple[str, int]:
    if rank := re.fullmatch(r"rank(\d{1,6})", subfolder.as_posix()):
        return "", int(rank[1])
    return "".join(f"{part}/" for part in subfolder.parts), 0
