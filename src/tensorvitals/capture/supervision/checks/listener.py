"""Passes each inspected step's targets to the checks, and emits their evidence as facts."""

from collections import Counter
from typing import Any

from torch import Tensor, nn

from tensorvitals.capture.listener import StepListener
from tensorvitals.capture.model_index import Layer, ModelIndex
from tensorvitals.capture.recorder import Recorder
from tensorvitals.capture.step import Step
from tensorvitals.capture.supervision.checks.copy_path import CopyPath, ModuleCalls
from tensorvitals.capture.supervision.checks.end_tokens import EndTokenCounts
from tensorvitals.capture.supervision.checks.frozen_rows import FrozenRows
from tensorvitals.capture.supervision.checks.padding import PaddingCounts
from tensorvitals.capture.supervision.checks.shifts import NOT_A_LANGUAGE_MODEL, ShiftCounts
from tensorvitals.capture.supervision.heads import HeadFinder
from tensorvitals.capture.supervision.targets import Supervision
from tensorvitals.capture.supervision.token_grids import SpecialIds, special_ids
from tensorvitals.core.checks import checked, not_applicable
from tensorvitals.core.label_facts import (
    END_TOKEN,
    FROZEN_ROWS,
    LABEL_OFFSET,
    PADDING_TARGETS,
    SEVERAL_OFFSETS,
    is_double_shift,
)
from tensorvitals.core.records import Fact
from tensorvitals.torch_internals.pytree import tensor_leaves

_MAX_FACTS = 24  # of one kind
_MAX_STEPS = 64  # whose tokens are counted
_EAGER_STEPS = 10  # of the run, all of which are inspected while there is a suspicion
_ALTERNATING_STEPS = 16  # that must all skip the next token, since steps may take turns
# After a double shift, this many recorded steps are inspected, and then one in a prime number.
_STEPS_TO_CLEAR = 128
_CLEARING_PERIOD = 13
_MIN_PADDED = 16  # positions, from which labels there would be reported
_MAX_EMBEDDINGS = 4


