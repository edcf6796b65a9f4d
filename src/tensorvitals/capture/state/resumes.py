"""Summarizes the first steps of a run and those after a resume, for the rules to compare."""

import dataclasses
from typing import Any, NamedTuple, TypeGuard

from torch import Tensor, nn

from tensorvitals.capture.backends import DeferredResult, Number
from tensorvitals.capture.data.passes import LoaderPasses
from tensorvitals.capture.hooks.optimizer import OptimizerHook
from tensorvitals.capture.listener import StepListener
from tensorvitals.capture.model_index import Layer, ModelIndex
from tensorvitals.capture.recorder import Recorder
from tensorvitals.capture.state import load_log
from tensorvitals.capture.state.initial_values import MIN_VALUES, initializer_of
from tensorvitals.capture.state.loads import LoadTracker
from tensorvitals.capture.state.moment_fit import MomentFit
from tensorvitals.capture.state.schedules import (
    SchedulerState,
    find_schedulers,
    length_of,
    position_of,
)
from tensorvitals.capture.step import Step
from tensorvitals.core.checks import checked, not_applicable
from tensorvitals.core.module_names import is_within
from tensorvitals.core.records import FIRST_STEPS, Fact
from tensorvitals.stats.device.transfer import NotArrivedError
from tensorvitals.stats.moments import MomentsBatch
from tensorvitals.torch_internals.pytree import tensor_leaves

_KIND = "state_not_loaded"
_STEPS = 5  # in a summary
_MIN_STEPS = 20  # before a resume, for there to be anything to lose
_WEIGHTS = 8
_MAX_RESUMES = 16


