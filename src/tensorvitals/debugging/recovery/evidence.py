"""Gathers what this rank knows about a step before its update."""

import math
from typing import Any, NamedTuple

from torch import nn

from tensorvitals.capture.backends import Number
from tensorvitals.capture.hooks.optimizer import OptimizerHook
from tensorvitals.capture.listener import StepListener
from tensorvitals.capture.model_index import Layer
from tensorvitals.capture.step import Step
from tensorvitals.capture.step_cost import count_tokens
from tensorvitals.capture.watcher import Watcher
from tensorvitals.core.module_names import is_within
from tensorvitals.core.records import NAN
from tensorvitals.debugging.recovery.edits import WeightEdits
from tensorvitals.debugging.recovery.outliers import MISSING, RecentRange
from tensorvitals.debugging.recovery.snapshot import Snapshot, TrainingState, with_inner
from tensorvitals.pipeline.dispatcher import RecordDispatcher
from tensorvitals.stats.measure import measure_all

_RESTART_FACTOR = 3  # by which a warm restart raises the rate, at least
_MAX_LOSS_FORMS = 8  # with more, the loss's graph depends on the data


class Evidence(NamedTuple):
    """What a rank knows before an update. Ranks share the maximum, so minima are negated."""

    loss: float = MISSING
    norm: float = MISSING
    is_nonfinite: float = False
    has_nan_weights: float = False
    has_other_goal: float = False  # the loss does not measure progress, as in RL or a GAN
    was_replaced: float = False  # the user has loaded a state, or changed what is trained
    is_warm_restart: float = False
    has_new_loss: float = False  # the script computes it in a way that it has not before
    has_higher_weight: float = False  # of a term in the loss
    most_gain: float = MISSING  # see `gain`
    minus_least_gain: float = MISSING
    alarm: float = MISSING  # the index of its kind in `OF_DYNAMICS`
    minus_first_sign: float = MISSING  # the step at which that fault began
    has_bad_snapshot: float = False
    interval: float = 0
    minus_capacity: float = 0
    minus_factor: float = -1
    first_loss: float = 0  # of the run, if it was resumed
    first_norm: float = 0

    @property
    def gain(self) -> float:
        """By how much a snapshot would lower the loss, going by the gradients, or `MISSING`."""
        is_known = self.most_gain != MISSING
        return (self.most_gain - self.minus_least_gain) / 2 if is_known else MISSING


