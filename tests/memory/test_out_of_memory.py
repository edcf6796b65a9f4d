import gc
import json
import sys
import traceback
import weakref
from pathlib import Path, PureWindowsPath
from types import SimpleNamespace

import forked
import pytest
import torch
from torch import nn

import tensorvitals as vitals
from tensorvitals.analysis.check import check
from tensorvitals.analysis.performance import steps
from tensorvitals.analysis.performance.memory import advice, summarize_memory
from tensorvitals.capture.memory import limits, oom_errors
from tensorvitals.store import RunReader

HUNGRY = Path(__file__).with_name("hungry.py")
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="RLIMIT_AS is enforced on Linux")


def allocate_too_much(*_):
    torch.empty(2**50)


class Greedy(nn.Module):
    fails_in = None

    def forward(self, x):
        y = x.tanh()
        if self.fails_in == "forward":
            allocate_too_much()
        if self.fails_in == "backward":
            y.grad_fn.register_hook(allocate_too_much)
        return y


class GreedyAdam(torch.optim.Adam):
    fails = False

    def step(self):
        return allocate_too_much() if self.fails else super().step()


class Training:
    def __init__(self, folder):
        self.model = nn.Sequential(nn.Linear(16, 64), Greedy(), nn.Linear(64, 4))
        self.optimizer = GreedyAdam(self.model.parameters())
        self.run = vitals.watch(self.model, self.optimizer, dir=folder)
        for _ in range(3):
            self.step(torch.randn(8, 16))

    def step(self, x, fails_in=None):
        self.model[1].fails_in, self.optimizer.fails = fails_in, fails_in == "optimizer"
        self.optimizer.zero_grad()
        self.model(x).square().mean().backward()
        self.optimizer.step()


@pytest.fixture
def training(tmp_path):
    training = Training(tmp_path)
    yield training
    training.run.close()


def launch(folder, way, how):
    runner = ["-m", "tensorvitals", "run"] * (how == "command")
    command = [sys.executable, *runner, HUNGRY, way, how]
    done = forked.run(command, cwd=folder)
    return done, vitals.load(folder / "vitals")


def of_memory(holder):
    return [finding for finding in holder.findings if finding.kind == "out_of_memory"]


@pytest.mark.parametrize(
    ("phase", "where"), [("forward", "1"), ("backward", "1"), ("optimizer", "")]
)
def test_a_fatal_failure_is_placed_and_goes_on_unchanged(training, phase, where):
    with pytest.raises(RuntimeError, match="DefaultCPUAllocator") as raised, training.run:
        training.step(torch.randn(8, 16), phase)
    assert raised.value.__context__ is None
    assert traceback.extract_tb(raised.tb)[-1].name == "allocate_too_much"
    [finding] = of_memory(training.run)
    assert (finding.severity, finding.step) == ("error", 3)
    assert (finding.phase, finding.where, finding.incident) == (phase, where, None)
    assert finding.source == f"{__file__}:{allocate_too_much.__code__.co_firstlineno + 1}"
    assert "Asking for 4 PiB" in finding.message
    assert "(8, 16), as usual" in finding.message
    assert check(training.run.path) == vitals.load(training.run.path).findings


def test_the_parts_agree_with_a_hand_count(training):
    with pytest.raises(RuntimeError), training.run:
        training.step(torch.randn(100, 16), "forward")
    facts = RunReader(training.run.path).events("fact")
    parts = next(fact["data"]["parts"] for fact in facts if fact["kind"] == "out_of_memory")
    weights = 4 * (16 * 64 + 64 + 64 * 4 + 4)
    assert (parts["weights"], parts["gradients"], parts["all_gradients"]) == (weights, 0, weights)
    assert parts["optimizer"] == 2 * weights + 4 * 4  # and a step count for each parameter
    assert parts["activations"] == 4 * 100 * (16 + 64 + 64)


@pytest.mark.one_in(2)
@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_caught_failures_keep_nothing_alive_and_are_one_quiet_note(training, phase, capsys):
    gc.disable()
    try:
        for _ in range(100):
            x = torch.randn(2**10 if phase == "backward" else 64, 16)
            held = weakref.ref(x)
            with pytest.raises(RuntimeError):
                training.step(x, phase)
            training.step(torch.randn(8, 16))
            del x
            assert held() is None
    finally:
        gc.enable()
    training.run.close()
    [finding] = of_memory(training.run)
    assert finding.severity == "note"
    assert "100 times" in finding.message
    assert "Out of memory" not in capsys.readouterr().err
    assert vitals.load(training.run.path).stats("0", signal="output").num_rows == 103
    assert (
        sum(e["kind"] == "out_of_memory" for e in RunReader(training.run.path).events("fact")) < 30
    )


def test_a_failure_of_the_optimizer_is_seen_by_a_retry(training):
    try:
        training.step(torch.randn(8, 16), "optimizer")
    except RuntimeError:
        training.step(torch.randn(8, 16))
    assert [(f.phase, f.severity) for f in of_memory(training.run)] == [("optimizer", "note")]


def test_a_caught_failure_that_ends_the_training_is_a_warning(training):
    with pytest.raises(RuntimeError):
        training.step(torch.randn(8, 16), "forward")
    training.run.close()
    assert [finding.severity for finding in of_memory(training.run)] == ["warning"]


