"""Chooses the steps that read layers on a device, for `every="auto"`."""

import math
from collections import Counter
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from tensorvitals.capture.backends import AsyncBackend, DeferredResult, Number, is_remote
from tensorvitals.capture.hooks.optimizer import OptimizerHook
from tensorvitals.capture.listener import StepListener
from tensorvitals.capture.model_index import Layer, ModelIndex
from tensorvitals.capture.recorder import Recorder
from tensorvitals.capture.step import Step
from tensorvitals.capture.step_cost import StepCounts
from tensorvitals.core.nonfinite_event import NonFiniteEvent
from tensorvitals.core.records import CADENCE, EXTRA_READ, ROW, SAMPLED_LAYERS, Fact
from tensorvitals.stats.moments import MomentsBatch

EARLY_STEPS = 33  # of each attempt, all of which are read
BURST_STEPS = 8  # read after something unusual
_MAX_PERIOD = 4096
# Bursts add at most a quarter to the steps that are read, beyond the few that may be saved up.
_PERIODS_PER_BURST = 4 * BURST_STEPS
_SAVED_BURSTS = 3
VALIDATION_CALLS = 2  # read at the start of a pass, of each module that the script calls
_SAVED_CALLS = 8 * VALIDATION_CALLS
_JUMP_DEVIATIONS = 6
_MIN_JUMP = 0.25  # of the usual value
_SMOOTHING = 1 / 16


def is_on_device(model_index: ModelIndex, recorder: Recorder) -> bool:
    """Return whether the model runs on a device."""
    weights = (weight for weight in model_index.parameters.tensors() if weight is not None)
    return recorder.is_deferred and (recorder.weights_are_offloaded or any(map(is_remote, weights)))


def choose_period(read_share: float, steady_share: float, budget: float) -> int:
    """Return the least power of two at which reading layers fits the budget.

    Args:
        read_share: What reading the layers adds to a step, as a fraction of the bare step.
        steady_share: What every step pays. It leaves the layers at least half of the budget.
        budget: The fraction of the time that both together may take.
    """
    needed = read_share / max(budget - steady_share, budget / 2)
    return 1 << math.ceil(math.log2(min(max(needed, 1), _MAX_PERIOD)))


