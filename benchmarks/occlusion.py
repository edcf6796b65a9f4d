"""The share of an explanation's time that is spent in the model."""

import time

import torch
from torch import Tensor, nn

import tensorvitals as vitals
from benchmarks.workloads import Residual, conv_norm

LIMIT = 0.9
SIDE = 224


class Timed(nn.Module):
    """A small ResNet for the work, and a patch that decides, so that the search has an answer."""

    def __init__(self) -> None:
        super().__init__()
        self.seconds: list[float] = []
        self.body = nn.Sequential(
            *conv_norm(3, 32, 7, 2),
            nn.ReLU(),
            nn.MaxPool2d(3, 2, 1),
            Residual(32, 32),
            Residual(32, 64),
            Residual(64, 128),
            nn.AdaptiveAvgPool2d(1),
            nn.Flatten(),
            nn.Linear(128, 2),
        )

    def forward(self, x: Tensor) -> Tensor:
        started = time.perf_counter()
        logits = self.body(x)
        logits[:, 1] += 60 * (x[:, :, 60:130, 90:160].std((1, 2, 3)) - 0.2)
        self.seconds.append(time.perf_counter() - started)
        return logits


def measure() -> float:
    """All of `explain` counts, with its defaults. A larger model would get a larger share."""
    torch.manual_seed(0)
    model, image = Timed(), torch.rand(3, SIDE, SIDE)
    vitals.explain(model, image, max_evaluations=1, progress=False)  # imports, and warms up
    model.seconds, started = [], time.perf_counter()
    (explanation,) = vitals.explain(model, image, labels=1, progress=False)
    seconds = time.perf_counter() - started
    assert len(explanation.layers) == 3, explanation
    return sum(model.seconds) / seconds
