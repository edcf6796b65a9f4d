"""torch.compile with checkpointed blocks. A silent sample at step 12 is traced to its op."""

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import tensorvitals as vitals


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = nn.Linear(16, 16)

    def forward(self, x):
        return x + self.mix(x / x.norm(dim=-1, keepdim=True)).relu()


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Block() for _ in range(3))
        self.head = nn.Linear(16, 1)

    def forward(self, x):
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False)
        return self.head(x)


device = "cuda" if torch.cuda.is_available() else "cpu"
model = torch.compile(Model().to(device), fullgraph=True)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)

with vitals.watch(model, optimizer, on_fault="skip") as run:
    for step in range(20):
        x = torch.randn(32, 16, device=device)
        if step == 12:
            x[7] = 0
        loss = nn.functional.mse_loss(model(x), x[:, :1])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        run.log(loss=loss)
