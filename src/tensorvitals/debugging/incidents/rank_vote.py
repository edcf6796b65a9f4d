"""Makes all ranks raise or skip together, by one small all-reduce per step on a private group."""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from tensorvitals import torch_internals
from tensorvitals.core import interrupts
from tensorvitals.core.utils.console import warn
from tensorvitals.distributed.rendezvous import shared_store
from tensorvitals.pipeline.dispatcher import RecordDispatcher
from tensorvitals.torch_internals.distributed import private_group

# By the first update the ranks have exchanged gradients, so all have registered long before.
MEETING_SECONDS = 5.0
VOTE_SECONDS = 120.0  # a rank may be replaying the step
_BY_SEVERITY = ("warn", "skip", "raise")

_votes_created: Counter[str] = Counter()
# A forked child must never drop the last reference: the group would wait for threads it lacks.
_groups: dict[str, Any] = {}


class _NoAgreementError(RuntimeError):
    """The ranks cannot vote together. The message says why."""


class RankVote:
    """Agrees with the other ranks on the action to take at each step.

    If a rank is missing, dies or falls out of step, each of the others continues to decide alone.
    """

    def __init__(
        self, dispatcher: RecordDispatcher, has_own_steps: Callable[[], bool], topic: str
    ) -> None:
        """Only ranks that give the same `topic` meet, since their ballots must be alike."""
        self.is_active = True
        self._has_own_steps = has_own_steps
        self._dispatcher = dispatcher
        self._rank = dispatcher.rank
        self._size = dispatcher.writer.world_size
        job = f"tensorvitals/{topic}/{dispatcher.writer.job}"
        _votes_created[job] += 1
        self._key = f"{job}/{_votes_created[job]}"
        self._store: Any = None
        with interrupts.suppress(RuntimeError):
            self._register()

    def vote(self, verdict: str, is_cause: bool) -> tuple[str, int | None]:
        """Return the most severe verdict of any rank, and the fault's rank of origin if known."""
        shared = self.maximum([_BY_SEVERITY.index(verdict), self._rank if is_cause else -1])
        if shared is None:
            return verdict, None
        severity, cause = map(int, shared)
        return _BY_SEVERITY[severity], None if cause < 0 else cause

    def maximum(self, values: Sequence[float]) -> list[float] | None:
        """Return each value's maximum over the ranks, or None if they cannot vote together."""
        if not self.is_active or self._has_own_steps():  # one without batches would never vote
            self.close()
            return None
        try:
            if self._key not in _groups:
                _groups[self._key] = self._create_group()
            step = self._dispatcher.step
            with torch_internals.unobserved():
                ballot = torch.tensor([*values, step, -step], dtype=torch.float64, device="cpu")
                options = dist.AllreduceOptions()
                options.reduceOp = dist.ReduceOp.MAX  # type: ignore[assignment]
                _groups[self._key].allreduce([ballot], options).wait()
                *shared, latest, earliest = ballot.tolist()
            if latest != -earliest:
                raise _NoAgreementError(f"they are at steps from {-earliest:.0f} to {latest:.0f}")
        except RuntimeError as error:
            self.close()
            interrupts.reraise_interrupt(error)
            reason = (
                error
                if isinstance(error, _NoAgreementError)
                else "one has left, or does not answer"
            )
            warn(
                f"the ranks cannot agree on on_fault ({reason}). From "
                f"step {self._dispatcher.step}, rank {self._rank} acts on what it sees itself."
            )
            return None
        return shared

    def close(self) -> None:
        """Drop the group. That closes its sockets, and unblocks ranks that wait for this one."""
        self.is_active = False
        self._store = None
        _groups.pop(self._key, None)

    def _register(self) -> None:
        self._store = shared_store()
        if self._store is not None:
            self._store.add(f"{self._key}/present", 1)

    def _create_group(self) -> Any:
        if self._store is None:
            self._register()
        if (store := self._store) is None:
            raise _NoAgreementError("torch.distributed is not initialised")
        deadline = time.monotonic() + MEETING_SECONDS
        while (present := store.add(f"{self._key}/present", 0)) < self._size:
            if time.monotonic() > deadline:
                break
            time.sleep(0.01)
        # One rank decides for all, or a latecomer would wait for those that have given up.
        present = int(store.compare_set(f"{self._key}/counted", "", str(present)))
        if present < self._size:
            raise _NoAgreementError(f"only {present} of {self._size} call watch() with it")
        try:
            return private_group(store, self._key, self._rank, self._size, VOTE_SECONDS)
        except RuntimeError as error:
            interrupts.reraise_interrupt(error)
            raise _NoAgreementError("gloo cannot connect them; set GLOO_SOCKET_IFNAME") from error
