"""Writes and reads a shard: one Parquet file with small row groups and block checksums.

Parquet's own checksums leave out page headers and the footer. The block checksums lie between the
last row group and the footer, where other readers do not look. The manifest holds the checksum of
the block checksums and the footer.
"""

import contextlib
import functools
import io
import os
import threading
import weakref
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tensorvitals.core import interrupts
from tensorvitals.core.errors import ReadError
from tensorvitals.core.utils.atomic_io import write_file
from tensorvitals.core.utils.weak import WeakKeyDict
from tensorvitals.samples import columns, manifest
from tensorvitals.samples.batch import Column
from tensorvitals.samples.manifest import Manifest, Shard, hidden
from tensorvitals.samples.schema import CATEGORIES, HALVES, INTEGERS, Schema

GROUP_BYTES = 2**17
_GROUP_ROWS = 4096
_MAX_GROUPS = 512  # or the footer would take longer to read than a page of rows
_BLOCK = 4096
_MAX_CATEGORIES = 1024
_MAX_CATEGORY_TEXT = 2**15


def write(folder: Path, store: Manifest, table: pa.Table, start: int, **shard_fields: Any) -> Shard:
    """Write a shard under its hidden name. `start` is the number of its first row."""
    table = table.combine_chunks(pa.system_memory_pool())
    sink = io.BytesIO()
    with pq.ParquetWriter(
        sink,
        table.schema,
        compression="zstd",
        use_dictionary=_dictionary_columns(store.schema) or False,
        write_statistics=store.index or False,
    ) as writer:
        for first, count in _groups(table):
            writer.write_table(table.slice(first, count))
    whole = sink.getbuffer()
    data_size = len(whole) - 8 - int.from_bytes(whole[-8:-4], "little")
    tail = _checksums(whole[:data_size]) + whole[data_size:]
    name = f"{start:012d}-{os.urandom(4).hex()}.parquet"
    write_file(hidden(folder / name), whole[:data_size], tail, durable=True, private=True)
    shard_fields |= {
        "size": data_size + len(tail),
        "data_size": data_size,
        "crc32": zlib.crc32(tail),
    }
    return Shard(name, len(table), **_summary(table, store), **shard_fields)


def _dictionary_columns(schema: Schema) -> list[str]:
    """Return the Parquet columns that a dictionary may shrink. It adds a third to float32."""
    paths = []
    for name, kind in schema.items():
        if kind in CATEGORIES:
            paths.append(name)
        elif kind[0] in INTEGERS + HALVES:
            paths += [f"{name}.list.element", f"{name}.values.list.element"]
    return paths


