"""Finds the measure of progress of a recorded run, as the rules do while they run."""

from collections import Counter

import numpy as np
import pyarrow as pa

from tensorvitals.analysis.selection import where_label
from tensorvitals.core.errors import UsageError
from tensorvitals.core.progress import (
    LOOP_SIGN,
    WEIGHTS_COPIED,
    Measure,
    Request,
    choose_measure,
    jumps_at_copies,
    parse_request,
)
from tensorvitals.core.records import OBJECTIVE
from tensorvitals.core.utils.formatting import first_few
from tensorvitals.store import RunSource
from tensorvitals.store.format import schemas
from tensorvitals.store.format.schemas import Column
from tensorvitals.store.read.step_set import ALL_STEPS


def request_of(reader: RunSource, progress: str | None = None) -> Request:
    """Return `progress`, checked against the run's metrics, or else what the run was given."""
    if progress is None:
        try:
            return parse_request(reader.manifest().get("progress"))
        except UsageError:  # written by a later version
            return Request()
    request = parse_request(progress)
    if request.metric and request.metric.name not in (names := tuple(metric_counts(reader))):
        raise UsageError(
            f"progress names {request.metric.name!r}, which {reader.path} does not have. "
            f"It has {first_few(names, 12) or 'no metrics'}."
        )
    return request


def measure_of(reader: RunSource, progress: str | None = None) -> Measure:
    """Return the kind of training and its measure of progress, from the lowest rank's records."""
    first = reader.ranks()[:1]
    facts = reader.events("fact", first)
    signs = {fact["data"]["sign"] for fact in facts if fact["kind"] == LOOP_SIGN}
    if copies := [fact["step"] for fact in facts if fact["kind"] == WEIGHTS_COPIED]:
        rows = reader.rows(
            "metrics", ALL_STEPS, first, lambda rows: where_label(rows["name"], OBJECTIVE.__eq__)
        )
        if jumps_at_copies(schemas.to_numpy(rows["step"]), schemas.to_numpy(rows["value"]), copies):
            signs.add("target_network")
    return choose_measure(request_of(reader, progress), tuple(metric_counts(reader)), signs)


def metric_counts(reader: RunSource) -> dict[str, int]:
    """Return the number of values of each metric, in the first and the last rank."""
    counts: Counter[str] = Counter()

    def note_names(rows: pa.RecordBatch) -> Column:
        used = np.bincount(schemas.to_numpy(rows["name"]))
        labels = rows["name"].dictionary.to_pylist()
        counts.update({labels[code]: int(used[code]) for code in np.flatnonzero(used)})
        return np.zeros(rows.num_rows, bool)

    ranks = reader.ranks()
    # The last stage of a pipeline has the loss.
    reader.rows("metrics", ALL_STEPS, sorted({*ranks[:1], *ranks[-1:]}), note_names)
    return counts
