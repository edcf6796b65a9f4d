import math

import numpy as np
import pytest
from recorded import finding, quick_rows, rows_of, start

from tensorvitals.analysis.overhead import Overhead
from tensorvitals.analysis.report import CoverageGap, build_report
from tensorvitals.core.records import OBJECTIVE, MetricsRecord, SeriesKey
from tensorvitals.store.format import parquet_segment

NAN = math.nan


def report_of(folder, steps, tensors_at, findings=()):
    """Record `tensors_at(step)`, which maps "name signal" to values."""
    series = [SeriesKey(*key.split(), 0, "train") for key in tensors_at(0)]
    writer = start(folder, series=series, disk_budget=2**20)
    for step in range(steps):
        writer.add_rows(rows_of(step, list(tensors_at(step).values())))
    for one in findings:
        writer.add_finding(one)
    writer.close(last_step=steps - 1)
    return build_report(folder)


def reasons(report):
    return [(layer.name, layer.reason) for layer in report.layers]


def test_each_reason_names_the_one_layer_that_shows_it_most(tmp_path):
    def tensors_at(step):
        late = step >= 10
        return {
            "calm output": [1, -1],
            "rising output": [5 if late else 1],
            "soaring output": [40 if late else 2],
            "dead output": [0] * 19 + [1],
            "a.weight weight_grad": [1e-4 if late else 1],
            "a.weight weight": [2],
            "b.weight weight": [4],
            "b.bias weight": [1e-6],
            "a.weight update": [0.02],
            "b.weight update": [0.0004],
            "b.bias update": [1e-6],
        }

    assert reasons(report_of(tmp_path, 20, tensors_at)) == [
        ("soaring", "output grew most, 20× (rms 2 to 40)"),
        ("a.weight", "gradient shrank most, 10,000× (rms 1 to 0.0001)"),
        ("dead", "output is 95% zeros"),
        ("a.weight", "largest update, 1.0e-02 of its weight a step"),
        ("b.weight", "smallest update, 1.0e-04 of its weight a step"),
    ]


@pytest.mark.parametrize("onset", [3, 150, 299])
def test_after_a_nan_flood_only_its_source_and_what_led_to_it_are_listed(tmp_path, onset):
    def tensors_at(step):
        return {
            "early output": [NAN if step > onset else 100 if step == onset - 1 else 1],
            "source output": [1, NAN if step >= onset else 1],
            "downstream output": [NAN if step >= onset else 1],
        }

    assert reasons(report_of(tmp_path, 300, tensors_at)) == [
        ("source", f"first to go non-finite: NaN in 1 of 2 values of its output at step {onset}"),
        ("early", f"output grew most, 100× by step {onset - 1} (rms 1 to 1e+02)"),
    ]


def test_masks_masked_labels_and_scaler_overflows_are_no_reason(tmp_path):
    def tensors_at(step):
        return {
            "labels input": [1, NAN],
            "scores output": [1, -math.inf],
            "w weight_grad": [1e30, math.inf, NAN] if step == 19 else [1, 1, 1],
        }

    assert reasons(report_of(tmp_path, 20, tensors_at)) == []


def test_finding_decides_who_made_a_nan(tmp_path):
    def tensors_at(step):
        return dict.fromkeys(["child output", "parent output"], (NAN if step == 4 else 1,))

    report = report_of(tmp_path, 20, tensors_at, [finding(step=4, where="parent")])
    assert [layer.name for layer in report.layers] == ["parent"]


def test_report_decodes_no_more_files_of_a_longer_run(tmp_path, monkeypatch):
    counts = []
    for steps in (300, 3000):
        writer = start(tmp_path, str(steps), disk_budget=2**21)
        for step in range(steps):
            writer.add_rows(quick_rows(step))
        writer.close(last_step=steps - 1)
        with monkeypatch.context() as patch:
            files = []
            patch.setattr(
                parquet_segment,
                "read",
                lambda s, f=files, r=parquet_segment.read: f.append(s) or r(s),
            )
            build_report(writer.path)
        counts.append(len(files))
    assert 0 < counts[1] <= counts[0]


def test_losses_are_summed_up_and_one_nan_stays_visible(tmp_path):
    writer = start(tmp_path)
    for step in range(400):
        loss = NAN if step == 205 else abs(step - 300) + 1.0
        for name, value in [("aux_loss", 0.0), ("loss", loss), ("loss_scale", 2.0)]:
            writer.add_metrics(MetricsRecord(step, 0.0, (name,), (value,)))
    writer.add_metrics(MetricsRecord(399, 0.0, ("val/loss",), (7.0,)))
    writer.close(last_step=399)
    loss, validation = build_report(tmp_path).losses
    assert (loss.name, loss.first, loss.last, loss.nonfinite) == ("loss", 301, 100, 1)
    assert (loss.best, loss.best_step) == (1, 300)
    assert np.flatnonzero(np.isnan(loss.curve)).tolist() == [20]
    assert (validation.name, validation.last) == ("val/loss", 7)


def test_objective_stands_in_for_a_loss_that_was_not_logged(tmp_path):
    writer = start(tmp_path)
    writer.add_metrics(MetricsRecord(0, 0.0, (OBJECTIVE,), (2.0,)))
    writer.close(last_step=0)
    assert [loss.name for loss in build_report(tmp_path).losses] == [OBJECTIVE]


def test_cost_of_a_step_leaves_out_the_first_steps_and_other_one_off_work(tmp_path):
    writer = start(tmp_path)
    first = {"steps": 66, "wall_seconds": 9, "hook_seconds": 1.264, "writer_seconds": 0.3}
    totals = {"steps": 166, "wall_seconds": 19, "hook_seconds": 1.664, "writer_seconds": 0.4}
    writer.add_event("cost", totals | {"first_steps": first, "one_off_seconds": {"audit": 2}})
    writer.close(last_step=None)
    cost = build_report(tmp_path).cost
    assert (cost.share, cost.hook_ms_per_step) == pytest.approx((0.05, 4))
    assert cost.one_off_seconds == pytest.approx({"audit": 2, "first steps": 1})


def test_cost_adds_up_attempts_and_coverage_is_the_latest_grouped_by_reason(tmp_path):
    for reason in ("old", "compiled"):
        writer = start(tmp_path, resume=True)
        cost = {"steps": 100, "wall_seconds": 10, "hook_seconds": 0.4, "writer_seconds": 0.1}
        writer.add_event("cost", cost)
        gaps = [{"name": name, "signal": "output", "reason": reason} for name in "ab"]
        writer.add_event("coverage", {"gaps": gaps})
        writer.close(last_step=None)
    report = build_report(tmp_path)
    assert report.cost == Overhead(0.05, 4, 1)
    assert report.uncovered == [CoverageGap("compiled", ["a", "b"], ["output"])]
