"""Rows that have been checked and copied, and not yet encoded."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorvitals.core import interrupts
from tensorvitals.core.errors import UsageError
from tensorvitals.core.media.images import Image
from tensorvitals.samples import values
from tensorvitals.samples.schema import (
    FLOATS,
    INTEGERS,
    NUMBERS,
    Schema,
    Type,
    checked,
    checked_name,
    dtype_of,
)

# Numbers and arrays of one shape are one array, with rows on the first axis. Anything else, and
# any column with a None in it, is an array of objects.
Column = NDArray[Any]


class Batch:
    """Columns of equal length with their schema. The values are copies of the user's."""

    def __init__(self, columns: dict[str, Column], schema: Schema) -> None:
        self._columns = columns
        self.schema = schema
        self._sizes: NDArray[np.int64] | None = None

    @classmethod
    def of(
        cls, columns: Mapping[str, Any], schema: Mapping[str, Any] | None = None, first_row: int = 0
    ) -> "Batch":
        """Check and copy one value for each row in each column. Errors count from `first_row`."""
        if not isinstance(columns, Mapping) or not columns:
            raise UsageError(f"Row {first_row} has no fields. Name them, as in label=labels.")
        types = None if schema is None else checked(schema)
        if types is not None:
            _check_names(columns, types, first_row)
        made = {
            checked_name(name): _column(name, columns[name], (types or {}).get(name), first_row)
            for name in types or columns
        }
        lengths = {name: len(column) for name, (column, _) in made.items()}
        if len(set(lengths.values())) > 1:
            shortest = min(lengths, key=lengths.__getitem__)
            raise UsageError(
                f"Row {first_row + lengths[shortest]} lacks the field {shortest!r}. "
                f"Each column needs one value for each row, and their lengths are {lengths}."
            )
        return cls({n: c for n, (c, _) in made.items()}, {n: t for n, (_, t) in made.items()})

    @classmethod
    def joined(cls, batches: Sequence["Batch"]) -> "Batch":
        """Return the rows of one or more batches, in the schema of the first."""
        first = batches[0]
        if len(batches) == 1:
            return first
        alike = [batch.fitted(first.schema) for batch in batches]
        return cls({n: join([b._columns[n] for b in alike]) for n in first.schema}, first.schema)

    def __len__(self) -> int:
        return len(next(iter(self._columns.values())))

    @property
    def sizes(self) -> NDArray[np.int64]:
        """The approximate size of each row in bytes."""
        if self._sizes is None:
            sizes = np.zeros(len(self), np.int64)
            for column in self._columns.values():
                if column.dtype == object:
                    sizes += np.fromiter(map(_size_of, column), np.int64, len(column))
                else:
                    sizes += column[:1].nbytes
            self._sizes = sizes
        return self._sizes

    @property
    def nbytes(self) -> int:
        return int(self.sizes.sum())

    def column(self, name: str) -> Column:
        return self._columns[name]

    def take(self, positions: Any) -> "Batch":
        """Return the rows at positions or a mask. A slice shares memory with this batch."""
        if not isinstance(positions, slice):
            positions = np.asarray(positions, None if len(positions) else np.int64)
        taken = Batch({name: c[positions] for name, c in self._columns.items()}, self.schema)
        taken._sizes = None if self._sizes is None else self._sizes[positions]
        return taken

    def with_columns(self, /, **arrays: Any) -> "Batch":
        more = Batch.of(arrays)
        if len(more) != len(self):
            raise UsageError(f"{list(arrays)} have {len(more)} rows, and the others {len(self)}.")
        return Batch(self._columns | more._columns, self.schema | more.schema)

    def fitted(self, schema: Schema, first_row: int = 0) -> "Batch":
        """Return the rows converted to `schema`. Errors count rows from `first_row`."""
        return self if schema == self.schema else Batch.of(self._columns, schema, first_row)


def objects(items: Iterable[Any]) -> Column:
    """Return a one-dimensional object array, even if the items are arrays themselves."""
    return np.fromiter(items, object)


def as_objects(column: Column) -> Column:
    return column.astype(object, copy=False) if column.ndim == 1 else objects(column)