class EvidenceCollector(StepListener):
    """Follows a step up to its first update.

    Attributes:
        state: The tensors that are being trained.
        edits: The script's own writes to them.
        tokens: The samples or tokens of the open step.
        divisor: By which the sum of a step's losses is divided for `Evidence.loss`.
    """

    def __init__(self, watcher: Watcher, dispatcher: RecordDispatcher) -> None:
        self.state = TrainingState([], watcher.config.model_index.buffers, [])
        self.edits = WeightEdits()
        self.tokens = 0
        self.divisor = 1.0
        self._most_backwards = 1  # in any step
        self._divides_losses = False  # the loop, by the number of micro-batches
        self._watcher = watcher
        self._dispatcher = dispatcher
        self._trained_ids: set[int] = set()
        self._was_replaced = False
        self._has_several_losses = False
        self._last_rate = math.inf
        self._highest_rate = 0.0
        self._losses: list[Number] = []
        self._loss_forms: set[int] = set()  # the numbers of nodes in the losses' graphs
        self._has_new_loss = False
        self._is_collected = False

    def on_state_loaded(self, step: Step) -> None:
        loads = self._watcher.loads
        refs = self._watcher.config.model_index.parameters
        pairs = zip(refs.refs, refs.tensors(), strict=True)
        trained = [ref.name for ref, weight in pairs if id(weight) in self._trained_ids]
        # A load into a target network, or of an average and back, replaces nothing that is trained.
        has_weights = any(is_within(name, where) for where, _ in loads.modules for name in trained)
        self._was_replaced |= (has_weights and not loads.is_swap) or loads.has_loaded_optimizer

    def on_step_begin(self, step: Step) -> None:
        self.tokens = 0
        self._losses = []
        self._has_new_loss = False
        self._is_collected = False

    def on_forward_begin(self, step: Step, layer: Layer, inputs: Any) -> None:
        self.tokens += count_tokens(inputs)

    def on_backward_begin(self, step: Step, roots: Any, loss_nodes: list[Any]) -> None:
        if self._is_collected:
            self._has_several_losses |= len(self._watcher.steps.optimizers) > 1
        elif step.loss is not None:
            self._losses.append(step.loss)
            if len(loss_nodes) not in self._loss_forms and len(self._loss_forms) < _MAX_LOSS_FORMS:
                self._loss_forms.add(len(loss_nodes))
                self._has_new_loss = True

    def on_update_end(self, step: Step, optimizer: OptimizerHook) -> None:
        self.edits.accept()

    def collect(self, optimizer: OptimizerHook, recent: RecentRange) -> Evidence:
        """Return what the step itself shows. Call it once a step."""
        self._is_collected = True
        self.edits.check(self._dispatcher.step)
        self._find_trained()
        was_replaced = self._was_replaced
        self._was_replaced = False
        # The sum is the same for a short last group of micro-batches that the loop weights more.
        total = sum(map(float, self._losses))
        if len(self._losses) > self._most_backwards:
            self._follow_accumulation(total, recent)
        loss = total / self.divisor
        norm = self._gradient_norm(optimizer, recent)
        weights = self._watcher.loss.weights
        is_reweighted = weights.is_switched_on or (
            weights.has_risen and recent.is_moderate(loss, norm)
        )
        progress = self._dispatcher.progress
        has_new_targets = progress.follows_copy(self._dispatcher.step)
        return Evidence(
            loss=loss if self._losses and math.isfinite(loss) else MISSING,
            norm=norm,
            has_nan_weights=self._watcher.detector.step_has_nonfinite and self._has_nan_weights(),
            has_other_goal=self._has_several_losses
            or not progress.is_supervised
            or has_new_targets,
            was_replaced=was_replaced,
            is_warm_restart=self._follow_rate(optimizer),
            has_new_loss=self._has_new_loss or is_reweighted,
            has_higher_weight=weights.has_risen,
        )

    def add_gain(self, evidence: Evidence, snapshot: Snapshot) -> Evidence:
        batch = self._watcher.gradients.latest()
        now = measure_all(tuple(weight.grad for weight in self.state.weights))
        if batch is None or batch.flags or not now.squares:
            return evidence
        # The gradients may since have been clipped, or still carry a loss scale.
        gain = snapshot.gain() * math.sqrt(batch.squares / now.squares) / self.divisor
        is_finite = math.isfinite(gain)
        return evidence._replace(most_gain=gain, minus_least_gain=-gain) if is_finite else evidence

    def _follow_accumulation(self, total: float, recent: RecentRange) -> None:
        """Keep the loss on one scale when a step has more micro-batches than any before it."""
        growth = len(self._losses) / self._most_backwards
        self._most_backwards = len(self._losses)
        if growth >= 2 and 0 < recent.mean < math.inf:  # a smaller one is lost in the noise
            self._divides_losses = 0 < total / self.divisor < recent.mean * growth ** (1 / 3)
        if not self._divides_losses:
            self.divisor *= growth

    def _find_trained(self) -> None:
        """Keep `state` current. A weight that is frozen later, or in turns, stays in it."""
        hooks = self._watcher.steps.optimizers
        known = self._trained_ids
        weights = {
            id(weight): weight
            for hook in hooks
            for weight in hook.held()
            if (weight.requires_grad or id(weight) in known) and not nn.parameter.is_lazy(weight)
        }
        optimizers = [hook.optimizer for hook in hooks]
        if weights.keys() != known or any(o not in self.state.optimizers for o in optimizers):
            self._was_replaced |= bool(known)
            self._trained_ids = set(weights)
            holders = [holder for optimizer in optimizers for holder in with_inner(optimizer)]
            self.state = TrainingState(list(weights.values()), self.state.buffers, holders)
            self.edits.follow(self.state.weights)

    def _follow_rate(self, optimizer: OptimizerHook) -> bool:
        """Return whether the rate has just jumped back up to a value that it had before."""
        rate = optimizer.optimizer.param_groups[0].get("lr")
        if not isinstance(rate, int | float):  # reading a tensor would wait for the device
            return False
        is_restart = _RESTART_FACTOR * self._last_rate < rate <= 1.05 * self._highest_rate
        self._last_rate = rate
        self._highest_rate = max(self._highest_rate, rate)
        return is_restart

    def _gradient_norm(self, optimizer: OptimizerHook, recent: RecentRange) -> float:
        batch = self._watcher.gradients.latest()
        if batch is None or batch.flags:
            return MISSING
        norm = math.sqrt(batch.squares)
        if norm > recent.norm_limit(2):  # it does no harm if the loop has since clipped it
            gradients = tuple(weight.grad for weight in self.state.weights)
            now = measure_all(gradients, float(optimizer.gradient_scale()) or 1.0)
            return min(norm, math.sqrt(now.squares))
        return norm

    def _has_nan_weights(self) -> bool:
        return bool(measure_all(tuple(self.state.weights)).flags & NAN)
