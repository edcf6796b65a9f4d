"""The log of the softmax's normalizer and the rank of embeddings, against float64."""

import pytest
import torch
import torch.nn.functional as F
from crossing import slow
from torch import nn

import tensorvitals as vitals


def first_step(model, loss):
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    with vitals.watch(model, optimizer, audit=False) as run:
        loss().backward()
        optimizer.step()
    recording = vitals.load(run.path)
    return lambda signal: recording.stats(signal=signal)["mean"].to_pylist()


@pytest.mark.parametrize("temperature", [None, 2.0])
def test_log_z_is_of_the_logits_that_the_loss_got_or_is_absent(temperature):
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 20))
    x = 4 * torch.randn(4, 9, 8)

    def loss():
        logits = model(x) / temperature if temperature else model(x)
        return F.cross_entropy(logits.transpose(1, 2), torch.randint(20, (4, 9)))

    expected = [] if temperature else [model(x).detach().double().logsumexp(-1).mean().item()]
    assert first_step(model, loss)("log_z") == pytest.approx(expected, rel=1e-5)


def info_nce(a, b):
    return F.cross_entropy(F.normalize(a) @ F.normalize(b).T / 0.1, torch.arange(len(a)))


COMPARISONS = {
    "info_nce": info_nce,
    "simsiam": lambda a, b: -F.cosine_similarity(a, b.detach()).mean(),
    "dot": lambda a, b: F.cross_entropy(a @ b.T, torch.arange(len(a))),
    "cosine": lambda a, b: F.cosine_embedding_loss(a, b, torch.ones(len(a))),
    "triplet": lambda a, b: F.triplet_margin_loss(a, b, b.roll(1, 0).detach()),
    "byol": lambda a, b: F.mse_loss(F.normalize(a), F.normalize(b.detach())),
    "cdist": lambda a, b: torch.cdist(a, b).diagonal().mean(),
}


@pytest.mark.parametrize("name", ["info_nce", "simsiam", *map(slow, list(COMPARISONS)[2:])])
def test_the_rank_of_compared_embeddings(name):
    model = nn.Sequential(nn.Linear(16, 5), nn.Linear(5, 16))
    x = torch.randn(24, 16)
    stored = first_step(model, lambda: COMPARISONS[name](model(x), model(x)))
    unit = F.normalize(model(x).detach().double())
    power = torch.linalg.svdvals(unit) ** 2
    rank = (power.sum() ** 2 / power.square().sum()).item()
    assert stored("embedding_rank") == pytest.approx([rank], rel=1e-4)
    cosine = (unit @ unit.T)[~torch.eye(24, dtype=torch.bool)].mean().item()
    expected = [] if name in ("triplet", "cdist") else [cosine]
    assert stored("embedding_similarity") == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    "loss",
    [
        lambda q: (q * torch.eye(8)).sum(1).square().mean(),
        slow(lambda q: (q * q).sum(1).mean()),
        slow(lambda q: F.mse_loss(q, torch.ones(8, 8))),
        slow(lambda q: (q - q.mean(0)).norm(dim=1).mean()),
    ],
)
def test_other_outputs_are_not_embeddings(loss):
    model = nn.Linear(8, 8)
    assert first_step(model, lambda: loss(model(torch.randn(8, 8))))("embedding_rank") == []