def test_other_errors_are_not_taken_for_it(training):
    with pytest.raises(RuntimeError, match="shapes"), training.run:
        training.step(torch.randn(8, 17))
    assert not of_memory(training.run)


@pytest.mark.parametrize(
    ("error", "asked"),
    [
        (torch.cuda.OutOfMemoryError("CUDA out of memory. Tried to allocate 1.50 GiB."), 3 << 29),
        (MemoryError("Unable to allocate 8.00 MiB for an array"), 8 << 20),
        (MemoryError(), None),
        (RuntimeError("std::bad_alloc"), None),
    ],
)
def test_each_allocators_error_is_read(error, asked):
    assert oom_errors.is_out_of_memory(error)
    assert oom_errors.bytes_asked(error) == asked


@pytest.mark.parametrize(
    ("membership", "file"),
    [
        ("0::/job/step", "job/memory.max"),
        ("4:memory:/job/step", "memory/job/memory.limit_in_bytes"),
    ],
)
def test_the_limit_of_an_outer_cgroup_is_found(tmp_path, monkeypatch, membership, file):
    (tmp_path / file).parent.mkdir(parents=True)
    (tmp_path / file).write_text("1000000\n")
    (tmp_path / "membership").write_text(membership)
    monkeypatch.setattr(limits, "_CGROUPS", tmp_path)
    monkeypatch.setattr(limits, "_MEMBERSHIP", tmp_path / "membership")
    assert limits.limits(None)["cgroup"] == 1000000


@pytest.mark.slow
@on_linux
@pytest.mark.parametrize(
    ("way", "how", "words"),
    [
        ("batch", "command", "12,500.0 times the usual (8, 16)"),
        pytest.param("batch", "with", "This batch is too large", marks=pytest.mark.slow),
        pytest.param("model", "bare", "The model does not fit", marks=pytest.mark.slow),
        pytest.param("validation", "bare", "had no backward", marks=pytest.mark.slow),
    ],
)
def test_a_process_under_a_limit_is_told_its_cause(tmp_path, way, how, words):
    done, recording = launch(tmp_path, way, how)
    assert done.returncode == 1
    assert "DefaultCPUAllocator" in done.stderr
    [finding] = of_memory(recording)
    assert finding.severity == "error"
    assert words in finding.message
    assert words in done.stderr


@on_linux
@pytest.mark.slow
def test_a_batch_size_finder_gets_its_memory_back(tmp_path):
    done, recording = launch(tmp_path, "finder", "with")
    assert not any(json.loads(done.stdout)["kept"])
    assert [finding.severity for finding in of_memory(recording)] == ["note"]


@on_linux
def test_readings_survive_a_kill_which_is_blamed_on_memory_only_near_the_limit(tmp_path):
    done, recording = launch(tmp_path, "killed", "bare")
    assert done.returncode == -9
    reader = RunReader(recording.path)
    summary = summarize_memory(reader)
    host = summary.ranks[0].host
    assert host.last - host.first > 100 << 20
    assert not advice(summary)

    reader.events = lambda kind: [
        {"rank": 0, "kind": "memory_limits", "data": {"cgroup": host.last + (10 << 20)}}
    ]
    [told] = advice(summarize_memory(reader))
    assert "killed, perhaps for memory" in told.message


def assert_split_is_of(run, whole_steps):
    reader = RunReader(run.path)
    [split] = steps.summarize(steps.trace_of(reader)).ranks
    timings = vitals.load(run.path).timings(steps=whole_steps)
    assert split.steps == len(whole_steps)
    for part, mean in split.parts.items():
        assert mean == pytest.approx(timings[part].to_numpy().mean(), rel=1e-4)
    assert steps.latest_breakdown(reader, 0) == split


@pytest.mark.parametrize("phase", ["forward", "backward", "optimizer"])
def test_the_step_that_ends_the_run_is_not_in_the_time_split(training, phase):
    with pytest.raises(RuntimeError, match="allocate"), training.run:
        training.step(torch.randn(8, 16), phase)
    assert_split_is_of(training.run, [1, 2])


def test_nor_is_a_step_that_another_error_ends(training):
    with pytest.raises(RuntimeError, match="shapes"), training.run:
        training.step(torch.randn(8, 15))
    assert_split_is_of(training.run, [1, 2])


@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_nor_is_a_step_that_was_tried_again(training, phase):
    with pytest.raises(RuntimeError, match="allocate"):
        training.step(torch.randn(8, 16), phase)
    for _ in range(3):
        training.step(torch.randn(8, 16))
    training.run.close()
    assert_split_is_of(training.run, [1, 2, 4, 5])


def test_the_optimizer_is_recognised_by_a_windows_path(monkeypatch):
    monkeypatch.setattr(oom_errors, "os", SimpleNamespace(sep="\\"))
    monkeypatch.setattr(oom_errors, "_TORCH", PureWindowsPath(r"C:\env\torch"))
    with pytest.raises(MemoryError) as caught:
        exec(compile("raise MemoryError", r"C:\env\torch\optim\adam.py", "exec"))
    assert oom_errors.is_in_optimizer(caught.value)
