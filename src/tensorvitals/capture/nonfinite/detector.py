"""Detects NaN and Inf as a step runs, and reports their origin and what they reached.

The `nonfinite` rule decides whether that is an alarm.
"""

import math
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, SupportsFloat

from tensorvitals.capture.autograd.walk import RESHAPING, op, walk
from tensorvitals.capture.backends import Number, TensorSummary
from tensorvitals.capture.hooks.call_stack import LAYER, THREAD, TRACED
from tensorvitals.capture.hooks.optimizer import OptimizerHook
from tensorvitals.capture.listener import Listeners, StepListener
from tensorvitals.capture.model_index import Layer, TensorRef
from tensorvitals.capture.nonfinite.event import (
    TensorOrSummary,
    counts_from_moments,
    describe,
    floating_inputs,
    is_masking,
    is_same_tensor,
    new_event,
    nonfinite_counts,
)
from tensorvitals.capture.nonfinite.origin import BadOutput, NonFiniteCounts, TracedCall, trace_back
from tensorvitals.capture.recorder import Recorder
from tensorvitals.capture.step import Step
from tensorvitals.core.nonfinite_event import NonFiniteEvent, Phase, Reached
from tensorvitals.core.records import NAN, NEGATIVE_INF, flags_of_number
from tensorvitals.stats.moments import Moments

# A recurrent net can make a bad call at each of very many time steps; the first ones suffice.
_MAX_BAD_OUTPUTS = 4096
_OVERDUE_SECONDS = 30
_SUMS = {"Add", "Sub", "Mul", "Sum", "Mean"}
_LOGS = {"Log", "Log1p", "Log2", "Log10"}
_ARITHMETIC = {"Div", "Reciprocal", "Mm", "Addmm", "Bmm", "Convolution", "ToCopy"}
_MAX_REPEATS = 16  # facts about one origin


@dataclass
class _Evidence:
    """The NaN and Inf seen so far in one step."""

    flags: dict[int, int] = field(default_factory=dict)  # by series
    expected_flags: int = 0  # flags seen in series that usually have them
    outputs: dict[str, list[BadOutput]] = field(default_factory=lambda: {"train": [], "eval": []})
    bad_input: NonFiniteEvent | None = None
    bad_gradient: NonFiniteEvent | None = None
    since: float = field(default_factory=time.monotonic)
    last_bad_forward: int = -1
    is_harmful: bool = False
    in_last_forward: bool = False  # the latest forward made the loss or a buffer non-finite
    has_no_labels: bool = False  # in the batch of the loss that is checked next
    overflowed: bool = False  # under a loss scale
    emitted: set[str] = field(default_factory=set)  # modes, and "harmless"


