"""The layer map, against plain loops in float64."""

import shutil

import numpy as np
import pytest
from recorded import describe, rows_of, start

from tensorvitals.analysis import layer_details
from tensorvitals.analysis.layer_map import layer_extremes, layer_history, layer_map
from tensorvitals.analysis.step_bins import HAS_INF, HAS_NAN
from tensorvitals.core.errors import UsageError
from tensorvitals.core.records import HistogramRecord, SeriesKey, UnitActivity
from tensorvitals.store import RunReader
from tensorvitals.store.format import parquet_segment
from tensorvitals.store.read.step_set import ALL_STEPS, StepSet

# As in training: a module's output follows its parts', and gradients come in reverse.
SERIES = [
    SeriesKey(name, signal, 0, "train")
    for signal, names in [
        ("output", ["stem", "block.z", "block.a", "block", ""]),
        ("output_grad", ["block.a", "block.z", "stem"]),
        ("weight", ["block.a.weight", "stem.weight"]),
        ("update", ["stem.weight", "block.a.weight"]),
    ]
    for name in names
]
OUTPUTS = {"stem": 0, "block": 3, "block.z": 1, "block.a": 2, "": 4}


def tensors(step, rank=0, events=None):
    values = np.random.default_rng([step, rank]).normal(1, 0.2, (len(SERIES), 8))
    values *= np.arange(1, len(SERIES) + 1)[:, None]
    values[:, : step % 3] = 0
    for (at, index), factor in (events or {}).items():
        if at == step:
            values[index, 3:] *= factor
    return values


def record(writer, steps, rank=0, events=None):
    for step in steps:
        writer.add_rows(rows_of(step, tensors(step, rank, events)))
        if step % 16 == 15:
            writer.flush()
    writer.flush()


def run(folder, steps, rank=0, events=None, **options):
    writer = start(folder, series=SERIES, rank=rank, **options)
    record(writer, steps, rank, events)
    writer.close("finished", last_step=None)
    return RunReader(writer.path)


def column_of(found, step):
    (column,) = np.flatnonzero((found.first <= step) & (step <= found.last))
    return column


@pytest.mark.parametrize("statistic", ["rms", "std", "mean", "min", "abs_max", "zeros"])
def test_a_column_for_each_step_holds_that_steps_statistic(tmp_path, statistic):
    found = layer_map(run(tmp_path, range(20)), statistic=statistic, first=3, last=15)

    def plain(values):
        others = {"abs_max": abs(values).max(), "zeros": (values == 0).mean()}
        return (describe(values) | others)[statistic]

    assert [one.name for one in found.series] == list(OUTPUTS)
    assert found.first.tolist() == found.last.tolist() == list(range(3, 16))
    expected = [[plain(tensors(step)[i]) for step in range(3, 16)] for i in OUTPUTS.values()]
    np.testing.assert_allclose(found.values[statistic], expected, rtol=1e-12)


def test_every_signal_is_in_the_order_of_the_forward_pass(tmp_path):
    reader = run(tmp_path, range(3))
    names = [[one.name for one in layer_map(reader, s).series] for s in ("output_grad", "weight")]
    assert names == [["stem", "block.z", "block.a"], ["stem.weight", "block.a.weight"]]


def test_an_update_is_divided_by_its_own_weight(tmp_path):
    found = layer_map(run(tmp_path, range(9)), "update", "update_ratio")
    rms = np.array([np.sqrt((tensors(step) ** 2).mean(1)) for step in range(9)]).T
    np.testing.assert_allclose(found.values["update_ratio"], [rms[10] / rms[9], rms[11] / rms[8]])


@pytest.mark.parametrize("columns", [3, 16, 50, 512])
def test_a_one_step_spike_dip_nan_or_inf_shows_at_any_width(tmp_path, columns):
    events = {(77, 0): 50, (131, 1): 1e-3, (201, 2): np.nan, (9, 4): np.inf}
    found = layer_map(run(tmp_path, range(300), events=events), columns=columns)

    assert len(found.first) <= columns
    assert [found.first[0], *(found.last + 1)] == [*found.first, 300]
    for step, index, row in [(77, 0, 0), (131, 1, 2)]:
        exact = describe(tensors(step, events=events)[index])["rms"]
        assert found.values["rms"][row, column_of(found, step)] == pytest.approx(exact)
    expected = np.zeros_like(found.flags)
    expected[3, column_of(found, 201)], expected[4, column_of(found, 9)] = HAS_NAN, HAS_INF
    assert found.flags.tolist() == expected.tolist()


