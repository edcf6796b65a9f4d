import numpy as np
import pytest
from recorded import finding, quick_rows, start

import tensorvitals as vitals
from tensorvitals.core.findings import OF_SPEED, ranked
from tensorvitals.core.progress import Request
from tensorvitals.core.records import Placement, pack_timing
from tensorvitals.rules import DataBound, Slowdown
from tensorvitals.rules.engine.runner import RuleRunner

DATA, FORWARD, BACKWARD, TAIL = range(4)
PARAMETERS = {"parameters": [], "optimizers": 1, "strays": 0}


def healthy(steps, seed=0, scale=1):
    noise = np.random.default_rng(seed).lognormal(0, 0.3, (steps, 4))
    return scale * np.array([0.001, 0.005, 0.01, 0.002]) * noise


def record(folder, *ranks, optimizers=1, stages=None, profiled=None):
    """Each rank waits in its tail for the slowest."""
    ready = np.max([parts[:, :TAIL].sum(1) for parts in ranks], 0)
    writers = []
    for rank, parts in enumerate(ranks):
        options = {"rank": rank, "world_size": len(ranks), "job": "one"}
        writers.append(writer := start(folder, **options))
        facts = {"parameters": PARAMETERS | {"optimizers": optimizers}}
        if len(ranks) > 1:
            facts["placement"] = vars(Placement(rank, rank, stage=stages and stages[rank]))
        for kind, data in facts.items():
            writer.add_event("fact", {"kind": kind, "step": 0, "data": data})
        if profiled:
            data = {"last_step": profiled[-1]}
            writer.add_event("fact", {"kind": "profiled", "step": profiled[0], "data": data})
        for step, (*work, tail) in enumerate(parts.tolist()):
            spent = [work[0], 0, 0, *work[1:], tail + ready[step] - sum(work), 0]
            writer.add_timing(pack_timing(step, 0, spent, [np.nan] * 2))
            writer.add_rows(quick_rows(step))
    for writer in writers:
        writer.close(last_step=len(ready) - 1)
    return writers[0].path


def found(folder, *ranks, **options):
    rules = [rule for rule in vitals.rules.defaults() if rule.kind in OF_SPEED]
    findings = vitals.check(record(folder, *ranks, **options), rules)
    return [(f.kind, f.severity, f.step, f.rank, f.phase) for f in findings]


def slowed(parts, part, seconds, steps=slice(None)):
    parts[steps, part] += seconds
    return parts


@pytest.mark.parametrize(("seconds", "steps"), [(0.02, slice(None)), (0.2, slice(0, None, 8))])
def test_a_slow_loader_is_named_also_if_its_workers_deliver_in_bursts(tmp_path, seconds, steps):
    parts = slowed(healthy(100), DATA, seconds, steps)
    assert found(tmp_path, parts) == [("data_bound", "warning", 0, 0, "input")]


def test_with_no_optimizer_in_sight_the_wait_is_a_note(tmp_path):
    parts = slowed(healthy(100), DATA, 0.03)
    assert found(tmp_path, parts, optimizers=0) == [("data_bound", "note", 0, 0, "input")]


def test_a_loader_that_turns_slow_is_one_finding(tmp_path):
    parts = slowed(healthy(400), DATA, 0.05, slice(200, None))
    assert found(tmp_path, parts) == [("data_bound", "warning", 200, 0, "input")]


@pytest.mark.parametrize(
    "parts",
    [
        pytest.param(slowed(healthy(40), DATA, 1), id="short"),
        pytest.param(slowed(healthy(2000, scale=0.1), DATA, 0.004), id="tiny model"),
        pytest.param(slowed(healthy(1000), DATA, 30, slice(0, None, 20)), id="epochs"),
        pytest.param(slowed(healthy(500), FORWARD, 20, slice(0, 3)), id="compiling"),
        pytest.param(slowed(healthy(500), FORWARD, 0.1, slice(200, 240)), id="hiccup"),
        pytest.param(np.vstack([healthy(200), healthy(400, scale=3)]), id="busy machine"),
    ],
)
def test_short_and_noisy_runs_are_left_alone(tmp_path, parts):
    assert found(tmp_path, parts) == []


