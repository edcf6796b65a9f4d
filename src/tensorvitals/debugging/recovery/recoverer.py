"""Takes the mildest action that brings a run back. All ranks decide alike, from shared evidence."""

import copy
import math

from torch import Tensor

from tensorvitals import torch_internals
from tensorvitals.capture.backends import Number
from tensorvitals.capture.hooks.optimizer import OptimizerHook
from tensorvitals.capture.listener import StepListener
from tensorvitals.capture.step import Step
from tensorvitals.capture.watcher import Watcher
from tensorvitals.core.errors import FaultError
from tensorvitals.core.findings import OF_DYNAMICS
from tensorvitals.core.interrupts import run_to_completion
from tensorvitals.core.records import RATE_FACTOR
from tensorvitals.core.utils.formatting import counted
from tensorvitals.debugging.incidents.options import Recovery
from tensorvitals.debugging.incidents.rank_vote import RankVote
from tensorvitals.debugging.recovery.actions import ActionLog
from tensorvitals.debugging.recovery.evidence import Evidence, EvidenceCollector
from tensorvitals.debugging.recovery.history import SavedStep, SnapshotHistory
from tensorvitals.debugging.recovery.jumps import EarlierJumps, Jump, may_be_new_data
from tensorvitals.debugging.recovery.outliers import MISSING, RecentRange
from tensorvitals.debugging.recovery.rate import RateFactor
from tensorvitals.debugging.recovery.rewinds import RewindPolicy
from tensorvitals.debugging.recovery.skips import SkippedSteps
from tensorvitals.debugging.recovery.start import RunStart
from tensorvitals.debugging.recovery.trial import Trial
from tensorvitals.pipeline.dispatcher import RecordDispatcher

_RISING_STEPS = 5  # before a fault, in which growing gradients point to the dynamics
_NONFINITE = "the loss or a gradient was NaN or Inf"