def test_one_ranks_event_shows_among_all_ranks_and_not_in_another(tmp_path):
    events = {(5, 0): 50, (7, 0): np.nan}
    run(tmp_path, range(12), job="a")
    reader = run(tmp_path, range(12), rank=1, events=events, job="a")
    merged, first = layer_map(reader), layer_map(reader, rank=0)

    assert merged.values["rms"][0, 5] == pytest.approx(describe(tensors(5, 1, events)[0])["rms"])
    assert first.values["rms"][0, 5] == pytest.approx(describe(tensors(5)[0])["rms"])
    assert (np.argwhere(merged.flags).tolist(), first.flags.any()) == ([[0, 7]], False)


def test_merged_steps_fill_every_column_that_they_cover(tmp_path):
    reader = run(tmp_path, range(500), events={(21, 0): np.nan}, disk_budget=2**18)
    stored = [row for row in reader.rows("stats").to_pylist() if row["name"] == "stem"]
    assert stored[0]["last_step"] > stored[0]["step"]
    found = layer_map(reader, first=2)

    for step in range(2, 500):
        (row,) = (
            r for r in stored if r["signal"] == "output" and r["step"] <= step <= r["last_step"]
        )
        assert found.values["rms"][0, step - 2] == row["rms"]
        assert found.flags[0, step - 2] == (row["step"] <= 21 <= row["last_step"])


def test_a_live_run_is_followed_without_reading_a_sealed_file_twice(tmp_path, monkeypatch):
    writer = start(tmp_path, series=SERIES, disk_budget=2**22)
    record(writer, range(150))
    read, reads = parquet_segment.read, []
    monkeypatch.setattr(
        parquet_segment, "read", lambda file, *more: reads.append(file) or read(file, *more)
    )
    layer_map(RunReader(writer.path))
    earlier = len(reads)
    record(writer, range(150, 260))
    found = layer_map(RunReader(writer.path))
    writer.close("finished", last_step=None)

    assert 0 < earlier < len(reads) == len(set(reads))
    expected = [describe(tensors(step)[0])["rms"] for step in range(260)]
    np.testing.assert_allclose(found.values["rms"][0], expected)


def test_steps_that_were_resumed_over_or_deleted_are_forgotten(tmp_path):
    assert layer_map(run(tmp_path, range(20), events={(15, 0): np.nan})).flags.any()
    assert not layer_map(run(tmp_path, range(10, 20), resume=True, step=10)).flags.any()
    shutil.rmtree(tmp_path / "run")
    assert not layer_map(run(tmp_path, range(20))).flags.any()


def test_regular_gaps_are_closed_and_a_long_one_stays_blank(tmp_path):
    steps = [*range(0, 100, 10), *range(200, 300, 10)]
    found = layer_map(run(tmp_path, steps))
    assert found.first[~np.isnan(found.values["rms"][0])].tolist() == steps
    assert 150 in found.first
    assert 5 not in found.first


@pytest.mark.parametrize("columns", [4, 30, 512])
def test_each_value_and_nan_has_the_step_that_it_was_read_in(tmp_path, columns):
    steps = [*range(3, 9), *range(19, 300, 16)]
    events = {(83, 0): 50, (131, 1): np.nan, (115, 1): np.inf}
    found = layer_map(run(tmp_path, steps, events=events), columns=columns)

    assert found.read.tolist() == steps
    filled = ~np.isnan(found.values["rms"][0])
    assert {*found.first[filled], *found.last[filled]} <= set(steps)
    at = found.steps["rms"][0, filled]
    expected = [describe(tensors(step, events=events)[0])["rms"] for step in at]
    np.testing.assert_allclose(found.values["rms"][0, filled], expected)
    assert 83 in at
    assert found.steps["rms"][found.flags & HAS_NAN > 0].tolist() == [131]


