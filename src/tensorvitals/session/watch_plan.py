"""Checks the arguments of `watch`, and builds the listeners that they ask for.

This module imports torch, so `start` must not import it.
"""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tensorvitals.capture import parallel
from tensorvitals.capture.config import WatchConfig
from tensorvitals.capture.model_identity import initial_learning_rates
from tensorvitals.capture.watcher import Watcher
from tensorvitals.core.errors import UsageError
from tensorvitals.core.records import SIGNALS
from tensorvitals.debugging.audit.auditor import audit_listeners
from tensorvitals.debugging.audit.example import ExampleRecorder
from tensorvitals.debugging.dumps.dumper import Dumper
from tensorvitals.debugging.dumps.validation import check_dump_of
from tensorvitals.debugging.incidents.handler import IncidentHandler
from tensorvitals.debugging.incidents.options import (
    check_actions,
    check_audit,
    check_incidents,
    recovery_of,
)
from tensorvitals.debugging.incidents.rank_vote import RankVote
from tensorvitals.pipeline.dispatcher import RecordDispatcher
from tensorvitals.pipeline.earlier_attempts import read_earlier_attempts
from tensorvitals.profiling.profiler import Profiler
from tensorvitals.rules import Rule
from tensorvitals.rules.watchpoints.base import check_watchpoint_signals
from tensorvitals.session import current
from tensorvitals.store.write import job_identity

_AUDIT_HOLD_BYTES = 2**30


class WatchPlan:
    """The checked arguments of `watch`. Making one changes nothing, and needs no open run."""

    def __init__(
        self,
        config: WatchConfig,
        rules: Sequence[Rule],
        *,
        on_fault: Any,
        incidents: Any,
        dump: Any,
        audit: Any,
    ) -> None:
        self.model = config.model_index.model
        self._config = config
        check_watchpoint_signals(rules, (*SIGNALS, *config.probe_signals))
        kinds = {rule.kind for rule in rules}
        self._actions = check_actions(on_fault, bool(config.optimizers), kinds)
        self._recovery = recovery_of(on_fault)
        if config.settings.defer and "skip" in self._actions.values():
            raise UsageError(
                f'on_fault="{"recover" if self._recovery else "skip"}" must know of a fault before '
                "the update, and defer=True reads it a step later. Leave out one of the two."
            )
        self._limits = check_incidents(incidents)
        self._dump = check_dump_of(config, dump)
        self._audit = check_audit(audit, self._limits)
        if current.audit_listeners:
            self._audit = True
            self._limits = replace(self._limits, hold_bytes=_AUDIT_HOLD_BYTES)

    def describe_model(self) -> dict[str, Any]:
        """Return the description by which a restarted job recognizes its model."""
        return job_identity.describe_model(
            self._config.model_index.describe(), initial_learning_rates(self._config)
        )

    def attach(self, dispatcher: RecordDispatcher) -> Watcher:
        """Hook the model, and return the watcher that records it to `dispatcher`."""
        config = self._config
        watcher = Watcher(config, dispatcher, checks_every_step="nonfinite" in self._actions)
        vote = None
        if dispatcher.is_distributed and self._actions:
            has_own_steps = functools.partial(parallel.has_own_steps, config.model_index)
            vote = RankVote(
                dispatcher, has_own_steps, "recovery" if self._recovery else "agreement"
            )
        recoverer = None
        if self._recovery is not None:
            from tensorvitals.debugging.recovery.recoverer import Recoverer

            recoverer = Recoverer(watcher, dispatcher, self._recovery, vote)
        handler = IncidentHandler(watcher, dispatcher, self._limits, self._actions, vote, recoverer)
        acting = [*handler.listeners, *(recoverer.listeners if recoverer else [])]
        dumper = Dumper(config, dispatcher, self._dump, handler.step_buffer, watcher.recorder)
        profiler = Profiler(watcher, dispatcher, allow_in_process=self._limits.replay is True)
        may_replay = bool(self._limits.replay)
        audit = audit_listeners(watcher, dispatcher, handler.step_buffer, self._audit, may_replay)
        if dispatcher.rank in (0, dispatcher.writer.world_size - 1):  # a pipeline's loss is last
            audit.append(ExampleRecorder(dispatcher, watcher.recorder, current.decode_example))
        # Each event goes to these in this order. The profiler is late, to time only the model.
        watcher.attach([dumper, handler, *acting, *audit, profiler, *current.audit_listeners])
        if dispatcher.writer.attempt_number and dispatcher.writer.is_disk_healthy:
            watcher.recorder.run_guarded(_recall_earlier_attempts, watcher, dispatcher)
        return watcher


def _recall_earlier_attempts(watcher: Watcher, dispatcher: RecordDispatcher) -> None:
    rates = (name for hook in watcher.steps.optimizers[-1:] for name, _ in hook.learning_rates())
    earlier = read_earlier_attempts(dispatcher.writer, dispatcher.rank, next(rates, None))
    watcher.resumes.continue_from(*earlier)
