"""Loops that draw the same batches again after a seed, and those that repeat them on purpose."""

import pytest
import torch
from audit.state_kit import slow_after, verdict
from faults import kit
from torch import nn

import tensorvitals as vitals

SAMPLES = torch.randn(4096, 16, generator=torch.Generator().manual_seed(0))


def sample(step):
    return SAMPLES[torch.randint(len(SAMPLES), (8,))]


def seed_every(steps):
    return lambda step, model: step % steps or torch.manual_seed(42)


def seed_in_a_fork(step, model):
    with torch.random.fork_rng(devices=[]):
        seed_every(10)(step, model)


def next_trial(step, model):
    if step % 20 == 0:
        model.load_state_dict(model.state_dict())
        torch.manual_seed(42)


def seed_each_batch(step):
    torch.manual_seed(step % 10)
    return sample(step)


def draw_but_go_on(step):
    torch.rand(1)
    return SAMPLES.split(8)[step]


LOOPS = {
    "seeded for each evaluation": (seed_every(10), sample, "warning"),
    "seeded at an odd interval": (seed_every(15), sample, "warning"),
    "seeded once": (seed_every(1000), sample, None),
    "seeded in a fork": (seed_in_a_fork, sample, None),
    "cycled in order, with dropout": (seed_every(10), lambda i: SAMPLES.split(8)[i % 10], None),
    "the batches do not depend on it": (seed_every(10), draw_but_go_on, None),
    "a seed defines each batch": (seed_every(1000), seed_each_batch, None),
    "trials with one seed": (next_trial, sample, None),
}


@pytest.mark.parametrize("name", slow_after(0, LOOPS))
def test_batches_that_recur_with_the_random_state_are_found(tmp_path, name):
    before, batch_at, severity = LOOPS[name]
    model = nn.Sequential(nn.Dropout(0.1), nn.Linear(16, 4))
    optimizer = kit.sgd(model, 0.01)
    with vitals.watch(model, optimizer, dir=tmp_path, defer="odd" in name) as run:
        for step in range(80):
            before(step, model)
            optimizer.zero_grad()
            model(batch_at(step)).square().mean().backward()
            optimizer.step()
    assert verdict(run, "repeated_samples")[0] == severity
