"""`resume=True` with no name finds the job's own run, and never another's."""

import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from recorded import start
from torch import nn

import tensorvitals as vitals
from tensorvitals.store.format import jsonl
from tensorvitals.store.write.job_identity import same_arguments, same_config


@pytest.fixture(autouse=True)
def _in_a_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["train.py"])
    for script in ("train.py", "other.py", "copy/train.py"):
        Path(script).parent.mkdir(exist_ok=True)
        Path(script).write_text("pass")


def net(width=3, activation=nn.ReLU):
    return nn.Sequential(nn.Linear(2, width), activation(), nn.Linear(width, 1))


def train(command="train.py", model=net, lr=0.1, in_two_calls=False, **options):
    sys.argv = command.split()
    model = model()
    optimizer = torch.optim.SGD(model.parameters(), lr)
    options |= {"resume": True, "rules": []}
    if in_two_calls:
        run = vitals.start(**options).watch(model, optimizer)
    else:
        run = vitals.watch(model, optimizer, **options)
    with run:
        for _ in range(3):
            model(torch.ones(1, 2)).sum().backward()
            optimizer.step()
    return run.path


def steps_of(path):
    return vitals.load(path).stats("", signal="output")["step"].to_pylist()


def contents(path):
    return {file: file.read_bytes() for file in path.rglob("*") if file.is_file()}


@pytest.mark.parametrize("in_two_calls", [False, True])
@pytest.mark.parametrize(
    "other",
    [
        {"command": "other.py"},
        {"command": "copy/train.py"},
        {"command": "train.py --seed 2"},
        {"model": lambda: net(width=4)},
        {"model": lambda: net(activation=nn.Tanh)},
        {"config": {"dropout": 0.2}},
        {"lr": 0.01},
    ],
    ids=["script", "folder", "argument", "shape", "layer", "config", "rate"],
)
@pytest.mark.one_in(3)
def test_each_of_two_jobs_resumes_its_own_run(other, in_two_calls):
    job = {"config": {"dropout": 0.1}, "in_two_calls": in_two_calls}
    first = train(**job)
    before = contents(first)
    second = train(**job | other, step=0)
    assert contents(first) == before
    assert (train(**job), train(**job | other)) == (first, second)
    assert steps_of(first) == steps_of(second) == list(range(6))
    assert len(list(first.parent.iterdir())) == 2


def test_restart_resumes_with_an_edited_script_a_wrapper_and_a_checkpoint():
    first = train("train.py --seed 1 --epochs 2", config={"seed": 1, "resume_from": None})
    Path("train.py").write_text("edited = True")
    command = f"{Path('train.py').absolute()} --epochs=9 --resume last.pt --seed=1"
    config = {"seed": 1, "resume_from": "last.pt"}
    assert train(command, lambda: nn.DataParallel(net()).cpu(), config=config) == first


def test_restart_resumes_from_a_script_that_has_moved():
    first = train()
    Path("train.py").unlink()
    assert train("copy/train.py") == first


@pytest.mark.parametrize("in_two_calls", [False, True])
def test_settings_may_change_only_where_the_run_stopped(in_two_calls):
    first = train(config={"batch": 8})
    assert train(config={"batch": 16}, step=3, in_two_calls=in_two_calls) == first
    assert train(config={"batch": 32}, step=3, in_two_calls=in_two_calls) != first
    assert steps_of(first) == list(range(6))


def test_tasks_of_a_slurm_array_and_notebooks_are_separate_jobs(monkeypatch):
    def as_job(variable, value, command):
        monkeypatch.setenv(variable, value)
        return train(command)

    tasks = [as_job("SLURM_ARRAY_TASK_ID", task, "train.py") for task in "010"]
    notebooks = [
        as_job("JPY_SESSION_NAME", f"{name}.ipynb", f"ipykernel_launcher.py -f kernel-{i}.json")
        for i, name in enumerate("aba")
    ]
    for first, second, restarted in (tasks, notebooks):
        assert first == restarted != second


def test_run_that_is_still_open_is_left_alone():
    with vitals.start(resume=True) as first, vitals.start(resume=True) as second:
        assert first.path != second.path


