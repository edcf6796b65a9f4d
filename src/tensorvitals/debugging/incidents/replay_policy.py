"""Decides whether a NaN or Inf is replayed, and in which way."""

from collections import Counter

import numpy as np

from tensorvitals.capture.nonfinite.event import nonfinite_counts
from tensorvitals.capture.watcher import Watcher
from tensorvitals.core.findings import Finding, of_rank
from tensorvitals.core.nonfinite_event import NonFiniteEvent
from tensorvitals.core.records import NAN, ROW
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
from tensorvitals.debugging.incidents.gathered_calls import GatheredCalls
from tensorvitals.debugging.incidents.loss_code.frames import StepFrames
from tensorvitals.debugging.incidents.loss_code.replay import (
    investigate_loss,
    with_output_gradients,
)
from tensorvitals.debugging.incidents.loss_op import LossGraph
from tensorvitals.debugging.incidents.options import Incidents
from tensorvitals.debugging.incidents.replay_step import ModelWithWeights
from tensorvitals.debugging.incidents.shards import shard_placements
from tensorvitals.debugging.tracing.limits import Limits
from tensorvitals.debugging.tracing.rng_autocast import accelerators
from tensorvitals.debugging.tracing.sandbox import Sandbox
from tensorvitals.debugging.tracing.snapshot import StepSnapshot
from tensorvitals.debugging.tracing.step_buffer import StepSnapshotBuffer
from tensorvitals.pipeline.dispatcher import RecordDispatcher
from tensorvitals.rules.nonfinite import finding_before_replay
from tensorvitals.torch_internals.pytree import tensor_leaves

# Counted separately for harmful and harmless events, so that harmless ones cannot use it up.
_MAX_REPLAYS = 8
_SHARDED = "its weights are sharded over the ranks"


class ReplayPolicy:
    """Chooses among the investigations of `diagnose.py`, and limits how often they run.

    Attributes:
        frames: The variables of the code around the model, which the handler records.
        loss_graph: What the autograd graph shows of the loss.
        gathered: Under FSDP2, the failing module's call with its whole weights.
    """

    def __init__(
        self,
        watcher: Watcher,
        dispatcher: RecordDispatcher,
        limits: Incidents,
        step_buffer: StepSnapshotBuffer,
    ) -> None:
        config = watcher.config
        self.frames = StepFrames(limits.hold_bytes if limits.replay else 0)
        self.loss_graph = LossGraph()
        self.gathered = GatheredCalls(watcher, limits.max_bytes)
        self._model_index = config.model_index
        self._model = config.model_index.model
        self._dispatcher = dispatcher
        self._limits = limits
        self._step_buffer = step_buffer
        self._misses_steps = config.settings.every > 1 and not watcher.checks_every_step
        self._has_nonfinite_rule = "nonfinite" in dispatcher.rule_kinds
        self._replayed: set[tuple[object, ...]] = set()
        self._replays: Counter[bool] = Counter()
        self._replay_limits: Limits | None = None
        self._preliminary: Finding | None = None  # stored for as long as its replay runs

    def reset_deadline(self) -> None:
        """Have the replays from now on share a new deadline and memory ceiling."""
        self._replay_limits = None

    def diagnose(self, step: int, event: NonFiniteEvent, snapshot: StepSnapshot) -> Diagnosis:
        """Return what can be found out. Call `withdraw_preliminary` next, even if this raises."""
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
            if found := investigate_loss(model, self.frames, diagnosis.event, snapshot):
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
        failed = self.gathered.failed if event.mode == "train" else None
        if failed and (found := investigate_alone(model, snapshot, event, failed)):
            return found
        if shard_placements(self._model_index):
            # The ranks that the fault reaches save their shards, which `replay` joins.
            is_saved = event.mode == "train" and event.reached is not None
            return Diagnosis(event.replace(not_replayed=_SHARDED, postponed=is_saved))
        if needs_backward(event):
            snapshot.forwards = with_output_gradients(model, self.frames, event, snapshot)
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
        faulty_op = self.loss_graph.faulty_op
        # Under a loss scale, an op that merely overflowed is not at fault.
        if faulty_op is not None and (faulty_op.breaks_domain or not captured.overflowed):
            in_loss = captured.replace(
                in_loss=True, where="", op=faulty_op.op, layers_unrecorded=False
            )
            event = with_explanation(in_loss, faulty_op.explanation)
        if not event.in_loss or event.layers_unrecorded:
            return event
        return event.replace(backward_source=self.frames.backward_source(event.micro_batch))

    def _sandbox(self, snapshot: StepSnapshot, event: NonFiniteEvent) -> Sandbox:
        inputs = tensor_leaves([forward.inputs for forward in snapshot.forwards])
        if self._replay_limits is None:
            devices = accelerators([*self._model.parameters(), *inputs])
            self._replay_limits = Limits.for_diagnosis(devices, self._step_buffer.step_seconds())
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

    def withdraw_preliminary(self) -> None:
        """Remove the stored finding, which the replay may have moved or cleared."""
        if self._preliminary is not None:
            self._dispatcher.writer.withdraw_finding(self._preliminary)
            self._preliminary = None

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


def _place_of(event: NonFiniteEvent) -> tuple[object, ...]:
    return event.phase, event.where, event.mode, event.reached is None
