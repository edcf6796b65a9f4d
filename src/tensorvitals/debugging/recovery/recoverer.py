"""Takes the mildest action that brings a run back. All ranks decide alike, from shared evidence."""

import copy
import math
from collections import deque
from typing import Any, NamedTuple

from torch import Tensor, nn

from tensorvitals import torch_internals
from tensorvitals.capture.backends import Number
from tensorvitals.capture.hooks.optimizer import OptimizerHook
from tensorvitals.capture.listener import StepListener
from tensorvitals.capture.model_index import Layer
from tensorvitals.capture.step import Step
from tensorvitals.capture.watcher import Watcher
from tensorvitals.core.errors import FaultError
from tensorvitals.core.findings import OF_DYNAMICS, Finding
from tensorvitals.core.interrupts import run_to_completion
from tensorvitals.core.module_names import is_within
from tensorvitals.core.records import NAN, RATE_FACTOR
from tensorvitals.core.utils.formatting import counted
from tensorvitals.debugging.incidents.options import Recovery
from tensorvitals.debugging.incidents.rank_vote import RankVote
from tensorvitals.debugging.recovery.actions import ActionLog
from tensorvitals.debugging.recovery.history import MARGIN, SavedStep, SnapshotHistory
from tensorvitals.debugging.recovery.outliers import MISSING, RecentRange
from tensorvitals.debugging.recovery.rate import RateFactor
from tensorvitals.debugging.recovery.snapshot import TrainingState, with_inner
from tensorvitals.pipeline.dispatcher import RecordDispatcher
from tensorvitals.stats.measure import measure_all
from tensorvitals.torch_internals.pytree import tensor_leaves

_TRIAL_AFTER = 3  # skips in a row, after which the latest snapshot is tried
_OLDEST_TRIAL_AFTER = 12
_CALM_STEPS = 1000  # after which a rewind is no repeat of the one before
_OUTLIER_FRACTION = 0.25  # of the steps, at which scattered outliers are a change of the data
_RISING_STEPS = 5  # before a fault, in which growing gradients point to the dynamics
# These have other causes too, so they count only if the loss has risen.
_IF_LOSS_ROSE = ("activation_growth", "dead_units")
_BEYOND_WRONG_LABELS = 30  # times an untrained model's loss


class Evidence(NamedTuple):
    """What a rank knows before an update. Ranks share the maximum, so minima are negated."""

    loss: float = MISSING
    norm: float = MISSING
    is_nonfinite: float = False
    has_nan_weights: float = False
    has_other_goal: float = False  # the loss does not measure progress, as in RL or a GAN
    alarm: float = MISSING  # the index of its kind in `OF_DYNAMICS`
    minus_first_sign: float = MISSING  # the step at which that fault began
    was_replaced: float = False  # the user has loaded a state, or changed what is trained
    has_bad_snapshot: float = False
    interval: float = 0
    minus_capacity: float = 0
    minus_factor: float = -1


