import dataclasses
import graphlib
import random
import subprocess
import sys
import time
from types import SimpleNamespace

import psutil
import pytest
import torch
from torch import nn

import tensorvitals as vitals
from tensorvitals.analysis.performance import fusion, groups
from tensorvitals.cli.render.profile.fusion import render
from tensorvitals.core.utils import strict_json
from tensorvitals.debugging.tracing.op_tracer import describe_call
from tensorvitals.profiling import fusion_benchmark, ops, verify

PEAKS = {
    "device": "cpu",
    "dtype": "float32",
    "flops_per_second": 1e10,
    "bytes_per_second": 1e9,
    "launch_seconds": 1e-6,
    "workers": 1,
    "grain": 32_768,
}


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def chain(x):
    return (x.sin() * 2).T.tanh()


def summary_of(model, x, op_seconds=None, **peaks):
    graph = ops.trace(model, [(describe_call("", model, (x,), {}), 1)], allow_in_process=True)
    times = None
    if op_seconds is not None:
        rows = [
            {"name": f"aten::{name}", "forward_seconds": seconds, "backward_seconds": 0}
            for name, seconds in op_seconds.items()
        ]
        times = {"step_seconds": 0.01, "ops": rows}
    return fusion.of_graph(graph | {"peaks": PEAKS | peaks}, times)


@pytest.fixture(scope="module")
def timed():
    return summary_of(
        Calls(chain), torch.ones(512, 512), dict.fromkeys(("sin", "mul", "tanh"), 1e-3)
    )


def test_like_groups_are_counted_together_and_products_part_them():
    x = torch.ones(64, 64)
    model = nn.Sequential(Calls(chain), Calls(lambda x: x @ x), Calls(chain))
    (group,) = summary_of(model, x).groups
    assert (group.ops, group.modules, group.count) == (["sin", "mul", "tanh"], ["0", "2"], 2)
    assert group.source == f"{__file__}:{chain.__code__.co_firstlineno + 1}"
    # Two tensors between the three ops are each written and read no more.
    assert (group.saved_bytes, group.saved_launches) == (2 * 4 * x.nbytes, 4)


def test_what_is_needed_outside_is_still_written():
    def function(x):
        between = x.sin()
        return between, between.cos()

    x = torch.ones(64, 64)
    assert summary_of(Calls(function), x).groups[0].saved_bytes == x.nbytes


def test_a_path_through_a_product_keeps_ops_apart():
    def function(x):
        y = x.sin()
        return y + y @ y

    assert summary_of(Calls(function), torch.ones(8, 8)).groups == []


@pytest.mark.parametrize("seed", range(30))
def test_groups_of_a_random_graph_are_small_and_form_no_cycle(seed):
    rng = random.Random(seed)
    opaque = rng.choice([0.002, 0.1, 0.4])
    graph = [
        {
            "pattern": "opaque" if rng.random() < opaque else "elementwise",
            "after": [rng.randrange(max(at - 30, 0), at) for _ in range(rng.randrange(3)) if at],
            "phase": "forward",
            "bytes": 1,
        }
        for at in range(600)
    ]
    found = groups.fusable_groups(graph)
    owner = {at: group[0] for group in found for at in group}
    assert 0 < len(owner) == sum(map(len, found))
    assert all(len(group) <= 200 for group in found)
    assert all(graph[at]["pattern"] != "opaque" for at in owner)
    merged = graphlib.TopologicalSorter()
    for at, op in enumerate(graph):
        node = owner.get(at, at)
        merged.add(node, *({owner.get(before, before) for before in op["after"]} - {node}))
    merged.prepare()


def test_the_gain_is_bounded_by_the_measured_time(timed):
    assert timed.groups[0].seconds == pytest.approx(3e-3)
    assert timed.groups[0].gain == pytest.approx(0.2)
    assert [one.basis for one in fusion.advice(timed)] == ["estimated"]
    assert '"saved_bytes"' in strict_json.dumps(timed)
    already_fused = summary_of(Calls(chain), torch.ones(512, 512), {})
    assert fusion.advice(already_fused) == []


