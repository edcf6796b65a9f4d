"""Trains under DDP with each choice of who profiles when, and saves what came of it."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import tensorvitals as vitals

# The step at which each rank asks for a profile.
STARTS = {"neither": {}, "both": {0: 2, 1: 2}, "alone": {1: 2}, "apart": {0: 2, 1: 4}}
STARTS["unused"] = STARTS["both"]


def train(folder, name):
    torch.manual_seed(0)
    layers = [nn.Linear(512, 512) for _ in range(5)]
    model = nn.parallel.DistributedDataParallel(
        nn.Sequential(*layers), find_unused_parameters=name == "unused"
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    torch.manual_seed(1 + dist.get_rank())
    losses = []
    with vitals.watch(model, optimizer, dir=folder, name=name) as run:
        for step in range(10):
            if step == STARTS[name].get(dist.get_rank()):
                run.profile(steps=3)
            with model.no_sync():
                model(torch.randn(4, 512)).square().mean().backward()
            loss = model(torch.randn(4, 512)).square().mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.detach())
            dist.all_reduce(losses[-1])  # the user's own, which is no bucket
    outcome = [torch.stack(losses), torch.get_rng_state(), *model.state_dict().values()]
    torch.save(outcome, Path(folder, f"{name}.{dist.get_rank()}.pt"))


if __name__ == "__main__":
    dist.init_process_group("gloo")
    for name in STARTS:
        train(sys.argv[1], name)
    dist.destroy_process_group()
