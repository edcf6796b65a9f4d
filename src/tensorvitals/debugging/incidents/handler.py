"""Stands between capture and the rules: replays an outbreak before they judge it, and saves it."""

import dataclasses
import functools
import math
import shlex
import time
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from tensorvitals import torch_internals
from tensorvitals.capture import parallel
from tensorvitals.capture.config import WatchConfig
from tensorvitals.core.findings import Finding, of_rank
from tensorvitals.core.interrupts import reraise_interrupt
from tensorvitals.core.nonfinite_event import NonFiniteEvent
from tensorvitals.core.records import NAN, ROW, SKIPPED
from tensorvitals.core.utils.console import info, warn
from tensorvitals.core.utils.formatting import short_path
from tensorvitals.debugging.incidents import io
from tensorvitals.debugging.incidents.diagnose import (
    Diagnosis,
    Recorded,
    investigate,
    with_explanation,
    with_nonfinite_samples,
)
from tensorvitals.debugging.incidents.fault_policy import FaultPolicy
from tensorvitals.debugging.incidents.loss_op import LossGraph
from tensorvitals.debugging.incidents.options import Action, Incidents
from tensorvitals.debugging.incidents.rank_attribution import RankAttribution
from tensorvitals.debugging.incidents.rank_vote import VOTE_SECONDS, RankVote
from tensorvitals.debugging.incidents.replay_step import ModelWithWeights
from tensorvitals.debugging.incidents.size_limit import within_limits
from tensorvitals.debugging.incidents.tensor_files import OutOfTimeError
from tensorvitals.debugging.tracing.limits import Limits
from tensorvitals.debugging.tracing.model_copy import named_weights
from tensorvitals.debugging.tracing.rng_autocast import accelerators
from tensorvitals.debugging.tracing.sandbox import Sandbox
from tensorvitals.debugging.tracing.snapshot import StepSnapshot
from tensorvitals.debugging.tracing.step_buffer import StepSnapshotBuffer
from tensorvitals.pipeline.dispatcher import RecordDispatcher
from tensorvitals.rules.nonfinite import finding_before_replay
from tensorvitals.store.format.layout import INCIDENTS_FOLDER
from tensorvitals.torch_internals.distributed import shortest_timeout
from tensorvitals.torch_internals.pytree import tensor_leaves

_SAVED_KINDS = ("nonfinite", "loss_spike")
# Each for those that did harm and those that did not, so that the harmless cannot use them up.
_MAX_REPLAYS = 8


