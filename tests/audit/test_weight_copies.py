"""Master weights, and EMA, target and reference copies in the model."""

import copy

import pytest
import torch
import torch.nn.functional as F
from audit.gradient_runs import alarms, findings_of, training
from faults.kit import Net, mlp, vectors
from torch import nn


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("copies_back", [False, True])
@pytest.mark.parametrize("is_flat", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_master_weights_must_be_copied_back(tmp_path, is_flat, copies_back):
    model = nn.Sequential(nn.LayerNorm(16), mlp(widths=(16, 8, 4))).bfloat16()
    weights = list(model.parameters())
    groups = [weights] if is_flat else [[weight] for weight in weights]
    masters = [nn.Parameter(nn.utils.parameters_to_vector(group).float()) for group in groups]
    optimizer = torch.optim.Adam(masters, 5e-5)  # too small to move the norm's weight in bfloat16

    def step(number):
        x, y = vectors(number)
        model.zero_grad()
        F.cross_entropy(model(x.bfloat16()), y).backward()
        for master, group in zip(masters, groups, strict=True):
            master.grad = torch.cat([weight.grad.flatten() for weight in group]).float()
        optimizer.step()
        for master, group in zip(masters, groups, strict=True) if copies_back else ():
            nn.utils.vector_to_parameters(master.detach().bfloat16(), group)

    findings = findings_of(tmp_path, model, optimizer, step, 30)
    assert alarms(findings) == ([] if copies_back else [("not_updating", "")])


def with_copy(folder, name, follow, make=copy.deepcopy, dtype=torch.float32, steps=101):
    online = mlp(widths=(16, 16, 4)).to(dtype)
    other = make(online)
    if other is not online:
        other.requires_grad_(False)
    model = Net(lambda m, x: m.online(x), online=online, **{name: other})

    def loss(step):
        x, y = vectors(step)
        return F.cross_entropy(model(x.to(dtype)).float(), y)

    def after(step):
        for own, source in zip(other.parameters(), online.parameters(), strict=True):
            follow(step, own, source)

    optimizer = torch.optim.Adam(online.parameters(), 5e-3)
    return training(folder, model, loss, steps, optimizer, after)


def never(step, own, source):
    own.lerp(source, 0.1)  # not in place


def average(weight):
    return lambda step, own, source: own.lerp_(source, weight)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "follow", "dtype", "is_faulty"),
    [
        ("ema", never, torch.float32, False),
        (
            "target",
            lambda step, own, source: step or own[0].copy_(source[0]),
            torch.bfloat16,
            False,
        ),
        ("reference", never, torch.float32, False),
        (
            "target",
            lambda step, own, source: step == 55 and own.copy_(source),
            torch.float32,
            False,
        ),
        ("teacher", average(0.001), torch.bfloat16, True),
        ("ema", average(0.001), torch.float32, False),
        ("teacher", average(0.1), torch.bfloat16, False),
    ],
)
def test_a_copy_that_is_meant_to_follow_must_follow(tmp_path, name, follow, dtype, is_faulty):
    findings = with_copy(tmp_path, name, follow, dtype=dtype)
    assert alarms(findings) == [("not_updating", name)] * is_faulty
    if name == "ema" and follow is never:
        assert [(f.severity, f.where) for f in findings if f.kind == "not_updating"] == [
            ("note", name)
        ]


@pytest.mark.parametrize(
    ("name", "severity"),
    [("teacher", "warning"), pytest.param("tied", "note", marks=pytest.mark.slow)],
)
def test_a_copy_that_shares_its_sources_memory_is_named(tmp_path, name, severity):
    def alias(online):
        other = copy.deepcopy(online)
        for own, source in zip(other.parameters(), online.parameters(), strict=True):
            own.data = source.data
        return other

    findings = with_copy(tmp_path, name, average(0.1), alias, steps=2)
    assert [(f.kind, f.severity, f.where) for f in findings] == [("not_updating", severity, name)]


@pytest.mark.slow
def test_an_average_s_wrapper_may_hold_the_trained_model(tmp_path):
    online = mlp(widths=(16, 16, 4))
    model = Net(lambda m, x: m.net(x), net=online, ema=nn.ModuleDict({"online_model": online}))
    assert training(tmp_path, model, lambda step: model(vectors(step)[0]).square().mean(), 2) == []


@pytest.mark.parametrize(("name", "severities"), [("ema", ["note"]), ("right", [])])
def test_one_module_under_two_names_is_judged_by_the_second(tmp_path, name, severities):
    findings = with_copy(tmp_path, name, never, lambda online: online, steps=2)
    assert [finding.severity for finding in findings] == severities