class Recoverer(StepListener):
    """Tells the fault policy which steps to skip, and restores snapshots after such steps.

    Outliers in a row may come from the data or from damaged weights. A *trial* tells which: one
    skipped step runs on a snapshot's weights. If that step is typical, and the next one, on the
    current weights again, is an outlier, then the weights are at fault.
    """

    def __init__(
        self,
        watcher: Watcher,
        dispatcher: RecordDispatcher,
        options: Recovery,
        rank_vote: RankVote | None,
    ) -> None:
        self._watcher = watcher
        self._recorder = watcher.recorder
        self._dispatcher = dispatcher
        self._options = options
        self._rank_vote = rank_vote
        self._log = ActionLog(dispatcher)
        self._history = SnapshotHistory(
            options, watcher.config.model_index, watcher.recorder, dispatcher.writer.world_size
        )
        self._rate = RateFactor(dispatcher)
        self._recent = RecentRange(options.sigmas)
        self._state = TrainingState([], watcher.config.model_index.buffers, [])
        self._trained_ids: set[int] = set()
        self._first_step = dispatcher.step
        self._was_replaced = False
        self._has_several_losses = False
        self._next_scale: Tensor | None = None
        self._is_updating = False
        # Of the open step.
        self._losses: list[Number] = []
        self._tokens = 0
        self._evidence: Evidence | None = None
        self._fault: str | None = None  # why it is skipped
        self._is_concluded = False
        # Of the steps so far.
        self._most_backwards = 1
        self._updates_since_snapshot = math.inf
        self._replaced_at = -math.inf
        self._rose_at = -math.inf  # the last step with a growing gradient norm
        self._in_a_row: list[float] = []  # the losses of the steps just skipped
        self._outlier_steps: deque[int] = deque(maxlen=math.ceil(2.5 * options.max_skips))
        self._on_trial: SavedStep | None = None
        self._has_passed_trial: SavedStep | None = None
        self._last_resort: SavedStep | None = None  # it passed a trial that proves little
        self._range_began_at = dispatcher.step
        self._rewound_at = -math.inf
        self._attempts = 0
        self._lowerings = 0
        if dispatcher.writer.attempt_number and dispatcher.writer.is_disk_healthy:
            self._recorder.run_guarded(self._rate.read_earlier_attempts)

    def on_state_loaded(self, step: Step) -> None:
        loads = self._watcher.loads
        refs = self._watcher.config.model_index.parameters
        pairs = zip(refs.refs, refs.tensors(), strict=True)
        trained = [ref.name for ref, weight in pairs if id(weight) in self._trained_ids]
        # A load into a target network, or of an average and back, replaces nothing that is trained.
        has_weights = any(is_within(name, where) for where, _ in loads.modules for name in trained)
        if has_weights and not loads.is_swap:
            self._was_replaced = True
            self._on_trial = None
        self._was_replaced |= loads.has_loaded_optimizer

    def on_step_begin(self, step: Step) -> None:
        self._rate.undo()  # in case the optimizer raised
        self._losses = []
        self._tokens = 0
        self._evidence = None
        self._fault = None
        self._is_concluded = False
        if self._next_scale is not None and (scale := self._loss_scale()) is not None:
            with torch_internals.unobserved():
                scale.copy_(self._next_scale)
        self._next_scale = None

    def on_forward_begin(self, step: Step, layer: Layer, inputs: Any) -> None:
        for tensor in tensor_leaves(inputs)[:1]:
            if tensor.ndim and not tensor.is_nested:
                self._tokens += len(tensor) if tensor.is_floating_point() else tensor.numel()

    def on_backward_begin(self, step: Step, roots: Any, loss_nodes: list[Any]) -> None:
        if self._evidence is not None:
            self._has_several_losses |= len(self._watcher.steps.optimizers) > 1
        elif step.loss is not None:
            self._losses.append(step.loss)

    def before_update(self, step: Step, optimizer: OptimizerHook) -> None:
        self._is_updating = True

    def must_skip(self, step: Step, optimizer: OptimizerHook, is_nonfinite: bool) -> bool:
        """Share this rank's evidence, and return whether to withhold the step's gradients."""
        for saved in self._history.saved[-1:]:
            saved.snapshot.finish()
        is_first = self._evidence is None
        own = self._recorder.run_guarded(self._observe, optimizer) if is_first else None
        evidence = self._share((own or Evidence())._replace(is_nonfinite=is_nonfinite))
        if self._evidence is None:
            self._evidence = evidence
            self._recorder.run_guarded(self._judge, step, evidence)
        elif evidence.is_nonfinite:
            self._evidence = self._evidence._replace(is_nonfinite=True)
            self._fault = "the loss or a gradient was NaN or Inf"
        if self._is_updating:  # a GradScaler that skips the step does not call the optimizer
            self._rate.apply(optimizer.optimizer)
        return self._fault is not None

    def after_update(self, step: Step, optimizer: OptimizerHook, was_skipped: Number) -> None:
        self._is_updating = False
        self._rate.undo()

    def on_update_checked(self, step: Step) -> None:
        if not step.ended or self._is_concluded or (evidence := self._evidence) is None:
            return
        self._is_concluded = True
        if self._rate.value != 1:
            self._recorder.log(RATE_FACTOR, self._rate.value)
        if self._fault is not None:
            self._after_skip(step.number, evidence, self._fault)
            return
        self._end_stretch()
        if self._recent.is_rising(evidence.norm):
            self._rose_at = step.number
        self._recent.add(evidence.loss, evidence.norm)
        if self._is_snapshot_due(evidence.interval):
            self._take_snapshot(step.number + 1, self._recent, evidence)
        else:
            self._updates_since_snapshot += 1

    def on_close(self) -> None:
        self._rate.undo()
        self._end_trial()
        self._end_stretch()
        self._history.close()

    def _observe(self, optimizer: OptimizerHook) -> Evidence:
        history = self._history
        self._find_trained()
        if self._was_replaced or self._is_snapshot_due(history.interval):
            history.plan(self._state, self._tokens)
        was_replaced = self._was_replaced
        self._was_replaced = False
        has_bad_snapshot = history.newest_is_nonfinite
        history.newest_is_nonfinite = False
        # The sum is the same for a short last group of micro-batches that the loop weights more.
        self._most_backwards = max(self._most_backwards, len(self._losses))
        loss = sum(map(float, self._losses)) / self._most_backwards
        alarm, first_sign = self._pop_alarm()
        progress = self._dispatcher.progress
        has_new_targets = progress.follows_copy(self._dispatcher.step)
        may_lower = self._options.rate_factor < 1
        return Evidence(
            loss=loss if self._losses and math.isfinite(loss) else MISSING,
            norm=self._gradient_norm(optimizer),
            has_nan_weights=self._watcher.detector.step_has_nonfinite and self._has_nan_weights(),
            has_other_goal=self._has_several_losses
            or not progress.is_supervised
            or has_new_targets,
            alarm=alarm,
            minus_first_sign=-first_sign,
            was_replaced=was_replaced,
            has_bad_snapshot=has_bad_snapshot,
            interval=history.interval,
            minus_capacity=-history.capacity,
            minus_factor=-self._rate.inherited(self._state.optimizers) if may_lower else -1,
        )

    def _share(self, own: Evidence) -> Evidence:
        if self._rank_vote is None:
            return own
        if (shared := self._rank_vote.maximum(own)) is not None:
            return Evidence(*shared)
        # Replicas would drift apart if one rank restored a snapshot or skipped an outlier alone.
        return Evidence(is_nonfinite=own.is_nonfinite)

    def _judge(self, step: Step, evidence: Evidence) -> None:
        """Set `_fault` if the step must be skipped."""
        self._fault = "the loss or a gradient was NaN or Inf" if evidence.is_nonfinite else None
        self._update_history(step.number, evidence)
        if -evidence.minus_factor < self._rate.value:
            self._rate.set(-evidence.minus_factor, self._state.optimizers)
            self._log.inherit(step.number, self._rate.value)
        if evidence.alarm != MISSING:
            kind = OF_DYNAMICS[int(evidence.alarm)]
            self._fault = f"{kind}, from step {int(-evidence.minus_first_sign)}"
        elif self._on_trial is not None:
            self._fault = "a snapshot was tried"
        elif self._fault is None and (outlier := self._describe_outlier(evidence)):
            if (skips := self._skips_beyond_limit(step.number)) is None:
                self._fault = outlier
                self._outlier_steps.append(step.number)
            else:
                self._log.accept(step.number, outlier, skips)
                self._forget_range()
        if self._fault is None and not self._history.saved and self._is_snapshot_due(math.inf):
            # Before the update, since the very first one may do the damage.
            recent = copy.deepcopy(self._recent)
            recent.add(evidence.loss, evidence.norm)
            self._take_snapshot(step.number, recent, evidence)
            for saved in self._history.saved:
                saved.snapshot.finish()

    def _update_history(self, step: int, evidence: Evidence) -> None:
        history = self._history
        if evidence.was_replaced or not evidence.minus_capacity:
            self._end_trial()
            self._has_passed_trial = None
            self._last_resort = None
            history.clear()
        if not evidence.minus_capacity:
            history.close()
        elif evidence.has_bad_snapshot and history.saved:
            history.drop(history.saved[-1])
        if evidence.was_replaced:
            self._forget_range()
            if step - self._replaced_at >= evidence.interval:  # some loops load at every step
                self._updates_since_snapshot = math.inf
            self._replaced_at = step

    def _describe_outlier(self, evidence: Evidence) -> str | None:
        if evidence.has_other_goal:
            return None
        strictness = 2 if self._in_a_row else 1  # a stretch of bad batches has milder ones too
        if evidence.loss > self._recent.loss_limit(strictness):
            usual = self._recent.level * self._most_backwards
            return f"the loss was {evidence.loss * self._most_backwards:.3g} (usually {usual:.3g})"
        if evidence.norm > (limit := self._recent.norm_limit(strictness)):
            return f"the gradient norm was {evidence.norm:.3g} (limit {limit:.3g})"
        return None

    def _skips_beyond_limit(self, step: int) -> int | None:
        """Return how many steps were skipped, if they are too many to be bad batches."""
        if len(self._in_a_row) >= self._options.max_skips and self._has_passed_trial is None:
            return len(self._in_a_row)
        steps = self._outlier_steps
        is_frequent = len(steps) == steps.maxlen and len(steps) >= _OUTLIER_FRACTION * (
            step - steps[0]
        )
        return len(steps) if is_frequent else None

    def _after_skip(self, step: int, evidence: Evidence, fault: str) -> None:
        self._next_scale = self._copy_loss_scale()  # or each bad batch would halve it
        tried = self._on_trial
        self._end_trial()
        first_skip = step - len(self._in_a_row)
        was_rising = first_skip - self._rose_at <= _RISING_STEPS
        if evidence.alarm != MISSING:
            first_sign = int(-evidence.minus_first_sign)
            self._rewind(step, fault, self._snapshot_before(first_sign), is_unstable=True)
        elif evidence.has_nan_weights:
            reason = "the weights held NaN"
            if (saved := self._history.before(first_skip)) is None:
                raise FaultError(f"Recovery cannot go on: {reason}, and there is no snapshot.")
            self._rewind(step, reason, saved, was_rising)
        elif self._has_passed_trial is not None:
            reason = f"the weights were damaged by step {first_skip}, as a snapshot did far better"
            self._rewind(step, reason, self._has_passed_trial, was_rising)
        elif evidence.is_nonfinite and len(self._in_a_row) >= self._options.max_skips:
            raise FaultError(
                f"{counted(len(self._in_a_row), 'step')} in a row were skipped, and this one has "
                "NaN or Inf too. The weights are those from before them. See max_skips in "
                "vitals.Recovery.",
                self._log.latest,
            )
        else:
            self._log.skip(step, fault)
            if tried is not None and self._is_better(tried, evidence):
                is_suspect = was_rising or step - self._rewound_at < _CALM_STEPS
                if is_suspect or self._is_conclusive(tried):
                    self._has_passed_trial = tried
                self._last_resort = tried
            self._in_a_row.append(evidence.loss)
            if len(self._in_a_row) >= self._options.max_skips:
                self._has_passed_trial = self._last_resort
            self._begin_trial_if_due(step, first_skip)

    def _begin_trial_if_due(self, step: int, first_skip: int) -> None:
        latest = self._history.before(first_skip)
        if len(self._in_a_row) == _TRIAL_AFTER:
            saved = latest
        elif len(self._in_a_row) == _OLDEST_TRIAL_AFTER:
            useful = (one for one in self._history.saved if self._recent.is_near(one.recent))
            saved = next(useful, None)
            saved = saved if saved and latest and saved.step < latest.step else None
        else:
            return
        if saved is not None:
            self._log.trial(step + 1, saved.step)
            self._on_trial = saved
            saved.snapshot.swap_model()

    def _end_trial(self) -> None:
        if (saved := self._on_trial) is not None:
            self._on_trial = None
            saved.snapshot.swap_model()

    def _is_better(self, tried: SavedStep, evidence: Evidence) -> bool:
        if evidence.is_nonfinite:
            return False
        if evidence.has_other_goal:
            return True
        level = self._recent.level
        skipped = max(self._in_a_row)
        has_fallen = evidence.loss - level < (skipped - level) / 4
        was_the_loss = skipped > self._recent.loss_limit(2)
        is_typical = tried.recent.is_typical(evidence.loss, evidence.norm)
        return is_typical and (has_fallen or not was_the_loss)

    def _is_conclusive(self, tried: SavedStep) -> bool:
        """An untrained model is as good on wrong labels as on right ones, so it proves less."""
        skipped = max(self._in_a_row)
        is_extreme = skipped == MISSING or skipped > _BEYOND_WRONG_LABELS * abs(tried.recent.level)
        return is_extreme or self._recent.is_near(tried.recent)

    def _snapshot_before(self, first_sign: int) -> SavedStep | None:
        saved = self._history.before(first_sign)
        # A fault that is back at once was already in the snapshot that was restored.
        if saved is not None and first_sign - self._rewound_at <= _RISING_STEPS:
            return self._history.before(saved.step)
        return saved

    def _rewind(self, step: int, reason: str, saved: SavedStep | None, is_unstable: bool) -> None:
        options = self._options
        is_repeat = step - self._rewound_at < _CALM_STEPS
        lowers = (is_unstable or is_repeat) and options.rate_factor < 1
        if saved is None and not lowers:
            return
        if not is_repeat:
            self._attempts = self._lowerings
        if self._attempts >= options.max_attempts:
            raise FaultError(
                f"Recovery gives up at step {step}, after {counted(self._attempts, 'attempt')}. "
                f"The cause: {reason}. See max_attempts in vitals.Recovery.",
                self._log.latest,
            )
        self._attempts += 1
        self._rewound_at = step
        self._end_stretch()
        self._outlier_steps.clear()
        if saved is not None:
            run_to_completion(self._restore, saved)
        if lowers:
            self._lowerings += 1
            self._recent.distrust_start()
            self._rate.set(self._rate.value * options.rate_factor, self._state.optimizers)
        factor = self._rate.value if lowers else None
        attempt = f"attempt {self._attempts} of {options.max_attempts}"
        self._log.rewind(step, reason, None if saved is None else saved.step, factor, attempt)

    def _restore(self, saved: SavedStep) -> None:
        saved.snapshot.restore()
        while self._history.saved[-1] is not saved:
            self._history.drop(self._history.saved[-1])
        self._recent = copy.deepcopy(saved.recent)
        self._updates_since_snapshot = 1
        if saved.loss_scale is not None:
            self._next_scale = saved.loss_scale
        self._watcher.detector.weights_are_nonfinite = False
        self._watcher.parameters.reset_buffer_baseline()

    def _is_snapshot_due(self, interval: float) -> bool:
        return self._updates_since_snapshot >= interval

    def _take_snapshot(self, step: int, recent: RecentRange, evidence: Evidence) -> None:
        self._updates_since_snapshot = 1
        if capacity := int(-evidence.minus_capacity):
            scale = self._copy_loss_scale()
            self._history.take(self._state, step, recent, scale, capacity, int(evidence.interval))

    def _end_stretch(self) -> None:
        self._in_a_row = []
        self._has_passed_trial = None
        self._last_resort = None

    def _forget_range(self) -> None:
        self._recent = RecentRange(self._options.sigmas)
        self._range_began_at = self._dispatcher.step
        self._end_stretch()
        self._outlier_steps.clear()

    def _find_trained(self) -> None:
        """Keep `_state` current. A weight that is frozen later, or in turns, stays in it."""
        hooks = self._watcher.steps.optimizers
        known = self._trained_ids
        weights = {
            id(weight): weight
            for hook in hooks
            for weight in hook.held()
            if (weight.requires_grad or id(weight) in known) and not nn.parameter.is_lazy(weight)
        }
        optimizers = [hook.optimizer for hook in hooks]
        if weights.keys() != known or any(o not in self._state.optimizers for o in optimizers):
            self._was_replaced |= bool(known)
            self._trained_ids = set(weights)
            holders = [holder for optimizer in optimizers for holder in with_inner(optimizer)]
            self._state = TrainingState(list(weights.values()), self._state.buffers, holders)

    def _gradient_norm(self, optimizer: OptimizerHook) -> float:
        batch = self._watcher.gradients.latest()
        if batch is None or batch.flags:
            return MISSING
        norm = math.sqrt(batch.squares)
        if norm > self._recent.norm_limit(2):  # it does no harm if the loop has since clipped it
            gradients = tuple(weight.grad for weight in self._state.weights)
            now = measure_all(gradients, float(optimizer.gradient_scale()) or 1.0)
            return min(norm, math.sqrt(now.squares))
        return norm

    def _has_nan_weights(self) -> bool:
        return bool(measure_all(tuple(self._state.weights)).flags & NAN)

    def _pop_alarm(self) -> tuple[float, float]:
        """Return the kind, as an index, and the first step of the earliest new instability."""
        alarms = self._dispatcher.pop_alarms_of_dynamics()
        signs = [(self._first_sign(finding), finding.kind) for finding in alarms]
        first_sign, kind = min(signs, default=(math.inf, ""))
        return (MISSING if first_sign == math.inf else OF_DYNAMICS.index(kind)), first_sign

    def _first_sign(self, alarm: Finding) -> float:
        """Return the step at which a fault began, or infinity if no rewind would repair it."""
        # Gradients that are too large before any update do not come from the rate.
        is_initial = alarm.kind == "exploding_gradient" and alarm.step <= self._first_step
        if is_initial or alarm.step <= self._rewound_at:
            return math.inf
        if alarm.kind not in _IF_LOSS_ROSE:
            return alarm.step
        comparable = (saved for saved in self._history.saved if saved.step >= self._range_began_at)
        best = min(comparable, key=lambda saved: saved.recent.level, default=None)
        is_supervised = self._dispatcher.progress.is_supervised
        if best is None or not is_supervised or not self._recent.is_above(best.recent, 0.5):
            return math.inf
        return min(alarm.step, best.step + MARGIN)

    def _loss_scale(self) -> Tensor | None:
        scaler = self._watcher.loss.scaler
        return None if scaler is None else torch_internals.loss_scale(scaler)

    def _copy_loss_scale(self) -> Tensor | None:
        with torch_internals.unobserved():
            return None if (scale := self._loss_scale()) is None else scale.clone()
