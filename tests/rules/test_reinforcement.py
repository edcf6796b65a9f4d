"""The rules for RL, and the measure of progress, on logged values alone."""

import json

import numpy as np
import pytest

import tensorvitals as vitals
from tensorvitals.analysis.report import build_report
from tensorvitals.dashboard import static_report
from tensorvitals.rules.engine.runner import RuleRunner

N = 120
T = np.arange(N)
RISING = np.minimum(0.1 + T / 70, 0.9)
FLAT = np.full(N, 0.3)


def noise(scale, seed=0, count=N):
    return scale * np.random.default_rng(seed).standard_normal(count)


def after(step, value, curve):
    return np.where(np.arange(len(curve)) >= step, value, curve)


def rolling(curve, width):
    return np.array([curve[max(i - width, 0) : i + 1].mean() for i in range(len(curve))])


@pytest.fixture
def judge(tmp_path):
    def judge(curves, stride=1, **options):
        """Log the curves. The live run, the stored run and `check` must agree."""
        with vitals.start(dir=tmp_path, system=False, **options) as run:
            for at in range(len(next(iter(curves.values())))):
                run.log({name: curve[at] for name, curve in curves.items()}, step=at * stride)
        assert vitals.check(run.path) == run.findings == vitals.load(run.path).findings
        judge.path = run.path
        return [(finding.kind, finding.severity) for finding in run.findings]

    return judge


FAULTS = {
    "reward to zero": ("reward_collapse", {"reward": after(70, 0, RISING + noise(0.05))}),
    "negative reward": (
        "reward_collapse",
        {"rollout/ep_rew_mean": rolling(after(70, -1200, 1200 * RISING - 1300) + noise(80), 5)},
    ),
    "pretrained policy": (
        "reward_collapse",
        {"critic/score/mean": after(60, 0, FLAT + noise(0.03))},
    ),
    "entropy": (
        "entropy_collapse",
        {"rollout/ep_rew_mean": 9 + noise(0.3), "train/entropy_loss": -0.69 * np.exp(-T / 5)},
    ),
    "entropy of continuous actions": (
        "entropy_collapse",
        {"rollout/ep_rew_mean": -1200 + noise(30), "train/entropy_loss": -1.42 + T / 25},
    ),
    "from solved to random": (
        "reward_collapse",
        {"rollout/ep_rew_mean": after(70, 10 + noise(0.5), np.minimum(20 + 30 * T, 500))},
    ),
    "update KL": (
        "kl_runaway",
        {"charts/episodic_return": RISING, "losses/approx_kl": after(80, 0.9, 0.01 + noise(0.001))},
    ),
    "clip fraction": (
        "kl_runaway",
        {"reward": FLAT + noise(0.05), "actor/pg_clipfrac": 0.8 + noise(0.03)},
    ),
    "erratic KL": (
        "kl_runaway",
        {"reward": FLAT + noise(0.05), "approx_kl": np.resize([9, 0.02, 0.7, 0.5], N)},
    ),
    "reference KL": ("kl_runaway", {"reward": RISING, "kl": 0.02 + 1e-4 * np.exp(T / 8)}),
    "all wrong": ("zero_advantage", {"reward": 0 * T, "frac_reward_zero_std": np.ones(N)}),
    "constant reward": ("zero_advantage", {"reward": FLAT, "frac_reward_zero_std": np.ones(N)}),
}
HEALTHY = {
    "a dip of DQN": {
        "charts/episodic_return": 500 * np.where(abs(T - 80) < 15, 0.03, RISING) + noise(10),
        "losses/td_loss": np.where(T % 30 == 29, 90, 0.1 + noise(0.01)),
    },
    "rare successes": {"episode_reward": (noise(1) > 1.5) & (T < 60), "loss": noise(1)},
    "a wandering mean": {"rollout/ep_rew_mean": rolling(-1200 + noise(300), 30)},
    "a running mean around 0": {"rollout/ep_rew_mean": rolling(noise(1, 3, N + 20), 20)[20:]},
    "a running mean of rare successes": {"rollout/ep_rew_mean": rolling(np.isin(T, [20, 30]), 25)},
    "solved": {
        "reward": np.minimum(RISING / 0.9, 1),
        "entropy": np.exp(-T / 10),
        "frac_reward_zero_std": RISING / 0.9,
    },
    "solved from the start": {
        "reward": 1 - 0.02 * (T % 40 == 5),
        "frac_reward_zero_std": 1 - 0.1 * (T % 40 == 5),
    },
    "a hard start": {
        "reward": np.maximum(T - 40, 0) / 100,
        "frac_reward_zero_std": after(40, 0.5, np.ones(N)),
    },
    "large updates that work": {
        "reward": RISING + noise(0.03),
        "train/approx_kl": 0.05 + T / 300,
        "train/clip_fraction": 0.3 + T / 350,
    },
    "KL grows from zero": {"reward": RISING + noise(0.1), "kl": 20 * (T / N) ** 2},
    "rare large updates": {"reward": FLAT + noise(0.05), "approx_kl": 0.01 + (T % 10 == 3)},
    "KL grows once the reward does": {
        "reward": 0.05 + 0.8 / (1 + np.exp((85 - T) / 5)) + noise(0.02),
        "kl": 0.002 + 3 / (1 + np.exp((85 - T) / 5)),
    },
    "continuous actions get precise": {
        "rollout/ep_rew_mean": 3000 + noise(100),
        "train/entropy_loss": -8.5 + T / 10,
    },
    "entropy nears 0 on its way down": {
        "charts/episodic_return": 3000 + noise(100),
        "losses/entropy": 1.42 * np.sqrt(1 - T / N) * (1 - T / N),
    },
    "SAC": {
        "rollout/ep_rew_mean": rolling(1200 * RISING - 1300 + noise(200), 25),
        "train/actor_loss": 80 * np.sin(T / 40) + noise(2),
        "train/critic_loss": np.exp(noise(1.5)),
        "train/ent_coef": np.exp(-T / 20),
        "train/ent_coef_loss": noise(1),
    },
    "verl": {
        "critic/rewards/mean": 0.3 + RISING / 2 + noise(0.03),
        "actor/entropy": 0.5 * np.exp(-T / 30),
        "actor/kl_loss": 1e-9 + 1e-5 * T**2,
        "actor/ppo_kl": noise(1e-4),
        "actor/pg_loss": noise(0.02),
        "actor/pg_clipfrac": abs(noise(0.002)),
    },
    "one KL spike": {"reward": RISING, "kl": np.where(T == 60, 500, 0.01)},
    "GRPO's loss": {"reward": RISING + noise(0.05), "loss": after(60, 1e-4, 1e-9 + 0 * FLAT)},
    "a VAE": {"loss": 2 - T / N, "kl": 0.02 + 1e-4 * np.exp(T / 8), "entropy": np.exp(-T / 5)},
}


