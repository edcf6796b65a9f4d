"""Reads and checks a run's samples, which are kept in one store for each attempt and name."""

import functools
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from tensorvitals.core import interrupts
from tensorvitals.core.errors import ReadError
from tensorvitals.samples import Samples, manifest
from tensorvitals.samples.reading import load_together
from tensorvitals.samples.shards import ShardFile
from tensorvitals.store.format import layout
from tensorvitals.store.format.jsonl import CorruptFileError, Document
from tensorvitals.store.format.layout import Attempt


def read(
    entries: Iterable[tuple[Attempt, Document]], on_error: Callable[[Path, Exception], None]
) -> Samples:
    """Return the rows of the stores that these entries of `samples.jsonl` name."""
    ends = {_folder(attempt, entry): attempt.superseded_from for attempt, entry in entries}
    for folder in list(ends):
        try:
            read_manifest(folder)
        except (OSError, CorruptFileError) as error:
            interrupts.reraise_interrupt(error)
            on_error(folder / manifest.NAME, error)
            # The other stores are still read. The only one is kept, so that opening it raises.
            if len(ends) > 1:
                del ends[folder]
    return load_together(ends.items())


def manifest_paths(attempt: Attempt, entries: Iterable[Document]) -> list[Path]:
    return sorted({_folder(attempt, entry) / manifest.NAME for entry in entries})


def read_manifest(folder: Path) -> manifest.Manifest:
    """Read a store's manifest, raising OSError or CorruptFileError as a run's other files do."""
    try:
        return manifest.read(folder)
    except ReadError as error:
        if isinstance(error.__cause__, PermissionError):
            raise error.__cause__ from None
        (folder / manifest.NAME).stat()
        raise CorruptFileError("its checksum or format does not match") from None


def shard_checks(folder: Path) -> Iterator[tuple[Path, Callable[[], None]]]:
    """Yield a check for each shard. The store must be closed, since a commit replaces shards."""
    for shard in read_manifest(folder).shards:
        path = folder / shard.file
        path = manifest.hidden(path) if manifest.hidden(path).exists() else path
        yield path, functools.partial(_check_shard, path, shard)


def _check_shard(path: Path, shard: manifest.Shard) -> None:
    data = path.read_bytes()
    if zlib.crc32(data[shard.data_size :]) != shard.crc32:  # `ShardFile` may use a cached footer
        raise CorruptFileError("its checksum does not match")
    try:
        ShardFile(path, shard, data).read()
    except ReadError:
        raise CorruptFileError("its checksum does not match") from None


def _folder(attempt: Attempt, entry: Document) -> Path:
    return layout.sample_store(attempt, entry["name"], entry["part"])
