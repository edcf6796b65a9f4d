"""Plays one rank's records to the rules."""

from collections import defaultdict, deque

from tensorvitals.core.findings import KINDS, Finding, of_rank
from tensorvitals.core.records import Fact, MetricsRecord
from tensorvitals.rules import Rule
from tensorvitals.rules.engine.runner import RuleRunner, check_rules
from tensorvitals.store import History, RunReader

_OF_METRICS = ("nonfinite", "loss_spike", "plateau", "overfitting")


def judge_rank(reader: RunReader, rank: int, rules: list[Rule]) -> list[Finding]:
    if reader.imported_from:
        # The other built-in rules need layers, and would take most of the time to find none.
        rules = [rule for rule in rules if rule.kind in _OF_METRICS or rule.kind not in KINDS]
    found: dict[object, Finding] = {}
    is_distributed = reader.world_size() > 1

    def report(finding: Finding) -> None:
        finding = of_rank(finding, rank, is_distributed)
        found[key_of(finding)] = finding

    by_step = defaultdict(list)
    for event in reader.events("fact", [rank]):
        by_step[event["step"]].append(Fact(event["kind"], event["step"], event["data"]))
    for event in reader.events("pending_fact", [rank]):
        # It counts only if the process was killed before its replay gave the final fact.
        final = [fact.data for fact in by_step[event["step"]] if fact.kind == event["kind"]]
        if all(data["mode"] != event["data"]["mode"] for data in final):
            by_step[event["step"]].append(Fact(event["kind"], event["step"], event["data"]))
    fact_steps = deque(sorted(by_step))
    # The rules of a resumed run began afresh.
    restarts = deque(sorted(attempt.first_step for attempt in reader.attempts([rank])))
    history = History(reader, rank)
    judge: RuleRunner | None = None
    open_step = 0
    for recorded in history:
        is_restart = False
        while restarts and restarts[0] <= recorded.step:
            restarts.popleft()
            is_restart = True
        if judge is not None:
            judge.step_ends(open_step, is_last=is_restart)
        if judge is None or is_restart:
            judge = RuleRunner(check_rules(rules), history.series, report)
        open_step = recorded.step
        if recorded.metrics:
            names, values, _ = zip(*recorded.metrics, strict=True)
            judge.add_metrics(MetricsRecord(open_step, 0.0, names, values))
        while fact_steps and fact_steps[0] <= open_step:
            for fact in by_step[fact_steps.popleft()]:
                judge.notice(fact)
        for units in recorded.units:
            judge.add_units(units)
        judge.add_timing(recorded.timing)
        judge.add_rows(recorded.rows.tobytes())
    if judge is None and fact_steps:  # it hung before its first record
        judge = RuleRunner(check_rules(rules), history.series, report)
        open_step = fact_steps[0]
    if judge is not None:
        for step in fact_steps:  # the process was killed before it wrote that step's rows
            for fact in by_step[step]:
                judge.notice(fact)
        judge.step_ends(open_step, is_last=True)
    return list(found.values())


def key_of(finding: Finding) -> tuple[str, int, int, str]:
    return finding.kind, finding.step, finding.rank, finding.where