class _WeightSample:
    """The statistics of a few trained weights, spread over the model."""

    def __init__(self, model_index: ModelIndex, recorder: Recorder) -> None:
        refs = model_index.parameters
        trained = [
            (ref.name, weight)
            for ref, weight in zip(refs.refs, refs.tensors(), strict=True)
            if weight is not None and weight.requires_grad and not nn.parameter.is_lazy(weight)
        ]
        trained = [pair for pair in trained if pair[1].ndim > 1] or trained
        chosen = trained[:: -(-len(trained) // _WEIGHTS) or 1]
        self._shapes = {name: tuple(weight.shape) for name, weight in chosen}
        self.names = list(self._shapes)
        self._read = recorder.backend.measure(tuple(weight for _, weight in chosen))

    def fingerprints(self) -> dict[str, str]:
        batch = self._read()
        return {
            name: f"{batch[at].fingerprint:x}"
            for at, name in enumerate(self._shapes)
            if batch[at].size
        }

    def looks_initial(self) -> bool:
        batch = self._read()
        initializers = [
            initializer_of(batch[at], shape)
            for at, shape in enumerate(self._shapes.values())
            if len(shape) > 1 and batch[at].size >= MIN_VALUES
        ]
        return sum(map(bool, initializers)) > len(initializers) / 2


@dataclasses.dataclass
class _Summary:
    """What is known of a few consecutive steps. Numbers may still be on the device."""

    step: int
    weights: _WeightSample
    before: dict[str, Any] | None  # the state that a resume should continue from
    weights_before: _WeightSample | None = None  # if they were loaded in this process
    has_load: bool = False
    loader: dict[str, Any] | None = None
    micro_batches: int = 1
    batches: dict[int, DeferredResult[MomentsBatch]] = dataclasses.field(default_factory=dict)
    rates: list[Number] = dataclasses.field(default_factory=list)
    losses: list[Number] = dataclasses.field(default_factory=list)
    optimizers: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict)
    fits: dict[str, MomentFit] = dataclasses.field(default_factory=dict)  # by optimizer
    position: float | None = None  # of the scheduler
    later_position: float | None = None
    schedulers: list[SchedulerState] = dataclasses.field(default_factory=list)


class PendingLoad(NamedTuple):
    """The state before loads that no step has followed yet."""

    before: tuple[dict[str, Any], _WeightSample] | None
    has_optimizer: bool


class ResumeTracker(StepListener):
    """Emits `first_steps` as training begins, and `resume` after it has continued from a save."""

    def __init__(
        self,
        model_index: ModelIndex,
        optimizers: list[OptimizerHook],
        loads: LoadTracker,
        passes: LoaderPasses,
        recorder: Recorder,
    ) -> None:
        self._model_index = model_index
        self._optimizers = optimizers
        self._loads = loads
        self._passes = passes
        self._recorder = recorder
        self._first: dict[str, Any] | None = None
        self._earlier: dict[str, Any] | None = None
        self._is_resumed = False
        self._last_rate: Tensor | float | None = None
        self._summary: _Summary | None = None
        self._previous: Step | None = None
        self._loaded_at = recorder.sink.step
        self._before_load: tuple[dict[str, Any], _WeightSample] | None = None
        self._resumes = 0

    def continue_from(self, first: dict[str, Any] | None, last: dict[str, Any]) -> None:
        """Take how the earlier attempts began, and the `step`, `rate` and `loss` they ended on."""
        self._is_resumed = True
        self._first = first
        if first is not None and last["step"] - first["step"] >= _MIN_STEPS:
            self._earlier = last | {"loaded": None}

    def pending_load(self) -> PendingLoad:
        return PendingLoad(self._before_load, self._loads.optimizer_is_due)

    def begin_new_stage(self, load: PendingLoad) -> None:
        """Continue a run of this process with another optimizer. Only a load makes it a resume."""
        self._is_resumed = False
        self._earlier = None
        self._before_load = load.before
        self._loads.optimizer_is_due = load.has_optimizer

    def load_begins(self) -> None:
        """Note the state that a load may replace. In a loop of frequent loads, do nothing."""
        step = self._recorder.sink.step
        is_due = step - self._loaded_at >= _MIN_STEPS and self._resumes < _MAX_RESUMES
        if self._before_load is None and self._previous and self._first and is_due:
            last = self._last_rate
            rate = None if last is None else self._recorder.backend.number(last)
            numbers = {"rate": rate, "loss": self._previous.loss}
            weights = _WeightSample(self._model_index, self._recorder)
            self._before_load = {"step": step + 1, **numbers}, weights

    def on_state_loaded(self, step: Step) -> None:
        loads = self._loads
        modules = [where for where, _ in loads.modules]
        if self._before_load is None or self._summary is not None or loads.is_swap:
            return
        before, weights = self._before_load
        # A load into a frozen part, such as a target network, replaces nothing that was trained.
        has_weights = any(is_within(name, where) for name in weights.names for where in modules)
        if has_weights or loads.has_loaded_optimizer:
            self._resumes += 1
            loaded = {"weights": has_weights, "optimizer": loads.has_loaded_optimizer}
            self._begin(step, before | {"loaded": loaded}, weights)

    def on_step_begin(self, step: Step) -> None:
        if self._previous is None:
            self._begin_attempt(step)
        if self._before_load is not None:
            self._before_load = None
            self._loaded_at = step.number
        self._previous = step

    def on_forward_begin(self, step: Step, layer: Layer, inputs: Any) -> None:
        if (summary := self._summary) is not None and step.number not in summary.batches:
            tensors = tuple(tensor_leaves(inputs))
            summary.batches[step.number] = self._recorder.backend.measure(tensors)
            source = self._passes.latest
            if source is not None and (loader := source.describe()) is not None:
                summary.loader = dataclasses.asdict(loader)

    def before_update(self, step: Step, optimizer: OptimizerHook) -> None:
        if (summary := self._summary) is None:
            return
        label = optimizer.label
        if label not in summary.fits:
            parameters = self._model_index.parameters
            summary.fits[label] = MomentFit(optimizer.optimizer, parameters, self._recorder)
        summary.fits[label].add_gradients()
        if label in summary.optimizers:
            return
        summary.optimizers[label] = self._describe(optimizer)
        if optimizer is self._optimizers[-1]:
            summary.schedulers = find_schedulers(optimizer.optimizer)
            summary.position = position_of(summary.schedulers)

    def on_update_end(self, step: Step, optimizer: OptimizerHook) -> None:
        if optimizer is not self._optimizers[-1]:
            return
        self._last_rate = optimizer.optimizer.param_groups[0].get("lr")
        if (summary := self._summary) is not None and self._last_rate is not None:
            summary.rates.append(self._recorder.backend.number(self._last_rate))

    def on_step_end(self, step: Step) -> None:
        if (summary := self._summary) is None:
            return
        if step.loss is not None:
            summary.losses.append(step.loss)
        if step.number == summary.step:
            summary.micro_batches = max(step.backwards, 1)
        if step.number + 1 - summary.step >= _STEPS or step.is_last:
            self._summary = None
            summary.later_position = position_of(summary.schedulers)
            for hook in self._optimizers:
                if hook.label in summary.optimizers:
                    summary.optimizers[hook.label]["with_state_later"] = len(_states(hook))
            self._recorder.after_sync(self._emit, summary)

    def _begin_attempt(self, step: Step) -> None:
        if self._earlier is not None or self._first is None:
            self._begin(step, self._earlier, None)
        else:
            self.on_state_loaded(step)
        if self._is_resumed and self._earlier is None:
            reason = "too little was recorded before the resume to compare with"
            self._recorder.sink.add_fact(not_applicable(_KIND, step.number, "resume", reason))

    def _begin(
        self, step: Step, before: dict[str, Any] | None, weights_before: _WeightSample | None
    ) -> None:
        weights = _WeightSample(self._model_index, self._recorder)
        has_load = bool(self._loads.modules)
        self._summary = _Summary(step.number, weights, before, weights_before, has_load)

    def _describe(self, hook: OptimizerHook) -> dict[str, Any]:
        states = _states(hook)
        # A weight that rarely has a gradient has a low count, so several are read.
        counts = [state.get("step") for state in states[:: len(states) // 4 + 1]]
        base = hook.optimizer.param_groups[0].get("initial_lr")
        return {
            "type": type(hook.optimizer).__name__,
            "tensors": sum(weight.requires_grad for weight in hook.held()),
            "with_state": len(states),
            "counts": [self._recorder.backend.number(n) for n in counts if _is_number(n)],
            "base_rate": base if isinstance(base, float) else None,
            "loaded_at": None if states else load_log.load_for(hook.optimizer),
        }

    def _emit(self, summary: _Summary) -> None:
        step = self._recorder.step
        sink = self._recorder.sink
        try:
            now = _as_data(summary)
            earlier = summary.weights_before and summary.weights_before.fingerprints()
        except NotArrivedError:  # an interrupt cost an earlier step its readings
            reason = "the first steps were interrupted"
            sink.add_fact(not_applicable(_KIND, step, "resume", reason))
            return
        if (before := summary.before) is None:
            self._first = now
            sink.add_fact(Fact(FIRST_STEPS, step, now))
            return
        before = before | {name: _as_float(before[name]) for name in ("rate", "loss")}
        if earlier is not None:
            before["is_unchanged"] = earlier == now["weights"]
            if not (before["is_unchanged"] or before["loaded"]["optimizer"]):
                return  # other weights were put in, which is no resume
        sink.add_fact(Fact("resume", step, {"first": self._first, "before": before, "after": now}))
        detail = (
            f"the weights, optimizer, rate and batches after the resume at step {summary.step} "
            "were compared with those before it"
        )
        sink.add_fact(checked(_KIND, step, "resume", detail))


def _states(hook: OptimizerHook) -> list[dict[str, Any]]:
    return [state for state in hook.optimizer.state.values() if isinstance(state, dict) and state]


def _is_number(value: object) -> TypeGuard[Tensor | float]:
    return isinstance(value, int | float) or (type(value) is Tensor and not value.ndim)


def _as_float(number: Number | None) -> float | None:
    return None if number is None else float(number)


def _as_data(summary: _Summary) -> dict[str, Any]:
    batches = [read() for read in summary.batches.values()]
    return {
        "step": summary.step,
        "weights": summary.weights.fingerprints(),
        "looks_initial": summary.weights.looks_initial(),
        "has_load": summary.has_load,
        "optimizers": {
            label: state | {"counts": list(map(float, state["counts"]))}
            for label, state in summary.optimizers.items()
        },
        "misplaced": [one for fit in summary.fits.values() for one in fit.misplaced()],
        "rates": list(map(float, summary.rates)),
        "losses": list(map(float, summary.losses)),
        "position": summary.position,
        "later_position": summary.later_position,
        "length": length_of(summary.schedulers),
        "batches": [
            f"{sum(batch[at].fingerprint for at in range(len(batch))):x}" for batch in batches
        ],
        "micro_batches": summary.micro_batches,
        "loader": summary.loader,
    }
