"""The weights that are read from a loss's graph are compared with those that the loop used."""

import random

import pytest
import torch
import torch.nn.functional as F
from crossing import slow
from torch import nn

import tensorvitals as vitals
from tensorvitals.capture.loss_weights import find_weights
from tensorvitals.store import RunReader

FORMS = {
    "whole loss": (lambda y: 3 * y.square().mean(), [3]),
    "second term": (lambda y: y.square().mean() + y.abs().mean() * 0.25, [0.25]),
    "for each sample": (lambda y: (y.square() - 0.5 * y.abs()).mean() / 4, [0.5]),
    "in a list": (lambda y: torch.stack([2 * y.var(), 0 * y.norm()]).sum(), [2, 0]),
    "a tensor": (lambda y: torch.tensor(-1.5) * y.var(), [1.5]),
    "a vector of one": (lambda y: (torch.tensor([4.0]) * y.square()).view(2, 2).sum(), [4]),
    "behind a mask": (lambda y: (2 * y.square() * torch.ones(4)).sum(), [2]),
    "inside a term": (lambda y: (7 * y).square().mean(), []),
    "a trained weight": (lambda y: y[0] * (7 * y.var()), []),
}


@pytest.mark.parametrize("name", FORMS)
def test_the_constant_factors_of_the_terms_are_read(name):
    loss, expected = FORMS[name]
    assert find_weights([loss(torch.arange(4.0, requires_grad=True)).grad_fn]) == expected


def classify(combine, steps, rate=lambda step: 3e-3, scaler=None):
    """Train a classifier on `combine(step, cross_entropy)`. Return the run, as it is stored."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU())
    model.append(nn.Linear(64, 8))
    optimizer = torch.optim.AdamW(model.parameters())
    scaler = scaler or torch.amp.GradScaler("cpu", enabled=False)
    teacher = torch.randn(16, 8)
    with vitals.watch(model, optimizer, audit=False, incidents=False, system=False) as run:
        for step in range(steps):
            optimizer.param_groups[0]["lr"] = rate(step)
            x = torch.randn(64, 16)
            loss = combine(step, F.cross_entropy(model(x), (x @ teacher).argmax(1)))
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
    stored = vitals.load(run.path)
    assert vitals.check(run.path) == stored.findings
    return stored


def changes(stored):
    facts = (
        event for event in RunReader(stored.path).events("fact") if event["kind"] == "loss_weight"
    )
    return [(fact["step"], fact["data"]["from"], fact["data"]["to"]) for fact in facts]


def test_a_schedule_is_recorded_and_a_growing_loss_scale_is_not():
    scaler = torch.amp.GradScaler("cpu", growth_interval=5)
    stored = classify(lambda step, loss: loss * (1 + max(step - 20, 0) / 8), 30, scaler=scaler)
    assert changes(stored) == [(23, 1, 1.375), (26, 1.375, 1.75)]


def test_a_weight_that_follows_the_data_is_not_recorded():
    draws = random.Random(0)
    assert not changes(classify(lambda step, loss: draws.betavariate(1, 1) * loss, 40))


@pytest.mark.parametrize(("before", "after", "severity"), [(1, 9, "warning"), (0.1, 1, "note")])
def test_a_spike_names_the_weight_that_jumped(before, after, severity):
    [finding] = classify(lambda step, loss: loss * (after if step >= 30 else before), 32).findings
    assert (finding.kind, finding.severity) == ("loss_spike", severity)
    assert f"A weight in the loss had just gone from {before} to {after}." in finding.message


def ramp(step):
    return min(max(step - 200, 0) / 300, 1)


RAMPS = {
    "whole loss": lambda step, loss: (1 + 19 * ramp(step)) * loss,
    "to far past the first loss": lambda step, loss: 60 ** ramp(step) * loss,
    "a term from 0": lambda step, loss: loss + 20 * ramp(step) * loss,
    "a large term from 0": lambda step, loss: loss + 50 * ramp(step) ** 2 * loss,
}


@pytest.mark.parametrize("name", ["whole loss", *map(slow, list(RAMPS)[1:])])
def test_a_rising_weight_gets_only_a_note(name):
    [finding] = classify(RAMPS[name], 600).findings
    assert (finding.kind, finding.severity) == ("divergence", "note")
    assert "A weight in the loss went from" in finding.message


@pytest.mark.slow
@pytest.mark.parametrize(
    "weight",
    [lambda step: min(step / 100, 1), lambda step: 1 + step / 800, lambda step: 1e-9 * 1.01**step],
)
def test_a_scheduled_weight_does_not_hide_a_divergence(weight):
    stored = classify(
        lambda step, loss: loss + weight(step) * loss,
        900,
        rate=lambda step: 3e-3 * 1.008 ** min(max(step - 200, 0), 600),
    )
    assert "divergence" in [f.kind for f in stored.findings if f.is_alarm]
