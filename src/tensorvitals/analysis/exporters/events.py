"""Exports a recording as TensorBoard event files."""

import math
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa

from tensorvitals.analysis.exporters import tables
from tensorvitals.analysis.recording import Recording
from tensorvitals.core.errors import ReadError
from tensorvitals.core.utils.console import warn
from tensorvitals.writers import RunInfo
from tensorvitals.writers.tensorboard import TensorBoard, projector
from tensorvitals.writers.tensorboard.writer import STEM

_SUFFIX = ".export"
_BATCH_ROWS = 16_384


def write_events(recording: Recording, folder: Path, name: str | None, steps: str | None) -> int:
    """Write event files, and return the number of metric values, media and findings written.

    `name` selects among the metrics and media, and does not filter the findings.
    """
    metrics = tables.metrics(recording, name, steps)
    media = recording.media(name, steps=steps)
    findings = tables.chosen_findings(recording, None, steps)
    ranks = {rank or 0 for rank in metrics["rank"].unique().to_pylist()}
    ranks = ranks | {item.rank for item in media} or {0}
    writers = {rank: TensorBoard(folder, suffix=_SUFFIX, ranks="all") for rank in ranks}
    config = recording.config
    state = recording.state
    for rank, writer in writers.items():
        writer.open(RunInfo(recording.name, folder, config, rank, len(ranks), 0, 0, False))
    for rank, step, values, time in _by_step(metrics):
        writers[rank].write_metrics(step, values, time)
    count = int(metrics.num_rows) + len(findings)
    left_out: set[str] = set()
    for item in media:
        try:
            writers[item.rank].write_media(item)
            count += 1
        except ReadError as error:
            # One message for a whole series that is private, and not one for each step.
            is_private = isinstance(error.__cause__, PermissionError)
            if not is_private:
                warn(f"{error} {item.name!r} of step {item.step} is left out.")
            elif item.name not in left_out:
                left_out.add(item.name)
                warn(f"{error} {item.name!r} is left out.")
    for finding in sorted(findings, key=lambda finding: finding.step):
        writers.get(finding.rank, writers[min(ranks)]).write_finding(finding)
    for writer in writers.values():
        writer.close(state)
    return count


def is_an_export(folder: Path) -> bool:
    """Return whether `folder` holds only files from `write_events`, and so is safe to replace."""
    files = [path for path in folder.rglob("*") if not path.is_dir()]
    logs = {path for path in files if path.name.startswith(STEM) and path.suffix == _SUFFIX}
    return bool(logs) and all(
        path in logs or path.name == projector.CONFIG or path.parent.name == projector.FOLDER
        for path in files
    )


def _by_step(metrics: pa.Table) -> Iterator[tuple[int, int, dict[str, float], float]]:
    values: dict[str, float] = {}
    place = (0, 0)
    began = 0.0
    for batch in metrics.to_batches(_BATCH_ROWS):
        columns = (column.to_pylist() for column in batch.columns)
        for step, name, value, time, rank in zip(*columns, strict=True):
            if values and (place != (rank or 0, step) or name in values):
                yield *place, values, began
                values = {}
            if not values:
                # Other tools' logs may have no times.
                place = (rank or 0, step)
                began = time if time and math.isfinite(time) else 0.0
            values[name] = value
    if values:
        yield *place, values, began
