import copy
import json
import math
import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

import tensorvitals as vitals
from tensorvitals.writers import StatsJson, growing_array
from tensorvitals.writers.base import RunInfo


@pytest.fixture(autouse=True)
def _runs_go_to_a_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def train(writer, epochs, value=0, **options):
    """Two steps an epoch."""
    with vitals.start(name="run", writers=writer, rules=[], **options) as run:
        for _ in range(epochs):
            run.log(x=value)
            run.log(x=value)
            run.end_epoch()
    return run.path


def rows(folder):
    return [
        (r["epoch_num"], r["global_step"], r["x"]) for r in StatsJson.load_existing_json(folder)
    ]


def backups(folder):
    return sorted(Path(folder).glob("stats.json.[0-9]*"))


def opened(folder="out"):
    writer = StatsJson(folder)
    writer.open(RunInfo("run", Path(), {}, 0, 1, 0, 0, False))
    return writer


def test_each_step_is_one_flat_object_that_the_epochs_values_join():
    with vitals.start(writers=StatsJson(), rules=[]) as run:
        run.log(loss=math.nan)
        run.log(loss=1)
        run.flush()
        assert len(StatsJson.load_existing_json(run.path)) == 2
        run.log(loss=2, step=1)
        run.end_epoch()
        run.log({"val/loss": 3}, step=1)
        run.log(loss=4)
    assert (run.path / "stats.json").read_text().splitlines()[1].startswith('{"loss": NaN')
    assert StatsJson.load_existing_json(run.path)[1:] == [
        {"loss": 2, "val/loss": 3, "epoch_num": 1, "global_step": 1},
        {"loss": 4, "epoch_num": 2, "global_step": 2},
    ]
    assert StatsJson.load_existing_epoch_number(run.path) == 2
    assert [path.name for path in run.path.glob("stats*")] == ["stats.json"]


def test_with_nothing_logged_there_is_no_file_and_nothing_to_load():
    train(StatsJson("out"), 0)
    assert StatsJson.load_existing_json("out") is None
    assert StatsJson.load_existing_epoch_number("out") is None


@pytest.mark.parametrize("place", [None, "out"])
def test_a_resumed_run_appends(place):
    writer = pickle.loads(pickle.dumps(copy.deepcopy(StatsJson(place))))
    train(writer, 1)
    path = train(writer, 1, value=1, resume=True)
    assert rows(place or path) == [(1, 0, 0), (1, 1, 0), (2, 2, 1), (2, 3, 1)]
    assert not backups(place or path)


def test_resuming_from_an_earlier_step_moves_the_superseded_rows_to_a_backup():
    path = train(StatsJson(), 3)
    before = (path / "stats.json").read_bytes()
    train(StatsJson(), 1, value=1, resume=True, step=3)
    assert rows(path) == [(1, 0, 0), (1, 1, 0), (2, 2, 0), (2, 3, 1), (2, 4, 1)]
    assert [backup.read_bytes() for backup in backups(path)] == [before]


def test_a_new_run_sets_the_old_file_aside_even_twice_in_a_second():
    for value in range(3):
        train(StatsJson("out/stats.json"), 1, value)
    assert rows("out") == [(1, 0, 2), (1, 1, 2)]
    assert [json.loads(backup.read_text())[0]["x"] for backup in backups("out")] == [0, 1]


@pytest.mark.parametrize(
    ("text", "starting_epoch", "is_continued"),
    [
        ('[{"x": NaN, "epoch_num": 4, "global_step": 40}]', 5, True),
        ('[{"x": NaN, "epoch_num": 4, "global_step": 40}]', 4, False),
        ('[{"x": 1}]', 1, True),
        ('[{"x": 1', 1, False),
        ('{"x": 1}', 1, False),
    ],
)
def test_a_file_from_elsewhere_is_continued_by_tensorpacks_rule(text, starting_epoch, is_continued):
    Path("stats.json").write_text(text)
    train(StatsJson(".", starting_epoch=starting_epoch), 1)
    assert len(StatsJson.load_existing_json(".")) == 2 + is_continued
    assert StatsJson.load_existing_epoch_number(".") == starting_epoch
    assert [backup.read_text() for backup in backups(".")] == ([] if is_continued else [text])


def test_ranks_that_all_write_have_a_file_each(monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    train(StatsJson("out", ranks="all"), 1)
    assert os.listdir("out") == ["stats-rank1.json"]  # noqa: PTH208


def test_bytes_written_grow_in_line_with_the_run_even_if_every_step_is_flushed(monkeypatch):
    psutil = pytest.importorskip("psutil")
    if sys.platform != "linux":
        pytest.skip("only Linux counts the bytes given to write()")
    monkeypatch.setattr(growing_array, "READER_SECONDS", 0)
    writer, before = opened(), psutil.Process().io_counters().write_chars
    for step in range(2000):
        writer.write_metrics(step, {"x": step}, 0)
        writer.flush()
    writer.close("finished")
    written = psutil.Process().io_counters().write_chars - before
    assert rows("out") == [(1, step, step) for step in range(2000)]
    assert 1 <= written / Path("out/stats.json").stat().st_size < 4


def test_a_live_reader_is_served_without_a_flush(monkeypatch):
    from tensorvitals.writers import stats_json

    monkeypatch.setattr(stats_json, "PAUSE_SECONDS", 0)
    writer = opened()
    for step in range(2):
        writer.write_metrics(step, {"x": 0}, 0)
        assert len(rows("out")) == step + 1


@pytest.mark.parametrize("lacks", ["nothing", "leases", "hard links"])
def test_a_file_does_not_change_under_its_reader(lacks, monkeypatch):
    def refuse(*args):
        raise OSError("not supported")

    monkeypatch.setattr(growing_array, "READER_SECONDS", math.inf)
    if lacks == "leases":
        monkeypatch.setattr("fcntl.fcntl", refuse)
    if lacks == "hard links":
        monkeypatch.setattr(os, "link", refuse)
    writer = opened()

    def write(steps):
        for step in steps:
            writer.write_metrics(step, {"x": step}, 0)
            writer.flush()

    write(range(3))
    with Path("out/stats.json").open("rb", buffering=0) as reader:
        beginning = reader.read(20)
        write(range(3, 9))
        assert len(json.loads(beginning + reader.read())) == 3
    assert rows("out") == [(1, step, step) for step in range(9)]


BUSY = """
import itertools, tensorvitals as vitals
from tensorvitals.writers import StatsJson
run = vitals.start(writers=StatsJson("out"), rules=[], system=False)
for step in itertools.count():
    run.log({"x": step, **{f"padding/{n}": n for n in range(50)}})
    run.flush()
    print(flush=True)
"""


def test_the_file_is_whole_at_every_moment_and_after_a_kill():
    with subprocess.Popen([sys.executable, "-c", BUSY], stdout=subprocess.PIPE) as process:
        try:
            process.stdout.readline()
            while len(seen := rows("out")) < 100:
                assert process.poll() is None
        finally:
            process.kill()
    last = rows("out")
    assert last[: len(seen)] == seen
    assert last == [(1, step, step) for step in range(len(last))]
    train(StatsJson("out"), 1)
    assert not list(Path("out").glob("*.tmp*"))


@pytest.mark.parametrize("arguments", [{"path": 3}, {"starting_epoch": 0}, {"every": "day"}])
def test_a_wrong_argument_is_refused_at_once(arguments):
    with pytest.raises(vitals.Error):
        StatsJson(**arguments)
