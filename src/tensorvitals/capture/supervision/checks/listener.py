"""Passes each inspected step's targets to the checks, and emits their evidence as facts."""

from collections import Counter
from typing import Any

from torch import nn

from tensorvitals.capture.autograd.walk import Node
from tensorvitals.capture.listener import StepListener
from tensorvitals.capture.model_index import Layer, ModelIndex
from tensorvitals.capture.recorder import Recorder
from tensorvitals.capture.step import Step
from tensorvitals.capture.supervision.checks.copy_path import CopyPath
from tensorvitals.capture.supervision.checks.end_tokens import EndTokenCounts
from tensorvitals.capture.supervision.checks.frozen_rows import FrozenRows
from tensorvitals.capture.supervision.checks.padding import PaddingCounts
from tensorvitals.capture.supervision.checks.shifts import ShiftCounts
from tensorvitals.capture.supervision.heads import HeadFinder
from tensorvitals.capture.supervision.targets import Supervision
from tensorvitals.capture.supervision.token_grids import SpecialIds, special_ids
from tensorvitals.core.checks import checked, not_applicable
from tensorvitals.core.label_facts import END_TOKEN, FROZEN_ROWS, LABEL_OFFSET, PADDING_TARGETS
from tensorvitals.core.records import Fact
from tensorvitals.torch_internals.pytree import tensor_leaves

_MAX_FACTS = 24  # of one kind
_MAX_STEPS = 64  # whose tokens are counted
_EAGER_STEPS = 10  # of the run, all of which are inspected while there is a suspicion
_MIN_ROWS = 4
_NO_TOKENS = "the loss has no targets that are the input's tokens"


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
        self._recurrences: dict[Node, Node] = {}
        self._path: CopyPath | None = None

    def before_step(self, step: Step) -> None:
        self._steps += 1
        if self._emitted and self._steps <= _EAGER_STEPS and step.recorded:
            step.inspects_loss = True

    def on_step_begin(self, step: Step) -> None:
        self._reads_path = step.inspects_loss and self._shifts.needs_path

    def wants_module(self, layer: Layer) -> bool:
        return isinstance(layer.module, nn.RNNBase) and not layer.module.bidirectional

    def on_module_call(self, step: Step, layer: Layer, inputs: Any, output: Any) -> None:
        if self._reads_path and (node := tensor_leaves(output)[0].grad_fn) is not None:
            self._recurrences[node] = tensor_leaves(inputs)[0].grad_fn

    def on_backward_begin(self, step: Step, roots: Any, loss_nodes: list[Any]) -> None:
        if self._reads_path:
            self._reads_path = False
            nodes = [root.grad_fn for root in tensor_leaves(roots) if root.grad_fn is not None]
            self._path = CopyPath(nodes, self._recurrences, self._recorder.backend)
            self._recurrences = {}

    def on_step_end(self, step: Step) -> None:
        if step.inspects_loss and step.number != self._last_step:
            self._last_step = step.number
            self._recorder.after_sync(self._check, step.number, step.supervision, self._path)
            self._reads_path = False
            self._recurrences = {}
            self._path = None

    def _check(self, step: int, seen: list[Supervision], path: CopyPath | None) -> None:
        sequences = [one for one in seen if one.tokens is not None]
        if sequences and self._counted_steps < _MAX_STEPS:
            self._counted_steps += 1
            self._count(step, sequences, path)
        self._record_checks(step)

    def _count(self, step: int, sequences: list[Supervision], path: CopyPath | None) -> None:
        special = self._special or special_ids(self._model_index.layers)
        self._special = special
        for one in sequences:
            self._padding.add(one, special)
            if one.is_paired:
                self._shifts.add(one, path)
            if one.offset == 1 or (one.offset == 0 and not one.is_paired):
                self._ends.add(one)
            self._has_unpaired_labels |= not one.is_paired
        if (latest := self._shifts.latest) is not None:
            is_extra_head = not latest.is_head_frozen and latest.classes is not None
            is_extra_head &= self._heads.has_frozen_head(latest.classes or 0, latest.head)
            self._emit(LABEL_OFFSET, step, self._shifts.evidence(is_extra_head))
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

    def _emit(self, kind: str, step: int, evidence: dict[str, Any] | None) -> None:
        if evidence is not None and self._emitted[kind] < _MAX_FACTS:
            self._emitted[kind] += 1
            self._recorder.sink.add_fact(Fact(kind, step, evidence))

    def _record_checks(self, step: int) -> None:
        shifts = self._shifts
        if shifts.next_tokens:
            self._record(checked("label_shift", step, "offset", "the targets are the next tokens"))
        elif shifts.latest is not None and not shifts.is_autoencoder:
            detail = "the targets were compared with the input's tokens at each offset"
            self._record(checked("label_shift", step, "offset", detail))
        else:
            reason = _NO_TOKENS
            if shifts.is_autoencoder:
                reason = "the targets are the input's own tokens, and no causal path was seen"
            elif self._has_unpaired_labels:
                reason = "the loss is compiled or fused, and its value does not show how it shifts"
            self._record(not_applicable("label_shift", step, "offset", reason))
        if self._ends.rows >= _MIN_ROWS:
            detail = "the token that follows each span of labels was looked for among the labels"
            self._record(checked("unlearnable_token", step, "end_token", detail))
        else:
            reason = "too few sequences were seen" if self._ends.rows else _NO_TOKENS
            self._record(not_applicable("unlearnable_token", step, "end_token", reason))
        if self._frozen.total:
            detail = "the frozen head's rows for the frequent labels were compared with the others"
            self._record(checked("unlearnable_token", step, "frozen_rows", detail))
        if self._padding.has_padding or self._padding.evidence():
            detail = "the targets at padded positions were counted"
            self._record(checked("padding_leak", step, "targets", detail))

    def _record(self, fact: Fact) -> None:
        """Emit a line of the checklist, if it is new or has changed."""
        method = fact.data["method"]
        if self._details.get(method) != fact.data["detail"]:
            self._details[method] = fact.data["detail"]
            self._recorder.sink.add_fact(fact)
