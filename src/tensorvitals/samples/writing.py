"""Writes a sample store."""

import dataclasses
import os
import weakref
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from tensorvitals.core import interrupts
from tensorvitals.core.errors import ReadError, UsageError
from tensorvitals.core.utils.console import warn
from tensorvitals.samples import columns, shards
from tensorvitals.samples.batch import Batch
from tensorvitals.samples.folder import StoreFolder
from tensorvitals.samples.manifest import Manifest, Shard
from tensorvitals.samples.schema import COMPARABLE, NUMBERS, Schema, checked, checked_fields, listed

SHARD_ROWS = 2**16  # so that reading one shard's index costs the same in a store of any size
_SHORT_TEXT = 256


@dataclasses.dataclass
class _RowCounts:
    """The rows that a writer was given, and those of them that are committed for good."""

    added: int = 0
    kept: int = 0


def _warn_if_unclosed(folder: StoreFolder, counts: _RowCounts) -> None:
    if folder.is_open and counts.added > counts.kept:
        warn(
            f"The writer of {folder.path} was never closed, so only {counts.kept:,} of "
            f"{counts.added:,} rows are in the store. Use it in a `with` block, or call close()."
        )


class Writer:
    """Writes rows to a sample store, which is a folder of Parquet files.

    Readers see rows from the next `commit` on. A `with` block commits if it ends cleanly. If it
    raises, or the process is killed, the store stays at its last commit. A store has one writer at
    a time, and any number of readers. Writing needs Linux or macOS.

    Args:
        path: The store's folder, which is created if needed.
        schema: Each field's type: "bool", "int8" to "int64", "uint8" to "uint64", "float32",
            "float64", "string", "bytes", "image", or `(dtype, shape)` for an array, where -1 is any
            length and the dtype may also be "float16" or "bfloat16". By default it is inferred from
            the first call.
        index: The fields that are counted ahead of time, and offered for grouping. By default these
            are the numbers, the bools, and the strings that have up to 256 characters in the first
            call.
        shard_mb: A file ends at this size in memory, in MiB up to 1,024, or at 65,536 rows. The
            writer holds about that much.
        append: Continue after the existing rows. Otherwise a store that has rows is refused.

    Raises:
        vitals.Error: An argument is invalid, the folder holds something else, or another writer is
            using it.

    Example:
        ```python
        with vitals.samples.Writer("shapes") as writer:
            writer.add_batch(x=torch.rand(999, 3, 8, 8), label=torch.arange(999) % 3)
            writer.add(x=torch.rand(3, 8, 8), label=2)
        ```
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        schema: Mapping[str, Any] | None = None,
        *,
        index: Iterable[str] | None = None,
        shard_mb: float = 64,
        append: bool = False,
    ) -> None:
        if not isinstance(shard_mb, int | float) or not 0 < shard_mb <= 1024:
            raise UsageError(f"shard_mb={shard_mb!r} must be above 0 and at most 1024.")
        self.path = Path(path).expanduser().absolute()
        self._shard_bytes = shard_mb * 2**20
        self._index = None if index is None else listed(index)
        self._pending: list[Batch] = []
        self._pending_rows = 0
        self._pending_bytes = 0
        self._provisional: Batch | Shard | None = None
        self._store = self._with_schema(
            Manifest(os.urandom(8).hex(), {}, [], []), {} if schema is None else checked(schema)
        )
        self._committed: Manifest | None = None
        self._counts = _RowCounts()
        self._folder = StoreFolder(self.path)
        try:
            found = self._folder.read()
            if found and (found.shards or (append and found.schema and schema is None)):
                self._append_to(found, append)
            self._small = self._small_shards()
            self.commit()
        except BaseException:
            self._folder.close()
            raise
        # Not `__del__`, which would also run for a closed writer: a finalizer can lose a Ctrl-C.
        self._finalizer = weakref.finalize(self, _warn_if_unclosed, self._folder, self._counts)

    def _append_to(self, found: Manifest, append: bool) -> None:
        if not append:
            raise UsageError(
                f"{self.path} already holds samples. Pass append=True, or choose a new folder."
            )
        if self._store.schema not in ({}, found.schema):
            raise UsageError(f"{self.path} has the schema {found.schema}, not {self.schema}.")
        if self._index is not None and set(self._index) != set(found.index):
            raise UsageError(f"{self.path} has the index {found.index}, not {self._index}.")
        # Rows that the last writer left as provisional become final.
        kept = [
            dataclasses.replace(shard, state="small") if shard.state == "provisional" else shard
            for shard in found.shards
        ]
        self._store = dataclasses.replace(found, shards=kept)
        self._counts.added = sum(shard.rows for shard in kept)

    @property
    def schema(self) -> Schema | None:
        """Each field's type, or None until it has been inferred from the first rows."""
        return dict(self._store.schema) or None

    def add(self, row: Mapping[str, Any] | None = None, /, **fields: Any) -> None:
        """Add a copy of one row. Any value may be None.

        Args:
            row: The values by field name.
            **fields: More values, by keyword.

        Raises:
            vitals.Error: A field is missing or unknown, or its type cannot hold the value. The row
                is not added.
        """
        self.add_batch({name: [value] for name, value in _merged(row, fields).items()})

    def add_batch(self, batch: Mapping[str, Any] | Batch | None = None, /, **fields: Any) -> None:
        """Add copies of several rows.

        Args:
            batch: A list, array or tensor for each field name, with one value for each row.
            **fields: More columns, by keyword.

        Raises:
            vitals.Error: A field is missing or unknown, or its type cannot hold a value. No row is
                added.
            OSError: A full shard could not be written. No row is added.
        """
        self._check_open()
        if not isinstance(batch, Batch):
            batch = Batch.of(_merged(batch, fields), self.schema, self._counts.added)
        elif fields:
            batch = batch.with_columns(**fields)
        if len(batch):
            batch = self._conformed(batch)
            self._write_full_shards()  # first, so that a full disk adds none of these rows
            self._pending.append(batch)
            self._counts.added += len(batch)
            self._pending_rows += len(batch)
            self._pending_bytes += batch.nbytes

    def commit(self) -> None:
        """Atomically make all rows added so far part of the store.

        Raises:
            OSError: The disk is full or failed. The commit can be repeated.
        """
        self._check_open()
        self._write_full_shards()
        if self._pending:
            # Each small shard stays over twice the next, so they are few and seldom rewritten.
            rows = self._pending_rows
            merged = 0
            while merged < len(self._small) and self._small[-1 - merged].rows <= 2 * rows:
                rows += self._small[-1 - merged].rows
                merged += 1
            self._write(self._pending_rows, merged, "small")
        if isinstance(batch := self._provisional, Batch):
            shard_fields = {"weight": batch.nbytes, "state": "provisional"}
            table = columns.to_table(batch)
            self._provisional = shards.write(
                self.path, self._store, table, self._counts.added, **shard_fields
            )
        last = [self._provisional] if isinstance(self._provisional, Shard) else []
        store = dataclasses.replace(self._store, shards=self._store.shards + last)
        if store != self._committed:
            self._folder.commit(store)
            self._committed = store
            self._counts.kept = sum(s.rows for s in store.shards if s.state != "provisional")

    def close(self) -> None:
        """Commit, and release the store for another writer.

        Raises:
            OSError: The commit failed. The writer stays open.
        """
        if self._folder.is_open:
            self.commit()
            self._folder.close()
            self._finalizer.detach()

    def abandon(self) -> None:
        """Close without committing, which discards the rows added since the last commit."""
        if self._folder.is_open:
            self._pending = []
            self._provisional = None
            with interrupts.suppress(OSError):
                self._folder.clean_up()
            self._folder.close()
            self._finalizer.detach()

    def __enter__(self) -> "Writer":
        """Return the writer. The block commits if it ends cleanly, and otherwise abandons."""
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        try:
            if error_type is None:
                self.close()
        finally:
            self.abandon()

    def _check_open(self) -> None:
        if not self._folder.is_open:
            raise UsageError(
                f"The writer of {self.path} is closed, or belongs to the parent process. "
                "Open another with append=True."
            )

    def _conformed(self, batch: Batch) -> Batch:
        if self._store.schema:
            batch = batch.fitted(self._store.schema, self._counts.added)
        if not self._counts.added and self._provisional is None:
            self._store = self._with_schema(self._store, self._store.schema or batch.schema, batch)
        # The columns of every shard are in one order.
        return Batch({name: batch.column(name) for name in self._store.schema}, self._store.schema)

    def _with_schema(self, store: Manifest, schema: Schema, first: Batch | None = None) -> Manifest:
        if self._index is None or not schema:
            index = [name for name, kind in schema.items() if _is_small(name, kind, first)]
        else:
            index = checked_fields(self._index, schema)
        for name in index:
            if schema[name] not in COMPARABLE:
                raise UsageError(
                    f"Field {name!r} is {schema[name]}. An index takes numbers, bools and strings."
                )
        return dataclasses.replace(store, schema=schema, index=index)

    def _small_shards(self) -> list[Shard]:
        """Return the mergeable shards after the last full one."""
        count = 0
        written = self._store.shards
        while count < len(written) and written[-1 - count].state == "small":
            count += 1
        return written[len(written) - count :]

    def _write_full_shards(self) -> None:
        while self._pending:
            rows = SHARD_ROWS - sum(shard.rows for shard in self._small)
            room = self._shard_bytes - sum(shard.weight for shard in self._small)
            if self._pending_rows < rows and self._pending_bytes < room:
                return
            self._pending = [Batch.joined(self._pending)]
            ends = np.cumsum(self._pending[0].sizes[: max(rows, 1)])
            self._write(
                min(int(np.searchsorted(ends, room)) + 1, len(ends)), len(self._small), "full"
            )

    def _write(self, count: int, merged: int, state: str) -> None:
        """Write the first `count` pending rows, after the rows of the last `merged` shards."""
        pending = Batch.joined(self._pending)
        batch = pending.take(slice(count))
        rest = pending.take(slice(count, None))
        split = len(self._store.shards) - merged
        kept = self._store.shards[:split]
        old = self._store.shards[split:]
        try:
            tables = [self._read_back(shard) for shard in old]
        except (ReadError, FileNotFoundError):
            # Readers will name the damaged shard. The new rows must not be lost with it.
            kept = kept + [dataclasses.replace(s, state="full") for s in old]
            old = []
            tables = []
        table = pa.concat_tables([*tables, columns.to_table(batch)])
        weight = batch.nbytes + sum(shard.weight for shard in old)
        start = sum(shard.rows for shard in kept)
        shard = shards.write(self.path, self._store, table, start, weight=weight, state=state)
        self._store = dataclasses.replace(self._store, shards=[*kept, shard])
        self._pending = [rest] if len(rest) else []
        self._pending_rows = len(rest)
        self._pending_bytes -= batch.nbytes
        self._small = self._small_shards()

    def _read_back(self, shard: Shard) -> pa.Table:
        path = self.path / shard.file
        fields = list(self._store.schema)
        with shards.open_file(path) as file:
            return shards.ShardFile(path, shard, file).table(fields, None)[0].select(fields)


class LiveWriter(Writer):
    """A run's writer, which can also commit provisional rows: the worst of an unfinished epoch."""

    def set_provisional(self, batch: Batch | None) -> None:
        """Set rows that end the store from the next commit on, until they are replaced."""
        self._check_open()
        self._provisional = self._conformed(batch) if batch else None


def _is_small(name: str, kind: object, first: Batch | None) -> bool:
    if kind != "string":
        return kind in NUMBERS
    return first is None or all(len(text or "") <= _SHORT_TEXT for text in first.column(name))


def _merged(mapping: object, fields: dict[str, Any]) -> dict[str, Any]:
    if mapping is None:
        return fields
    if not isinstance(mapping, Mapping):
        raise UsageError(f"Pass fields by name or in a dict, not in a {type(mapping).__name__}.")
    if twice := [name for name in fields if name in mapping]:
        raise UsageError(f"The field {twice[0]!r} is given twice.")
    return {**mapping, **fields}