def _groups(table: pa.Table) -> Iterator[tuple[int, int]]:
    ends = np.cumsum(sum(map(columns.encoded_sizes, table.columns)))
    room = max(GROUP_BYTES, int(ends[-1]) // _MAX_GROUPS)
    first = 0
    while first < len(table):
        fitting = int(np.searchsorted(ends, room + (ends[first - 1] if first else 0), "right"))
        count = min(max(fitting - first, 1), _GROUP_ROWS)
        yield first, count
        first += count


def _checksums(data: memoryview) -> bytes:
    blocks = range(0, len(data), _BLOCK)
    return np.array([zlib.crc32(data[at : at + _BLOCK]) for at in blocks], "<u4").tobytes()


def _summary(table: pa.Table, store: Manifest) -> dict[str, Any]:
    """Return the counts and ranges that let a reader count or skip a shard without opening it."""
    counts = {}
    ranges = {}
    for name in store.index:
        if (kind := store.schema[name]) in CATEGORIES:
            found = columns.count_values(columns.decode(table[name], kind))
            if kind in INTEGERS and None not in found:
                ranges[name] = [min(found), max(found)]
            is_few = len(found) <= min(_MAX_CATEGORIES, max(32, len(table) // 2))
            if is_few and sum(len(str(value)) for value in found) <= _MAX_CATEGORY_TEXT:
                counts[name] = [list(found), list(found.values())]
    return {"counts": counts, "ranges": ranges}


def open_file(path: Path) -> io.FileIO:
    """Open a shard under either of its names, since a commit may rename it at any moment."""
    for name in (path, hidden(path)):
        with contextlib.suppress(FileNotFoundError):
            return io.FileIO(name)
    return io.FileIO(path)


class Footer(NamedTuple):
    """A shard's block checksums and Parquet metadata."""

    checksums: bytes
    metadata: Any
    starts: Column  # the first row of each group, and the end of the last


@functools.lru_cache(maxsize=128)
def _footer_slot(path: Path, crc32: int) -> list[Footer]:
    """Return a cache slot for a shard's footer, which the caller fills if it is empty."""
    return []


class ShardFile(io.RawIOBase):
    """A file object that gives Parquet's reader only bytes that match their checksums."""

    def __init__(self, path: Path, shard: Shard, source: io.FileIO | bytes) -> None:
        self._path = path
        self._shard = shard
        self._source = source
        self._position = 0
        size = len(source) if isinstance(source, bytes) else os.fstat(source.fileno()).st_size
        if size != shard.size:
            raise self._damage(f"it has {size:,} bytes, not {shard.size:,}")
        if not (slot := _footer_slot(path, shard.crc32)):
            slot.append(self._read_footer())
        self._footer = slot[0]

    def table(self, fields: list[str], rows: Column | None) -> tuple[pa.Table, Column | None]:
        """Return the row groups that hold `rows` (None is all), and where those lie in them."""
        starts = self._footer.starts
        groups = np.arange(len(starts) - 1)
        if rows is not None:
            owners = np.searchsorted(starts, rows, "right") - 1
            groups, which = np.unique(owners, return_inverse=True)
            lengths = np.diff(starts)[groups]
            rows = rows - starts[owners] + (np.cumsum(lengths) - lengths)[which]
        # Arrow's own threads do not survive a fork, and reading ahead would take in other columns.
        file = pq.ParquetFile(self, metadata=self._footer.metadata, pre_buffer=False)
        return file.read_row_groups(groups.tolist(), fields, use_threads=False), rows

    def _read_footer(self) -> Footer:
        shard = self._shard
        tail = self._bytes_at(shard.data_size, shard.size - shard.data_size)
        if zlib.crc32(tail) != shard.crc32:
            raise self._damage("its footer does not match its checksum")
        metadata = pq.read_metadata(pa.BufferReader(tail))
        lengths = [metadata.row_group(i).num_rows for i in range(metadata.num_row_groups)]
        return Footer(tail[: 4 * -(-shard.data_size // _BLOCK)], metadata, np.cumsum([0, *lengths]))

    def read(self, size: int = -1) -> Any:
        start = self._position
        limit = self._shard.data_size
        end = limit if size < 0 else min(start + size, limit)
        first = start // _BLOCK
        last = -(-end // _BLOCK)
        data = memoryview(
            self._bytes_at(first * _BLOCK, min(last * _BLOCK, limit) - first * _BLOCK)
        )
        if _checksums(data) != self._footer.checksums[4 * first : 4 * last]:
            raise self._damage(f"bytes {start:,} to {end:,} do not match their checksum")
        self._position = end
        return bytes(data[start - first * _BLOCK : end - first * _BLOCK])

    def _bytes_at(self, start: int, size: int) -> bytes:
        if isinstance(self._source, bytes):
            return self._source[start : start + size]
        try:
            return _read_at(self._source, start, size)
        except OSError as error:
            interrupts.reraise_interrupt(error)
            raise self._damage(str(error.strerror)) from None

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._shard.size)[whence]
        return self._position

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def _damage(self, why: str) -> ReadError:
        return ReadError(
            f"{self._path} is damaged: {why}. Restore it from a copy. "
            "Rows in the store's other files can still be read."
        )


_seek_lock = threading.Lock()


def _read_at(file: io.FileIO, start: int, size: int) -> bytes:
    """Read from a file that other threads, and forked workers, may be reading too."""
    if hasattr(os, "pread"):
        return os.pread(file.fileno(), size, start)
    with _seek_lock:  # on Windows, which does not fork
        file.seek(start)
        return file.read(size)


# Each closes a file when its reader dies. Unlike a finalizer, it runs no Python code.
_closers = WeakKeyDict["ShardReader", object]()


class ShardReader:
    """Reads one shard's rows, also after a writer has merged them into another shard."""

    def __init__(self, folder: Path, store: Manifest, shard: Shard, start: int) -> None:
        self.shard = shard
        self.schema = store.schema
        self._folder = folder
        self._id = store.id
        self._start = start
        self._location = shard, 0  # the shard that holds the rows now, and their offset in it
        # Provisional rows can be replaced, so their file is held open. Others keep their position.
        self._held: io.FileIO | bytes | None = None
        if shard.state == "provisional":
            self._held = open_file(folder / shard.file)
            _closers[self] = weakref.ref(self, self._held.__exit__)  # type: ignore[arg-type]

    def __getstate__(self) -> dict[str, Any]:
        if isinstance(self._held, io.FileIO):
            return vars(self) | {"_held": _read_at(self._held, 0, self.shard.size)}
        return vars(self)

    def read(self, fields: list[str], rows: Column | None = None) -> dict[str, Column]:
        """Return the fields of the given rows, or of all. A field that this store lacks is None."""
        count = self.shard.rows if rows is None else len(rows)
        found = {}
        if own := [name for name in fields if name in self.schema]:
            table, rows = self._table(own, rows)
            found = {name: columns.decode(table[name], self.schema[name], rows) for name in own}
        return {name: found[name] if name in found else np.full(count, None) for name in fields}

    def _table(self, fields: list[str], rows: Column | None) -> tuple[Any, Column | None]:
        while True:
            shard, offset = self._location
            path = self._folder / shard.file
            if self._held is not None:
                return ShardFile(path, shard, self._held).table(fields, rows)
            if rows is None and shard.rows != self.shard.rows:
                rows = np.arange(self.shard.rows)
            try:
                with open_file(path) as file:
                    return ShardFile(path, shard, file).table(
                        fields, None if rows is None else rows + offset
                    )
            except FileNotFoundError:
                self._location = self._find_again(shard)
            except OSError as error:
                interrupts.reraise_interrupt(error)
                raise ReadError(f"Cannot read {path} ({error.strerror or error}).") from None

    def _find_again(self, lost: Shard) -> tuple[Shard, int]:
        store = manifest.read(self._folder)
        offset = self._start
        for shard in store.shards if store.id == self._id else ():
            if 0 <= offset <= shard.rows - self.shard.rows and shard.file != lost.file:
                return shard, offset
            offset -= shard.rows
        raise _missing(self._folder / lost.file)


def open_store(folder: Path) -> tuple[Manifest, list[ShardReader]]:
    """Return the manifest and a reader for each shard, retrying if a commit intervenes."""
    store = manifest.read(folder)
    while True:
        readers = []
        start = 0
        try:
            for shard in store.shards:
                readers.append(ShardReader(folder, store, shard, start))
                start += shard.rows
        except OSError as error:
            interrupts.reraise_interrupt(error)
            before = store
            store = manifest.read(folder)
            if store == before:
                raise _missing(folder / shard.file) from None
        else:
            return store, readers


def _missing(path: Path) -> ReadError:
    return ReadError(f"{path} is missing. Restore it from a copy, or load the store again.")
