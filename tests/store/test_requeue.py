"""A job starts again on another host while its first process may or may not be alive."""

import signal
import socket
import subprocess

import pytest
from recorded import python, record, start

import tensorvitals as vitals
from tensorvitals.analysis.report import build_report
from tensorvitals.store.write import liveness

pytestmark = pytest.mark.skipif(not hasattr(signal, "SIGSTOP"), reason="needs POSIX signals")

FIRST_JOB = """
import socket, numpy, tensorvitals as vitals
socket.gethostname = lambda: "node-a"
with vitals.start(dir=sys.argv[1], name="job", resume=True) as run:
    for steps in (range(3), range(3, 6)):
        for step in steps:
            run.log(first=step, picture=vitals.Image(numpy.eye(2)), step=step)
            run.log_samples("rows", value=[step], step=step)
        run.flush()
        print(run.path.name, flush=True)
        sys.stdin.readline()
"""


@pytest.fixture
def first_job(tmp_path):
    with python(FIRST_JOB, tmp_path, stdin=subprocess.PIPE) as process:
        assert process.stdout.readline() == "job\n"
        yield process
        process.kill()


def second_job(folder, **options):
    with vitals.start(dir=folder, name="job", resume=True, **options) as run:
        for value in range(2):
            run.log(second=value)
    return run.path


def finish(process):
    name = process.communicate()[0].strip()
    assert process.returncode == 0
    return name


def logged(path):
    return [(row["step"], row["name"]) for row in vitals.load(path).metrics().to_pylist()]


def assert_holds_the_whole_first_job(path):
    recording = vitals.load(path)
    assert logged(path) == [(step, "first") for step in range(6)]
    assert [item.step for item in recording.media()] == list(range(6))
    assert [row["value"] for row in recording.samples("rows")] == list(range(6))
    assert (recording.state, build_report(path).damaged) == ("finished", {})


def test_job_that_was_killed_just_now_is_resumed(tmp_path, first_job, monkeypatch):
    monkeypatch.setattr(liveness, "_ANSWER_SECONDS", 0.1)
    first_job.kill()
    first_job.wait()
    path = second_job(tmp_path)
    assert logged(path) == [(0, "first"), (1, "first"), (2, "first"), (3, "second"), (4, "second")]
    states = [attempt["state"] for attempt in vitals.load(path).manifest["attempts"]]
    assert (path.name, states) == ("job", ["killed", "finished"])
    assert second_job(tmp_path) == path


def test_job_that_is_alive_keeps_its_run(tmp_path, first_job, monkeypatch, capsys):
    monkeypatch.setattr(liveness, "_ANSWER_SECONDS", 60.0)
    path = second_job(tmp_path, step=1)
    assert "another host still records" in capsys.readouterr().err
    assert finish(first_job) == "job"
    assert logged(path) == [(1, "second"), (2, "second")]
    assert_holds_the_whole_first_job(tmp_path / "job")


def test_job_that_was_only_frozen_moves_out_with_all_its_records(tmp_path, first_job, monkeypatch):
    monkeypatch.setattr(liveness, "_ANSWER_SECONDS", 0.1)
    first_job.send_signal(signal.SIGSTOP)
    path = second_job(tmp_path, step=1)
    first_job.send_signal(signal.SIGCONT)
    assert finish(first_job) == "job-2"
    assert logged(path) == [(0, "first"), (1, "second"), (2, "second")]
    assert build_report(path).damaged == {}
    assert_holds_the_whole_first_job(tmp_path / "job-2")


def test_ranks_that_were_taken_for_dead_move_to_one_new_run(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(socket, "gethostname", lambda: "node-a")
        old = [start(tmp_path, rank=rank, world_size=2, job="old") for rank in (0, 1)]
    for rank, writer in enumerate(old):
        record(writer, range(3), rank)
        writer.flush()
    monkeypatch.setattr(liveness, "responds_to_probe", lambda attempt: False)
    new = [start(tmp_path, rank=r, world_size=2, job="new", resume=True, step=1) for r in (0, 1)]
    for writers, steps in ((new, [1]), (old, range(3, 6))):
        for rank, writer in enumerate(writers):
            record(writer, steps, rank)
            writer.close(last_step=steps[-1])
    for name, count in (("run", 2), ("run-2", 6)):
        rows = vitals.load(tmp_path / name).stats("stem").to_pylist()
        expected = [(step, rank) for step in range(count) for rank in (0, 1)]
        assert [(row["step"], row["rank"]) for row in rows] == expected
