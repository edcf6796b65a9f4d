import numpy as np
import pyarrow as pa
import pytest
from recorded import (
    SERIES,
    add_details,
    assert_describes,
    finding,
    quick_rows,
    record,
    rows_of,
    start,
    tensor,
)

from tensorvitals import load
from tensorvitals.core.errors import ReadError, UsageError
from tensorvitals.core.records import MetricsRecord, SeriesKey

STATS_COLUMNS = (
    "step last_step rank mode name signal slot calls count min max mean std rms abs_mean "
    "zeros nans infs fingerprint"
)


@pytest.fixture(scope="module", params=["live", "finished"])
def recording(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs") / "it's [a] rank=9 *"
    writers = [start(folder, resume=True, rank=rank, disk_budget=2**20) for rank in (0, 1)]
    for rank, writer in enumerate(writers):
        record(writer, range(60), rank)
        add_details(writer, 4)
        writer.add_finding(finding(rank=rank, severity=("note", "error")[rank], step=rank))
        writer.flush()
        if request.param == "finished":
            writer.close(last_step=59)
    yield load(folder)
    for writer in writers:
        writer.close(last_step=59)


def test_stats_come_by_step_then_rank_then_execution_order(recording):
    table = recording.stats(mode=None)
    assert table.column_names == STATS_COLUMNS.split()
    assert {table[name].type for name in ("mode", "name", "signal")} == {pa.string()}
    expected = [(s, r, i) for s in range(60) for r in (0, 1) for i in range(len(SERIES))]
    for row, (step, rank, index) in zip(table.to_pylist(), expected, strict=True):
        assert (row["step"], row["last_step"], row["rank"]) == (step, step, rank)
        assert tuple(row[field] for field in SeriesKey._fields) == SERIES[index]
        assert row["fingerprint"] == 2**63 + 1000 * step + index
        assert_describes(row, tensor(step, index, rank))


@pytest.mark.parametrize(
    ("choice", "indices"),
    [
        ({}, [0, 1, 2, 3, 4]),
        ({"name": ""}, [0]),
        ({"name": "stem"}, [1]),
        ({"name": "stem*"}, [1, 4]),
        ({"signal": "weight"}, [4]),
        ({"signal": ["input", "weight"]}, [0, 4]),
        ({"mode": "eval"}, [5]),
        ({"name": "head", "mode": None}, [2, 3, 5]),
    ],
)
def test_stats_are_chosen_by_name_signal_and_mode(recording, choice, indices):
    rows = recording.stats(steps=0, ranks=1, **choice).to_pylist()
    assert [row["count"] - 8 for row in rows] == indices


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        (np.int64(7), [7]),
        (range(3, 50, 20), [3, 23, 43]),
        (range(10, 0, -4), [2, 6, 10]),
        (slice(57, None), [57, 58, 59]),
        (slice(None, None, 25), [0, 25, 50]),
        ([59, 2, 2, 1000], [2, 59]),
        ("0, 5-8,6-7", [0, 5, 6, 7, 8]),
        ([], []),
        (range(0), []),
    ],
)
def test_steps_can_be_given_in_many_ways(recording, steps, expected):
    assert recording.stats("stem", steps=steps, ranks=[0])["step"].to_pylist() == expected


@pytest.mark.parametrize(
    "choice",
    [
        {"signal": "grad"},
        {"signal": 3},
        {"mode": "test"},
        {"steps": "8-5"},
        {"steps": -1},
        {"steps": 1.5},
        {"steps": slice(-5, None)},
        {"ranks": "0"},
        {"name": 1},
    ],
)
def test_wrong_choice_is_a_usage_error_that_names_it(recording, choice):
    with pytest.raises(UsageError, match=next(iter(choice))):
        recording.stats(**choice)


def test_empty_tables_keep_their_schema(recording):
    for read in (recording.stats, recording.metrics, recording.histograms, recording.units):
        assert (read("nothing").num_rows, read("nothing").schema) == (0, read().schema)
    assert recording.stats("nothing", merge_ranks=True).schema == recording.stats().schema


def test_merged_ranks_are_the_statistics_of_the_whole_tensor(recording):
    rows = recording.stats(steps="3-4", mode=None, merge_ranks=True).to_pylist()
    expected = [(step, index) for step in (3, 4) for index in range(len(SERIES))]
    for row, (step, index) in zip(rows, expected, strict=True):
        assert (row["step"], row["rank"]) == (step, None)
        assert_describes(row, np.concatenate([tensor(step, index, rank) for rank in (0, 1)]))
    assert len({row["fingerprint"] for row in rows}) == len(rows)
    alone = recording.stats(ranks=1, merge_ranks=True)
    assert alone.drop(["rank"]) == recording.stats(ranks=1).drop(["rank"])


