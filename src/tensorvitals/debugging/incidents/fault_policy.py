"""Carries out `on_fault`. No other code changes or ends a training."""

from torch import Tensor, nn
from torch.optim import Optimizer

from tensorvitals import torch_internals
from tensorvitals.capture.guard import runs_user_code
from tensorvitals.capture.model_index import ModelIndex
from tensorvitals.core.errors import FaultError, UsageError
from tensorvitals.core.findings import Finding
from tensorvitals.core.utils.console import info
from tensorvitals.debugging.incidents.options import ACTIONS, Action
from tensorvitals.debugging.incidents.rank_vote import RankVote
from tensorvitals.debugging.tracing.step_buffer import StepSnapshotBuffer

MAX_SKIPS_IN_A_ROW = 10


class FaultPolicy:
    def __init__(
        self,
        actions: dict[str, Action],
        model_index: ModelIndex,
        step_buffer: StepSnapshotBuffer,
        agreement: RankVote | None = None,
    ) -> None:
        self.is_cause = False  # whether NaN began on this rank, in this step
        self._agreement = agreement
        self.is_skipping = False  # this step
        self._actions = actions
        self._step_buffer = step_buffer
        self._buffers = model_index.buffers
        self._buffers_at_start: list[Tensor | None] = []
        self._alarms: list[Finding] = []
        self._latest: Finding | None = None
        self._verdicts: dict[str, str] = {}  # by kind; a callback is not asked again for a repeat
        self._step = 0  # in which the alarms came
        self._skips_in_a_row = 0
        self._withheld: list[tuple[Tensor, Tensor]] = []

    def step_begins(self) -> None:
        if self._actions:
            with torch_internals.unobserved():
                self._buffers_at_start = [_copy(buffer) for buffer in self._buffers.tensors()]

    def saw_alarm(self, finding: Finding, step: int) -> None:
        if finding.kind in self._actions:
            self._alarms.append(finding)
            self._step = step

    def act(self, is_harmed: bool, is_spoiled: bool, can_skip: bool) -> bool:
        """Raise, or begin to skip the step. Return whether buffers and state were put back.

        `is_harmed`: NaN or Inf did harm in this step. `is_spoiled`: the update would be of it.
        """
        verdicts = {"raise"}  # should the user's function raise, the other ranks stop too
        try:
            verdicts = self._own_verdicts(is_spoiled)
        finally:
            cause = self._consult(verdicts)
        skips = can_skip and (self.is_skipping or "skip" in verdicts)
        # At each optimizer, since a later forward of the step can spoil the buffers again.
        if restores := skips or (is_harmed and self._on_harm() in ("raise", "skip")):
            self._restore_state()
        if "raise" in verdicts:
            message = cause or str(self._latest or "NaN or Inf, as reported before.")
            raise FaultError(message, self._latest)
        if skips and not self.is_skipping:
            self._skip()
        return restores

    def update_ends(self) -> None:
        """Raise for what the update did. Ranks do that at the next, where they confer anyway."""
        if self._agreement is None or not self._agreement.is_active:
            self.act(is_harmed=False, is_spoiled=False, can_skip=False)

    def withhold_gradients(self, optimizer: Optimizer) -> None:
        """torch's optimizers leave alone a weight that has no gradient, and its state too."""
        for group in optimizer.param_groups:
            for weight in group["params"]:
                if weight.grad is not None:
                    self._withheld.append((weight, weight.grad))
                    weight.grad = None

    def return_gradients(self) -> None:
        """As zeros, for code that reads them after the step, or that adds the next to them."""
        with torch_internals.unobserved():
            for weight, gradient in self._withheld:
                torch_internals.local_shard(gradient).zero_()
                weight.grad = gradient
        self._withheld.clear()

    def step_ends(self) -> None:
        self._skips_in_a_row = self._skips_in_a_row if self.is_skipping else 0
        self.is_skipping = False
        self.is_cause = False

    def close(self) -> None:
        if self._agreement is not None:
            self._agreement.close()
        while self._alarms:
            self._ask(self._alarms.pop(0))

    def _consult(self, verdicts: set[str]) -> str | None:
        """Add the other ranks' verdict. Return what to say if it is they who met the fault."""
        if self._agreement is None or not self._agreement.is_active:
            return None
        own = next((verdict for verdict in ("raise", "skip") if verdict in verdicts), "warn")
        agreed, cause = self._agreement.vote(own, self.is_cause)
        verdicts.add(agreed)
        if cause is not None and not self.is_cause:
            return f"NaN or Inf began on rank {cause}, whose own error says where."
        return None if agreed == own else "Another rank met a fault. Its own error says which."

    def _on_harm(self) -> str | None:
        action = self._actions.get("nonfinite")
        return action if isinstance(action, str) else self._verdicts.get("nonfinite")

    def _own_verdicts(self, is_spoiled: bool) -> set[str]:
        verdicts = set()
        while self._alarms:
            finding = self._latest = self._alarms.pop(0)
            self._verdicts[finding.kind] = verdict = self._ask(finding)
            if verdict == "skip" and finding.kind != "nonfinite" and finding.step < self._step:
                info(f"Step {finding.step} was judged after its update, too late to be skipped.")
                continue
            # A NaN that did no harm is no reason to stop; one that the optimizer made still is.
            if finding.kind != "nonfinite" or (finding.severity, verdict) == ("error", "raise"):
                verdicts.add(verdict)
        if is_spoiled:
            verdicts.add(self._on_harm() or "warn")
        return verdicts

    def _restore_state(self) -> None:
        with torch_internals.unobserved():
            for place, kept in zip(self._buffers.places, self._buffers_at_start, strict=False):
                buffer = place.table.get(place.key)
                if kept is None:
                    continue
                if buffer is not None and buffer.shape == kept.shape and buffer.grad_fn is None:
                    buffer.data.copy_(kept)
                else:
                    place.table[place.key] = kept.clone()
            self._step_buffer.restore_nonfinite_attributes()

    @runs_user_code
    def _ask(self, finding: Finding) -> str:
        action = self._actions[finding.kind]
        verdict = action if isinstance(action, str) else action(finding)
        if isinstance(verdict, str) and verdict not in ACTIONS:
            raise UsageError(f"The on_fault function returned {verdict!r}, not one of {ACTIONS}.")
        return verdict if isinstance(verdict, str) else "warn"

    def _skip(self) -> None:
        if self._skips_in_a_row >= MAX_SKIPS_IN_A_ROW:
            raise FaultError(
                f"{MAX_SKIPS_IN_A_ROW} steps in a row were skipped, and this one is faulty too. "
                f"The weights are those from before them.\n{self._latest or ''}",
                self._latest,
            )
        if not self._skips_in_a_row:
            info("This step is skipped: weights, buffers and optimizer state stay as they were.")
        self._skips_in_a_row += 1
        self.is_skipping = True


def _copy(buffer: Tensor | None) -> Tensor | None:
    return None if buffer is None or nn.parameter.is_lazy(buffer) else buffer.detach().clone()
