"""A run whose loader sleeps, with a deep profile in which one layer sleeps too."""

import time

import torch
from torch import nn

import tensorvitals as vitals

SLOW_LAYER = "<img src=x onerror=alert(1)> [red]"
STEPS, WAIT = 16, 0.04


class Gated(nn.Module):
    nap = 0.0

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(32, 32)

    def forward(self, x):
        time.sleep(self.nap)
        y = self.linear(x)
        return x + y * torch.sigmoid(y)


def record(folder, name="slow", is_profiled=True):
    torch.manual_seed(0)
    model = nn.Sequential(Gated(), Gated(), Gated())
    model.add_module(SLOW_LAYER, Gated())
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    with vitals.watch(model, optimizer, dir=folder, name=name) as run:
        if is_profiled:
            run.profile(steps="3-5")
        for step in range(STEPS if is_profiled else 3):
            model[3].nap = 2 * WAIT * (3 <= step <= 5)
            time.sleep(WAIT)
            model(torch.randn(64, 32)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    return run.path
