"""Looks for damage in the files that are otherwise read only when they are asked for."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from tensorvitals.store.format import dumps, incidents, layout, media, profiles
from tensorvitals.store.format.jsonl import CorruptFileError
from tensorvitals.store.format.layout import Attempt
from tensorvitals.store.read.reader import RunReader
from tensorvitals.store.read.source import RunSource

# A file and its check, which raises on damage and may return checks for the files that it names.
Check = tuple[Path, Callable[[], "Iterator[Check] | None"]]

_MIN_BYTES = 2**14  # what opening a file costs


def check_attachments(reader: RunSource, byte_limit: int) -> int:
    """Check incidents, media, dumps, samples and profiles, and note any damage in `reader`.

    Reads `byte_limit` at most, and returns the number of files left unread.
    """
    if not isinstance(reader, RunReader):
        return 0
    unread = 0
    waiting = list(_roots(reader))
    for path, check in waiting:
        try:
            if (size := max(path.stat().st_size, _MIN_BYTES)) > byte_limit:
                unread += 1
            else:
                byte_limit -= size
                waiting += check() or ()
        except (OSError, CorruptFileError) as error:
            reader.note_error(path, error)
    return unread


def _roots(reader: RunReader) -> Iterator[Check]:
    for folder in incidents.folders(reader.path):
        yield folder / incidents.INDEX, partial(_incident, folder)
    for kind in layout.LATEST_ONLY:
        reader.events(kind)
    logs: dict[str, Callable[[RunReader, Attempt], Iterator[Check] | None]] = {
        layout.MEDIA: _media,
        layout.SHARED_MEDIA: _shared_media,
        layout.DUMPS: _dumps,
        layout.SAMPLES: _samples,
    }
    for attempt in reader.attempts():
        written = reader.status(attempt).get("log_bytes", ())
        for name, check in logs.items():
            if name in written or (attempt.path / name).exists():
                yield attempt.path / name, partial(check, reader, attempt)
        for path in profiles.paths(attempt):
            yield path, partial(_profile, attempt, path)


def _incident(folder: Path) -> Iterator[Check]:
    index = incidents.read_index(folder)
    for part in incidents.TENSOR_FILES:
        yield (
            incidents.tensor_file_path(folder, part),
            partial(incidents.check_tensor_file, folder, part, index),
        )


def _media(reader: RunReader, attempt: Attempt) -> Iterator[Check]:
    entries = reader.log(attempt, layout.MEDIA)
    for path in media.paths(entries, attempt.path / layout.MEDIA_FOLDER):
        yield path, partial(_only_check, media.checked_bytes, path)


def _shared_media(reader: RunReader, attempt: Attempt) -> None:
    list(reader.log(attempt, layout.SHARED_MEDIA))


def _dumps(reader: RunReader, attempt: Attempt) -> Iterator[Check]:
    for entry in reader.log(attempt, layout.DUMPS):
        if path := dumps.path_of(entry, attempt.path / layout.DUMPS_FOLDER):
            yield path, partial(dumps.check, entry, path)


def _samples(reader: RunReader, attempt: Attempt) -> Iterator[Check]:
    from tensorvitals.store.read import sample_stores

    is_live = reader.status(attempt)["state"] == "running"
    for path in sample_stores.manifest_paths(attempt, reader.log(attempt, layout.SAMPLES)):
        if is_live:
            yield path, partial(_only_check, sample_stores.read_manifest, path.parent)
        else:
            yield path, partial(sample_stores.shard_checks, path.parent)


def _profile(attempt: Attempt, path: Path) -> Iterator[Check]:
    stored = profiles.read(attempt, path)
    yield stored.timeline_path, partial(_only_check, stored.packed_timeline)


def _only_check(read: Callable[..., object], *arguments: Path) -> None:
    read(*arguments)
