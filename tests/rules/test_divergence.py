"""The `divergence` rule, on curves whose course is known. The labels are model-labelled."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from crossing import slow

import tensorvitals as vitals
from tensorvitals.core.findings import Withdrawn
from tensorvitals.rules.engine.runner import RuleRunner

T = np.linspace(0, 1, 600)
FALLING = 1 + 2 * np.exp(-8 * T)


def judge(curves, rows=600, stride=1, noise=0.05, seed=0, kinds=("divergence", "loss_spike")):
    """Return the final findings, and the step at which each alarm was first raised."""
    rng = np.random.default_rng(seed)
    curves = curves if isinstance(curves, dict) else {"loss": curves}
    columns = {
        name: curve[np.linspace(0, len(T) - 1, rows).round().astype(int)]
        * np.exp(noise * rng.standard_normal(rows) * ("loss" in name))
        for name, curve in curves.items()
    }
    found = {}
    told = []

    def report(finding):
        found[finding.kind, finding.step] = finding
        if isinstance(finding, Withdrawn):
            del found[finding.kind, finding.step]
        told.extend([step] * (finding.is_alarm and finding.kind == "divergence"))

    runner = RuleRunner([r for r in vitals.rules.defaults() if r.kind in kinds], [], report)
    for row, step in enumerate(range(0, rows * stride, stride)):
        for name, column in columns.items():
            runner.add_metric(step, name, float(column[row]))
        runner.step_ends(step, is_last=row == rows - 1)
    return list(found.values()), told


def ramp(start, end):
    return np.clip((T - start) / (end - start), 0, 1)


def alarms(findings):
    return [finding.kind for finding in findings if finding.is_alarm]


CLIMBS = {
    "to_a_higher_level": FALLING + 2 * ramp(0.5, 0.7),
    "to_the_end": FALLING + 2.4 * ramp(0.5, 1),
    "ever_faster": FALLING * np.exp(3 * ramp(0.5, 1) ** 1.5),
}
SIZES = [(30, 500, 0.03), (300, 1, 0.15), (120, 10, 0.08), slow(30_000, 1, 0.6)]


@pytest.mark.parametrize(("rows", "stride", "noise"), SIZES)
@pytest.mark.parametrize("shape", CLIMBS)
def test_a_climb_is_one_alarm_at_its_start_in_a_log_of_any_length(shape, rows, stride, noise):
    findings, _ = judge(CLIMBS[shape], rows, stride, noise)
    assert alarms(findings) == ["divergence"]
    start = next(finding.step for finding in findings if finding.is_alarm)
    assert 0.42 <= start / (rows * stride) <= 0.62


def test_a_climb_is_reported_while_it_is_young():
    curves = {"loss": FALLING + 2 * ramp(0.52, 1), "grad_norm": 1 + 100 * ramp(0.52, 1)}
    _, told = judge(curves, noise=0.02)
    assert 312 + 50 <= told[0] <= 312 + 50 + 24


CYCLE = (T * 4) % 1
RESTARTED = np.where(T < 0.6, 1 - T / 0.62, 0.03 + ramp(0.6, 0.8))
HEALTHY = {
    "falling": FALLING,
    "change_of_data": FALLING + 0.8 * (T > 0.5),
    "stages_of_a_curriculum": FALLING + 0.5 * ((T > 0.5) * 1.0 + (T > 0.6) + (T > 0.7)),
    "warm_restarts_without_a_logged_rate": FALLING + 0.6 * (1 - CYCLE),
    "second_warm_up": {"loss": FALLING + 0.6 * ramp(0.6, 0.8), "lr": RESTARTED},
    "near_zero": 3 * np.exp(-20 * T) + 1e-4 + 0.02 * ramp(0.6, 1),
    "negative": FALLING - 1.2 + 2 * ramp(0.5, 1),
    "gan": {"g_loss": CLIMBS["to_the_end"], "d_loss": FALLING},
    "rl": {"loss": CLIMBS["ever_faster"], "reward": T},
    "ramped_weight": {"loss": CLIMBS["to_the_end"], "kl_weight": ramp(0.5, 1)},
    "ramped_part": {"loss": CLIMBS["to_the_end"], "ce_loss": FALLING},
    "harder_augmentation": {"loss": CLIMBS["to_the_end"], "val_acc": T},
}


@pytest.mark.parametrize(("rows", "stride", "noise"), [(60, 100, 0.01), slow(2000, 1, 0.03)])
@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_rise_is_never_reported(name, rows, stride, noise):
    assert judge(HEALTHY[name], rows, stride, noise, kinds=["divergence"]) == ([], [])


EPOCHS = np.floor(T * 5)
RECURRING = {
    "unshuffled_data": FALLING + 0.5 * ((T * 6) % 1),
    "memorising": np.where(EPOCHS, 2.5 * 0.6**EPOCHS * (1 + 0.35 * ((T * 5) % 1)), FALLING + 1),
    "after_a_cut_of_the_rate": FALLING * (1 - 0.4 * (T > 0.5)) + 0.25 * ramp(0.5, 0.9),
}


@pytest.mark.parametrize("name", RECURRING)
def test_a_rise_that_undoes_a_sudden_drop_is_never_reported(name):
    assert judge(RECURRING[name], noise=0.02, kinds=["divergence"]) == ([], [])


def test_a_climb_past_the_level_before_a_drop_is_reported():
    curve = FALLING * (1 - 0.3 * (T > 0.4)) + 1.5 * ramp(0.45, 0.9)
    assert alarms(judge(curve, noise=0.02)[0]) == ["divergence"]


@pytest.mark.parametrize("seed", range(4))
def test_the_stages_of_a_noisy_curriculum_raise_no_alarm(seed):
    curve = FALLING + 0.35 * ((T > 0.5) * 1.0 + (T > 0.6) + (T > 0.7))
    findings, told = judge(curve, 400, 1, 0.12, seed, kinds=["divergence"])
    assert (alarms(findings), told) == ([], [])


@pytest.mark.one_in(2)
@pytest.mark.parametrize(("rows", "noise"), [(300, 0.1), (400, 0.15), (600, 0.2)])
@pytest.mark.parametrize("stages", [4, 8, 240])
def test_a_curriculum_that_doubles_the_loss_is_only_a_note(stages, rows, noise):
    curve = FALLING + np.ceil(stages * ramp(0.5, 0.9)) / stages
    findings, told = judge(curve, rows, 1, noise, kinds=["divergence"])
    assert ([finding.severity for finding in findings], told) == (["note"], [])


def test_a_rise_that_may_be_stages_is_an_alarm_only_if_the_noise_grew():
    curve = FALLING + 0.35 * ((T > 0.5) * 1.0 + (T > 0.6) + (T > 0.7))
    noise = np.random.default_rng(0).standard_normal(len(T))
    steady, _ = judge(curve * np.exp(0.15 * noise), noise=0, kinds=["divergence"])
    assert [finding.severity for finding in steady] == ["note"]
    growing = np.exp(np.where(T > 0.45, 0.15, 0.02) * noise)
    assert alarms(judge(curve * growing, noise=0, kinds=["divergence"])[0]) == ["divergence"]


MILD = FALLING + 0.6 * ramp(0.5, 0.8)
GROWTH = ramp(0.5, 0.8)
EVIDENCE = {
    "none": ({"loss": MILD}, "note"),
    "larger_gradient": ({"loss": MILD, "grad_norm": 1 + 3 * GROWTH}, "note"),
    "far_larger_gradient": ({"loss": MILD, "grad_norm": 1 + 9 * GROWTH}, "warning"),
    "worse_validation": ({"loss": MILD, "val_loss": MILD}, "note"),
    "both": ({"loss": MILD, "val_loss": MILD, "grad_norm": 1 + 3 * GROWTH}, "warning"),
    "gradient_grows_much_later": (
        {"loss": FALLING + 0.6 * ramp(0.4, 0.55), "grad_norm": 1 + 9 * ramp(0.75, 0.9)},
        "note",
    ),
    "doubled_with_a_larger_gradient": (
        {"loss": FALLING + 1.2 * GROWTH, "grad_norm": 1 + 5 * GROWTH},
        "warning",
    ),
    "tripled_with_a_level_gradient": ({"loss": FALLING + 1.8 * GROWTH, "grad_norm": T**0}, "note"),
}


@pytest.mark.parametrize("name", EVIDENCE)
def test_a_moderate_climb_is_an_alarm_only_with_signs_of_damage(name):
    curves, severity = EVIDENCE[name]
    findings, told = judge(curves, 150, 4, 0.02, kinds=["divergence"])
    assert [finding.severity for finding in findings] == [severity]
    assert bool(told) == (severity == "warning")


def test_a_change_of_data_with_larger_gradients_is_not_reported():
    curves = {"loss": HEALTHY["change_of_data"], "grad_norm": 1 + 9 * (T > 0.5)}
    assert judge(curves, 150, 4, 0.02, kinds=["divergence"]) == ([], [])


@pytest.mark.parametrize(("growth", "severity"), [(1.0, "note"), (1.015, "warning")])
def test_a_watched_climb_is_an_alarm_only_if_the_weights_changed(growth, severity):
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    rules = [vitals.rules.Divergence()]
    with vitals.watch(model, optimizer, rules=rules, probes=[], audit=False) as run:
        for step, loss in enumerate(CLIMBS["to_a_higher_level"][::3]):
            optimizer.zero_grad()
            output = model(torch.ones(2)).sum()
            (output - output.detach() + loss + 0.01 * (step % 2)).backward()
            optimizer.step()
            for weight in model.parameters():
                weight.data *= growth
    (finding,) = vitals.load(run.path).findings
    assert finding.severity == severity
    assert ("weights" in finding.message) == finding.is_alarm
    assert vitals.check(run.path) == [finding]


@pytest.mark.parametrize(("longer", "severity"), [(0, "warning"), (20, "note")])
def test_a_growing_gradient_is_no_sign_if_the_inputs_grew(longer, severity):
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    with vitals.watch(model, optimizer, rules=[vitals.rules.Divergence()], audit=False) as run:
        for step, (loss, growth) in enumerate(zip(MILD[::3], GROWTH[::3], strict=True)):
            optimizer.zero_grad()
            gain = torch.full((2,), 1 + 9 * growth)  # a number would be a weight in the loss
            output = (model(torch.ones(2 + int(longer * growth), 2)) * gain).mean()
            (output - output.detach() + loss + 0.01 * (step % 2)).backward()
            optimizer.step()
    assert [finding.severity for finding in run.findings] == [severity]


def test_recovery_leaves_a_curriculum_alone():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.ReLU(), torch.nn.Linear(32, 4))
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    with vitals.watch(model, optimizer, on_fault="recover", audit=False) as run:
        for step in range(250):
            x = torch.randn(256, 8)
            is_noise = torch.rand(256) < 0.1 + max(step - 100, 0) / 250
            y = torch.where(is_noise, torch.randint(4, (256,)), x[:, :4].argmax(1))
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
    assert [(f.kind, f.severity) for f in run.findings] == [("divergence", "note")]


def test_a_steep_fall_does_not_hide_a_jump_in_a_short_log():
    curve = (2.5 + 5.5 * np.exp(-8 * T)) * (1 + (T > 0.48))
    assert alarms(judge(curve, 50, 10, 0.01)[0]) == ["loss_spike"]


def test_a_climb_that_passes_becomes_a_note_and_the_next_is_found():
    twice = FALLING + ramp(0.3, 0.45) - ramp(0.45, 0.5) + 2 * ramp(0.75, 1)
    findings, _ = judge(twice, noise=0.02, kinds=["divergence"])
    assert [finding.severity for finding in findings] == ["note", "warning"]


def test_a_spike_is_an_alarm_again_when_the_climb_that_explained_it_has_passed():
    curve = FALLING + ramp(0.3, 0.5) - ramp(0.6, 0.65)
    curve[330] = 40
    assert alarms(judge(curve, noise=0.02)[0]) == ["loss_spike"]


def test_a_jump_that_stays_is_one_alarm():
    assert alarms(judge(FALLING + 9 * (T > 0.5))[0]) == ["loss_spike"]
    assert alarms(judge(FALLING + 9 * (T > 0.5), noise=0.4)[0]) in (["loss_spike"], ["divergence"])


def test_the_advice_names_the_rate_at_which_a_warm_up_turned_the_loss():
    (finding,), _ = judge({"loss": CLIMBS["to_the_end"], "lr": T / 10}, noise=0.02)
    assert "was rising" in finding.message
    assert 0.04 <= float(finding.advice.split()[-1].rstrip(".")) <= 0.055
