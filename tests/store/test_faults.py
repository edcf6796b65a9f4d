import errno
import os
import shutil
import signal
import threading

import numpy as np
import pytest
from recorded import add_details, finding, output_of, python, quick_rows, record, start

from tensorvitals import load
from tensorvitals.analysis.report import build_report
from tensorvitals.core.utils import atomic_io
from tensorvitals.core.utils.console import VitalsWarning
from tensorvitals.store.write import queues
from tensorvitals.store.write import writer as writer_module


class Disk:
    """Stands between the store and the real disk, and fills up or stalls on demand."""

    def __init__(self):
        self.is_full = False
        self.answers = threading.Event()
        self.answers.set()
        self._write_all = atomic_io._write_all

    def write_all(self, descriptor, data):
        self.answers.wait()
        if self.is_full:
            self._write_all(descriptor, data[: len(data) // 2])
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        self._write_all(descriptor, data)


@pytest.fixture
def faulty(monkeypatch):
    faulty = Disk()
    monkeypatch.setattr(atomic_io, "_write_all", faulty.write_all)
    yield faulty
    faulty.answers.set()


def the_one_warning(recwarn):
    assert len(recwarn) == 1, [str(caught.message) for caught in recwarn]
    warning = recwarn[0]
    assert warning.category is VitalsWarning
    assert "Training continues" in str(warning.message)
    return str(warning.message)


def assert_each_step_once(recording, at_least):
    rows = recording.stats("stem").to_pydict()
    first, last = np.array(rows["step"]), np.array(rows["last_step"])
    assert first.tolist() == [0, *(last[:-1] + 1)]
    assert rows["calls"] == (last - first + 1).tolist()
    np.testing.assert_allclose(rows["mean"], (first + last) / 2)
    assert last[-1] >= at_least


@pytest.mark.parametrize("from_the_start", [False, True])
def test_full_disk_costs_one_warning_and_no_data_if_it_recovers(
    tmp_path, faulty, recwarn, from_the_start
):
    faulty.is_full = from_the_start
    writer = start(tmp_path, disk_budget=2**20)
    for step in range(60):
        record(writer, [step])
        writer.add_finding(finding(step=step))
        if step % 10 == 9:
            writer.flush()
            faulty.is_full = step < 40
    writer.close(last_step=59)
    recording = load(tmp_path)
    assert recording.stats("stem")["step"].to_pylist() == list(range(60))
    assert (recording.metrics().num_rows, len(recording.findings)) == (60, 60)
    assert [path.name for path in tmp_path.iterdir()] == ["run"]
    assert "No space left" in the_one_warning(recwarn)


def test_limit_on_file_size_from_the_system_does_not_end_the_process(tmp_path):
    code = """
import resource, warnings
from recorded import record, start
writer = start(sys.argv[1])
record(writer, range(3))
writer.flush()
resource.setrlimit(resource.RLIMIT_FSIZE, (8000, 8000))
with warnings.catch_warnings(record=True) as caught:
    record(writer, range(3, 300))
    writer.close(last_step=299)
print(len(caught))
"""
    assert output_of(code, tmp_path) == "1\n"
    assert load(tmp_path).stats("stem")["step"].to_pylist() == [0, 1, 2]
    gaps = {gap.what: (gap.step, gap.last_step) for gap in build_report(tmp_path).gaps}
    assert gaps["stats"] == (3, 299)


def test_stalled_disk_drops_statistics_then_metrics_and_never_findings(
    tmp_path, faulty, recwarn, monkeypatch
):
    monkeypatch.setattr(writer_module, "ROOM_SECONDS", 0.05)
    monkeypatch.setattr(writer_module, "STALL_SECONDS", 0.05)
    for limit, size in (("WAKE_BYTES", 1000), ("LAYER_LIMIT", 20_000), ("METRIC_LIMIT", 50_000)):
        monkeypatch.setattr(queues, limit, size)
    writer = start(tmp_path)
    faulty.answers.clear()
    record(writer, range(400))
    add_details(writer, 399)
    writer.add_finding(finding(step=399))
    writer.flush()
    monkeypatch.undo()
    faulty.answers.set()
    writer.close(last_step=399)

    recording = load(tmp_path)
    stats, metrics = recording.stats("stem").num_rows, recording.metrics().num_rows
    assert 0 < stats < metrics < 400
    assert recording.findings == [finding(step=399)]
    gaps = {gap.what: (gap.step, gap.last_step) for gap in build_report(tmp_path).gaps}
    details = dict.fromkeys(("histograms", "units"), (399, 399))
    assert gaps == {"stats": (stats, 399), "metrics": (metrics, 399), **details}
    assert "not keeping up" in the_one_warning(recwarn)


def test_a_thread_that_gets_on_once_the_loop_waits_has_not_stalled(tmp_path, faulty, monkeypatch):
    monkeypatch.setattr(queues, "METRIC_LIMIT", 50_000)
    writer = start(tmp_path)
    wait_until = writer._worker.wait_until
    faulty.answers.clear()
    monkeypatch.setattr(writer._flusher, "seconds_without_progress", lambda: 5.0)
    monkeypatch.setattr(
        writer._worker, "wait_until", lambda *tests: faulty.answers.set() or wait_until(*tests)
    )
    record(writer, range(400))
    writer.close(last_step=399)
    assert load(tmp_path).metrics().num_rows == 400


def test_burst_larger_than_the_backlog_loses_nothing_on_a_healthy_disk(tmp_path, monkeypatch):
    monkeypatch.setattr(writer_module, "ROOM_SECONDS", 30)
    monkeypatch.setattr(queues, "WAKE_BYTES", 10_000)
    monkeypatch.setattr(queues, "LAYER_LIMIT", 40_000)
    writer = start(tmp_path)
    for step in range(1000):
        writer.add_rows(quick_rows(step))
    writer.close(last_step=999)
    assert_each_step_once(load(tmp_path), 999)


def test_deleted_folder_comes_back_with_its_findings(tmp_path, recwarn):
    writer = start(tmp_path / "runs", config={"lr": 1})
    record(writer, range(5))
    writer.add_finding(finding())
    writer.flush()
    shutil.rmtree(tmp_path / "runs")
    record(writer, range(5, 8))
    writer.close(last_step=7)
    recording = load(tmp_path / "runs")
    assert recording.stats("stem")["step"].to_pylist() == [5, 6, 7]
    assert (recording.findings, recording.config) == ([finding()], {"lr": 1})
    assert [(gap.step, gap.last_step) for gap in build_report(recording.path).gaps] == [(0, 4)]
    the_one_warning(recwarn)


def test_writer_whose_folder_was_deleted_leaves_a_new_run_of_that_name_alone(
    tmp_path, recwarn, monkeypatch
):
    monkeypatch.setattr(writer_module, "ROUND_SECONDS", 1000)
    old = start(tmp_path)
    shutil.rmtree(old.path)
    new = start(tmp_path)
    record(old, [0, 1])
    old.close("failed", last_step=1)
    new.close(last_step=None)
    assert (load(new.path).state, load(new.path).metrics().num_rows) == ("finished", 0)
    assert load(tmp_path / "run-2").metrics().num_rows == 2
    the_one_warning(recwarn)


def test_records_that_cannot_be_encoded_do_not_block_later_ones(tmp_path, recwarn):
    writer = start(tmp_path)
    writer.add_rows(quick_rows(0)[:-1])
    writer.flush()
    record(writer, [1])
    writer.close(last_step=1)
    assert load(tmp_path).stats("stem")["step"].to_pylist() == [1]
    the_one_warning(recwarn)


def test_killed_process_keeps_what_it_never_flushed_and_its_open_step(tmp_path):
    code = """
import os, time
from recorded import quick_rows, start
writer = start(sys.argv[1])
for step in range(5):
    writer.add_rows(quick_rows(step))
writer.peek_open_rows = lambda: quick_rows(5)
while not list(writer.path.rglob("open-step.arrows")):
    time.sleep(0.05)
os.kill(os.getpid(), 9)
"""
    with python(code, tmp_path) as process:
        assert process.wait() == -signal.SIGKILL
    assert load(tmp_path).state == "killed"
    assert_each_step_once(load(tmp_path), 5)


@pytest.mark.one_in(2)
@pytest.mark.parametrize(
    ("call", "path_part"),
    [
        ("replace", "by_1."),
        ("unlink", ".arrows"),
        ("replace", "by_8."),
        ("unlink", "000003-000003"),
    ],
    ids=["before sealing", "after sealing", "before merging", "in the middle of merging"],
)
def test_kill_while_sealing_or_merging_neither_loses_nor_doubles_a_step(tmp_path, call, path_part):
    code = """
import os, pathlib
from recorded import quick_rows, start
folder, call, path_part = sys.argv[1:]
original = getattr(pathlib.Path, call)
def die_first(path, *rest, **options):
    if path_part in path.name:
        os.kill(os.getpid(), 9)
    return original(path, *rest, **options)
setattr(pathlib.Path, call, die_first)
writer = start(folder, disk_budget=200_000)
for step in range(5000):
    writer.add_rows(quick_rows(step))
    if step % 5 == 0:
        writer.flush()
        print(step, flush=True)
"""
    with python(code, tmp_path, call, path_part) as process:
        flushed = int(process.stdout.read().split()[-1])
    assert process.returncode == -signal.SIGKILL
    assert_each_step_once(load(tmp_path), flushed)

    writer = start(tmp_path, resume=True)
    writer.add_rows(quick_rows(writer.first_step))
    writer.close(last_step=None)
    assert_each_step_once(load(tmp_path), writer.first_step)
    every_file = f"read_parquet('{writer.path}/*/*/stats/*')"
    on_disk = f"select sum(calls)::int n from {every_file} where name = 'stem'"
    assert load(tmp_path).sql(on_disk).to_pylist() == [{"n": writer.first_step + 1}]


@pytest.mark.slow
def test_reader_is_right_while_another_process_seals_and_merges(tmp_path):
    code = """
import itertools
from recorded import quick_rows, start
writer = start(sys.argv[1], disk_budget=200_000)
for step in itertools.count():
    writer.add_rows(quick_rows(step))
    writer.peek_open_rows = lambda step=step: quick_rows(step + 1)
    if step % 7 == 0:
        writer.flush()
    if step % 70 == 0:
        print(step, flush=True)
"""
    query = "select sum(calls)::int n, max(last_step) + 1 steps from stats where name = 'stem'"
    with python(code, tmp_path) as process:
        try:
            for turn in range(60):
                flushed = int(process.stdout.readline())
                assert_each_step_once(load(tmp_path), flushed)
                if turn % 6 == 0:
                    (counts,) = load(tmp_path).sql(query).to_pylist()
                    assert counts["n"] == counts["steps"] > flushed
            assert load(tmp_path).state == "running"
        finally:
            process.kill()
    assert_each_step_once(load(tmp_path), flushed)
    assert load(tmp_path).stats("stem").num_rows < flushed


def test_forked_child_that_exits_writes_nothing_twice(tmp_path):
    code = """
import os, warnings
from recorded import record, start
warnings.simplefilter("ignore", DeprecationWarning)
writer = start(sys.argv[1])
record(writer, range(3))
writer.flush()
record(writer, range(3, 6))
if not os.fork():
    sys.exit()
os.wait()
writer.close(last_step=5)
"""
    output_of(code, tmp_path)
    assert load(tmp_path).metrics()["step"].to_pylist() == list(range(6))
