"""Unmodified scripts on the real libraries, under `tensorvitals run`.

Every job also logs to TensorBoard, whose own reader gives the figures that ours must match.
"""

import re
import sys
from pathlib import Path
from typing import NamedTuple

import forked
import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import tensorvitals as vitals
from tensorvitals.analysis.report import build_report

PRELOADED = (
    "diffusers.models.unets.unet_2d",
    "diffusers.training_utils",
    "lightning",
    "sentence_transformers",
    "sklearn.datasets",
    "snntorch.functional",
    "stable_baselines3",
    "tensorboardX",
    "trl.trainer.dpo_trainer",
    "trl.trainer.grpo_trainer",
    "trl.trainer.sft_trainer",
    "tensorvitals.cli",
    "tensorvitals.integrations.watched_models",
    "tensorvitals.session.watch_plan",
)


class Job(NamedTuple):
    """A script with its arguments, and the tags of its figures in TensorBoard."""

    command: str
    kind: str
    progress: str
    losses: tuple[str, ...] = ("loss",)  # one for each optimizer that has its own
    rate: str = "lr"
    grad_norm: str | None = "grad_norm"
    is_trainer: bool = False  # then a tag is not the metric's name, and a loss is a mean


def trainer(command, kind="supervised", progress="eval/loss"):
    return Job(
        command, kind, progress, ("train/loss",), "train/learning_rate", "train/grad_norm", True
    )


def sb3(arguments, *losses):
    return Job(
        f"sb3.py {arguments}", "rl", "rollout/ep_rew_mean", losses, "train/learning_rate", None
    )


JOBS = {
    "sft": trainer("sft.py", progress="eval/mean_token_accuracy"),
    "dpo": trainer("dpo.py", progress="eval/rewards/accuracies"),
    "grpo": trainer("grpo.py", "rl", "train/reward"),
    "moe": trainer("moe.py"),
    "lora": trainer("lora.py"),
    "embeddings": trainer("embeddings.py"),
    "ppo": sb3("--algorithm ppo", "train/loss"),
    "a2c": sb3("--algorithm a2c", "a2c"),
    "dqn": sb3("--algorithm dqn --env moves --steps 3000", "train/loss"),
    "sac": sb3(
        "--algorithm sac --env reach --steps 1200 --lr 5e-3",
        "train/critic_loss",
        "train/actor_loss",
    ),
    "reinforce": Job("reinforce.py", "rl", "reward"),
    "gan": Job("gan.py", "adversarial", "val_mae", ("g_loss", "d_loss"), grad_norm=None),
    "diffusion": Job("diffusion.py", "supervised", "val_loss"),
    "muon": Job("muon.py", "supervised", "val_loss"),
    "spiking": Job("spiking.py", "supervised", "val_accuracy"),
}
# RL differs more from one seed to the next.
RUNS = [(name, seed) for name, job in JOBS.items() for seed in range(3 if job.kind == "rl" else 2)]
FAULTS = {
    "reward_collapse": "sb3.py --steps 20000 --flip-at 10000",
    "entropy_collapse": "sb3.py --steps 5000 --lr 0.1",
    "kl_runaway": "sb3.py --env reach --steps 5000 --lr 0.1",
    "zero_advantage": "grpo.py --steps 40 --pass-mark 5",
}


@pytest.fixture(autouse=True)
def offline_in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")


def run(command):
    script, *arguments = command.split()
    path = Path(__file__).with_name("jobs") / script
    # On a busy machine the steps really do slow down.
    watched = "-m", "tensorvitals", "run", "--name", "job", "--off", "slowdown", path, *arguments
    process = forked.run([sys.executable, *watched], preloaded=PRELOADED)
    assert process.returncode == 0, process.stderr
    assert "VitalsWarning" not in process.stderr
    assert [path.name for path in Path("vitals").iterdir() if path.is_dir()] == ["job"]
    return build_report(Path("vitals"))


def library_log():
    log = {}
    for file in Path("out").rglob("events.out.*"):
        events = EventAccumulator(str(file), {"scalars": 0}).Reload()
        for tag in events.Tags()["scalars"]:
            log[tag] = np.array([event.value for event in events.Scalars(tag)])
    return log


def recorded_series():
    series = {}
    for row in vitals.load("vitals").metrics().to_pylist():
        series.setdefault(row["name"], []).append((row["step"], row["value"]))
    return {name: tuple(map(np.array, zip(*rows, strict=True))) for name, rows in series.items()}


def name_of(job, tag):
    return tag.replace("eval/", "eval_").removeprefix("train/") if job.is_trainer else tag


