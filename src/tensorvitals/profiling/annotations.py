"""Adds spans to the profiler's trace for steps, modules, and tensorvitals' own work.

No hook is added or replaced, since torch.compile would then recompile.
"""

import threading
from collections.abc import Callable
from typing import Any

import torch

from tensorvitals import torch_internals
from tensorvitals.capture.hooks.call_stack import INPUTS, LAYER, ModuleCallStack
from tensorvitals.core import interrupts
from tensorvitals.profiling.similar_modules import ModuleSimilarity
from tensorvitals.torch_internals import profiler
from tensorvitals.torch_internals.dynamo import never_compiled

PREFIX = "tensorvitals/"  # then the category, a slash, and the name
STEP = "step"
MODULE = "module"
OWN = "tensorvitals"
EVALUATION = "evaluation"
OPTIMIZER = "optimizer"


class _OpenSpans(threading.local):
    """One thread's open spans. `own` is the span of tensorvitals' own work, if one is open."""

    def __init__(self) -> None:
        self.spans: list[tuple[object, Any]] = []  # each with the call that it stands for
        self.own: Any = None


class RangeAnnotator:
    """Opens and closes the profiler spans that `TimeAttribution` later reads."""

    def __init__(self, calls: ModuleCallStack, own_work: list[tuple[object, str]]) -> None:
        """`own_work` has the methods, as owner and name, whose time is ours."""
        self._open = _OpenSpans()
        self._stack = calls.stack
        self.similarity = ModuleSimilarity()
        self._is_closed = False
        self._is_training_forward = False
        self._replaced = [(vars(owner), name, vars(owner).get(name)) for owner, name in own_work]
        for owner, name in own_work:
            setattr(owner, name, self.as_own(getattr(owner, name)))
        self._note_inputs = self.as_own(self.similarity.saw_call)
        self._unsubscribe = calls.follow(self._entered, self._left)

    def close(self) -> None:
        self._is_closed = True
        self.step_ends()
        self._unsubscribe()
        for attributes, name, earlier in self._replaced:
            if earlier is None:
                del attributes[name]
            else:
                attributes[name] = earlier

    def step_begins(self, step: int) -> None:
        self._begin(None, STEP, f"step {step}")

    def step_ends(self) -> None:
        self._end_from(0)

    def model_called(self, name: str) -> None:
        self.update_ends()  # the optimizer is calling its closure again
        self._begin(self._stack[0] if self._stack else None, MODULE, name)
        self._is_training_forward = True

    def evaluation_begins(self) -> None:
        """A call with gradients enabled is taken for validation."""
        self._begin(self._stack[0] if self._stack else None, EVALUATION, EVALUATION)

    def update_begins(self) -> None:
        self._begin(OPTIMIZER, OPTIMIZER, OPTIMIZER)

    def update_ends(self) -> None:
        self._left(OPTIMIZER)

    def as_own(self, work: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap `work`, so that its time counts as tensorvitals' overhead."""
        state = self._open

        @never_compiled
        def marked(*args: Any, **kwargs: Any) -> Any:
            if state.own is not None or self._is_closed:
                return work(*args, **kwargs)
            state.own = _enter(OWN, OWN)
            try:
                return work(*args, **kwargs)
            finally:
                self._end_own()

        return marked

    def _entered(self, call: list[Any]) -> None:
        self._is_training_forward &= len(self._stack) > 1
        if self._is_training_forward:
            with interrupts.suppress(Exception):  # no guard of the watcher's is around us here
                self._note_inputs(call[LAYER].name, call[INPUTS])
        if len(self._stack) > 1 or torch_internals.backward_id() != -1:
            self._begin(call, MODULE, call[LAYER].name)
        elif not torch.is_grad_enabled() and not torch_internals.is_inside_function():
            self._begin(call, EVALUATION, EVALUATION)
        # Any other may end the step, so its span waits for `model_called`.

    def _left(self, call: object) -> None:
        spans = self._open.spans
        for depth in reversed(range(len(spans))):
            if spans[depth][0] is call:
                self._end_from(depth)
                return

    def _begin(self, call: object, category: str, name: str) -> None:
        self._end_own()  # spans must nest
        self._open.spans.append((call, _enter(category, name)))

    def _end_from(self, depth: int) -> None:
        self._end_own()
        while len(self._open.spans) > depth:
            self._open.spans.pop()[1].__exit__(None, None, None)

    def _end_own(self) -> None:
        own = self._open.own
        self._open.own = None
        if own is not None:
            own.__exit__(None, None, None)


def _enter(category: str, name: str) -> Any:
    span = profiler.span(f"{PREFIX}{category}/{name}")
    span.__enter__()
    return span
