"""A small training with a fault that one sample sets off, for the tests of incidents."""

import torch
from torch import nn

import tensorvitals as vitals
from tensorvitals.rules import NonFinite

BAD_STEP, BAD_SAMPLE = 3, 5


class Code(nn.Module):
    """A module whose forward is the given function of itself and its inputs."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def unit_length(_, x):
    return x / x.norm(dim=-1, keepdim=True)


def network(middle=unit_length, **parts):
    torch.manual_seed(0)
    layers = {
        "first": nn.Linear(4, 8, bias=False),
        "middle": Code(middle, **parts),
        "norm": nn.BatchNorm1d(8),
        "drop": nn.Dropout(0.2),
        "last": nn.Linear(8, 2),
    }
    model = nn.Sequential()
    for name, layer in layers.items():
        model.add_module(name, layer)
    return model


def mended():
    return network(lambda _, x: nn.functional.normalize(x, dim=-1))


def batch(step, bad_steps=(BAD_STEP,)):
    x = torch.randn(16, 4, generator=torch.Generator().manual_seed(step))
    if step in bad_steps:
        x[BAD_SAMPLE] = 0
    return x


def train(model, optimizer, steps=range(5), data=batch):
    for step in steps:
        optimizer.zero_grad()
        model(data(step)).square().mean().backward()
        optimizer.step()


def adam(model):
    return torch.optim.Adam(model.parameters(), lr=0.01)


def watch(model, optimizer, **options):
    return vitals.watch(model, optimizer, **{"rules": [NonFinite()]} | options)


def findings_of(model, data=batch, **options):
    optimizer = adam(model)
    with watch(model, optimizer, **options) as run:
        train(model, optimizer, data=data)
    return vitals.load(run.path).findings


def state_of(model, optimizer):
    moments = [tensor for state in optimizer.state.values() for tensor in state.values()]
    return [tensor.clone() for tensor in (*model.state_dict().values(), *moments)]
