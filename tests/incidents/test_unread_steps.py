"""A NaN in a step that reads no layers gets the same finding as in a step that reads them."""

import itertools

import pytest
import torch
from crossing import slow
from faulty import BAD_SAMPLE, BAD_STEP, Code, adam, batch, network, unit_length, watch
from torch import nn

import tensorvitals as vitals
from tensorvitals.capture import watcher
from tensorvitals.debugging.tracing.sandbox import Sandbox

UNREAD = {"every": 16, "on_fault": "skip"}


def squared(output, x):
    return output.square().mean()


def inverse_weighted(output, x):
    return (output / x.abs().sum(1, keepdim=True)).mean()


def weighted_root(output, x):
    return (output.square() * x.abs().sum(1, keepdim=True)).sqrt().mean()


def identity(_, x):
    return x


def overflowing(_, x):
    large = (1e3 * (x == 0)).exp()
    return x * large


def masked_log(_, x):
    return torch.where(x != 0, x.abs().log(), 0)


def with_nan(step):
    x = batch(step, ())
    x[BAD_SAMPLE, 0] = torch.nan if step == BAD_STEP else 1
    return x


# The middle layer, the loss, the data, and the expected place, phase and op.
FAULTS = {
    "forward": (unit_length, squared, batch, ("middle", "forward", "div")),
    "backward": (lambda _, x: x.abs().sqrt(), squared, batch, ("middle", "backward", "sqrt")),
    "loss": (identity, inverse_weighted, batch, ("", "forward", "div")),
    "loss's backward": (identity, weighted_root, batch, ("", "backward", "sqrt")),
    "input": (identity, squared, with_nan, ("", "input", None)),
    "Inf": (lambda _, x: 1 / x, squared, batch, ("middle", "forward", "reciprocal")),
    "Inf, then NaN": (overflowing, squared, batch, ("middle", "forward", "exp")),
    "unused branch": (masked_log, squared, batch, ("middle", "backward", "log")),
}


def findings_of(fault, micro_batches=1, **options):
    middle, loss_of, data, _ = FAULTS[fault]
    model = network(middle)
    optimizer = adam(model)
    with watch(model, optimizer, **options) as run:
        for step in range(5):
            optimizer.zero_grad()
            for part in range(micro_batches):
                x = data(step if part == micro_batches // 2 else 100 + step + part)
                loss = loss_of(model(x), x)
                loss.backward()
            optimizer.step()
    return vitals.load(run.path).findings


def described(finding):
    return {name: value for name, value in vars(finding).items() if name != "incident"}


CASES = itertools.product(FAULTS, ["as on a device", "at once"], ["process", "child"], [1, 3])
QUICK = [
    ("forward", "as on a device", "process", 1),
    ("backward", "at once", "process", 3),
    ("loss", "as on a device", "process", 1),
]


@pytest.mark.one_in(3)
@pytest.mark.parametrize(
    ("fault", "reader", "sandbox", "micro_batches"),
    [case if case in QUICK else slow(*case) for case in CASES],
)
def test_the_finding_is_that_of_a_step_that_is_read(
    fault, reader, sandbox, micro_batches, monkeypatch, request
):
    if reader != "at once":
        monkeypatch.setattr(watcher, "is_remote", lambda tensor: True)
    if sandbox == "process":
        request.getfixturevalue("without_fork")
    [read] = findings_of(fault, micro_batches, on_fault="skip", every=1)
    [unread] = findings_of(fault, micro_batches, **UNREAD)
    assert (unread.step, unread.where, unread.phase, unread.op) == (BAD_STEP, *FAULTS[fault][-1])
    assert (unread.samples, unread.micro_batch) == ([BAD_SAMPLE], micro_batches // 2)
    assert described(unread) == described(read)


@pytest.mark.slow
def test_each_fault_is_reported_once_and_a_second_one_is_traced_too(without_fork):
    faults = {3: "first", 5: "second", **dict.fromkeys(range(7, 31, 2), "first")}

    def layer(name):
        return Code(lambda _, x, fault: x * torch.tensor(-1.0 if fault == name else 1.0).sqrt())

    parts = {"linear": nn.Linear(4, 2), "first": layer("first"), "second": layer("second")}
    model = Code(lambda m, x, fault: m.second(m.first(m.linear(x), fault), fault), **parts)
    optimizer = adam(model)
    with watch(model, optimizer, **UNREAD) as run:
        for step in range(31):
            optimizer.zero_grad()
            model(batch(step), faults.get(step)).square().mean().backward()
            optimizer.step()
    assert [(f.step, f.where) for f in run.findings] == [(3, "first"), (5, "second")]


def test_a_weight_that_the_previous_update_ruined_is_laid_on_that_update(without_fork):
    def findings(**options):
        optimizer = adam(model := network(identity))

        def ruin(*_):
            if step == BAD_STEP:
                model.last.weight.data[0, 0] = torch.inf

        optimizer.register_step_post_hook(ruin)
        with watch(model, optimizer, **options) as run:
            for step in range(6):
                optimizer.zero_grad()
                model(batch(step)).square().mean().backward()
                optimizer.step()
        return [(f.step, f.where, f.phase, f.message) for f in run.findings]

    assert findings(**UNREAD) == findings(every=1, on_fault="skip")[:1]
    assert findings(**UNREAD)[0][:3] == (BAD_STEP, "last.weight", "optimizer")


@pytest.mark.parametrize(
    ("fault", "known"),
    [
        slow("forward", "somewhere in the model or its loss (forward)"),
        ("backward", "The last weight with a non-finite gradient is first.weight"),
        slow("input", f"not finite in sample {BAD_SAMPLE}"),
    ],
)
def test_without_a_replay_the_finding_says_what_is_known(fault, known):
    [finding] = findings_of(fault, incidents=vitals.Incidents(replay=False), **UNREAD)
    assert (finding.step, finding.op) == (BAD_STEP, None)
    assert known in finding.message
    replayed = vitals.replay(finding.incident, network(FAULTS[fault][0]))
    assert (replayed.where, replayed.phase, replayed.op) == FAULTS[fault][-1]


@pytest.mark.parametrize("fault", ["forward", "backward"])
def test_statistics_that_are_read_a_step_late_still_give_the_step(fault):
    [finding] = findings_of(fault, every=16, on_fault=lambda finding: None, defer=True)
    assert (finding.step, finding.phase, finding.op) == (BAD_STEP, fault, None)
    assert "read after training had continued" in finding.message


def test_a_nan_from_a_hook_is_not_laid_on_the_loss(without_fork, monkeypatch):
    monkeypatch.setattr(watcher, "is_remote", lambda tensor: True)
    optimizer = adam(model := network(identity))
    model.middle.register_forward_hook(lambda module, _, output: unit_length(module, output))
    with watch(model, optimizer, **UNREAD) as run:
        for step in range(5):
            model(batch(step)).square().mean().backward()
            optimizer.step()
    [finding] = run.findings
    assert "somewhere in the model or its loss" in finding.message
    assert "without your hooks" in finding.message


def test_an_overflow_that_the_scaler_handles_is_neither_reported_nor_replayed(monkeypatch):
    monkeypatch.setattr(Sandbox, "run", lambda *_: pytest.fail("it was replayed"))
    optimizer = adam(model := network(identity))
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**30)
    with watch(model, optimizer, **UNREAD) as run:
        for step in range(8):
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16):
                loss = model(batch(step)).float().square().mean()
            scaler.scale(loss).backward()
            assert model.first.weight.grad.isnan().any()
            scaler.step(optimizer)
            scaler.update()
    assert run.findings == []
