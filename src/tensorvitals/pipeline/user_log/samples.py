"""Applies the `keep` option of `log_samples`, and passes the retained rows to the store."""

import functools
import threading
import time
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from tensorvitals.core.errors import UsageError
from tensorvitals.core.records import WORST_OF_STEPS
from tensorvitals.pipeline.dispatcher import RecordDispatcher
from tensorvitals.pipeline.user_log.sample_fields import batch_of
from tensorvitals.samples.batch import Batch
from tensorvitals.samples.retention import TopK, Worst, checked_keep
from tensorvitals.samples.schema import Schema
from tensorvitals.store.write.sample_writer import INCIDENTS, with_step_and_rank


class SampleLogger:
    """Implements a run's `log_samples`."""

    def __init__(self, dispatcher: RecordDispatcher) -> None:
        self._dispatcher = dispatcher
        self._sets: dict[str, _RetainedSamples] = {}
        self._lock = threading.RLock()

    def log(
        self,
        name: str,
        given: object,
        fields: Mapping[str, Any],
        *,
        keep: object,
        step: int | None,
        epoch: int,
        has_model: bool,
    ) -> None:
        name = checked_name(name)
        dispatcher = self._dispatcher
        with self._lock:
            if name not in self._sets:
                seed = [zlib.crc32(name.encode()), dispatcher.rank, dispatcher.writer.first_step]
                self._sets[name] = _RetainedSamples(np.random.default_rng(seed))
            kept = self._sets[name]
            try:
                if (batch := batch_of(given, fields, kept.schema)) is None:
                    return
                choice = checked_keep(keep, batch.schema)
            except UsageError as error:
                raise UsageError(f"Cannot log the samples {name!r}. {error}") from None
            with dispatcher.lock:
                dispatcher.logged_at = time.monotonic()
                if step is None:
                    step = dispatcher.step
                elif not has_model:
                    dispatcher.step_for_logging(step)
            kept.schema = batch.schema
            final = kept.add(with_step_and_rank(batch, step, dispatcher.rank), choice, step, epoch)
            dispatcher.writer.add_samples(name, step, final, kept.provisional)
            if (
                isinstance(choice, Worst)
                and choice.per == "epoch"
                and kept.begins_span(step, epoch)
            ):
                dispatcher.writer.add_event(WORST_OF_STEPS, {"name": name, "step": step})


class _RetainedSamples:
    """The schema of one name's samples, and its candidates for `Worst`."""

    def __init__(self, random: np.random.Generator) -> None:
        self.schema: Schema | None = None
        self.provisional: functools.partial[Batch] | None = (
            None  # replaced only when the rows change
        )
        self._random = random
        self._latest: tuple[int, int] | None = None  # step and epoch
        self._has_span = False
        self._open: dict[tuple[Worst, int], TopK] = {}  # by their step or epoch

    def begins_span(self, step: int, epoch: int) -> bool:
        """Return True once: when an epoch first gets rows in a second step."""
        before = self._latest
        self._latest = step, epoch
        if self._has_span or before is None or before[0] == step or before[1] != epoch:
            return False
        self._has_span = True
        return True

    def add(self, batch: Batch, keep: Worst | float, step: int, epoch: int) -> list[Batch]:
        """Add a batch, and return the rows that have become final."""
        now = {"step": step, "epoch": epoch}
        before = self._open
        still_open = {
            (worst, at): one for (worst, at), one in before.items() if at == now[worst.per]
        }
        final = [
            one.chosen().fitted(batch.schema) for k, one in before.items() if k not in still_open
        ]
        if isinstance(keep, Worst):
            key = keep, now[keep.per]
            still_open[key] = still_open.get(key, TopK(keep)).with_batch(batch)
        else:
            final.append(batch if keep == 1 else batch.take(self._random.random(len(batch)) < keep))
        self._open = still_open
        if not still_open:
            self.provisional = None
        elif self.provisional is None or self.provisional.args != (
            batch.schema,
            *still_open.values(),
        ):
            self.provisional = functools.partial(_worst_of, batch.schema, *still_open.values())
        return [rows for rows in final if len(rows)]


def checked_name(name: object) -> str:
    if not isinstance(name, str) or not name or not name.isprintable():
        raise UsageError(
            f'Samples need a name of printable text, as in log_samples("val", label=y), but got '
            f"{repr(name) if isinstance(name, str) else f'a {type(name).__name__}'}."
        )
    if name == INCIDENTS:
        raise UsageError(f"The samples {name!r} are the run's own. Choose another name.")
    return str.__str__(name)  # for a str enum, this gives the value


def _worst_of(schema: Schema, *candidates: TopK) -> Batch:
    return Batch.joined([one.chosen().fitted(schema) for one in candidates])
