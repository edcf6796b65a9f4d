"""Routes one run's records to the store, the rules and the writers."""

import dataclasses
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorvitals.capture.guard import reraise_if_users
from tensorvitals.core.findings import Finding, Withdrawn, of_rank
from tensorvitals.core.progress import parse_request
from tensorvitals.core.records import (
    GRAD_NORM,
    ROW,
    SHARD_GRAD_NORM,
    Epoch,
    Fact,
    HistogramRecord,
    Media,
    MetricsRecord,
    TensorDump,
    UnitActivity,
)
from tensorvitals.core.utils.console import info, warn
from tensorvitals.distributed.compare_ranks import RankComparison
from tensorvitals.distributed.dedupe_findings import dedupe_across_ranks, dedupe_key
from tensorvitals.distributed.live_check import CrossRankMonitor
from tensorvitals.pipeline.latest_metrics import LatestMetrics
from tensorvitals.rules import Rule
from tensorvitals.rules.engine.runner import RuleRunner, describe_rules
from tensorvitals.rules.watchpoints.config import to_entries
from tensorvitals.store import RunReader, RunWriter
from tensorvitals.store.format.media import redacted
from tensorvitals.writers.base import RunInfo, Writer
from tensorvitals.writers.dispatch import WriterPool

_RECENT_STEPS = 16  # whose statistics go into an incident


