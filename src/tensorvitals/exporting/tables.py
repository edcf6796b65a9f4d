"""Chooses the rows to export."""

import dataclasses
from fnmatch import fnmatchcase
from itertools import compress

import numpy as np
import pyarrow as pa

from tensorvitals.analysis.frames import finding_table
from tensorvitals.analysis.recording import Recording
from tensorvitals.analysis.selection import parse_steps
from tensorvitals.findings import Finding


def metrics(recording: Recording, name: str | None, steps: str | None) -> pa.Table:
    chosen = parse_steps(steps)
    table = recording.metrics(name).select(["step", "name", "value", "time", "rank"])
    if steps is None:
        return table
    at = table["step"].to_numpy()
    return table.filter(pa.array(chosen.touch(at, at), pa.bool_()))


def stats(recording: Recording, name: str | None, steps: str | None) -> pa.Table:
    return recording.stats(name, steps=steps, mode=None)


def findings(recording: Recording, name: str | None, steps: str | None) -> pa.Table:
    found = chosen_findings(recording, name, steps)
    table = finding_table([dataclasses.replace(one, sample_ids=None) for one in found])
    # An id is a number or text, and a column has one type.
    ids = [None if one.sample_ids is None else [*map(str, one.sample_ids)] for one in found]
    place = table.schema.get_field_index("sample_ids")
    return table.set_column(place, "sample_ids", pa.array(ids, pa.list_(pa.string())))


def chosen_findings(recording: Recording, name: str | None, steps: str | None) -> list[Finding]:
    found = recording.findings
    if name is not None:
        named = [one for one in found if one.where == name]
        found = named or [one for one in found if fnmatchcase(one.where, name)]
    at = np.array([one.step for one in found], np.int64)
    return list(compress(found, parse_steps(steps).touch(at, at)))


TABLES = {"metrics": metrics, "stats": stats, "findings": findings}
