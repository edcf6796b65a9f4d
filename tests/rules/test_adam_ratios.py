"""A rise of the loss gets the advice to lower beta2 only after a high `adam_ratio`."""

import math

import pytest
import torch
from crossing import slow

import tensorvitals as vitals


def spike(step):
    return 1 + 9 * (step == 100)


def climb(step):
    return 1 + max(step - 100, 0) / 10


@pytest.mark.parametrize(
    ("kind", "loss", "jump", "is_advised"),
    [
        ("loss_spike", spike, 96, True),
        ("loss_spike", lambda step: spike(step + 4), 96, False),  # the same batch gives both
        slow("loss_spike", spike, 48, False),
        slow("divergence", climb, 80, True),
        slow("divergence", climb, -1, False),
    ],
)
def test_it_follows_the_evidence(kind, loss, jump, is_advised, monkeypatch):
    monkeypatch.setattr("tensorvitals.capture.probes.schedule._BUDGET", math.inf)
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.Adam(model.parameters(), 0.0)
    rules = [rule for rule in vitals.rules.defaults() if rule.kind == kind]
    with vitals.watch(model, optimizer, rules=rules, audit=False, incidents=False) as run:
        for step in range(220 if kind == "divergence" else 110):
            optimizer.zero_grad()
            output = model(torch.ones(2)).sum() * (10 if step == jump else 1)
            (output - output.detach() + loss(step) + 0.01 * (step % 2)).backward()
            optimizer.step()
    (finding,) = vitals.load(run.path).findings
    assert finding.advice.startswith("a lower beta2") == is_advised
    assert (f"At step {jump} the gradient of" in finding.message) == is_advised
    assert vitals.check(run.path) == [finding]


@pytest.mark.parametrize("reason", ["usually high", "other input"])
def test_a_high_ratio_explains_no_spike_that_has_another_cause(reason, monkeypatch):
    monkeypatch.setattr("tensorvitals.capture.probes.schedule._BUDGET", math.inf)
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.Adam(model.parameters(), 0.0)
    rules = [vitals.rules.LossSpike()]
    jumps = range(32, 110, 16) if reason == "usually high" else [96]
    with vitals.watch(model, optimizer, rules=rules, audit=False, incidents=False) as run:
        for step in range(110):
            optimizer.zero_grad()
            x = torch.ones(2) * (spike(step) if reason == "other input" else 1)
            output = model(x).sum() * (2 ** (step / 8) if step in jumps else 1)
            (output - output.detach() + spike(step) + 0.01 * (step % 2)).backward()
            optimizer.step()
    recording = vitals.load(run.path)
    assert recording.stats("weight", signal="adam_ratio", steps=96)["mean"][0].as_py() > 4
    (finding,) = recording.findings
    assert "beta2" not in finding.advice
