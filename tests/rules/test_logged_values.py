"""What the rules find in logged values alone. The cases are model-labelled."""

import json

import numpy as np
import pytest

import tensorvitals as vitals

ROWS = np.arange(40)
NOISE = np.exp(0.02 * np.random.default_rng(0).standard_normal(40))
LOSS = (0.5 + 2 * np.exp(-ROWS / 15)) * NOISE
LEVEL = 2.3 * NOISE
NORM = NOISE[::-1]
NAN = np.full(40, np.nan)
ZERO = np.zeros(40)


def then(values, row, later):
    return np.where(row > ROWS, values, later)


def only_at(rows, values, other=None):
    return [value if row in rows else other for row, value in enumerate(values)]


def evaluations(*values):
    spaced = dict(zip(range(39, -1, -(40 // len(values))), values[::-1], strict=False))
    return [spaced.get(row) for row in ROWS]


def rows_of(columns):
    for row in ROWS.tolist():
        values = {name: float(c[row]) for name, c in columns.items() if c[row] is not None}
        yield 10 * (row + 1), values


def save(path, columns):
    lines = (json.dumps({"step": step, **values}) + "\n" for step, values in rows_of(columns))
    path.write_text("".join(lines))
    return path


RISING = evaluations(0.5, 0.6, 0.7, 0.8, 0.9)
BETTER = evaluations(0.3, 0.4, 0.5, 0.55, 0.6)
FAULTY = {
    "overfitting_levels_off": (
        {"loss": LOSS, "eval_loss": evaluations(0.4, 0.5, 0.62, 0.66, 0.65)},
        "overfitting",
        80,
    ),
    "nothing_trained": ({"loss": ZERO, "grad_norm": ZERO}, "no_gradient", 10),
    "zero_loss_without_a_norm": ({"loss": then(LOSS, 20, 0)}, "no_gradient", 210),
    "zero_loss_and_a_stale_norm": (
        {"loss": then(LOSS, 20, 0), "grad_norm": then(NORM, 20, 1.41)},
        "no_gradient",
        210,
    ),
    "gradients_die": ({"loss": then(LOSS, 5, LEVEL), "gnorm": then(NORM, 5, 0)}, "no_gradient", 60),
    "nan_logged_as_zero": (
        {
            "loss": then(LOSS, 19, 0),
            "grad_norm": then(NORM, 19, NAN),
            "eval_loss": evaluations(2, 1, np.nan, np.nan),
        },
        "nonfinite",
        200,
    ),
    "every_update_skipped": ({"loss": LEVEL, "grad_norm": NAN}, "nonfinite", 10),
    "validation_never_finite": (
        {"loss": LOSS, "eval_loss": evaluations(np.nan, np.nan)},
        "nonfinite",
        200,
    ),
    "validation_turns_nan": (
        {"loss": LOSS, "eval_loss": evaluations(2, 1, np.nan, np.nan)},
        "nonfinite",
        300,
    ),
    "nan_with_no_loss": ({"elbo": then(LOSS, 30, NAN), "seconds": ROWS}, "nonfinite", 310),
    "norm_explodes": ({"loss": LOSS, "grad_norm": then(NORM, 25, 1e4)}, "exploding_gradient", 260),
    "norm_is_huge": ({"loss": LOSS, "norm": NORM * 1e8}, "exploding_gradient", 10),
    "five_evaluations": ({"loss": LOSS, "eval_loss": RISING}, "overfitting", 80),
    "best_in_the_middle_of_five": (
        {"loss": LOSS, "eval_loss": evaluations(0.9, 0.6, 0.5, 0.6, 0.75)},
        "overfitting",
        240,
    ),
    "every_term_overfits": (
        {"box_loss": LOSS, "cls_loss": LOSS, "val/box_loss": RISING, "val/cls_loss": RISING},
        "overfitting",
        80,
    ),
    "rate_is_zero": ({"loss": LEVEL, "lr": ZERO}, "bad_schedule", 10),
    "rate_is_negative": (
        {"loss": LOSS, "learning_rate": 3e-4 - ROWS * 1.1e-5},
        "bad_schedule",
        290,
    ),
    "schedule_runs_out": (
        {"loss": then(LOSS, 10, 1.5 * NOISE), "lr": np.maximum(3e-4 * (1 - ROWS / 10), 0)},
        "bad_schedule",
        110,
    ),
}
HEALTHY = {
    "one_nan_norm": {"loss": LOSS, "grad_norm": only_at([17], NAN, 1.0)},
    "overflows_at_the_start": {"loss": LOSS, "grad_norm": then(np.inf, 3, NORM)},
    "mean_norm_with_an_overflow_in_every_epoch": {"loss": LOSS, "grad_norm": NAN},
    "norm_is_not_computed": {"loss": LOSS, "grad_norm": ZERO},
    "one_large_norm": {"loss": LOSS, "grad_norm": only_at([17], NORM * 1e4, 1.0)},
    "norm_of_a_scaled_loss": {"loss": LOSS, "grad_norm": NORM * 65536},
    "grpo": {"loss": ZERO, "grad_norm": NORM, "reward": ROWS / 40},
    "loss_is_rounded_to_zero": {"loss": np.round(2 * 0.5**ROWS, 4)},
    "nan_between_evaluations": {"loss": LOSS, "val_loss": only_at(range(0, 40, 6), LOSS, np.nan)},
    "nan_before_the_first_step": {"loss": then(NAN, 1, LOSS)},
    "term_without_samples": {"mask_loss": only_at([5, 9], NAN, 0.3), "total_loss": LOSS},
    "metric_of_an_absent_class": {"loss": LOSS, "iou_train": then(LOSS, 20, NAN)},
    "undefined_metrics_and_no_loss": {"f1": NAN, "auc": only_at([3, 38, 39], NAN, 0.8)},
    "rate_is_rounded_to_zero": {"loss": LOSS, "lr": ZERO},
    "rate_ends_at_zero": {"loss": LOSS, "lr": np.maximum(3e-4 * (1 - ROWS / 37), 0)},
    "term_rises_and_the_sum_falls": {
        "box_loss": LOSS,
        "cls_loss": LOSS,
        "val/box_loss": RISING,
        "val/cls_loss": evaluations(3, 2.5, 2, 1.8, 1.6),
    },
    "term_rises_and_the_metric_improves": {
        "box_loss": LOSS,
        "cls_loss": LOSS,
        "val/box_loss": RISING,
        "val/cls_loss": RISING,
        "metrics/mAP50": BETTER,
    },
    "too_confident": {"loss": LOSS, "eval_loss": RISING, "eval_accuracy": BETTER},
    "accuracy_creeps_up": {
        "loss": LOSS,
        "eval_loss": RISING,
        "eval_accuracy": evaluations(0.869, 0.874, 0.877, 0.882, 0.884),
    },
    "overall_score_improves": {
        "loss": LOSS,
        "eval_loss": RISING,
        "eval_cat_f1": evaluations(0, 0, 0, 0, 0),
        "eval_overall_f1": BETTER,
    },
    "accuracies_named_by_split": {"train": 0.1 + ROWS / 50, "val": 0.1 + ROWS / 60},
    "five_noisy_evaluations": {"loss": LOSS, "eval_loss": evaluations(0.4, 0.6, 0.5, 0.62, 0.55)},
}


def alarms(findings):
    return [(finding.kind, finding.step) for finding in findings if finding.is_alarm]


@pytest.mark.parametrize("name", FAULTY)
def test_a_fault_in_a_log_is_one_alarm_at_its_step(tmp_path, name):
    columns, *expected = FAULTY[name]
    assert alarms(vitals.check(save(tmp_path / "log.jsonl", columns))) == [tuple(expected)]


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_log_has_no_alarm(tmp_path, name):
    assert alarms(vitals.check(save(tmp_path / "log.jsonl", HEALTHY[name]))) == []


@pytest.mark.parametrize("name", FAULTY)
@pytest.mark.one_in(4)
def test_a_run_that_only_logs_finds_the_same(tmp_path, name):
    columns, *expected = FAULTY[name]
    with vitals.start(dir=tmp_path) as run:
        for step, values in rows_of(columns):
            run.log(values, step=step)
    assert alarms(run.findings) == alarms(vitals.load(run.path).findings) == [tuple(expected)]


def test_losses_named_only_by_their_split_are_judged(tmp_path):
    path = save(tmp_path / "log.jsonl", {"train": LOSS, "val": RISING})
    assert alarms(vitals.check(path)) == alarms(vitals.load(path).findings) == [("overfitting", 80)]


def test_a_logged_norm_is_not_judged_beside_a_watched_model(tmp_path):
    import torch

    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with vitals.watch(model, optimizer, dir=tmp_path, audit=False) as run:
        for step in range(30):
            optimizer.zero_grad()
            model(torch.randn(8, 2)).square().mean().backward()
            optimizer.step()
            run.log(grad_norm=1e6 if step > 20 else 1.0)
    assert alarms(run.findings) == []


def test_each_run_of_a_chart_export_is_judged_and_named(tmp_path):
    runs = {"base": LOSS, "val-split-2": then(LOSS, 30, NAN), "wide": then(LOSS, 30, NAN)}
    lines = [",".join(["Step", *(f"{run} - train/loss" for run in runs)])]
    lines += [",".join(map(str, row)) for row in zip(ROWS, *runs.values(), strict=True)]
    (tmp_path / "export.csv").write_text("\n".join(lines) + "\n")
    findings = vitals.load(tmp_path / "export.csv").findings
    assert [(f.severity, f.step, f.where) for f in findings] == [
        ("error", 30, "val-split-2"),
        ("error", 30, "wide"),
    ]
    assert "(run wide)" in findings[1].message