@pytest.mark.slow
def test_extremes_agree_with_pandas_over_merged_and_binned_steps_of_two_ranks(tmp_path):
    zoom = (21, 1150)
    for rank in (0, 1):
        reader = run(tmp_path, range(0, 1200, 3), rank, job="a", disk_budget=2**18)
    rows = reader.rows("stats").to_pandas().query("signal == 'output'")
    assert (rows.last_step > rows.step).any()
    rows["abs_max"] = np.maximum(-rows["min"], rows["max"])
    inside = rows[(rows.last_step >= zoom[0]) & (rows.step <= zoom[1])]

    for statistic in ("rms", "abs_max", "mean"):
        found = layer_extremes(reader, "output", statistic, first=zoom[0], last=zoom[1])
        assert [one.series.name for one in found] == list(OUTPUTS)
        for one in found:
            own = inside[inside.name == one.series.name]
            low, high = own.loc[own[statistic].idxmin()], own.loc[own[statistic].idxmax()]
            assert (one.least, one.least_at) == (low[statistic], (low.step, low.last_step))
            assert one.greatest == high[statistic]
            assert one.greatest_at == (high.step, high.last_step)

    for near, step in [(1190, 1191), (10**9, 1197), (10, 10)]:
        (stem, *_) = layer_extremes(reader, "output", "rms", near=near)
        own = rows[(rows.name == "stem") & (rows.step <= step) & (rows.last_step >= step)]
        assert (stem.least, stem.greatest) == (own.rms.min(), own.rms.max())


def test_a_layers_history_has_its_weights_and_the_range_of_each_bucket(tmp_path):
    found = layer_history(run(tmp_path, range(32)), "stem", columns=4)
    values = np.array([tensors(step)[0] for step in range(32)]).reshape(4, -1)

    assert [one.signal for one in found.series] == ["output", "output_grad", "weight", "update"]
    assert found.values["min"][0].tolist() == values.min(1).tolist()
    assert found.values["max"][0].tolist() == values.max(1).tolist()


def test_no_rows_make_an_empty_map_and_a_wrong_argument_an_error(tmp_path):
    reader = run(tmp_path, range(5))
    for found in (layer_map(reader, "buffer"), layer_map(reader, first=90, last=3)):
        assert found.values["rms"].size == len(found.first) == 0
    with pytest.raises(UsageError, match="no statistic 'median'"):
        layer_map(reader, statistic="median")
    with pytest.raises(UsageError, match="signal 'update'"):
        layer_map(reader, statistic="update_ratio")


def test_histograms_and_units_agree_with_the_values(tmp_path):
    values = np.random.default_rng(0).normal(0.5, 2, 100_000).astype(np.float32)
    bins, counts = np.unique(values.view(np.uint32) >> 21, return_counts=True)
    active = np.where(np.arange(200) == 31, 0, 0.5).astype(np.float32)
    writer = start(tmp_path, series=SERIES)
    writer.add_detail(HistogramRecord(4, 0, bins.astype(np.int16), counts))
    writer.add_detail(UnitActivity(4, 0, 32, active, active))
    writer.close("finished", last_step=None)
    reader = RunReader(writer.path)

    found = layer_details.histograms(reader, SERIES[0], 0, StepSet.between(20, 30))  # the nearest
    edges = [*found.lower[::-1], found.upper[0]]
    expected = np.histogram(values, edges)[0][::-1] / len(values)
    np.testing.assert_allclose(found.shares[:, 0], expected, atol=0.003)
    units = layer_details.units(reader, SERIES[0], 0, ALL_STEPS)
    assert (units.count, units.silent.tolist()) == (200, [1])
    assert units.active[-2:, 0].tolist() == [0.5, 0]
    assert layer_details.histograms(reader, SERIES[1], 0, ALL_STEPS) is None
    assert layer_details.units(reader, SERIES[1], 0, ALL_STEPS) is None