class LabelChecks(StepListener):
    """Gathers the evidence for `label_shift`, `unlearnable_token` and padding as a target."""

    only_inspects = True

    def __init__(self, model_index: ModelIndex, recorder: Recorder) -> None:
        self._model_index = model_index
        self._recorder = recorder
        self._heads = HeadFinder(model_index)
        self._shifts = ShiftCounts()
        self._ends = EndTokenCounts()
        self._padding = PaddingCounts()
        self._frozen = FrozenRows(recorder)
        self._special: SpecialIds | None = None
        self._steps = 0
        self._counted_steps = 0
        self._last_step: int | None = None
        self._has_unpaired_labels = False
        self._emitted: Counter[str] = Counter()
        self._details: dict[str, str] = {}  # of the checklist, by method
        self._reads_path = False  # in this step
        self._calls = ModuleCalls()
        self._path: CopyPath | None = None
        self._skipping: dict[str, Any] | None = None  # evidence that is held back
        self._steps_shifted_twice: int | None = None  # while later steps may still clear that

    def before_step(self, step: Step) -> None:
        self._steps += 1
        if self._steps_shifted_twice is not None and step.recorded:
            self._steps_shifted_twice += 1
            age = self._steps_shifted_twice
            step.inspects_loss |= age <= _STEPS_TO_CLEAR or age % _CLEARING_PERIOD == 0
        if self._steps > 2 * _ALTERNATING_STEPS or not step.recorded:
            return
        if self._skipping or (self._emitted and self._steps <= _EAGER_STEPS):
            step.inspects_loss = True

    def on_step_begin(self, step: Step) -> None:
        self._reads_path = step.inspects_loss and self._shifts.needs_path

    def wants_module(self, layer: Layer) -> bool:
        module = layer.module
        is_recurrent = isinstance(module, nn.RNNBase) and not module.bidirectional
        return is_recurrent or isinstance(module, nn.Embedding)

    def on_module_call(self, step: Step, layer: Layer, inputs: Any, output: Any) -> None:
        if not self._reads_path or not (given := tensor_leaves(inputs)):
            return
        result = tensor_leaves(output)[0]
        if isinstance(layer.module, nn.RNNBase):
            if result.ndim == 3:
                time = int(layer.module.batch_first)
                self._calls.mixed.add((result.shape[1 - time], result.shape[time]))
            if result.grad_fn is not None:
                self._calls.recurrences[result.grad_fn] = given[0]
        elif result.grad_fn is None and result.ndim == 3 and given[0].ndim == 2:
            frozen = self._calls.frozen_embeddings
            if len(frozen) < _MAX_EMBEDDINGS and type(result) is type(given[0]) is Tensor:
                frozen.append((given[0], result))

    def on_backward_begin(self, step: Step, roots: Any, loss_nodes: list[Any]) -> None:
        if self._reads_path:
            self._reads_path = False
            nodes = [root.grad_fn for root in tensor_leaves(roots) if root.grad_fn is not None]
            layers = self._model_index.layers
            is_causal = any(vars(layer.module).get("is_causal") is True for layer in layers)
            self._path = CopyPath(nodes, self._calls, self._recorder.backend, is_causal)
            self._calls = ModuleCalls()

    def on_step_end(self, step: Step) -> None:
        if step.inspects_loss and step.number != self._last_step:
            self._last_step = step.number
            self._recorder.after_sync(self._check, step.number, step.supervision, self._path)
            self._reads_path = False
            self._calls = ModuleCalls()
            self._path = None

    def before_close(self, step: Step, error: BaseException | None) -> None:
        self._recorder.after_sync(lambda: self._emit(LABEL_OFFSET, step.number, self._skipping))

    def _check(self, step: int, seen: list[Supervision], path: CopyPath | None) -> None:
        sequences = [one for one in seen if one.tokens is not None]
        is_counted = bool(sequences) and self._counted_steps < _MAX_STEPS
        for one in sequences if is_counted or self._emitted[LABEL_OFFSET] else ():
            self._shifts.add(one, path)
        if is_counted:
            self._counted_steps += 1
            self._count(step, sequences)
        if self._shifts.has_several_offsets and not self._emitted[SEVERAL_OFFSETS]:
            self._steps_shifted_twice = None
            self._emit(SEVERAL_OFFSETS, step, {})
        self._recorder.after_sync(self._record_checks, step)  # once the head's rows are read

    def _count(self, step: int, sequences: list[Supervision]) -> None:
        special = self._special or special_ids(self._model_index.layers)
        self._special = special
        for one in sequences:
            self._padding.add(one, special)
            if one.offset == 1 or (one.offset == 0 and not one.is_paired):
                self._ends.add(one)
            self._has_unpaired_labels |= not one.is_paired
        if evidence := self._shifts.across_rows():
            self._emit(LABEL_OFFSET, step, evidence)
        elif (latest := self._shifts.latest) is not None:
            is_extra_head = not latest.is_head_frozen and latest.classes is not None
            is_extra_head &= self._heads.has_idle_head(
                latest.classes or 0, latest.head, self._shifts.trained
            )
            self._emit_offset(step, self._shifts.evidence(is_extra_head))
        if evidence := self._ends.evidence(special):
            self._emit(END_TOKEN, step, evidence | {"head": sequences[0].head or ""})
        self._emit(PADDING_TARGETS, step, self._padding.evidence())
        first = sequences[0]
        if first.is_head_frozen and first.classes:
            same = [one for one in sequences if one.head == first.head]
            self._frozen.add(step, same, self._heads.frozen_weight(first.head, first.classes))
            self._recorder.after_sync(
                lambda: self._emit(FROZEN_ROWS, step, self._frozen.evidence())
            )

    def _emit_offset(self, step: int, evidence: dict[str, Any] | None) -> None:
        held = self._skipping
        self._skipping = None
        if evidence and evidence["offset"] > 0:
            evidence["since"] = held["since"] if held else step
            if self._counted_steps < _ALTERNATING_STEPS and self._steps < 2 * _ALTERNATING_STEPS:
                self._skipping = evidence
                return
            if is_double_shift(evidence) and self._steps_shifted_twice is None:
                self._steps_shifted_twice = 0
        self._emit(LABEL_OFFSET, step, evidence)

    def _emit(self, kind: str, step: int, evidence: dict[str, Any] | None) -> None:
        if evidence is not None and self._emitted[kind] < _MAX_FACTS:
            self._emitted[kind] += 1
            self._recorder.sink.add_fact(Fact(kind, step, evidence))

    def _record_checks(self, step: int) -> None:
        if self._shifts.has_passed:
            self._record(checked("label_shift", step, "offset", "the targets are the next tokens"))
        else:
            reason = self._shifts.why_undecided()
            if self._has_unpaired_labels:
                reason = "the loss is compiled or fused, so its shift could not be seen"
            self._record(not_applicable("label_shift", step, "offset", reason))
        if self._special and (end := self._ends.trained_end(self._special)) is not None:
            detail = f"the end token, {end}, is a label"
            self._record(checked("unlearnable_token", step, "end_token", detail))
        else:
            reason = "no end token was seen" if self._ends.rows else NOT_A_LANGUAGE_MODEL
            self._record(not_applicable("unlearnable_token", step, "end_token", reason))
        if self._frozen.measured and not self._frozen.evidence():
            detail = "the frozen head has trained rows for the frequent labels"
            self._record(checked("unlearnable_token", step, "frozen_rows", detail))
        if self._padding.padded >= _MIN_PADDED and not self._padding.evidence():
            self._record(checked("padding_leak", step, "targets", "padding has no labels"))

    def _record(self, fact: Fact) -> None:
        """Emit a line of the checklist, if it is new or has changed."""
        method = fact.data["method"]
        if self._details.get(method) != fact.data["detail"]:
            self._details[method] = fact.data["detail"]
            self._recorder.sink.add_fact(fact)
