"""Shapes the store's rows into the tables that users get."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa

from tensorvitals.findings import Finding
from tensorvitals.records import bin_edges
from tensorvitals.store import tables

_FINDING_TYPES = {
    "step": pa.int64(),
    "rank": pa.int32(),
    "micro_batch": pa.int64(),
    "samples": pa.list_(pa.int64()),
}


def plain_table(columns: pa.RecordBatch | Mapping[str, pa.Array]) -> pa.Table:
    """Return a table with strings in place of dictionaries, whose columns may all hold nulls."""
    if isinstance(columns, pa.RecordBatch):
        columns = dict(zip(columns.schema.names, columns.columns, strict=True))
    return pa.table(
        {
            name: column.dictionary_decode() if pa.types.is_dictionary(column.type) else column
            for name, column in columns.items()
        }
    )


def histogram_table(rows: pa.RecordBatch) -> pa.Table:
    owners = rows["bins"].value_parent_indices()
    lower, upper = bin_edges(tables.to_numpy(rows["bins"].flatten()))
    columns = {c: rows[c].take(owners) for c in ("step", "rank", "mode", "name", "signal", "slot")}
    columns["lower"] = tables.to_arrow(lower, pa.float64())
    columns["upper"] = tables.to_arrow(upper, pa.float64())
    columns["count"] = rows["counts"].flatten()
    by_value = np.lexsort((lower, tables.to_numpy(owners)))
    return plain_table(columns).take(tables.to_arrow(by_value, pa.int64()))


def unit_table(rows: pa.RecordBatch) -> pa.Table:
    owners = rows["active"].value_parent_indices()
    owner = tables.to_numpy(owners)
    unit = np.arange(len(owner)) - np.searchsorted(owner, owner)
    columns = {c: rows[c].take(owners) for c in ("step", "rank", "mode", "name", "slot")}
    columns["unit"] = tables.to_arrow(unit, pa.int32())
    columns["samples"] = rows["samples"].take(owners)
    return plain_table(columns | {c: rows[c].flatten() for c in ("active", "abs_mean")})


def finding_table(findings: Sequence[Finding]) -> pa.Table:
    names = [field.name for field in dataclasses.fields(Finding)]
    schema = pa.schema([(name, _FINDING_TYPES.get(name, pa.string())) for name in names])
    return pa.Table.from_pylist([dataclasses.asdict(finding) for finding in findings], schema)
