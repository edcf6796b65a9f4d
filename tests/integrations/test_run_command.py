"""`tensorvitals run` against plain `python`, each in a process of its own."""

import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import forked
import pytest
from training import alarms, column, error

import tensorvitals as vitals
from tensorvitals.cli import main

RUN = ("-m", "tensorvitals", "run")

SURROUNDINGS = """
import __main__, atexit, pickle, signal, sys, warnings
class Own: pass
print(sys.argv, sys.path, __name__, __file__, __package__, __spec__ and __spec__.name)
print(sorted(vars(__main__)), warnings.filters, warnings.showwarning.__module__)
print(sys.excepthook is sys.__excepthook__, sys.exc_info(), signal.getsignal(signal.SIGTERM))
print({"torch", "numpy"} & set(sys.modules), input())
atexit.register(lambda: print(pickle.dumps(Own())))
"""

TRAINING = """
import os, sys, torch
from torch import nn

class Log(nn.Module):
    def forward(self, x):
        return x.log()

class Data(torch.utils.data.Dataset):
    def __len__(self):
        return 8
    def __getitem__(self, index):
        return torch.full((4,), -9.0 if index == 4 and "nan" in sys.argv else 1 + index / 8)

if __name__ == "__main__":
    os.chdir("elsewhere")
    torch.manual_seed(0)
    model = nn.Sequential(Log(), nn.Linear(4, 8), nn.Dropout(), nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    if "ddp" in sys.argv:
        torch.distributed.init_process_group("gloo")
        model = nn.parallel.DistributedDataParallel(model)
    workers = {"num_workers": 1, "multiprocessing_context": "spawn"} if "spawn" in sys.argv else {}
    for x in torch.utils.data.DataLoader(Data(), 2, **workers):
        loss = model(x + int(os.environ.get("RANK", 0))).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(loss.item().hex(), flush=True)
    if "ddp" in sys.argv:
        torch.distributed.destroy_process_group()
    if "fail" in sys.argv:
        loss.backward()
"""


def write(name, source):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(textwrap.dedent(source))


def python(*arguments):
    command = [sys.executable, *arguments]
    return subprocess.run(command, input="typed\n", capture_output=True, text=True, timeout=300)


def with_torch_loaded(*arguments):
    return forked.run([sys.executable, *arguments], input="typed\n")


def outcome(process):
    lines = process.stderr.splitlines()
    theirs = [line for line in lines if not line.startswith("tensorvitals: ")]
    return process.returncode, process.stdout, theirs


@pytest.fixture
def script():
    Path("elsewhere").mkdir()
    write("train.py", TRAINING)
    return "train.py"


@pytest.mark.parametrize("target", [["code/train.py"], ["-m", "code_.train"], ["-m", "code_"]])
def test_script_finds_everything_as_python_leaves_it(target):
    for name in ("code/train.py", "code_/train.py", "code_/__main__.py"):
        write(name, SURROUNDINGS)
    arguments = *target, "--help", "--name", "x", "--", "-m", "a b", ""
    plain, watched = python(*arguments), python(*RUN, "--every", "2", *arguments)
    assert plain.returncode == 0
    assert outcome(watched) == outcome(plain)
    assert watched.stderr.count("saw no training") == 1
    assert not Path("vitals").exists()


@pytest.mark.parametrize(
    "source",
    [
        "raise SystemExit(7)",
        "raise SystemExit('no data')",
        "open('missing')",
        "def broken(:",
        "raise KeyboardInterrupt",
        "import os; os.kill(os.getpid(), 15)",
        "try: 1 / 0\nexcept Exception as error: raise EOFError from error",
        "import sys; sys.excepthook = lambda *a: print(a[2].tb_frame.f_code.co_name); 1 / 0",
    ],
)
def test_script_ends_as_it_does_under_python(source):
    write("train.py", source)
    assert outcome(python(*RUN, "train.py")) == outcome(python("train.py"))


@pytest.mark.slow
def test_training_prints_and_fails_the_same_and_its_failure_ends_the_run(script):
    plain, watched = python(script, "fail"), python(*RUN, "--name", "a", script, "fail")
    assert "backward through the graph a second time" in plain.stderr
    assert outcome(watched) == outcome(plain)
    recording = vitals.load("vitals/a")
    assert recording.state == "failed"
    assert column(recording.stats("1", signal="output"), "step") == [0, 1, 2, 3]


@pytest.mark.slow
def test_a_script_can_be_recovered(script):
    watched = with_torch_loaded(*RUN, "--on-fault", "recover", script, "nan")
    assert watched.returncode == 0
    assert "Recovery skipped step 2" in watched.stderr
    assert "nan" not in watched.stdout.split()[-1]


@pytest.mark.slow
def test_options_reach_the_run(script):
    options = "--dir", "out", "--on-fault", "skip", "--every", "2", "--exclude", "3"
    watched = with_torch_loaded(*RUN, *options, script, "nan")
    assert watched.returncode == 0
    assert "nan" not in watched.stdout.split()[-1]
    recording = vitals.load("out")
    assert (recording.state, alarms(recording)) == ("finished", error(2, "forward", "0"))
    assert column(recording.stats("1", signal="output"), "step") == [0, 2]
    assert "3" not in column(recording.stats(), "name")


@pytest.mark.slow
def test_spawned_workers_load_classes_of_the_script_and_resume_goes_on(script):
    assert outcome(python(*RUN, script, "spawn")) == outcome(python(script, "spawn"))
    assert with_torch_loaded(*RUN, "--resume", script, "spawn").returncode == 0
    assert column(vitals.load("vitals").stats("1", signal="output"), "step") == list(range(8))


@pytest.mark.slow
def test_ranks_of_torchrun_share_a_run(script, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    meeting = "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"
    torchrun = "-m", "torch.distributed.run", "--nproc-per-node=2", *meeting
    plain, watched = python(*torchrun, script, "ddp"), python(*torchrun, *RUN, script, "ddp")
    assert watched.returncode == 0, watched.stderr
    assert sorted(watched.stdout.replace("\n", "")) == sorted(plain.stdout.replace("\n", ""))
    rows = vitals.load("vitals").stats("1", signal="output")
    places = zip(column(rows, "step"), column(rows, "rank"), strict=True)
    assert sorted(places) == [(step, rank) for step in range(4) for rank in range(2)]


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_signal_ends_the_script_and_the_run(script, number):
    write(script, f"{TRAINING}    os.kill(os.getpid(), {int(number)})\n    input()\n")
    # A shell's background job ignores SIGINT, and would pass that on.
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        assert python(*RUN, script).returncode == -number
    finally:
        signal.signal(signal.SIGINT, inherited)
    assert vitals.load("vitals").state == "interrupted"


def test_missing_module_is_a_wrong_call():
    process = python(*RUN, "-m", "no_such.module")
    assert (process.returncode, process.stderr.count("\n")) == (2, 1)


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["missing.py"], "not a file"),
        (["--name", "a/b", "train.py"], "cannot name a folder"),
        (["--dir", "train.py/runs", "train.py"], "is a file"),
        (["--on-fault", "stop", "train.py"], "--on-fault"),
        (["--every", "0", "train.py"], "--every"),
    ],
)
def test_wrong_call_is_refused_before_the_script_starts(
    script, arguments, complaint, capsys, monkeypatch
):
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
    with pytest.raises(SystemExit, match="2"):
        main(["run", *arguments])
    assert complaint in capsys.readouterr().err
