"""Selects the rows of each table that `tensorvitals export` can write."""

from fnmatch import fnmatchcase
from itertools import compress

import numpy as np
import pyarrow as pa

from tensorvitals.analysis.arrow_tables import finding_table
from tensorvitals.analysis.recording import Recording
from tensorvitals.analysis.selection import parse_steps
from tensorvitals.core.findings import Finding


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
    return finding_table(chosen_findings(recording, name, steps))


def chosen_findings(recording: Recording, name: str | None, steps: str | None) -> list[Finding]:
    found = recording.findings
    if name is not None:
        named = [one for one in found if one.where == name]
        found = named or [one for one in found if fnmatchcase(one.where, name)]
    at = np.array([one.step for one in found], np.int64)
    return list(compress(found, parse_steps(steps).touch(at, at)))


TABLES = {"metrics": metrics, "stats": stats, "findings": findings}
