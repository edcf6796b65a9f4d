"""Inspects the autograd graph of the loss in the steps that take histograms."""

import math
from typing import Any

from tensorvitals.capture.autograd import blocked_paths, loss_misuse, loss_targets, loss_terms
from tensorvitals.capture.autograd.walk import Node, op, root_nodes, walk
from tensorvitals.capture.backends import Number
from tensorvitals.capture.listener import StepListener
from tensorvitals.capture.model_index import TensorRefs
from tensorvitals.capture.recorder import Recorder
from tensorvitals.capture.step import Step
from tensorvitals.core.checks import checked, not_applicable
from tensorvitals.core.records import Fact
from tensorvitals.torch_internals import unobserved

_MAX_GRAPHS_A_STEP = 4
# What depends on a batch's values or shape may be chance, so it has to recur.
_STEPS_TO_CONFIRM_TARGETS = 3
_STEPS_TO_CONFIRM_PATHS = 3
_COMPILED = "the loss is inside a compiled function, which hides its ops"


class LossInspector(StepListener):
    """Emits facts about a misused loss, a hinge loss, and weights that the loss cannot train."""

    only_inspects = True

    def __init__(self, parameters: TensorRefs, recorder: Recorder) -> None:
        self._parameters = parameters
        self._recorder = recorder
        self._graphs = 0  # in this step
        self._steps = 0  # in which a graph was inspected
        self._reported: set[str] = set()
        self._suspected: dict[str, list[int]] = {}  # the latest consecutive inspected steps
        self._has_hinge = False
        self._is_only_penalty: bool | None = None  # every loss so far; None before the first
        self._traces_left = _STEPS_TO_CONFIRM_PATHS
        self._blocked: list[dict[str, Any] | None] = []
        self._traced_since = 0

    def on_model_change(self) -> None:
        self._traces_left = _STEPS_TO_CONFIRM_PATHS

    def on_step_begin(self, step: Step) -> None:
        self._graphs = 0

    def on_backward_begin(self, step: Step, roots: Any, loss_nodes: list[Any]) -> None:
        if self._is_only_penalty is not False:
            self._follow_penalty(step.number, root_nodes(roots))
        if self._recorder.details is None or self._graphs >= _MAX_GRAPHS_A_STEP:
            return
        self._graphs += 1
        self._steps += self._graphs == 1
        nodes = root_nodes(roots)
        if not self._has_hinge and loss_terms.has_hinge(nodes):
            self._has_hinge = True
            self._add(Fact("hinge_loss", step.number, {}))
        self._find_misuses(step.number, nodes)
        if self._graphs == 1 and self._traces_left:
            self._traces_left -= 1
            self._trace_paths(step.number, nodes)

    def _follow_penalty(self, step: int, roots: list[Node]) -> None:
        holds = loss_terms.is_weight_penalty(roots)
        if holds != bool(self._is_only_penalty):
            self._add(Fact("only_penalty", step, {"holds": holds}))
        self._is_only_penalty = holds

    def _find_misuses(self, step: int, roots: list[Node]) -> None:
        for misuse in loss_misuse.misuses(roots):
            self._report(step, misuse)
        near = list(walk(roots, loss_terms.NEAR_THE_LOSS))
        with unobserved():
            suspects = list(loss_targets.suspects(near))
        for data, value in suspects:
            number = self._recorder.backend.number(value)
            self._recorder.after_sync(self._confirm, step, self._steps, data, number)
        if self._steps == self._graphs == 1:
            if any(op(term) == "CompiledFunction" for term in loss_terms.terms(roots)):
                self._add(not_applicable("loss_misuse", step, "graph", _COMPILED))
            else:
                detail = "no known misuse is among the ops, shapes and targets of the loss"
                self._add(checked("loss_misuse", step, "graph", detail))

    def _confirm(self, step: int, count: int, data: dict[str, Any], value: Number) -> None:
        if math.isnan(float(value)):
            return
        seen = self._suspected.setdefault(data["problem"], [])
        if seen and seen[-1] < count - 1:
            seen.clear()
        if count not in seen:
            seen.append(count)
        if len(seen) >= _STEPS_TO_CONFIRM_TARGETS:
            self._report(step, data | {"value": max(min(float(value), 1e38), -1e38)})

    def _report(self, step: int, misuse: dict[str, Any]) -> None:
        if misuse["problem"] not in self._reported:
            self._reported.add(misuse["problem"])
            self._add(Fact("loss_graph", step, misuse))

    def _trace_paths(self, step: int, roots: list[Node]) -> None:
        pairs = zip(self._parameters.refs, self._parameters.tensors(), strict=True)
        names = {id(weight): ref.name for ref, weight in pairs}
        with unobserved():
            paths = blocked_paths.trace(roots, names, self._recorder.backend)
        self._recorder.after_sync(self._judge_paths, step, paths, self._traces_left)

    def _judge_paths(self, step: int, paths: blocked_paths.Paths | None, left: int) -> None:
        if left == _STEPS_TO_CONFIRM_PATHS - 1:
            self._blocked = []
            self._traced_since = step
        self._blocked.append(paths.blocked() if paths else None)
        if not left and (found := self._blocked[0]):
            always = [set(one["weights"] if one else ()) for one in self._blocked]
            if weights := [name for name in found["weights"] if all(name in s for s in always)]:
                data = found | {"weights": weights, "since": self._traced_since}
                self._add(Fact("blocked_path", step, data))

    def _add(self, fact: Fact) -> None:
        self._recorder.sink.add_fact(fact)
