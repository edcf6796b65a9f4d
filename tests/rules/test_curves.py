"""The rules about the loss, on logged values alone."""

import numpy as np
import pytest

import tensorvitals as vitals
from tensorvitals.analysis.check import check

STEPS = np.arange(1500)
FALLING = 0.5 + 2 * np.exp(-STEPS / 400)


@pytest.fixture
def judge(tmp_path):
    def judge(curves, stride=1, **options):
        with vitals.start(dir=tmp_path, **options) as run:
            for step in range(0, len(next(iter(curves.values()))), stride):
                run.log({name: curve[step] for name, curve in curves.items()}, step=step)
        assert check(run.path, options.get("rules")) == run.findings
        return [f for f in run.findings if f.kind != "nonfinite"]

    return judge


def noisy(curve, noise, seed=0):
    return curve * np.exp(noise * np.random.default_rng(seed).standard_normal(len(curve)))


def with_spikes(*steps):
    curve = noisy(FALLING, 0.03)
    curve[list(steps)] = 9
    return curve


def summary(findings):
    return [(finding.kind, finding.severity, finding.step) for finding in findings]


@pytest.mark.parametrize("stride", [1, 25])
@pytest.mark.parametrize("noise", [0.01, 0.1, 0.3])
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.one_in(5)
def test_noisy_healthy_curves_with_gaps_raise_no_alarm(judge, stride, noise, seed):
    loss = noisy(FALLING, noise, seed)
    loss[7::50] = np.nan
    findings = judge({"loss": loss, "val_loss": noisy(FALLING + 0.2, noise, seed + 9)}, stride)
    assert [finding for finding in findings if finding.is_alarm] == []


def test_a_spike_is_one_finding_however_many_losses_show_it(judge):
    curve = with_spikes(600, 601, 640)
    findings = judge({"aux_loss": curve / 3, "loss": curve})
    assert summary(findings) == [("loss_spike", "warning", 600)]
    assert "to 9." in findings[0].message


def test_spikes_far_apart_are_each_reported_up_to_a_limit(judge):
    findings = judge({"loss": with_spikes(200, 400, 600, 800, 1000)})
    assert [finding.step for finding in findings] == [200, 400, 600]


def test_the_threshold_of_a_spike_can_be_raised(judge):
    rules = vitals.rules.defaults(loss_spike={"sigmas": 1000})
    assert judge({"loss": with_spikes(600)}, rules=rules) == []


def test_a_metric_can_be_named_as_the_loss(judge):
    assert judge({"nll": with_spikes(600)}) == []
    findings = judge({"nll": with_spikes(600)}, rules=vitals.rules.defaults(loss="nll"))
    assert summary(findings) == [("loss_spike", "warning", 600)]


def test_a_loss_that_never_falls_is_an_alarm(judge):
    findings = judge({"loss": noisy(np.full(400, 2.3), 0.02)})
    assert summary(findings) == [("plateau", "warning", 0)]


def test_a_loss_that_levels_off_is_a_note(judge):
    (finding,) = judge({"loss": noisy(1 + 2 * np.exp(-STEPS / 30), 0.02)})
    assert (finding.kind, finding.severity) == ("plateau", "note")


def test_the_level_losses_of_a_gan_are_no_alarm(judge):
    flat = np.full(400, 0.7)
    findings = judge({"d_loss": noisy(flat, 0.02), "g_loss": noisy(flat, 0.02, seed=1)})
    assert findings == []


def test_overfitting_names_the_step_of_the_best_checkpoint(judge):
    rising = 1 + ((STEPS - 500) / 600) ** 2
    curves = {"nll": noisy(FALLING, 0.05), "dev": noisy(rising, 0.01)}
    rules = vitals.rules.defaults(loss="nll", validation_loss="dev")
    (finding,) = judge(curves, stride=20, rules=rules)
    assert finding.kind == "overfitting"
    assert 400 <= finding.step <= 600


def test_a_lasting_spike_in_a_sparse_log_is_one_finding(judge):
    curve = noisy(np.linspace(3, 1, 30_000), 0.01)
    curve[20_000:21_000], curve[21_000:22_000] = 9, 90
    assert summary(judge({"loss": curve}, stride=500)) == [("loss_spike", "warning", 20_000)]


def test_the_swings_of_a_gan_are_no_spike(judge):
    swinging = noisy(np.full(150, 0.7), 0.02)
    swinging[100] = 1.6
    assert judge({"lossD": swinging, "lossG": 2 - swinging}) == []


def test_a_spike_in_validation_alone_is_found(judge):
    findings = judge({"loss": FALLING, "valLoss": with_spikes(600, 625)}, stride=25)
    assert summary(findings) == [("loss_spike", "warning", 600)]
    assert "valLoss rose" in findings[0].message


def test_a_spike_in_training_explains_the_one_in_validation(judge):
    findings = judge({"loss": with_spikes(600), "val_loss": with_spikes(625)}, stride=25)
    assert summary(findings) == [("loss_spike", "warning", 600)]


def test_any_of_several_sets_can_overfit_but_no_part_of_a_total(judge):
    rising = 1 + ((STEPS - 500) / 600) ** 2
    sets = {"loss": FALLING, "eval_a_loss": FALLING, "eval_b_loss": rising}
    (finding,) = judge(sets, stride=20)
    assert (finding.kind, "eval_b_loss rose" in finding.message) == ("overfitting", True)
    assert judge(sets | {"eval_loss": FALLING}, stride=20) == []


def test_a_rise_that_passes_was_no_overfitting(judge):
    bump = FALLING + np.exp(-(((STEPS - 700) / 150) ** 2))
    (finding,) = judge({"loss": FALLING, "val_loss": bump}, stride=20)
    assert (finding.kind, finding.severity) == ("overfitting", "note")


def test_a_fall_between_the_first_two_rows_of_a_sparse_log_counts(tmp_path):
    level = noisy(np.full(300, 2.5), 0.003)
    rows = "".join(f"{50 * row + 49},{loss}\n" for row, loss in enumerate([2.75, *level]))
    (tmp_path / "log.csv").write_text(f"step,loss\n{rows}")
    assert [finding for finding in check(tmp_path / "log.csv") if finding.is_alarm] == []


@pytest.mark.parametrize(
    ("progress", "kinds"), [(None, ["overfitting"]), ("rl", []), ("adversarial", [])]
)
def test_a_rising_validation_loss_is_judged_only_where_it_measures_progress(progress, kinds):
    with vitals.start(progress=progress) as run:
        for step in range(300):
            validation = {} if step % 10 else {"val/loss": 1 + abs(step - 100) / 100}
            run.log({"loss": 2 / (1 + step / 20), **validation})
    assert [finding.kind for finding in run.findings] == kinds
