"""A mixture of experts in the styles that people write, which counts its own routing."""

import torch
import torch.nn.functional as F
from torch import nn

WIDTH = 12


class Mixture(nn.Module):
    """`pick` says how experts are chosen, and `layout` how they are stored and computed."""

    def __init__(self, experts=8, k=1, pick="topk", layout="list", shared=0, bare=False):
        super().__init__()
        self.k = k
        self.pick = pick
        self.layout = layout
        self.shared = shared
        if bare:
            self.w = nn.Parameter(torch.randn(WIDTH, experts) / 4)
        else:
            self.w = nn.Linear(WIDTH, experts)
        if layout == "stacked":
            self.stack = nn.Parameter(torch.randn(experts, WIDTH, WIDTH) / 4)
        else:
            self.nets = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(experts + shared))
        self.register_buffer("bias", torch.zeros(experts))  # which only the choice sees
        self.seen = []  # the mask and the probabilities of each call
        self.balance = 0.0

    def forward(self, inputs):
        x = inputs.reshape(-1, WIDTH)
        p = (self.w(x) if callable(self.w) else x @ self.w).softmax(-1)
        gates, index = self.gates(p)
        mask = F.one_hot(index, p.shape[1]).sum(1)
        self.seen.append((mask, p.detach()))
        self.balance = p.shape[1] * (mask.float().mean(0) * p.mean(0)).sum() / self.k
        if self.layout == "stacked":
            return torch.einsum("te,ti,eio->to", gates, x, self.stack).view_as(inputs)
        y = sum(net(x) for net in self.nets[: self.shared]) + torch.zeros_like(x)
        for expert, net in enumerate(self.nets[self.shared :]):
            if self.layout == "dense":
                y = y + gates[:, expert, None] * net(x)
            elif len(rows := mask[:, expert].nonzero()[:, 0]):
                y = y.index_add(0, rows, gates[rows, expert, None] * net(x[rows]))
        return y.view_as(inputs)

    def gates(self, p):
        index = (p + self.bias).topk(self.k).indices
        if self.pick == "soft":
            return p, index
        if self.pick == "one_hot":
            return p * F.one_hot(index, p.shape[1]).sum(1), index
        if self.pick == "fill":
            return p.masked_fill(F.one_hot(index, p.shape[1]).sum(1) == 0, 0), index
        if self.pick == "unweighted":
            return p, index
        if self.pick == "topk":
            weights, index = p.topk(self.k)
        elif self.pick == "max":
            weights, index = p.max(-1, keepdim=True)
        elif self.pick == "index":
            weights = p[torch.arange(len(p)), index[:, 0]][:, None]
        else:
            weights = p.gather(1, index)
        return torch.zeros_like(p).scatter(1, index, weights), index


def topics(tokens=96, count=8):
    """Return a source of tokens around a common offset, which makes a router collapse."""
    rng = torch.Generator().manual_seed(1)
    centres = torch.randn(count, WIDTH, generator=rng) * 0.7 + 1

    def batch(step=0):
        noise = torch.randn(tokens, WIDTH, generator=rng) * 0.4
        return centres[torch.randint(count, (tokens,), generator=rng)] + noise, 3 + noise

    return batch
