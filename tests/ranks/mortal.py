"""A job whose second rank is killed in its first life: `mortal.py FOLDER`, under torchrun."""

import os
import signal
import sys

import torch
import torch.distributed as dist

import tensorvitals as vitals

life = os.environ["TORCHELASTIC_RESTART_COUNT"]
run = vitals.start(dir=sys.argv[1], name="run", resume=True)  # before there is a process group
store, rank, size = next(dist.rendezvous("env://"))
dist.init_process_group("gloo", store=dist.PrefixStore(life, store), rank=rank, world_size=size)
torch.manual_seed(rank)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters())
run.watch(model, optimizer, on_fault="skip")
for step in range(run.step, 10):
    optimizer.zero_grad()
    model(torch.randn(8, 4)).square().mean().backward()
    if (life, step) == ("0", 5):
        run.flush()
        dist.barrier()
        if rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
    optimizer.step()
run.close()
dist.destroy_process_group()
