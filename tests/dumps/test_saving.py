"""Whole tensors, against those that plain hooks keep of an unwatched twin."""

import builtins
import io
import itertools
import json
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from crossing import cross, slow
from safetensors.torch import load_file
from torch import nn
from training import (
    Net,
    Training,
    assert_untouched,
    column,
    nan_forward,
    scaled_step,
    with_culprit,
    zero_at,
)

import tensorvitals as vitals
from tensorvitals.capture import watcher
from tensorvitals.core.records import SeriesKey, TensorDump
from tensorvitals.core.utils.console import VitalsWarning
from tensorvitals.store import open_run


def normalised():
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 3))


def clipped_micro_batches(t):
    t.optimizer.zero_grad()
    for _ in range(2):
        t.scaler.scale(loss := t.loss()).backward()
    t.unclipped = {n: w.grad / t.scaler.get_scale() for n, w in t.model.named_parameters()}
    t.scaler.unscale_(t.optimizer)
    nn.utils.clip_grad_norm_(t.model.parameters(), 1e-3)
    t.scaler.step(t.optimizer)
    t.scaler.update()
    return loss


def kept_by_hooks(t, scale):
    kept = {}

    def keep(name, signal, tensor):
        kept.setdefault((name, signal), []).append(tensor.detach().clone())

    def on_output(name, output):
        keep(name, "output", output)
        output.register_hook(lambda gradient: keep(name, "output_grad", gradient / scale))

    t.model.register_forward_pre_hook(lambda _, args: keep("", "input", args[0]))
    for name, module in t.model.named_modules():
        module.register_forward_hook(lambda _, __, output, name=name: on_output(name, output))
    before = {name: weight.detach().clone() for name, weight in t.model.named_parameters()}
    t.run()
    for name, weight in t.model.named_parameters():
        keep(name, "weight", before[name])
        keep(name, "weight_grad", t.unclipped[name])
        keep(name, "update", weight - before[name])
    for name in ("1.running_mean", "1.running_var"):
        keep(name, "buffer", t.model.get_buffer(name))
    return kept


@pytest.mark.parametrize("on_device", [False, True])
@pytest.mark.parametrize("scale", [None, 1024.0])
def test_everything_is_saved_exactly_and_training_is_untouched(monkeypatch, scale, on_device):
    monkeypatch.setattr(watcher, "is_remote", lambda tensor: on_device)
    arguments = {"model": normalised, "step": clipped_micro_batches, "scale": scale}
    recording = assert_untouched(options={"dump": True}, **arguments)
    expected = kept_by_hooks(Training(**arguments).run(), scale or 1)
    saved = recording.tensors(steps=1)
    assert len(saved) == sum(map(len, expected.values()))
    for tensor in saved:
        wanted = expected[tensor.name, tensor.signal][tensor.call].numpy()
        np.testing.assert_array_equal(tensor.value(), wanted, str(tensor), strict=True)
    order = list(dict.fromkeys(tensor.signal for tensor in saved))
    assert order == ["weight", "input", "output", "output_grad", "weight_grad", "buffer", "update"]


def test_an_output_is_saved_before_an_in_place_op_changes_it():
    t = Training(lambda: nn.Sequential(nn.Linear(4, 8), nn.ReLU(inplace=True)))
    before, after = (
        x.value() for x in t.record(1, dump=True).tensors(r"^\d$", regex=True, signal="output")
    )
    assert before.min() < 0
    np.testing.assert_array_equal(after, before.clip(0))


@cross(
    dtype=[
        "bfloat16",
        "float16",
        "float8_e4m3fn",
        "float8_e5m2",
        "float64",
        "int64",
        "bool",
        "complex64",
    ],
    shape=[(3, 5), (), (0, 2)],
)
def test_every_dtype_comes_back_and_safetensors_opens_the_file(dtype, shape):
    x = (
        (torch.randn(shape) * 9).to(getattr(torch, dtype)).permute(*reversed(range(len(shape))))
        if shape
        else torch.tensor(3.5).to(getattr(torch, dtype))
    )
    with vitals.watch(model := nn.Identity(), dump=True, rules=[]) as run, torch.no_grad():
        model(x)
    [tensor] = vitals.load(run.path).tensors(signal="output")
    assert (tensor.dtype, tensor.shape, tensor.mode) == (dtype, tuple(x.shape), "eval")
    assert tensor.value().tolist() == x.tolist()
    stored = {k: v for file in run.path.rglob("dumps/*") for k, v in load_file(file).items()}
    assert stored["eval//output/0/0"].dtype == x.dtype
    assert stored["eval//output/0/0"].tolist() == x.tolist()