def join(columns: Sequence[Column]) -> Column:
    """Concatenate columns, as objects if their shapes or representations differ."""
    if len({(column.dtype == object, column.shape[1:]) for column in columns}) > 1:
        columns = [as_objects(column) for column in columns]
    return np.concatenate(columns)


def _size_of(value: Any) -> int:
    if isinstance(value, str | bytes):
        return 8 + len(value)
    if hasattr(value, "getbands"):
        return int(value.width * value.height * len(value.getbands()))
    return int(getattr(value, "nbytes", 8))


def _check_names(columns: Mapping[str, Any], schema: Schema, row: int) -> None:
    for name in columns:
        if name not in schema:
            raise UsageError(
                f"Row {row} has the field {name!r}, and the schema has only {list(schema)}."
            )
    for name in schema:
        if name not in columns:
            raise UsageError(f"Row {row} lacks the field {name!r}. Pass None if it has no value.")


@contextlib.contextmanager
def _naming_row_and_field(row: int, name: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        interrupts.reraise_interrupt(error)
        raise UsageError(f"Row {row}, field {name!r}: {error}.") from None


def _column(name: str, given: Any, kind: Type | None, first_row: int) -> tuple[Column, Type]:
    # A failure here recurs below, row by row, where the error can name the row.
    with interrupts.suppress(ValueError):
        if whole := _convert_whole_column(given, kind):
            return whole
    with _naming_row_and_field(first_row, name):
        items = _items(given)
    kind = kind or _inferred(name, items, first_row)
    converted = []
    for row, item in enumerate(items, first_row):
        with _naming_row_and_field(row, name):
            converted.append(None if item is None else values.convert(item, kind))
    dtype, shape = (kind, ()) if isinstance(kind, str) else kind
    is_numeric = bool(shape) or dtype in NUMBERS
    if is_numeric and -1 not in shape and all(item is not None for item in converted):
        return np.array(converted, dtype_of(dtype)).reshape(len(items), *shape), kind
    return objects(v.item() if isinstance(v, np.generic) else v for v in converted), kind


def _convert_whole_column(given: Any, kind: Type | None) -> tuple[Column, Type] | None:
    if isinstance(kind, str) and kind not in NUMBERS:
        return None
    if values.is_array(given):
        if not given.ndim:
            return None
    elif not isinstance(given, list) or set(map(type, given)) not in ({int}, {float}, {bool}):
        return None
    rows = values.numbers(given)
    kind = kind or values.array_type(rows.dtype, rows.shape[1:])
    return values.fit(rows, kind, is_typed=True), kind


def _items(given: Any) -> list[Any]:
    if isinstance(given, Image):
        return values.pictures(given)
    if not isinstance(given, str | bytes | bytearray | Mapping | set):
        with contextlib.suppress(TypeError):
            return list(given)
    raise ValueError(f"a column needs one value for each row, not a single {type(given).__name__}")


def _inferred(name: str, items: list[Any], first_row: int) -> Type:
    """Infer a type from the first value, widened for later floats or other lengths."""
    kinds = []
    for row, item in enumerate(items, first_row):
        if item is not None:
            with _naming_row_and_field(row, name):
                kinds.append(values.type_of(item))
    if not kinds:
        raise UsageError(
            f"Row {first_row}, field {name!r}: there is no value to tell its type from. "
            "Give it one in the first rows, or declare a schema."
        )
    if isinstance(kinds[0], str):
        return _widest_dtype([kind for kind in kinds if isinstance(kind, str)])
    arrays = [k for k in kinds if not isinstance(k, str) and len(k[1]) == len(kinds[0][1])]
    dtypes = [dtype for dtype, shape in arrays if 0 not in shape]  # [] has no dtype of its own
    lengths = zip(*(shape for _, shape in arrays), strict=True)
    shape = tuple(ns[0] if len(set(ns)) == 1 else -1 for ns in lengths)
    return _widest_dtype(dtypes or [arrays[0][0]]), shape


def _widest_dtype(dtypes: list[str]) -> str:
    is_mixed = any("float" in dtype and dtype != dtypes[0] for dtype in dtypes)
    return "float64" if is_mixed and dtypes[0] in INTEGERS + FLOATS else dtypes[0]
