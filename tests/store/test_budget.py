import numpy as np
import pytest
from recorded import (
    add_details,
    assert_describes,
    finding,
    quick_rows,
    rows_of,
    start,
    tensor,
)

from tensorvitals import load
from tensorvitals.core.records import MetricsRecord, SeriesKey
from tensorvitals.core.utils.console import VitalsWarning
from tensorvitals.store import History, RunReader

BUDGET = 200_000
STEPS = 3000
ALARM = 700


def layer_bytes(run):
    files = [f for table in ("stats", "histograms", "units") for f in run.rglob(f"{table}/*")]
    return sum(file.stat().st_size for file in files)


def eventful_tensor(step):
    special = {100: [1e9, 1], 205: [np.nan, 2, -np.inf], 300: [np.nan]}
    return np.array(special.get(step, tensor(step, 0) + 1e4))


@pytest.fixture(scope="module")
def merged_run(tmp_path_factory):
    series = [SeriesKey(name, "output", 0, "train") for name in ("z", "a")]
    writer = start(tmp_path_factory.mktemp("runs"), series=series, disk_budget=BUDGET)
    for step in range(STEPS):
        writer.add_rows(rows_of(step, [eventful_tensor(step), [np.nan]]))
        writer.add_metrics(MetricsRecord(step, 0.0, ("loss",), (float(step),)))
        if step % 10 == 0:
            add_details(writer, step, units=100)
        if step == ALARM:
            writer.add_finding(finding(step=step))
    writer.close(last_step=STEPS - 1)
    return load(writer.path)


def test_budget_holds_and_metrics_are_not_thinned(merged_run):
    assert BUDGET / 4 < layer_bytes(merged_run.path) <= BUDGET
    assert merged_run.metrics()["value"].to_pylist() == list(range(STEPS))


def test_merged_buckets_cover_every_step_once_with_exact_statistics(merged_run):
    rows = merged_run.stats("z").to_pylist()
    assert len(rows) < STEPS / 2
    assert [row["step"] for row in rows] == [0, *(row["last_step"] + 1 for row in rows[:-1])]
    for row in rows:
        steps = range(row["step"], row["last_step"] + 1)
        assert row["calls"] == len(steps)
        assert_describes(row, np.concatenate([eventful_tensor(step) for step in steps]))


def test_bucket_keeps_execution_order_and_has_no_statistics_without_finite_values(merged_run):
    first, second = merged_run.stats(steps=101).to_pylist()
    assert (first["name"], first["max"]) == ("z", 1e9)
    assert second["step"] < second["last_step"]
    assert_describes(second, [np.nan] * second["calls"])


def test_recent_steps_and_those_around_an_alarm_stay_whole(merged_run):
    whole = {step.step for step in History(RunReader(merged_run.path)) if len(step.rows)}
    assert whole >= {*range(ALARM - 16, ALARM + 17), *range(STEPS - 50, STEPS)}
    assert whole.isdisjoint(range(ALARM - 100, ALARM - 20))


def test_details_are_thinned_but_keep_the_first_the_alarm_and_the_last(merged_run):
    rows = [row for row in merged_run.units().to_pylist() if row["unit"] == 0]
    assert {0, ALARM - 10, ALARM, ALARM + 10, STEPS - 10} <= {row["step"] for row in rows}
    assert len(rows) < STEPS / 10
    assert all(row["abs_mean"] == row["step"] for row in rows)


@pytest.mark.parametrize("every", [1, 100])
def test_budget_covers_all_attempts_together(tmp_path, every):
    for attempt in range(3):
        writer = start(tmp_path, resume=True, disk_budget=BUDGET)
        for index in range(1000):
            writer.add_rows(quick_rows((1000 * attempt + index) * every))
        writer.close(last_step=None)
        assert layer_bytes(writer.path) <= BUDGET
    assert sum(load(tmp_path).stats("stem")["calls"].to_pylist()) == 3000


def test_damaged_file_is_not_merged_into_good_ones(tmp_path):
    writer = start(tmp_path, disk_budget=BUDGET)
    for step in range(2000):
        writer.add_rows(quick_rows(step))
        if step == 200:
            writer.flush()
            (victim,) = writer.path.rglob("stats/000001-*")
            victim.write_bytes(victim.read_bytes().replace(b"stem", b"stim"))
    writer.close(last_step=1999)
    assert layer_bytes(writer.path) <= BUDGET
    with pytest.warns(VitalsWarning, match=victim.name):
        assert "stim" not in load(tmp_path).stats()["name"].to_pylist()