class IncidentHandler:
    def __init__(
        self,
        config: WatchConfig,
        dispatcher: RecordDispatcher,
        limits: Incidents,
        actions: dict[str, Action],
    ) -> None:
        self._model = config.model_index.model
        self._dispatcher = dispatcher
        self._limits = limits
        self.step_buffer = StepSnapshotBuffer(
            config.model_index, limits.hold_bytes, config.settings.batch_dim
        )
        self.checks_every_step = "nonfinite" in actions
        is_distributed = dispatcher.is_distributed
        has_own_steps = functools.partial(parallel.has_own_steps, config.model_index)
        rank_vote = RankVote(dispatcher, has_own_steps) if is_distributed and actions else None
        self._fault_policy = FaultPolicy(actions, config.model_index, self.step_buffer, rank_vote)
        self._attribution = (
            RankAttribution(config, dispatcher, self.checks_every_step) if is_distributed else None
        )
        self._loss_graph = LossGraph()
        self._misses_steps = config.settings.every > 1 and not self.checks_every_step
        self._has_nonfinite_rule = "nonfinite" in dispatcher.rule_kinds
        self._events: list[tuple[int, NonFiniteEvent]] = []  # with their steps
        self._replayed: set[tuple[object, ...]] = set()
        self._replays: Counter[bool] = Counter()
        self._saved: Counter[str] = Counter()
        self._began_at = 0.0  # when the current call of `process_pending` began
        self._replay_limits: Limits | None = None  # shared by all replays of that call
        self._pending: Finding | None = None  # stored for as long as its replay runs

    @property
    def is_skipping(self) -> bool:
        return self._fault_policy.is_skipping

    def step_begins(self) -> None:
        self._fault_policy.step_begins()

    def forward_begins(self, layer: str, inputs: Any, micro_batch: int) -> None:
        self.step_buffer.forward_begins(layer, inputs, micro_batch)

    def forward_ends(self, output: Any) -> None:
        self.step_buffer.forward_ends(output)

    def backward_begins(self, loss_nodes: list[Any], loss: float | None, scale: Any) -> None:
        self.step_buffer.backward_begins(scale)
        self._loss_graph.backward_begins(loss_nodes, loss is None or math.isfinite(loss))
        if self._attribution is not None:
            self._attribution.backward_begins(loss_nodes, loss, scale)

    def act(self, step_has_nonfinite: bool, update_is_nonfinite: bool, optimizer: Any) -> bool:
        """Raise if asked to, or keep `optimizer` from updating. True if buffers were put back."""
        restored = self._fault_policy.act(
            step_has_nonfinite, update_is_nonfinite, can_skip=optimizer is not None
        )
        if self._fault_policy.is_skipping:
            self._fault_policy.withhold_gradients(optimizer)
        return restored

    def update_ends(self) -> None:
        if self._fault_policy.is_skipping:
            self._fault_policy.return_gradients()
            self._dispatcher.add_metric(self._dispatcher.step, SKIPPED, 1.0)
        self._fault_policy.update_ends()

    def step_ends(self) -> None:
        self.step_buffer.step_ends()
        self._fault_policy.step_ends()
        self._loss_graph.faulty_op = None
        if self._attribution is not None:
            self._attribution.step_ends()

    def close(self) -> None:
        """Tell callbacks of what was found at the very end. There is nothing left to stop."""
        if self._attribution is not None:
            self._attribution.close()
        self._began_at = time.monotonic()
        self._take_alarms(None, None)
        self._fault_policy.close()

    def release_memory(self) -> None:
        """Memory has run out, and the script may try again with less."""
        self.step_buffer.release_memory()

    def on_nonfinite(self, step: int, event: NonFiniteEvent) -> None:
        self._events.append((step, event))

    def process_pending(self, validation: tuple[str, Any] | None = None) -> None:
        """Deal with all that has come up. The weights must still be those of the step."""
        if self._attribution is not None:
            self._events = self._attribution.with_unnoticed_event(self._events)
        if not self._events and not self._dispatcher.new_alarms:
            return
        events = self._events
        self._events = []
        self._began_at = time.monotonic()
        self._replay_limits = None
        self._take_alarms(None, None)
        for step, event in events:
            diagnosis = Diagnosis(event)
            snapshot = None
            try:
                if validation is not None and event.mode == "eval":
                    snapshot = self.step_buffer.snapshot_of_validation(*validation)
                else:
                    snapshot = self.step_buffer.snapshot()
                if self._attribution is None:
                    diagnosis = self._diagnose(step, event, snapshot)
                else:
                    diagnosis = self._diagnose_among_ranks(self._attribution, step, event, snapshot)
            except BaseException:
                diagnosis.event = event.replace(not_replayed="it was interrupted")
                raise
            finally:  # the module-level finding is owed, whatever became of the replay
                self._withdraw_pending()
                self._dispatcher.add_fact(diagnosis.event.to_fact(step))
            self._take_alarms(diagnosis, snapshot)
            self._save_if_postponed(step, diagnosis, snapshot)

    def _diagnose_among_ranks(
        self, attribution: RankAttribution, step: int, event: NonFiniteEvent, snapshot: StepSnapshot
    ) -> Diagnosis:
        event = attribution.before_replay(step, event)
        if event.claim == "received":
            return Diagnosis(event)
        diagnosis = self._diagnose(step, event, snapshot)
        diagnosis.event = attribution.after_replay(diagnosis.event)
        self._fault_policy.is_cause |= diagnosis.event.claim == "own" and event.reached is not None
        return diagnosis

    def _diagnose(self, step: int, event: NonFiniteEvent, snapshot: StepSnapshot) -> Diagnosis:
        faulty_op = self._loss_graph.faulty_op
        if event.is_late:  # read from the device when its step had passed
            return Diagnosis(event)
        if event.phase == "input":
            return Diagnosis(with_nonfinite_samples(event, snapshot))
        diagnosis = Diagnosis(event)
        if self._deserves_replay(event):
            self._store_pending(step, event)
            model = ModelWithWeights(self._model, self._sandbox(snapshot, event))
            diagnosis = investigate(model, snapshot, event, self._recorded(event.mode))
            replayed = diagnosis.event
            if replayed.not_replayed is None and replayed.mismatch_at is None:  # it saw every layer
                diagnosis.event = replayed.replace(layers_unrecorded=False, layers_compiled=False)
        if (weight := diagnosis.event.nonfinite_state) and self._may_predate_step():
            return Diagnosis(
                diagnosis.event.replace(phase=None, where=weight, nonfinite_state=None, claim=None)
            )
        if diagnosis.event.layers_unrecorded:
            return diagnosis
        # A penalty on weights or gradients fails after backward has entered the model.
        is_unexplained = event.phase == "backward" and not diagnosis.event.reproduced
        is_in_loss = diagnosis.event.in_loss or is_unexplained
        # Under a loss scale, an op that merely overflowed is nobody's fault.
        if (
            faulty_op is not None
            and is_in_loss
            and (faulty_op.breaks_domain or not event.overflowed)
        ):
            in_loss = event.replace(in_loss=True, where="", op=faulty_op.op)
            diagnosis.event = with_explanation(in_loss, faulty_op.explanation)
        return diagnosis

    def _sandbox(self, snapshot: StepSnapshot, event: NonFiniteEvent) -> Sandbox:
        inputs = tensor_leaves([forward.inputs for forward in snapshot.forwards])
        if self._replay_limits is None:
            devices = accelerators([*self._model.parameters(), *inputs])
            self._replay_limits = Limits.for_diagnosis(devices, self.step_buffer.step_seconds())
        is_harmful = event.mode == "train" and event.reached is not None
        is_allowed = is_harmful or self._limits.replay is True
        return Sandbox(self._model, inputs, self._replay_limits, allow_in_process=is_allowed)

    def _store_pending(self, step: int, event: NonFiniteEvent) -> None:
        """Put what is known on disk, in case the process is killed during the replay."""
        dispatcher = self._dispatcher
        event = event.replace(not_replayed="the replay did not finish")
        finding = of_rank(
            finding_before_replay(step, event), dispatcher.rank, dispatcher.is_distributed
        )
        if (finding.kind, finding.step, finding.where) not in dispatcher.findings:
            self._pending = finding
            dispatcher.writer.add_event("pending_fact", event.to_fact(step)._asdict())
            dispatcher.writer.add_finding(finding)
            dispatcher.writer.sync()

    def _withdraw_pending(self) -> None:
        """The replay may have moved the finding to another module, or cleared it."""
        if self._pending is not None:
            self._dispatcher.writer.withdraw_finding(self._pending)
            self._pending = None

    def _save_if_postponed(self, step: int, diagnosis: Diagnosis, snapshot: StepSnapshot) -> None:
        """Save the step of a note too, if only a replay in another process can tell more."""
        finding = self._dispatcher.findings.get(("nonfinite", step, diagnosis.event.where))
        if finding is None or finding.is_alarm or not diagnosis.event.postponed:
            return
        # Counted apart, so that notes cannot use up the incidents of alarms.
        if self._saved["note"] < self._limits.max_count:
            self._saved["note"] += 1
            info(f"Note: {finding}")
            self._save(finding, diagnosis, snapshot)

    def _may_predate_step(self) -> bool:
        """Whether a bad weight may be the work of a step that was not recorded."""
        return self._misses_steps and self._dispatcher.step > self._dispatcher.writer.first_step

    def _deserves_replay(self, event: NonFiniteEvent) -> bool:
        """A healthy run should not pay for a replay, so the usual harmless cases get none."""
        if not (self._limits.replay and self._has_nonfinite_rule) or event.phase in (
            "optimizer",
            None,
        ):
            return False
        is_harmless = event.reached is None
        # An overflow begins as Inf. NaN from the start may be a fault that the scaler hides.
        may_be_hidden = event.overflowed and event.flags & NAN
        if is_harmless and event.phase == "backward" and not may_be_hidden:
            return False
        key = event.phase, event.where, event.mode, is_harmless
        is_repeat = key in self._replayed and not event.overflowed
        if is_repeat or self._replays[is_harmless] >= _MAX_REPLAYS:
            return False
        self._replayed.add(key)
        self._replays[is_harmless] += 1
        return True

    def _recorded(self, mode: str) -> Recorded:
        if mode == "eval":
            return {}  # the row merges every batch of the pass
        rows = np.frombuffer(self._dispatcher.open_rows(), ROW)
        finite = rows[(rows["nans"] == 0) & (rows["infs"] == 0)]
        series = (self._dispatcher.series[index] for index in finite["series"])
        return {
            (one.name, one.slot): rms
            for one, rms in zip(series, finite["rms"].tolist(), strict=True)
            if one.signal == "output" and one.mode == mode
        }

    def _take_alarms(self, diagnosis: Diagnosis | None, snapshot: StepSnapshot | None) -> None:
        while self._dispatcher.new_alarms:
            finding = self._dispatcher.new_alarms.popleft()
            if diagnosis is None:
                is_current = finding.kind != "nonfinite" and finding.step == self._dispatcher.step
            else:
                is_current = not diagnosis.event.is_late and diagnosis.event.arrival is None
            has_room = self._saved[finding.kind] < self._limits.max_count
            if finding.kind in _SAVED_KINDS and is_current and has_room:
                self._saved[finding.kind] += 1
                finding = self._save(finding, diagnosis, snapshot or self.step_buffer.snapshot())
            self._fault_policy.saw_alarm(finding, self._dispatcher.step)

    def _save(
        self, finding: Finding, diagnosis: Diagnosis | None, snapshot: StepSnapshot
    ) -> Finding:
        dispatcher = self._dispatcher
        event = diagnosis.event if diagnosis else None
        op = diagnosis.op if diagnosis else None
        call = diagnosis.module_call if diagnosis else None
        if not dispatcher.writer.sync():
            return finding
        try:
            with torch_internals.unobserved():
                weights = {n: torch_internals.local_shard(w) for n, w in named_weights(self._model)}
                heading = finding.kind, finding.step, finding.rank, finding.message
                incident = io.Incident(
                    *heading, event.where if event else finding.where, event, snapshot, weights, op
                )
                incident = within_limits(incident, self._limits, call, self.step_buffer.settings())
                path = self._write(incident)
        except Exception as error:
            reraise_interrupt(error)
            (dispatcher.writer.warn_disk_error if isinstance(error, OSError) else warn)(
                f"the incident of step {finding.step} could not be saved ({error}). "
                "Training goes on, and the finding is kept."
            )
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

    def _write(self, incident: io.Incident) -> Path:
        dispatcher = self._dispatcher
        rest = (
            dispatcher.writer.path / INCIDENTS_FOLDER,
            dispatcher.recent_rows(),
            dispatcher.series,
        )
        timeout = shortest_timeout()
        seconds = math.inf if timeout is None else min(timeout / 2, 0.75 * VOTE_SECONDS)
        try:
            return io.save(incident, *rest, self._began_at + seconds)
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
                f"the guilty samples of step {finding.step} could not be kept ({error}). "
                "The incident itself is saved."
            )
