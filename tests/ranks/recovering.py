"""Trains a tiny Llama with faults: `recovering.py FOLDER STACK`, under torchrun."""

import sys
from contextlib import nullcontext
from pathlib import Path

import torch
import torch.distributed as dist
from integrations.stacks import llama
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import init_device_mesh
from torch.nn.parallel import DistributedDataParallel

import tensorvitals as vitals
from tensorvitals.torch_internals import local_shard

STEPS = {"data": 134, "weights": 130, "rate": 230}


def train(folder, stack, fault, recovers):
    rank = dist.get_rank()
    net = llama()
    if stack == "fsdp":
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        for module in (*net.model.layers, net):
            fully_shard(module, mesh=mesh)
    model = net if stack == "fsdp" else DistributedDataParallel(net)
    optimizer = torch.optim.AdamW(net.parameters(), 3.0 if fault == "rate" else 1e-2)
    random = torch.Generator().manual_seed(rank)
    options = {"dir": folder, "name": fault, "on_fault": "recover", "audit": False}
    losses = []
    validations = []
    with vitals.watch(model, optimizer, **options) if recovers else nullcontext() as run:
        for step in range(STEPS[fault]):
            tokens = (torch.randint(30, (8, 1), generator=random) + torch.arange(8)) % 30
            labels = tokens
            if fault == "data" and rank == 1 and 100 <= step < 124:
                labels = torch.full_like(tokens, 31)
            if fault == "weights" and rank == 1 and step == 100:
                local_shard(net.lm_head.weight).data.mul_(-20)
            if fault == "weights" and stack == "fsdp" and step > 100:
                with torch.no_grad():  # it leaves the root's weights gathered
                    validations.append(model(input_ids=tokens, labels=labels).loss.item())
            optimizer.zero_grad()
            (loss := model(input_ids=tokens, labels=labels).loss).backward()
            optimizer.step()
            losses.append(loss.item())
    actions = [(f.step, f.cause) for f in run.findings if f.kind == "recovery"] if run else []
    weights = [local_shard(weight).detach().clone() for weight in net.parameters()]
    return {
        "loss": sum(losses[-5:]) / 5,
        "actions": sorted(actions),
        "weights": weights,
        "validations": validations,
    }


def main(folder, stack, *faults):
    dist.init_process_group("gloo")
    results = {
        (fault, recovers): train(folder, stack, fault, recovers)
        for fault in faults
        for recovers in ([True] if fault == "weights" else [False, True])
    }
    torch.save(results, Path(folder, f"{dist.get_rank()}.pt"))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
