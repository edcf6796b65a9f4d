"""Converts the store's record batches into the Arrow tables that `Recording` returns."""

import dataclasses
import json
from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.json

from tensorvitals.core.findings import Finding
from tensorvitals.core.records import bin_edges
from tensorvitals.store.format import schemas

_FINDING_TYPES = {
    "step": pa.int64(),
    "rank": pa.int32(),
    "micro_batch": pa.int64(),
    "samples": pa.list_(pa.int64()),
    "sample_ids": pa.list_(pa.string()),
    "slot": pa.int32(),
    "weight_step": pa.int64(),
    "measured": pa.float64(),
    "threshold": pa.float64(),
    "explains": pa.list_(pa.string()),
    "names_rank": pa.bool_(),
}


def plain_table(columns: pa.RecordBatch | Mapping[str, pa.Array]) -> pa.Table:
    """Return a table with dictionary columns decoded to strings and all columns nullable."""
    if isinstance(columns, pa.RecordBatch):
        columns = dict(zip(columns.schema.names, columns.columns, strict=True))
    return pa.table(
        {
            name: column.dictionary_decode() if pa.types.is_dictionary(column.type) else column
            for name, column in columns.items()
        }
    )


def histogram_table(rows: pa.RecordBatch) -> pa.Table:
    """Return one row per occupied histogram bin, with the bin's edges."""
    owners = rows["bins"].value_parent_indices()
    lower, upper = bin_edges(schemas.to_numpy(rows["bins"].flatten()))
    columns = {c: rows[c].take(owners) for c in ("step", "rank", "mode", "name", "signal", "slot")}
    columns["lower"] = schemas.to_arrow(lower, pa.float64())
    columns["upper"] = schemas.to_arrow(upper, pa.float64())
    columns["count"] = rows["counts"].flatten()
    by_value = np.lexsort((lower, schemas.to_numpy(owners)))
    return plain_table(columns).take(schemas.to_arrow(by_value, pa.int64()))


def unit_table(rows: pa.RecordBatch) -> pa.Table:
    """Return one row per unit, from rows that each hold a whole layer's units."""
    owners = rows["active"].value_parent_indices()
    owner = schemas.to_numpy(owners)
    unit = np.arange(len(owner)) - np.searchsorted(owner, owner)
    columns = {c: rows[c].take(owners) for c in ("step", "rank", "mode", "name", "slot")}
    columns["unit"] = schemas.to_arrow(unit, pa.int32())
    columns["samples"] = rows["samples"].take(owners)
    return plain_table(columns | {c: rows[c].flatten() for c in ("active", "abs_mean")})


def finding_table(findings: Sequence[Finding]) -> pa.Table:
    names = [field.name for field in dataclasses.fields(Finding)]
    schema = pa.schema([(name, _FINDING_TYPES.get(name, pa.string())) for name in names])
    if not findings:
        return pa.table([pa.nulls(0, field.type) for field in schema], schema=schema)
    # Go through JSON, because building arrays from Python objects imports pandas.
    data = "\n".join(map(_as_json, findings)).encode(errors="replace")
    reading = pyarrow.json.ReadOptions(use_threads=False, block_size=len(data) + 1)
    parsing = pyarrow.json.ParseOptions(explicit_schema=schema)
    return pyarrow.json.read_json(pa.BufferReader(data), reading, parsing)


def _as_json(finding: Finding) -> str:
    # An id may be a number or a string, but a column has a single type.
    ids = finding.sample_ids and [str(one) for one in finding.sample_ids]
    return json.dumps(dataclasses.asdict(finding) | {"sample_ids": ids}, ensure_ascii=False)
