"""TensorBoard's event files: those of one folder, or of the subfolders that make up one run."""

import dataclasses
import functools
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from tensorvitals.analysis.importers import plain_events, summaries, tfrecords
from tensorvitals.analysis.importers.log import Log, Points, epochs_of, join_points
from tensorvitals.core.errors import ReadError
from tensorvitals.core.records import Media
from tensorvitals.store.format.layout import NO_LIMIT
from tensorvitals.store.format.schemas import Column
from tensorvitals.writers.tensorboard.protos import Event, SessionLog

_TEXT_SUFFIX = "/text_summary"
# These describe the board or the graph, and are no data of the run.
_SILENT_PLUGINS = ("hparams", "custom_scalars", "graph_")


def read(root: Path, files: Sequence[Path], damaged: Callable[[Path, str], None]) -> Log:
    """`files` are in the order written. Of each, `damaged` is told what is wrong with it."""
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
        damaged(file, reason)
    return _merge_folders(root, {path: folder.finish() for path, folder in folders.items()})


def _note(broken: dict[Path, str], file: Path, reason: str) -> None:
    broken.setdefault(file, reason)


class _FolderReader:
    """A restart supersedes what any earlier file of the same folder has from its step on."""

    def __init__(self) -> None:
        self.records = 0
        self._codes: dict[str, int] = {}
        self._plugins: dict[str, str] = {}  # only a tag's first value need name it
        self._parts: list[Points] = []
        self._count = 0  # of the numbers in those
        # How many numbers and media came before each, and its step.
        self._restarts: list[tuple[int, int, int]] = []
        self._log = Log([], join_points([]))

    def read(self, file: Path, damaged: Callable[[str], None]) -> None:
        for records in tfrecords.scan(file, damaged):
            self.records += len(records.starts)
            is_plain, plain = plain_events.read(records, self._code_of)
            numbers: list[tuple[int, int, int, float, float]] = []
            restarts = []
            for index in np.flatnonzero(~is_plain).tolist():
                start = int(records.starts[index])
                length = int(records.lengths[index])
                try:
                    event = Event.FromString(records.data[start : start + length])
                    if abs(event.step) >= NO_LIMIT:
                        raise ValueError(f"{event.step} is no step")
                    if event.session_log.status == SessionLog.START:
                        restarts.append((index, len(self._log.media), event.step))
                    stored = functools.partial(
                        summaries.LazyMediaData, file, records.offset + start, length
                    )
                    for code, number in self._values(event, stored):
                        numbers.append((index, event.step, code, number, event.wall_time))
                except (DecodeError, ValueError) as error:
                    at = records.offset + start - tfrecords.HEADER
                    damaged(f"the record at byte {at:,} is no event ({error})")
            self._add(np.flatnonzero(is_plain), plain, numbers, restarts)

    def finish(self) -> Log:
        points = join_points(self._parts)
        media = self._log.media
        if self._restarts:
            after_numbers, after_media, steps = np.array(self._restarts).T
            points = points.take(_survive(points.step, after_numbers, steps))
            at = np.array([item.step for item in media], np.int64)
            media = list(compress(media, _survive(at, after_media, steps)))
        return dataclasses.replace(self._log, names=list(self._codes), points=points, media=media)

    def _code_of(self, tag: str) -> int:
        return self._codes.setdefault(tag, len(self._codes))

    def _values(
        self, event: Any, stored: Callable[[int, str], summaries.LazyMediaData]
    ) -> list[tuple[int, float]]:
        """Return the event's numbers, and keep what else it has."""
        numbers = []
        for place, value in enumerate(event.summary.value):
            name = value.tag or value.node_name
            if value.HasField("metadata"):
                self._plugins[name] = value.metadata.plugin_data.plugin_name
            plugin = self._plugins.get(name, "")
            if (kind := summaries.kind_of(value, plugin)) == "scalar":
                numbers.append((self._code_of(name), summaries.number_of(value)))
            elif kind is not None:
                # torch's writer adds this to the name that it was given.
                name = name.removesuffix(_TEXT_SUFFIX) if kind == "text" else name
                data = stored(place, kind)
                self._log.media.append(Media(event.step, event.wall_time, name, kind, data))
            elif plugin == "hparams":
                self._log.config |= summaries.hparams_of(value)
            elif not plugin.startswith(_SILENT_PLUGINS):
                self._log.remarks[name] = "this kind of summary is not read"
        return numbers

    def _add(
        self,
        indices: Column,
        points: Points,
        numbers: list[tuple[int, int, int, float, float]],
        restarts: list[tuple[int, int, int]],
    ) -> None:
        """Put both sorts of number in the order of their records, and place the restarts."""
        if numbers:
            more, step, code, value, time = map(np.array, zip(*numbers, strict=True))
            others = Points(step, code.astype(np.int32), value, time, np.zeros(len(step), np.int32))
            indices = np.concatenate([indices, more])
            order = np.argsort(indices, kind="stable")
            indices = indices[order]
            points = join_points([points, others]).take(order)
        for index, media, first in restarts:
            self._restarts.append(
                (self._count + int(np.searchsorted(indices, index)), media, first)
            )
        self._parts.append(points)
        self._count += len(indices)


def _survive(steps: Column, restart_places: Column, restart_steps: Column) -> Column:
    """Return which steps are below those of all the restarts that come after them."""
    ends = np.full(len(steps) + 1, NO_LIMIT)
    np.minimum.at(ends, restart_places, restart_steps)
    return np.asarray(steps < np.minimum.accumulate(ends[::-1])[::-1][1:])


def _merge_folders(root: Path, logs: dict[Path, Log]) -> Log:
    """Where several subfolders have a tag, each gets its own name before it."""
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
    """Return its prefix and its rank."""
    if rank := re.fullmatch(r"rank(\d{1,6})", subfolder.as_posix()):
        return "", int(rank[1])
    return "".join(f"{part}/" for part in subfolder.parts), 0