class NonFiniteDetector(StepListener):
    """Gathers each step's evidence of NaN and Inf, and emits `on_nonfinite` with the origin.

    The recorders call the `saw_` methods. A value is "harmful" once it reaches the loss, a
    gradient, a buffer or a weight, and is reported at once. Others are reported when the step's
    gradients are final. With deferred reads, all of this runs after the step's sync.
    """

    def __init__(
        self,
        recorder: Recorder,
        listeners: Listeners,
        has_compiled_layers: Callable[[str], bool],
        records_outputs: bool,
    ) -> None:
        self._records_outputs = records_outputs
        self._has_compiled_layers = has_compiled_layers
        self._step_has_outputs = False
        self.gradients_read_at = -1  # the step
        self.entered_in_backward: str | None = None
        self.micro_batch = 0
        # Once NaN is in the weights it is everywhere, and there is nothing more to learn.
        self.weights_are_nonfinite = False
        self.has_missed_update = False  # the step is being read after its weights have changed
        self._recorder = recorder
        self._listeners = listeners
        self._forwards = 0
        self._is_first_step = True
        self._expected_flags: dict[int, int] = {}  # by series: flags seen in harmless steps
        self._evidence: _Evidence | None = None
        self._repeats: Counter[tuple[object, ...]] = Counter()

    @property
    def step_has_nonfinite(self) -> bool:
        """Whether NaN or Inf has reached this step's loss, gradients or buffers."""
        return self._evidence is not None and self._evidence.is_harmful

    @property
    def step_is_suspect(self) -> bool:
        """Whether any NaN or Inf has been seen in this step."""
        return self._evidence is not None

    @property
    def last_forward_was_nonfinite(self) -> bool:
        """False once a loop with its own NaN check has moved on to the next batch."""
        return self._evidence is not None and self._evidence.in_last_forward

    def is_overdue(self) -> bool:
        evidence = self._evidence
        return evidence is not None and time.monotonic() - evidence.since > _OVERDUE_SECONDS

    def on_forward_begin(self, step: Step, layer: Layer, inputs: Any) -> None:
        self._recorder.after_sync(self._count_forward, step.backwards, step.recorded)

    def on_pending_confirmed(self, step: Step, call: object) -> None:
        self._recorder.after_sync(self._count_forward, step.backwards, step.recorded)

    def on_eval_end(self, step: Step, layer: Layer, inputs: Any) -> None:
        call = None if self._recorder.is_deferred else (layer.name, inputs)
        self._recorder.after_sync(self.check_eval_call, call, False)

    def on_backward_begin(self, step: Step, roots: Any, loss_nodes: list[Any]) -> None:
        self._recorder.after_sync(self._check_loss, step.loss)

    def on_gradients_ready(
        self, step: Step, optimizer: OptimizerHook | None, is_last: bool
    ) -> None:
        if is_last:
            self._schedule_harmless_report()

    def after_update(self, step: Step, optimizer: OptimizerHook, was_skipped: Number) -> None:
        self._recorder.after_sync(self._note_update, was_skipped)

    def on_step_overdue(self, step: Step) -> None:
        self._schedule_harmless_report()

    def before_close(self, step: Step, error: BaseException | None) -> None:
        if step.begun and self._recorder.is_deferred:
            self._schedule_harmless_report()

    def on_step_end(self, step: Step) -> None:
        self._schedule_harmless_report()
        self._recorder.after_sync(self._clear_evidence)

    def saw_activation(
        self, series: int, tensor: TensorOrSummary, flags: int, stack: list[Any]
    ) -> None:
        evidence = self._evidence_if_unexpected(series, flags)
        if evidence is None or (counts := nonfinite_counts(tensor)) is None or counts.is_mask:
            return
        name, signal, slot, mode = self._recorder.sink.series[series]
        if signal == "output":
            # Labels with NaN for missing values are often returned beside the result.
            is_label = slot and not tensor.requires_grad and not flags & ~evidence.expected_flags
            is_input = any(is_same_tensor(tensor, given) for _, given in floating_inputs(stack[-1]))
            if not is_label and not is_input and len(evidence.outputs[mode]) < _MAX_BAD_OUTPUTS:
                call = self._call(stack, len(stack) - 1)
                masking = self._may_be_masking(tensor)
                evidence.outputs[mode].append(BadOutput(call, counts, self.micro_batch, masking))
                evidence.last_bad_forward = self._forwards
        elif len(stack) == 1 and mode == "train" and evidence.bad_input is None:
            evidence.bad_input = self._event("input", name, counts).replace(input_slot=slot)

    def saw_gradient(self, series: int, tensor: TensorOrSummary, flags: int) -> None:
        evidence = self._evidence_if_unexpected(series, flags)
        if (
            evidence is not None
            and evidence.bad_gradient is None
            and (counts := nonfinite_counts(tensor))
        ):
            name, signal, _, _ = self._recorder.sink.series[series]
            evidence.bad_gradient = self._backward_event(name, signal, counts)

    def saw_weight_gradient(self, ref: TensorRef, moments: Moments, scaled: bool) -> None:
        """Note a non-finite gradient. If `scaled`, it is a routine overflow, and is skipped."""
        evidence = self._step_evidence()
        own = self._backward_event(ref.name, "weight_grad", counts_from_moments(moments))
        own = own.replace(count_is_lower_bound=not moments.calls)  # only its norm was read
        if scaled:
            evidence.overflowed = True
            evidence.bad_gradient = evidence.bad_gradient or own
        else:
            # Masked scores, or a batch that the loop skipped, are not the origin.
            forward = self._forward_origin()
            if is_masking(forward) or evidence.last_bad_forward != self._forwards:
                origin = evidence.bad_gradient or forward
            else:
                origin = forward or evidence.bad_gradient
            self._report_harmful("gradient", origin or evidence.bad_input or own)

    def saw_weight(self, ref: TensorRef, moments: Moments, step: int, read_at: int) -> None:
        """Note that a weight has more NaN or Inf after `step` than it had as `read_at` began."""
        if not self.weights_are_nonfinite and not self.step_has_nonfinite:
            # The phase is unknown, unless that step's weight and gradient were seen to be finite.
            phase: Phase | None = "optimizer" if self.gradients_read_at == read_at == step else None
            origin = self._event(phase, ref.name, counts_from_moments(moments))
            self._emit(origin.replace(micro_batch=None, reached="weight"), step)
        self.weights_are_nonfinite = True

    def saw_buffer(self, ref: TensorRef, moments: Moments) -> None:
        own = self._event("forward", ref.layer.name, counts_from_moments(moments))
        origin = self._forward_origin() or own.replace(seen_in=ref.name, signal="buffer")
        evidence = self._step_evidence()
        evidence.in_last_forward |= evidence.last_bad_forward in (-1, self._forwards)
        self._report_harmful("buffer", origin.replace(buffer=ref.name))

    def saw_no_labels(self) -> None:
        """Note that the loss about to be checked is NaN, and that all its labels are ignored."""
        self._step_evidence().has_no_labels = True

    def check_eval_call(self, call: tuple[str, Any] | None, is_late: bool) -> None:
        """Report NaN in a validation call's output. `is_late` means that its inputs are gone."""
        evidence = self._evidence
        if evidence is None or not (outputs := evidence.outputs["eval"]):
            return
        evidence.outputs["eval"] = []
        last = outputs[-1]
        reached_output = last.call.caller is None and last.counts.flags & NAN
        if not reached_output or "eval" in evidence.emitted:
            return
        evidence.emitted.add("eval")
        event = self._describe(outputs).replace(mode="eval", reached="output")
        if is_late:
            event = event.replace(is_late=True, not_replayed="it ran without no_grad")
        self._emit(event)
        self._listeners.on_eval_nonfinite(call)

    def check_unread_eval_call(self, name: str, output: TensorSummary) -> None:
        """Report NaN in the output of a validation call whose inputs and layers were not read."""
        counts = nonfinite_counts(output)
        if counts is None or not counts.flags & NAN or self.weights_are_nonfinite:
            return
        emitted = self._step_evidence().emitted
        if "eval" not in emitted:
            emitted.add("eval")
            event = self._event("forward", name, counts)
            self._emit(event.replace(mode="eval", reached="output", layers_unrecorded=True))
            self._listeners.on_eval_nonfinite(None)

    def _schedule_harmless_report(self) -> None:
        if self._recorder.is_deferred or self._evidence is not None:
            self._recorder.after_sync(self._report_harmless)

    def _count_forward(self, micro_batch: int, is_recorded: bool) -> None:
        self.micro_batch = micro_batch
        self._step_has_outputs = is_recorded and self._records_outputs
        self._forwards += 1
        if self._evidence is not None:
            self._evidence.in_last_forward = False

    def _check_loss(self, loss: SupportsFloat | None) -> None:
        self.entered_in_backward = None
        if loss is None or math.isfinite(value := float(loss)):
            return
        outside = self._event("forward", "", NonFiniteCounts(flags_of_number(value), 1, 1, False))
        origin = (
            self._forward_origin()
            or self._step_evidence().bad_input
            or outside.replace(in_loss=True)
        )
        evidence = self._step_evidence()
        evidence.in_last_forward = True
        self._report_harmful("loss", origin.replace(has_no_labels=evidence.has_no_labels))

    def _note_update(self, was_skipped: SupportsFloat) -> None:
        self.weights_are_nonfinite |= self.step_has_nonfinite and not float(was_skipped)

    def _report_harmless(self) -> None:
        """Report non-finite values that never reached the loss, gradients or buffers."""
        evidence = self._evidence
        if (
            evidence is None
            or evidence.is_harmful
            or self.weights_are_nonfinite
            or "harmless" in evidence.emitted
        ):
            return
        forward = self._forward_origin()
        origin = (None if is_masking(forward) else forward) or evidence.bad_gradient
        # NaN that goes no further was expected. Inf may merely have met a ReLU or a sigmoid.
        given = evidence.bad_input
        if origin is None and given and not given.input_slot and not given.flags & NAN:
            origin = None if self._is_first_step else given
        if origin:
            evidence.emitted.add("harmless")
            self._emit(origin.replace(overflowed=evidence.overflowed))

    def _clear_evidence(self) -> None:
        if (
            self._evidence is not None
            and not self._evidence.is_harmful
            and not self.weights_are_nonfinite
        ):
            self._learn_expected_flags(self._evidence)
        self._evidence = None
        self._is_first_step = False
        self._step_has_outputs = False

    def _learn_expected_flags(self, evidence: _Evidence) -> None:
        for series, flags in evidence.flags.items():
            signal = self._recorder.sink.series[series].signal
            if signal == "output":
                flags &= ~NAN  # a NaN that was discarded once may not be the next time
            if not (evidence.overflowed and signal.endswith("_grad")):
                self._expected_flags[series] = self._expected_flags.get(series, 0) | flags

    def _may_be_masking(self, tensor: TensorOrSummary) -> bool:
        """Return whether -inf in this tensor may be a deliberate mask, and not an overflow."""
        if isinstance(tensor, TensorSummary) or tensor.grad_fn is None:
            return self._is_first_step
        last = walk([tensor.grad_fn], 8, lambda node: op(node) in RESHAPING)
        terms = walk([tensor.grad_fn], 8, lambda node: op(node) in RESHAPING | _SUMS)
        return _ARITHMETIC.isdisjoint(map(op, last)) and _LOGS.isdisjoint(map(op, terms))

    def _step_evidence(self) -> _Evidence:
        if self._evidence is None:
            self._evidence = _Evidence()
        return self._evidence

    def _evidence_if_unexpected(self, series: int, flags: int) -> _Evidence | None:
        """Return the step's evidence, or None if these flags are expected or already reported."""
        if self.weights_are_nonfinite:
            return None
        evidence = self._step_evidence()
        if not flags & ~self._expected_flags.get(series, 0):
            evidence.expected_flags |= flags
            return None
        evidence.flags[series] = evidence.flags.get(series, 0) | flags
        return None if self._recorder.sink.series[series].mode in evidence.emitted else evidence

    def _report_harmful(self, reached: Reached, origin: NonFiniteEvent) -> None:
        evidence = self._step_evidence()
        evidence.is_harmful = True
        if "train" not in evidence.emitted and not self.weights_are_nonfinite:
            evidence.emitted.add("train")
            self._emit(origin.replace(reached=reached))

    def _emit(self, event: NonFiniteEvent, step: int | None = None) -> None:
        key = event.phase, event.where, event.mode, event.reached
        self._repeats[key] += 1
        if self._repeats[key] > _MAX_REPEATS:
            return
        event = self._with_blind_spots(event)
        if self._is_late(event.mode):
            event = event.replace(
                is_late=True, not_replayed="it was read after training had continued"
            )
        self._listeners.on_nonfinite(self._recorder.step if step is None else step, event)

    def _with_blind_spots(self, event: NonFiniteEvent) -> NonFiniteEvent:
        if event.phase not in ("forward", "backward") or event.nonfinite_state:
            return event
        if event.mode == "train" and not self._step_has_outputs:
            return event.replace(layers_unrecorded=event.signal != "buffer")
        return event.replace(
            layers_compiled=not event.in_loss and self._has_compiled_layers(event.where)
        )

    def _forward_origin(self) -> NonFiniteEvent | None:
        outputs = self._step_evidence().outputs["train"]
        return self._describe(outputs) if outputs else None

    def _describe(self, outputs: list[BadOutput]) -> NonFiniteEvent:
        # A late report does not read weights, which the update may have made non-finite.
        own = [output for output in outputs if output.call.thread == outputs[-1].call.thread]
        return describe(trace_back(own), reads_state=not self._is_late("train"))

    def _is_late(self, mode: str) -> bool:
        """Return whether training has continued since the values being checked were measured."""
        recorder = self._recorder
        step_has_advanced = recorder.backend.lags or recorder.step != recorder.sink.step
        has_continued = step_has_advanced or self.has_missed_update or mode == "eval"
        return recorder.is_deferred and has_continued

    def _event(self, phase: Phase | None, where: str, counts: NonFiniteCounts) -> NonFiniteEvent:
        return new_event(phase, where, counts, self.micro_batch)

    def _backward_event(self, name: str, signal: str, counts: NonFiniteCounts) -> NonFiniteEvent:
        """Attribute NaN to the last custom module that backward entered with a finite gradient.

        torch's layers hardly ever turn a finite gradient into NaN. A replay confirms it.
        """
        entered = self.entered_in_backward
        event = self._event("backward", entered or "", counts)
        return event.replace(seen_in=name, signal=signal, in_loss=entered is None)

    def _call(self, stack: list[Any], depth: int) -> TracedCall:
        entry = stack[depth]
        if entry[TRACED] is None:
            caller = self._call(stack, depth - 1) if depth else None
            entry[TRACED] = TracedCall(entry[LAYER], caller, entry[THREAD], *self._bad_input(entry))
        return entry[TRACED]  # type: ignore[no-any-return]

    def _bad_input(self, call: list[Any]) -> tuple[NonFiniteCounts | None, int]:
        """Return the first input whose NaN or Inf looks like an accident, and its slot."""
        expected_flags = self._step_evidence().expected_flags
        is_main = True
        for slot, tensor in floating_inputs(call):
            if (counts := nonfinite_counts(tensor)) and not counts.is_mask:
                # Other inputs may be additive masks, or labels with NaN for missing values.
                excused = NEGATIVE_INF | (0 if tensor.requires_grad else expected_flags)
                if is_main or counts.flags & ~excused:
                    return counts, slot
            is_main = False
        return None, 0
