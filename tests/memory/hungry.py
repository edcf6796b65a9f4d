"""Trains under a limit on address space, and runs into it in the way that it is told to."""

import gc
import json
import os
import resource
import signal
import sys
import time
import weakref

import psutil
import torch
from torch import nn

import tensorvitals as vitals

way, how = sys.argv[1:3]
torch.set_num_threads(1)
torch.manual_seed(0)
width = 4096
layers = [nn.Linear(16, width), nn.ReLU(), nn.Linear(width, 4)]
if way == "model":
    layers[2:2] = [nn.Linear(width, width) for _ in range(2)]
model = nn.Sequential(*layers)
optimizer = torch.optim.Adam(model.parameters())
run = None if how in ("command", "unwatched") else vitals.watch(model, optimizer, name="run")


def limit(megabytes):
    room = psutil.Process().memory_info().vms + megabytes * 2**20
    resource.setrlimit(resource.RLIMIT_AS, (room, resource.RLIM_INFINITY))


def step(x):
    loss = model(x).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def train():
    if way == "model":
        limit(280)
    for _ in range(5):
        step(torch.randn(8, 16))
    run and run.flush()
    time.sleep(0.3)  # for the threads to have their stacks and arenas
    limit(400)
    if way == "batch":
        step(torch.randn(100_000, 16))
    elif way == "validation":
        total = 0
        for _ in range(1000):
            total += model(torch.randn(512, 16)).square().mean()
    elif way == "finder":
        size, kept = 2**19, []
        while True:
            x = torch.randn(size, 16)
            held = weakref.ref(x.untyped_storage())
            try:
                step(x)
                break
            except RuntimeError:
                size //= 2
            del x
            kept.append(held() is not None)
        step(torch.randn(8, 16))
        print(json.dumps({"size": size, "kept": kept}))
    elif way == "killed":
        ballast = torch.ones(2**25)  # noqa: F841
        for _ in range(20):
            step(torch.randn(8, 16))
            time.sleep(0.1)
        os.kill(os.getpid(), signal.SIGKILL)


gc.disable()
if how == "with":
    with run:
        train()
else:
    train()
