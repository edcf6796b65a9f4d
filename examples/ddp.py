"""Every rank records into one run folder: torchrun --nproc-per-node 2 examples/ddp.py"""

import torch
import torch.distributed as dist
from torch import nn

import tensorvitals as vitals

dist.init_process_group("gloo")
model = nn.parallel.DistributedDataParallel(
    nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 1))
)
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
torch.manual_seed(dist.get_rank())  # with one seed for all, `duplicate_data` would speak up

# If any rank meets a NaN, all of them skip that step.
with vitals.watch(model, optimizer, on_fault="skip") as run:
    for _ in range(100):
        x = torch.randn(32, 16)
        loss = nn.functional.mse_loss(model(x), x[:, :1] * x[:, 1:2])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        run.log(loss=loss)

dist.destroy_process_group()
