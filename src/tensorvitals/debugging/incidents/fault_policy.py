"""Carries out `on_fault`. Only this and `debugging/recovery` change or end a training."""

from typing import Protocol

from torch import Tensor, nn
from torch.optim import Optimizer

from tensorvitals import torch_internals
from tensorvitals.capture.guard import runs_user_code
from tensorvitals.capture.hooks.optimizer import OptimizerHook
from tensorvitals.capture.listener import StepListener
from tensorvitals.capture.step import Step
from tensorvitals.capture.watcher import Watcher
from tensorvitals.core.errors import FaultError, UsageError
from tensorvitals.core.findings import Finding
from tensorvitals.core.records import SKIPPED
from tensorvitals.core.utils.console import info
from tensorvitals.core.utils.formatting import StepRanges
from tensorvitals.debugging.incidents.options import ACTIONS, Action
from tensorvitals.debugging.incidents.rank_vote import RankVote
from tensorvitals.debugging.tracing.module_state import PackedTensors, TensorPacker, can_pack
from tensorvitals.debugging.tracing.step_buffer import StepSnapshotBuffer

MAX_SKIPS_IN_A_ROW = 10


class Recoverer(Protocol):
    """Chooses the steps to skip under `on_fault="recover"`, together with the other ranks."""

    def must_skip(self, step: Step, optimizer: OptimizerHook, is_nonfinite: bool) -> bool: ...


