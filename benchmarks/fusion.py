"""What fusion was estimated to save, against what torch.compile then saves."""

import dataclasses
import tempfile

import torch
from torch import Tensor, nn

import tensorvitals as vitals
from benchmarks.workloads import WORKLOADS, Training, Workload
from tensorvitals.analysis.performance import fusion, profiles
from tensorvitals.profiling.verify import verify
from tensorvitals.store import RunReader


class Gated(nn.Module):
    """A norm and an activation written out op by op."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.linear, self.scale = nn.Linear(width, width), nn.Parameter(torch.ones(width))

    def forward(self, x: Tensor) -> Tensor:
        y = self.linear(x)
        y = 0.5 * y * (1 + torch.tanh(0.79788 * (y + 0.044715 * y * y * y)))
        return x + y * torch.rsqrt(y.square().mean(-1, keepdim=True) + 1e-6) * self.scale


def gated() -> nn.Module:
    return nn.Sequential(*(Gated(64) for _ in range(3)), nn.Linear(64, 10))


def row_batch() -> tuple[Tensor, Tensor]:
    return torch.randn(8192, 64), torch.randint(10, (8192,))


MODELS = {
    "gpt": WORKLOADS["gpt"],
    "cnn": WORKLOADS["cnn"],
    "elementwise": dataclasses.replace(WORKLOADS["mlp"], model=gated, batch=row_batch),
}


def measure(workload: Workload) -> list[fusion.FusionGroup]:
    training = Training(workload)
    with tempfile.TemporaryDirectory() as folder:
        with vitals.watch(training.model, training.optimizer, dir=folder) as run:
            for step in range(7):
                if step == 2:
                    run.profile(steps=3)
                training.step()
        summary = fusion.summarize(profiles.latest(RunReader(run.path)))
    assert summary is not None
    return [group for group in verify(summary).groups if group.trial]
