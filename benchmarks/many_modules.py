"""What watching costs for each module, in a model of 1,000 and one of 10,000."""

import tempfile
import time
from collections.abc import Callable

import torch
from torch import Tensor, nn

import tensorvitals as vitals

SIZES = 1_000, 10_000
COLUMNS = "µs to attach", "added to each step", "to close"
LIMIT = 1.1  # no more, within the noise
_STEPS, _WIDTH = 20, 16


class _Residual(nn.Sequential):
    def __init__(self) -> None:
        super().__init__(nn.LayerNorm(_WIDTH), nn.Linear(_WIDTH, _WIDTH), nn.Tanh())

    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x) / 50


def measure(modules: int) -> tuple[float, ...]:
    """Return the CPU time of all threads for each module, under each of COLUMNS."""
    torch.set_num_threads(1)
    model = nn.Sequential(*(_Residual() for _ in range(modules // 4)))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)

    def train(then: Callable[[], object] = lambda: None) -> None:
        for _ in range(_STEPS):
            optimizer.zero_grad()
            model(torch.randn(8, _WIDTH)).square().mean().backward()
            optimizer.step()
        then()

    with tempfile.TemporaryDirectory() as folder:
        _load_everything(folder)
        bare, runs = _seconds(train), []
        attach = _seconds(lambda: runs.append(vitals.watch(model, optimizer, dir=folder)))
        added = (_seconds(lambda: train(runs[0].flush)) - bare) / _STEPS
        close = _seconds(runs[0].close)
    return tuple(seconds / modules * 1e6 for seconds in (attach, added, close))


def _load_everything(folder: str) -> None:
    """Imports cost the same for any model, and would flatter the large one."""
    model = _Residual()
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    with vitals.watch(model, optimizer, dir=folder):
        model(torch.randn(8, _WIDTH)).sum().backward()
        optimizer.step()


def _seconds(action: Callable[[], object]) -> float:
    started = time.process_time()
    action()
    return time.process_time() - started
