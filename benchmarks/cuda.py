"""Step time of a GPT-2-sized model on a GPU, watched ÷ bare."""

import tempfile
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import tensorvitals as vitals
from benchmarks.pairs import Ratio, ratio_of_totals, time_pairs
from benchmarks.workloads import Block


class Size(NamedTuple):
    """GPT-2's 124M parameters, with the vocabulary padded to a multiple of 64."""

    vocabulary: int = 50304
    width: int = 768
    heads: int = 12
    layers: int = 12
    batch: int = 8
    tokens: int = 1024


GPT2 = Size()
# Histograms are taken often in the first steps, and then once in 128, which is what is measured.
_FIRST_STEPS, _STEPS_A_TURN, _PAIRS = 66, 16, 8


class _Model(nn.Module):
    def __init__(self, size: Size) -> None:
        super().__init__()
        self.embed = nn.Embedding(size.vocabulary, size.width)
        self.position = nn.Embedding(size.tokens, size.width)
        self.blocks = nn.Sequential(*(Block(size.width, size.heads) for _ in range(size.layers)))
        self.norm = nn.LayerNorm(size.width)
        self.head = nn.Linear(size.width, size.vocabulary, bias=False)
        self.head.weight = self.embed.weight
        for embedding in (self.embed, self.position):
            nn.init.normal_(embedding.weight, std=0.02)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.embed(tokens) + self.position(torch.arange(tokens.size(1), device=tokens.device))
        return self.head(self.norm(self.blocks(x)))


class _Training:
    def __init__(self, size: Size, device: str) -> None:
        torch.manual_seed(0)
        self.model = _Model(size).to(device)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-4, fused=True)
        shape = 61, size.batch, size.tokens + 1
        self._batches = torch.randint(size.vocabulary, shape, device=device)
        self._device, self._steps = self._batches.device, 0

    def turn(self, steps: int, run: "vitals.Run | None" = None) -> Callable[[], None]:
        def turn() -> None:
            for _ in range(steps):
                loss = self._step()
                if run:
                    run.log(loss=loss)
            if run:
                run.flush()
            torch.get_device_module(self._device).synchronize()

        return turn

    def _step(self) -> Tensor:
        tokens = self._batches[self._steps % len(self._batches)]
        self._steps += 1
        self.optimizer.zero_grad()
        with torch.autocast(self._device.type, torch.bfloat16):
            logits = self.model(tokens[:, :-1])
            loss = F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
        loss.backward()
        self.optimizer.step()
        return loss


def measure(size: Size = GPT2, device: str = "cuda") -> tuple[Ratio, float]:
    """Return the ratio, and the bare step's seconds."""
    copies = [_Training(size, device), _Training(size, device)]
    seconds = []
    for plain, watched in (copies, reversed(copies)):
        with (
            tempfile.TemporaryDirectory() as folder,
            vitals.watch(watched.model, watched.optimizer, dir=folder) as run,
        ):
            watched.turn(_FIRST_STEPS, run)()
            plain.turn(2)()
            turns = plain.turn(_STEPS_A_TURN), watched.turn(_STEPS_A_TURN, run)
            seconds += time_pairs(*turns, _PAIRS)
    return ratio_of_totals(seconds), sum(base for base, _ in seconds) / len(seconds) / _STEPS_A_TURN