def test_run_of_the_first_release_is_known_by_its_command_and_modules():
    first = train()
    for path in first.rglob("attempt.json"):
        status = jsonl.decode(path.read_bytes())
        del status["script"], status["model"], status["array_task"]
        path.write_bytes(jsonl.encode(status))
    for other in ({"command": "other.py"}, {"model": lambda: net(4), "in_two_calls": True}):
        path = train(**other)
        assert path != first
        shutil.rmtree(path)
    assert train() == first
    assert steps_of(first) == list(range(6))


def test_what_was_logged_before_watch_moves_with_the_run():
    first = train()
    before = contents(first)
    with vitals.start(resume=True) as run:
        run.log(size=5, words="hello", picture=vitals.Image(np.eye(2)))
        run.log_samples("rows", label=[1, 2])
        run.watch(net(4))
        assert (run.step, vitals.current().path) == (0, run.path)
    assert contents(first) == before
    recording = vitals.load(run.path)
    assert (run.history("size"), recording.state) == ([(0, 5)], "finished")
    words, picture = recording.media()
    assert (words.step, words.data["text"], picture.data["pixels"].sum()) == (0, "hello", 510)
    assert [(row["step"], row["label"]) for row in recording.samples("rows")] == [(0, 1), (0, 2)]


@pytest.mark.parametrize("model", [net, lambda: net(4), None], ids=["same", "other", "none"])
def test_writers_are_opened_on_the_right_run_alone(model):
    calls = []

    class Spy(vitals.writers.Writer):
        def open(self, run):
            calls.append(run.path)

        def write_metrics(self, step, values, time):
            calls.append(values)

    train()
    with vitals.start(resume=True, writers=Spy()) as run:
        run.log(size=5)
        if model is not None:
            run.watch(model())
    assert calls == [run.path, {"size": 5}]


def test_ranks_without_a_store_agree_on_their_run(tmp_path):
    def launch(script, job):
        writers = []
        for rank in (1, 0):
            sys.argv = [script, f"--local-rank={rank}"]
            options = {"rank": rank, "world_size": 2, "job": job, "config": {"rank": rank}}
            writers.append(start(tmp_path / "runs", None, resume=True, **options))
        for writer in writers:
            writer.close(last_step=1)
        (place,) = {(writer.path, writer.attempt_number) for writer in writers}
        return place

    path, _ = launch("train.py", "a")
    assert launch("other.py", "b")[0] != path
    assert launch("train.py", "c") == (path, 1)


@pytest.mark.parametrize(
    ("first", "second", "is_same"),
    [
        ("--lr 1 --seed 2", "--seed=2 --lr=1", True),
        ("--max-steps 5", "--max-steps 9 --resume_from_checkpoint out/checkpoint-5", True),
        ("a.yaml", "a.yaml step-5.pt", True),
        ("optim.lr=1 trainer.max_epochs=1", "optim.lr=1 trainer.max_epochs=2 +ckpt_path=a", True),
        ("--api-key ***", "--api-key ***", True),
        ("a.yaml", "a.yaml out/checkpoint-5", True),
        ("--torch_version 2.7", "--torch_version 2.13", True),
        ("a.yaml", "b.yaml", False),
        ("a.yaml", "a.yaml big.yaml", False),
        ("--model_version v1", "--model_version v2", False),
        ("", "--augment", False),
        ("--shift -1", "--shift -2", False),
        ("optim.lr=1", "optim.lr=2", False),
        ("--warmup-steps 5", "--warmup-steps 9", False),
        ("--rank 8", "--rank 16", False),
        ("--model-checkpoint cased", "--model-checkpoint uncased", False),
    ],
)
def test_arguments_of_a_restart_and_of_a_sweep(first, second, is_same):
    assert same_arguments(first.split(), second.split(), is_distributed=False) == is_same


def test_values_that_differ_in_every_process_are_no_settings():
    first = {"loss": "<Loss object at 0x7f01>", "targets": "{'q', 'v'}", "drop_token": "***"}
    second = {"loss": "<Loss object at 0x55e2>", "targets": "{'v', 'q'}", "drop_token": 0.1}
    assert same_config(first, second, is_distributed=False)
    assert not same_config(first, second | {"targets": "{'k', 'q'}"}, is_distributed=False)
