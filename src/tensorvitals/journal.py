"""One run's step counter, and the way from what is recorded to the rules and the store."""

import dataclasses
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorvitals.console import say
from tensorvitals.findings import Finding, of_rank
from tensorvitals.peers.comparing import Comparison
from tensorvitals.peers.folding import news_of
from tensorvitals.peers.lookout import Lookout
from tensorvitals.records import GRAD_NORM, ROW, SHARD_GRAD_NORM, Fact, Histogram, UnitActivity
from tensorvitals.rules import Rule
from tensorvitals.rules.judge import Judge, describe_rules
from tensorvitals.store import RunWriter

_RECENT_STEPS = 16  # whose statistics go into an incident


class Journal:
    """Holds nothing of the model, so it can outlive one whose run was never closed."""

    def __init__(self, writer: RunWriter, rules: list[Rule], rank: int) -> None:
        self.step = writer.first_step
        self.series = writer.series
        self.findings: dict[tuple[str, int, str], Finding] = {}
        self.writer = writer
        self._judge = Judge(rules, self.series, self.announce)
        self.rules = rules
        self.rule_kinds = {rule.kind for rule in rules}
        self.new_alarms: deque[Finding] = deque(maxlen=64)  # for whoever acts on them
        self.open_rows: Callable[[], bytes] = bytes
        self._recent_rows: deque[bytes] = deque(maxlen=_RECENT_STEPS)
        self.rank = rank
        self.is_among_several = writer.world_size > 1
        self.is_sharded = False
        self._lookout: Lookout | None = None
        self.turned_at = time.monotonic()  # when the open step began
        self.running_module: Callable[[], str | None] = lambda: None
        writer.update_manifest(rules=describe_rules(rules))
        self._is_empty = True
        self._coverage: list[dict[str, Any]] | None = None
        self._lock = threading.RLock()  # any thread may log

    def attach(self, open_rows: Callable[[], bytes], description: dict[str, Any]) -> None:
        self.open_rows = self.writer.peek_open_rows = open_rows
        self.writer.update_manifest(**description)
        comparison = Comparison(self.rules)
        if self.is_among_several and self.rank == 0 and comparison.rules:
            self._lookout = Lookout(self.writer, comparison, self._tell)

    def add_rows(self, rows: bytes) -> None:
        if rows:
            self._is_empty = False
            self.writer.add_rows(rows)
            self._judge.add_rows(rows)
            self._recent_rows.append(rows)

    def recent_rows(self) -> NDArray[np.void]:
        """Return the rows of the last few steps, and of the open one."""
        return np.frombuffer(b"".join([*self._recent_rows, self.open_rows()]), ROW)

    def add_detail(self, record: Histogram | UnitActivity) -> None:
        self.writer.add_detail(record)
        if isinstance(record, UnitActivity):
            self._judge.add_units(record)

    def add_metric(self, step: int, name: str, value: float) -> None:
        self._is_empty = False
        if self.is_sharded and name == GRAD_NORM:  # a reader works out the whole model's
            name = SHARD_GRAD_NORM
        self.writer.add_metric(step, name, value, time.time())
        with self._lock:
            self._judge.add_metric(step, name, value)

    def add_fact(self, fact: Fact) -> None:
        self.writer.add_event("fact", {"kind": fact.kind, "step": fact.step, "data": fact.data})
        if fact.kind == "placement":
            self.is_sharded = bool(fact.data["shards"])
        with self._lock:
            self._judge.notice(fact)

    def add_coverage(self, gaps: list[dict[str, Any]]) -> None:
        if gaps != self._coverage:
            self._coverage = gaps
            self.writer.add_event("coverage", {"gaps": gaps})

    def add_cost(self, steps: int, wall_seconds: float, hook_seconds: float) -> None:
        cost = {"steps": steps, "wall_seconds": wall_seconds, "hook_seconds": hook_seconds}
        self.writer.add_event("cost", cost | {"writer_seconds": self.writer.cpu_seconds})

    def log_as_step(self, values: dict[str, float], step: int | None) -> None:
        """With no model to keep time, each call that gives no step is the next one."""
        with self._lock:
            now = self.step + (not self._is_empty) if step is None else step
            if now > self.step:
                self.step_is_complete(self.step)
                self.advance(now)
            for name, value in values.items():
                self.add_metric(now, name, value)
            self._judge.notice_logged_losses()

    def advance(self, to: int | None = None) -> None:
        self.step = self.step + 1 if to is None else to
        self.turned_at = time.monotonic()

    def step_is_complete(self, step: int) -> None:
        """All of its records are in. From a GPU they come after the next step has begun."""
        with self._lock:
            if not self._is_empty:
                self._judge.step_ends(step)

    def close(self, state: str, error: str | None) -> None:
        with self._lock:
            self._judge.step_ends(self.step, is_last=True)
        if self._lookout is not None:
            # When a job fails, its launcher soon kills what is left, so the end is written first.
            self._lookout.stop(after_a_look=state == "finished")
        self.writer.close(state, last_step=None if self._is_empty else self.step, error=error)
        if self._lookout is not None:
            self._lookout.join()

    def amend(self, finding: Finding) -> Finding:
        """Store a finding, in place of any earlier one of its kind, step and place."""
        self.findings[finding.kind, finding.step, finding.where] = finding
        self.writer.add_finding(finding)
        return finding

    def announce(self, finding: Finding) -> None:
        """Store a finding of this rank, and print it if it is a new alarm."""
        self._tell(of_rank(finding, self.rank, self.is_among_several))

    def _tell(self, finding: Finding) -> None:
        earlier = self.findings.get((finding.kind, finding.step, finding.where))
        incident = earlier.incident if earlier else None
        finding = self.amend(dataclasses.replace(finding, incident=incident))
        # Once is enough, unless it has turned out worse.
        if finding.is_alarm and (
            earlier is None or earlier.severity not in (finding.severity, "error")
        ):
            if not self.is_among_several or self.writer.is_first_to_announce(news_of(finding)):
                say(str(finding))
            self.new_alarms.append(finding)