def test_merged_fingerprint_depends_on_the_order_of_the_ranks(tmp_path):
    for name, fingerprints in (("a", [1, 2]), ("b", [2, 1])):
        for rank, fingerprint in enumerate(fingerprints):
            writer = start(tmp_path, name, resume=True, rank=rank)
            writer.add_rows(quick_rows(0)[:-8] + np.uint64(fingerprint).tobytes())
            writer.close(last_step=0)
    a, b = (load(tmp_path / name).stats(mode="eval", merge_ranks=True) for name in "ab")
    assert a["fingerprint"] != b["fingerprint"]


def test_ranks_merge_exactly_where_only_one_has_merged_its_steps(tmp_path):
    for rank, budget in enumerate([200_000, 2**30]):
        writer = start(tmp_path, resume=True, rank=rank, disk_budget=budget)
        for step in range(2000):
            writer.add_rows(quick_rows(step))
        writer.close(last_step=1999)
    (row,) = load(tmp_path).stats("stem", steps=3, merge_ranks=True).to_pylist()
    assert row["step"] < 3 < row["last_step"]
    steps = np.arange(row["step"], row["last_step"] + 1)
    assert (row["count"], row["std"]) == (2 * len(steps), pytest.approx(steps.std()))


def test_exact_name_wins_over_its_reading_as_a_glob(tmp_path):
    series = [SeriesKey(name, "output", 0, "train") for name in ("h0", "h[0]")]
    writer = start(tmp_path, series=series)
    writer.add_rows(rows_of(0, [[1], [2]]))
    writer.close(last_step=0)
    assert load(tmp_path).stats("h[0]")["name"].to_pylist() == ["h[0]"]
    assert load(tmp_path).stats("h[01]")["name"].to_pylist() == ["h0"]


def test_metrics_are_sorted_by_step_and_a_live_run_shows_new_ones(tmp_path):
    writer = start(tmp_path)
    recording = load(tmp_path)
    assert recording.metrics().column_names == ["step", "name", "value", "time", "rank"]
    for step, value in [(5, 1.0), (2, 3.0), (2, 2.0)]:
        writer.add_metrics(MetricsRecord(step, 9.0, ("loss",), (value,)))
    writer.flush()
    assert recording.metrics("loss")["value"].to_pylist() == [3, 2, 1]
    writer.close(last_step=5)


def test_histogram_has_a_row_for_each_occupied_bin_in_order_of_value(recording):
    table = recording.histograms("stem", signal="output", steps=4, ranks=0)
    assert " ".join(table.column_names) == "step rank mode name signal slot lower upper count"
    bins = [(row["lower"], row["upper"], row["count"]) for row in table.to_pylist()]
    assert bins == [(-1.25, -1, 11), (1, 1.25, 5), (2, 2.5, 6)]


def test_units_have_a_row_each(recording):
    table = recording.units("stem")
    assert " ".join(table.column_names) == "step rank mode name slot unit samples active abs_mean"
    assert table["unit"].to_pylist() == [0, 1, 2, 0, 1, 2]
    assert table["abs_mean"].to_pylist() == [4, 4.5, 5] * 2


def test_sql_views_hold_what_the_methods_return(recording):
    for view, table in (("stats", recording.stats(mode=None)), ("metrics", recording.metrics())):
        order = [(name, "ascending") for name in table.column_names]
        assert recording.sql(f"select * from {view}").sort_by(order) == table.sort_by(order)
    assert [f.severity for f in recording.findings] == ["error", "note"]
    assert recording.sql("from findings").to_pylist() == list(map(vars, recording.findings))
    join = "select count(*) n from STATS a join stats b using (step, rank)"
    assert recording.sql(join).to_pylist() == [{"n": 60 * 2 * 36}]


@pytest.mark.parametrize("query", ["selec 1", "select nope from stats", "", "select 'a'::int"])
def test_bad_query_is_a_usage_error(recording, query):
    with pytest.raises(UsageError, match="query"):
        recording.sql(query)


def test_sql_never_fetches_an_extension(recording):
    query = "select value from duckdb_settings() where name like 'auto%_known_extensions'"
    assert recording.sql(query)["value"].to_pylist() == ["false", "false"]


def test_load_without_a_path_opens_the_run_started_last(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "bca":
        start("vitals", name).close(last_step=None)
    (tmp_path / "vitals" / "notes").mkdir()
    assert load().path == tmp_path / "vitals" / "a"


def test_load_says_what_is_wrong_with_a_path(tmp_path):
    (tmp_path / "manifest.json").write_text('{"name": "another tool"}')
    for path, cause in [("", "no run in"), ("manifest.json", "no column"), ("x", "does not exist")]:
        with pytest.raises(ReadError, match=cause):
            load(tmp_path / path)


def test_steps_may_have_an_open_end(tmp_path):
    writer = start(tmp_path)
    record(writer, range(6))
    writer.close(last_step=5)
    assert set(load(tmp_path).stats(steps="0,4-")["step"].to_pylist()) == {0, 4, 5}