class RecordDispatcher:
    """Passes each record to the store, the rules and the writers, and keeps the findings.

    `step` is the open step. The step machine advances it or, with no model, logging does. The
    dispatcher does not refer to the model, so a run that is never closed does not keep it alive.

    `writer` writes the run folder. `writer_pool` feeds the user's `writers`, such as TensorBoard.
    """

    def __init__(
        self,
        writer: RunWriter,
        rules: list[Rule],
        rank: int,
        writers: Sequence[Writer] = (),
        progress: str | None = None,
    ) -> None:
        self.step = writer.first_step
        self.series = writer.series
        self.findings: dict[tuple[str, int, str], Finding] = {}
        self.alarms = 0
        self.writer = writer
        self._rule_runner = RuleRunner(rules, self.series, self.announce, parse_request(progress))
        self.progress = self._rule_runner.progress
        self._has_failed = False
        self.rules = rules
        self.rule_kinds = {rule.kind for rule in rules}
        self._unhandled_alarms: deque[Finding] = deque(maxlen=64)
        self._findings_of_fact: list[Finding] | None = None  # while `add_fact` runs
        self.open_rows: Callable[[], bytes] = bytes
        self._recent_rows: deque[bytes] = deque(maxlen=_RECENT_STEPS)
        self.rank = rank
        self.is_distributed = writer.world_size > 1
        self.is_sharded = False
        self._cross_rank_monitor: CrossRankMonitor | None = None
        self.running_module: Callable[[], str | None] = lambda: None
        writer.update_manifest(
            rules=describe_rules(rules), watchpoints=to_entries(rules), progress=progress
        )
        self._is_empty = True
        self._coverage: list[dict[str, Any]] | None = None
        self._cost_of_start: dict[str, float] | None = None
        self._last_gap: dict[str, Any] | None = None
        self.lock = threading.RLock()  # any thread may log
        self.latest = LatestMetrics()
        self.logged_at: float | None = None
        self.before_step_ends: Callable[[float], None] = lambda next_step: None
        self.writer_pool = WriterPool(
            writers, self._describe(), self.series, self._alarms_of_others, writer.is_provisional
        )

    def attach(
        self,
        open_rows: Callable[[], bytes],
        running_module: Callable[[], str | None],
        description: dict[str, Any],
    ) -> None:
        """Connect a watched model: its open step's rows, its running module, and its manifest."""
        self.open_rows = open_rows
        self.writer.peek_open_rows = open_rows
        self.running_module = running_module
        self.writer.update_manifest(**description)
        comparison = RankComparison(self.rules)
        if self.is_distributed and self.rank == 0 and comparison.rules:
            self._cross_rank_monitor = CrossRankMonitor(self.writer, comparison, self._emit_finding)

    def describe_modules(self, modules: list[dict[str, Any]]) -> None:
        self.writer.update_manifest(modules=modules)

    def add_rows(self, rows: bytes) -> None:
        """Add a step's rows. After an interrupt they are given again, and count once."""
        if rows and not (self._recent_rows and self._recent_rows[-1] is rows):
            self._is_empty = False
            self.writer.add_rows(rows)
            self._recent_rows.append(rows)
            self._run_rules(self._rule_runner.add_rows, rows)
            if self.writer_pool.are_open:
                with self.lock:
                    self.writer_pool.send(rows)

    def add_timing(self, timing: bytes) -> None:
        self.writer.add_timing(timing)
        self._run_rules(self._rule_runner.add_timing, timing)

    def recent_rows(self) -> NDArray[np.void]:
        """Return the rows of the last few steps, and of the open one."""
        return np.frombuffer(b"".join([*self._recent_rows, self.open_rows()]), ROW)

    def add_detail(self, record: HistogramRecord | UnitActivity) -> None:
        self.writer.add_detail(record)
        if isinstance(record, UnitActivity):
            self._run_rules(self._rule_runner.add_units, record)

    def add_tensor(self, item: TensorDump) -> None:
        self.writer.add_tensor(item)
        with self.lock:
            self._run_rules(self._rule_runner.add_tensor, item)

    def add_metric(self, step: int, name: str, value: float) -> None:
        if self.is_sharded and name == GRAD_NORM:  # readers combine these into the global norm
            name = SHARD_GRAD_NORM
        self.add_metrics(MetricsRecord(step, time.time(), (name,), (value,)))

    def add_metrics(self, record: MetricsRecord) -> None:
        """Add logged values. This runs several times per step, so it avoids helper calls."""
        if not record.names:
            return
        with self.lock:
            self._is_empty &= record.step < self.writer.first_step  # an earlier attempt's step
            self.logged_at = time.monotonic()
            self.writer.add_metrics(record)
            self.latest.add(record)
            self._run_rules(self._rule_runner.add_metrics, record)
            if self.writer_pool.are_open:
                self.writer_pool.send(record)

    def is_rl(self) -> bool:
        return self.progress.is_rl

    def add_system_metrics(self, values: dict[str, float]) -> None:
        """Add system metrics. They do not count as progress, and no rule reads them."""
        record = MetricsRecord(self.step, time.time(), tuple(values), tuple(values.values()))
        with self.lock:
            self.writer.add_metrics(record)
            self.latest.add(record)
            self.writer_pool.send(record)

    def add_media(self, media: Media) -> None:
        media = redacted(media)
        with self.lock:
            self._is_empty &= media.step < self.step
            self.logged_at = time.monotonic()
            self.writer.add_media(media)
            self.writer_pool.send(media)

    def add_epoch(self, epoch: Epoch) -> None:
        with self.lock:
            self.writer.add_event("epoch", epoch._asdict())
            self.writer_pool.send(epoch)

    def add_fact(self, fact: Fact) -> list[Finding]:
        """Store a fact and pass it to the rules. Return the findings that it led to."""
        self.writer.add_event("fact", {"kind": fact.kind, "step": fact.step, "data": fact.data})
        if fact.kind == "placement":
            self.is_sharded = bool(fact.data["shards"]) or fact.data.get("stage") is not None
        findings: list[Finding] = []
        with self.lock:
            try:
                self._findings_of_fact = findings
                self._run_rules(self._rule_runner.notice, fact)
            finally:
                self._findings_of_fact = None
        return findings

    @property
    def has_alarms(self) -> bool:
        return bool(self._unhandled_alarms)

    def pop_alarm(self) -> Finding:
        """Return the oldest alarm that has not been handled. Any thread may have raised it."""
        return self._unhandled_alarms.popleft()

    def pop_alarms_of_dynamics(self) -> list[Finding]:
        """Return the new alarms that a lower rate may cure, also those merged into another."""
        alarms = self._rule_runner.alarms_of_dynamics
        return [alarms.popleft() for _ in range(len(alarms))]

    def add_coverage(self, gaps: list[dict[str, Any]]) -> None:
        if gaps != self._coverage:
            self._coverage = gaps
            self.writer.add_event("coverage", {"gaps": gaps})

    def add_gap(self, what: str, step: int, reason: str) -> None:
        """Record that some of a step's records of the table `what` are missing, and why."""
        gap = {"what": what, "step": step, "last_step": step, "reason": reason}
        if gap != self._last_gap:
            self._last_gap = gap
            self.writer.add_event("gap", gap)

    def add_cost(self, totals: dict[str, float], one_off: dict[str, float], is_start: bool) -> None:
        """Record the time taken so far. With `is_start`, it is that of the first steps."""
        totals = totals | {"writer_seconds": self.writer.cpu_seconds}
        if is_start:
            self._cost_of_start = totals
        apart = {"one_off_seconds": one_off, "first_steps": self._cost_of_start}
        self.writer.add_event("cost", totals | apart)

    def tell_ranks(self, key: str) -> None:
        """Leave a mark in the run folder, which `was_told` finds on every rank."""
        self.writer.is_first_to_announce(key)

    def was_told(self, key: str) -> bool:
        return self.writer.was_announced(key)

    def step_for_logging(self, step: int | None) -> int:
        """Return the step to log to, with no model: each call that gives no step is a new one."""
        now = self.step + (not self._is_empty) if step is None else step
        if now > self.step:
            self.step_is_complete(self.step, now)
            self.step = now
        self._is_empty &= now < self.step
        return now

    def judge_logged_losses(self) -> None:
        self._run_rules(self._rule_runner.notice_logged_losses)

    def advance(self, to: int) -> None:
        self.step = to

    def step_is_complete(self, step: int, next_step: int | None = None) -> None:
        """Run the rules on a complete step. On a GPU, the next step has begun by then."""
        with self.lock:
            self.before_step_ends(step + 1 if next_step is None else next_step)
            if not self._is_empty:
                self._run_rules(self._rule_runner.step_ends, step)

    def close(self, state: str, error: str | None) -> None:
        try:
            with self.lock:
                self.before_step_ends(math.inf)
                self._run_rules(self._rule_runner.step_ends, self.step, True)
            if self._cross_rank_monitor is not None:
                # When a job fails, its launcher soon kills the other ranks, so do not delay.
                self._cross_rank_monitor.stop(after_final_check=state == "finished")
        finally:
            self.writer.close(state, last_step=None if self._is_empty else self.step, error=error)
            self.writer.flush()  # `close` does not wait if it is called again after an interrupt
        if self._cross_rank_monitor is not None:
            self._cross_rank_monitor.join()

    def amend(self, finding: Finding) -> Finding:
        """Store a finding, in place of any earlier one of its kind, step and module."""
        self.findings[finding.kind, finding.step, finding.where] = finding
        self.writer.add_finding(finding)
        return finding

    def announce(self, finding: Finding) -> None:
        """Store a finding of this rank, and print it if it is a new alarm."""
        finding = of_rank(finding, self.rank, self.is_distributed)
        if isinstance(finding, Withdrawn):
            self._withdraw(finding)
            return
        stored = self._emit_finding(finding)
        if self._findings_of_fact is not None:
            self._findings_of_fact.append(stored)

    def _run_rules(self, method: Callable[..., None], *args: object) -> None:
        """Call the rule runner. If it fails, warn once, and let the recording continue."""
        try:
            method(*args)
        except BaseException as error:
            reraise_if_users(error)
            if not self._has_failed:
                self._has_failed = True
                warn(
                    f"the rules could not be run at step {self.step} ({error!r}), so a finding "
                    "may be missed. Training and recording continue."
                )

    def _describe(self) -> RunInfo:
        writer = self.writer
        return RunInfo(
            name=writer.path.name,
            path=writer.path,
            config=writer.config,
            rank=self.rank,
            world_size=writer.world_size,
            first_step=writer.first_step,
            epoch=writer.first_epoch,
            is_resumed=writer.attempt_number > 0,
        )

    def _alarms_of_others(self) -> list[Finding]:
        """Return the other ranks' alarms of this attempt that do not duplicate this rank's."""
        reader = RunReader(self.writer.path, warn=False)
        known = {dedupe_key(finding) for finding in list(self.findings.values())}
        return [
            finding
            for finding in dedupe_across_ranks(reader.findings(), reader)
            if finding.is_alarm
            and finding.rank != self.rank
            and finding.step >= self.writer.first_step
            and dedupe_key(finding) not in known
        ]

    def _withdraw(self, finding: Withdrawn) -> None:
        earlier = self.findings.pop((finding.kind, finding.step, finding.where), None)
        self.writer.withdraw_finding(finding)
        if earlier is not None and earlier.is_alarm:  # it was printed
            key = f"withdrawn {dedupe_key(earlier)}"
            if not self.is_distributed or self.writer.is_first_to_announce(key):
                info(f"withdrawn at step {self.step}: {earlier.message.splitlines()[0]}")

    def _emit_finding(self, finding: Finding) -> Finding:
        earlier = self.findings.get((finding.kind, finding.step, finding.where))
        incident = earlier.incident if earlier else None
        finding = self.amend(dataclasses.replace(finding, incident=incident))
        if earlier is None or earlier.severity != finding.severity:
            with self.lock:
                self.writer_pool.send(finding)
        # An alarm is printed once, and again only if its severity rises.
        if finding.is_alarm and (
            earlier is None or earlier.severity not in (finding.severity, "error")
        ):
            if not self.is_distributed or self.writer.is_first_to_announce(dedupe_key(finding)):
                info(str(finding))
            self._unhandled_alarms.append(finding)
            self.alarms += 1
        return finding
