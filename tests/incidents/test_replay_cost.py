"""A diagnosis takes little memory, frees it, and cannot lose the finding."""

import gc
import json
import os
import runpy
import subprocess
import sys
import time
import weakref
from pathlib import Path

import forked
import psutil
import pytest
import torch
from exact import same_bits
from faulty import BAD_SAMPLE, BAD_STEP, Code, adam, batch, findings_of, network, unit_length, watch
from safetensors.torch import load_file
from torch import nn

import tensorvitals as vitals
from tensorvitals.analysis.check import check
from tensorvitals.core.replay_flag import is_replaying
from tensorvitals.debugging.incidents import saver, tensor_files
from tensorvitals.debugging.tracing import limits


def start_script(code, *arguments, start=subprocess.Popen):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    line = [sys.executable, "-c", code, *arguments]
    return start(line, env=environment, stdout=subprocess.PIPE, text=True)


LARGE_JOB = """
import sys, torch, tensorvitals as vitals
from faulty import Code
from tensorvitals.debugging.tracing import sandbox
if sys.argv[1] == "process":
    sandbox.can_fork = lambda: False
def forward(m, x, w):
    return m.rest(m.norm(m.first(x) * w[:, None]))
norm = Code(lambda _, h: h + h.square().sum(-1, keepdim=True).sqrt())
rest = torch.nn.Sequential(*[torch.nn.Linear(1024, 1024) for _ in range(50)])
model = Code(forward, first=torch.nn.Linear(8, 1024), norm=norm, rest=rest)
optimizer = torch.optim.SGD(model.parameters(), 1e-3)
with vitals.watch(model, optimizer) as run:
    for step in range(3):
        if step == 2:
            print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0], flush=True)
        for micro_batch in range(2):
            w = torch.ones(8)
            w[3] = (step, micro_batch) != (2, 1)
            model(torch.randn(8, 8), w).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
"""


@pytest.mark.slow
@pytest.mark.parametrize("where", ["child", "process"])
def test_a_diagnosis_adds_at_most_a_quarter_to_the_peak_with_its_children(where):
    with start_script(LARGE_JOB, where) as job:
        peak_before = int(job.stdout.readline()) << 10
        process, peak = psutil.Process(job.pid), 0
        while job.poll() is None:
            try:
                children = sum(child.memory_full_info().uss for child in process.children())
                peak = max(peak, process.memory_info().rss + children)
            except psutil.Error:
                continue
            time.sleep(0.01)
    assert 0.5 * peak_before < peak < 1.25 * peak_before
    [finding] = vitals.load("vitals").findings
    assert (finding.op, finding.micro_batch, finding.samples) == ("sqrt", 1, [3])
    assert "Skipped the whole model in float64" in finding.message
    assert len(load_file(Path(finding.incident, "weights.safetensors"))) == 102


@pytest.mark.slow
@pytest.mark.parametrize("job", ["weights", "activations", "vocabulary"])
def test_the_audit_and_a_diagnosis_add_at_most_a_quarter_whatever_fills_the_memory(job):
    benchmark = runpy.run_path(Path(__file__).parents[2] / "benchmarks/sandbox_memory.py")
    added = benchmark["measure"](job, "child")
    assert max(added["audit"], added["nan"]) < 0.25


