"""Healthy runs on real data raise no alarm."""

import pytest
import torch
import torch.nn.functional as F
from faults.kit import Net
from torch import nn

import tensorvitals as vitals
from tensorvitals.analysis.check import check
from tensorvitals.demo.train import run_demo

STEPS = 300


def assert_quiet(path):
    recording = vitals.load(path)
    assert recording.metrics("optimizer/objective").num_rows >= STEPS
    assert [str(finding) for finding in recording.findings if finding.is_alarm] == []
    assert check(path) == recording.findings


def train_on_digits(model, folder):
    from sklearn.datasets import load_digits

    digits = load_digits()
    x, y = torch.tensor(digits.images).float()[:, None] / 16, torch.tensor(digits.target)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    with vitals.watch(model, optimizer, dir=folder) as run:
        for step in range(STEPS):
            chosen = torch.randint(1500, (32,))
            loss = F.cross_entropy(model.train()(x[chosen]), y[chosen])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            run.log(loss=loss)
            if step % 20 == 19:
                with torch.no_grad():
                    logits = model.eval()(x[1500:])
                run.log(val_loss=F.cross_entropy(logits, y[1500:]))
    assert (logits.argmax(1) == y[1500:]).float().mean() > 0.8
    return run.path


@pytest.mark.slow
def test_the_healthy_demo_is_quiet(tmp_path):
    assert_quiet(run_demo(None, True, STEPS, tmp_path))


@pytest.mark.slow
def test_a_residual_cnn_on_digits_is_quiet(tmp_path):
    def conv(inputs):
        return nn.Conv2d(inputs, 16, 3, padding=1), nn.BatchNorm2d(16)

    def block():
        body = nn.Sequential(*conv(16), nn.ReLU(), *conv(16))
        return Net(lambda m, x: m.act(x + m.body(x)), body=body, act=nn.ReLU())

    torch.manual_seed(0)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 10)
    model = nn.Sequential(*conv(1), nn.ReLU(), block(), block(), *head)
    assert_quiet(train_on_digits(model, tmp_path))


@pytest.mark.slow
def test_a_spiking_net_on_digits_is_quiet(tmp_path):
    import snntorch

    def forward(m, x):
        first, second, count = m.lif1.reset_mem(), m.lif2.reset_mem(), 0
        for _ in range(8):
            spikes, first = m.lif1(m.fc1(x.flatten(1)), first)
            spikes, second = m.lif2(m.fc2(spikes), second)
            count = count + spikes
        return count

    torch.manual_seed(0)
    neurons = {name: snntorch.Leaky(beta=0.9) for name in ("lif1", "lif2")}
    model = Net(forward, fc1=nn.Linear(64, 128), fc2=nn.Linear(128, 10), **neurons)
    assert_quiet(train_on_digits(model, tmp_path))


@pytest.mark.slow
def test_fine_tuning_distilgpt2_is_quiet(tmp_path):
    from pydoc_data.topics import topics

    from transformers import AutoModelForCausalLM, AutoTokenizer

    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()
    text = " ".join(" ".join(topics.values()).split())[:100_000]
    # Half of the weights, and of the time, would go to tokens that this text does not have.
    used, tokens = torch.tensor(tokenizer(text)["input_ids"]).unique(return_inverse=True)
    table = model.get_input_embeddings().weight.data
    table[: len(used)] = table[used]
    model.resize_token_embeddings(len(used))
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True)
    with vitals.watch(model, optimizer, dir=tmp_path) as run:
        for start in torch.randint(len(tokens) - 24, (STEPS,)):
            batch = tokens[None, start : start + 24]
            loss = model(input_ids=batch, labels=batch).loss
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            run.log(loss=loss)
    assert_quiet(run.path)
