"""Replays a step with NaN or Inf before the rules see it, and decides which steps are saved."""

import functools
import math
import time
from collections import Counter
from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from tensorvitals.capture import parallel
from tensorvitals.capture.backends import for_ops
from tensorvitals.capture.eval_mode_calls import PendingCall
from tensorvitals.capture.hooks.optimizer import OptimizerHook
from tensorvitals.capture.listener import StepListener
from tensorvitals.capture.model_index import Layer
from tensorvitals.capture.nonfinite.event import nonfinite_counts
from tensorvitals.capture.step import Step
from tensorvitals.capture.watcher import Watcher
from tensorvitals.core.findings import Finding, of_rank
from tensorvitals.core.nonfinite_event import NonFiniteEvent
from tensorvitals.core.records import NAN, ROW
from tensorvitals.core.utils.console import info
from tensorvitals.debugging.incidents.diagnose import (
    Diagnosis,
    Recorded,
    fails_on_previous_batch,
    investigate,
    investigate_alone,
    needs_backward,
    with_explanation,
    with_nonfinite_samples,
    with_suspect_input,
)
from tensorvitals.debugging.incidents.fault_policy import FaultPolicy
from tensorvitals.debugging.incidents.gathered_calls import GatheredCalls
from tensorvitals.debugging.incidents.loss_code.frames import StepFrames
from tensorvitals.debugging.incidents.loss_code.replay import (
    investigate_loss,
    with_output_gradients,
)
from tensorvitals.debugging.incidents.loss_op import LossGraph
from tensorvitals.debugging.incidents.options import Action, Incidents
from tensorvitals.debugging.incidents.rank_attribution import RankAttribution
from tensorvitals.debugging.incidents.rank_vote import RankVote
from tensorvitals.debugging.incidents.replay_step import ModelWithWeights
from tensorvitals.debugging.incidents.saver import IncidentSaver
from tensorvitals.debugging.incidents.shards import shard_placements
from tensorvitals.debugging.tracing.limits import Limits
from tensorvitals.debugging.tracing.rng_autocast import accelerators
from tensorvitals.debugging.tracing.sandbox import Sandbox
from tensorvitals.debugging.tracing.snapshot import StepSnapshot
from tensorvitals.debugging.tracing.step_buffer import StepSnapshotBuffer
from tensorvitals.pipeline.dispatcher import RecordDispatcher
from tensorvitals.rules.nonfinite import finding_before_replay
from tensorvitals.torch_internals.pytree import tensor_leaves

_SAVED_KINDS = ("nonfinite", "loss_spike")
# Counted separately for harmful and harmless events, so that harmless ones cannot use it up.
_MAX_REPLAYS = 8
_SHARDED = "its weights are sharded over the ranks"