@pytest.mark.parametrize(("steps", "severity"), [(200, "note"), (1500, "warning")])
def test_a_slowdown_is_a_note_until_it_has_cost_a_minute(tmp_path, steps, severity):
    parts = slowed(healthy(steps), BACKWARD, 0.05, slice(100, None))
    assert found(tmp_path, parts) == [("slowdown", severity, 100, 0, "backward")]


def test_profiled_steps_are_no_slowdown(tmp_path):
    parts = slowed(healthy(300), FORWARD, 1.0, slice(100, 200))
    assert found(tmp_path / "plain", parts) == [("slowdown", "warning", 100, 0, "forward")]
    assert found(tmp_path / "profiled", parts, profiled=range(100, 200)) == []


def test_a_creeping_slowdown_is_found(tmp_path):
    parts = slowed(healthy(3000), FORWARD, np.linspace(0, 0.1, 3000))
    ((kind, severity, *_, phase),) = found(tmp_path, parts)
    assert (kind, severity, phase) == ("slowdown", "warning", "forward")


@pytest.mark.parametrize(("part", "phase"), [(0, "input"), (1, "forward"), (2, "backward")])
@pytest.mark.parametrize("size", [2, 4])
def test_the_slow_rank_is_the_one_alarm(tmp_path, size, part, phase):
    ranks = [healthy(100, seed) for seed in range(size)]
    slowed(ranks[1], part, 0.03)
    alarms = [one for one in found(tmp_path, *ranks) if one[1] != "note"]
    assert alarms == [("straggler", "warning", 0, 1, phase)]


def test_of_two_slow_ranks_one_is_named(tmp_path):
    ranks = [slowed(healthy(100, seed), FORWARD, 0.03 * (seed > 1)) for seed in range(4)]
    ((kind, _, _, rank, _),) = found(tmp_path, *ranks)
    assert (kind, rank > 1) == ("straggler", True)


def test_ranks_that_take_turns_at_being_slow_have_no_straggler(tmp_path):
    assert found(tmp_path, *(healthy(2000, seed, scale=10) for seed in range(2))) == []


def test_stages_of_a_pipeline_are_not_compared(tmp_path):
    assert found(tmp_path, healthy(100), slowed(healthy(100), FORWARD, 0.05), stages=[0, 1]) == []


@pytest.mark.parametrize("rule", [DataBound, Slowdown])
def test_timings_that_come_late_are_judged_alike(rule):
    parts = slowed(healthy(400), DATA, 0.05, slice(130, None)).tolist()

    def judged(lag):
        findings = []
        judge = RuleRunner([rule()], [], findings.append)
        for step in range(400):
            if step >= lag:
                judge.add_timing(
                    pack_timing(
                        step - lag,
                        0,
                        [parts[step - lag][0], 0, 0, *parts[step - lag][1:], 0],
                        [0, 0],
                    )
                )
            judge.step_ends(step, is_last=step == 399)
        return findings

    assert judged(0) == judged(3) != []


@pytest.mark.parametrize(("kind", "expected"), [("supervised", True), ("rl", False)])
def test_longer_episodes_are_no_slowdown(kind, expected):
    findings = []
    judge = RuleRunner([Slowdown()], [], findings.append, Request(kind))
    for step, parts in enumerate(slowed(healthy(400), FORWARD, 0.5, slice(130, None)).tolist()):
        judge.add_timing(pack_timing(step, 0, [parts[0], 0, 0, *parts[1:], 0], [0, 0]))
        judge.step_ends(step, is_last=step == 399)
    assert bool(findings) == expected


def test_speed_never_outranks_correctness():
    slow = [finding(kind=kind, severity="warning", step=0) for kind in reversed(OF_SPEED)]
    wrong = [finding(kind=kind, severity="warning", step=900) for kind in ("plateau", "mine")]
    assert [f.kind for f in ranked(slow + wrong)] == ["mine", "plateau", *OF_SPEED]
