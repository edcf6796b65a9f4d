"""Watching leaves one live run on a model, and runs none of the model's attribute code."""

import threading

import pytest
import torch
from torch import nn

import tensorvitals as vitals
from tensorvitals.core.utils.console import VitalsWarning


def two_parts():
    return nn.Sequential(nn.Sequential(nn.Linear(4, 4)), nn.Linear(4, 1))


def train(model, optimizer, steps=3):
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.ones(2, 4)).square().mean().backward()
        optimizer.step()


@pytest.mark.parametrize("in_two_calls", [False, True])
def test_running_the_cell_again_closes_the_earlier_run(in_two_calls):
    model = two_parts()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    threads = set(threading.enumerate())
    runs = []
    for _ in range(3):
        runs.append((vitals.start().watch if in_two_calls else vitals.watch)(model, optimizer))
        train(model, optimizer)
    assert [vitals.load(run.path).state for run in runs] == ["finished", "finished", "running"]
    with pytest.warns(VitalsWarning, match="a later watch"):
        runs[0].log(late=1.0)
    runs[-1].close()
    for run in runs:
        assert vitals.load(run.path).stats("1", signal="output")["step"].to_pylist() == [0, 1, 2]
    assert not any(module._forward_hooks for module in model.modules())
    assert set(threading.enumerate()) <= threads


def test_the_cell_can_resume_its_own_run():
    model = two_parts()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for _ in range(2):
        run = vitals.watch(model, optimizer, name="cell", resume=True)
        train(model, optimizer)
    run.close()
    assert vitals.load(run.path).stats("1", signal="output")["step"].to_pylist() == [*range(6)]


@pytest.mark.parametrize(
    ("pair", "state"),
    [
        (lambda m: (m, nn.DataParallel(m)), "finished"),
        (lambda m: (m, m[0]), "running"),
        (lambda m: (m[0], m), "finished"),
        (lambda m: (nn.ModuleDict({"a": m[0], "b": m[1]}), nn.ModuleList(m)), "finished"),
        (lambda m: (m[0], m[1]), "running"),
        (lambda m: (m, nn.Sequential(m[0], nn.Linear(4, 2))), "running"),
        (lambda m: (m, two_parts()), "running"),
    ],
    ids=["wrapper", "part", "whole", "regrouped", "siblings", "shared trunk", "twin"],
)
def test_which_models_count_as_the_same(pair, state):
    earlier, later = pair(two_parts())
    first = vitals.watch(earlier)
    vitals.watch(later).close()
    assert vitals.load(first.path).state == state
    first.close()


def test_a_run_in_a_with_block_and_a_wrong_call_close_nothing():
    model = two_parts()
    with vitals.watch(model) as scoped:
        second = vitals.watch(model)
        with pytest.raises(vitals.UsageError):
            vitals.watch(model, name="a/b")
        assert [vitals.load(run.path).state for run in (scoped, second)] == ["running"] * 2
        second.close()


class Configured(nn.Module):
    """Like a diffusers model, it warns when a setting is read as an attribute."""

    def __init__(self, asked):
        super().__init__()
        self.asked = asked
        self.layer = nn.Linear(4, 1)

    def __getattr__(self, name):
        if name != "layer":
            self.asked.append(name)
        return super().__getattr__(name)

    @property
    def dropout(self):
        self.asked.append("dropout")
        return 0.5

    def forward(self, x):
        return self.layer(x)


def test_a_models_getattr_and_properties_are_not_run():
    asked = []
    model = Configured(asked)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    asked.clear()
    with vitals.watch(model, optimizer):
        train(model, optimizer, 12)
        with torch.no_grad():
            model.eval()(torch.ones(2, 4))
    assert asked == []