class IncidentHandler(StepListener):
    """Holds each step for replay, diagnoses NaN and Inf, and has incidents saved.

    The detector's events wait until `process_events`, which runs before the optimizer changes
    the weights. Each is replayed, and then passed to the rules as a fact. The resulting alarms are
    saved as incidents and passed to `fault_policy`, which is a listener of its own.
    """

    def __init__(
        self,
        watcher: Watcher,
        dispatcher: RecordDispatcher,
        limits: Incidents,
        actions: dict[str, Action],
    ) -> None:
        config = watcher.config
        self._recorder = watcher.recorder
        self._detector = watcher.detector
        self._model_index = config.model_index
        self._model = config.model_index.model
        self._dispatcher = dispatcher
        self._limits = limits
        self.step_buffer = StepSnapshotBuffer(
            config.model_index, limits.hold_bytes, config.settings.batch_dim
        )
        self._saver = IncidentSaver(config.model_index, dispatcher, limits, self.step_buffer)
        is_distributed = dispatcher.is_distributed
        has_own_steps = functools.partial(parallel.has_own_steps, config.model_index)
        rank_vote = RankVote(dispatcher, has_own_steps) if is_distributed and actions else None
        self.fault_policy = FaultPolicy(watcher, actions, self.step_buffer, rank_vote)
        self._attribution = (
            RankAttribution(config, dispatcher, watcher.checks_every_step)
            if is_distributed
            else None
        )
        self._gathered = GatheredCalls(watcher, limits.max_bytes)
        # These are listeners of their own, and follow this one.
        self.listeners: list[StepListener] = [self.fault_policy]
        if is_distributed and limits.replay:
            self.listeners.append(self._gathered)
        self._frames = StepFrames(limits.hold_bytes if limits.replay else 0)
        self._loss_graph = LossGraph()
        self._misses_steps = config.settings.every > 1 and not watcher.checks_every_step
        self._has_nonfinite_rule = "nonfinite" in dispatcher.rule_kinds
        self._events: list[tuple[int, NonFiniteEvent]] = []  # with their steps
        self._replayed: set[tuple[object, ...]] = set()
        self._replays: Counter[bool] = Counter()
        self._saved: Counter[str] = Counter()
        self._began_at = 0.0  # when the current call of `process_events` began
        self._replay_limits: Limits | None = None  # shared by all replays of that call
        self._preliminary: Finding | None = None  # stored for as long as its replay runs

    def on_forward_begin(self, step: Step, layer: Layer, inputs: Any) -> None:
        if forward := self.step_buffer.forward_begins(layer.name, inputs, step.backwards):
            self._frames.forward_begins(forward, step.backwards)

    def on_forward_end(self, step: Step, output: Any) -> None:
        self.step_buffer.forward_ends(output)

    def on_eval_begin(self, step: Step, layer: Layer, inputs: Any) -> None:
        self._frames.rollout_call_begins(self.step_buffer.devices)

    def on_pending_begin(self, step: Step, call: PendingCall, inputs: Any) -> None:
        if call.is_held:
            self.on_forward_begin(step, call.layer, inputs)

    def on_pending_end(self, step: Step, output: Any) -> None:
        self.step_buffer.forward_ends(output)

    def on_backward_begin(self, step: Step, roots: Any, loss_nodes: list[Any]) -> None:
        scale = for_ops(self._recorder.scale)
        loss = cast(float | None, step.loss)
        if self._recorder.is_deferred:  # by the time the loss is read, backward has freed its graph
            loss = None
            loss_nodes = []
        self.step_buffer.scale = scale
        self.step_buffer.sample_ids = None
        self._frames.backward_begins(step.backwards, step.loss)
        if self._recorder.is_deferred or self._detector.step_is_suspect:
            self._frames.record_backward(step.backwards)
        self._loss_graph.backward_begins(loss_nodes, loss is None or math.isfinite(loss))
        if self._attribution is not None:
            self._attribution.backward_begins(loss_nodes, loss, scale, step.recorded)

    def on_backward_end(self, step: Step) -> None:
        # On a CPU any fault is known by now, and the frames are still as backward found them.
        if self._detector.step_is_suspect:
            self._frames.record_backward(step.backwards - 1)

    def on_gradients_ready(
        self, step: Step, optimizer: OptimizerHook | None, is_last: bool
    ) -> None:
        self._recorder.after_sync(self.process_events)

    def on_update_end(self, step: Step, optimizer: OptimizerHook) -> None:
        self._recorder.after_sync(self.process_events)
        if step.ended:
            self._frames.release()

    def on_step_overdue(self, step: Step) -> None:
        self._recorder.after_sync(self.process_events)

    def on_step_end(self, step: Step) -> None:
        self._recorder.after_sync(self.process_events)
        self.step_buffer.step_ends()
        self._frames.release()
        self._loss_graph.faulty_op = None
        if self._attribution is not None:
            self._attribution.step_ends()

    def on_nonfinite(self, step_number: int, event: NonFiniteEvent) -> None:
        self._events.append((step_number, event))

    def on_eval_nonfinite(self, call: tuple[str, Any] | None) -> None:
        self.process_events(call)

    def on_release_memory(self) -> None:
        self.step_buffer.release_memory()
        self._frames.release()

    def before_close(self, step: Step, error: BaseException | None) -> None:
        if step.begun and self._recorder.is_deferred:
            self._recorder.after_sync(self.process_events)

    def after_close(self) -> None:
        if self._attribution is not None:
            self._attribution.close()
        self._began_at = time.monotonic()
        self._handle_alarms()

    def process_events(self, validation: tuple[str, Any] | None = None) -> None:
        """Replay and report pending events, and handle alarms. Call before the weights change.

        `validation` is the layer's name and the inputs of a validation call that gave NaN.
        """
        if self._attribution is not None:
            self._events = self._attribution.with_unnoticed_event(self._events)
        if not self._events and not self._dispatcher.has_alarms:
            return
        began_at = time.monotonic()
        try:
            self._process_events(validation)
        finally:
            self._recorder.one_off_seconds["diagnosis"] += time.monotonic() - began_at

    def _process_events(self, validation: tuple[str, Any] | None) -> None:
        events = self._events
        self._events = []
        self._began_at = time.monotonic()
        self._replay_limits = None
        self._handle_alarms()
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
            finally:  # the module-level finding is reported even if the replay fails
                self._withdraw_preliminary()
                fact = diagnosis.event.to_fact(step - diagnosis.began_earlier)
                findings = self._dispatcher.add_fact(fact)
            self._handle_alarms(findings, diagnosis, snapshot)
            self._save_if_postponed(step, diagnosis, snapshot)

    def _diagnose_among_ranks(
        self, attribution: RankAttribution, step: int, event: NonFiniteEvent, snapshot: StepSnapshot
    ) -> Diagnosis:
        event = attribution.before_replay(step, event)
        if event.claim == "received":
            return Diagnosis(event)
        diagnosis = self._diagnose(step, event, snapshot)
        diagnosis.event = attribution.after_replay(diagnosis.event)
        self.fault_policy.is_cause |= diagnosis.event.claim == "own" and event.reached is not None
        return diagnosis

    def _diagnose(self, step: int, event: NonFiniteEvent, snapshot: StepSnapshot) -> Diagnosis:
        if event.is_late:  # read from the device when its step had passed
            return Diagnosis(event)
        is_input = event.phase == "input"
        diagnosis = Diagnosis(with_nonfinite_samples(event, snapshot) if is_input else event)
        model = None
        if (not is_input or event.reached is not None) and self._deserves_replay(event):
            self._store_preliminary(step, diagnosis.event)
            model = ModelWithWeights(self._model, self._sandbox(snapshot, event))
            if not is_input:
                diagnosis = self._replay(model, event, snapshot)
            if found := investigate_loss(model, self._frames, diagnosis.event, snapshot):
                return found
        if diagnosis.event.nonfinite_state and self._may_predate_step(event):
            return self._diagnose_weight(model, diagnosis.event, snapshot)
        if diagnosis.event.layers_unrecorded and diagnosis.event.reproduced is None:
            return Diagnosis(with_suspect_input(diagnosis.event, snapshot))
        if is_input:
            return diagnosis
        # A penalty on weights or gradients fails after backward has entered the model.
        is_unexplained = event.phase == "backward" and not diagnosis.event.reproduced
        if diagnosis.event.in_loss or is_unexplained:
            diagnosis.event = self._with_graph_evidence(event, diagnosis.event)
        return diagnosis

    def _replay(
        self, model: ModelWithWeights, event: NonFiniteEvent, snapshot: StepSnapshot
    ) -> Diagnosis:
        failed = self._gathered.failed if event.mode == "train" else None
        if failed and (found := investigate_alone(model, snapshot, event, failed)):
            return found
        if shard_placements(self._model_index):
            # The ranks that the fault reaches save their shards, which `replay` joins.
            is_saved = event.mode == "train" and event.reached is not None
            return Diagnosis(event.replace(not_replayed=_SHARDED, postponed=is_saved))
        if needs_backward(event):
            snapshot.forwards = with_output_gradients(model, self._frames, event, snapshot)
        diagnosis = investigate(model, snapshot, event, self._recorded(event.mode))
        replayed = diagnosis.event
        if replayed.reproduced:  # a step that reads its layers would have shown this place
            self._replayed.add(_place_of(replayed))
        if replayed.not_replayed is None and replayed.mismatch_at is None:  # it saw all
            is_unknown = replayed.layers_unrecorded and replayed.in_loss
            diagnosis.event = replayed.replace(layers_unrecorded=is_unknown, layers_compiled=False)
        return diagnosis

    def _diagnose_weight(
        self, model: ModelWithWeights | None, event: NonFiniteEvent, snapshot: StepSnapshot
    ) -> Diagnosis:
        """Say when a weight became non-finite that was not read as this step began."""
        name = event.nonfinite_state or ""
        event = event.replace(phase=None, where=name, nonfinite_state=None, claim=None)
        parameters = self._model_index.parameters
        weights = zip(parameters.refs, parameters.tensors(), strict=True)
        weight = next((weight for ref, weight in weights if ref.name == name), None)
        if self._misses_steps or model is None or weight is None:
            return Diagnosis(event)
        # The previous step's loss and gradients were finite, so only its update is left.
        if not (
            fails_on_previous_batch(model, snapshot, name) and (bad := nonfinite_counts(weight))
        ):
            return Diagnosis(event)
        event = event.replace(phase="optimizer", reached="weight", micro_batch=None)
        event = event.replace(flags=bad.flags, count=bad.bad, size=bad.size)
        return Diagnosis(event, began_earlier=True)

    def _with_graph_evidence(
        self, captured: NonFiniteEvent, event: NonFiniteEvent
    ) -> NonFiniteEvent:
        """Add what the autograd graph shows of a loss that could not be evaluated again."""
        faulty_op = self._loss_graph.faulty_op
        # Under a loss scale, an op that merely overflowed is not at fault.
        if faulty_op is not None and (faulty_op.breaks_domain or not captured.overflowed):
            in_loss = captured.replace(
                in_loss=True, where="", op=faulty_op.op, layers_unrecorded=False
            )
            event = with_explanation(in_loss, faulty_op.explanation)
        if not event.in_loss or event.layers_unrecorded:
            return event
        return event.replace(backward_source=self._frames.backward_source(event.micro_batch))

    def _sandbox(self, snapshot: StepSnapshot, event: NonFiniteEvent) -> Sandbox:
        inputs = tensor_leaves([forward.inputs for forward in snapshot.forwards])
        if self._replay_limits is None:
            devices = accelerators([*self._model.parameters(), *inputs])
            self._replay_limits = Limits.for_diagnosis(devices, self.step_buffer.step_seconds())
        is_harmful = event.mode == "train" and event.reached is not None
        is_allowed = is_harmful or self._limits.replay is True
        return Sandbox(self._model, inputs, self._replay_limits, allow_in_process=is_allowed)

    def _store_preliminary(self, step: int, event: NonFiniteEvent) -> None:
        """Put what is known on disk, in case the process is killed during the replay."""
        dispatcher = self._dispatcher
        event = event.replace(not_replayed="the replay did not finish")
        finding = of_rank(
            finding_before_replay(step, event), dispatcher.rank, dispatcher.is_distributed
        )
        if (finding.kind, finding.step, finding.where) not in dispatcher.findings:
            self._preliminary = finding
            dispatcher.writer.add_event("pending_fact", event.to_fact(step)._asdict())
            dispatcher.writer.add_finding(finding)
            dispatcher.writer.sync()

    def _withdraw_preliminary(self) -> None:
        """Remove the stored finding, which the replay may have moved or cleared."""
        if self._preliminary is not None:
            self._dispatcher.writer.withdraw_finding(self._preliminary)
            self._preliminary = None

    def _save_if_postponed(self, step: int, diagnosis: Diagnosis, snapshot: StepSnapshot) -> None:
        """Save the step of a note too, if only a replay in another process can explain it."""
        finding = self._dispatcher.findings.get(("nonfinite", step, diagnosis.event.where))
        if finding is None or finding.is_alarm or not diagnosis.event.postponed:
            return
        # Counted separately, so that notes cannot use up the incidents of alarms.
        if self._saved["note"] < self._limits.max_count:
            self._saved["note"] += 1
            info(f"Note: {finding}")
            self._saver.save(finding, diagnosis, snapshot, self._began_at)

    def _may_predate_step(self, event: NonFiniteEvent) -> bool:
        """Return whether a non-finite weight may come from a step that did not read it."""
        is_unread = self._misses_steps or event.layers_unrecorded
        return is_unread and self._dispatcher.step > self._dispatcher.writer.first_step

    def _deserves_replay(self, event: NonFiniteEvent) -> bool:
        """Decide whether to replay. Common harmless cases are not, to keep healthy runs fast."""
        is_enabled = self._limits.replay and self._has_nonfinite_rule
        if not is_enabled or event.phase in ("optimizer", None):
            return False
        is_harmless = event.reached is None
        # An overflow begins as Inf. NaN from the start may be a fault that the scaler hides, but
        # the weights' gradients alone do not show how it began.
        may_be_hidden = event.overflowed and event.flags & NAN and not event.layers_unrecorded
        if is_harmless and event.phase == "backward" and not may_be_hidden:
            return False
        key = _place_of(event)
        is_repeat = key in self._replayed and not (event.overflowed or event.layers_unrecorded)
        if is_repeat or self._replays[is_harmless] >= _MAX_REPLAYS:
            return False
        if not event.layers_unrecorded:
            self._replayed.add(key)
        self._replays[is_harmless] += 1
        return True

    def _recorded(self, mode: str) -> Recorded:
        """Return the RMS of each finite output, against which the replay is verified."""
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

    def _handle_alarms(
        self,
        diagnosed: Sequence[Finding] = (),
        diagnosis: Diagnosis | None = None,
        snapshot: StepSnapshot | None = None,
    ) -> None:
        """Save each new alarm, and pass it on. `diagnosed` are the findings of `diagnosis`."""
        dispatcher = self._dispatcher
        while dispatcher.has_alarms:
            finding = dispatcher.pop_alarm()
            own = diagnosis if finding in diagnosed else None
            if own is None:
                is_current = finding.kind != "nonfinite" and finding.step == dispatcher.step
            else:
                is_needed = own.event.arrival is None or shard_placements(self._model_index)
                is_current = bool(is_needed) and not own.event.is_late
            has_room = self._saved[finding.kind] < self._limits.max_count
            if finding.kind in _SAVED_KINDS and is_current and has_room:
                self._saved[finding.kind] += 1
                held = snapshot or self.step_buffer.snapshot()
                finding = self._saver.save(finding, own, held, self._began_at)
            self.fault_policy.saw_alarm(finding, dispatcher.step)


def _place_of(event: NonFiniteEvent) -> tuple[object, ...]:
    return event.phase, event.where, event.mode, event.reached is None
