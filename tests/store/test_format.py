import json
import math
import shutil
import threading
import warnings

import duckdb
import numpy as np
import pyarrow as pa
import pytest
from recorded import SERIES, add_details, finding, record, start, step_rows

from tensorvitals import load
from tensorvitals.core.records import ROW, MetricsRecord
from tensorvitals.core.utils.console import VitalsWarning
from tensorvitals.store import History, RunReader
from tensorvitals.store.format import jsonl


def test_duckdb_reads_sealed_files_as_they_are(tmp_path):
    writer = start(tmp_path, disk_budget=2**20)
    record(writer, range(100))
    writer.close(last_step=99)
    query = f"""select name, signal, slot, mode, std, fingerprint
        from read_parquet('{writer.path}/rank-*/*/stats/*.parquet', file_row_number = true)
        where step = 57 order by file_row_number"""
    rows = np.frombuffer(step_rows(57), ROW)
    expected = [(*s, r["std"], r["fingerprint"]) for s, r in zip(SERIES, rows, strict=True)]
    with duckdb.connect() as database:
        assert database.sql(query).fetchall() == expected
    assert not list(writer.path.rglob("*.arrows"))


def test_live_segment_is_an_ordinary_arrow_stream(tmp_path):
    writer = start(tmp_path)
    for step, name in enumerate("ab"):
        writer.add_metrics(MetricsRecord(step, 0.0, (name,), (0.5,)))
        writer.flush()
    (segment,) = writer.path.rglob("metrics/*.arrows")
    assert pa.ipc.open_stream(segment.read_bytes()).read_all()["name"].to_pylist() == ["a", "b"]
    writer.close(last_step=1)


def test_metric_value_takes_at_most_twelve_bytes(tmp_path):
    values = np.random.default_rng(0).normal(size=(1000, 100)).tolist()
    writer = start(tmp_path)
    for step, row in enumerate(values):
        for index, value in enumerate(row):
            writer.add_metrics(
                MetricsRecord(step, 1.7e9 + step / 7, (f"metric/{index}",), (value,))
            )
    writer.close(last_step=999)
    assert RunReader(writer.path).disk_bytes() / 100_000 <= 12
    assert load(tmp_path).metrics()["value"].to_pylist() == np.ravel(values).tolist()