@pytest.mark.parametrize(("size", "workers", "gains"), [(64, 8, 1), (64, 1, 0), (1024, 8, 0)])
def test_branches_gain_only_where_they_leave_workers_idle(size, workers, gains):
    model = Calls(lambda x: (x @ x).relu() + (x.T @ x).tanh())
    (fork,) = summary_of(model, torch.ones(size, size), workers=workers).branches
    assert len(fork.starts) == 2
    assert (fork.saved_seconds > 0) == gains


def test_a_rebuilt_group_computes_what_the_model_does():
    def function(x):
        first, second = nn.functional.gelu(x, approximate="tanh").chunk(2)
        return (first * second).clamp(max=float("inf")).double().softmax(-1)

    x = torch.randn(8, 4)
    (group,) = summary_of(Calls(function), x).groups
    assert torch.equal(fusion_benchmark.rebuild(group.recipe)(x)[-1], function(x))


@pytest.mark.parametrize(
    "name", ["aten.from_file.default", "aten.save.default", "prims.sin.default", "aten.sin.op", "x"]
)
def test_a_recipe_may_name_only_arithmetic(name):
    step = {"op": name, "args": [], "kwargs": {}, "outputs": []}
    with pytest.raises(vitals.Error, match="is no elementwise"):
        fusion_benchmark.rebuild({"inputs": [], "ops": [step], "outputs": []})


@pytest.mark.parametrize(("compiled", "bases"), [(1e-3, ["measured"]), (4e-3, [])])
def test_a_group_that_was_tried_is_advised_only_if_faster(timed, monkeypatch, compiled, bases):
    answers = [{"eager": 3e-3, "compiled": compiled}]
    monkeypatch.setattr(verify, "_run_in_subprocess", lambda *_: (answers, ""))
    tried = verify.verify(timed)
    assert [one.basis for one in fusion.advice(tried)] == bases
    assert f"{(3e-3 - compiled) * 1e3:.2f} ms" in render(tried)[2].plain
    assert all(len(line.plain) <= 100 for line in render(tried))


@pytest.mark.skipif(sys.platform == "win32", reason="uses a shell script")
def test_the_time_limit_ends_the_trial_and_its_compiler(timed, monkeypatch, tmp_path):
    python, noted = tmp_path / "python", tmp_path / "pid"
    python.write_text(f"#!/bin/sh\nsleep 60 &\necho $! > {noted}\nwait\n")
    python.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(python))
    tried = verify.verify(timed, seconds=1.5)
    assert tried.groups[0].trial.failure == "not done within 1.5 s"
    assert [one.basis for one in fusion.advice(tried)] == ["estimated"]
    for _ in range(100):
        try:
            if psutil.Process(int(noted.read_text())).status() == psutil.STATUS_ZOMBIE:
                return
        except psutil.NoSuchProcess:
            return
        time.sleep(0.05)
    pytest.fail("the compiler still runs")


def test_verifying_and_reading_import_no_torch():
    code = "import sys, tensorvitals.profiling.verify; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_damaged_graph_is_a_read_error():
    profile = SimpleNamespace(section={"cost": {"ops": 3}}.get)
    with pytest.raises(vitals.Error, match="damaged"):
        fusion.summarize([profile])


@pytest.mark.slow
def test_verify_compiles_each_group_and_goes_on_past_one_that_fails(timed):
    (good,) = timed.groups
    bad = dataclasses.replace(good, recipe=good.recipe | {"ops": [{"op": "aten.nothing.default"}]})
    first, second = verify.verify(dataclasses.replace(timed, groups=[bad, good])).groups
    assert "aten.nothing" in first.trial.failure
    assert second.trial.failure is None
    assert min(second.trial.eager_seconds, second.trial.compiled_seconds) > 0
