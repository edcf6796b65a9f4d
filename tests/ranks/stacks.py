"""A small model, the ways to spread it over ranks, and a training loop."""

import contextlib
from collections import defaultdict

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel


class Root(nn.Module):
    """Harmless, until told to take the root of a negative number, or of zero."""

    def __init__(self):
        super().__init__()
        self.fault = None

    def forward(self, x):
        inside = {None: x * x + 1, "forward": -x * x - 1, "backward": (x - x.detach()).abs()}
        return x + inside[self.fault].sqrt()


class BadGradient(torch.autograd.Function):
    @staticmethod
    def forward(context, weight):
        return weight.clone()

    @staticmethod
    def backward(context, gradient):
        # One value, which under FSDP falls in the first rank's shard and no other.
        return gradient.index_fill(0, torch.tensor([0]), torch.nan)


class Gain(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(16))
        self.fault = False

    def forward(self, x):
        return x * (BadGradient.apply(self.weight) if self.fault else self.weight)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up = nn.LayerNorm(16), nn.Linear(16, 32)
        self.root, self.down = Root(), nn.Linear(32, 16)

    def forward(self, x):
        return x + self.down(self.root(self.up(self.norm(x))))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(33, 16)  # uneven shards, the later of which are never used
        self.blocks = nn.Sequential(Block(), Block())
        self.gain, self.head = Gain(), nn.Linear(16, 1)  # one row, so some shards are empty

    def forward(self, tokens, mask):
        return self.head(self.gain(self.blocks(self.embed(tokens) * mask)))


class Normalize(nn.Module):
    """Fails on a row of zeros, in the forward or only in backward."""

    def __init__(self, phase):
        super().__init__()
        self.phase = phase

    def forward(self, x):
        return x / x.norm(dim=-1, keepdim=True) if self.phase == "forward" else x.abs().sqrt()


def fragile_net(phase):
    torch.manual_seed(0)
    block = nn.Sequential(nn.Linear(8, 5, bias=False), Normalize(phase), nn.Linear(5, 8))
    return nn.Sequential(nn.Linear(4, 8, bias=False), block, nn.Linear(8, 1))


def spread(stack, model):
    """Return what to call, and the number of the batches that this rank gets."""
    rank, size = dist.get_rank(), dist.get_world_size()
    if stack == "ddp":
        return DistributedDataParallel(model), rank
    if stack == "plain":
        return model, rank
    shape = {"fsdp": (1, size), "tp": (1, size)}.get(stack, (2, size // 2))
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("outer", "inner"))
    if stack.endswith("tp"):
        for block in model.blocks:
            plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
            parallelize_module(block, mesh["inner"], plan)
    if stack != "tp":
        over = {"fsdp": mesh["inner"], "hsdp": mesh, "fsdp_tp": mesh["outer"]}[stack]
        for module in (*model.blocks, model):
            fully_shard(module, mesh=over)
    return model, rank // shape[1] if stack.endswith("tp") else rank


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().clone()


class Training:
    def __init__(self, stack, seed=0, micro_batches=1):
        torch.manual_seed(seed)
        self.net, self.micro_batches = Net(), micro_batches
        self.model, self.stream = spread(stack, self.net)
        self.optimizer = torch.optim.Adam(self.net.parameters(), lr=1e-2, foreach=False)
        self.losses = []
        self.seen = None

    def keep_tensors(self):
        """Keep, by plain hooks and collectives, what the statistics should be of."""
        self.seen = defaultdict(list)

        def keep(name, output):
            step = len(self.losses)
            self.seen[step, name, "output"].append(output.detach().clone())
            output.register_hook(lambda g: self.seen[step, name, "output_grad"].append(g.clone()))

        for name in ("embed", "blocks.0.up", "blocks.1.root", "blocks.1.down", "head"):
            module = self.net.get_submodule(name)
            module.register_forward_hook(lambda _, __, output, name=name: keep(name, output))

    def backward(self, step, is_synchronised=True):
        for micro_batch in range(self.micro_batches):
            random = torch.Generator().manual_seed(10_000 * self.stream + 10 * step + micro_batch)
            tokens = torch.randint(8, (6, 5), generator=random)
            syncs = is_synchronised and micro_batch == self.micro_batches - 1
            with contextlib.nullcontext() if syncs else self.model.no_sync():
                output = self.model(tokens, torch.ones(5, 1))
                loss = F.mse_loss(output.squeeze(-1), tokens / 8)
                loss.backward()
        return loss.item()

    def step(self, step, is_synchronised=True, before_update=lambda: None):
        self.optimizer.zero_grad()
        loss = self.backward(step, is_synchronised)
        before_update()
        before = self.weights() if self.seen is not None else {}
        self.optimizer.step()
        for name, weight in self.net.named_parameters() if before else ():
            self.seen[step, name, "weight"].append(before[name])
            self.seen[step, name, "weight_grad"].append(whole(weight.grad))
            self.seen[step, name, "update"].append(whole(weight) - before[name])
        self.losses.append(loss)
        return loss

    def weights(self):
        return {name: whole(weight) for name, weight in self.net.named_parameters()}
