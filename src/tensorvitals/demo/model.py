"""The demo's model. It reads padded lines and predicts each next character."""

import math

import torch
from torch import Tensor, nn

PAD = 0


class Attention(nn.Module):
    """Multi-head self-attention. `hidden` is true where a query may not attend to a key."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)

    def forward(self, x: Tensor, hidden: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        scores = q @ k.transpose(-1, -2) / math.sqrt(q.size(-1))
        scores = scores.masked_fill(hidden[:, None], -math.inf)
        weights = scores.softmax(dim=-1)
        mixed: Tensor = self.out((weights @ v).transpose(1, 2).flatten(2))
        return mixed


class Block(nn.Module):
    """A pre-norm transformer block."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(width)
        self.attn = Attention(width, heads)
        self.norm2 = nn.LayerNorm(width)
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor, hidden: Tensor) -> Tensor:
        x = x + self.attn(self.norm1(x), hidden)
        return torch.add(x, self.mlp(self.norm2(x)))


class CharModel(nn.Module):
    """A causal language model over characters.

    Padding is masked, so an empty line has every position masked and its softmax gives NaN. With
    `fixed`, every position may attend to itself. With `sees_next`, the causal mask is off by one.
    """

    def __init__(
        self, alphabet: int, length: int, fixed: bool = False, sees_next: bool = False
    ) -> None:
        super().__init__()
        width = 64
        heads = 4
        self.fixed = fixed
        self.sees_next = sees_next
        self.embed = nn.Embedding(alphabet, width)
        self.position = nn.Embedding(length, width)
        self.blocks = nn.ModuleList(Block(width, heads) for _ in range(2))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, alphabet)

    def forward(self, characters: Tensor) -> Tensor:
        places = torch.arange(characters.size(1))
        hidden = (places > places[:, None] + self.sees_next) | (characters == PAD)[:, None]
        if self.fixed:
            hidden &= places != places[:, None]
        x = self.embed(characters) + self.position(places)
        for block in self.blocks:
            x = block(x, hidden)
        logits: Tensor = self.head(self.norm(x))
        return logits
