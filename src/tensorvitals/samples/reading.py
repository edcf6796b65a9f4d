"""Reads a sample store. Nothing here imports torch."""

import importlib
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from tensorvitals.core.errors import UsageError
from tensorvitals.core.validation import whole_number
from tensorvitals.samples import manifest
from tensorvitals.samples.batch import Column, as_objects
from tensorvitals.samples.conditions import Condition
from tensorvitals.samples.schema import (
    CATEGORIES,
    COMPARABLE,
    FLOATS,
    NUMBERS,
    Schema,
    Type,
    checked_fields,
    dtype_of,
)
from tensorvitals.samples.selection import FilteredShard, Selection
from tensorvitals.samples.shards import open_store

if TYPE_CHECKING:
    from tensorvitals.samples.loading import Dataset, Stream

Row = dict[str, Any]
Fields = Iterable[str] | None
_ITERATION_BYTES = 2**23


def load(path: str | os.PathLike[str]) -> "Samples":
    """Open a sample store at its last commit. Later commits do not change what the result shows.

    Args:
        path: The store's folder. For a run's samples, use `Recording.samples`.

    Returns:
        All rows of the store. Values are read only when they are asked for.

    Raises:
        vitals.Error: The folder is not a store, or its manifest is damaged or unreadable.

    Example:
        ```python
        samples = vitals.samples.load("shapes")
        samples.where(label=2).sort("loss", descending=True).page(0, size=20)
        ```
    """
    return Samples._of([(Path(path).expanduser(), None)])


def load_together(stores: Iterable[tuple[Path, int | None]]) -> "Samples":
    """Return one view of several stores, each without its rows from a given `step` on."""
    return Samples._of([pair for pair in stores if not _is_being_created(pair[0])])


