"""Accelerate, with accumulation and mixed precision: python examples/accelerate_loop.py"""

import torch
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import tensorvitals as vitals

torch.manual_seed(0)
inputs = torch.randn(6400, 8)
loader = DataLoader(TensorDataset(inputs, inputs.sin().sum(dim=1, keepdim=True)), batch_size=32)
model = nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Linear(32, 1))
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

accelerator = Accelerator(gradient_accumulation_steps=2, mixed_precision="bf16")
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)

with vitals.watch(model, optimizer) as run:  # after `prepare`
    for x, y in loader:
        with accelerator.accumulate(model):
            loss = nn.functional.mse_loss(model(x), y)
            accelerator.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
        run.log(loss=loss)

print(f"Next: tensorvitals report {run.path}")