class Budget(StepListener):
    """Reads layers early in the run, at multiples of a period, and after anything unusual.

    The period follows from counts and never from a clock, so two runs read the same steps. It is
    a power of two, so runs with different periods share all steps of the longer one.
    """

    def __init__(
        self,
        budget: float,
        model_index: ModelIndex,
        recorder: Recorder,
        gradients: DeferredResult[MomentsBatch | None],
        first_step: int,
    ) -> None:
        self._budget = budget
        self._recorder = recorder
        self._gradients = gradients
        self._counts = StepCounts(model_index, recorder.sink.series)
        self._period = 1
        self._early_until = first_step + EARLY_STEPS
        self._read_until = self._early_until
        self._proposed_at: int | None = None  # the step whose counts the ranks have shared
        self._bursts_left = float(_SAVED_BURSTS)
        self._alarms = recorder.sink.alarms
        self._is_unusual = False
        self._overflowed_at = -math.inf
        self._last_batch: tuple[int, list[int]] = first_step, []  # its step and fingerprints
        self._batches_vary = False  # between the latest two consecutive steps that were read
        self._validation = _ValidationSampler()
        self._loss = _JumpDetector()
        self._norm = _JumpDetector()

    def before_step(self, step: Step) -> None:
        number = step.number
        earned = 1 / (_PERIODS_PER_BURST * self._period)
        self._bursts_left = min(self._bursts_left + earned, _SAVED_BURSTS)
        self._validation.step_begins(self._period)
        is_unusual = self._is_unusual or self._alarms != self._recorder.sink.alarms
        self._is_unusual = False
        self._alarms = self._recorder.sink.alarms
        if is_unusual and number >= self._read_until and self._bursts_left >= 1:
            self._bursts_left -= 1
            self._read_until = number + BURST_STEPS
        is_needed = step.inspects_loss or self._recorder.dumper is not None
        step.recorded = is_needed or self._is_due(number)
        step.next_is_recorded = self._is_due(number + 1)
        step.is_extra = step.recorded and number >= self._early_until and number % self._period > 0
        if step.is_extra and self._recorder.sink.is_distributed:
            self._recorder.sink.add_fact(Fact(EXTRA_READ, number, {}))

    def on_forward_begin(self, step: Step, layer: Layer, inputs: Any) -> None:
        if step.recorded:
            self._counts.add_call(inputs)

    def on_eval_begin(self, step: Step, layer: Layer, inputs: Any) -> None:
        is_pending = torch.is_grad_enabled()
        step.reads_validation = not is_pending and self._validation.reads(step, layer, self._period)

    def on_gradients_ready(
        self, step: Step, optimizer: OptimizerHook | None, is_last: bool
    ) -> None:
        if is_last:
            self._recorder.after_sync(self._look_for_jumps, step.loss)

    def on_step_end(self, step: Step) -> None:
        if step.recorded and step.is_complete:
            self._recorder.after_sync(self._count, step.number, self._recorder.details is not None)

    def on_nonfinite(self, step_number: int, event: NonFiniteEvent) -> None:
        self._is_unusual |= event.reached is not None
        if event.overflowed:  # which is routine under a loss scale, unless it keeps coming
            self._is_unusual |= 0 < step_number - self._overflowed_at <= BURST_STEPS
            self._overflowed_at = step_number

    def on_state_loaded(self, step: Step) -> None:
        self._is_unusual = True

    def _is_due(self, number: int) -> bool:
        return number < self._read_until or number % self._period == 0

    def _look_for_jumps(self, loss: Number | None) -> None:
        if loss is not None:
            self._is_unusual |= self._loss.jumps_to(float(loss))
        if (gradients := self._gradients()) is not None and not gradients.flags:
            self._is_unusual |= self._norm.jumps_to(math.sqrt(gradients.squares))

    def _look_for_repeats(self, step: int, rows: NDArray[np.void]) -> None:
        """Only consecutive steps can tell a loader that is stuck from a short epoch."""
        series = self._recorder.sink.series
        inputs = rows[[series[index].signal == "input" for index in rows["series"].tolist()]]
        batch = inputs["fingerprint"].tolist()
        earlier_step, earlier = self._last_batch
        if step == earlier_step + 1:
            self._batches_vary = batch != earlier
        else:
            self._is_unusual |= self._batches_vary and batch == earlier
        self._last_batch = step, batch

    def _count(self, step: int, has_details: bool) -> None:
        """Add a step's rows to the counts. After a step with histograms, choose the period."""
        rows = np.frombuffer(self._recorder.accumulator.rows(), ROW)
        self._look_for_repeats(step, rows)
        self._counts.add_step(rows)
        if not has_details:
            return
        backend = self._recorder.backend
        uses_ops = isinstance(backend, AsyncBackend) and backend.reads_with_ops()
        probes = self._recorder.probe_costs.values()
        seconds, read_share, steady_share = self._counts.take_estimate(uses_ops, probes)
        self._recorder.device_step_seconds = seconds
        period = choose_period(read_share, steady_share, self._budget)
        if self._recorder.sink.is_distributed:
            period = self._agree(step, period)
        if period == self._period:
            return
        self._period = period
        shares = {"read_share": round(read_share, 4), "steady_share": round(steady_share, 4)}
        self._recorder.sink.add_fact(Fact(CADENCE, step, {"period": period, **shares}))
        self._recorder.gap_reasons[SAMPLED_LAYERS, None] = (
            f"read in one step of {period}, to fit a budget of {100 * self._budget:g}%, and at the "
            "start and after anything unusual (every=1 reads all)"
        )

    def _agree(self, step: int, period: int) -> int:
        """Propose a period, and return the longest that any rank proposed the time before.

        Ranks exchange gradients at every step, so those proposals are complete without a wait.
        """
        sink = self._recorder.sink
        earlier = self._proposed_at
        self._proposed_at = step
        sink.tell_ranks(f"period {period} at {step}")
        periods = (1 << power for power in reversed(range(_MAX_PERIOD.bit_length())))
        return next((p for p in periods if sink.was_told(f"period {p} at {earlier}")), period)


class _ValidationSampler:
    """Chooses the calls without gradients that are read in an unread step.

    A script that validates after every thousandth step may never do so in a step that is read.
    A call that the previous step also made, such as a teacher's, is left to the steps that are.
    """

    def __init__(self) -> None:
        self._calls_left = float(_SAVED_CALLS)
        self._calls: Counter[tuple[str, bool, bool]] = Counter()  # of this step
        self._earlier = self._calls.copy()  # of the previous step

    def step_begins(self, period: int) -> None:
        self._earlier = self._calls
        self._calls = Counter()
        self._earn(0.5 / period)  # a forward costs half a step's reads, so this adds a quarter

    def reads(self, step: Step, layer: Layer, period: int) -> bool:
        kind = layer.name, layer.module.training, step.ended
        self._calls[kind] += 1
        if step.recorded:
            return False
        begins_pass = kind not in self._earlier and self._calls[kind] <= VALIDATION_CALLS
        if begins_pass and self._calls_left >= 1:
            self._calls_left -= 1
            return True
        self._earn(0.5 / period)  # an unread call takes time too
        return False

    def _earn(self, calls: float) -> None:
        self._calls_left = min(self._calls_left + calls, _SAVED_CALLS)


class _JumpDetector:
    """Follows the mean and the mean deviation of a number, to notice a sudden rise."""

    def __init__(self) -> None:
        self._mean = math.nan
        self._deviation = 0.0

    def jumps_to(self, value: float) -> bool:
        if not math.isfinite(value):
            return False
        if math.isnan(self._mean):
            self._mean = value
        rise = value - self._mean
        limit = max(_JUMP_DEVIATIONS * self._deviation, _MIN_JUMP * abs(self._mean))
        self._mean += _SMOOTHING * rise
        self._deviation += _SMOOTHING * (abs(rise) - self._deviation)
        return rise > limit
