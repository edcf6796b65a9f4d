"""What the ranks run: `lagging.py FOLDER PART...`. In each run, rank 1 sleeps in one part."""

import sys
import time

import torch
import torch.distributed as dist
from torch import nn

import tensorvitals as vitals

SLEEP = 0.06


def train(folder, slow_part):
    def sleep(part):
        time.sleep(SLEEP * (part == slow_part and dist.get_rank() == 1))

    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Tanh(), nn.Linear(16, 1))
    net[2].register_forward_hook(lambda *_: sleep("forward"))
    net[3].weight.register_hook(lambda _: sleep("backward"))
    model = nn.parallel.DistributedDataParallel(net)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    torch.manual_seed(dist.get_rank())
    with vitals.watch(model, optimizer, dir=folder, name=slow_part):
        for _ in range(55):
            sleep("between")
            batch = torch.randn(32, 8)
            (model(batch) - batch[:, :1]).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()


if __name__ == "__main__":
    dist.init_process_group("gloo")
    for part in sys.argv[2:]:
        train(sys.argv[1], part)
        dist.barrier()
    dist.destroy_process_group()