class Samples:
    """The rows of a sample store, or a filtered and sorted view of them.

    Get one from `vitals.samples.load` or `Recording.samples`. Views can be chained. Counting,
    filtering and sorting read only the fields that they name, and other fields are read only for
    the rows that are asked for. A row is a dict by field name.

    Attributes:
        schema: Each field's type, such as `"int64"` or `("float32", (3, -1))`.
        index: The fields that are counted ahead of time, and offered for grouping.
    """

    def __init__(self, selection: Selection, schema: Schema, index: list[str]) -> None:
        self._selection = selection
        self.schema = schema
        self.index = index

    @classmethod
    def _of(cls, stores: list[tuple[Path, int | None]]) -> "Samples":
        shards: list[FilteredShard] = []
        schema: Schema = {}
        index: list[str] = []
        for folder, before in stores:
            store, readers = open_store(folder.absolute())
            cut = () if before is None else (Condition("step", "<", (before,)),)
            shards += [
                FilteredShard(reader, cut if "step" in store.schema else ()) for reader in readers
            ]
            schema |= {n: _common(schema.get(n, kind), kind) for n, kind in store.schema.items()}
            index += store.index
        index = [name for name in schema if name in index and schema[name] in COMPARABLE]
        return cls(Selection(shards), schema, index)

    @property
    def category_fields(self) -> list[str]:
        """The fields to group by: the integers, bools and strings of the index."""
        return [name for name in self.index if self.schema[name] in CATEGORIES]

    def __len__(self) -> int:
        """Return the number of rows in this view."""
        return len(self._selection)

    def __repr__(self) -> str:
        return f"<Samples: {len(self):,} rows of {list(self.schema)}>"

    def __getitem__(self, position: int) -> Row:
        """Read one row.

        Args:
            position: The row's position in this view. A negative one counts from the end.

        Returns:
            A dict of all fields.

        Raises:
            IndexError: There is no such row. It is also a `vitals.Error`.
        """
        return self.take([position])[0]

    def __iter__(self) -> Iterator[Row]:
        """Iterate over the rows as dicts, reading a few megabytes at a time."""
        size = int(np.clip(_ITERATION_BYTES // self._row_bytes(), 1, 4096))
        for start in range(0, len(self), size):
            yield from self.page(start // size, size)

    def where(self, condition: Any = None, /, **equal: Any) -> "Samples":
        """Filter the rows. NaN equals NaN, and is larger than any number.

        Args:
            condition: A tuple of a field, an operator and a value. The operators are `==`, `!=`,
                `<`, `<=`, `>`, `>=`, `in` and `not in`.
            **equal: Fields that must equal the given values.

        Returns:
            A view of the rows that meet all the conditions.

        Raises:
            vitals.Error: A field is unknown or is not a number, bool or string, or a value has
                another type.

        Example:
            ```python
            samples.where(("loss", ">", 2.0), label=3)
            ```
        """
        wanted = [(name, "==", value) for name, value in equal.items()]
        if condition is not None:
            if not isinstance(condition, tuple | list) or len(condition) != 3:
                raise UsageError(f'A condition is like ("loss", ">", 2.0), not {condition!r}.')
            wanted.append(tuple(condition))
        conditions = tuple(
            Condition.of(name, self._type(name, COMPARABLE, "filter by"), sign, value)
            for name, sign, value in wanted
        )
        return Samples(self._selection.narrowed(conditions), self.schema, self.index)

    def sort(self, field: str, descending: bool = False) -> "Samples":
        """Sort the rows. Ties keep their order, NaN is the largest, and None always comes last.

        Args:
            field: A number, bool or string field. It is read from all rows of the view, once.
            descending: Put the largest first.

        Returns:
            A sorted view.
        """
        self._type(field, COMPARABLE, "sort by")
        return Samples(self._selection.sorted(field, descending), self.schema, self.index)

    def categories(self, field: str) -> dict[Any, int]:
        """Count the rows for each value of a field.

        Args:
            field: An integer, bool or string field.

        Returns:
            The number of rows by value, in the order of the values.
        """
        self._type(field, CATEGORIES, "group by")
        counts = self._selection.count_values(field)
        return {value: counts[value] for value in sorted(counts, key=_none_last)}

    def confusion(self, a: str, b: str) -> dict[tuple[Any, Any], int]:
        """Count the rows for each pair of values of two fields, as in a confusion matrix.

        Args:
            a: An integer, bool or string field, such as "label".
            b: Another, such as "prediction".

        Returns:
            The number of rows by `(a, b)` value, for the pairs that occur.
        """
        for field in (a, b):
            self._type(field, CATEGORIES, "group by")
        counts: Counter[tuple[Any, Any]] = Counter()
        for filtered in filter(len, self._selection.shards):
            found = filtered.read(list({a, b}))
            counts.update(zip(found[a].tolist(), found[b].tolist(), strict=True))
        return {pair: counts[pair] for pair in sorted(counts, key=lambda p: [*map(_none_last, p)])}

    def page(self, number: int, size: int = 50, fields: Fields = None) -> list[Row]:
        """Read one page of rows.

        Args:
            number: The page, counted from 0.
            size: The number of rows on a page.
            fields: The fields to read. By default, all.

        Returns:
            The rows as dicts. A page past the end is empty.
        """
        start = whole_number("number", number, 0) * whole_number("size", size, 1)
        end = self._selection.count_up_to(start + size)
        return self.take(np.arange(min(start, end), end), fields)

    def take(self, positions: Iterable[int], fields: Fields = None) -> list[Row]:
        """Read the rows at some positions.

        Args:
            positions: Positions in this view. A negative one counts from the end.
            fields: The fields to read. By default, all.

        Returns:
            The rows as dicts, in the order of `positions`.

        Raises:
            IndexError: A position is out of range. It is also a `vitals.Error`.
        """
        names = self._fields(fields)
        places = self._places(positions)
        rows: list[Row] = [{} for _ in places]
        for filtered, within, which in self._selection.locate(places) if rows else ():
            targets = [rows[place] for place in which.tolist()]
            for name, column in filtered.read(names, within).items():
                for row, value in zip(targets, as_objects(column), strict=True):
                    row[name] = value
        return rows

    def column(self, field: str) -> Column:
        """Read one field of all rows.

        Args:
            field: The field's name.

        Returns:
            One NumPy array with rows on the first axis. It is numeric if all values are numbers or
                arrays of one shape, and otherwise an array of objects.
        """
        kind = self.schema[self._fields([field])[0]]
        dtype, shape = (kind, ()) if isinstance(kind, str) else kind
        is_dense = (bool(shape) or dtype in NUMBERS) and -1 not in shape
        if not len(self):
            return np.empty((0, *shape), dtype_of(dtype)) if is_dense else np.empty(0, object)
        column = self._selection.unsorted(field)
        if (order := self._selection.order()) is not None:
            column = column[order]
        if is_dense and column.dtype == object and all(value is not None for value in column):
            return np.array(column.tolist(), dtype_of(dtype))
        return column

    def dataset(
        self, fields: Fields = None, transform: Callable[[Row], Any] | None = None
    ) -> "Dataset":
        """Make a torch `Dataset` with random access.

        Give this, and not `stream`, to a trainer that splits the data over ranks itself, as
        Lightning and Accelerate do.

        Args:
            fields: The fields to read. By default, all.
            transform: Takes a row and returns the item. Images need one, since torch cannot collate
                them.

        Returns:
            A map-style dataset, which forked and spawned workers can both use.
        """
        dataset: Dataset = _loading().Dataset(self, self._fields(fields), transform)
        return dataset

    def stream(
        self,
        *,
        seed: int = 0,
        shuffle: bool = True,
        fields: Fields = None,
        transform: Callable[[Row], Any] | None = None,
        even: Literal["drop", "pad"] | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        threads: int = 2,
        buffer_mb: float = 32,
    ) -> "Stream":
        """Make a torch `IterableDataset` that gives each row to one DataLoader worker of one rank.

        It shuffles blocks of neighbouring rows, and then the rows in its buffer, so it reads much
        less than random access does. Call its `set_epoch(epoch)` before each epoch, or the order
        repeats. Each worker has a short last batch, so an epoch can have more batches than
        `len(loader)`.

        Args:
            seed: The seed of the order. It must be the same on all ranks.
            shuffle: Whether to shuffle the rows.
            fields: The fields to read. By default, all.
            transform: Takes a row and returns the item.
            even: By default ranks may differ by a row, and so by a batch, on which DDP hangs.
                "drop" leaves out, and "pad" repeats, fewer than `world_size` rows in each epoch to
                make them equal.
            rank: This process's rank. By default, that in the process group.
            world_size: The number of ranks. Pass both this and `rank`, or neither.
            threads: The number of reading threads in each worker.
            buffer_mb: The size of the shuffle buffer in MiB, up to 32,768 rows. Each worker holds
                two.

        Returns:
            The dataset.

        Example:
            ```python
            stream = samples.stream(seed=0, even="pad")
            loader = torch.utils.data.DataLoader(stream, batch_size=64, num_workers=2)
            for epoch in range(10):
                stream.set_epoch(epoch)
                for batch in loader:
                    ...
            ```
        """
        stream: Stream = _loading().Stream(
            self.dataset(fields, transform),
            self._row_bytes(),
            seed=seed,
            shuffle=shuffle,
            even=even,
            rank=rank,
            world_size=world_size,
            threads=threads,
            buffer_mb=buffer_mb,
        )
        return stream

    def _row_bytes(self) -> float:
        shards = [filtered.reader.shard for filtered in self._selection.shards]
        return max(1.0, sum(s.weight for s in shards) / max(1, sum(s.rows for s in shards)))

    def _fields(self, fields: Fields) -> list[str]:
        return list(self.schema) if fields is None else checked_fields(fields, self.schema)

    def _type(self, field: str, allowed: tuple[str, ...], purpose: str) -> Type:
        kind = self.schema[self._fields([field])[0]]
        if kind not in allowed:
            others = [name for name, other in self.schema.items() if other in allowed]
            raise UsageError(f"Cannot {purpose} {field!r}, which is {kind}. Use one of {others}.")
        return kind

    def _places(self, positions: Any) -> Column:
        is_array_like = hasattr(positions, "shape") or not isinstance(positions, Iterable)
        places = np.asarray(positions if is_array_like else list(positions))
        if not places.size:
            return np.empty(0, np.int64)
        if places.ndim != 1 or places.dtype.kind not in "iu":
            raise UsageError(
                "Pass a row's number, as in samples[0], or a list, as in samples.take([0, 5])."
            )
        low = int(places.min())
        high = int(places.max())
        if high >= self._selection.count_up_to(high + 1):
            raise PositionError(f"There is no row {high} among {len(self):,}.")
        if low < 0 and low < -len(self):
            raise PositionError(f"There is no row {low} among {len(self):,}.")
        return places.astype(np.int64) % len(self) if low < 0 else places.astype(np.int64)


class PositionError(UsageError, IndexError):
    """A row's position is out of range. It is an IndexError, which ends a loop over a Dataset."""


def _loading() -> Any:
    return importlib.import_module("tensorvitals.samples.loading")  # only this module needs torch


def _none_last(value: Any) -> tuple[bool, Any]:
    return value is None, value


def _is_being_created(folder: Path) -> bool:
    is_bare = folder.is_dir() and not (folder / manifest.NAME).exists()
    return is_bare and not any(folder.glob("*.parquet"))


def _common(a: Type, b: Type) -> Type:
    """Return the type of a field that two stores hold. Each row keeps that of its own store."""
    if a == b:
        return a
    if a in NUMBERS and b in NUMBERS:
        name = np.result_type(str(a), str(b)).name
        return name if name in (*CATEGORIES, *FLOATS) else "float64"
    if isinstance(a, tuple) and isinstance(b, tuple) and (a[0], len(a[1])) == (b[0], len(b[1])):
        return a[0], tuple(m if m == n else -1 for m, n in zip(a[1], b[1], strict=True))
    return "mixed"