class FaultPolicy(StepListener):
    """Decides, before and after each update, whether to continue, skip the step or raise."""

    def __init__(
        self,
        watcher: Watcher,
        actions: dict[str, Action],
        step_buffer: StepSnapshotBuffer,
        rank_vote: RankVote | None,
        recoverer: Recoverer | None,
    ) -> None:
        self.is_cause = False  # whether NaN originated on this rank, in this step
        self._watcher = watcher
        self._rank_vote = rank_vote
        self._recoverer = recoverer
        self._actions = actions
        self._step_buffer = step_buffer
        self._buffers = watcher.config.model_index.buffers
        # With `defer=True` a step's NaN is not known until the next step.
        self._knows_nonfinite = watcher.checks_every_step and not watcher.config.settings.defer
        self._packer = TensorPacker()
        # The buffers as the step began, by name: those that could be packed, and the others.
        self._buffers_at_start: tuple[PackedTensors, dict[str, Tensor]] = PackedTensors([], []), {}
        self._alarms: list[Finding] = []
        self._latest: Finding | None = None
        self._decisions: dict[str, str] = {}  # by kind; a callback is not asked again for a repeat
        self._step = 0  # the step in which the alarms arrived
        self._skips_in_a_row = 0
        self._skipped = StepRanges()
        self._withheld: list[tuple[Tensor, Tensor]] = []

    def on_step_begin(self, step: Step) -> None:
        if not self._actions:
            return
        step.may_be_stopped = True
        packable = {}
        others = {}
        with torch_internals.unobserved():
            for ref, buffer in zip(self._buffers.refs, self._buffers.tensors(), strict=True):
                if buffer is None or nn.parameter.is_lazy(buffer):
                    continue
                if can_pack(buffer):
                    packable[ref.name] = buffer
                else:
                    others[ref.name] = buffer.detach().clone()
            self._buffers_at_start = self._packer.pack(packable), others

    def saw_alarm(self, finding: Finding, step: int) -> None:
        if finding.kind in self._actions and self._recoverer is None:
            self._alarms.append(finding)
            self._step = step

    def on_gradients_checked(self, step: Step, optimizer: OptimizerHook | None) -> None:
        if not self._actions:
            return
        watcher = self._watcher
        run_guarded = watcher.recorder.run_guarded
        step_has_nonfinite = self._knows_nonfinite and watcher.detector.step_has_nonfinite
        # The loop may have dropped the bad batch itself, which leaves the update usable.
        update_is_nonfinite = step_has_nonfinite and (
            watcher.detector.last_forward_was_nonfinite
            or not run_guarded(watcher.gradients.are_finite)
        )
        if self._recoverer is not None and optimizer is not None:
            step.is_skipped |= self._recoverer.must_skip(step, optimizer, update_is_nonfinite)
            if has_restored := step.is_skipped or step_has_nonfinite:
                self._restore_state()
        else:
            can_skip = optimizer is not None
            has_restored = self._apply(step, step_has_nonfinite, update_is_nonfinite, can_skip)
        if has_restored:
            run_guarded(watcher.parameters.reset_buffer_baseline)
        if step.is_skipped and optimizer is not None:
            self._withhold_gradients(optimizer.optimizer)

    def on_update_checked(self, step: Step) -> None:
        if step.is_skipped:
            self._restore_gradients()
            self._watcher.recorder.sink.add_metric(step.number, SKIPPED, 1.0)
        if self._recoverer is not None:
            return
        # Raise for what the update did. Several ranks do that at their next vote instead.
        if self._actions and (self._rank_vote is None or not self._rank_vote.is_active):
            self._apply(step, step_has_nonfinite=False, update_is_nonfinite=False, can_skip=False)

    def on_step_end(self, step: Step) -> None:
        if not step.is_skipped:
            self._skips_in_a_row = 0
        self.is_cause = False

    def after_close(self) -> None:
        """Pass the last alarms to the user's callbacks. There is nothing left to skip or stop."""
        if self._rank_vote is not None:
            self._rank_vote.close()
        if self._skipped.count > 1:
            info(f"on_fault skipped {self._skipped}.")
            self._skipped = StepRanges()
        while self._alarms:
            self._ask(self._alarms.pop(0))

    def _apply(
        self, step: Step, step_has_nonfinite: bool, update_is_nonfinite: bool, can_skip: bool
    ) -> bool:
        """Raise, or mark the step as skipped. Return whether buffers and state were restored."""
        decisions = {"raise"}  # if the user's callback raises, the other ranks stop too
        try:
            decisions = self._local_decisions(update_is_nonfinite)
        finally:
            cause = self._vote(decisions)
        skips = can_skip and (step.is_skipped or "skip" in decisions)
        # At each optimizer, since a later forward of the step can put NaN in the buffers again.
        restores = skips or (step_has_nonfinite and self._nonfinite_action() in ("raise", "skip"))
        if restores:
            self._restore_state()
        if "raise" in decisions:
            message = cause or str(self._latest or "NaN or Inf, as reported before.")
            raise FaultError(message, self._latest)
        if skips and not step.is_skipped:
            self._count_skip(step.number)
            step.is_skipped = True
        return restores

    def _withhold_gradients(self, optimizer: Optimizer) -> None:
        """Remove the gradients: torch's optimizers then leave the weights and their state alone."""
        for group in optimizer.param_groups:
            for weight in group["params"]:
                if weight.grad is not None:
                    self._withheld.append((weight, weight.grad))
                    weight.grad = None

    def _restore_gradients(self) -> None:
        """Put them back as zeros, for code that reads them or accumulates into them."""
        with torch_internals.unobserved():
            for weight, gradient in self._withheld:
                torch_internals.local_shard(gradient).zero_()
                weight.grad = gradient
        self._withheld.clear()

    def _vote(self, decisions: set[str]) -> str | None:
        """Add the ranks' joint decision. Return the error message if another rank had the fault."""
        if self._rank_vote is None or not self._rank_vote.is_active or self._recoverer is not None:
            return None
        own = next((decision for decision in ("raise", "skip") if decision in decisions), "warn")
        agreed, cause = self._rank_vote.vote(own, self.is_cause)
        decisions.add(agreed)
        if cause is not None and not self.is_cause:
            return f"NaN or Inf began on rank {cause}, whose own error says where."
        return None if agreed == own else "Another rank met a fault. Its own error says which."

    def _nonfinite_action(self) -> str | None:
        action = self._actions.get("nonfinite")
        return action if isinstance(action, str) else self._decisions.get("nonfinite")

    def _local_decisions(self, update_is_nonfinite: bool) -> set[str]:
        decisions = set()
        while self._alarms:
            finding = self._alarms.pop(0)
            self._latest = finding
            decision = self._ask(finding)
            self._decisions[finding.kind] = decision
            if decision == "skip" and finding.kind != "nonfinite" and finding.step < self._step:
                info(f"Step {finding.step} was judged after its update, too late to be skipped.")
                continue
            # A harmless NaN is no reason to stop, but one that the optimizer produced is.
            if finding.kind != "nonfinite" or (finding.severity, decision) == ("error", "raise"):
                decisions.add(decision)
        if update_is_nonfinite:
            decisions.add(self._nonfinite_action() or "warn")
        return decisions

    def _restore_state(self) -> None:
        packed, others = self._buffers_at_start
        with torch_internals.unobserved():
            at_start = packed.unpack() | others
            for ref in self._buffers.refs:
                buffer = ref.table.get(ref.key)
                if (kept := at_start.get(ref.name)) is None:
                    continue
                if buffer is not None and buffer.shape == kept.shape and buffer.grad_fn is None:
                    buffer.data.copy_(kept)
                else:
                    ref.table[ref.key] = kept.clone()
            self._step_buffer.restore_nonfinite_attributes()

    @runs_user_code
    def _ask(self, finding: Finding) -> str:
        action = self._actions[finding.kind]
        decision = action if isinstance(action, str) else action(finding)
        if isinstance(decision, str) and decision not in ACTIONS:
            raise UsageError(f"The on_fault function returned {decision!r}, not one of {ACTIONS}.")
        return decision if isinstance(decision, str) else "warn"

    def _count_skip(self, step: int) -> None:
        if self._skips_in_a_row >= MAX_SKIPS_IN_A_ROW:
            raise FaultError(
                f"{MAX_SKIPS_IN_A_ROW} steps in a row were skipped, and this one is faulty too. "
                f"The weights are those from before them.\n{self._latest or ''}",
                self._latest,
            )
        if not self._skipped.count:
            info(
                "This step is skipped: weights, buffers and optimizer state stay as they were. "
                "Later skips are listed when the run closes."
            )
        self._skipped.add(step)
        self._skips_in_a_row += 1
