"""Looks for a loop that draws the same batches again, because torch's generator is set back."""

import dataclasses
from typing import Any

import torch

from tensorvitals import torch_internals
from tensorvitals.capture.backends import DeferredResult
from tensorvitals.capture.hooks.optimizer import OptimizerHook
from tensorvitals.capture.listener import StepListener
from tensorvitals.capture.model_index import Layer
from tensorvitals.capture.recorder import Recorder
from tensorvitals.capture.step import Step
from tensorvitals.core.records import Fact
from tensorvitals.stats.moments import MomentsBatch
from tensorvitals.torch_internals.pytree import tensor_leaves

_PERIOD = 10  # steps between looks. It divides the usual intervals between evaluations.
_PHASE = 3  # away from the round steps, in which evaluations draw
_MAX_STATES = 4096
_BATCHES = 4  # that are compared
_MAX_SUSPECTS = 8


@dataclasses.dataclass
class _Stretch:
    """The steps that followed a state of the generator, when it had recurred."""

    step: int
    lag: int
    seed: int
    states: list[int] = dataclasses.field(default_factory=list)
    batches: list[int] = dataclasses.field(default_factory=list)


class Reseeding(StepListener):
    """Emits `replayed_draws` if the state of the CPU's generator recurs, and the batches with it.

    Only draws between two forwards count, so dropout does not. Inputs are read only once a state
    has recurred, and are compared when it comes for the third time.
    """

    def __init__(self, optimizers: list[OptimizerHook], recorder: Recorder) -> None:
        self._optimizers = optimizers
        self._recorder = recorder
        self._optimizer_ids: list[int] = []
        self._due = 0  # the step of the next look
        self._after_forward: int | None = None
        self._steps: dict[int, int] = {}  # the latest, by state
        self._suspect: _Stretch | None = None
        self._open: _Stretch | None = None
        self._suspects = 0

    def on_forward_end(self, step: Step, output: Any) -> None:
        if step.number + 1 == self._due:
            self._after_forward = _state()

    def on_forward_begin(self, step: Step, layer: Layer, inputs: Any) -> None:
        if step.number < self._due or self._suspects > _MAX_SUSPECTS:
            return
        ids = [id(hook.optimizer) for hook in self._optimizers]
        if ids != self._optimizer_ids:
            self._optimizer_ids = ids
            self.on_state_loaded(step)
        state = _state()
        has_drawn = self._after_forward not in (None, state)
        self._after_forward = None
        self._due = step.number + _PERIOD - (step.number - _PHASE) % _PERIOD
        stretch = self._open or (self._look_up(step.number, state) if has_drawn else None)
        self._open = None
        # A seed for each batch or sample is a way to define a fixed data set.
        if stretch is None or not has_drawn or stretch.seed != torch.initial_seed():
            return
        stretch.states.append(state)
        read = self._recorder.backend.measure(tuple(tensor_leaves(inputs)))
        self._recorder.after_sync(self._add, stretch, read)
        if len(stretch.states) < _BATCHES:
            self._open = stretch
            self._due = step.number + 1

    def on_state_loaded(self, step: Step) -> None:
        """Forget the states, since the next trial or fold may be meant to have the same batches."""
        self._steps.clear()
        self._suspect = None
        self._open = None

    def _look_up(self, step: int, state: int) -> _Stretch | None:
        earlier = self._steps.get(state)
        if len(self._steps) >= _MAX_STATES:
            self._steps.clear()
        self._steps[state] = step
        if earlier is None:
            return None
        if (suspect := self._suspect) is None or step > suspect.step + suspect.lag:
            self._suspects += 1
            self._suspect = _Stretch(step, step - earlier, torch.initial_seed())
            return self._suspect
        return _Stretch(step, step - earlier, suspect.seed) if earlier == suspect.step else None

    def _add(self, stretch: _Stretch, read: DeferredResult[MomentsBatch]) -> None:
        inputs = read()
        stretch.batches.append(sum(inputs[at].fingerprint for at in range(len(inputs))))
        first = self._suspect
        if first is None or first is stretch or first.batches != stretch.batches:
            return
        if len(set(stretch.batches)) == len(set(stretch.states)) == _BATCHES:
            self._suspects += _MAX_SUSPECTS
            data = {
                "since": first.step,
                "lag": stretch.step - first.step,
                "batches": _BATCHES,
                "seed": str(stretch.seed),  # it may have 64 bits
            }
            self._recorder.sink.add_fact(Fact("replayed_draws", self._recorder.step, data))


def _state() -> int:
    with torch_internals.unobserved(), torch_internals.outside_func_transforms():
        return hash(torch.get_rng_state().numpy().tobytes())