@pytest.mark.parametrize(
    "dump",
    [
        vitals.Dump("0", signals=["output", "weight"], steps="0,5-6"),
        {"names": ["0", "0.*"], "signals": ["output", "weight"], "steps": [0, 5, 6]},
    ],
)
def test_tensors_are_chosen_by_name_signal_and_step_whatever_every_says(dump):
    recording = Training().record(8, dump=dump, every=4)
    assert [(t.step, t.name) for t in recording.tensors()] == [
        (step, name) for step in (0, 5, 6) for name in ("0.weight", "0.bias", "0")
    ]
    assert column(recording.stats("0", signal="output"), "step") == [0, 4, 5, 6]


def test_dump_next_saves_the_next_step_only():
    t = Training()
    with t.watch() as run:
        run.dump_next("2.bias", signals="weight")
        t.run(3)
        vitals.current().dump_next(signals="input")
        t.run(2)
    saved = vitals.load(run.path).tensors()
    assert [(t.step, t.name, t.signal) for t in saved] == [
        (0, "2.bias", "weight"),
        (3, "", "input"),
    ]


def test_a_step_that_the_scaler_skips_has_no_update():
    recording = Training(step=scaled_step, scale=2.0**24).record(1, dump=True)
    assert recording.tensors(signal="update") == []
    assert not np.isfinite(recording.tensors("2.bias", signal="weight_grad")[0].value()).all()


@pytest.mark.parametrize(
    ("dump", "words"),
    [
        ("5-x", "steps="),
        ({"names": "fc*"}, "matches nothing"),
        ({"names": "2.wieght"}, "Closest: 2.weight"),
        ({"signals": "input_grad"}, "not recorded"),
        ({"names": "0", "signals": "input"}, "only output, output_grad, update"),
        ({"layers": "0"}, "no 'layers'"),
        ({"max_bytes": 0}, "max_bytes"),
    ],
)
def test_a_wrong_choice_is_refused_before_a_run_is_made(dump, words):
    with pytest.raises(vitals.Error, match=words):
        Training().watch(dump=dump)
    assert list(Path().iterdir()) == []


def test_the_budget_holds_over_a_resume_and_what_it_cost_is_listed():
    for options in ({}, {"resume": True}):
        with pytest.warns(VitalsWarning, match="max_bytes=3,000") as caught:
            recording = Training().record(20, name="run", dump={"max_bytes": 3000}, **options)
        assert len(caught) == 1
    saved = recording.tensors()
    assert 2500 < sum(t.value().nbytes for t in saved if t.has_value()) <= 3000
    lost = next(tensor for tensor in saved if not tensor.has_value())
    assert lost.value() is None
    assert "not saved: it did not fit" in repr(lost)
    assert recording.stats("0", signal="output").num_rows == 40


def test_a_tensor_prints_as_one_line():
    t = Training(lambda: Net(lambda m, x: (m.fc(x), m.fc(x)), fc=nn.Linear(4, 2)))
    recording = t.record(1, dump=True)
    assert (
        repr(recording.tensors("fc", signal="output")[1])
        == "<fc output float32[6, 2], step 0, call 1>"
    )
    assert (
        repr(recording.tensors(signal="output", slots=1))
        == "[<(model) output:1 float32[6, 2], step 0>]"
    )


@pytest.mark.parametrize("steps", [5, slow(100)])
def test_one_tensor_of_thousands_is_read_without_any_other(steps, monkeypatch):
    place = {"config": None, "resume": False, "step": None, "rank": 0, "world_size": 1}
    writer = open_run(Path("vitals"), "big", **place)
    for step in range(steps):
        for index in range(1000):
            data = np.full(16, step * 1000 + index, np.float32).view(np.uint8).data
            series = SeriesKey(f"layer{index}", "output", 0, "train")
            writer.add_tensor(TensorDump(step, series, 0, "float32", (16,), data))
    writer.close(last_step=steps - 1)

    reads = []

    class Counted(io.FileIO):
        def readinto(self, buffer):
            reads.append(super().readinto(buffer))
            return reads[-1]

    def spy(path, *args, _open=builtins.open, **kwargs):
        return Counted(path) if path.suffix == ".safetensors" else _open(path, *args, **kwargs)

    monkeypatch.setattr(Path, "open", spy)
    recording = vitals.load()
    assert len(recording.tensors()) == 1000 * steps
    [tensor] = recording.tensors("layer777", steps=3)
    assert reads == []
    assert tensor.value().tolist() == [3777] * 16
    assert reads == [64]


