"""Saves the step of a finding as an incident, with its bad samples, and says how to replay it."""

import dataclasses
import math
import shlex
from pathlib import Path

from torch import Tensor

from tensorvitals import torch_internals
from tensorvitals.capture.model_index import ModelIndex
from tensorvitals.core.findings import Finding
from tensorvitals.core.interrupts import reraise_interrupt
from tensorvitals.core.nonfinite_event import NonFiniteEvent
from tensorvitals.core.utils.console import info, warn
from tensorvitals.core.utils.formatting import short_path
from tensorvitals.debugging.incidents import io
from tensorvitals.debugging.incidents.diagnose import Diagnosis
from tensorvitals.debugging.incidents.options import Incidents
from tensorvitals.debugging.incidents.rank_vote import VOTE_SECONDS
from tensorvitals.debugging.incidents.shards import placement_of, shard_placements
from tensorvitals.debugging.incidents.size_limit import within_limits
from tensorvitals.debugging.incidents.tensor_files import OutOfTimeError
from tensorvitals.debugging.tracing.model_copy import named_weights
from tensorvitals.debugging.tracing.snapshot import StepSnapshot
from tensorvitals.debugging.tracing.step_buffer import StepSnapshotBuffer
from tensorvitals.pipeline.dispatcher import RecordDispatcher
from tensorvitals.store.format.layout import INCIDENTS_FOLDER
from tensorvitals.torch_internals.distributed import shortest_timeout


class IncidentSaver:
    """Writes incidents to the run folder. A failure to write one costs a warning."""

    def __init__(
        self,
        model_index: ModelIndex,
        dispatcher: RecordDispatcher,
        limits: Incidents,
        step_buffer: StepSnapshotBuffer,
    ) -> None:
        self._model_index = model_index
        self._dispatcher = dispatcher
        self._limits = limits
        self._step_buffer = step_buffer

    def save(
        self, finding: Finding, diagnosis: Diagnosis | None, snapshot: StepSnapshot, began_at: float
    ) -> Finding:
        """Save the step, and return the finding with the incident's path if that worked.

        Other ranks may have been waiting for this one since `began_at`, in `time.monotonic`.
        """
        dispatcher = self._dispatcher
        event = diagnosis.event if diagnosis else None
        call = diagnosis.module_call if diagnosis else None
        if not dispatcher.writer.sync():
            return finding
        try:
            with torch_internals.unobserved():
                incident = self._incident(finding, diagnosis, snapshot)
                incident = within_limits(incident, self._limits, call, self._step_buffer.settings())
                path = self._write(incident, began_at)
        except Exception as error:
            reraise_interrupt(error)
            (dispatcher.writer.warn_disk_error if isinstance(error, OSError) else warn)(
                f"the incident of step {finding.step} could not be saved ({error}). "
                "Training continues, and the finding is kept."
            )
            return finding
        if event and event.arrival is not None:
            return finding
        self._save_bad_samples(finding, event, snapshot)
        command = f"Next: tensorvitals replay {shlex.quote(short_path(path))}"
        if incident.op is not None:
            info(command)
        elif event and event.postponed and incident.snapshot.gap is None:
            info(f"{command} --model MODULE:FACTORY")
        else:
            info(f"The step is saved in {short_path(path)}")
        return dispatcher.amend(dataclasses.replace(finding, incident=str(path)))

    def _incident(
        self, finding: Finding, diagnosis: Diagnosis | None, snapshot: StepSnapshot
    ) -> io.Incident:
        event = diagnosis.event if diagnosis else None
        weights: dict[str, Tensor]
        if diagnosis and diagnosis.alone:
            snapshot, weights = diagnosis.alone
            placements = {name: placement_of(weight) for name, weight in weights.items()}
        else:
            named = named_weights(self._model_index.model)
            weights = {name: torch_internals.local_shard(weight) for name, weight in named}
            placements = shard_placements(self._model_index)
        if event and event.arrival is not None:
            reason = "it holds only this rank's shards. Give the incident of the rank of origin"
            snapshot = StepSnapshot([], [], snapshot.batch_dim, reason)
        return io.Incident(
            *(finding.kind, finding.step, finding.rank, finding.message),
            where=event.where if event else finding.where,
            event=event,
            snapshot=snapshot,
            weights=weights,
            op=diagnosis.op if diagnosis else None,
            placements=placements,
            attempt=self._dispatcher.writer.attempt_number,
        )

    def _write(self, incident: io.Incident, began_at: float) -> Path:
        dispatcher = self._dispatcher
        rest = (
            dispatcher.writer.path / INCIDENTS_FOLDER,
            dispatcher.recent_rows(),
            dispatcher.series,
        )
        timeout = shortest_timeout()
        seconds = math.inf if timeout is None else min(timeout / 2, 0.75 * VOTE_SECONDS)
        try:
            return io.save(incident, *rest, began_at + seconds)
        except OutOfTimeError:
            reason = "its weights were not saved, because the other ranks were waiting"
            snapshot = StepSnapshot([], [], incident.snapshot.batch_dim, reason)
            incident = dataclasses.replace(incident, snapshot=snapshot, weights={}, left_out=reason)
            return io.save(incident, *rest)

    def _save_bad_samples(
        self, finding: Finding, event: NonFiniteEvent | None, snapshot: StepSnapshot
    ) -> None:
        if not self._limits.save_batches or (event is not None and not event.samples):
            return
        try:
            from tensorvitals.debugging.incidents import bad_samples

            with torch_internals.unobserved():
                bad_samples.keep(
                    self._dispatcher.writer, finding, event, snapshot, self._limits.max_bytes
                )
        except Exception as error:
            reraise_interrupt(error)
            warn(
                f"could not save the samples that caused the failure at step {finding.step} "
                f"({error}). The incident itself is saved."
            )
