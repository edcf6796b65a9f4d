import numpy as np
import pytest
import torch
from torch import nn

import tensorvitals as vitals
from tensorvitals.analysis.check import check
from tensorvitals.analysis.performance.memory import advice, summarize_memory
from tensorvitals.capture import step_timer
from tensorvitals.cli.render.profile.memory import render
from tensorvitals.core.records import Fact, pack_timing
from tensorvitals.core.utils import strict_json
from tensorvitals.debugging.tracing import limits
from tensorvitals.rules import MemoryGrowth
from tensorvitals.rules.engine.runner import RuleRunner
from tensorvitals.store import RunReader

STEPS = np.arange(3000)


def judged(megabytes, limit=64_000, on_device=False, graphs=0):
    found = {}
    judge = RuleRunner([MemoryGrowth()], [], lambda finding: found.update({finding.step: finding}))
    judge.notice(Fact("memory_limits", 0, {"device" if on_device else "ram": limit << 20}))
    for step, used in enumerate(megabytes):
        memory = (np.nan, used * 2**20) if on_device else (used * 2**20, np.nan)
        judge.add_timing(pack_timing(step, step * 0.5, [0, 0, 0, 0.5, 0, 0, 0], memory))
        if 16 <= step <= graphs and step % 16 == 0:
            judge.notice(Fact("kept_graphs", step, {"count": step, "without_backward": 1}))
        judge.step_ends(step, is_last=step == len(megabytes) - 1)
    return list(found.values())


def noise(seed):
    return np.random.default_rng(seed).exponential(40, len(STEPS))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    "shape",
    [
        0 * STEPS,
        100 * np.minimum(STEPS, 30),
        5 * np.minimum(STEPS, 400),
        2000 * (1 - np.exp(-STEPS / 300)),
        200 * np.log1p(STEPS),
        5 * (STEPS % 300),
        3000 * (STEPS > 1500),
    ],
    ids=["flat", "warm-up", "cache", "slowing cache", "largest batch", "epochs", "jump"],
)
def test_memory_that_levels_off_is_no_finding(shape, seed):
    assert not judged(1000 + shape + noise(seed))


def test_a_short_run_is_no_finding():
    assert not judged(1000 + 100 * STEPS[:50])


@pytest.mark.parametrize("on_device", [False, True])
def test_a_leak_is_told_with_its_rate_and_the_time_left(on_device):
    [finding] = judged(1000 + 10 * STEPS[:200], limit=8000, on_device=on_device)
    assert (finding.severity, finding.step) == ("warning", 79)
    assert "grows by 10 MiB a step" in finding.message
    assert "in about 620 steps, or 5 min" in finding.message  # (8000 - 1790) / 10, at 0.5 s


def test_a_leak_that_begins_late_is_found_under_noise():
    [finding] = judged(1000 + 4 * np.maximum(STEPS - 1500, 0) + noise(0))
    assert finding.is_alarm
    assert finding.step > 1500


def test_an_alarm_is_taken_back_when_memory_levels_off():
    [finding] = judged(1000 + 10 * np.minimum(STEPS, 200), limit=4000)
    assert finding.severity == "note"
    assert "levelled off" in finding.message


STAIRS = 416 + 0.03 * STEPS[:600] + 7 * (STEPS[:600] > 60) + 19 * (STEPS[:600] > 270)


def test_kept_graphs_are_named_though_the_heap_grows_in_stairs():
    [finding] = judged(STAIRS, graphs=600)
    assert finding.is_alarm
    assert "graphs are being kept" in finding.message
    assert not judged(STAIRS)
    assert not judged(STAIRS, graphs=100)


def test_kept_graphs_are_a_note_until_memory_shows_them():
    one_jump = 500 + 20 * (STEPS > 270)
    [finding] = judged(one_jump[:600], graphs=600)
    assert (finding.severity, finding.step) == ("note", 599)
    assert "592 forwards" in finding.message
    assert not judged(one_jump, graphs=300)


def train(folder, monkeypatch, keep):
    """The process's own memory depends on the tests before, so it is given: 1 MiB for each loss."""
    kept = []
    monkeypatch.setattr(
        step_timer.StepTimer, "_memory", lambda _: ((500 + len(kept)) << 20, np.nan)
    )
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4))
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    with vitals.watch(model, optimizer, dir=folder) as run:
        for _ in range(100):
            x = torch.randn(16, 4)
            loss = (model(x) - x).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            keep(kept, loss)
    return run


@pytest.mark.parametrize(
    "keep",
    [list.append, lambda kept, loss: kept.append(loss / 2)],
    ids=["the loss", "what comes of it"],
)
def test_kept_graphs_are_named_live_offline_and_in_the_summary(tmp_path, monkeypatch, keep):
    run = train(tmp_path, monkeypatch, keep)
    [finding] = run.findings
    assert finding.message.startswith(
        "Memory grows by 1 MiB a step: autograd graphs are being kept"
    )
    assert check(run.path) == [finding]
    summary = summarize_memory(RunReader(run.path))
    host = summary.ranks[0].host
    assert (host.first >> 20, host.peak >> 20, host.last >> 20) == (501, 600, 600)
    assert [one.kind for one in advice(summary)] == ["memory_growth"]
    assert "600 MiB" in render(summary)[1].plain
    assert '"history"' in strict_json.dumps(summary)


@pytest.mark.parametrize(
    "keep",
    [
        lambda kept, loss: kept.append(loss.detach()),
        lambda kept, loss: kept.__setitem__(slice(None), [*kept[-20:], loss]),
    ],
    ids=["detached", "the last few"],
)
def test_harmless_lists_of_losses_are_no_finding(tmp_path, monkeypatch, keep):
    run = train(tmp_path, monkeypatch, keep)
    assert not run.findings
    assert not advice(summarize_memory(RunReader(run.path)))


@pytest.mark.slow
def test_graphs_that_no_backward_frees_are_found_from_real_readings(tmp_path, monkeypatch):
    monkeypatch.setattr(step_timer, "_MEMORY_SECONDS", 0)
    limits._release_free_heap()  # or the graphs would fill what earlier tests have freed
    model = nn.Sequential(nn.Linear(4, 1024), nn.Tanh(), nn.Linear(1024, 4))
    optimizer, kept = torch.optim.SGD(model.parameters(), 1e-3), []
    with vitals.watch(model, optimizer, dir=tmp_path) as run:
        for _ in range(200):
            optimizer.zero_grad()
            model(torch.randn(8, 4)).square().mean().backward()
            kept.append(model(torch.randn(512, 4)).mean())
            optimizer.step()
    assert any("graphs are being kept" in finding.message for finding in run.findings)


def test_an_alarm_stands_on_a_level_stair_until_graphs_stop_piling_up():
    stair = 500 + 0.2 * np.minimum(STEPS, 100)
    [finding] = judged(stair[:1000], graphs=1000)
    assert finding.is_alarm
    [finding] = judged(stair[:1000], graphs=100)
    assert "levelled off" in finding.message
