"""What makes long runs and many ranks cheap, in counts and bytes. benchmarks/scale.py times it."""

import gc
import platform
import re
import tracemalloc
from pathlib import Path

import duckdb
import numpy as np
import pytest
from recorded import SERIES, add_details, output_of, rows_of, start

from tensorvitals import load
from tensorvitals.analysis import findings, layer_details, notable_layers
from tensorvitals.analysis.layer_map import layer_history, layer_map
from tensorvitals.analysis.report import build_report
from tensorvitals.analysis.step_bins import HAS_NAN
from tensorvitals.core.records import ROW, MetricsRecord, SeriesKey, UnitActivity
from tensorvitals.dashboard.cache import ResponseCache
from tensorvitals.dashboard.findings import findings_for
from tensorvitals.dashboard.request import ApiRequest
from tensorvitals.dashboard.run_registry import RunRegistry
from tensorvitals.store import RunReader
from tensorvitals.store.format import parquet_segment, schemas
from tensorvitals.store.read.step_set import ALL_STEPS, StepSet

BUDGET, STEPS, SPIKE_STEP, NAN_STEP = 2**20, 2000, 101, 703
OUTPUTS = [SeriesKey(f"layer{index}", "output", 0, "train") for index in range(20)]


def level_rows(step, rms=1.0, nan_in=()):
    rows = np.zeros(len(OUTPUTS), ROW)
    rows["step"], rows["series"], rows["calls"], rows["count"] = step, range(len(rows)), 1, 10
    for name in ("min", "max", "mean", "rms", "abs_mean"):
        rows[name] = rms
    rows["nans"][list(nan_in)] = 1
    return rows.tobytes()


def spy(monkeypatch, owner, name):
    calls, function = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: calls.append(args) or function(*args))
    return calls


