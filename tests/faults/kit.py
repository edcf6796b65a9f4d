"""Parts for short training runs whose fault, or health, is known. The labels are model-labelled."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import nn


@dataclass
class Case:
    name: str
    expect: dict | None
    build: Callable
    train: Callable


def collect_into(cases):
    """Return a decorator for functions that give a model, its optimizer and a training loop."""

    def case(kind=None, where="", **more):
        def register(make):
            loops = []

            def build():
                torch.manual_seed(0)
                model, optimizer, loop = make()
                loops.append(loop)
                return model, optimizer

            expect = kind and {"kind": kind, "where": where, **more}
            cases.append(Case(make.__name__, expect, build, lambda *args: loops.pop()(*args)))
            return make

        return register

    return case


class Net(nn.Module):
    def __init__(self, forward, **parts):
        super().__init__()
        self.compute = forward
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *inputs):
        return self.compute(self, *inputs)


def mlp(act=nn.ReLU, widths=(16, 32, 32, 4)):
    layers = [p for a, b in pairwise(widths) for p in (nn.Linear(a, b), act())]
    return nn.Sequential(*layers[:-1])


def cnn():
    return nn.Sequential(
        *(nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.MaxPool2d(2)),
        *(nn.Conv2d(8, 16, 3), nn.ReLU(), nn.Flatten(), nn.Dropout(0.1), nn.Linear(16, 4)),
    )


def transformer(dropout=0.0):
    layer = nn.TransformerEncoderLayer(32, 2, 64, dropout, batch_first=True, norm_first=True)
    return Net(
        lambda m, x: m.head(m.body(m.embed(x) + m.position).mean(1)),
        embed=nn.Embedding(400, 32),
        position=nn.Parameter(torch.zeros(6, 32)),
        body=nn.TransformerEncoder(layer, 2, enable_nested_tensor=False),
        head=nn.Linear(32, 4),
    )


def attention():
    def forward(m, tokens):
        x = m.norm(m.embed(tokens))
        q, k, v = m.qkv(x).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
        return m.head(m.last_norm(x + mixed).mean(1))

    return Net(
        forward,
        embed=nn.Embedding(400, 64),
        norm=nn.LayerNorm(64),
        qkv=nn.Linear(64, 192),
        last_norm=nn.LayerNorm(64),
        head=nn.Linear(64, 4),
    )


def recurrent(kind=nn.LSTM):
    return Net(
        lambda m, x: m.head(m.rnn(x)[0][:, -1]),
        rnn=kind(4, 32, batch_first=True),
        head=nn.Linear(32, 4),
    )


def vectors(step, size=32):
    x = torch.randn(size, 16)
    return x, x[:, :4].argmax(1)


def regression(step):
    x = torch.randn(32, 16)
    return x, x[:, :4] + 0.2 * torch.randn(32, 4)


def images(step):
    x, y = torch.rand(16, 1, 8, 8), torch.randint(4, (16,))
    x[torch.arange(16), 0, 2 * y] += 0.7
    return x / 1.7, y


def tokens(step):
    x = torch.randint(16, (32, 6))
    return x * 25, x.amax(1) % 4


def sequences(step):
    x = torch.randn(32, 6, 4)
    return x, x[:, -2].argmax(1)


def adam(model, lr=1e-2, **options):
    return torch.optim.Adam(model.parameters(), lr, **options)


def sgd(model, lr=0.1, **options):
    return torch.optim.SGD(model.parameters(), lr, **options)


def loop(data=vectors, loss=F.cross_entropy, steps=60, before=None, between=None, clear=True):
    """`before(step, log)` runs ahead of each forward, and `between(step)` ahead of each update."""

    def train(model, optimizer, log):
        for step in range(steps):
            if before:
                before(step, log)
            *inputs, target = data(step)
            value = loss(model(*inputs), target)
            if clear:
                model.zero_grad()
            value.backward()
            if between:
                between(step)
            optimizer.step()
            log(loss=value)

    return train


def at(when, action):
    return lambda step, log: action() if step == when else None


def set_rate(optimizer, rate):
    for group in optimizer.param_groups:
        group["lr"] = rate