def close_to(expected):
    return pytest.approx(expected, rel=1e-4, abs=1e-6)


def means(series, steps, since_last=False):
    """Return the mean of each of these steps, or of all steps since the one before."""
    at, values = series
    starts = np.append(-1, steps[:-1]) if since_last else steps - 1
    windows = zip(starts, steps, strict=True)
    return [values[(start < at) & (at <= end)].mean() for start, end in windows]


def assert_has_learned(job, log, report):
    # An accuracy may be at its best by the first evaluation.
    is_supervised = job.kind == "supervised"
    score = -log[job.losses[0]] if is_supervised else log[job.progress] * report.progress.sign
    first, _, last = np.array_split(score, 3)
    assert last.mean() > first.mean()


def assert_collected_once(job, log, series):
    assert {name_of(job, tag) for tag in log} <= series.keys()
    for tag, values in log.items():
        assert series[name_of(job, tag)][1] == close_to(values), tag


def assert_measured_as_logged(job, log, series):
    """Compare what our hooks measured with the library's figures for the same steps."""

    def ours(name, tag, since_last=False):
        return means(series[name], series[name_of(job, tag)][0], since_last)

    objectives = sorted(name for name in series if name.startswith("optimizer/objective"))
    assert len(objectives) >= len(job.losses)
    for tag in job.losses:
        if tag == "a2c":  # it logs only the terms
            total = log["train/policy_loss"] + 0.5 * log["train/value_loss"]
            assert ours("optimizer/objective", "train/policy_loss") == close_to(total)
        else:
            candidates = [ours(name, tag, job.is_trainer) for name in objectives]
            assert close_to(log[tag]) in candidates, tag
    rate = min(name for name in series if name.startswith("optimizer/lr"))
    assert ours(rate, job.rate) == close_to(log[job.rate])
    if job.grad_norm is not None:
        assert ours("optimizer/grad_norm", job.grad_norm) == close_to(log[job.grad_norm])


def assert_headlines_as_logged(job, log, report):
    tags = {name_of(job, tag): tag for tag in log}
    shown = {figure.name: figure for figure in (*report.losses, *report.headlines)}
    for name in shown.keys() & tags.keys():
        values = log[tags[name]]
        assert [shown[name].first, shown[name].last] == close_to([values[0], values[-1]]), name
    assert (report.progress.kind, report.progress.metric) == (job.kind, name_of(job, job.progress))
    assert report.progress.metric in shown
    if len(job.losses) > 1:
        assert sum(loss.module is not None for loss in report.losses) == len(job.losses)
    elif job.losses == ("a2c",):
        assert report.losses[0].name == "optimizer/objective"
    else:
        assert report.losses[0].name == name_of(job, job.losses[0])
    roles = {figure.role: figure for figure in reversed(report.headlines)}
    assert roles["learning_rate"].last == close_to(log[job.rate][-1])
    assert roles["grad_norm"].last > 0
    if job.grad_norm is not None:
        assert roles["grad_norm"].last == close_to(log[job.grad_norm][-1])


@pytest.mark.parametrize(("name", "seed"), RUNS)
def test_healthy_job_raises_no_alarm_and_has_the_librarys_figures(name, seed):
    job = JOBS[name]
    report = run(f"{job.command} --seed {seed}")
    log = library_log()
    series = recorded_series()
    assert_has_learned(job, log, report)
    assert [str(finding) for finding in report.findings if finding.is_alarm] == []
    assert [finding for finding in vitals.check("vitals") if finding.is_alarm] == []
    assert_collected_once(job, log, series)
    assert_measured_as_logged(job, log, series)
    assert_headlines_as_logged(job, log, report)


@pytest.mark.parametrize("kind", FAULTS)
def test_planted_fault_is_named(kind):
    report = run(FAULTS[kind])
    assert kind in [finding.kind for finding in report.findings if finding.is_alarm]


@pytest.mark.parametrize(
    ("strategy", "checked"), [("bfd", "one packed document"), ("wrapped", "one row of the batch")]
)
def test_audit_passes_packed_fine_tuning(strategy, checked):
    script = Path(__file__).with_name("jobs") / "sft.py"
    command = sys.executable, "-m", "tensorvitals", "audit", script, "--packing", strategy
    process = forked.run(command, preloaded=PRELOADED)
    assert process.returncode == 0, process.stdout + process.stderr
    passed = re.findall(r"passed +(\w+)", process.stdout)
    assert {"label_shift", "future_leak", "sample_leak"} <= set(passed)
    assert checked in " ".join(process.stdout.split())
