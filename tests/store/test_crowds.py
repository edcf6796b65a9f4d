"""Many processes in one folder at once."""

import contextlib
import shutil
import subprocess
import time

import pytest
from recorded import python, record, start

from tensorvitals import Error, load
from tensorvitals.analysis.listing import list_runs
from tensorvitals.analysis.report import build_report
from tensorvitals.core.utils.console import VitalsWarning
from tensorvitals.store.write import open_run

STEPS = 60
WRITER = f"""
import warnings
from tensorvitals import Error, start
warnings.simplefilter("error")
folder, number, how = sys.argv[1], int(sys.argv[2]), sys.argv[3]
print("ready", flush=True)
sys.stdin.read()
options = {{}} if how == "unnamed" else {{"name": "run", "resume": how == "resumed"}}
try:
    run = start(dir=folder, disk_budget=100_000, rules=[], **options)
except Error as error:
    sys.exit(0 if "still recording" in str(error) else str(error))
with run:
    for step in range({STEPS}):
        run.log({{f"loss/{{number}}": step}})
        if step % 3 == 0:
            run.flush()
print(run.path.name)
"""


def values_by_writer(run):
    found = {}
    for row in load(run).metrics("loss/*").to_pylist():
        found.setdefault(row["name"], []).append(row["value"])
    return found


def read_alongside(folder):
    for summary in list_runs(folder):
        assert summary.problem is None
        assert build_report(summary.path).damaged == {}
        for values in values_by_writer(summary.path).values():
            assert values == list(range(len(values)))
    with contextlib.suppress(Error):  # there may be none yet
        load(folder).sql("select count(*) from metrics")


@pytest.mark.slow
@pytest.mark.parametrize(
    "how", ["unnamed", *(pytest.param(how, marks=pytest.mark.slow) for how in ("named", "resumed"))]
)
def test_eight_processes_start_at_once_with_a_reader_alongside(tmp_path, how, capfd):
    if how == "resumed":
        start(tmp_path, world_size=1).close(last_step=None)
    with contextlib.ExitStack() as stack:
        writers = [
            stack.enter_context(python(WRITER, tmp_path, n, how, stdin=subprocess.PIPE))
            for n in range(8)
        ]
        for writer in writers:
            writer.stdout.readline()
        for writer in writers:
            writer.stdin.close()
        while any(writer.poll() is None for writer in writers):
            read_alongside(tmp_path)
        assert [writer.returncode for writer in writers] == [0] * 8
        homes = {n: home for n, w in enumerate(writers) if (home := w.stdout.read().strip())}
    assert "Training continues" not in capfd.readouterr().err
    assert {path.name for path in tmp_path.iterdir()} == set(homes.values())
    assert len(set(homes.values())) == 8 or how == "resumed"
    for number, home in homes.items():
        assert values_by_writer(tmp_path / home)[f"loss/{number}"] == list(range(STEPS))


@pytest.mark.parametrize("rival_comes_before", ["_resume_point", "RunWriter"])
def test_of_two_that_resume_in_the_same_instant_neither_loses_or_hides_a_step(
    tmp_path, monkeypatch, capsys, rival_comes_before
):
    start(tmp_path).close(last_step=None)
    original, rivals = getattr(open_run, rival_comes_before), []

    def let_the_rival_in(*arguments):
        monkeypatch.undo()
        rivals.append(start(tmp_path, resume=True))
        return original(*arguments)

    monkeypatch.setattr(open_run, rival_comes_before, let_the_rival_in)
    if rival_comes_before == "_resume_point":
        with pytest.raises(Error, match="still recording"):
            start(tmp_path, resume=True)
    else:
        late = start(tmp_path, resume=True)
        record(late, range(2))
        late.close(last_step=1)
        assert load(tmp_path / "run-2").metrics().num_rows == 2
        assert "so this run is run-2" in capsys.readouterr().err
    record(rivals[0], range(3))
    rivals[0].close(last_step=2)
    assert load(tmp_path / "run").metrics().num_rows == 3


def test_ranks_find_each_other_when_their_folder_is_deleted_days_later(tmp_path, monkeypatch):
    ranks = [start(tmp_path, rank=rank, job="token") for rank in range(3)]
    later = time.time() + 3 * 86_400
    monkeypatch.setattr(time, "time", lambda: later)

    def go_on_without_the_folder():
        ranks[0].path.rename(tmp_path / "gone")
        shutil.rmtree(tmp_path / "gone")
        for rank, writer in enumerate(ranks):
            record(writer, [0], rank)
            writer.close(last_step=0)

    with pytest.warns(VitalsWarning):
        go_on_without_the_folder()
    assert [path.name for path in tmp_path.iterdir()] == ["run"]
    assert load(tmp_path).metrics()["rank"].to_pylist() == [0, 1, 2]


def test_a_process_that_ends_while_another_resumes_keeps_its_last_steps(tmp_path, monkeypatch):
    first = start(tmp_path)
    record(first, range(2))
    first.flush()
    refuse_if_running = open_run._refuse_if_running

    def end_the_first(*arguments):
        monkeypatch.undo()
        record(first, range(2, 5))
        first.close(last_step=4)
        refuse_if_running(*arguments)

    monkeypatch.setattr(open_run, "_refuse_if_running", end_the_first)
    second = start(tmp_path, resume=True)
    second.close(last_step=None)
    assert second.first_step == 5
