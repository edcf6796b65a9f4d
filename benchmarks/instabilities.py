"""Sweeps a tiny transformer over rates and seeds, to score the early warning and the recovery.

Run it as `python -m benchmarks.instabilities`. It prints two Markdown tables.
"""

import argparse
import contextlib
import io
import itertools
import statistics
import tempfile
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import tensorvitals as vitals
from benchmarks.tables import heading, row
from tensorvitals.demo.text import read_lines

RATES = (0.01, 0.06, 0.15, 0.4)
SEEDS = (0, 1, 2)
STEPS = 400
WARM_UP = 250
WIDTH = 32
HEADS = 2
CONTEXT = 16
BATCH = 16
WINDOW = 25  # steps in a mean of the loss
DAMAGE = 1.05
TEXT = torch.tensor(list(" ".join(filter(None, read_lines(None))).encode("ascii", "ignore")))


class Block(nn.Module):
    def __init__(self, normalises: bool) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(WIDTH)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.out = nn.Linear(WIDTH, WIDTH, bias=False)
        self.norm2 = nn.LayerNorm(WIDTH)
        self.up = nn.Linear(WIDTH, 4 * WIDTH)
        self.down = nn.Linear(4 * WIDTH, WIDTH)
        self.normalises = normalises

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norm1(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        if self.normalises:
            q = F.layer_norm(q, q.shape[-1:])
            k = F.layer_norm(k, k.shape[-1:])
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.norm2(x))))


class Transformer(nn.Module):
    def __init__(self, normalises: bool) -> None:
        super().__init__()
        self.token = nn.Embedding(128, WIDTH)
        self.position = nn.Parameter(torch.randn(CONTEXT, WIDTH))
        self.blocks = nn.Sequential(Block(normalises), Block(normalises))
        self.norm = nn.LayerNorm(WIDTH)
        self.head = nn.Linear(WIDTH, 128)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.norm(self.blocks(self.token(tokens) + self.position)))


class Case(NamedTuple):
    rate: float
    normalises: bool
    seed: int


class Result(NamedTuple):
    losses: list[float]
    warned_at: int | None = None
    rewinds: int = 0

    @property
    def final(self) -> float:
        return statistics.fmean(self.losses[-50:])


# Given the model and the losses so far, it may change the gradients, and says whether to update.
Remedy = Callable[[nn.Module, list[float]], bool]


def clip(model: nn.Module, losses: list[float]) -> bool:
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    return True


class SixSigma:
    """Skips a step whose loss or gradient norm is 6 deviations over the mean of the last 128."""

    def __init__(self) -> None:
        self._norms: list[float] = []

    def __call__(self, model: nn.Module, losses: list[float]) -> bool:
        gradients = [weight.grad for weight in model.parameters()]
        self._norms.append(nn.utils.get_total_norm(gradients).item())
        if len(losses) <= WINDOW:
            return True
        recent = torch.tensor([losses[-129:], self._norms[-129:]])
        deviation, mean = torch.std_mean(recent[:, :-1], 1)
        return bool((recent[:, -1] <= mean + 6 * deviation).all())


def train(case: Case, remedy: Remedy | None = None, recovers: bool = False) -> Result:
    torch.manual_seed(case.seed)
    model = Transformer(case.normalises)
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), weight_decay=0, fused=True)
    losses: list[float] = []
    warned_at = None
    with contextlib.ExitStack() as stack:
        run = None
        if recovers:
            stack.enter_context(contextlib.redirect_stderr(io.StringIO()))
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            run = stack.enter_context(
                vitals.watch(model, optimizer, dir=folder, on_fault="recover", audit=False)
            )
        for step in range(STEPS):
            optimizer.param_groups[0]["lr"] = case.rate * min(1, (step + 1) / WARM_UP)
            batch = TEXT[torch.randint(len(TEXT) - CONTEXT, (BATCH, 1)) + torch.arange(CONTEXT + 1)]
            loss = F.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())
            optimizer.zero_grad()
            loss.backward()
            losses.append(loss.item())
            if remedy is None or remedy(model, losses):
                optimizer.step()
            if run and warned_at is None and any(finding.is_alarm for finding in run.findings):
                warned_at = step
    rewinds = sum(finding.cause == "restore" for finding in run.findings) if run else 0
    return Result(losses, warned_at, rewinds)


def step_of_damage(losses: list[float], stable: list[float]) -> int | None:
    """Return when the loss first is 5% over both its own best and that of a stable run."""
    best = float("inf")
    for end in range(WINDOW, STEPS + 1):
        level, usual = (statistics.fmean(one[end - WINDOW : end]) for one in (losses, stable))
        best = min(best, level)
        if not level <= DAMAGE * max(best, usual):
            return end - 1
    return None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rates", nargs="+", type=float, default=RATES)
    parser.add_argument("--seeds", nargs="+", type=int, default=SEEDS)
    options = parser.parse_args()
    torch.set_num_threads(1)
    columns = "no action", "clipping", "six sigma", "recover"
    heading("rate", "normalised", *columns, "restores", "damaged at", "warned at")
    stable = {seed: train(Case(RATES[0], True, seed)).losses for seed in options.seeds}
    timings: list[tuple[int | None, int | None]] = []
    for rate, normalises in itertools.product(options.rates, (False, True)):
        results = []
        for seed in options.seeds:
            case = Case(rate, normalises, seed)
            # Until its first alarm a recovering run is the plain one, so it times the warning too.
            ours = train(case, recovers=True)
            bare = ours if ours.warned_at is None else train(case)
            results.append([bare, train(case, clip), train(case, SixSigma()), ours])
            timings.append((step_of_damage(bare.losses, stable[seed]), ours.warned_at))
        finals = (statistics.fmean(one.final for one in way) for way in zip(*results, strict=True))
        restores = [ours.rewinds for *_, ours in results]
        by_seed = restores, *zip(*timings[-len(results) :], strict=True)
        listed = (", ".join("–" if n is None else str(n) for n in steps) for steps in by_seed)
        row(rate, "yes" if normalises else "no", *(f"{loss:.2f}" for loss in finals), *listed)
    damaged = [(damage, warning) for damage, warning in timings if damage is not None]
    leads = sorted(damage - warning for damage, warning in damaged if warning is not None)
    false_alarms = sum(damage is None and warning is not None for damage, warning in timings)
    heading("runs", "damaged", "warned", "leads in steps", "false alarms")
    row(len(timings), len(damaged), len(leads), leads, false_alarms)


if __name__ == "__main__":
    main()