def test_metrics_from_several_threads_all_arrive_whole(tmp_path):
    writer = start(tmp_path)

    def log(number):
        for step in range(20_000):
            writer.add_metrics(MetricsRecord(step, 0.0, (str(number),), (float(step * number),)))

    threads = [threading.Thread(target=log, args=[number]) for number in (1, 2, 3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    writer.close(last_step=None)
    for number in (1, 2, 3):
        values = load(tmp_path).metrics(str(number))["value"].to_pylist()
        assert values == list(range(0, 20_000 * number, number))


def test_events_keep_nan_and_inf_in_strict_json(tmp_path):
    writer = start(tmp_path)
    writer.add_event("scale", {"step": 1, "values": [math.nan, -math.inf, "nan"]})
    for steps in (1, 2):
        writer.add_event("cost", {"steps": steps})
    writer.close(last_step=1)
    (log,) = writer.path.rglob("events.jsonl")
    json.loads(log.read_text(), parse_constant=pytest.fail)
    (event,) = RunReader(writer.path).events("scale")
    assert repr(event) == "{'step': 1, 'values': [nan, -inf, 'nan'], 'rank': 0}"
    assert RunReader(writer.path).events("cost") == [{"steps": 2, "rank": 0}]


def test_finding_is_replaced_and_its_incident_moves_with_the_run(tmp_path):
    writer = start(tmp_path)
    writer.add_finding(finding(message="first"))
    writer.flush()
    incident = writer.path / "incidents" / "3"
    writer.add_finding(finding(message="second", samples=[1], incident=str(incident)))
    writer.close(last_step=3)
    moved = writer.path.rename(tmp_path / "moved")
    expected = finding(message="second", samples=[1], incident=str(moved / "incidents" / "3"))
    assert load(moved).findings == [expected]


def test_unknown_fields_of_a_finding_are_ignored(tmp_path):
    start(tmp_path).close(last_step=None)
    (attempt,) = tmp_path.glob("run/rank-0/*")
    (attempt / "findings.jsonl").write_bytes(jsonl.encode({**vars(finding()), "new": 1}))
    assert load(tmp_path).findings == [finding()]


def test_open_step_is_readable_and_never_doubled(tmp_path):
    writer = start(tmp_path)
    record(writer, [0])
    writer.peek_open_rows = lambda: step_rows(1)[: 2 * ROW.itemsize]
    writer.flush()
    assert load(tmp_path).stats(steps=1)["name"].to_pylist() == ["", "stem"]
    (snapshot,) = writer.path.rglob("open-step.arrows")
    stale = snapshot.read_bytes()
    record(writer, [1])
    writer.close(last_step=1)
    assert not snapshot.exists()
    snapshot.write_bytes(stale)
    assert load(tmp_path).stats(mode=None).num_rows == 2 * len(SERIES)


def test_history_gives_back_what_the_writer_was_given(tmp_path):
    writer = start(tmp_path, disk_budget=2**20)
    for step in range(120):
        record(writer, [step])
        if step % 50 == 0:
            add_details(writer, step)
    writer.add_metrics(MetricsRecord(2, 6.0, ("late",), (5.0,)))
    writer.flush()
    history = History(RunReader(writer.path))
    steps = list(history)
    writer.close(last_step=119)
    assert history.series == SERIES
    assert [step.rows.tobytes() for step in steps] == [step_rows(step) for step in range(120)]
    assert steps[2].metrics == [("loss", 1 / 3, 1002.0), ("late", 5.0, 6.0)]
    assert [step.step for step in steps if step.units] == [0, 50, 100]
    (units,) = steps[50].units
    assert (units.series, units.samples, units.abs_mean.tolist()) == (1, 32, [50, 50.5, 51])


@pytest.fixture
def run_with_every_file(tmp_path):
    writer = start(tmp_path / "source", disk_budget=2**20, config={"lr": 0.125})
    record(writer, range(50))
    writer.flush()
    for step in (50, 51):
        record(writer, [step])
        add_details(writer, step)
        writer.add_finding(finding(step=step))
        writer.add_event("skip", {"step": step})
        writer.add_event("coverage", {"gaps": [{"name": "a", "signal": None, "reason": "b"}]})
        writer.peek_open_rows = lambda step=step: step_rows(step + 1)
        writer.flush()
    shutil.copytree(writer.path, tmp_path / "run")
    writer.close(last_step=52)
    return tmp_path / "run"


def read_everything(run):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        recording = load(run)
        tables = [recording.stats(mode=None), recording.metrics()]
        tables += [recording.histograms(), recording.units()]
        facts = [row for table in tables for row in table.to_pylist()]
        facts += [*recording.findings, *recording.coverage, *recording.config.items()]
    return list(map(repr, facts)), [str(warning.message) for warning in caught]


def test_torn_last_record_is_ignored_but_damage_before_it_is_reported(run_with_every_file):
    (segment,) = run_with_every_file.rglob("metrics/*.arrows")
    intact = segment.read_bytes()
    segment.write_bytes(intact[:-5])
    assert load(run_with_every_file).metrics()["step"].to_pylist() == list(range(51))
    segment.write_bytes(intact.replace(b"loss", b"lose", 1))
    with pytest.warns(VitalsWarning, match=segment.name):
        assert "lose" not in load(run_with_every_file).metrics()["name"].to_pylist()


@pytest.mark.parametrize("pattern", ["stats/000000*", "metrics/*", "findings.jsonl"])
def test_missing_file_of_a_finished_run_is_reported(tmp_path, pattern):
    writer = start(tmp_path, disk_budget=2**20)
    record(writer, range(100))
    writer.add_finding(finding())
    writer.close(last_step=99)
    (path,) = writer.path.rglob(pattern)
    path.unlink()
    facts, (message,) = read_everything(writer.path)
    assert facts
    assert "missing" in message
    assert pattern.rstrip("*") in message
