"""A shard's rows as a reader first saw them, wherever a writer has since moved them."""

import io
import os
import weakref
from pathlib import Path
from typing import Any

import numpy as np

from tensorvitals.core import interrupts
from tensorvitals.core.errors import ReadError
from tensorvitals.samples import columns, manifest
from tensorvitals.samples.batch import Column
from tensorvitals.samples.manifest import Manifest, Shard
from tensorvitals.samples.shards import ShardFile, open_file


class ShardReader:
    def __init__(self, folder: Path, store: Manifest, shard: Shard, start: int) -> None:
        self.shard = shard
        self.schema = store.schema
        self._folder = folder
        self._id = store.id
        self._start = start
        self._location = shard, 0  # the shard that holds the rows now, and their place in it
        # Other rows keep their number for good. These can be replaced, so their file is held.
        self._held: io.FileIO | bytes | None = None
        if shard.state == "provisional":
            self._held = open_file(folder / shard.file)
            weakref.finalize(self, self._held.close)

    def __getstate__(self) -> dict[str, Any]:
        if isinstance(self._held, io.FileIO):
            return vars(self) | {"_held": os.pread(self._held.fileno(), self.shard.size, 0)}
        return vars(self)

    def read(self, fields: list[str], rows: Column | None = None) -> dict[str, Column]:
        """Return the fields of the given rows, or of all. One that this store lacks is None."""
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
    store = manifest.read(folder)
    while True:
        parts = []
        start = 0
        try:
            for shard in store.shards:
                parts.append(ShardReader(folder, store, shard, start))
                start += shard.rows
        except OSError as error:
            interrupts.reraise_interrupt(error)
            before = store
            store = manifest.read(folder)
            if store == before:
                raise _missing(folder / shard.file) from None
        else:
            return store, parts


def _missing(path: Path) -> ReadError:
    return ReadError(f"{path} is missing. Restore it from a copy, or load the store again.")