def test_damage_costs_only_the_tensor_that_it_is_in():
    recording = Training().record(1, dump={"signals": "weight"})
    log = next(recording.path.rglob("dumps.jsonl"))
    file = log.parent / "dumps" / json.loads(log.read_text().splitlines()[-1])["file"]
    file.write_bytes(file.read_bytes()[:-1])
    *sound, last = recording.tensors()
    with pytest.raises(vitals.Error, match=f"{file.name} is damaged"):
        last.value()
    assert [tensor.value().shape for tensor in sound] == [(8, 4), (8,), (3, 8)]


def ask(run, *arguments):
    """Run the command, while the training goes on."""
    command = [sys.executable, "-m", "tensorvitals", "dump", *arguments]
    with subprocess.Popen(command, stdout=-1, stderr=subprocess.STDOUT, text=True) as process:
        while process.poll() is None:
            run()
            time.sleep(0.02)
        return process.returncode, process.stdout.read()


@pytest.mark.slow
def test_a_running_job_is_asked_from_the_command_line():
    t = Training()
    with t.watch() as run:
        run.flush()
        status, text = ask(t.run, "--name", "0", "--signal", "output")
        assert status == 0
        refusal = ask(t.run, "--name", "nothing")
        too_late = ask(t.run, "--steps", "0")
    [tensor] = vitals.load(run.path).tensors()
    assert (tensor.name, f"Step {tensor.step} is" in text) == ("0", True)
    assert (refusal[0], "matches nothing" in refusal[1]) == (2, True)
    assert (too_late[0], "have passed" in too_late[1]) == (2, True)
    status, text = ask(lambda: None)
    assert (status, "is finished" in text) == (2, True)


def test_a_forward_that_counts_in_a_global_trains_as_without_a_dump():
    def model():
        calls = itertools.count(1)
        return Net(lambda m, x: m.fc(x) * next(calls), fc=nn.Linear(4, 2))

    recording = assert_untouched(model=model, options={"dump": True})
    assert [node.name for node in recording.graph["fc"].consumers] == ["mul"]


def test_parts_that_are_called_by_themselves_and_lazy_layers_have_a_graph():
    parts = nn.ModuleDict({"g": nn.LazyLinear(3), "d": nn.Sequential(nn.Linear(3, 1), nn.Tanh())})
    with vitals.watch(parts, dump=0) as run:
        run.dump_next("d", signals="input")
        parts["d"](parts["g"](torch.ones(2, 5))).sum().backward()
    graph = vitals.load(run.path).graph
    assert [node.name for node in graph["d.0"].consumers] == ["d.1"]
    assert "g.weight" in [node.name for node in graph["g"].inputs]


def test_a_model_that_is_only_evaluated_takes_one_request_after_another():
    t = Training()
    with t.watch() as run, torch.no_grad():
        for name in "02":
            run.dump_next(name, signals="output")
            t.loss()
    assert [tensor.name for tensor in vitals.load(run.path).tensors()] == ["0", "0", "2"]


@pytest.mark.slow
def test_diff_tells_a_skipped_update_a_zero_of_another_sign_and_an_empty_output():
    def record(factor=1.0, **options):
        t = Training(
            lambda: Net(lambda m, x: (m.fc(x), x[:0], x.abs() * 0 * factor), fc=nn.Linear(4, 2))
        )
        return t.record(2, **options).path

    assert vitals.diff(record(), record()).verdict == "identical"
    assert vitals.diff(record(dump=True), record(-1.0, dump=True)).first.slot == 2
    runs = (
        Training(lambda: with_culprit(nan_forward), data=zero_at(1)).record(3, on_fault=action).path
        for action in ("warn", "skip")
    )
    assert "step 1, whose update B skipped" in str(vitals.diff(*runs).explanation)


def test_a_watchpoint_that_is_judged_late_skips_no_other_step(capsys):
    rule = vitals.rules.TensorTooLarge(max_gt=50, signals="input")
    t = Training(data=lambda t: torch.randn(6, 4) + 100 * (t.index == 3))
    recording = t.record(15, rules=[rule], on_fault={rule.kind: "skip"})
    assert recording.metrics("optimizer/skipped").num_rows == 0
    assert "Step 3 was judged after its update" in capsys.readouterr().err