@pytest.fixture(scope="module")
def long_run(tmp_path_factory):
    """The run, the bytes on disk and in memory after each tenth, and the files `close` wrote."""
    writer = start(tmp_path_factory.mktemp("runs"), series=OUTPUTS, disk_budget=BUDGET)
    disk, memory = [], []
    tracemalloc.start()
    try:
        for step in range(STEPS):
            rms = np.where((np.arange(len(OUTPUTS)) == 3) & (step == SPIKE_STEP), 100, 1)
            writer.add_rows(level_rows(step, rms, [5] if step == NAN_STEP else []))
            if (step + 1) % (STEPS // 10) == 0:
                writer.flush()
                gc.collect()
                disk.append(sum(file.stat().st_size for file in writer.path.rglob("stats/*")))
                store = tracemalloc.Filter(True, "*/tensorvitals/store/*")
                traces = tracemalloc.take_snapshot().filter_traces([store]).traces
                memory.append(sum(trace.size for trace in traces))
    finally:
        tracemalloc.stop()
    with pytest.MonkeyPatch.context() as patch:
        written = spy(patch, parquet_segment, "write")
        writer.close(last_step=STEPS - 1)
    return writer.path, disk, memory, written


def test_disk_and_memory_stop_growing_and_close_writes_only_the_end(long_run):
    _, disk, memory, written = long_run
    assert BUDGET / 2 < disk[3] <= max(disk) <= BUDGET
    assert max(memory[5:]) < 1.5 * max(memory[:5])
    assert len(written) <= 2


def test_one_steps_spike_and_nan_show_after_their_steps_were_merged(long_run):
    path = long_run[0]
    (spike,) = load(path).stats("layer3", steps=SPIKE_STEP).to_pylist()
    (nan,) = load(path).stats("layer5", steps=NAN_STEP).to_pylist()
    assert min(spike["calls"], nan["calls"]) > 1
    assert (spike["max"], nan["nans"]) == (100, 1)

    def steps_where(cells, is_marked):
        rows, columns = np.nonzero(is_marked)
        return set(rows.tolist()), cells.first[columns].min(), cells.last[columns].max()

    for statistic, height in [("abs_max", 100), ("rms", (1 + 9999 / spike["calls"]) ** 0.5)]:
        cells = layer_map(RunReader(path), statistic=statistic)
        values = cells.values[statistic]
        assert values.max() == pytest.approx(height)
        assert steps_where(cells, values > 1.01) == ({3}, spike["step"], spike["last_step"])
        assert steps_where(cells, cells.flags == HAS_NAN) == ({5}, nan["step"], nan["last_step"])
    assert layer_history(RunReader(path), "layer3").values["max"].max() == 100


def test_layer_map_notices_damage_in_a_column_that_it_does_not_decode(tmp_path):
    writer = start(tmp_path, series=OUTPUTS)
    writer.add_rows(rows_of(0, [[1.0]]))
    writer.close(last_step=0)
    (file,) = writer.path.rglob("stats/*")
    fingerprint = (2**63).to_bytes(8, "little")
    file.write_bytes(file.read_bytes().replace(fingerprint, b"\1" + fingerprint[1:]))
    reader = RunReader(writer.path, warn=False)
    assert not layer_map(reader).series
    assert list(reader.damage.values()) == ["its checksum does not match"]


def test_layer_map_tells_series_apart_when_files_have_the_same_labels(tmp_path):
    series = [SeriesKey(name, "output", slot, "train") for slot in (0, 1) for name in "ab"]
    files = [[0, 1], [0, 1], [0, 3], [1, 0], [3, 2], [0, 1, 2, 3], [0, 3], [2]]
    expected = np.full((len(series), len(files)), np.nan)
    for step, present in enumerate(files):
        expected[present, step] = np.add(present, 10 * step + 1)
        rows = np.frombuffer(rows_of(step, [[v] for v in expected[present, step]]), ROW).copy()
        rows["series"] = present
        writer = start(tmp_path, series=series, resume=True)
        writer.add_rows(rows.tobytes())
        writer.close(last_step=step)
    cells = layer_map(RunReader(writer.path))
    np.testing.assert_array_equal(cells.values["rms"], expected[[*map(series.index, cells.series)]])
    assert len(cells.series) == len(series)


def record_details(folder, count, every=1, **options):
    """Three steps fill a file of units."""
    writer = start(folder, **options)
    for step in range(0, count * every, every):
        add_details(writer, step, units=1100)
    writer.close(last_step=None)
    return RunReader(writer.path)


@pytest.mark.parametrize(("first", "last"), [(0, 60), (10, 50), (20, 28), (90, 99), (7, 7)])
def test_only_the_files_of_units_that_are_shown_are_decoded_whole(
    tmp_path, monkeypatch, first, last
):
    monkeypatch.setattr(layer_details, "_MAX_STEPS", 5)
    reader = record_details(tmp_path, 61, disk_budget=2**20)
    reads = spy(monkeypatch, parquet_segment, "read")
    found = layer_details.units(reader, SERIES[1], 0, StepSet.between(first, last))
    # Of a narrow choice, the eight nearest steps are shown.
    near = sorted(range(61), key=lambda step: max(first - step, step - last, 0))
    near = near[: max(min(last, 60) + 1 - first, 8)]
    assert len(set(found.steps)) == 5
    assert set(found.steps) <= set(near)
    assert found.steps[[0, -1]] == pytest.approx([min(near), max(near)], abs=2)
    assert np.diff(found.abs_mean[0]) == pytest.approx(np.diff(found.steps), rel=1e-4)
    assert len([file for file, columns in reads if columns is None]) <= 5


def test_units_that_are_in_few_files_of_many_are_all_found(tmp_path, monkeypatch):
    monkeypatch.setattr(layer_details, "_MAX_STEPS", 5)
    writer = start(tmp_path, disk_budget=2**20)
    for step in range(61):
        add_details(writer, step, units=1100)
        if step in (7, 22, 38):
            writer.add_detail(UnitActivity(step, 2, 1, *np.ones((2, 3), np.float32)))
    writer.close(last_step=None)
    found = layer_details.units(RunReader(writer.path), SERIES[2], 0, ALL_STEPS)
    assert found.steps.tolist() == [7, 22, 38]


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc's heap is trimmed")
def test_holes_in_the_heap_are_given_back_after_enough_was_sealed():
    code = """
import psutil
from tensorvitals.store.write.attempt_files import HeapTrimmer
blocks = [bytearray(b"x") * 50_000 for _ in range(2000)]
blocks = blocks[19::20]
trimmer = HeapTrimmer()
for size in (2**20, 2**26):
    trimmer.note_sealed(size)
    print(psutil.Process().memory_info().rss)
"""
    before, after = map(int, output_of(code).split())
    assert before - after > 80e6


def test_details_are_thinned_eightfold_also_when_few_steps_fill_a_file(tmp_path):
    reader = record_details(tmp_path, 240, every=128, disk_budget=2**20)
    steps = schemas.to_numpy(reader.rows("units")["step"])
    assert steps[:3].tolist() == [0, 1024, 2048]


def record_ranks(folder, rows_at, steps=30, ranks=4):
    for rank in range(ranks):
        writer = start(folder, series=OUTPUTS, rank=rank, world_size=ranks, job="a")
        for step in range(steps):
            writer.add_rows(rows_at(step, rank))
            names = ("aux_loss", "loss") if rank else ("aux_loss",)
            writer.add_metrics(MetricsRecord(step, 0.0, names, (0.0, step + rank)[: len(names)]))
        writer.close(last_step=steps - 1)
    return writer.path


@pytest.mark.parametrize(("most_rows", "window", "late"), [(400_000, 5, 28), (160, 2, 30)])
def test_report_merges_only_a_few_steps_of_all_ranks(
    tmp_path, monkeypatch, most_rows, window, late
):
    path = record_ranks(tmp_path, lambda step, _: level_rows(step, 1 if step < 9 else step + 1.01))
    monkeypatch.setattr(notable_layers, "_WINDOW_ROWS", most_rows)
    merges = spy(monkeypatch, notable_layers, "merge_ranks")
    report = build_report(path)
    assert [rows.num_rows for rows, _ in merges] == [window * 4 * len(OUTPUTS)] * 2
    assert report.layers[0].reason == f"output grew most, {late}× (rms 1 to {late})"
    (loss,) = report.losses
    assert (loss.name, loss.first, loss.last) == ("loss", 2, 31)


def test_report_finds_a_flood_of_nan_that_only_the_last_rank_has(tmp_path):
    def rows_at(step, rank):
        return level_rows(step, nan_in=range(7, 20) if rank == 3 and step >= 12 else ())

    (layer,) = build_report(record_ranks(tmp_path, rows_at)).layers
    assert layer.name == "layer7"
    assert layer.reason.endswith("NaN in 1 of 40 values of its output at step 12")


def test_the_documented_query_over_all_ranks_finds_the_odd_one(tmp_path):
    def rows_at(step, rank):
        is_odd = (np.arange(len(OUTPUTS)) == 6) & (step == 17) & (rank == 2)
        return level_rows(step, np.where(is_odd, 50, 1))

    path = record_ranks(tmp_path, rows_at)
    page = (Path(__file__).parents[1] / "docs/format.md").read_text()
    query = re.search(r"```sql\n(.*?)```", page, re.DOTALL)[1].replace("vitals/run", str(path))
    with duckdb.connect() as database:
        assert database.sql(query).fetchall()[0] == ("layer6", 2, 17, 50, 0)


def test_the_dashboard_compares_ranks_once_until_the_run_changes(tmp_path, monkeypatch):
    path = record_ranks(tmp_path, lambda step, _: level_rows(step), steps=2, ranks=2)
    library, comparisons = RunRegistry(tmp_path), spy(monkeypatch, findings, "compare_ranks")
    counts = []
    for notes in ("", "", "changed"):
        if notes:
            (path / "notes.txt").write_text(notes)
        findings_for(ApiRequest(library, [("run", "run")]))
        counts.append(len(comparisons))
    assert counts == [1, 1, 2]


def test_a_memo_drops_the_oldest_answers_and_sizes_each_only_as_it_comes_and_goes(tmp_path):
    start(tmp_path).close(last_step=None)
    question, sized, found = ApiRequest(RunRegistry(tmp_path), [("run", "run")]), [], []
    memo = ResponseCache(100, size=lambda answer: sized.append(answer) or 2)
    for key in [*range(200), 150, 149]:
        memo.get(question, key, lambda key=key: found.append(key) or key)
    assert found == [*range(200), 149]
    assert len(sized) <= 3 * len(found)