@pytest.mark.parametrize("stride", [1, pytest.param(2048, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", FAULTS)
def test_each_fault_of_rl_is_one_alarm(judge, name, stride):
    kind, curves = FAULTS[name]
    assert judge(curves, stride) == [(kind, "warning")]


@pytest.mark.parametrize("stride", [1, pytest.param(2048, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", HEALTHY)
def test_healthy_rl_has_no_finding(judge, name, stride):
    assert judge({key: curve * 1.0 for key, curve in HEALTHY[name].items()}, stride) == []


EPISODES = {
    "self-play": lambda random, count: random.choice([-1, 1], count),
    "rare successes": lambda random, count: random.random(count) < 0.03,
}


@pytest.mark.parametrize(("width", "stride"), [(100, 1), (100, 4), (100, 20), (20, 1)])
@pytest.mark.parametrize("episodes", EPISODES)
def test_a_running_mean_of_an_unchanging_policy_is_no_collapse(episodes, width, stride):
    found = []
    for seed in range(15):
        rewards = EPISODES[episodes](np.random.default_rng(seed), N * stride)
        runner = RuleRunner([vitals.rules.RewardCollapse()], [], found.append)
        for at in range(N):
            mean = rewards[: (at + 1) * stride][-width:].mean()
            runner.add_metric(at, "rollout/ep_rew_mean", mean)
            runner.step_ends(at, is_last=at == N - 1)
    assert not [finding for finding in found if finding.is_alarm]


def test_a_collapse_that_passes_becomes_a_note(judge):
    reward = np.where((T > 40) & (T < 90), 0, np.minimum(T / 30, 1)) + noise(0.03)
    assert judge({"reward": reward}, 10) == [("reward_collapse", "note")]


def test_a_named_measure_is_stored_and_judged_in_its_direction(judge):
    curves = {"regret": after(70, 1, 1 - RISING) + noise(0.02)}
    assert judge(curves, progress="rl:regret:min") == [("reward_collapse", "warning")]
    assert str(build_report(judge.path).progress) == (
        "RL (as given), measured by regret (lower is better)"
    )
    assert vitals.check(judge.path, progress="supervised") == []
    with pytest.raises(vitals.UsageError, match="It has regret"):
        vitals.check(judge.path, progress="reward")


def test_the_html_report_follows_a_named_measure(judge):
    assert judge({"regret": after(70, 1, 1 - RISING) + noise(0.02)}) == []
    assert '"overview/evidence"' not in static_report.render(judge.path)
    page = static_report.render(judge.path, "rl:regret:min")
    assert "The reward has collapsed" in page
    assert '"overview/evidence"' in page
    with pytest.raises(vitals.UsageError, match="It has regret"):
        static_report.render(judge.path, "reward")


@pytest.mark.parametrize("progress", ["", "regret", ":max", "rl:", 3])
def test_a_wrong_measure_raises_at_the_call(tmp_path, progress):
    with pytest.raises(vitals.UsageError, match="progress"):
        vitals.start(dir=tmp_path, progress=progress)
    assert not list(tmp_path.iterdir())


def test_a_level_loss_is_no_alarm_while_the_tasks_metric_improves(judge):
    loss = 2.3 + noise(0.01)
    assert judge({"loss": loss}, 3) == [("plateau", "warning")]
    assert ("plateau", "warning") not in judge({"loss": loss, "val_accuracy": RISING}, 3)
    assert build_report(judge.path).progress.metric == "val_accuracy"


def test_a_plateau_is_withdrawn_when_the_loss_falls(judge, capsys):
    loss = 2.3 - np.maximum(T - 80, 0) / 30 + noise(0.01)
    assert judge({"loss": loss}, 4) == []
    assert "withdrawn at step" in capsys.readouterr().err
    stored = "".join(file.read_text() for file in judge.path.rglob("findings.jsonl"))
    assert '"withdrawn"' in stored


def test_a_note_on_an_imported_log_is_withdrawn_too(tmp_path):
    loss = 1 + np.exp(-T / 3) - np.maximum(T - 100, 0) / 60
    rows = [json.dumps({"step": 10 * at, "loss": value}) for at, value in enumerate(loss)]
    for count, kinds in [(100, ["plateau"]), (N, [])]:
        (log := tmp_path / f"{count}.jsonl").write_text("\n".join(rows[:count]))
        assert [finding.kind for finding in vitals.check(log)] == kinds
