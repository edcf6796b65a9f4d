"""A run from start to end: its arguments, its log, and the ways a process can go."""

import json
import platform
import signal
import subprocess
import sys
import threading

import forked
import numpy as np
import pytest
import torch
from crossing import slow
from torch import nn
from torch.utils.data import DataLoader, Dataset
from training import Training, column, plain_step, rows_of, series

import tensorvitals as vitals


@pytest.fixture(autouse=True)
def _runs_go_to_a_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def python(code):
    command = [sys.executable, "-c", code]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


@pytest.mark.parametrize(
    ("arguments", "told"),
    [
        ({"model": "resnet"}, "nn.Module"),
        ({"model": [nn.ReLU()]}, "ModuleDict"),
        ({"optimizer": "adam"}, "optimizer"),
        ({"optimizer": torch.optim.SGD}, "optimizer"),
        ({"optimizer": [nn.Parameter(torch.ones(1))]}, "optimizer"),
        ({"layers": "3"}, "matches none"),
        ({"layers": nn.Conv2d}, "Conv2d"),
        ({"layers": nn.Tanh()}, "layers"),
        ({"exclude": "head"}, "head"),
        ({"signals": ["grad"]}, "weight_grad"),
        ({"attributes": [3]}, "attributes"),
        ({"every": 0}, "every"),
        ({"every": 0.5}, "every"),
        ({"batch_dim": None}, "batch_dim"),
        ({"dir": None}, "dir"),
        ({"name": "../outside"}, "name"),
        ({"config": [1]}, "config"),
        ({"rules": ["nonfinite"]}, "rules"),
        ({"step": -1}, "step"),
        ({"disk_budget": "1 GB"}, "disk_budget"),
    ],
)
def test_a_wrong_argument_raises_at_once_and_leaves_nothing(arguments, told, tmp_path):
    training = Training()
    with pytest.raises(vitals.Error, match=told):
        vitals.watch(**{"model": training.model, "optimizer": training.optimizer} | arguments)
    assert list(tmp_path.iterdir()) == []
    assert not training.model._forward_hooks


def test_with_no_model_each_log_that_gives_no_step_is_one():
    with vitals.start() as run:
        run.log(a=1, b=2)
        run.log({"a": 3})
        run.log(b=4, step=1)
        run.log(a=5, step=10)
        run.log(b=6, step=2)
        run.log(a=7)
        assert run.step == 11
    recording = vitals.load(run.path)
    assert series(recording, "a") == [(0, 1), (1, 3), (10, 5), (11, 7)]
    assert series(recording, "b") == [(0, 2), (1, 4), (2, 6)]


def test_a_metric_logged_twice_in_a_step_keeps_both_values():
    training = Training()
    with training.watch() as run:
        run.log(x=0)
        training.run()
        run.log(x=1)
        training.run()
        run.log(x=2)
        run.log(x=3, step=0)
    assert series(vitals.load(run.path), "x") == [(0, 0), (0, 1), (0, 3), (1, 2)]


def test_log_takes_any_single_real_number():
    ones = [1, 1.0, True, np.float16(1), np.ones(1), torch.ones(1, 1, requires_grad=True) * 1]
    with vitals.start() as run:
        run.log({f"v{index}": one for index, one in enumerate(ones)}, last=ones[-1].bfloat16())
    assert column(vitals.load(run.path).metrics(), "value") == [1.0] * 7


@pytest.mark.parametrize("bad", [None, 1j, 10**400])
def test_if_one_value_cannot_be_logged_none_is(bad):
    with vitals.start() as run, pytest.raises(vitals.Error, match="'bad'"):
        run.log(good=1, bad=bad)
    assert len(vitals.load(run.path).metrics()) == 0


def test_calls_at_the_wrong_time_raise_and_closing_twice_does_not():
    training = Training()
    run = vitals.start()
    assert run.watch(training.model) is run
    with pytest.raises(vitals.Error, match="already watches"):
        run.watch(training.model)
    with pytest.raises(vitals.Error, match="names with values"):
        run.log(0.3)
    run.close()
    run.close()
    run.flush()
    with pytest.raises(vitals.Error, match="closed"):
        run.log(loss=1)


def test_after_flush_the_open_step_can_be_read():
    training = Training()
    with training.watch() as run:
        run.log(loss=training.run(2).losses[-1])
        run.flush()
        live = vitals.load(run.path)
        assert live.state == "running"
        assert series(live, "loss") == [(1, training.losses[-1].item())]
        rows = rows_of(live)
    assert rows == rows_of(vitals.load(run.path))


