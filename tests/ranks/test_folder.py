import os
import subprocess
import sys

import pytest
from crossing import slow
from ranks.launching import HERE, finish, start_torchrun
from recorded import python

import tensorvitals as vitals
from tensorvitals.analysis.report import build_report
from tensorvitals.distributed.rendezvous import rank_and_world_size

_LAUNCHERS = ("RANK", "WORLD_SIZE", "MASTER_", "SLURM_", "OMPI_", "TORCHELASTIC_")


@pytest.fixture(autouse=True)
def _outside_any_job(monkeypatch):
    for name in [name for name in os.environ if name.startswith(_LAUNCHERS)]:
        monkeypatch.delenv(name)


def steps_by_rank(table):
    found = {}
    for row in table.to_pylist():
        found.setdefault(row["rank"], []).append(row["step"])
    return found


def test_ranks_agree_on_every_folder_and_on_the_step_to_resume_from(job):
    outcome = job["folders"]
    runs = outcome.ranks[0]["runs"]
    assert [rank["runs"][:7] for rank in outcome.ranks] == [runs] * job.size
    assert runs[0][0] != runs[1][0]
    # The last rank had got furthest.
    assert runs[2:] == [("x", 0), ("y", 0), ("x-2", 0), ("y", 2 + job.size), ("z", 0)]
    names = {name for name, _ in runs}
    assert {path.name for path in outcome.folder.iterdir()} == names | {"alone"}
    for name in names:
        assert set(vitals.load(outcome.folder / name).metrics()["rank"].to_pylist()) == set(
            range(job.size)
        )
    assert build_report(outcome.folder / "alone").unrecorded_ranks == list(range(job.size - 1))


@pytest.mark.slow
def test_a_killed_rank_is_named_and_costs_the_other_nothing(tmp_path):
    # So that the survivor fails by itself, before torchrun ends it.
    options = ["--monitor-interval=4"]
    finish(start_torchrun(2, HERE / "mortal.py", tmp_path, options=options), succeeds=False)
    recording = vitals.load(tmp_path)
    steps = steps_by_rank(recording.stats("weight", signal="weight"))
    assert steps[0][:6] == steps[1] == list(range(6))
    first = build_report(tmp_path).casualties[0]
    assert (first.rank, first.state, first.last_step) == (1, "killed", 5)
    command = [sys.executable, "-m", "tensorvitals", "report", tmp_path]
    assert "rank 1: killed" in subprocess.check_output(command, text=True)


@pytest.mark.slow
def test_a_job_that_torchrun_restarts_goes_on_in_its_folder(tmp_path):
    finish(start_torchrun(2, HERE / "mortal.py", tmp_path, options=["--max-restarts=1"]))
    (run,) = tmp_path.iterdir()
    recording = vitals.load(run)
    assert recording.state == "finished"
    attempts = recording.manifest["attempts"]
    assert len(attempts) == 4
    assert attempts[1]["first_step"] == attempts[3]["first_step"] >= 6
    assert steps_by_rank(recording.stats("bias", signal="weight"))[0] == list(range(10))


_WITHOUT_TORCH = """
import tensorvitals as vitals
folder, name, job, steps = sys.argv[1:]
options = {"name": name or None, "resume": job == "resumer", "config": {"job": job}}
with vitals.start(dir=folder, **options) as run:
    for _ in range(int(steps)):
        run.log(value=1)
assert "torch" not in sys.modules
"""


def launch_by_hand(folder, name, jobs, size=3):
    processes = [
        python(
            _WITHOUT_TORCH,
            *(folder, name, job, 2 + rank),
            env=os.environ | {"RANK": str(rank), "WORLD_SIZE": str(size), "SLURM_JOB_ID": job},
        )
        for rank in range(size)
        for job in jobs
    ]
    for process in processes:
        finish(process)


@pytest.mark.slow
@pytest.mark.parametrize("name", [slow(""), "same"])
def test_two_jobs_at_once_with_no_store_keep_apart(tmp_path, name):
    launch_by_hand(tmp_path, name, ["a", "b"])
    jobs = [
        [attempt["config"]["job"] for attempt in vitals.load(run).manifest["attempts"]]
        for run in tmp_path.iterdir()
    ]
    assert sorted(jobs) == [["a"] * 3, ["b"] * 3]


def test_a_second_job_with_the_same_environment_gets_its_own_folder(tmp_path):
    for _ in range(2):
        launch_by_hand(tmp_path, "run", ["a"], size=2)
    ranks = {run.name: len(list(run.glob("rank-*/*"))) for run in tmp_path.iterdir()}
    assert ranks == {"run": 2, "run-2": 2}


@pytest.mark.slow
def test_ranks_with_no_store_resume_from_one_step_even_if_there_are_fewer(tmp_path):
    launch_by_hand(tmp_path, "run", ["resumer"])
    launch_by_hand(tmp_path, "run", ["resumer"], size=2)
    (run,) = tmp_path.iterdir()
    recording = vitals.load(run)
    expected = {0: [0, 1, 4, 5], 1: [0, 1, 2, 4, 5, 6], 2: [0, 1, 2, 3]}
    assert steps_by_rank(recording.metrics()) == expected


@pytest.mark.parametrize(
    "names",
    [
        ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
        ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
        ("PMI_RANK", "PMI_SIZE"),
    ],
)
def test_a_schedulers_tasks_are_ranks_only_if_they_have_a_master(monkeypatch, names):
    monkeypatch.setenv(names[0], "2")
    monkeypatch.setenv(names[1], "4")
    assert rank_and_world_size() == (0, 1)
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    assert rank_and_world_size() == (2, 4)
