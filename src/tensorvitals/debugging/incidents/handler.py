"""Has NaN and Inf diagnosed before the rules see them, and decides which steps are saved."""

import math
import time
from collections import Counter
from collections.abc import Sequence
from typing import Any, cast

from tensorvitals.capture.backends import for_ops
from tensorvitals.capture.eval_mode_calls import PendingCall
from tensorvitals.capture.hooks.optimizer import OptimizerHook
from tensorvitals.capture.listener import StepListener
from tensorvitals.capture.model_index import Layer
from tensorvitals.capture.step import Step
from tensorvitals.capture.watcher import Watcher
from tensorvitals.core.findings import Finding
from tensorvitals.core.nonfinite_event import NonFiniteEvent
from tensorvitals.core.utils.console import info
from tensorvitals.debugging.incidents.diagnose import (
    Diagnosis,
)
from tensorvitals.debugging.incidents.fault_policy import FaultPolicy, Recoverer
from tensorvitals.debugging.incidents.options import Action, Incidents
from tensorvitals.debugging.incidents.rank_attribution import RankAttribution
from tensorvitals.debugging.incidents.rank_vote import RankVote
from tensorvitals.debugging.incidents.replay_policy import ReplayPolicy
from tensorvitals.debugging.incidents.saver import IncidentSaver
from tensorvitals.debugging.incidents.shards import shard_placements
from tensorvitals.debugging.tracing.snapshot import StepSnapshot
from tensorvitals.debugging.tracing.step_buffer import StepSnapshotBuffer
from tensorvitals.pipeline.dispatcher import RecordDispatcher

_SAVED_KINDS = ("nonfinite", "loss_spike")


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
        rank_vote: RankVote | None,
        recoverer: Recoverer | None,
    ) -> None:
        config = watcher.config
        self._recorder = watcher.recorder
        self._detector = watcher.detector
        self._model_index = config.model_index
        self._dispatcher = dispatcher
        self._limits = limits
        self.step_buffer = StepSnapshotBuffer(
            config.model_index, limits.hold_bytes, config.settings.batch_dim
        )
        self._saver = IncidentSaver(config.model_index, dispatcher, limits, self.step_buffer)
        is_distributed = dispatcher.is_distributed
        self.fault_policy = FaultPolicy(watcher, actions, self.step_buffer, rank_vote, recoverer)
        self._attribution = (
            RankAttribution(config, dispatcher, watcher.checks_every_step)
            if is_distributed
            else None
        )
        self._replay_policy = ReplayPolicy(watcher, dispatcher, limits, self.step_buffer)
        # These are listeners of their own, and follow this one.
        self.listeners: list[StepListener] = [self.fault_policy]
        if is_distributed and limits.replay:
            self.listeners.append(self._replay_policy.gathered)
        self._frames = self._replay_policy.frames
        self._loss_graph = self._replay_policy.loss_graph
        self._events: list[tuple[int, NonFiniteEvent]] = []  # with their steps
        self._saved: Counter[str] = Counter()
        self._began_at = 0.0  # when the current call of `process_events` began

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
        started = time.perf_counter()
        self.step_buffer.step_ends()
        self._recorder.freeing_seconds += time.perf_counter() - started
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
        self._replay_policy.reset_deadline()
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
                    diagnosis = self._replay_policy.diagnose(step, event, snapshot)
                else:
                    diagnosis = self._diagnose_among_ranks(self._attribution, step, event, snapshot)
            except BaseException:
                diagnosis.event = event.replace(not_replayed="it was interrupted")
                raise
            finally:  # the module-level finding is reported even if the replay fails
                self._replay_policy.withdraw_preliminary()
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
        diagnosis = self._replay_policy.diagnose(step, event, snapshot)
        diagnosis.event = attribution.after_replay(diagnosis.event)
        self.fault_policy.is_cause |= diagnosis.event.claim == "own" and event.reached is not None
        return diagnosis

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