def test_one_micro_batch_is_alive_at_a_time_and_nothing_waits_for_the_collector(without_fork):
    graphs, tensors, most = weakref.WeakSet(), [], []

    class Token:
        pass

    class Marks(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            graphs.add(token := Token())
            ctx.token = token
            most.append(len(graphs))
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            return gradient

    def middle(m, x):
        if is_replaying():
            tensors.extend(map(weakref.ref, (m.gain, x)))
        return Marks.apply(x * m.gain).abs().sqrt()

    model = network(middle, gain=nn.Parameter(torch.ones(8)))
    model.middle.owner = [model]  # a cycle of the user's
    optimizer = adam(model)
    gc.collect()
    gc.disable()
    try:
        with watch(model, optimizer) as run:
            for step in range(6):
                model(batch(step)).sum().backward()
            optimizer.step()
            assert tensors
            assert not any(tensor() is not None for tensor in tensors)
    finally:
        gc.enable()
    assert (run.findings[0].op, run.findings[0].micro_batch) == ("sqrt", BAD_STEP)
    assert max(most) == 1


@pytest.mark.slow
def test_higher_precision_is_tried_on_the_suspect_module_alone(without_fork):
    dtypes = set()

    def first(m, x):
        dtypes.add(m.gain.dtype)
        return x * m.gain

    model = nn.Sequential(
        Code(first, gain=nn.Parameter(torch.ones(4))), Code(lambda _, x: (x * 20).exp().log())
    ).half()
    finding = findings_of(model, lambda step: batch(step).half())[0]
    assert finding.op == "exp"
    assert "passes in float32" in finding.message
    assert dtypes == {torch.float16}


@pytest.mark.one_in(2)
def test_a_replay_that_would_not_fit_is_skipped_and_saved(either_sandbox, monkeypatch):
    def middle(m, x):
        held = [torch.ones(16 << 20) for _ in range(4)] if is_replaying() else []
        return unit_length(m, x) + len(held)

    monkeypatch.setattr(limits, "_ceiling", lambda device: limits._in_use(device) + (100 << 20))
    [finding] = findings_of(network(middle))
    assert (finding.where, finding.op) == ("middle", None)
    assert "peak memory" in finding.message
    assert vitals.replay(finding.incident, network()).samples == [BAD_SAMPLE]


KILLED_JOB = """
import faulty
from tensorvitals.core.replay_flag import is_replaying
def middle(m, x):
    while is_replaying():
        pass
    return faulty.unit_length(m, x)
faulty.findings_of(faulty.network(middle), system=False, audit=False)
"""


@pytest.mark.slow
def test_a_kill_during_the_replay_keeps_the_finding_and_leaves_no_child():
    with start_script(KILLED_JOB, start=forked.Popen) as job:
        process = psutil.Process(job.pid)
        while not (children := [c for c in process.children() if "python" in c.name()]) or not list(
            Path().glob("vitals/*/*/*/findings.jsonl")
        ):
            assert job.poll() is None
            time.sleep(0.05)
        job.kill()
    _, alive = psutil.wait_procs(children, timeout=10)
    assert all(child.status() == psutil.STATUS_ZOMBIE for child in alive)
    [finding] = vitals.load("vitals").findings
    assert (finding.severity, finding.step, finding.where) == ("error", BAD_STEP, "middle")
    assert check() == [finding]


def test_a_finding_that_the_replay_moves_is_stored_once():
    [finding] = findings_of(network(), every=2)
    [log] = Path().glob("vitals/*/*/*/findings.jsonl")
    first = json.loads(log.read_text().splitlines()[0])
    assert (first["where"], finding.where) == ("", "middle")


def test_weights_are_left_out_before_other_ranks_would_time_out(monkeypatch):
    monkeypatch.setattr(saver, "shortest_timeout", lambda: 0.0)
    [finding] = findings_of(network())
    assert not load_file(Path(finding.incident, "weights.safetensors"))
    with pytest.raises(vitals.ReplayError, match="other ranks"):
        vitals.replay(finding.incident, network())
    assert vitals.replay(finding.incident).op == "div"


def test_streamed_tensors_read_back_in_the_library(monkeypatch):
    monkeypatch.setattr(tensor_files, "_CHUNK_BYTES", 64)
    values = torch.randn(5, 7, 40)
    tensors = {
        "permuted": values.permute(2, 0, 1),
        "one long row": values.view(1, -1).bfloat16(),
        "strided": values[:, ::2, 1::3].double(),
        "mask": values > 0,
        "scalar": torch.tensor(3),
        "empty": torch.empty(0, 3),
        "expanded": values[:1].expand(4, -1, -1),
    }
    tensor_files.save_file(tensors, Path("file"))
    loaded = load_file("file")
    assert all(same_bits(loaded[name], tensor.contiguous()) for name, tensor in tensors.items())
    assert Path("file").stat().st_mode & 0o777 == 0o600