def test_other_threads_can_log_and_validate_during_training():
    def aside():
        with torch.no_grad():
            for _ in range(50):
                run.log(aside=training.model(torch.ones(1, 4)).sum())

    training = Training()
    with training.watch() as run:
        thread = threading.Thread(target=aside)
        thread.start()
        training.run(50)
        thread.join()
    recording = vitals.load(run.path)
    assert len(recording.metrics("aside")) == 50
    assert column(recording.stats("0", signal="output"), "count") == [48] * 50
    assert sum(column(recording.stats("0", signal="output", mode="eval"), "calls")) == 50


@pytest.mark.parametrize(
    ("error", "state"),
    [
        (ValueError(), "failed"),
        (KeyboardInterrupt(), "interrupted"),
        (SystemExit(0), "finished"),
        (SystemExit(1), "failed"),
    ],
)
def test_an_exception_passes_through_and_its_step_is_kept(error, state):
    training = Training()

    def train():
        with training.watch():
            training.run().loss()
            raise error

    with pytest.raises(type(error)):
        train()
    assert vitals.load().state == state
    assert column(vitals.load().stats("0", signal="output"), "step") == [0, 1]


@pytest.mark.parametrize(("step", "steps"), [(None, 5), (1, 3)])
def test_a_resumed_run_goes_on_from_its_end_or_from_a_checkpoint(step, steps):
    Training().record(3, name="job")
    recording = Training(data=lambda t: torch.ones(2, 4)).record(
        2, name="job", resume=True, step=step
    )
    inputs = recording.stats("", signal="input")
    assert recording.name == "job"
    assert column(inputs, "step") == [s for s, _ in series(recording, "optimizer/lr/0")]
    assert column(inputs, "step") == list(range(steps))
    assert column(inputs, "count") == [24] * (steps - 2) + [8] * 2


def test_a_name_in_use_is_not_overwritten():
    first, second = Training().record(3, name="job"), Training().record(1, name="job")
    assert [len(run.stats("", signal="input")) for run in (first, second)] == [3, 1]


class RunsTheModel(Dataset):
    def __init__(self, training):
        self.training, self.run = training, None

    def __len__(self):
        return 4

    def __getitem__(self, index):
        plain_step(self.training)
        self.run.log(from_worker=1)
        self.run.close()
        return index


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning", "ignore:This DataLoader will")
def test_forked_workers_neither_record_nor_close_the_run():
    training = Training()
    data = RunsTheModel(training)
    with training.watch() as data.run:
        training.run()
        for _ in DataLoader(data, num_workers=2, multiprocessing_context="fork", timeout=60):
            training.run()
        assert vitals.load().state == "running"
    recording = vitals.load()
    assert column(recording.stats("0", signal="output"), "calls") == [1] * 5
    assert "from_worker" not in column(recording.metrics(), "name")


TRAIN = """
import os, time, torch, tensorvitals as vitals
model = torch.nn.Linear(2, 2)
optimizer = torch.optim.SGD(model.parameters())
vitals.watch(model, optimizer)
for _ in range(5):
    model(torch.ones(1, 2)).sum().backward()
    optimizer.step()
"""
WAIT_AND_DIE = """
while len(vitals.load().stats("weight", signal="update")) < 5:
    time.sleep(0.1)
os.kill(os.getpid(), 9)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc tells the exit status")
@pytest.mark.parametrize(("status", "state"), [(3, "failed"), (None, "finished")])
def test_the_exit_status_decides_the_state_of_a_run_that_is_left_open(status, state):
    pytest.importorskip("tensorvitals.store.write._exit_status")
    main = f"def main():\n    tensorvitals.start().log(loss=1.0)\n    return {status}\n"
    process = python(f"import sys, tensorvitals\n{main}sys.exit(main())")
    assert (process.returncode, vitals.load().state) == (status or 0, state)
    assert len(vitals.load().metrics("loss")) == 1


@pytest.mark.parametrize(
    ("ending", "status", "state"),
    [("", 0, "finished"), slow("1 / 0", 1, "failed"), (WAIT_AND_DIE, -signal.SIGKILL, "killed")],
    ids=["exit", "exception", "kill -9"],
)
def test_a_process_that_never_closes_its_run_keeps_every_step(ending, status, state):
    process = forked.run([sys.executable, "-c", TRAIN + ending])
    assert process.returncode == status, process.stderr
    assert "tensorvitals" not in process.stderr
    assert vitals.load().state == state
    assert column(vitals.load().stats("weight", signal="update"), "step") == list(range(5))


def test_logging_and_reading_import_no_torch():
    process = python(
        "import json, sys, tensorvitals as vitals\n"
        "with vitals.start() as run:\n"
        "    run.log(loss=0.5)\n"
        "print(json.dumps([vitals.load().metrics('loss').num_rows, 'torch' in sys.modules]))"
    )
    assert json.loads(process.stdout) == [1, False], process.stderr