class Recoverer(StepListener):
    """Tells the fault policy which steps to skip, and restores snapshots after such steps.

    Attributes:
        listeners: It and its helpers, to be attached.
    """

    def __init__(
        self,
        watcher: Watcher,
        dispatcher: RecordDispatcher,
        options: Recovery,
        rank_vote: RankVote | None,
    ) -> None:
        self._collector = EvidenceCollector(watcher, dispatcher)
        self._trial = Trial(watcher)
        self.listeners = [self._collector, self._trial, self]
        self._watcher = watcher
        self._recorder = watcher.recorder
        self._options = options
        self._rank_vote = rank_vote
        self._log = ActionLog(dispatcher)
        self._history = SnapshotHistory(
            options, watcher.config.model_index, watcher.recorder, dispatcher.writer.world_size
        )
        self._skips = SkippedSteps(options.max_skips, self._history, self._trial, self._log)
        self._rewinds = RewindPolicy(dispatcher, options.max_attempts, self._history, self._log)
        self._rate = RateFactor(dispatcher)
        self._start = RunStart(dispatcher.writer)
        self._recent = RecentRange(options.sigmas, dispatcher.step)
        self._next_scale: Tensor | None = None
        self._updates_since_snapshot = math.inf
        self._replaced_at = -math.inf
        self._rose_at = -math.inf  # the last step with a growing gradient norm
        self._jump: Jump | None = None  # `_recent` stays as it was until this is decided
        self._earlier_jumps = EarlierJumps()
        self._next_jump_snapshot = 0.0  # the first step at which a jump may take its own
        # Of the open step.
        self._evidence: Evidence | None = None
        self._fault: str | None = None  # why it is skipped
        self._is_updating = False
        self._is_concluded = False
        if dispatcher.writer.attempt_number and dispatcher.writer.is_disk_healthy:
            self._recorder.run_guarded(self._rate.read_earlier_attempts)
            self._recorder.run_guarded(self._start.read_earlier_attempts)

    def on_step_begin(self, step: Step) -> None:
        self._rate.undo()  # in case a hook of the optimizer raised
        self._evidence = None
        self._fault = None
        self._is_concluded = False
        if self._next_scale is not None and (scale := self._loss_scale()) is not None:
            with torch_internals.unobserved():
                scale.copy_(self._next_scale)
        self._next_scale = None

    def before_update(self, step: Step, optimizer: OptimizerHook) -> None:
        self._is_updating = True
        self._rate.before_update(optimizer.optimizer, optimizer.has_closure)

    def must_skip(self, step: Step, optimizer: OptimizerHook, is_nonfinite: bool) -> bool:
        """Share this rank's evidence, and return whether to withhold the step's gradients."""
        self._trial.hide()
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
            self._fault = _NONFINITE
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
        self._skips.end_stretch(step.number)
        if self._jump is not None and not evidence.is_warm_restart:
            self._updates_since_snapshot += 1
            self._follow_jump(step.number, self._jump, evidence)
            return
        if self._recent.is_rising(evidence.norm):
            self._rose_at = step.number
        if evidence.is_warm_restart:  # the loss is meant to rise
            self._renew_range(step.number)
        elif evidence.has_higher_weight:
            self._recent.began_at = step.number
        self._recent.add(evidence.loss, evidence.norm)
        self._start.store_once(self._recent)
        if self._is_snapshot_due(evidence.interval):
            self._take_snapshot(step.number + 1, self._recent, evidence)
        else:
            self._updates_since_snapshot += 1

    def on_close(self) -> None:
        self._rate.undo()
        self._skips.clear()
        self._jump = None
        self._history.close()

    def _observe(self, optimizer: OptimizerHook) -> Evidence:
        history = self._history
        evidence = self._collector.collect(optimizer, self._recent)
        if self._is_moderate_outlier(evidence) and self._collector.edits.was_edited():
            evidence = evidence._replace(was_replaced=True)  # as by pruning, or a new head
        state = self._collector.state
        if evidence.was_replaced or self._is_snapshot_due(history.interval):
            history.plan(state, self._collector.tokens)
        has_bad_snapshot = history.newest_is_nonfinite
        history.newest_is_nonfinite = False
        if (saved := self._snapshot_to_compare(evidence)) is not None:
            evidence = self._collector.add_gain(evidence, saved.snapshot)
        jumped_at = math.inf if self._jump is None else self._jump.step
        alarm, first_sign = self._rewinds.pop_alarm(self._recent, jumped_at)
        may_lower = self._options.rate_factor < 1
        return evidence._replace(
            alarm=alarm,
            minus_first_sign=-first_sign,
            has_bad_snapshot=has_bad_snapshot,
            interval=history.interval,
            minus_capacity=-history.capacity,
            minus_factor=-self._rate.inherited(state.optimizers) if may_lower else -1,
            first_loss=self._start.loss,
            first_norm=self._start.norm,
        )

    def _is_moderate_outlier(self, evidence: Evidence) -> bool:
        """Return whether a step is one, and comes after an ordinary step."""
        if self._jump is not None or self._skips.in_a_row:
            return False
        is_outlier = evidence.loss > self._recent.loss_limit()
        return is_outlier and self._recent.is_moderate(evidence.loss, evidence.norm)

    def _snapshot_to_compare(self, evidence: Evidence) -> SavedStep | None:
        """Return the snapshot whose `gain` helps to explain a high loss, if there is one."""
        if self._jump is not None:
            return self._jump.saved
        if self._skips.in_a_row or evidence.loss <= self._recent.loss_limit():
            return None
        saved = self._history.before(self._watcher.steps.step.number)
        # One that has learnt little does better on any new data.
        return saved if saved is not None and self._recent.is_near(saved.recent) else None

    def _share(self, own: Evidence) -> Evidence:
        if self._rank_vote is None:
            return own
        if (shared := self._rank_vote.maximum(own)) is not None:
            return Evidence(*shared)
        # Replicas would drift apart if one rank restored a snapshot or skipped an outlier alone.
        return Evidence(is_nonfinite=own.is_nonfinite)

    def _judge(self, step: Step, evidence: Evidence) -> None:
        """Set `_fault` if the step must be skipped."""
        self._recent.remember_start(evidence.first_loss, evidence.first_norm)
        if self._trial.saved is not None:
            self._fault = "a snapshot was tried"
        else:
            self._fault = _NONFINITE if evidence.is_nonfinite else None
            self._update_history(step.number, evidence)
        if -evidence.minus_factor < self._rate.value:
            self._rate.set(-evidence.minus_factor, self._collector.state.optimizers)
            self._log.inherit(step.number, self._rate.value)
        if evidence.alarm != MISSING:
            kind = OF_DYNAMICS[int(evidence.alarm)]
            self._fault = f"{kind}, from step {int(-evidence.minus_first_sign)}"
        elif self._fault is None and (outlier := self._describe_outlier(evidence)):
            self._judge_outlier(step.number, evidence, outlier)
        if self._fault is None and not self._history.saved and self._is_snapshot_due(math.inf):
            # Before the update, since the very first one may do the damage.
            recent = copy.deepcopy(self._recent)
            recent.add(evidence.loss, evidence.norm)
            self._take_snapshot_before_update(step.number, recent, evidence)

    def _update_history(self, step: int, evidence: Evidence) -> None:
        history = self._history
        if evidence.was_replaced or not evidence.minus_capacity:
            self._skips.forget_trials()
            history.clear()
        if not evidence.minus_capacity:
            history.close()
        elif evidence.has_bad_snapshot and history.saved:
            history.drop(history.saved[-1])
        if evidence.was_replaced:
            self._renew_range(step)
            if step - self._replaced_at >= evidence.interval:  # some loops load at every step
                self._updates_since_snapshot = math.inf
            self._replaced_at = step
        if self._jump is not None and self._jump.saved not in history.saved:
            self._jump = None

    def _describe_outlier(self, evidence: Evidence) -> str | None:
        if evidence.has_other_goal:
            return None
        strictness = 2 if self._skips.in_a_row else 1  # a bad stretch has milder batches too
        if evidence.loss > self._recent.loss_limit(strictness):
            divisor = self._collector.divisor
            usual = self._recent.level * divisor
            return f"the loss was {evidence.loss * divisor:.3g} (usually {usual:.3g})"
        if evidence.norm > (limit := self._recent.norm_limit(strictness)):
            return f"the gradient norm was {evidence.norm:.3g} (limit {limit:.3g})"
        return None

    def _judge_outlier(self, step: int, evidence: Evidence, outlier: str) -> None:
        """Skip an outlier, unless it may belong to the data."""
        is_mild = self._recent.is_mild(evidence.loss, evidence.norm)
        if evidence.has_new_loss and evidence.loss > self._recent.loss_limit():
            self._log.leave_alone(step)
            self._renew_range(step)
        elif self._jump is not None:
            self._fault = None if self._jump.is_bearable(evidence) else outlier
        elif self._may_train_on(step, evidence):
            if step >= self._next_jump_snapshot:  # or frequent outliers would cost too much time
                self._next_jump_snapshot = step + evidence.interval
                self._take_snapshot_before_update(step, self._recent, evidence)
            is_repeat = self._earlier_jumps.may_be_source(step, evidence.loss)
            self._jump = Jump(step, self._history.saved[-1], self._recent, is_repeat)
        elif (count := self._skips.count_beyond_limit(step)) is not None:
            self._log.accept(step, outlier, count)
            self._renew_range(step)
        elif is_mild and (count := self._skips.count_recurring(step)) is not None:
            self._log.accept(step, outlier, count)
            self._recent.widen(evidence.loss)
        else:
            self._fault = outlier
            self._skips.add_outlier(step, is_mild)

    def _may_train_on(self, step: int, evidence: Evidence) -> bool:
        """Return whether an outlier's update could be undone, and nothing points to a fault."""
        # Gradients also grow when a harder task begins, but its loss seldom passes the first one.
        is_rising = step - self._rose_at <= _RISING_STEPS
        is_suspect = (
            self._skips.is_in_stretch(step)
            or self._rewinds.follows_rewind(step)
            or (is_rising and evidence.loss > self._recent.first_loss)
        )
        if is_suspect or not self._history.saved:
            return False
        if self._earlier_jumps.may_be_source(step, evidence.loss):
            # The model forgets one source on the others, so the gradient may point back.
            return self._recent.is_moderate(evidence.loss, evidence.norm)
        is_wary = self._earlier_jumps.follows_undo(step)
        return not is_wary and may_be_new_data(evidence, self._recent)

    def _follow_jump(self, step: int, jump: Jump, evidence: Evidence) -> None:
        jump.add(evidence)
        is_last = step - jump.step >= self._options.max_skips
        if jump.was_harmless():
            self._jump = None
        elif not jump.wants_trial(is_last):
            if is_last:
                self._leave_alone(step, jump)
        elif jump.is_repeat and jump.was_learnable():
            self._leave_alone(step, jump)
        else:
            self._log.trial(step + 1, jump.saved.step)
            self._trial.begin(jump.saved)

    def _leave_alone(self, step: int, jump: Jump) -> None:
        """Take a jump for a change of the data, or for one of several sources."""
        self._earlier_jumps.add(step, jump, was_undone=False)
        self._log.leave_alone(step)
        self._rewinds.blame_data(jump.step, step)
        self._renew_range(step)
        for one in jump.steps[len(jump.steps) // 2 :]:
            self._recent.add(one.loss, one.norm)

    def _after_skip_in_jump(self, step: int, jump: Jump, evidence: Evidence, fault: str) -> None:
        reason = jump.reason_to_undo(evidence, was_trial=self._trial.saved is not None)
        self._trial.end()
        if reason is None:
            self._log.skip(step, fault)
        else:
            self._undo(step, jump, reason)

    def _undo(self, step: int, jump: Jump, reason: str) -> None:
        self._earlier_jumps.add(step, jump, was_undone=True)
        self._rewinds.blame_data(jump.step, step)
        run_to_completion(self._restore, jump.saved)
        self._log.undo(step, f"the loss jumped at step {jump.step}, and {reason}", jump.saved.step)

    def _after_skip(self, step: int, evidence: Evidence, fault: str) -> None:
        self._next_scale = self._copy_loss_scale()  # or each bad batch would halve it
        skips = self._skips
        if self._trial.saved is not None:
            self._update_history(step, evidence)
        first_skip = step - len(skips.in_a_row)
        was_rising = first_skip - self._rose_at <= _RISING_STEPS
        if evidence.alarm != MISSING:
            saved = self._rewinds.snapshot_before(int(-evidence.minus_first_sign))
            self._rewind(step, fault, saved, is_unstable=True)
        elif evidence.has_nan_weights:
            reason = "the weights held NaN"
            if (saved := self._history.before(first_skip)) is None:
                raise FaultError(f"Recovery cannot go on: {reason}, and there is no snapshot.")
            self._rewind(step, reason, saved, was_rising)
        elif self._jump is not None:
            self._after_skip_in_jump(step, self._jump, evidence, fault)
        elif skips.has_passed_trial is not None:
            reason = f"the weights were damaged by step {first_skip}, as a snapshot did far better"
            self._rewind(step, reason, skips.has_passed_trial, was_rising)
        elif evidence.is_nonfinite and len(skips.in_a_row) >= self._options.max_skips:
            self._trial.end()
            raise FaultError(
                f"{counted(len(skips.in_a_row), 'step')} in a row were skipped, and this one has "
                "NaN or Inf too. The weights are those from before them. See max_skips in "
                "vitals.Recovery.",
                self._log.latest,
            )
        else:
            self._log.skip(step, fault)
            is_suspect = was_rising or self._rewinds.follows_rewind(step)
            skips.add(step, evidence, self._recent, is_suspect)

    def _rewind(self, step: int, reason: str, saved: SavedStep | None, is_unstable: bool) -> None:
        options = self._options
        lowers = (is_unstable or self._rewinds.follows_rewind(step)) and options.rate_factor < 1
        self._skips.clear()
        self._jump = None
        if saved is None and not lowers:
            return
        number = self._rewinds.count_attempt(step, reason, lowers)
        if saved is not None:
            run_to_completion(self._restore, saved)
        if lowers:
            self._recent.distrust_start()
            self._rate.set(self._rate.value * options.rate_factor, self._collector.state.optimizers)
        factor = self._rate.value if lowers else None
        attempt = f"attempt {number} of {options.max_attempts}"
        self._log.rewind(step, reason, None if saved is None else saved.step, factor, attempt)

    def _restore(self, saved: SavedStep) -> None:
        self._jump = None
        saved.snapshot.restore()
        self._collector.edits.accept()
        while self._history.saved[-1] is not saved:
            self._history.drop(self._history.saved[-1])
        if saved.step >= self._recent.began_at:
            self._recent = copy.deepcopy(saved.recent)
        else:  # the loss or the data has changed since, and is not rewound
            self._recent = self._recent.renewed(self._watcher.steps.step.number)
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
            state = self._collector.state
            self._history.take(state, step, recent, scale, capacity, int(evidence.interval))

    def _take_snapshot_before_update(
        self, step: int, recent: RecentRange, evidence: Evidence
    ) -> None:
        self._take_snapshot(step, recent, evidence)
        for saved in self._history.saved:
            saved.snapshot.finish()

    def _renew_range(self, step: int) -> None:
        self._jump = None
        self._recent = self._recent.renewed(step)
        self._skips.clear()

    def _loss_scale(self) -> Tensor | None:
        scaler = self._watcher.loss.scaler
        return None if scaler is None else torch_internals.loss_scale(scaler)

    def _copy_loss_scale(self) -> Tensor | None:
        with torch_internals.unobserved():
            return None if (scale := self._loss_scale()) is None else scale.clone()
