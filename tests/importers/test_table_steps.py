"""Which step and which run each value of a table belongs to."""

import json

import tensorvitals as vitals
from tensorvitals.analysis.open_path import open_reader


def series(path, name):
    return [(row["step"], row["value"]) for row in vitals.load(path).metrics(name).to_pylist()]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def test_stable_baselines_counts_timesteps(tmp_path):
    path = tmp_path / "progress.csv"
    path.write_text("time/iterations,train/loss,time/total_timesteps\n1,,512\n2,0.5,1024\n")
    assert series(path, "train/loss") == [(1024, 0.5)]


def test_validation_rows_that_count_epochs_are_put_at_the_end_of_the_epoch(tmp_path):
    rows = []
    for epoch in (1, 2):
        rows += [{"loss": 1.0, "epoch": epoch, "step": 40 * epoch - back} for back in (20, 0)]
        rows.append({"acc": epoch / 4, "loss": 2.0, "step": epoch})
    path = write_rows(tmp_path / "scalars.json", rows)
    assert series(path, "acc") == [(40, 0.25), (80, 0.5)]
    assert series(path, "val/loss") == [(40, 2.0), (80, 2.0)]
    assert series(path, "loss") == [(20, 1.0), (40, 1.0), (60, 1.0), (80, 1.0)]


def test_validation_batches_do_not_count_as_steps_of_the_epoch(tmp_path):
    rows = [
        {"mode": mode, "epoch": epoch, "iter": batch, "loss": 1.0}
        for epoch in (1, 2)
        for mode, batch in [("train", 50), ("train", 100), ("val", 7)]
    ]
    path = write_rows(tmp_path / "log.json", rows)
    assert [step for step, _ in series(path, "train/loss")] == [50, 100, 150, 200]
    assert [step for step, _ in series(path, "val/loss")] == [100, 200]


def test_a_wandb_chart_has_a_run_in_each_column(tmp_path):
    names = [f"{run} - loss{end}" for run in ("a", "b - 2") for end in ("", "__MIN", "__MAX")]
    path = tmp_path / "export.csv"
    path.write_text(f"Step,{','.join(names)}\n0,1,1,1,2,2,2\n1,3,3,3,,,\n")
    assert open_reader(path).compared_runs() == {"a": ["a - loss"], "b - 2": ["b - 2 - loss"]}
    assert vitals.load(path).metrics()["value"].to_pylist() == [1, 2, 3]
    path.write_text("Step,train - loss,val - loss\n0,1,2\n")
    assert open_reader(path).compared_runs() == {}
