"""Moves records logged before `Run.watch` out of a resumed run that belongs to another model."""

import dataclasses
import shutil
from collections.abc import Mapping
from itertools import groupby
from typing import Any, NamedTuple

from tensorvitals.core.records import SYSTEM, Media, MetricsRecord
from tensorvitals.core.utils import atomic_io
from tensorvitals.pipeline.dispatcher import RecordDispatcher
from tensorvitals.pipeline.user_log.logger import UserLogger
from tensorvitals.store import RunReader, RunWriter
from tensorvitals.store.format import jsonl, layout, media, parquet_segment
from tensorvitals.store.format.layout import Attempt
from tensorvitals.store.read.step_set import ALL_STEPS


class AttemptRecords(NamedTuple):
    """The records of one attempt, with their original steps."""

    first_step: int
    metrics: list[MetricsRecord]
    media: list[Media]
    samples: dict[str, list[Mapping[str, Any]]]


def withdraw(writer: RunWriter) -> AttemptRecords:
    """Remove a closed writer's attempt from the run that it resumed, and return its records."""
    reader = RunReader(writer.path, warn=False)
    attempt = writer.attempt
    logged = AttemptRecords(
        attempt.first_step,
        _read_metrics(reader, attempt),
        _read_media(reader, attempt),
        _read_samples(reader, attempt),
    )
    if reader.ranks()[:1] == [attempt.rank] and writer.resumed_manifest is not None:
        atomic_io.replace(writer.path / layout.MANIFEST, jsonl.encode(writer.resumed_manifest))
    shutil.rmtree(attempt.path, ignore_errors=True)
    return logged


def log_again(
    logged: AttemptRecords, dispatcher: RecordDispatcher, user_logger: UserLogger
) -> None:
    """Add the records to a run that has just begun, as if they had been logged to it."""

    def shifted(step: int) -> int:
        is_own = step >= logged.first_step
        return step - logged.first_step + dispatcher.writer.first_step if is_own else step

    with dispatcher.lock:
        for record in logged.metrics:
            step = dispatcher.step_for_logging(shifted(record.step))
            dispatcher.add_metrics(record._replace(step=step))
        for item in logged.media:
            step = dispatcher.step_for_logging(shifted(item.step))
            dispatcher.add_media(dataclasses.replace(item, step=step))
    for name, rows in logged.samples.items():
        for step, group in groupby(rows, lambda row: row["step"]):
            batch = list(group)
            keys = [key for key in batch[0] if key not in ("step", "rank")]
            fields = {key: [row[key] for row in batch] for key in keys}
            user_logger.samples.log(
                name, fields, {}, keep=None, step=shifted(step), epoch=0, has_model=False
            )


def _read_metrics(reader: RunReader, attempt: Attempt) -> list[MetricsRecord]:
    batches = reader.visit(attempt, "metrics", lambda rows: rows, parquet_segment.read, ALL_STEPS)
    return [
        MetricsRecord(row["step"], row["time"], (row["name"],), (row["value"],))
        for batch in batches
        for row in batch.to_pylist()
        if not row["name"].startswith(SYSTEM)
    ]


def _read_media(reader: RunReader, attempt: Attempt) -> list[Media]:
    folder = attempt.path / layout.MEDIA_FOLDER
    items = (media.unpack(one, folder, attempt.rank) for one in reader.log(attempt, layout.MEDIA))
    return [dataclasses.replace(item, data=dict(item.data)) for item in items]


def _read_samples(reader: RunReader, attempt: Attempt) -> dict[str, list[Mapping[str, Any]]]:
    from tensorvitals.store.read import sample_stores

    entries: dict[str, list[tuple[Attempt, dict[str, Any]]]] = {}
    for entry in reader.log(attempt, layout.SAMPLES):
        entries.setdefault(entry["name"], []).append((attempt, entry))
    return {name: list(sample_stores.read(own, reader.note_error)) for name, own in entries.items()}
