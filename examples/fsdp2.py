"""Each rank records its own shards: torchrun --nproc-per-node 2 examples/fsdp2.py"""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import init_device_mesh

import tensorvitals as vitals

dist.init_process_group("gloo")
mesh = init_device_mesh("cpu", (dist.get_world_size(),))
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 1))
for module in (model[0], model):
    fully_shard(module, mesh=mesh)
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
torch.manual_seed(1 + dist.get_rank())

with vitals.watch(model, optimizer) as run:
    for _ in range(100):
        x = torch.randn(32, 16)
        loss = nn.functional.mse_loss(model(x), x[:, :1] * x[:, 1:2])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        run.log(loss=loss)

dist.barrier()  # every rank has closed its run
if dist.get_rank() == 0:
    whole = vitals.load(run.path).stats("0.weight", signal="weight", steps=99, merge_ranks=True)
    print(whole.select(["count", "mean", "std"]).to_pylist())
dist.destroy_process_group()
